"""Sliding-window traffic features: statistics of recent connections that share a key.

A connection's window contains the connection itself and the preceding ones with the same key,
such as the same target: at most WINDOW_SIZE, from the sensor's last HISTORY_SIZE connections. Its
time window is the subset that started within TIME_WINDOW_MICROSECONDS of it. The history is the
only state, so the features do not depend on how a log is split into chunks.
"""

import secrets
import zlib

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.data.connections import (
    REJECTED,
    SYN_ERROR,
    ConnectionBatch,
    classify_outcomes,
    hash_addresses,
    mix_hash64,
)

HISTORY_SIZE = 8192
WINDOW_SIZE = 100
TIME_WINDOW_MICROSECONDS = 2_000_000
REGULARITY_WINDOW_SIZE = 8
MIN_RATE_DENOMINATOR = 10

HISTORY_DTYPE = np.dtype(
    [
        ("time", "<i8"),
        ("source", "<u8"),
        ("target", "<u8"),
        ("service", "<u4"),
        ("source_port", "<u2"),
        ("outcome", "u1"),
    ]
)
"""One connection of the history. This layout is stored between requests."""

# Indices of a window's counters. A and B are two secondary keys, such as service and source port:
# SAME_A counts the rows whose A equals the newest row's, and DISTINCT_A the distinct values of A.
COUNT, SYN_ERRORS, REJECTIONS, SAME_A, SAME_B, DISTINCT_A, DISTINCT_B = range(7)
# The first four counters, over the time window.
RECENT_COUNT, RECENT_SYN_ERRORS, RECENT_REJECTIONS, RECENT_SAME_A = range(7, 11)
COUNTER_COUNT = 11

_HASH_SALT = np.uint64(secrets.randbits(64) | 1)
"""Prevents deliberate hash table collisions. No result depends on its value."""

type History = NDArray[np.void]
type Ids = NDArray[np.int32]
type Floats = NDArray[np.float64]
type FeatureColumns = dict[str, Floats]


def compute_window_features(
    history: History, connections: ConnectionBatch
) -> tuple[FeatureColumns, History]:
    """Compute the window features of `connections`, which follow `history`.

    Args:
        history: The sensor's preceding connections, of HISTORY_DTYPE, in order of arrival.

    Returns:
        An array of shape (connections,) for each feature name, and the updated history.
    """
    rows = np.frombuffer(history.tobytes() + _encode_history(connections).tobytes(), HISTORY_DTYPE)
    service_keys = mix_hash64(rows["service"].astype(np.uint64))
    source, target, service = map(_assign_ids, (rows["source"], rows["target"], service_keys))
    source_port = _assign_ids(mix_hash64(rows["source_port"].astype(np.uint64)))
    target_service_keys = mix_hash64(rows["target"] ^ service_keys)
    target_service = _assign_ids(target_service_keys)
    source_target_service = _assign_ids(mix_hash64(target_service_keys ^ rows["source"]))
    windows = _SlidingWindows(rows, len(history))
    columns = {
        **_compute_target_features(windows.count_rows(target, service, source_port)),
        **_compute_service_features(windows.count_rows(service, target, source)),
        **_compute_target_service_features(windows.count_rows(target_service, source, source_port)),
        **_compute_source_features(windows.count_rows(source, target, service)),
        "regularity": windows.measure_regularity(source_target_service),
    }
    return columns, np.frombuffer(rows[-HISTORY_SIZE:].tobytes(), HISTORY_DTYPE)


