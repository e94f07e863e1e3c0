"""A sensor's recent connections and protocol events, as the behaviour detectors read them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

lazy import polars as pl


def get_connection_schema() -> pl.Schema:
    """Return the columns of `Activity.connections`. Times are seconds since 1970.

    For ICMP, `source_port` is the message type, as in Zeek. Byte counts are payload bytes. The
    `is_*_local` flags and the last four columns, which hold a model's verdict, may be null.
    """
    return pl.Schema(
        _get_endpoint_columns()
        | {
            "protocol": pl.Categorical(),
            "service": pl.Categorical(),
            "state": pl.Categorical(),
            "duration": pl.Float64(),
            "sent_bytes": pl.Int64(),
            "received_bytes": pl.Int64(),
            "sent_packets": pl.Int64(),
            "received_packets": pl.Int64(),
            "is_source_local": pl.Boolean(),
            "is_target_local": pl.Boolean(),
            "verdict": pl.Categorical(),
            "evidence": pl.Float32(),
            "suspicion": pl.Float32(),
            "explanation": pl.String(),
        }
    )


def get_event_schema() -> pl.Schema:
    """Return the columns of `Activity.events`. `uid` links an event to its connection.

    | `kind` | Columns that are set |
    |---|---|
    | `dns` | `name` is the query; `answers` lists the addresses in the response |
    | `tls`, `http` | `name` is the server name, or the Host header without its port |
    | `proxy` | `name` is the host that an HTTP proxy was asked for |
    | `login` | `is_success` (null if unknown) and `attempt_count` |

    Names are in lower case, without a trailing dot.
    """
    return pl.Schema(
        _get_endpoint_columns()
        | {
            "kind": pl.Categorical(),
            "name": pl.String(),
            "answers": pl.List(pl.String()),
            "is_success": pl.Boolean(),
            "attempt_count": pl.Int64(),
        }
    )


def _get_endpoint_columns() -> dict[str, pl.DataType]:
    return {
        "time": pl.Float64(),
        "uid": pl.String(),
        "source": pl.Categorical(),
        "source_port": pl.UInt16(),
        "target": pl.Categorical(),
        "port": pl.UInt16(),
    }


def build_frame(
    columns: Mapping[str, Sequence[Any]] | pl.DataFrame, schema: pl.Schema
) -> pl.DataFrame:
    """Return `columns` as a frame with exactly `schema`. Missing columns are null."""
    if not isinstance(columns, pl.DataFrame):
        columns = pl.DataFrame(columns, {name: schema[name] for name in columns})
    missing = [pl.lit(None).alias(name) for name in schema if name not in columns.columns]
    frame = columns.with_columns(missing) if columns.width else schema.to_frame()
    return frame.select(pl.col(name).cast(dtype) for name, dtype in schema.items())


@dataclass(frozen=True, slots=True)
class Activity:
    """Connections and protocol events, in any order. Addresses are in canonical text form."""

    connections: pl.DataFrame = field(default_factory=lambda: get_connection_schema().to_frame())
    events: pl.DataFrame = field(default_factory=lambda: get_event_schema().to_frame())

    @classmethod
    def concatenate(cls, parts: Iterable[Activity]) -> Activity:
        """Return the rows of all `parts` as one activity."""
        parts = [cls(), *parts]
        return cls(
            pl.concat(part.connections for part in parts), pl.concat(part.events for part in parts)
        )

    @property
    def row_count(self) -> int:
        return len(self.connections) + len(self.events)

    def filter_rows(self, condition: pl.Expr) -> Activity:
        """Return the connections and events that satisfy `condition`."""
        return Activity(self.connections.filter(condition), self.events.filter(condition))
