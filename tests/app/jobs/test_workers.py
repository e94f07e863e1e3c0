"""Workers as real processes, including recovery of their jobs after a crash."""

import os
import sys
from contextlib import ExitStack

import psutil
import pytest
from sqlalchemy import select

from picket.app.db.tables import VersionRow
from picket.app.jobs import queue
from tests.processes import run_server, wait_until
from tests.workloads import get_job, run_worker, submit_enrolments, submit_training


def list_version_numbers(database):
    with database.begin_read() as session:
        return sorted(session.scalars(select(VersionRow.number)))


def wait_for_job(database, job_id):
    wait_until(lambda: get_job(database, job_id).finished_at)
    return get_job(database, job_id)


def get_log_messages(database, job_id):
    return [line.message for line in get_job(database, job_id).log]


def find_spawned_children(pid):
    children = psutil.Process(pid).children()
    return [child for child in children if "spawn_main" in str(child.as_dict(["cmdline"]))]


def get_cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def suspend_job_process(worker):
    """Suspend and return the job's process once it is training, so that it cannot finish."""
    (process,) = wait_until(lambda: find_spawned_children(worker.pid))
    wait_until(lambda: any("sklearn" in library.path for library in process.memory_maps()))
    process.suspend()
    return process


@pytest.mark.both_databases
def test_each_job_stores_exactly_one_version_with_three_workers(database):
    with ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(run_worker())
        jobs = [wait_for_job(database, job_id) for job_id in submit_enrolments(database, 20)]
    assert {(job.status, job.attempts) for job in jobs} == {("succeeded", 1)}
    assert sorted(job.result["users"]["alice"]["version"] for job in jobs) == list(range(1, 21))
    assert list_version_numbers(database) == list(range(1, 21))
    assert len({job.log[1].message for job in jobs}) == 3


@pytest.mark.both_databases
def test_job_of_a_killed_worker_is_retried_without_a_partial_version(database, monkeypatch):
    monkeypatch.setenv("PICKET_JOB_LEASE_SECONDS", "3")
    job_id = submit_training(database)
    with run_worker() as first_worker:
        process = suspend_job_process(first_worker)
        first_worker.kill()
        first_worker.wait()
    process.resume()
    wait_until(lambda: has_exited(process))
    assert list_version_numbers(database) == []
    with run_worker():
        retried_job = wait_for_job(database, job_id)
    assert (retried_job.status, retried_job.attempts) == ("succeeded", 2)
    assert "the worker's lease expired; requeued" in get_log_messages(database, job_id)
    assert list_version_numbers(database) == [1]


def test_job_is_requeued_when_its_process_is_killed_or_its_worker_stops(database):
    job_id = submit_training(database)
    with run_worker() as worker:
        suspend_job_process(worker).kill()
        wait_until(lambda: get_job(database, job_id).attempts == 2)
    assert worker.returncode == 0
    assert any("SIGKILL" in line for line in get_log_messages(database, job_id))
    assert (get_job(database, job_id).status, get_job(database, job_id).attempts) == ("queued", 1)


def test_cancellation_terminates_a_running_job_without_a_version(database):
    job_id = submit_training(database)
    with run_worker() as worker:
        process = suspend_job_process(worker)
        with database.begin_write() as session:
            queue.cancel_job(session, job_id, actor="test")
        process.resume()
        wait_until(lambda: has_exited(process))
    assert get_job(database, job_id).status == "cancelled"
    assert list_version_numbers(database) == []


def test_job_gets_a_fraction_of_a_busy_core_by_default(database, monkeypatch):
    monkeypatch.delenv("PICKET_JOB_PRIORITY")
    submit_training(database, row_count=5000)
    with run_worker() as worker, ExitStack() as cleanup:
        job_process = suspend_job_process(worker)
        competitor = psutil.Popen([sys.executable, "-c", "while True: pass"])
        cleanup.callback(competitor.wait)
        cleanup.callback(competitor.kill)
        core = min(os.sched_getaffinity(0))
        for thread in (*job_process.threads(), *competitor.threads()):
            os.sched_setaffinity(thread.id, {core})
        job_start, competitor_start = map(get_cpu_seconds, (job_process, competitor))
        job_process.resume()
        wait_until(lambda: get_cpu_seconds(competitor) > competitor_start + 1.5)
        assert get_cpu_seconds(job_process) - job_start > 0.25
        assert job_process.nice() > competitor.nice()


def test_server_restarts_its_idle_priority_worker_which_exits_with_the_server(database, tmp_path):
    job_id = submit_training(database)
    with run_server(
        "serve", env={"PICKET_JOB_PRIORITY": "idle", "TMPDIR": str(tmp_path)}
    ) as server:
        (first_worker,) = wait_until(lambda: find_spawned_children(server.process.pid))
        (process,) = wait_until(lambda: find_spawned_children(first_worker.pid))
        wait_until(
            lambda: (
                os.SCHED_IDLE in {os.sched_getscheduler(thread.id) for thread in process.threads()}
            )
        )
        assert process.nice() > first_worker.nice()
        first_worker.kill()
        process.kill()
        (second_worker,) = wait_until(
            lambda: set(find_spawned_children(server.process.pid)) - {first_worker}
        )
        server.process.kill()
        server.process.wait()
        wait_until(lambda: has_exited(second_worker))
    assert get_job(database, job_id).finished_at is None
