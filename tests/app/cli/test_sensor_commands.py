"""`analyze`, `convert`, `ingest`, `hosts` and `follow` on a generated Zeek directory."""

import csv
import gzip
import io
import json

import polars as pl
import pytest

from picket.app.client.http import HttpSession
from picket.app.errors import UnavailableError
from picket.training.datasets.office import ATTACK_LABELS, Office, format_zeek_log
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from tests.browser import launch_chromium
from tests.processes import run_server

ALERT_FIELDS = {
    *("label", "severity", "source", "target", "port", "domain", "count", "first_seen"),
    *("last_seen", "summary", "reasons", "samples", "top_sources", "top_targets"),
}


@pytest.fixture(scope="module")
def office():
    office = Office(host_count=8, day_count=1, seed=4)
    for label, host in zip(ATTACK_LABELS, office.hosts, strict=True):
        office.add_attack(label, host)
    return office


@pytest.fixture(scope="module")
def log_directory(office, tmp_path_factory):
    directory = tmp_path_factory.mktemp("zeek")
    for name, rows in office.build_logs().items():
        (directory / f"{name}.log").write_bytes(format_zeek_log(name, rows))
    return directory


def summarise_alerts(output):
    """Return the identifying fields of the medium and high alerts in a command's JSON output."""
    fields = ("label", "severity", "source", "target", "port", "domain", "count")
    alerts = [alert for alert in json.loads(output)["alerts"] if alert["severity"] != "low"]
    return sorted(str([alert[name] for name in fields]) for alert in alerts)


def test_analyze_names_each_attack_without_creating_a_registry(
    cli, office, log_directory, tmp_path
):
    analysis = json.loads(cli("analyze", log_directory, "--json").stdout)
    output = cli("analyze", log_directory).stdout

    alerts = analysis["alerts"]
    assert analysis.keys() == {"connection_count", "skipped_line_count", "alerts"}
    assert analysis["connection_count"] == len(office.build_logs()["conn"])
    assert all(alert.keys() >= ALERT_FIELDS for alert in alerts)
    assert {(attack.label, attack.source) for attack in office.attacks} <= {
        (alert["label"], alert["source"]) for alert in alerts
    }
    ranks = [["high", "medium", "low"].index(alert["severity"]) for alert in alerts]
    assert ranks == sorted(ranks)
    for alert in alerts:
        assert (alert["summary"] in output) == (alert["severity"] != "low")
    assert list(tmp_path.iterdir()) == []


def test_internal_option_decides_which_hosts_can_beacon_out(cli, office, log_directory):
    output = cli("analyze", log_directory, "--json", "--internal", "10.0.0.0/24,10.9.0.1").stdout

    uploads = [alert for alert in json.loads(output)["alerts"] if alert["label"] == "exfiltration"]
    assert not {alert["source"] for alert in uploads} & set(office.hosts)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (("--internal", "office"), "invalid_network"),
        (("--report", "a/b/c.html"), "invalid_output_path"),
    ],
)
def test_invalid_analyze_option_is_rejected(get_cli_error, log_directory, options, code):
    assert get_cli_error("analyze", log_directory, *options).code == code


def test_report_is_self_contained_and_escapes_input_text(cli, log_directory, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    input_path, report_path = tmp_path / markup, tmp_path / "report.html"
    input_path.symlink_to(log_directory)
    output = cli("analyze", input_path, "--json", "--report", report_path).stdout
    alerts = json.loads(output)["alerts"]

    with launch_chromium() as browser:
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report_path.as_uri())
        page.locator("summary").first.click()

        assert requests == [report_path.as_uri()]
        assert markup in page.inner_text("body")
        assert page.locator("img, script").count() == 0
        assert page.locator("svg path").count() == len(alerts)
        assert page.get_by_text(alerts[0]["reasons"][0]["text"]).first.is_visible()


def test_convert_writes_the_same_rows_in_each_format(cli, office, log_directory, tmp_path):
    expected = office.build_logs()["conn"]
    cli("convert", log_directory, "--features", "-o", tmp_path / "rows.parquet")
    frames = [
        pl.read_parquet(tmp_path / "rows.parquet"),
        pl.read_ndjson(cli("convert", log_directory).stdout.encode(), infer_schema_length=None),
        pl.read_csv(cli("convert", log_directory, "--format", "csv").stdout.encode()),
    ]

    columns = ["uid", "id.orig_h", "id.resp_p", "conn_state", "orig_pkts"]
    for frame in frames:
        assert frame.select(columns).rows() == expected.select(columns).rows()
    assert ["dst_host_count" in frame.columns for frame in frames] == [True, False, False]


