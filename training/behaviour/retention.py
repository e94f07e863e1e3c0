"""Bounds the activity that one analysis holds, for a live sensor and for files of any size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from picket.training.behaviour.traffic import DAY, HOUR, build_traffic, extend_history
from picket.training.data.activity import Activity
from picket.training.data.addresses import Network
from picket.training.data.sorting import ExternalSorter

MAX_ROW_COUNT = 4_000_000
WINDOW_SECONDS = 8 * DAY
HISTORY_SECONDS = 90 * DAY
MAX_HISTORY_ROW_COUNT = 2_000_000
HOURLY_LIMIT_DIVISOR = 100
"""Over the row limit, one source, and all failed connections, keep 1/100 of it for each hour."""


def expire_activity(
    activity: Activity,
    history: pl.DataFrame,
    now: float,
    internal_networks: Sequence[Network] = (),
    max_row_count: int = MAX_ROW_COUNT,
    select_trusted: Callable[[pl.DataFrame], pl.DataFrame] = lambda rows: rows,
) -> tuple[Activity, pl.DataFrame]:
    """Move a sensor's oldest activity into its history, and return both.

    Activity expires in whole days after WINDOW_SECONDS. Above `max_row_count`, floods are
    truncated first, so that they cannot displace the evidence of slow attacks; then the oldest
    rows expire.

    Args:
        now: The sensor's current time, in seconds since 1970.
        select_trusted: Returns those of the expired connections that the history may learn.
    """
    cutoff = (now - WINDOW_SECONDS) // DAY * DAY
    if activity.row_count > max_row_count:
        activity = truncate_floods(activity, max_row_count // HOURLY_LIMIT_DIVISOR)
        times = pl.concat([activity.connections["time"], activity.events["time"]]).sort()
        # The margin spares the next batches another expiry.
        kept_count = max_row_count * 9 // 10
        cutoff = max(cutoff, times[-kept_count]) if len(times) > kept_count else cutoff
    expired = activity.filter_rows(pl.col("time") < cutoff)
    if expired.row_count:
        traffic = build_traffic(expired, history, internal_networks)
        history = extend_history(replace(traffic, connections=select_trusted(traffic.connections)))
        history = limit_history(history.filter(pl.col("last_seen") >= now - HISTORY_SECONDS))
    return activity.filter_rows(pl.col("time") >= cutoff), history


def limit_history(history: pl.DataFrame) -> pl.DataFrame:
    """Keep the contacts that recurred longest, so that one-off addresses cannot displace them."""
    return history.top_k(MAX_HISTORY_ROW_COUNT, by=pl.col("last_seen") - pl.col("first_seen"))


def truncate_floods(activity: Activity, max_hourly_count: int) -> Activity:
    """Keep `max_hourly_count` rows an hour of each source, and of all unanswered connections."""
    hour, index = pl.col("time") // HOUR, pl.int_range(pl.len())
    activity = Activity(activity.connections.sort("time"), activity.events.sort("time"))
    activity = activity.filter_rows(index.over("source", hour) < max_hourly_count)
    is_unanswered = (pl.col("received_bytes") == 0).fill_null(False)
    is_within_limit = index.over(is_unanswered, hour) < max_hourly_count
    return Activity(activity.connections.filter(~is_unanswered | is_within_limit), activity.events)


def create_period_sorter(max_row_count: int = MAX_ROW_COUNT) -> ExternalSorter[Activity]:
    """Return a sorter whose parts are consecutive periods of about `max_row_count` rows at most."""
    return ExternalSorter(_get_times, _take_rows, Activity.concatenate, max_row_count)


def split_periods(
    parts: Iterable[Activity], max_row_count: int = MAX_ROW_COUNT
) -> Iterator[Activity]:
    """Return the rows of `parts` in the periods of `create_period_sorter`."""
    sorter = create_period_sorter(max_row_count)
    for part in parts:
        sorter.add_rows(part, part.row_count)
    return sorter.iter_parts()


def _get_times(activity: Activity) -> NDArray[np.float64]:
    return pl.concat([activity.connections["time"], activity.events["time"]]).to_numpy()


def _take_rows(activity: Activity, indices: NDArray[np.intp]) -> Activity:
    """Return the rows at `indices`, which count the connections and then the events."""
    event_indices = indices - len(activity.connections)
    is_event = event_indices >= 0
    return Activity(
        activity.connections[indices[~is_event]], activity.events[event_indices[is_event]]
    )
