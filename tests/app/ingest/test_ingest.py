import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import partial
from itertools import cycle
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import event, func, select, text

from picket.app.db.tables import BatchRow, SegmentRow
from picket.app.errors import UnavailableError
from picket.app.ingest.segments import MAX_SMALL_SEGMENTS
from picket.app.ingest.service import ingest_batch
from picket.app.registry.models import store_model
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.core.errors import LimitError
from picket.training.data.sources import Source
from picket.training.datasets.kdd_records import generate_connections
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from picket.training.features.windows import HISTORY_DTYPE, HISTORY_SIZE
from picket.training.loading.tables import read_training_table
from tests.app.ingest.requests import (
    ALL_STATUSES,
    list_alerts,
    list_comparable_alerts,
    post_batch,
    split_log,
)
from tests.processes import find_free_port, run_server

ATTACKER = "203.0.113.7"
BURST = [AttackSpec("scan", 200)]


def find_first_attack_index(chunks):
    return next(index for index, chunk in enumerate(chunks) if ATTACKER.encode() in chunk)


def format_records(record_format, names, records):
    """Return the records as lines of CSV, with a header, or of NDJSON."""
    if record_format == "csv":
        return [",".join(map(str, record)) for record in [names, *records]]
    return [json.dumps(dict(zip(names, record, strict=True))) for record in records]


def generate_kdd_records(count):
    table = generate_connections(count, seed=5)
    names = table.schema.names
    return names, [
        [table.get_value(row, index) for index in range(len(names))] for row in range(count)
    ]


@pytest.mark.both_databases
def test_alerts_do_not_depend_on_encoding_batching_workers_or_restarts(zeek_model, create_api_key):
    """The generated log is in canonical order, so the model's verdicts are equal too."""
    tsv_log = generate_zeek_log(1500, 1, BURST)
    json_log = generate_zeek_log(1500, 1, BURST, log_format="json")
    batches_by_sensor = {
        "tsv-batches": split_log(tsv_log, 53),
        "json-batches": split_log(json_log, 53),
    }
    restart_index = find_first_attack_index(batches_by_sensor["tsv-batches"]) + 1
    port = find_free_port()
    # Without keep-alive, each request may reach either worker.
    headers = {"Authorization": f"Bearer {create_api_key()}", "Connection": "close"}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120) as api:
        with run_server("serve", "--workers", 2, port=port):
            post_batch(api, tsv_log, sensor="tsv")
            for sensor, bodies in batches_by_sensor.items():
                for body in bodies[:restart_index]:
                    post_batch(api, body, sensor=sensor)
        with run_server("serve", "--workers", 2, port=port):
            post_batch(api, json_log, sensor="json")
            for sensor, bodies in batches_by_sensor.items():
                assert post_batch(api, bodies[restart_index - 1], sensor=sensor)["duplicate"]
                for body in bodies[restart_index:]:
                    post_batch(api, body, sensor=sensor)
            expected = list_comparable_alerts(api, "tsv")
            for sensor in ("json", *batches_by_sensor):
                assert list_comparable_alerts(api, sensor) == expected
            [alert] = list_alerts(api, sensor="tsv-batches")
    assert (alert["label"], alert["source"], alert["count"]) == ("port_scan", ATTACKER, 200)
    assert alert["reasons"]
    assert alert["samples"]


@pytest.mark.both_databases
def test_concurrent_retries_are_counted_once(zeek_model, api):
    log = generate_zeek_log(500, 1, BURST)
    post_batch(api, log, sensor="once")
    with ThreadPoolExecutor(4) as executor:
        responses = list(executor.map(lambda _: post_batch(api, log, sensor="retried"), range(4)))
    assert sorted(response["duplicate"] for response in responses) == [False, True, True, True]
    assert {response["accepted"] for response in responses} == {700}
    assert post_batch(api, gzip.compress(log), sensor="retried")["duplicate"]
    assert list_comparable_alerts(api, "retried") == list_comparable_alerts(api, "once")