def _compute_target_features(counters: Floats) -> FeatureColumns:
    """Features of windows keyed by target. A is the service, and B the source port."""
    count, recent_count = counters[COUNT], counters[RECENT_COUNT]
    return {
        "count": recent_count,
        "serror_rate": _compute_rate(counters[RECENT_SYN_ERRORS], recent_count),
        "rerror_rate": _compute_rate(counters[RECENT_REJECTIONS], recent_count),
        "same_srv_rate": 1 - _compute_rate(recent_count - counters[RECENT_SAME_A], recent_count),
        "dst_host_count": count,
        "dst_host_same_srv_rate": 1 - _compute_rate(count - counters[SAME_A], count),
        "dst_host_diff_srv_rate": _compute_rate(counters[DISTINCT_A] - 1, count),
        "dst_host_same_src_port_rate": _compute_rate(counters[SAME_B] - 1, count),
        "dst_host_serror_rate": _compute_rate(counters[SYN_ERRORS], count),
        "dst_host_rerror_rate": _compute_rate(counters[REJECTIONS], count),
    }


def _compute_service_features(counters: Floats) -> FeatureColumns:
    """Features of windows keyed by service. A is the target."""
    recent_count = counters[RECENT_COUNT]
    return {
        "srv_count": recent_count,
        "srv_serror_rate": _compute_rate(counters[RECENT_SYN_ERRORS], recent_count),
        "srv_rerror_rate": _compute_rate(counters[RECENT_REJECTIONS], recent_count),
        "srv_diff_host_rate": _compute_rate(recent_count - counters[RECENT_SAME_A], recent_count),
    }


def _compute_target_service_features(counters: Floats) -> FeatureColumns:
    """Features of windows keyed by target and service. A is the source."""
    count = counters[COUNT]
    return {
        "dst_host_srv_count": count,
        "dst_host_srv_diff_host_rate": _compute_rate(count - counters[SAME_A], count),
        "dst_host_srv_serror_rate": _compute_rate(counters[SYN_ERRORS], count),
        "dst_host_srv_rerror_rate": _compute_rate(counters[REJECTIONS], count),
    }


def _compute_source_features(counters: Floats) -> FeatureColumns:
    """Features of windows keyed by source. A is the target, and B the service."""
    failure_count = counters[SYN_ERRORS] + counters[REJECTIONS]
    return {
        "src_count": counters[RECENT_COUNT],
        "src_hosts": counters[DISTINCT_A],
        "src_services": counters[DISTINCT_B],
        "src_error_rate": _compute_rate(failure_count, counters[COUNT]),
    }


def _compute_rate(event_count: Floats, row_count: Floats) -> Floats:
    """Divide by at least MIN_RATE_DENOMINATOR, because a rate over few rows is unreliable."""
    return event_count / np.maximum(row_count, MIN_RATE_DENOMINATOR)


class _SlidingWindows:
    """Computes window statistics for the rows from `first_new_row` on."""

    def __init__(self, rows: History, first_new_row: int) -> None:
        self._times = rows["time"].astype(np.int64)
        self._outcomes = rows["outcome"].astype(np.int32)
        self._first_new_row = first_new_row
        self._new_row_count = len(rows) - first_new_row

    def count_rows(self, key_ids: Ids, a_ids: Ids, b_ids: Ids) -> Floats:
        """Return the counters, (COUNTER_COUNT, new rows), of the windows keyed by `key_ids`."""
        order = _argsort_ids(key_ids)
        counters = np.empty((self._new_row_count, COUNTER_COUNT), np.int32)
        _fill_counters(
            order,
            key_ids.take(order),
            self._times.take(order),
            self._outcomes.take(order),
            a_ids.take(order),
            b_ids.take(order),
            self._first_new_row,
            np.zeros((2, len(key_ids)), np.int32),
            counters,
        )
        return counters.T.astype(np.float64, order="C")

    def measure_regularity(self, key_ids: Ids) -> Floats:
        """Return, for each new row, how evenly the last rows with its key are spaced in time."""
        order = _argsort_ids(key_ids)
        regularity = np.empty(self._new_row_count)
        _fill_regularity(
            order,
            key_ids.take(order),
            self._times.take(order),
            self._first_new_row,
            np.empty(REGULARITY_WINDOW_SIZE, np.int64),
            regularity,
        )
        return regularity


