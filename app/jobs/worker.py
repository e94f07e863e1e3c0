"""The job worker, which claims one job at a time and runs each attempt in a child process.

The child reports progress and failure through a pipe, and commits success to the registry
itself. It can therefore be killed at any point without leaving a partial result.
"""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from pydantic_core import to_jsonable_python

from picket.app.core.logs import configure_logging
from picket.app.core.periodic import PeriodicTask, run_periodically
from picket.app.core.settings import Settings
from picket.app.datasets.store import delete_abandoned_datasets
from picket.app.db.database import Database
from picket.app.db.retention import delete_expired_history
from picket.app.db.tables import JobRow
from picket.app.errors import DiskFullError, UnavailableError
from picket.app.jobs import queue
from picket.app.jobs.queue import Lease, LeaseLostError
from picket.training.core.errors import PicketError
lazy from picket.app.jobs.handlers import CommitCallback, JobContext, execute_job
lazy from picket.training.core.parallel import use_dask_scheduler

logger = logging.getLogger("app.jobs.worker")

POLL_INTERVAL_SECONDS = 0.25
LEASE_RENEWAL_INTERVAL_SECONDS = 0.5
REQUEUE_INTERVAL_SECONDS = 1
CLEANUP_INTERVAL_SECONDS = 60
TERMINATE_TIMEOUT_SECONDS = 10
NICE_INCREMENT = 5
"""Linux then gives a job a quarter of a core that one normal process also wants."""
START_DELAY_SECONDS = 3
"""Lets a server load its models before its worker starts, and limits the restart rate."""


@dataclass(frozen=True)
class ProgressReport:
    stage: str
    fraction: float


@dataclass(frozen=True)
class FailureReport:
    message: str
    is_retryable: bool = False


def run_worker(settings: Settings, stop_event: threading.Event) -> None:
    """Run jobs until `stop_event`, SIGTERM or SIGINT. An interrupted job is requeued."""
    configure_logging()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    with closing(Database(settings.database_url)) as database:
        worker = Worker(database, settings, stop_event)
        logger.info("worker %s is waiting for jobs", worker.name)
        intervals: dict[PeriodicTask, float] = {
            worker.run_queued_jobs: POLL_INTERVAL_SECONDS,
            partial(queue.requeue_expired_jobs, database): REQUEUE_INTERVAL_SECONDS,
            partial(delete_abandoned_datasets, database): CLEANUP_INTERVAL_SECONDS,
            partial(delete_expired_history, database, settings): CLEANUP_INTERVAL_SECONDS,
        }
        with run_periodically(intervals):
            # `stop_event.wait()` could deadlock: the signal handler needs the event's lock.
            while not stop_event.is_set():
                time.sleep(POLL_INTERVAL_SECONDS)


@contextmanager
def run_background_worker(settings: Settings) -> Iterator[None]:
    """Run a worker in a child process until the block exits, and restart it if it dies."""
    stop_event = threading.Event()

    def supervise_worker() -> None:
        while not stop_event.wait(START_DELAY_SECONDS):
            with _spawn_child_process(_run_child_worker, settings) as process:
                while process.is_alive():
                    if stop_event.wait(1):
                        return
            logger.error("the job worker exited with code %s; restarting it", process.exitcode)

    supervisor = threading.Thread(target=supervise_worker, daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stop_event.set()
        supervisor.join()


@dataclass(frozen=True)
class Worker:
    """Claims jobs, supervises their processes and records their failures."""

    database: Database
    settings: Settings
    stop_event: threading.Event

    @property
    def name(self) -> str:
        return f"{socket.gethostname()}:{os.getpid()}"

    def run_queued_jobs(self) -> None:
        """Run jobs until the queue is empty or `stop_event` is set."""
        while not self.stop_event.is_set() and (
            lease := queue.claim_job(self.database, self.name, self.settings.job_lease_seconds)
        ):
            logger.info("job started", extra={"fields": {"job": lease.job_id}})
            with suppress(LeaseLostError):
                self._supervise_attempt(lease)
            with self.database.begin_read() as session:
                job = session.get_one(JobRow, lease.job_id)
            fields = {"job": job.id, "status": job.status, "error": job.error}
            logger.info("job attempt ended", extra={"fields": fields})

    def _supervise_attempt(self, lease: Lease) -> None:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        with receiver, _spawn_child_process(_run_attempt, self.settings, lease, sender) as process:
            sender.close()
            if self.settings.job_priority != "normal" and process.pid:
                # Set by the parent, so that it also applies to the child's imports.
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + NICE_INCREMENT)
            failure = self._receive_reports(lease, receiver)
        with self.database.begin_write() as session:
            # Raises LeaseLostError if the job succeeded, because success releases the lease.
            job = queue.lock_leased_job(session, lease)
            if failure and not failure.is_retryable:
                queue.finish_job(job, "failed", failure.message)
            elif self.stop_event.is_set():
                job.attempts -= 1
                queue.retry_job(job, "the worker was stopped")
            else:
                message = failure.message if failure else _describe_exit_code(process.exitcode)
                queue.retry_job(job, message)

    def _receive_reports(self, lease: Lease, receiver: Connection) -> FailureReport | None:
        """Store progress and renew the lease until the child exits or this worker stops."""
        fraction_by_stage: dict[str, float] = {}
        failure, has_exited = None, False
        while not has_exited and not self.stop_event.is_set():
            deadline = time.monotonic() + LEASE_RENEWAL_INTERVAL_SECONDS
            try:
                while (timeout := deadline - time.monotonic()) > 0 and receiver.poll(timeout):
                    match receiver.recv():
                        case ProgressReport(stage, fraction):
                            fraction_by_stage[stage] = fraction
                        case FailureReport() as report:
                            failure = report
            except EOFError:
                has_exited = True
            # The job continues during a database outage, and keeps its lease unless requeued.
            with suppress(UnavailableError), self.database.begin_write() as session:
                job = queue.lock_leased_job(session, lease)
                queue.renew_lease(session, job, self.settings.job_lease_seconds)
                job.update_progress(fraction_by_stage)
                fraction_by_stage = {}
        return failure


