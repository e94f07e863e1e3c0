"""Encodes events from any sensor as Zeek JSON lines, so that they can be sent in small chunks."""

from collections.abc import Iterator

import numpy as np
import polars as pl

CHUNK_ROW_COUNT = 10_000
"""A chunk compresses to less than the 1 MB body limit of common proxies."""

_ZEEK_LOG_BY_EVENT_KIND = {
    "dns": "dns",
    "tls": "ssl",
    "http": "http",
    "proxy": "http",
    "login": "ssh",
}


def iter_zeek_chunks(
    source_kind: str,
    connections: pl.DataFrame,
    open_connections: pl.DataFrame,
    events: pl.DataFrame,
    chunk_row_count: int = CHUNK_ROW_COUNT,
) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk with its row count, in the order in which a live sensor would log the rows.

    Args:
        source_kind: The kind of sensor, which each chunk declares in its first line.
        connections, open_connections: Frames with Zeek's columns. The first keeps its order.
        events: A frame in `get_event_schema()`.
    """
    end_time = pl.col("ts") + pl.coalesce(pl.col("^duration$"), 0.0)
    logs = [
        connections.with_columns(_path=pl.lit("conn"), log_time=end_time.cum_max()),
        open_connections.with_columns(_path=pl.lit("open_conn"), log_time=end_time),
        _convert_events(events).with_columns(log_time="ts"),
    ]
    logs = [log.sort("log_time", maintain_order=True) for log in logs]
    log_indices = np.repeat(np.arange(len(logs)), [len(log) for log in logs])
    log_indices = log_indices[
        np.concatenate([log["log_time"] for log in logs]).argsort(stable=True)
    ]
    offsets = np.zeros(len(logs), np.int64)
    for start in range(0, len(log_indices), chunk_row_count):
        counts = np.bincount(log_indices[start : start + chunk_row_count], minlength=len(logs))
        lines = [
            log.slice(offset, count).drop("log_time").write_ndjson()
            for log, offset, count in zip(logs, offsets.tolist(), counts.tolist(), strict=True)
        ]
        offsets += counts
        yield "".join([f"#source\t{source_kind}\n", *lines]).encode(), int(counts.sum())


def _convert_events(events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` with the columns of Zeek's dns, ssl, http and ssh logs."""
    kind = pl.col("kind").cast(pl.String)
    return events.select(
        pl.col("time").alias("ts"),
        "uid",
        pl.col("source").alias("id.orig_h"),
        pl.col("source_port").alias("id.orig_p"),
        pl.col("target").alias("id.resp_h"),
        pl.col("port").alias("id.resp_p"),
        "answers",
        _path=kind.replace_strict(_ZEEK_LOG_BY_EVENT_KIND),
        query=pl.when(kind == "dns").then("name"),
        server_name=pl.when(kind == "tls").then("name"),
        host=pl.when(kind.is_in(["http", "proxy"])).then("name"),
        method=pl.when(kind == "proxy").then(pl.lit("CONNECT")),
        auth_success="is_success",
        auth_attempts="attempt_count",
    )