def _encode_history(connections: ConnectionBatch) -> History:
    rows = np.empty(len(connections), HISTORY_DTYPE)
    rows["time"] = np.rint(connections.get_numeric_column("ts") * 1e6)
    rows["source"] = hash_addresses(connections.sources)
    rows["target"] = hash_addresses(connections.targets)
    # A service is a protocol and a port, because Zeek names only the services that respond.
    protocols = connections.map_string_column("proto", _hash_protocol, np.uint32)
    ports = connections.get_numeric_column("id.resp_p").astype(np.uint32)
    rows["service"] = protocols << 16 | ports
    rows["source_port"] = connections.get_numeric_column("id.orig_p")
    rows["outcome"] = classify_outcomes(connections)
    return rows


def _hash_protocol(protocol: str) -> int:
    return zlib.crc32(protocol.lower().encode()) & 0xFFFF


def _assign_ids(keys: NDArray[np.uint64]) -> Ids:
    """Return, for each row, the index of the first row with the same key."""
    ids = np.empty(len(keys), np.int32)
    _fill_ids(keys.copy(), _HASH_SALT, np.zeros(2 << len(keys).bit_length(), np.int32), ids)
    return ids


def _argsort_ids(ids: Ids) -> Ids:
    """Return the row indices in stable order of `ids`."""
    order = np.empty_like(ids)
    _fill_sort_order(ids, np.zeros(len(ids) + 1, np.int32), order)
    return order


@numba.njit(cache=True, nogil=True)
def _fill_ids(keys: NDArray[np.uint64], salt: np.uint64, hash_table: Ids, ids: Ids) -> None:
    """The kernel of `_assign_ids`. `hash_table` is zeroed, and its size is a power of two."""
    mask = np.uint64(len(hash_table) - 1)
    for row in range(len(keys)):
        slot = (keys[row] * salt) >> np.uint64(32) & mask
        while hash_table[slot] and keys[hash_table[slot] - 1] != keys[row]:
            slot = (slot + np.uint64(1)) & mask
        if not hash_table[slot]:
            hash_table[slot] = row + 1
        ids[row] = hash_table[slot] - 1


@numba.njit(cache=True, nogil=True)
def _fill_sort_order(ids: Ids, offsets: NDArray[np.int32], order: Ids) -> None:
    """A stable counting sort. `offsets` is zeroed, and one longer than `ids`."""
    for row in range(len(ids)):
        offsets[ids[row] + 1] += 1
    for row in range(len(ids)):
        offsets[row + 1] += offsets[row]
    for row in range(len(ids)):
        order[offsets[ids[row]]] = row
        offsets[ids[row]] += 1


