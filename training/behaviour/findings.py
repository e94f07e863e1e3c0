"""What a detector returns, and the steps that the detectors share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from picket.training.behaviour.traffic import DAY, HISTORY_KEY, HOUR, MINUTE, Traffic
from picket.training.data.detections import Severity

MIN_ESTABLISHED_FRACTION = 0.8
MIN_INBOUND_ROW_COUNT = 10
MAX_DAILY_INBOUND_ALERTS = 3
"""For each kind of the Internet's probing, only the day's largest alerts are medium."""


@dataclass(frozen=True, slots=True)
class Statistic:
    """One reason for a finding: a measured `value` in `unit`, and a sentence that states it."""

    name: str
    value: float | str
    unit: str | None
    text: str


@dataclass(slots=True)
class Finding:
    """One behaviour of one subject.

    Attributes:
        subject: Identifies the parties. With the label and the time range, it identifies an alert.
        rows: The connections (or DNS queries) that show the behaviour, sorted by time.
        priority: Orders findings of equal severity; higher is more urgent.
    """

    label: str
    subject: tuple[object, ...]
    severity: Severity
    summary: str
    rows: pl.DataFrame
    statistics: list[Statistic] = field(default_factory=list)
    domain: str | None = None
    priority: float = 0


def add_episodes(rows: pl.DataFrame, key: Sequence[str], max_gap_seconds: float) -> pl.DataFrame:
    """Number the `episode` of each row: a run of rows with equal `key` and no longer gap."""
    is_start = (pl.col("time").diff() > max_gap_seconds).fill_null(False)
    return rows.with_columns(episode=is_start.cum_sum().over(key))


def keep_groups(rows: pl.DataFrame, key: Sequence[str], condition: pl.Expr) -> pl.DataFrame:
    """Return the rows whose group by `key` satisfies the aggregate `condition`, in order."""
    accepted = rows.group_by(key).agg(is_accepted=condition).filter("is_accepted")
    return rows.join(accepted, key, "semi", nulls_equal=True, maintain_order="left")


def join_adjacent(rows: pl.DataFrame, periods: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """Return the rows in one of `periods` or a neighbouring period.

    The last column of `key` numbers the periods. A burst's first and last periods may be partial.
    """
    shifted = pl.concat(periods.with_columns(pl.col(key[-1]) + shift) for shift in (-1, 0, 1))
    return rows.join(shifted, key, "semi", maintain_order="left")


def split_episodes(
    rows: pl.DataFrame, key: Sequence[str], max_gap_seconds: float
) -> list[pl.DataFrame]:
    """Return the rows of each episode of each `key`."""
    return add_episodes(rows, key, max_gap_seconds).partition_by(*key, "episode")


def split_inbound_days(
    rows: pl.DataFrame, key: Sequence[str]
) -> Iterator[tuple[tuple[object, ...], Severity, pl.DataFrame]]:
    """Yield the subject, severity and rows of one summary for each `key` and UTC day.

    Suppressed hosts get summaries of their own, so that these cannot hide other hosts.
    """
    days = rows.with_columns(day=(pl.col("time") // DAY).cast(pl.Int64))
    for day_key, day_rows in days.partition_by("day", "is_suppressed", as_dict=True).items():
        groups = day_rows.partition_by(key, as_dict=True)
        for rank, group_key in enumerate(sorted(groups, key=lambda key: -len(groups[key]))):
            group = groups[group_key]
            is_major = rank < MAX_DAILY_INBOUND_ALERTS and len(group) >= MIN_INBOUND_ROW_COUNT
            yield ("inbound", *day_key, *group_key), "medium" if is_major else "low", group


def is_established(rows: pl.DataFrame, traffic: Traffic) -> bool:
    """Return whether nearly all contacts in `rows` also occur in the history."""
    contacts = rows.select(HISTORY_KEY).unique()
    known = contacts.join(traffic.history, HISTORY_KEY, "semi")
    return len(known) >= MIN_ESTABLISHED_FRACTION * len(contacts)


def get_time_span(rows: pl.DataFrame) -> float:
    """Return the seconds from the first to the last of `rows`."""
    return float(rows["time"][-1] - rows["time"][0])


def measure_seconds() -> pl.Expr:
    """Return an aggregate: the seconds from the first connection's start to the latest end."""
    return (pl.col("time") + pl.col("duration").fill_null(0)).max() - pl.min("time")


def describe_hosts(rows: pl.DataFrame, column: str) -> str:
    """Return the only address in `column`, or the number of distinct ones."""
    count = rows[column].n_unique()
    return str(rows[column][0]) if count == 1 else f"{count:,} hosts"


def describe_service(rows: pl.DataFrame) -> str:
    """Return the port and protocol of `rows`, such as `port 22/tcp`, or the number of ports."""
    services = rows.select("port", "protocol").unique()
    if services["protocol"].eq_missing("icmp").all():
        return "ICMP"
    port, protocol = services.row(0)
    if len(services) > 1:
        return f"{len(services):,} ports"
    return f"port {port}/{protocol}" if protocol else f"port {port}"


def format_count(count: int, noun: str) -> str:
    """Return, for example, `1 port` or `2,000 ports`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Return a duration in seconds, minutes, hours or days, whichever reads best."""
    if seconds < 10 * MINUTE:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 2 * HOUR:
        return f"{seconds / MINUTE:.0f} minutes"
    return f"{seconds / HOUR:.0f} hours" if seconds < 4 * DAY else f"{seconds / DAY:.0f} days"


def format_bytes(byte_count: float) -> str:
    """Return a size in decimal units, such as `5.0 GB`."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= size:
            return f"{byte_count / size:,.1f} {unit}"
    return f"{byte_count:.0f} bytes"
