"""Periodic background tasks."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from picket.training.core.errors import PicketError

logger = logging.getLogger("app.background")

type PeriodicTask = Callable[[], object]


@contextmanager
def run_periodically(interval_seconds_by_task: Mapping[PeriodicTask, float]) -> Iterator[None]:
    """Run each task repeatedly on its own thread until the block exits.

    A task first runs after one interval. If it raises, it runs again after the next interval.
    """
    stop_event = threading.Event()
    threads = [
        threading.Thread(target=_repeat_task, args=(task, interval, stop_event), daemon=True)
        for task, interval in interval_seconds_by_task.items()
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def _repeat_task(task: PeriodicTask, interval_seconds: float, stop_event: threading.Event) -> None:
    is_failing = False
    while not stop_event.wait(interval_seconds):
        try:
            task()
        except Exception as error:
            # Log only the first of consecutive failures, so that an outage is logged once.
            if not is_failing:
                task_name = (task.func if isinstance(task, partial) else task).__qualname__
                is_unexpected = not isinstance(error, PicketError)
                logger.error("%s failed: %s", task_name, error, exc_info=is_unexpected)
            is_failing = True
        else:
            is_failing = False
