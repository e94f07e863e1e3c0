import json
import logging
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from picket.app.core.logs import JsonFormatter
from picket.app.monitoring.metrics import MAX_LOG_LINES_PER_FLUSH, RequestRecorder
from picket.app.monitoring.monitor import MAX_SAMPLE_ROWS, TrafficSampler
from picket.app.monitoring.traffic import list_verdict_counts
from tests.app.api.responses import count_worker_processes
from tests.processes import run_server, wait_until
from tests.workloads import (
    create_http_client,
    generate_history,
    generate_records,
    run_scoring_load,
    submit_enrolments,
)


def sum_samples(text, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


@pytest.mark.both_databases
def test_verdicts_are_counted_in_metrics_and_in_the_database(live_model, api, database):
    submit_enrolments(database)
    responses = [api.post("/classify", json=generate_records(count)).json() for count in (1, 300)]
    expected = Counter(result["label"] for response in responses for result in response["results"])
    text = api.get("/metrics").text
    assert {
        label: sum_samples(text, "picket_verdicts_total", label=label) for label in expected
    } == expected
    assert sum_samples(text, "picket_live_version", model="default") == 1
    assert sum_samples(text, "picket_jobs", status="queued") == 1
    assert sum_samples(text, "picket_request_duration_seconds_count", route="/classify") == 2

    def read_stored_counts():
        with database.begin_read() as session:
            counts = list_verdict_counts(session)
        return sum((Counter({row.label: row.count}) for row in counts), Counter())

    wait_until(lambda: read_stored_counts() == expected)


def test_metrics_and_log_contain_no_user_names(api, caplog):
    caplog.set_level(logging.INFO, "app")
    commands = generate_history().decode().split()
    api.post("/users/j.doe/versions", json={"commands": commands}).raise_for_status()
    for path in ("/masquerade/j.doe", "/masquerade/j.roe", "/nowhere/j.doe?who=j.doe"):
        api.post(path, json={"commands": commands[:100]})
    api.app.runtime.monitor.flush()
    text, log = api.get("/metrics").text, "\n".join(map(JsonFormatter().format, caplog.records))
    assert sum_samples(text, "picket_blocks_total") == 1
    assert sum_samples(text, "picket_requests_total", route="/masquerade/{user}") == 2
    assert "/users/{user}/versions" in log
    assert "j.doe" not in text + log


def test_two_workers_sum_their_counters_and_log_requests_as_json(live_model, create_api_key):
    key = create_api_key()
    with run_server("serve", "--workers", 2, "--no-job-worker") as server:
        with run_scoring_load(server, key, generate_records(3)) as responses:
            wait_until(lambda: count_worker_processes(responses) == 2)
        with create_http_client(server, key) as client:
            wait_until(
                lambda: (
                    sum_samples(client.get("/metrics").text, "picket_verdicts_total")
                    == 3 * len(responses)
                )
            )
            text = client.get("/metrics").text
            failed_request_id = client.get("/models/unknown").headers["x-request-id"]
        wait_until(lambda: failed_request_id in server.read_log())
        log = server.read_log()
    assert sum_samples(text, "picket_requests_total", route="/classify", status="200") == len(
        responses
    )
    (entry,) = (
        entry
        for entry in map(json.loads, log.splitlines())
        if entry.get("request_id") == failed_request_id
    )
    assert (entry["route"], entry["status"]) == ("/models/{name}", 404)
    assert key not in log


def test_log_rate_limit_applies_per_status_class(caplog):
    caplog.set_level(logging.INFO, "app")
    recorder = RequestRecorder()
    for status in [200] * (MAX_LOG_LINES_PER_FLUSH + 7) + [500]:
        recorder.record_request("id", ("GET", "/", status), 0.001, None)
    recorder.flush_log()
    *_, failure, summary = (record.fields for record in caplog.records)
    assert (failure["status"], summary) == (500, {"status": "2xx", "count": 7})


@pytest.mark.parametrize("batch_size", [1, 7, 5000])
def test_sampler_is_uniform_and_bounded(batch_size):
    sample_sizes = []

    def count_bins(values):
        sample_sizes.append(len(values))
        return np.bincount(values[:, 0].astype(int))

    reference = SimpleNamespace(count_bins=count_bins)
    model = SimpleNamespace(classes=("normal", "dos"), drift_reference=reference)
    sampler = TrafficSampler(SimpleNamespace(model=model))
    labels = np.repeat(np.int32([0, 1]), [15_000, 5000])
    for start in range(0, len(labels), batch_size):
        batch_labels = labels[start : start + batch_size]
        sampler.add_rows(batch_labels[:, None].astype(float), batch_labels)
    assert sampler.class_counts == [15_000, 5000]
    assert sampler.estimate_histograms() == pytest.approx([15_000, 5000], rel=0.02)
    assert sample_sizes[0] <= MAX_SAMPLE_ROWS + 5


@pytest.mark.both_databases
def test_drift_report_identifies_the_changed_feature(live_model, api, cli):
    assert not api.get("/models/default/drift").json()["enough"]
    cli("drift")
    api.post("/classify", json=generate_records(300))
    report = api.get("/models/default/drift").json()
    assert report["records"] == 300
    assert not any(feature["drifted"] for feature in report["features"])

    api.post("/classify", json=[record | {"duration": 10**6} for record in generate_records(900)])
    report = api.get("/models/default/drift").json()
    assert [drift["feature"] for drift in report["features"] if drift["drifted"]] == ["duration"]
    output = cli("drift").stdout
    assert "1 of 41" in output
    assert "picket models renew" in output


def test_audit_log_records_the_actor_and_is_paginated(live_model, api, cli):
    api.delete("/models/default").raise_for_status()
    latest, *earlier_entries = api.get("/audit").json()["entries"]
    assert (latest["action"], latest["subject"]) == ("delete", "default")
    assert latest["actor"].startswith("admin-")
    assert api.get(f"/audit?before={latest['id']}").json()["entries"] == earlier_entries
    assert "train" in cli("audit").stdout