def _describe_exit_code(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "the job's process was killed by SIGKILL, possibly for lack of memory"
    return f"the job's process exited with code {exit_code}"


def _run_child_worker(settings: Settings) -> None:
    """Run the worker that a server spawned, until that server exits."""
    stop_event = threading.Event()
    _watch_parent_process(stop_event.set)
    try:
        run_worker(settings, stop_event)
    except PicketError as error:
        logger.error("the job worker cannot start: %s", error)
        sys.exit(1)


def _run_attempt(settings: Settings, lease: Lease, sender: Connection) -> None:
    """Run one attempt in the job's own process, and send any failure to the worker."""
    _watch_parent_process(lambda: os._exit(1))
    configure_logging()
    try:
        _execute_and_commit_job(settings, lease, sender)
    except (PicketError, OSError, MemoryError) as error:
        is_outage = isinstance(error, UnavailableError) and not isinstance(error, DiskFullError)
        sender.send(FailureReport(str(error) or "out of memory", is_retryable=is_outage))
    except Exception:
        logger.exception("job crashed", extra={"fields": {"job": lease.job_id}})
        sender.send(FailureReport(f"internal error; see job {lease.job_id} in the worker's log"))


def _execute_and_commit_job(settings: Settings, lease: Lease, sender: Connection) -> None:
    fraction_by_stage: dict[str, float] = {}

    def report_progress(stage: str, fraction: float) -> None:
        fraction_by_stage[stage] = fraction
        sender.send(ProgressReport(stage, float(fraction)))

    def execute_at_job_priority() -> CommitCallback:
        if settings.job_priority != "normal" and sys.platform == "linux":
            # Applies to this thread and the threads it starts. Neither policy preempts a request
            # on wake-up, but only SCHED_BATCH keeps a useful fraction of a busy core.
            policy = os.SCHED_IDLE if settings.job_priority == "idle" else os.SCHED_BATCH
            os.sched_setscheduler(0, policy, os.sched_param(0))
        with use_dask_scheduler(settings.dask_scheduler):
            context = JobContext(database, lease.actor, report_progress, settings.internal_networks)
            return execute_job(lease.spec, context)

    with closing(Database(settings.database_url)) as database, ThreadPoolExecutor(1) as executor:
        # Commit on the main thread: an idle-priority thread could block other writers.
        commit_result = executor.submit(execute_at_job_priority).result()
        with database.begin_write() as session:
            job = queue.lock_leased_job(session, lease)
            result = commit_result(session)
            job.result = to_jsonable_python(result, by_alias=True, inf_nan_mode="null")
            job.update_progress(fraction_by_stage)
            job.progress = 1.0
            queue.finish_job(job, "succeeded", "done")


@contextmanager
def _spawn_child_process(target: Callable[..., None], *arguments: object) -> Iterator[BaseProcess]:
    """Run `target(*arguments)` in a new process, which is terminated when the block exits."""
    # A forked process would inherit held locks and open database connections.
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.terminate()
        process.join(TERMINATE_TIMEOUT_SECONDS)
        process.kill()
        process.join()


def _watch_parent_process(on_exit: Callable[[], object]) -> None:
    """Call `on_exit` when the parent process exits. Ignore SIGINT, which the parent handles."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent() -> None:
        parent.join()
        on_exit()

    threading.Thread(target=wait_for_parent, daemon=True).start()