@pytest.mark.both_databases
def test_a_batch_is_processed_again_if_a_concurrent_batch_commits_first(zeek_model, api):
    first, second = split_log(generate_zeek_log(500, 1, BURST, log_format="json"), 400)
    post_batch(api, first + second, sensor="in-order")
    runtime = api.app.runtime
    served_model = runtime.models.get_model("zeek")

    class InterruptedModel:
        """Commits the first batch while the second is being scored."""

        competing_batches = iter([first])

        def __getattr__(self, name):
            return getattr(served_model.model, name)

        def score_table(self, *arguments):
            for body in self.competing_batches:
                post_batch(api, body, sensor="raced")
            return served_model.model.score_table(*arguments)

    interrupted_model = copy(served_model)
    interrupted_model.model = InterruptedModel()
    overlapping = first + second
    response = ingest_batch(
        runtime.database, runtime.monitor, interrupted_model, overlapping, sensor="raced"
    )
    assert (response.accepted, response.repeated) == (300, 400)
    assert list_comparable_alerts(api, "raced") == list_comparable_alerts(api, "in-order")


@pytest.mark.parametrize("offset_from_line_end", [-1, 0, 30])
def test_reposting_an_appended_log_processes_only_the_new_lines(
    zeek_model, api, offset_from_line_end
):
    log = generate_zeek_log(500, 1, BURST)
    post_batch(api, log, sensor="once")
    prefix_size = len(split_log(log, 400)[0]) + offset_from_line_end
    responses = [
        post_batch(api, body, sensor="twice") for body in (log[:prefix_size], log + b"invalid\n")
    ]
    assert sum(response["accepted"] for response in responses) == 700
    assert [error["line"] for error in responses[1]["errors"]] == [708]
    assert list_comparable_alerts(api, "twice") == list_comparable_alerts(api, "once")


@pytest.mark.both_databases
def test_lines_resent_in_other_batches_are_counted_once(zeek_model, api):
    attacks = [AttackSpec("scan", 400)]
    log = generate_zeek_log(500, 1, attacks)
    for body in split_log(log, 300):
        post_batch(api, body)
    json_log = generate_zeek_log(500, 1, attacks, log_format="json")
    responses = [
        post_batch(api, body, id="other") for body in split_log(log, 170) + split_log(json_log, 333)
    ]
    assert sum(response["accepted"] for response in responses) == 0
    assert sum(response["repeated"] for response in responses) == 2 * 900
    assert [alert["count"] for alert in list_alerts(api, source=ATTACKER)] == [400]


def test_equal_table_batches_all_count_unless_they_have_one_id(live_model, api):
    body = "\n".join(format_records("csv", *generate_kdd_records(200)))

    def count_flagged_records(sensor, batch_count, **query):
        for _ in range(batch_count):
            post_batch(api, body, model="default", sensor=sensor, **query)
        return sum(alert["count"] for alert in list_alerts(api, sensor=sensor, status=ALL_STATUSES))

    flagged_count = count_flagged_records("once", 1)
    assert flagged_count > 0
    assert count_flagged_records("repeated", 3) == 3 * flagged_count
    assert count_flagged_records("retried", 3, id="first") == flagged_count


def test_a_one_line_batch_writes_a_few_database_pages(zeek_model, database, api):
    runtime = api.app.runtime
    ingest_body = partial(
        ingest_batch, database, runtime.monitor, runtime.models.get_model("zeek"), sensor="edge"
    )
    lines = generate_zeek_log(9020).splitlines(keepends=True)
    ingest_body(b"".join(lines[:-20]))
    runtime.analyser.finish_analyses()
    log_path = Path(f"{database.engine.url.database}-wal")
    # While a reader is open, SQLite only appends to its write-ahead log.
    with database.begin_read() as session:
        session.execute(text("SELECT count(*) FROM streams"))
        start_size = log_path.stat().st_size
        for line in lines[-20:]:
            assert ingest_body(line).scored == 1
        written_size = log_path.stat().st_size - start_size
    assert 0 < written_size / 20 < 50_000


def test_merged_segments_keep_their_rows_and_identities(zeek_model, database, api):
    log = generate_zeek_log(200, 1, BURST, log_format="json")
    runtime = api.app.runtime
    served_model = runtime.models.get_model("zeek")
    for body in split_log(log, 2):
        ingest_batch(database, runtime.monitor, served_model, body, sensor="small")
    post_batch(api, log, sensor="whole")
    assert list_comparable_alerts(api, "small") == list_comparable_alerts(api, "whole") != []
    with database.begin_read() as session:
        segment_count = session.scalar(select(func.count()).where(SegmentRow.kind == "connections"))
    assert segment_count <= MAX_SMALL_SEGMENTS + 1
    assert post_batch(api, log, sensor="small")["repeated"] == 400


