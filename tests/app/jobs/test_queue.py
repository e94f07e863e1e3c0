import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from picket.app.jobs import queue
from tests.workloads import (
    generate_labelled_csv,
    get_job,
    run_queued_jobs,
    submit_enrolments,
    upload_dataset,
)


def claim_and_expire_job(database):
    lease = queue.claim_job(database, "worker-1", lease_seconds=-1)
    queue.requeue_expired_jobs(database)
    return lease


@pytest.mark.both_databases
def test_job_is_accepted_listed_and_cancelled(api, database):
    dataset_id = upload_dataset(database, b"1,2\n", kind="connections")
    response = api.post("/jobs", json={"kind": "rank", "datasets": [dataset_id]})
    assert (response.status_code, response.headers["location"]) == (202, "/jobs/1")
    assert api.get("/jobs?status=queued").json() == {"jobs": [response.json()]}
    assert api.post("/jobs/1/cancel").json()["status"] == "cancelled"
    assert api.post("/jobs/1/cancel").status_code == 409
    assert queue.claim_job(database, "worker-1", 10) is None
    assert api.get("/jobs?status=queued").json() == {"jobs": []}


@pytest.mark.parametrize(
    ("spec", "status", "invalid_value"),
    [
        ({"kind": "rank", "datasets": [2]}, 404, "dataset 2"),
        ({"kind": "rank", "datasets": ["/etc/passwd"]}, 422, "datasets.0"),
        ({"kind": "rank", "datasets": [1], "url": "http://localhost"}, 422, "url"),
        ({"kind": "rank", "datasets": [1], "options": {"rules": "/etc/passwd"}}, 422, "rule"),
        ({"kind": "rank", "datasets": [1], "table": {"lable": "x"}}, 422, "lable"),
        ({"kind": "train-commands", "datasets": [1]}, 422, "connections"),
        ({"kind": "evaluate", "datasets": [1]}, 404, "default"),
        ({"kind": "train-connections", "datasets": [1], "options": {"seed": -1}}, 422, "seed"),
        ({"datasets": [1]}, 422, "kind"),
    ],
)
def test_invalid_job_is_rejected_on_submission(api, database, spec, status, invalid_value):
    upload_dataset(database, b"1,2\n", kind="connections")
    response = api.post("/jobs", json=spec)
    assert response.status_code == status
    assert invalid_value in response.json()["detail"]


@pytest.mark.both_databases
def test_concurrent_workers_claim_each_job_once(database):
    submitted_ids = submit_enrolments(database, 30)

    def claim_all_jobs(name):
        return list(iter(lambda: queue.claim_job(database, name, 60), None))

    with ThreadPoolExecutor(4) as executor:
        claimed_ids = [
            lease.job_id for leases in executor.map(claim_all_jobs, "abcd") for lease in leases
        ]
    assert sorted(claimed_ids) == submitted_ids


@pytest.mark.both_databases
def test_expired_lease_cannot_lock_the_job(database):
    submit_enrolments(database)
    expired_lease = claim_and_expire_job(database)
    current_lease = queue.claim_job(database, "worker-2", 60)
    queue.requeue_expired_jobs(database)
    with database.begin_write() as session:
        assert queue.lock_leased_job(session, current_lease).attempts == 2
        with pytest.raises(queue.LeaseLostError):
            queue.lock_leased_job(session, expired_lease)


def test_job_fails_after_the_maximum_number_of_expired_leases(database):
    (job_id,) = submit_enrolments(database)
    for _ in range(queue.MAX_ATTEMPTS):
        claim_and_expire_job(database)
    assert get_job(database, job_id).status == "failed"
    assert get_job(database, job_id).error == "the worker's lease expired; failed after 3 attempts"


def test_invalid_data_fails_the_job_without_retry_and_reports_the_file_name(
    cli, database, tmp_path
):
    (tmp_path / "flows.csv").write_bytes(generate_labelled_csv(50) + b"0,tcp\n")
    dataset_id = int(
        cli("datasets", "upload", tmp_path / "flows.csv", "--kind", "connections").stdout
    )
    job_id = int(
        cli("jobs", "submit", json.dumps({"kind": "rank", "datasets": [dataset_id]})).stdout
    )
    run_queued_jobs(database)
    assert "job 1 failed: flows.csv, line 52" in cli("jobs", "wait", job_id, code=1).stderr
    assert json.loads(cli("jobs", "show", job_id, "--json").stdout)["attempts"] == 1
    assert "flows.csv" in cli("jobs", "list").stdout
    assert "flows.csv" in cli("datasets", "list").stdout


def test_version_is_stored_when_its_promotion_is_rejected(live_model, api, database):
    dataset_id = upload_dataset(database, generate_labelled_csv(300), kind="connections")
    api.post(
        "/jobs",
        json={"kind": "train-connections", "datasets": [dataset_id], "promote": True}
        | {"table": {"categories": ["land"]}},
    )
    run_queued_jobs(database)
    result = api.get("/jobs/1").json()["result"]
    assert "land" in result["promotion_refused"]
    assert api.get(result["link"]).json()["live"] is result["live"] is False


@pytest.mark.both_databases
@pytest.mark.parametrize("label", ["\0", "\ud800"])
def test_nul_or_surrogate_in_a_job_spec_is_a_handled_error(api, database, label):
    dataset_id = upload_dataset(database, generate_labelled_csv(50), kind="connections")
    spec = {"kind": "rank", "datasets": [dataset_id], "table": {"label": label}}
    headers = {"Content-Type": "application/json"}
    if api.post("/jobs", content=json.dumps(spec), headers=headers).status_code != 422:
        run_queued_jobs(database)
        assert ascii(label) in api.get("/jobs/1").json()["error"]
