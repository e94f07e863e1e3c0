import gzip
import hashlib
import io
import random
import zipfile

import pytest
from sqlalchemy import func, select, update
from starlette.testclient import TestClient

from picket.app.api.application import create_app
from picket.app.core.settings import load_settings
from picket.app.datasets import store
from picket.app.db.tables import DatasetChunkRow, DatasetRow, get_utc_now
from picket.app.errors import ConflictError
from picket.app.jobs.uploads import CHUNK_BYTES
from picket.app.runtime import Runtime
from tests.workloads import generate_history, run_queued_jobs, submit_enrolments

UPLOAD_URL = "/datasets?kind=connections"


def read_dataset(database, dataset_id):
    return b"".join(store.read_chunks(database, dataset_id))


def count_dataset_and_chunk_rows(database):
    with database.begin_read() as session:
        return sum(
            session.scalar(select(func.count()).select_from(table))
            for table in (DatasetRow, DatasetChunkRow)
        )


def compress_zip(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.csv", content)
    return file.getvalue()


@pytest.mark.both_databases
@pytest.mark.parametrize("compress", [bytes, gzip.compress, compress_zip])
def test_upload_is_stored_unchanged_listed_and_deleted(api, database, compress):
    content = compress(random.Random(0).randbytes(2 * CHUNK_BYTES).hex().encode())
    dataset = api.post(f"{UPLOAD_URL}&name=../<b>.csv", content=content).json()
    assert dataset["size"] == len(content)
    assert dataset["sha256"] == hashlib.sha256(content).hexdigest()
    assert read_dataset(database, dataset["id"]) == content
    assert api.get("/datasets").json() == {"datasets": [dataset]}

    assert api.delete(f"/datasets/{dataset['id']}").status_code == 204
    assert api.delete(f"/datasets/{dataset['id']}").status_code == 404
    assert count_dataset_and_chunk_rows(database) == 0
    assert api.post(UPLOAD_URL, content=content).json()["id"] > dataset["id"]


@pytest.mark.parametrize(
    ("build_content", "status", "code"),
    [
        (lambda: gzip.compress(bytes(80 << 20)), 413, "decompression_bomb"),
        (lambda: compress_zip(bytes(80 << 20)), 413, "decompression_bomb"),
        (lambda: gzip.compress(generate_history())[:-20], 422, "unreadable_source"),
        (bytes, 422, "empty_upload"),
    ],
)
def test_rejected_upload_stores_no_rows(api, database, build_content, status, code):
    response = api.post(UPLOAD_URL, content=build_content())
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert count_dataset_and_chunk_rows(database) == 0


def test_size_limit_applies_to_a_chunked_body(database, create_api_key):
    headers = {"Authorization": f"Bearer {create_api_key()}"}
    app = create_app(Runtime(load_settings()), max_upload_bytes=2 << 20)
    with TestClient(app, headers=headers) as client:
        response = client.post(UPLOAD_URL, content=iter([b"1,2\n" * 2**18] * 3))
    assert (response.status_code, response.json()["code"]) == (413, "content_too_large")
    assert count_dataset_and_chunk_rows(database) == 0


def test_multipart_form_and_missing_kind_are_rejected(api):
    assert api.post(UPLOAD_URL, files={"file": b"1,2\n"}).status_code == 415
    assert api.post("/datasets", content=generate_history()).status_code == 422


@pytest.mark.parametrize("upload_method", ["api", "gzip", "cli"])
def test_only_command_names_are_stored(api, cli, database, tmp_path, upload_method):
    history = generate_history() + b"\nmysql -pS3cretArgument\nTypedPassw0rd\n"
    if upload_method == "cli":
        (tmp_path / "alice").write_bytes(history)
        cli("datasets", "upload", tmp_path / "alice", "--kind", "commands")
    else:
        content = gzip.compress(history) if upload_method == "gzip" else history
        api.post("/datasets?kind=commands&user=alice", content=content).raise_for_status()
    assert history.split()[0] in read_dataset(database, 1)
    registry_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("registry.db*"))
    assert b"S3cretArgument" not in registry_bytes
    assert b"TypedPassw0rd" not in registry_bytes


def test_arguments_are_removed_from_a_body_declared_as_reduced(api, database):
    payload = {"alice": {"commands": ["mysql -pS3cret"] * 5}}
    api.post("/datasets?kind=commands&reduced=true", json=payload).raise_for_status()
    assert b"mysql" in read_dataset(database, 1)
    assert b"S3cret" not in read_dataset(database, 1)


@pytest.mark.both_databases
def test_erased_user_is_removed_from_datasets(api, database):
    payload = {user: {"commands": ["ls"] * 5} for user in ("alice", "bob")}
    api.post("/datasets?kind=commands&reduced=true", json=payload).raise_for_status()
    with database.begin_write() as session:
        store.erase_user_data(session, "alice")
    assert b"alice" not in read_dataset(database, 1)
    assert api.get("/datasets").json()["datasets"][0]["size"] == len(read_dataset(database, 1)) > 0
    with database.begin_write() as session:
        store.erase_user_data(session, "bob")
    assert count_dataset_and_chunk_rows(database) == 0


def test_erased_user_is_removed_from_job_results(api, database):
    submit_enrolments(database)
    run_queued_jobs(database)
    assert api.get(api.get("/jobs/1").json()["result"]["users"]["alice"]["link"]).is_success
    api.delete("/users/alice").raise_for_status()
    assert "alice" not in api.get("/jobs/1").text + api.get("/datasets").text


@pytest.mark.both_databases
def test_dataset_of_an_active_job_cannot_be_deleted(api, database):
    (job_id,) = submit_enrolments(database)
    problem = api.delete("/datasets/1").json()
    assert (problem["code"], problem["details"]) == ("dataset_in_use", {"job_id": job_id})
    api.post(f"/jobs/{job_id}/cancel").raise_for_status()
    assert api.delete("/datasets/1").status_code == 204


def test_incomplete_upload_is_hidden_and_deleted_after_it_expires(api, database):
    with store.create_dataset(database, "partial", "connections", "test") as writer:
        writer.write_chunk(b"1,2\n")
    assert api.get("/datasets").json() == {"datasets": []}
    store.delete_abandoned_datasets(database)
    assert count_dataset_and_chunk_rows(database) == 2

    with database.begin_write() as session:
        session.execute(update(DatasetRow).values(created_at=get_utc_now() - store.UPLOAD_EXPIRY))
    store.delete_abandoned_datasets(database)
    assert count_dataset_and_chunk_rows(database) == 0
    with pytest.raises(ConflictError) as raised:
        writer.complete_dataset()
    assert raised.value.code == "upload_timeout"


def test_unknown_query_parameter_is_rejected(api):
    assert "usr" in api.post(f"{UPLOAD_URL}&usr=alice", content=b"a,b\n1,2\n").json()["detail"]
    assert api.get("/datasets").json() == {"datasets": []}
