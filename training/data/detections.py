"""What the detectors report: one behaviour of one subject, with its evidence."""

from dataclasses import dataclass
from typing import Any, Literal

type Severity = Literal["low", "medium", "high"]

SEVERITIES: tuple[Severity, ...] = ("low", "medium", "high")


@dataclass(frozen=True, slots=True)
class HostCount:
    """A host's share of a detection's connections."""

    address: str
    count: int


@dataclass(frozen=True, slots=True)
class Detection:
    """One behaviour of one subject. Every field describes the same connections.

    Attributes:
        key: Identifies the label and the parties. A later analysis that finds the same key in an
            overlapping time range has found the same detection.
        label: A behaviour such as `beacon`, or a model's class.
        priority: Orders detections of equal severity; higher is more urgent.
        source, target: The one host on that side, or None if there are several or none.
        port: The one target port, or None.
        domain: The peer's name if known; for `dns_tunnel`, the registered domain.
        count: The number of connections; for `dns_tunnel`, of queries.
        first_seen, last_seen: Seconds since 1970, by the sensor's clock.
        reasons: Each has `detector`, `feature`, `value` and a sentence, `text`.
        sources, targets: The hosts on each side with the most connections, most first.
        timeline: Connection counts in equal intervals from `first_seen` to `last_seen`.
        is_suppressed: Whether a suppression covers all of the connections.
        protocol: The transport protocol, or None if there are several or it is unknown.
    """

    key: str
    label: str
    severity: Severity
    priority: float
    source: str | None
    target: str | None
    port: int | None
    domain: str | None
    count: int
    first_seen: float
    last_seen: float
    summary: str
    reasons: list[dict[str, Any]]
    samples: list[dict[str, Any]]
    sources: list[HostCount]
    targets: list[HostCount]
    timeline: list[int]
    is_suppressed: bool
    protocol: str | None = None