def test_convert_escapes_csv_formulas_and_never_overwrites_its_input(cli, get_cli_error, tmp_path):
    path = tmp_path / "conn.log"
    row = json.loads(cli("convert", write_log(path, generate_zeek_log(1))).stdout)
    content = json.dumps(row | {"service": "=1+1"}).encode() + b"\n"
    write_log(path, content)

    (converted,) = csv.DictReader(io.StringIO(cli("convert", path, "--format", "csv").stdout))

    assert converted["service"] == "'=1+1"
    assert get_cli_error("convert", path, "-o", path).code == "invalid_output_path"
    assert path.read_bytes() == content


def write_log(path, content):
    path.write_bytes(content)
    return path


def test_interrupted_ingest_resumes_and_gives_the_alerts_of_analyze(
    cli, office, log_directory, monkeypatch
):
    send_request, bodies = HttpSession.send_request, []

    def drop_second_response(*arguments, **options):
        response = send_request(*arguments, **options)
        bodies.append(options.get("content"))
        if len(bodies) == 2:
            raise UnavailableError("the response was discarded")
        return response

    monkeypatch.setattr(HttpSession, "send_request", drop_second_response)
    cli("ingest", log_directory, "--sensor", "office", code=1)
    totals = json.loads(cli("ingest", log_directory, "--sensor", "office", "--json").stdout)

    assert (totals["accepted"], totals["repeated"]) == (0, len(office.build_logs()["conn"]))
    assert summarise_alerts(cli("alerts", "list", "--json").stdout) == summarise_alerts(
        cli("analyze", log_directory, "--json").stdout
    )


def test_following_a_directory_gives_the_alerts_of_analyze(cli, log_directory, tmp_path):
    cli("follow", log_directory, "--once", "--state", tmp_path / "state")

    assert summarise_alerts(cli("alerts", "list", "--json").stdout) == summarise_alerts(
        cli("analyze", log_directory, "--json").stdout
    )


def test_hosts_lists_attackers_and_shows_their_peers(cli, office, log_directory):
    cli("ingest", log_directory)
    scanner = office.attacks[0].source

    hosts = json.loads(cli("hosts", "list", "--json").stdout)["hosts"]
    detail = json.loads(cli("hosts", "show", scanner, "--json").stdout)

    assert {host["address"] for host in hosts} >= set(office.hosts)
    assert hosts[0]["address"] in cli("hosts", "list").stdout
    output = cli("hosts", "show", scanner).stdout
    assert "port_scan" in output
    assert detail["peers"][0]["address"] in output


def test_classify_rows_identify_their_connections(cli, tmp_path):
    cli("train", "connections", write_log(tmp_path / "baseline.log", generate_zeek_log(3000)))
    log = generate_zeek_log(300, 1, [AttackSpec("scan", connection_count=100)])
    path = write_log(tmp_path / "conn.log", log)

    expected = [json.loads(line) for line in cli("convert", path).stdout.splitlines()]
    json_rows = [json.loads(line) for line in cli("classify", path, "--json").stdout.splitlines()]
    csv_rows = list(csv.DictReader(io.StringIO(cli("classify", path, "--format", "csv").stdout)))

    for rows in (json_rows, csv_rows):
        assert [(row["uid"], row["source"], row["target"]) for row in rows] == [
            (row["uid"], row["id.orig_h"], row["id.resp_h"]) for row in expected
        ]
    assert [row["time"] for row in json_rows] == [row["time"] for row in csv_rows]
    assert [row["label"] for row in json_rows] == [row["label"] for row in csv_rows]


def test_directory_trains_the_same_model_locally_and_on_a_server(cli, create_api_key, tmp_path):
    (day_directory := tmp_path / "logs" / "2026-03-01").mkdir(parents=True)
    write_log(
        day_directory / "conn.00:00:00-01:00:00.log.gz", gzip.compress(generate_zeek_log(2000))
    )
    write_log(day_directory / "stderr.log", b"not a log\n")
    arguments = ("train", "connections", tmp_path / "logs", "--json")

    local = json.loads(cli(*arguments).stdout)
    with run_server("serve") as server:
        remote = json.loads(cli(*arguments, "--url", server.url, "--key", create_api_key()).stdout)

    assert remote["card"]["data_sha256"] == local["card"]["data_sha256"]
