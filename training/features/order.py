"""The canonical order of connections: the order in which a live Zeek sensor would log them.

Window features depend on the order of connections. Sorting a file in this way makes its features
independent of its line order, and close to those of the same traffic when it is streamed.
"""

import numpy as np
from numpy.typing import NDArray

from picket.training.data.connections import ConnectionBatch

# Zeek's default delays between the last packet of a connection and its log entry.
TCP_CLOSE_DELAY_SECONDS = 5
TCP_INACTIVITY_SECONDS = 300
DNS_INACTIVITY_SECONDS = 10
DATAGRAM_INACTIVITY_SECONDS = 60
UNCLOSED_TCP_STATES = ("S1", "S2", "S3", "OTH")


def estimate_log_times(connections: ConnectionBatch) -> NDArray[np.float64]:
    """Return the time, in seconds since 1970, at which Zeek would log each connection."""
    is_tcp = connections.map_string_column("proto", lambda name: name.lower() == "tcp", np.bool_)
    is_unclosed = connections.map_string_column(
        "conn_state", UNCLOSED_TCP_STATES.__contains__, np.bool_
    )
    is_dns = connections.map_string_column("service", "dns".__eq__, np.bool_)
    is_dns |= connections.get_numeric_column("id.resp_p") == 53
    delays = np.where(
        is_tcp,
        np.where(is_unclosed, TCP_INACTIVITY_SECONDS, TCP_CLOSE_DELAY_SECONDS),
        np.where(is_dns, DNS_INACTIVITY_SECONDS, DATAGRAM_INACTIVITY_SECONDS),
    )
    durations = np.nan_to_num(connections.get_numeric_column("duration"))
    return connections.get_numeric_column("ts") + durations + delays


def find_canonical_order(connections: ConnectionBatch) -> NDArray[np.intp]:
    """Return the row indices sorted by estimated log time, with ties broken by content.

    Of several identical rows that have a uid, only the first is included. `connections` must have
    one code for each distinct string, as `ConnectionBatch.concatenate` ensures.
    """
    log_times = estimate_log_times(connections)
    order = np.argsort(log_times, kind="stable")
    equals_next = np.diff(log_times[order]) == 0
    if not equals_next.any():
        return order
    positions = np.flatnonzero(np.append(equals_next, False) | np.insert(equals_next, 0, False))
    tied_rows = order[positions]
    tied = connections.take_rows(tied_rows)
    string_ranks = np.argsort(np.argsort(np.array(tied.vocabulary, object)))
    keys = [
        log_times[tied_rows],
        *np.nan_to_num(tied.numeric_values, nan=-1),
        *(addresses.view("S16") for addresses in (tied.sources, tied.targets)),
        tied.uids,
        *string_ranks[tied.string_codes],
    ]
    tie_order = np.lexsort(keys[::-1])
    order[positions] = tied_rows[tie_order]
    is_duplicate = tied.uids[tie_order[1:]] != b""
    for key in keys:
        is_duplicate &= key[tie_order[1:]] == key[tie_order[:-1]]
    return np.delete(order, positions[1:][is_duplicate])