@pytest.mark.parametrize("log_format", ["tsv", "json"])
def test_a_default_model_that_cannot_score_the_log_is_not_used(live_model, api, log_format):
    log = generate_zeek_log(500, 1, BURST, log_format=log_format)
    response = post_batch(api, log, model=None)
    assert (response["accepted"], response["scored"]) == (700, 0)
    [alert] = list_alerts(api)
    assert (alert["label"], alert["model"], alert["version"]) == ("port_scan", None, None)
    table = "\n".join(format_records("csv", *generate_kdd_records(50)))
    assert post_batch(api, table, model=None)["scored"] == 50


def test_a_table_requires_a_model(api):
    table = "\n".join(format_records("csv", *generate_kdd_records(50)))
    assert post_batch(api, table, 422, model=None)["code"] == "no_sensor_data"


def test_a_failed_commit_stores_nothing(zeek_model, api):
    def raise_unavailable(*arguments):
        raise UnavailableError("the database is unavailable")

    log = generate_zeek_log(500, 1, BURST)
    event.listen(BatchRow, "before_insert", raise_unavailable)
    try:
        post_batch(api, log, 503)
    finally:
        event.remove(BatchRow, "before_insert", raise_unavailable)
    assert list_alerts(api, status=ALL_STATUSES) == []
    assert not post_batch(api, log)["duplicate"]
    assert len(list_alerts(api)) == 1


@pytest.mark.both_databases
def test_malformed_lines_are_reported_and_valid_lines_are_accepted(zeek_model, api):
    lines = generate_zeek_log(100).splitlines(keepends=True)
    lines[9], lines[89] = b"\xff\x00 invalid\n", lines[89].replace(b"\t", b"x\t", 1)
    response = post_batch(api, b"".join(lines) + b"invalid\n" * 150)
    assert (response["accepted"], response["rejected"], len(response["errors"])) == (98, 152, 100)
    assert [error["line"] for error in response["errors"][:3]] == [10, 90, 108]


def test_an_ingest_key_receives_no_verdicts_and_is_limited_to_its_sensors(
    zeek_model, create_api_key, api
):
    headers = {"Authorization": f"Bearer {create_api_key('ingest', sensors=('edge',))}"}
    post_batch(api, generate_zeek_log(10), 403, headers, sensor="core")
    normal_response = post_batch(api, generate_zeek_log(700, 3), headers=headers, sensor="edge")
    assert (
        post_batch(api, generate_zeek_log(500, 1, BURST), headers=headers, sensor="edge")
        == normal_response
    )
    assert api.get("/alerts", headers=headers).status_code == 403
    post_batch(
        api, generate_zeek_log(10), 403, {"Authorization": f"Bearer {create_api_key('triage')}"}
    )


def test_a_suppressed_host_does_not_hide_another_with_the_same_target(zeek_model, api):
    rule = api.post("/suppressions", json={"host": ATTACKER}).json()
    post_batch(api, generate_zeek_log(1500, 1, [*BURST, AttackSpec("scan", 200, 0.6)]))
    assert [alert["source"] for alert in list_alerts(api)] == ["203.0.113.8"]
    assert [alert["source"] for alert in list_alerts(api, status="suppressed")] == [ATTACKER]
    api.delete(f"/suppressions/{rule['id']}")
    assert {alert["source"] for alert in list_alerts(api)} == {ATTACKER, "203.0.113.8"}


def test_the_feature_window_stored_batches_and_streams_are_bounded(zeek_model, database, api):
    runtime = api.app.runtime
    served_model = runtime.models.get_model("zeek")
    ingest_with_limits = partial(
        ingest_batch, database, runtime.monitor, served_model, max_streams=1, max_stored_batches=3
    )
    window_size = select(func.sum(func.length(SegmentRow.content))).filter_by(kind="feature_window")
    for body in split_log(generate_zeek_log(500, 1, [AttackSpec("flood", 30_000, 0.1)]), 6000):
        ingest_with_limits(body, sensor="first")
        with database.begin_read() as session:
            assert session.scalar(window_size) < 2 * HISTORY_SIZE * HISTORY_DTYPE.itemsize
            stored_batch_count = session.scalar(select(func.count(BatchRow.number)))
    assert stored_batch_count == 3
    assert len(list_alerts(api, label="flood", target="10.0.0.80")) == 1
    with pytest.raises(LimitError) as raised:
        ingest_with_limits(generate_zeek_log(10), sensor="second")
    assert (raised.value.code, raised.value.details) == ("too_many_sensors", {"limit": 1})


