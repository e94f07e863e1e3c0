"""Load time of each console page over a large registry."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from playwright.sync_api import Page

from benchmarks.harness import Harness, Measurement
from picket.app.core.settings import Settings
from picket.app.db.tables import get_utc_now
from picket.app.demo import seed_demo_registry
from picket.app.profiles.enrolment import fit_profiles, store_profiles
from picket.app.runtime import Runtime
from picket.training.commands.histories import History
from picket.training.core.progress import ignore_progress
from picket.training.datasets.command_histories import generate_histories
from picket.training.masquerade.options import EnrolOptions
from tests.app.alerts.factories import add_alerts
from tests.browser import launch_chromium, sign_in

PAGES = (
    *("overview", "alerts", "alerts?host=10.1.0.0/16&severity=high", "alerts/2", "models"),
    *("rankings", "map", "users", "users?search=999", "users/erin", "try", "train", "train/1"),
)


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    alert_count, user_count = (1000, 100) if harness.quick else (100_000, 10_000)
    _seed_registry(harness, alert_count, user_count)
    key = harness.create_auth_headers()["Authorization"].removeprefix("Bearer ")
    with (
        harness.start_picket_server("--no-job-worker", single_core=False) as server,
        launch_chromium() as browser,
    ):
        page = browser.new_page()
        sign_in(page, server.url, key)
        durations = {
            name: harness.time_call(lambda name=name: _load_page(page, f"{server.url}/#/{name}"))
            for name in PAGES
        }
    slowest = max(PAGES, key=durations.__getitem__)
    yield Measurement(
        f"Slowest of {len(PAGES)} pages, with {alert_count:,} alerts and {user_count:,} users",
        durations[slowest],
        "s",
        better="lower",
        target=1,
        note=f"`{slowest}`; the fastest takes {min(durations.values()):.2f} s",
    )


def _seed_registry(harness: Harness, alert_count: int, user_count: int) -> None:
    runtime = Runtime(Settings(database_url=harness.database_url))
    with closing(runtime.database) as database:
        seed_demo_registry(runtime, None, ignore_progress)
        history = {"model": History(generate_histories()["alice"])}
        fitted = fit_profiles(database, history, EnrolOptions())
        copies = {f"user{number}": fitted.versions["model"] for number in range(user_count)}
        with database.begin_write() as session:
            store_profiles(session, replace(fitted, versions=copies), actor="bench")
            # Current timestamps keep retention from deleting alerts during the measurement.
            add_alerts(session, alert_count, last_seen=get_utc_now())


def _load_page(page: Page, url: str) -> None:
    page.goto("about:blank")
    page.goto(url)
    # The heading is rendered together with the page's data.
    page.locator("h1").wait_for()
