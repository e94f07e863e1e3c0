"""An ordered parallel map that runs on local threads or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

lazy import distributed
lazy import joblib

from picket.training.core.errors import InputError, PicketError

DASK_TIMEOUT_SECONDS = 30

_dask_client: ContextVar[Any] = ContextVar("dask_client", default=None)


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each item, in input order.

    The calls run on one thread per core, or on Dask workers inside `use_dask_scheduler`.
    `function` must therefore be picklable and independent of the process that runs it.
    """
    if client := _dask_client.get():
        yield from _map_on_cluster(client, function, items)
    else:
        executor = joblib.Parallel(n_jobs=-1, prefer="threads", return_as="generator")
        yield from executor(joblib.delayed(function)(item) for item in items)


@contextmanager
def use_dask_scheduler(
    address: str | None, timeout_seconds: float = DASK_TIMEOUT_SECONDS
) -> Iterator[None]:
    """Make `parallel_map` use the Dask scheduler at `address`. None keeps local threads.

    Raises:
        PicketError: The scheduler is unreachable, or has no worker, after `timeout_seconds`.
    """
    if address is None:
        yield
        return
    with _connect_to_scheduler(address, timeout_seconds) as client, _dask_client.set(client):
        yield


def _connect_to_scheduler(address: str, timeout_seconds: float) -> Any:
    try:
        client_class: Any = distributed.Client
    except ImportError as error:
        raise InputError(
            "using a Dask scheduler requires the dask extra: install picket-ids[dask]",
            code="missing_extra",
            extra="dask",
        ) from error
    try:
        client = client_class(address, timeout=timeout_seconds, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PicketError(
            f"cannot connect to the Dask scheduler: {error}", code="dask_unreachable"
        ) from error
    try:
        client.wait_for_workers(1, timeout=timeout_seconds)
    except TimeoutError as error:
        client.close()
        raise PicketError(
            f"the Dask scheduler at {address} has no workers after {timeout_seconds} seconds",
            code="dask_no_workers",
        ) from error
    return client


def _map_on_cluster[T, R](
    client: Any, function: Callable[[T], R], items: Iterable[T]
) -> Iterator[R]:
    # `function` references the training data, so it is sent once, as a task's result. joblib's
    # backend would scatter it, and Dask cannot recompute scattered data after a worker fails.
    function_future = client.submit(lambda: function, pure=False)
    futures = [
        # The closure binds the item: Dask would parse a tuple or string argument as a task or key.
        client.submit(lambda function, item=item: function(item), function_future, pure=False)
        for item in items
    ]
    for future in futures:
        yield future.result()
