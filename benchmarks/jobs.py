"""Scoring latency while jobs run, and the duration of a job while every core is busy."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks import inputs
from benchmarks.harness import Harness, Measurement
from picket.app.client import Client
from picket.app.schemas.jobs import TrainConnections
from tests.processes import wait_until
from tests.workloads import generate_labelled_csv, generate_records

TRAINING_ROW_COUNT = 20_000


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    training_file = harness.work_directory / "connections.csv"
    training_file.write_bytes(generate_labelled_csv(300 if harness.quick else TRAINING_ROW_COUNT))
    harness.run_picket("train", "connections", training_file)
    bodies = [inputs.encode_json([record]) for record in generate_records(1000)]
    headers = harness.create_auth_headers()
    with (
        harness.start_picket_server(single_core=False) as server,
        Client(server.url, headers["Authorization"].split()[1]) as client,
        training_file.open("rb") as file,
    ):
        spec = TrainConnections(datasets=[client.datasets.upload(file, "rows").id], model="other")

        def measure_p99_ms() -> float:
            return harness.run_load(
                f"{server.url}/classify", bodies, headers, connection_count=1, repeat_count=1
            ).p99_ms

        def get_job_seconds(job_id: int) -> float:
            job = client.jobs.wait(job_id)
            assert job.status == "succeeded" and job.started_at and job.finished_at
            return (job.finished_at - job.started_at).total_seconds()

        idle_seconds = get_job_seconds(client.jobs.submit(spec).id)
        idle_p99_ms = statistics.median(measure_p99_ms() for _ in range(harness.repeat_count))

        # The load lasts until the job has finished, so a starved job cannot pass.
        job_id = client.jobs.submit(spec).id
        wait_until(lambda: client.jobs.get_job(job_id).started_at)
        p99_samples = [measure_p99_ms()]
        while not client.jobs.get_job(job_id).finished_at:
            p99_samples.append(measure_p99_ms())
        yield Measurement(
            "/classify, 1 record, p99 during a training job",
            statistics.median(p99_samples),
            "ms",
            "idle",
            idle_p99_ms,
            better="lower",
            target_ratio=0.5,
            note=f"one client; the job finished in {get_job_seconds(job_id):.1f} s under this load",
        )

        with ExitStack() as competitors:
            for _ in os.sched_getaffinity(0):
                process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                competitors.enter_context(process)
                competitors.callback(process.kill)
            busy_seconds = get_job_seconds(client.jobs.submit(spec).id)
        yield Measurement(
            "A training job while every core is busy",
            busy_seconds,
            "s",
            "on an idle host",
            idle_seconds,
            better="lower",
            target_ratio=0.15,
        )
