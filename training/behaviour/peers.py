"""Rates a persistent contact with a peer by its context, in points.

Software updates and chat clients are as periodic and long-lived as command-and-control traffic.
What separates them is who else uses the peer, since when, and how it is reached.
"""

from dataclasses import dataclass, field

import polars as pl

from picket.training.behaviour.findings import (
    Statistic,
    format_duration,
    is_established,
)
from picket.training.behaviour.traffic import HOUR, Traffic
from picket.training.data.detections import Severity

MEDIUM_POINTS, HIGH_POINTS = 2, 4
MIN_POPULATION = 10
"""With fewer active hosts, a peer that only one of them uses is not remarkable."""
MAX_RARE_USER_COUNT = 3
COMMON_USER_COUNT, COMMON_USER_FRACTION = 10, 0.3
MIN_NEW_PEER_DELAY_SECONDS = 12 * HOUR
MIN_GENERAL_NAME_COUNT = 3
TLS_PORTS = (443, 465, 853, 993, 995, 5223, 5228, 8883)
"""HTTPS, mail, DNS, push notification and MQTT services, which all run over TLS."""


@dataclass(slots=True)
class Rating:
    """Points for and against a contact, with the statistic behind each."""

    points: int = MEDIUM_POINTS
    statistics: list[Statistic] = field(default_factory=list)
    is_known: bool = False
    """Whether the history has the contact, which limits the severity to medium."""

    def add_points(
        self, points: int, name: str, value: float | str, unit: str | None, text: str
    ) -> None:
        self.points += points
        self.statistics.append(Statistic(name, value, unit, text))

    @property
    def severity(self) -> Severity:
        if self.points >= HIGH_POINTS and not self.is_known:
            return "high"
        return "medium" if self.points >= MEDIUM_POINTS else "low"


def is_common_peer(traffic: Traffic) -> pl.Expr:
    """Return a condition: the row is outbound, to a peer group that many internal hosts use."""
    user_count = min(COMMON_USER_COUNT, COMMON_USER_FRACTION * traffic.host_count)
    common = traffic.peers.filter(pl.col("user_count") >= max(user_count, MAX_RARE_USER_COUNT + 1))
    is_common = pl.col("peer_group").is_in(common["peer_group"].implode())
    return is_common & (pl.col("direction") == "outbound")


def get_peer_summary(rows: pl.DataFrame, traffic: Traffic) -> tuple[int, int, float]:
    """Return the user count, name count and first-seen time of outbound `rows`' peer group."""
    peer = traffic.peers.filter(peer_group=rows["peer_group"][0])
    return peer.select("user_count", "name_count", "peer_first_seen").row(0)


def describe_users(user_count: int) -> str:
    """Return a clause that says how many other internal hosts use a peer."""
    if user_count <= 2:
        return f"{'no' if user_count == 1 else 'one'} other host uses this peer"
    return f"{user_count - 1:,} other hosts use this peer"


def describe_peer(rows: pl.DataFrame) -> str:
    """Return the peer and port of `rows`, such as `example.org:443`."""
    peer, port, protocol = rows.select("peer", "port", "protocol").row(0)
    if protocol == "icmp":
        return f"{peer} by ICMP"
    return f"[{peer}]:{port}" if ":" in peer else f"{peer}:{port}"


def is_tls(rows: pl.DataFrame) -> bool:
    """Return whether `rows` are answered connections to a standard TLS port, not in plain text."""
    is_plain_text = pl.col("service").is_in(["http", "ssh", "irc"]).any()
    is_answered = pl.col("is_failed").mean() < 0.5
    return rows["port"][0] in TLS_PORTS and rows.select(is_answered & ~is_plain_text).item()


def rate_contact(rows: pl.DataFrame, traffic: Traffic) -> Rating:
    """Rate the connections `rows` of one source, peer and port."""
    rating = Rating(is_known=is_established(rows, traffic))
    if rows["direction"][0] == "outbound":
        _rate_peer(rating, rows, traffic)
    if not is_tls(rows):
        service = rows["service"].drop_nulls().first() or "unknown"
        text = "The connections are not answered TLS sessions on a standard port."
        rating.add_points(1, "service", str(service), None, text)
    if rating.is_known:
        rating.add_points(-3, "history", "known", None, "The history already has this contact.")
    return rating


def _rate_peer(rating: Rating, rows: pl.DataFrame, traffic: Traffic) -> None:
    user_count, name_count, first_seen = get_peer_summary(rows, traffic)
    points = 2 if traffic.host_count >= MIN_POPULATION else 0
    text = f"{user_count:,} of {traffic.host_count:,} active hosts contacted this peer."
    is_rare = user_count <= MAX_RARE_USER_COUNT
    rating.add_points(points if is_rare else -2, "peer_users", user_count, "hosts", text)

    host = traffic.hosts.row(by_predicate=pl.col("source") == rows["source"][0], named=True)
    # Every peer of a newly connected host is new, so the delay counts from the host's arrival.
    delay = first_seen - host["first_seen"]
    if delay >= MIN_NEW_PEER_DELAY_SECONDS:
        text = f"No host contacted this peer in the preceding {format_duration(delay)}."
        rating.add_points(1, "peer_unseen_time", round(delay), "s", text)
    elif is_rare and user_count > 1 and name_count and is_tls(rows):
        text = "Several hosts have used this named TLS service since observation began."
        rating.add_points(-4, "shared_service", user_count, "hosts", text)
    if name_count >= MIN_GENERAL_NAME_COUNT:
        text = f"Hosts use {name_count:,} names under {rows['peer_group'][0]}."
        rating.add_points(-3, "domain_names", name_count, "names", text)
    elif name_count == 0 and host["has_queries"]:
        text = "The peer was contacted by address, with no DNS query or server name."
        rating.add_points(1, "peer_name", "none", None, text)
