"""Debian's Chromium under Playwright, for the console's tests and benchmark."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-quic"])
        yield browser
        browser.close()


def sign_in(page, url, key):
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("heading", name="Overview").wait_for()
