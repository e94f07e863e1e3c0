"""Synthetic datasets, jobs and HTTP load for tests of the service."""

import io
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import msgspec

from picket.app.core.settings import load_settings
from picket.app.jobs import queue
from picket.app.jobs.uploads import store_upload
from picket.app.jobs.worker import Worker
from picket.app.schemas.jobs import TrainCommands, TrainConnections, UploadQuery
from picket.training.datasets.command_histories import generate_histories
from picket.training.datasets.kdd_records import generate_connections
from tests.processes import PICKET_EXECUTABLE, stop_process


def generate_records(row_count, seed=1):
    table = generate_connections(row_count, seed)
    return [
        {name: table.get_value(row, index) for index, name in enumerate(table.schema.names)}
        for row in range(row_count)
    ]


def generate_labelled_csv(row_count, seed=1):
    labels = generate_connections(row_count, seed).labels.decode_names()
    records = generate_records(row_count, seed)
    lines = [
        [*records[0], "label"],
        *([*record.values(), label] for record, label in zip(records, labels, strict=True)),
    ]
    return "".join(",".join(map(str, line)) + "\n" for line in lines).encode()


def generate_history():
    return "\n".join(next(iter(generate_histories(command_count=1000).values()))).encode()


def upload_dataset(database, content, **query):
    return store_upload(database, io.BytesIO(content), UploadQuery(**query), actor="test").id


def submit_job(database, spec):
    with database.begin_write() as session:
        return queue.submit_job(session, spec, actor="test").id


def submit_training(database, row_count=600):
    dataset = upload_dataset(database, generate_labelled_csv(row_count), kind="connections")
    return submit_job(database, TrainConnections(datasets=[dataset]))


def submit_enrolments(database, count=1):
    dataset = upload_dataset(database, generate_history(), kind="commands", user="alice")
    return [submit_job(database, TrainCommands(datasets=[dataset])) for _ in range(count)]


def get_job(database, job_id):
    with database.begin_read() as session:
        return queue.describe_job(session, job_id)


def run_queued_jobs(database):
    Worker(database, load_settings(), threading.Event()).run_queued_jobs()


@contextmanager
def run_worker():
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([PICKET_EXECUTABLE, "worker"], stderr=log)
        try:
            yield process
        finally:
            stop_process(process)
            log.seek(0)
            print(log.read().decode())


def create_http_client(server, key, **options):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.Client(base_url=server.url, headers=headers, timeout=60, **options)


@contextmanager
def run_scoring_load(server, key, batch):
    """Post `batch` to /classify continuously, and yield the growing list of responses.

    Each request opens a new connection, so the load reaches every server worker.
    """
    responses, stop_event, body = [], threading.Event(), msgspec.json.encode(batch)

    def send_requests():
        with create_http_client(
            server, key, limits=httpx.Limits(max_keepalive_connections=0)
        ) as client:
            while not stop_event.wait(0.01):
                responses.append(client.post("/classify", content=body))

    with ThreadPoolExecutor() as executor:
        senders = [executor.submit(send_requests) for _ in range(2)]
        try:
            yield responses
        finally:
            stop_event.set()
        for sender in senders:
            sender.result()
