"""End-to-end tests of the console in Chromium."""

import csv
import json
import random
import re

import httpx
import pytest
from playwright.sync_api import expect

from picket.training.datasets.command_histories import generate_histories
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from tests.browser import CHROMIUM_PATH, launch_chromium, sign_in
from tests.processes import TIMEOUT_SECONDS, run_server

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not on PATH")

PAGES = ("Overview", "Alerts", "Hosts", "Models", "Rankings", "Map", "Users", "Try", "Train")
# Names that the console must display as text, not interpret as HTML.
COLUMN, LABEL, USER, COMMAND = (f"<script>{name}" for name in ("column", "label", "user", "cmd"))

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def server(create_api_key):
    with run_server("serve") as server:
        yield server


@pytest.fixture
def admin_client(server, create_api_key):
    headers = {"Authorization": f"Bearer {create_api_key()}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60) as client:
        yield client


@pytest.fixture
def page(browser, server):
    """A page that fails the test on any console error or request to another host."""
    page = browser.new_page()
    page.errors = errors = []
    page.on("console", lambda entry: entry.type == "error" and errors.append(entry.text))
    page.on("pageerror", errors.append)
    page.on(
        "request", lambda request: request.url.startswith(server.url) or errors.append(request.url)
    )
    yield page
    page.close()
    assert errors == []


def open_page(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(page).to_have_title(re.compile(f"^{name}"))


def upload_and_run_job(page, path, *, kind="connections", button="Train", fields=()):
    open_page(page, "Train")
    page.get_by_label("File, plain").set_input_files(path)
    page.get_by_label("Dataset type").select_option(kind)
    if kind == "commands":
        page.get_by_label("User name").fill(USER)
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_label("Dataset", exact=True).locator(":checked")).to_contain_text(path.name)
    if kind == "connections":
        page.get_by_text("Override what Picket infers").click()
    for label, text in fields:
        page.get_by_label(label).fill(text)
    page.get_by_role("button", name=button).click()
    expect(page.locator("h1 .badge")).to_have_text("succeeded", timeout=TIMEOUT_SECONDS * 1000)


def write_flow_table(path):
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([COLUMN, "packets", "seconds", "noise", "label"])
        for row in range(600):
            size, label = (9000, LABEL) if row % 3 == 0 else (100, "permitted")
            values = [size * rng.uniform(1, 2), rng.randint(1, 50), rng.random()]
            writer.writerow([*values, rng.random(), label])
    return path


def test_upload_training_ingest_and_triage_workflow(
    page, server, admin_client, create_api_key, tmp_path
):
    sign_in(page, server.url, create_api_key())
    for name in PAGES:
        open_page(page, name)
        expect(page.locator(".empty").first).to_be_visible()

    overrides = [("Normal class", "permitted"), ("Columns to exclude", "noise")]
    upload_and_run_job(page, write_flow_table(tmp_path / "flows.csv"), fields=overrides)
    expect(page.get_by_text(f"{COLUMN}, packets, seconds")).to_be_visible()
    open_page(page, "Models")
    expect(page.get_by_role("columnheader", name=LABEL)).to_be_visible()

    open_page(page, "Rankings")
    page.get_by_role("button", name=f"{COLUMN} for {LABEL}: rank 1, important").press("Enter")
    expect(page.get_by_role("status")).to_contain_text(f"{COLUMN} for {LABEL}")
    page.get_by_role("button", name="Feature", exact=True).click()
    expect(page.get_by_role("rowheader")).to_have_text([COLUMN, "packets", "seconds"])

    open_page(page, "Map")
    page.locator(".units button").nth(3).click()
    expect(page.get_by_role("status")).to_contain_text(COLUMN)

    open_page(page, "Try")
    page.get_by_label("Records").fill(json.dumps({COLUMN: 12000, "packets": 5, "seconds": 0.5}))
    page.get_by_role("button", name="Classify").click()
    expect(page.locator(".badge")).to_have_text(LABEL)
    expect(page.get_by_role("status")).to_contain_text(f"{COLUMN} = 12000")

    (tmp_path / "conn.log").write_bytes(generate_zeek_log(3000))
    upload_and_run_job(page, tmp_path / "conn.log", fields=[("Model name", "zeek")])
    scan = generate_zeek_log(1000, seed=1, attacks=[AttackSpec("scan", connection_count=500)])
    admin_client.post("/ingest?model=zeek&sensor=edge", content=scan).raise_for_status()
    (alert,) = admin_client.get("/alerts").json()["alerts"]

    open_page(page, "Alerts")
    page.get_by_role("link", name=alert["summary"]).click()
    expect(page.get_by_role("listitem").first).to_have_text(alert["reasons"][0]["text"])
    expect(page.locator("picket-chart canvas")).to_be_visible()
    page.get_by_role("link", name=alert["source"]).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(alert["source"])
    expect(page.get_by_role("cell", name="outgoing").first).to_be_visible()
    open_page(page, "Hosts")
    expect(page.get_by_role("row").nth(1)).to_contain_text(alert["source"])
    page.goto(f"{server.url}/#/alerts/{alert['id']}")
    page.get_by_label("Note").fill("Our own scanner.")
    page.get_by_role("button", name="Mark false").click()
    expect(page.locator("dd .badge")).to_have_text("false")
    page.get_by_role("button", name="Suppress").click()
    open_page(page, "Alerts")
    # The false mark and the host suppression each create a rule with the note.
    expect(page.get_by_role("cell", name="Our own scanner.")).to_have_count(2)
    assert admin_client.get(f"/alerts/{alert['id']}").json()["note"] == "Our own scanner."

    page.set_viewport_size({"width": 360, "height": 700})
    for name in PAGES:
        open_page(page, name)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name


def test_user_name_and_commands_are_escaped(page, server, admin_client, create_api_key, tmp_path):
    commands = generate_histories(command_count=2000)["alice"]
    history = tmp_path / "history"
    history.write_text("".join(f"'{command}'\n" for command in commands))
    sign_in(page, server.url, create_api_key())
    upload_and_run_job(page, history, kind="commands", button="Enrol")
    intrusion = [f"'{COMMAND}'"] * 50 + ["nmap", "wget"] * 25
    admin_client.post(
        f"/masquerade/{USER}/observe", json={"commands": intrusion}
    ).raise_for_status()

    open_page(page, "Users")
    page.get_by_role("link", name=USER).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(USER)
    expect(page.locator("picket-chart canvas")).to_be_visible()
    expect(page.get_by_role("cell", name="hidden:").first).to_be_visible()
    expect(page.get_by_text(COMMAND)).to_have_count(0)

    open_page(page, "Try")
    page.get_by_label("100 commands").fill("\n".join(intrusion))
    page.get_by_role("button", name="Score").click()
    # The Try page stores nothing, and shows the caller's own commands.
    expect(page.get_by_role("cell", name=COMMAND)).to_be_visible()
    assert page.locator("body script").count() == 0
    policy = httpx.get(server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_scopes_are_enforced_and_api_errors_are_displayed(live_model, page, server, create_api_key):
    sign_in(page, server.url, create_api_key("read"))
    open_page(page, "Models")
    expect(page.get_by_role("button", name="Roll back")).to_be_disabled()

    open_page(page, "Try")
    page.get_by_label("Records").fill('{"duration": 1}')
    page.get_by_role("button", name="Classify").click()
    expect(page.get_by_role("alert")).to_contain_text("protocol_type")
    # Chromium logs every error response.
    assert "422" in page.errors.pop()

    page.get_by_role("button", name="Use an example").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    page.goto(f"{server.url}/#/map/missing-model")
    expect(page.get_by_role("alert")).to_contain_text("missing-model")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_promote_and_rollback_change_the_live_version(
    live_model, page, server, admin_client, create_api_key
):
    exported = admin_client.get("/models/default/versions/1/export").content
    admin_client.post("/models/default/versions", content=exported).raise_for_status()
    sign_in(page, server.url, create_api_key())
    open_page(page, "Models")
    live = page.locator("h2:has(.live)")

    page.get_by_role("button", name="Promote").click()
    expect(live).to_contain_text("Version 2")
    page.get_by_role("button", name="Roll back").click()
    expect(live).to_contain_text("Version 1")


def test_incompatible_promotion_asks_for_confirmation(
    live_model, page, server, create_api_key, tmp_path
):
    sign_in(page, server.url, create_api_key())
    table_path = write_flow_table(tmp_path / "flows.csv")
    upload_and_run_job(page, table_path, fields=[("Normal class", "permitted")])
    open_page(page, "Models")

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Promote").click()
    expect(page.locator("h2:has(.live)")).to_contain_text("Version 2")
    assert "409" in page.errors.pop()


def test_api_docs_load_without_external_requests(live_model, page, server):
    page.goto(f"{server.url}/docs")
    page.get_by_text("/classify", exact=True).click()
    expect(page.get_by_text('"dst_host_srv_count"').first).to_be_visible()
