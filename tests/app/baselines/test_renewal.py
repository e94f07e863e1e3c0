"""A sensor's baseline from its first training to its renewal, through HTTP and the command line."""

import json
import threading
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from sqlalchemy import select
from starlette.testclient import TestClient

from picket.app.api.application import create_app
from picket.app.baselines.samples import MAX_SAMPLE_DAYS, decode_rows, load_normal_rows
from picket.app.core.settings import load_settings
from picket.app.db.baseline_tables import BaselineRow, FeatureSampleRow
from picket.app.db.tables import SegmentRow
from picket.app.ingest.segments import SegmentKind, StoredRows
from picket.app.jobs import queue
from picket.app.jobs.handlers import JobContext, execute_job
from picket.app.jobs.renewal import renew_baselines
from picket.app.jobs.worker import Worker
from picket.app.registry.models import load_model, store_model
from picket.app.runtime import Runtime
from picket.training.core.progress import ignore_progress
from picket.training.datasets.office import DAY, MONDAY, format_zeek_log
from picket.training.pipeline.feature_sample import MAX_DAILY_ROWS
from picket.training.pipeline.renewal import AlertRows, evaluate_candidate

MODEL, SCANNER = "baseline-edge", "10.0.7.7"


def build_day(day, row_count=2400, *, size_factor=1, has_scan=False):
    """Return a conn.log of one day's web sessions, and optionally a scan of 100 ports."""
    rng = np.random.default_rng(day)
    sent = (size_factor * rng.lognormal(7, 0.5, row_count)).astype(int)
    rows = pl.DataFrame(
        {
            "ts": MONDAY + DAY * (day + rng.random(row_count)),
            "id.orig_h": [f"10.0.1.{number}" for number in rng.integers(1, 200, row_count)],
            "id.orig_p": rng.integers(32768, 61000, row_count),
            "id.resp_h": [f"10.0.0.{number}" for number in rng.integers(1, 5, row_count)],
            "id.resp_p": 443,
            "proto": "tcp",
            "conn_state": "SF",
            "orig_pkts": 5 + sent // 1400,
            "orig_ip_bytes": sent + 200,
            "resp_pkts": 9,
            "resp_ip_bytes": rng.lognormal(9, 0.5, row_count).astype(int),
        }
    )
    if has_scan:
        ports = np.arange(1, 101)
        scan = {"ts": MONDAY + DAY * (day + 0.5) + ports / 10, "id.resp_p": ports}
        scan |= {"id.orig_h": SCANNER, "id.orig_p": 40_000, "id.resp_h": "10.0.0.45"}
        scan |= {"proto": "tcp", "conn_state": "S0", "orig_pkts": 1, "orig_ip_bytes": 60}
        scan |= {"resp_pkts": 0, "resp_ip_bytes": 0}
        rows = pl.concat([rows, pl.DataFrame(scan)], how="diagonal_relaxed")
    return format_zeek_log("conn", rows.sort("ts").with_columns(uid=pl.format("C{}", "ts")))


class Sensor:
    """Posts logs to a service whose background tasks run only when the test calls them."""

    def __init__(self, runtime, api):
        self.runtime, self.database, self.api = runtime, runtime.database, api

    def post_log(self, log, **query):
        response = self.api.post("/ingest", params={"sensor": "edge", **query}, content=log)
        assert response.status_code == 200, response.text
        self.runtime.analyser.finish_analyses()
        renew_baselines(self.database, self.runtime.settings)
        self.runtime.models.refresh_models()
        return response.json()

    def run_day(self, day, **options):
        receipt = self.post_log(build_day(day, **options))
        while lease := queue.claim_job(self.database, "test", 600):
            context = JobContext(self.database, lease.actor, ignore_progress, ())
            commit = execute_job(lease.spec, context)
            with self.database.begin_write() as session:
                commit(session)
                queue.finish_job(queue.lock_leased_job(session, lease), "succeeded", "done")
        return receipt

    def get_baseline(self):
        (baseline,) = self.api.get("/baselines").json()["baselines"]
        return baseline

    def mark_scan(self, status):
        (alert,) = self.api.get("/alerts", params={"label": "port_scan"}).json()["alerts"]
        self.api.patch(f"/alerts/{alert['id']}", json={"status": status}).raise_for_status()

    def load_normal_rows(self):
        with self.database.begin_read() as session:
            return load_normal_rows(session, session.scalars(select(BaselineRow)).one())


@pytest.fixture
def sensor(create_api_key):
    headers = {"Authorization": f"Bearer {create_api_key()}"}
    runtime = Runtime(load_settings())
    runtime.keys.refresh_keys()
    with closing(runtime.database), closing(runtime.monitor):
        yield Sensor(runtime, TestClient(create_app(runtime), headers=headers))


@pytest.mark.both_databases
def test_a_baseline_is_trained_evaluated_renewed_and_rolled_back(sensor, cli):
    sensor.run_day(0)
    assert (sensor.get_baseline()["status"], sensor.get_baseline()["live_version"]) == (
        "shadow",
        None,
    )
    assert sensor.run_day(1)["scored"] == 0
    assert sensor.get_baseline()["live_version"] == 1
    assert sensor.run_day(2, has_scan=True)["scored"] == 2500
    sensor.run_day(3)
    live_version = sensor.get_baseline()["live_version"]
    assert live_version > 1
    (alert,) = sensor.api.get("/alerts", params={"label": "port_scan"}).json()["alerts"]
    assert alert["model"] == MODEL
    entries = sensor.api.get("/audit").json()["entries"]
    decision = next(entry for entry in entries if entry["action"] == "accept")
    assert "budget 1.00%" in decision["detail"]
    assert decision["detail"] in cli("models", "baselines").stdout
    cli("models", "rollback", MODEL)
    assert sensor.get_baseline()["live_version"] < live_version