@numba.njit(cache=True, nogil=True)
def _fill_counters(
    arrival_indices: Ids,
    key_ids: Ids,
    times: NDArray[np.int64],
    outcomes: NDArray[np.int32],
    a_ids: Ids,
    b_ids: Ids,
    first_new_row: int,
    id_counts: NDArray[np.int32],
    counters: NDArray[np.int32],
) -> None:
    """Slide a window over the rows, and fill `counters`, (new rows, COUNTER_COUNT).

    The input arrays are sorted by key id, then by arrival. `id_counts`, (2, rows) and zeroed,
    counts the occurrences of each A and B id in the current window.
    """
    oldest = syn_error_count = rejection_count = distinct_a_count = distinct_b_count = 0
    for newest in range(len(arrival_indices)):
        while (
            key_ids[oldest] != key_ids[newest]
            or newest - oldest >= WINDOW_SIZE
            or arrival_indices[newest] - arrival_indices[oldest] > HISTORY_SIZE
        ):
            syn_error_count -= outcomes[oldest] == SYN_ERROR
            rejection_count -= outcomes[oldest] == REJECTED
            id_counts[0, a_ids[oldest]] -= 1
            id_counts[1, b_ids[oldest]] -= 1
            distinct_a_count -= id_counts[0, a_ids[oldest]] == 0
            distinct_b_count -= id_counts[1, b_ids[oldest]] == 0
            oldest += 1
        a_id, b_id = a_ids[newest], b_ids[newest]
        syn_error_count += outcomes[newest] == SYN_ERROR
        rejection_count += outcomes[newest] == REJECTED
        distinct_a_count += id_counts[0, a_id] == 0
        distinct_b_count += id_counts[1, b_id] == 0
        id_counts[0, a_id] += 1
        id_counts[1, b_id] += 1
        row = arrival_indices[newest] - first_new_row
        if row < 0:
            continue

        # Rows do not arrive in order of time, so the whole window is searched. To vectorise, the
        # loop has no branch and packs the four RECENT counters into one integer, one byte each.
        packed_counts, time = 0, times[newest]
        for index in range(np.uint64(oldest), np.uint64(newest + 1)):
            flags = 1 | (outcomes[index] == SYN_ERROR) << 8 | (outcomes[index] == REJECTED) << 16
            flags |= (a_ids[index] == a_id) << 24
            packed_counts += flags * (abs(times[index] - time) <= TIME_WINDOW_MICROSECONDS)

        counters[row, COUNT] = newest - oldest + 1
        counters[row, SYN_ERRORS], counters[row, REJECTIONS] = syn_error_count, rejection_count
        counters[row, SAME_A], counters[row, SAME_B] = id_counts[0, a_id], id_counts[1, b_id]
        counters[row, DISTINCT_A], counters[row, DISTINCT_B] = distinct_a_count, distinct_b_count
        for byte_index in range(4):
            counters[row, RECENT_COUNT + byte_index] = packed_counts >> 8 * byte_index & 0xFF
        # Exclude the row's own failure, which its `conn_state` feature already represents.
        if outcomes[newest] == SYN_ERROR:
            counters[row, SYN_ERRORS] -= 1
            counters[row, RECENT_SYN_ERRORS] -= 1
        elif outcomes[newest] == REJECTED:
            counters[row, REJECTIONS] -= 1
            counters[row, RECENT_REJECTIONS] -= 1


@numba.njit(cache=True, nogil=True)
def _fill_regularity(
    arrival_indices: Ids,
    key_ids: Ids,
    times: NDArray[np.int64],
    first_new_row: int,
    sorted_times: NDArray[np.int64],
    regularity: Floats,
) -> None:
    """Fill `regularity` from the last REGULARITY_WINDOW_SIZE rows with each new row's key.

    Regularity, from 0 to 1, is the mean ratio of the shorter to the longer of two consecutive
    intervals; a missing interval contributes 0. The input arrays are sorted as for
    `_fill_counters`, and `sorted_times` is a scratch buffer.
    """
    for newest in range(len(arrival_indices)):
        if arrival_indices[newest] < first_new_row:
            continue
        time_count = 0
        while time_count < REGULARITY_WINDOW_SIZE and time_count <= newest:
            previous = newest - time_count
            if (
                key_ids[previous] != key_ids[newest]
                or arrival_indices[newest] - arrival_indices[previous] > HISTORY_SIZE
            ):
                break
            # Insertion sort, in descending order.
            index = time_count
            while index and sorted_times[index - 1] < times[previous]:
                sorted_times[index] = sorted_times[index - 1]
                index -= 1
            sorted_times[index] = times[previous]
            time_count += 1
        ratio_sum = 0.0
        for index in range(time_count - 2):
            interval = sorted_times[index] - sorted_times[index + 1]
            next_interval = sorted_times[index + 1] - sorted_times[index + 2]
            ratio_sum += min(interval, next_interval) / max(interval, next_interval, 1)
        row = arrival_indices[newest] - first_new_row
        regularity[row] = ratio_sum / (REGULARITY_WINDOW_SIZE - 2)