def test_verdicts_of_a_retried_batch_are_counted_once(zeek_model, api):
    for _ in range(2):
        post_batch(api, generate_zeek_log(50))
    api.app.runtime.monitor.flush()
    metrics = text_string_to_metric_families(api.get("/metrics").text)
    (verdict_counter,) = (metric for metric in metrics if metric.name == "picket_verdicts")
    assert sum(sample.value for sample in verdict_counter.samples) == 50


def test_invalid_requests_have_specific_error_codes(live_model, zeek_model, api):
    log = generate_zeek_log(10)
    assert post_batch(api, log, 422, model="default")["code"] == "missing_features"
    assert post_batch(api, log, 404, model="missing")["code"] == "model_not_found"
    form_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert post_batch(api, log.replace(b"\n", b""), 422, form_headers)["code"] == "missing_newlines"
    assert post_batch(api, log, headers=form_headers)["accepted"] == 10
    assert post_batch(api, gzip.compress(b"\n" * 2_000_000), 413)["code"] == "batch_too_large"
    post_batch(api, gzip.compress(log)[:-20], 422)
    assert post_batch(api, b"")["accepted"] == 0


@pytest.mark.parametrize("record_format", ["csv", "ndjson"])
def test_records_without_addresses_are_grouped_by_class(live_model, api, record_format):
    names, records = generate_kdd_records(600)
    lines = format_records(record_format, names, records)
    lines.insert(300, "0,tcp")
    response = post_batch(api, "\n".join(lines), model="default")
    assert (response["accepted"], [error["line"] for error in response["errors"]]) == (600, [301])
    verdicts = api.post("/classify", json=records).json()["results"]
    flagged = list_alerts(api, status=ALL_STATUSES)
    assert sum(alert["count"] for alert in flagged) == sum(
        verdict["attack"] for verdict in verdicts
    )
    [dos] = list_alerts(api, label="dos")
    assert dos["source"] is None
    assert list(dos["samples"][0]) == list(names)
    headerless = post_batch(
        api,
        "\n".join(["invalid", *lines[1:5], "", "invalid", *lines[5:9]]),
        model="default",
        sensor="no-header",
    )
    assert (headerless["accepted"], headerless["errors"][-1]["line"]) == (8, 7)
    problem = post_batch(api, "a,b\n1,2\n", 422, model="default")
    assert (problem["code"], problem["details"]) == ("invalid_records", {"line_number": 2})


@pytest.mark.parametrize("record_format", ["csv", "ndjson"])
def test_records_with_addresses_are_grouped_by_host(live_model, api, record_format):
    names, feature_records = generate_kdd_records(600)
    sources = cycle(["10.0.0.1", "10.0.0.9", "unknown"])
    records = [[next(sources), "2001:db8::1", 80.0, *record] for record in feature_records]
    lines = format_records(record_format, [" Source IP", "Dst IP", "dst_port", *names], records)
    api.post("/suppressions", json={"host": "10.0.0.9"})
    assert post_batch(api, "\n".join(lines), model="default")["accepted"] == 600
    [open_alert] = list_alerts(api, source="10.0.0.1", label="dos")
    assert open_alert["target"] == open_alert["samples"][0]["target"] == "2001:db8::1"
    assert open_alert["port"] == 80
    assert {alert["source"] for alert in list_alerts(api, status="suppressed")} == {"10.0.0.9"}
    assert {alert["source"] for alert in list_alerts(api)} == {"10.0.0.1", None}
    verdicts = api.post("/classify", json=feature_records).json()["results"]
    counts = [alert["count"] for alert in list_alerts(api, status=ALL_STATUSES)]
    assert sum(counts) == sum(verdict["attack"] for verdict in verdicts)


@pytest.mark.both_databases
def test_a_flow_with_an_infinite_value_can_be_a_sample(database, api):
    lines = [f"{index % 9 or 'Infinity'},{index % 50},benign" for index in range(300)]
    lines += [f"Infinity,{900 + index * 7 % 20},flood" for index in range(100)]
    body = "\n".join(["rate,size,label", *lines]).encode()
    table, _ = read_training_table([Source.from_bytes("flows.csv", body)])
    with database.begin_write() as session:
        store_model(session, "flows", train_connection_model(table, TrainingOptions()), actor="me")
    assert post_batch(api, body, model="flows")["accepted"] == 400
    [alert] = list_alerts(api, label="flood")
    assert alert["samples"][-1]["rate"] is None


def test_the_openapi_example_is_accepted(zeek_model, api):
    request_body = api.get("/openapi.json").json()["paths"]["/ingest"]["post"]["requestBody"]
    assert post_batch(api, request_body["content"]["text/plain"]["example"])["accepted"] == 1
