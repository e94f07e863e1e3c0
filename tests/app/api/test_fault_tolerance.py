"""Server behaviour during version changes, database outages, a full disk and SIGTERM."""

import http.client
import json
import os
import time
from contextlib import closing

import pytest
from sqlalchemy import event, text

from picket.app.registry.models import store_model
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.core.archive import pack_archive
from picket.training.datasets.kdd_records import generate_connections
from tests.app.api.responses import count_worker_processes
from tests.processes import run_server, wait_until
from tests.workloads import (
    create_http_client,
    generate_records,
    get_job,
    run_scoring_load,
    submit_enrolments,
)

OUTAGE_SECONDS = 10


def test_responses_match_their_version_during_promotion_and_rollback(
    live_model, database, create_api_key
):
    second_model = train_connection_model(
        generate_connections(600, seed=5), TrainingOptions(map_size=5)
    )
    with database.begin_write() as session:
        store_model(session, "default", second_model, actor="test")
    key, batch = create_api_key(), generate_records(20)
    with (
        run_server("serve", "--workers", 2, "--no-job-worker") as server,
        create_http_client(server, key) as client,
    ):
        expected_by_version = {
            version: client.post(f"/classify?version={version}", json=batch).json()
            for version in (1, 2)
        }
        with run_scoring_load(server, key, batch) as responses:
            wait_until(lambda: count_worker_processes(responses) == 2)
            for _ in range(20):
                for action, body, live in (("promote", {"version": 2}, 2), ("rollback", None, 1)):
                    client.post(f"/models/default/{action}", json=body).raise_for_status()
                    wait_until(lambda live=live: responses[-1].json()["version"] == live)
    assert expected_by_version[1]["results"] != expected_by_version[2]["results"]
    assert {response.status_code for response in responses} == {200}
    assert all(
        response.json() == expected_by_version[response.json()["version"]] for response in responses
    )


class TestWithDedicatedCluster:
    @pytest.fixture
    def database_url(self, dedicated_cluster, monkeypatch):
        url = dedicated_cluster.create_database()
        monkeypatch.setenv("PICKET_DATABASE_URL", url)
        return url

    def test_scoring_continues_during_a_postgresql_outage_and_writes_recover(
        self, live_model, database, create_api_key, dedicated_cluster
    ):
        key, new_key = create_api_key(), {"name": "siem", "scope": "read"}
        with (
            run_server("serve") as server,
            create_http_client(server, key) as client,
            run_scoring_load(server, key, generate_records(1)) as responses,
        ):
            wait_until(lambda: "waiting for jobs" in server.read_log())
            dedicated_cluster.stop()
            count_before_outage = len(responses)
            time.sleep(OUTAGE_SECONDS)
            error_response = client.post("/keys", json=new_key)
            assert (error_response.status_code, error_response.headers["retry-after"]) == (503, "2")
            assert client.get("/health/ready").status_code == 200
            assert "picket_registry_up 0.0" in client.get("/metrics").text
            assert len(responses) > count_before_outage + OUTAGE_SECONDS

            dedicated_cluster.start()
            assert client.post("/keys", json=new_key).status_code == 201
            (job_id,) = submit_enrolments(database)
            wait_until(lambda: get_job(database, job_id).status == "succeeded")
            assert client.get("/models/default/drift").json()["records"] > 0
        assert {response.status_code for response in responses} == {200}


def test_full_disk_returns_507_and_leaves_the_registry_intact(live_model, api, database):
    engine = api.app.runtime.database.engine

    # At this page limit SQLite reports SQLITE_FULL, as it does for a full disk.
    def limit_page_count(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")

    event.listen(engine, "checkout", limit_page_count)
    for path, content in (
        ("/models/default/versions", pack_archive(live_model)),
        ("/datasets?kind=connections", os.urandom(2**20).hex()),
    ):
        response = api.post(path, content=content)
        assert (response.status_code, response.json()["code"]) == (507, "disk_full")
    assert api.post("/classify", json=generate_records(1)).status_code == 200
    assert len(api.get("/models/default").json()["versions"]) == 1
    assert api.get("/datasets").json() == {"datasets": []}
    with database.begin_read() as session:
        assert session.scalar(text("PRAGMA integrity_check")) == "ok"

    event.remove(engine, "checkout", limit_page_count)
    engine.dispose()
    assert (
        api.post("/models/default/versions", content=pack_archive(live_model)).json()["version"]
        == 2
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_completes_requests_in_progress(live_model, create_api_key, tmp_path, workers):
    body = json.dumps(generate_records(500)).encode()
    headers = {"Authorization": f"Bearer {create_api_key()}"}
    (temporary_directory := tmp_path / "temporary_directory").mkdir()
    with run_server(
        "serve", "--workers", workers, env={"TMPDIR": str(temporary_directory)}
    ) as server:
        address = server.url.removeprefix("http://")

        def send_body_with_sigterm():
            yield body[:1000]
            server.process.terminate()
            wait_until(lambda: "Waiting for connections to close" in server.read_log())
            yield body[1000:]

        with closing(http.client.HTTPConnection(address)) as connection:
            # This request ensures that a worker has accepted the connection.
            connection.request("GET", "/health/ready")
            connection.getresponse().read()
            connection.request("POST", "/classify", send_body_with_sigterm(), headers)
            response = connection.getresponse()
            assert (response.status, len(json.load(response)["results"])) == (200, 500)
        server.process.wait()
        assert response.headers["x-request-id"] in server.read_log()
    assert list(temporary_directory.iterdir()) == []