def test_a_worker_runs_the_training_job(sensor):
    sensor.post_log(build_day(0))
    assert sensor.get_baseline()["status"] == "training"
    Worker(sensor.database, sensor.runtime.settings, threading.Event()).run_queued_jobs()
    job = sensor.api.get(f"/jobs/{sensor.get_baseline()['job_id']}").json()
    assert (job["status"], job["result"]["version"]) == ("succeeded", 1)


def test_a_candidate_above_the_budget_is_rejected(sensor):
    sensor.run_day(0)
    sensor.run_day(1, size_factor=300)
    baseline = sensor.get_baseline()
    assert baseline["live_version"] is None
    assert "version 1 rejected because it exceeds" in baseline["last_decision"]
    assert sensor.run_day(2)["scored"] == 0


def test_rows_of_open_and_true_alerts_are_not_normal(sensor):
    sensor.post_log(build_day(0, has_scan=True))
    for status, expected_count in (("true", 0), ("open", 0), ("false", 100)):
        sensor.mark_scan(status)
        rows = sensor.load_normal_rows()
        assert (len(rows), len(rows.filter(source=SCANNER))) == (
            2400 + expected_count,
            expected_count,
        )


def test_true_marks_add_svms_and_reject_a_candidate_that_misses_them(sensor):
    sensor.run_day(0, has_scan=True)
    sensor.mark_scan("true")
    sensor.run_day(1)
    sensor.run_day(2)
    with sensor.database.begin_read() as session:
        _, model = load_model(session, MODEL, 2)
        rows = decode_rows(session.scalars(select(FeatureSampleRow.content)))
    assert model.classes == ("normal", "port_scan")
    assert model.svms
    assert model.rankings

    sensor.mark_scan("false")
    sensor.run_day(3)
    sensor.run_day(4)
    with sensor.database.begin_read() as session:
        _, tolerant_model = load_model(session, MODEL, sensor.get_baseline()["candidate_version"])
    scan = AlertRows(7, "port_scan", rows.filter(source=SCANNER))
    normal_rows = rows.remove(source=SCANNER)
    assert evaluate_candidate(model, model, normal_rows, [scan]).rejection is None
    assert "true alert" in evaluate_candidate(tolerant_model, model, normal_rows, [scan]).rejection


def test_a_user_trained_model_is_renewed_only_on_request(sensor, cli, tmp_path):
    (tmp_path / "conn.log").write_bytes(build_day(9))
    cli("train", "connections", tmp_path / "conn.log")
    sensor.run_day(0)
    assert sensor.get_baseline()["status"] == "frozen"
    assert sensor.api.get("/jobs").json()["jobs"] == []
    assert "egde" in cli("models", "renew", "--sensor", "egde", code=1).stderr
    cli("models", "renew", "--sensor", "edge")
    sensor.run_day(1)
    sensor.run_day(2)
    baseline = sensor.get_baseline()
    assert (baseline["model"], baseline["live_version"]) == ("default", 2), baseline

    sensor.post_log(build_day(2, 10), sensor="other")
    response = sensor.api.patch("/baselines/other", json={"enabled": True})
    assert response.json()["code"] == "model_already_renewed"


def test_a_version_that_a_user_promotes_stops_automatic_renewal(sensor, cli):
    sensor.run_day(0)
    with sensor.database.begin_write() as session:
        store_model(session, MODEL, load_model(session, MODEL)[1], actor="analyst")
    cli("models", "promote", MODEL, 2)
    assert sensor.run_day(1)["scored"] == 2400
    assert (sensor.get_baseline()["status"], sensor.get_baseline()["live_version"]) == ("frozen", 2)


def test_the_sample_is_bounded_and_independent_of_batch_boundaries(sensor):
    lines = build_day(20, 9000).splitlines(keepends=True)
    sensor.post_log(b"".join(lines), sensor="whole")
    for start in range(0, len(lines), 3001):
        sensor.post_log(b"".join(lines[start : start + 3001]), sensor="parts")
    with sensor.database.begin_read() as session:
        whole, parts = (
            load_normal_rows(session, row) for row in session.scalars(select(BaselineRow))
        )
    assert len(whole) == MAX_DAILY_ROWS
    assert whole.sort("key").equals(parts.sort("key"))

    sensor.post_log(b"".join(build_day(day, 100) for day in range(20)), sensor="whole")
    with sensor.database.begin_read() as session:
        days = session.scalars(select(FeatureSampleRow.day).filter_by(stream_id=1)).all()
    assert sorted(days) == [MONDAY // DAY + day for day in range(21 - MAX_SAMPLE_DAYS, 21)]


@pytest.mark.parametrize(
    ("status", "is_learned"), [("open", False), ("true", False), ("false", True)]
)
def test_the_history_omits_contacts_of_open_and_true_alerts(sensor, status, is_learned):
    sensor.post_log(build_day(0, 50, has_scan=True))
    sensor.mark_scan(status)
    sensor.post_log(build_day(10, 1200))
    with sensor.database.begin_read() as session:
        segments = session.scalars(select(SegmentRow)).all()
    sources = set(StoredRows.from_segments(segments, SegmentKind.HISTORY).rows["source"])
    assert sources - {SCANNER}
    assert (SCANNER in sources) == is_learned


def test_an_invalid_model_name_is_an_error(cli):
    assert json.loads(cli("models", "baselines", "--json").stdout) == {"baselines": []}
    assert "model" in cli("models", "renew", "no/such", code=1).stderr
