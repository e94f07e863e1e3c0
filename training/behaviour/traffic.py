"""Adds context to a sensor's activity: direction, peer names, login results and history.

A **peer** is the other end of a connection: its name when one is known, else its address. A
**peer group** is the name's registered domain, else the address.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import polars as pl
from publicsuffixlist import PublicSuffixList

from picket.training.behaviour.sides import (
    MULTICAST_NETWORKS,
    find_internal_addresses,
    match_networks,
)
from picket.training.data.activity import Activity, build_frame, get_connection_schema
from picket.training.data.addresses import Network

MINUTE, HOUR, DAY = 60, 3600, 86_400
ICMP_REQUEST_TYPES = (8, 13, 15, 17, 128)
FAILED_STATES = ("S0", "REJ", "RSTOS0", "RSTRH", "SHR")
MAX_DNS_ANSWER_AGE_SECONDS = DAY
MIN_PROXY_DOMAIN_COUNT = 10
ROW_ORDER = ("time", "source", "target", "port", "source_port", "uid")
HISTORY_KEY = ("source", "peer_group", "port")
HISTORY_SCHEMA = pl.Schema(
    {
        "source": pl.Categorical(),
        "peer_group": pl.Categorical(),
        "port": pl.UInt16(),
        "first_seen": pl.Float64(),
        "last_seen": pl.Float64(),
        "max_daily_sent_bytes": pl.Int64(),
    }
)


@dataclass(frozen=True)
class Traffic:
    """Activity with its context.

    Attributes:
        connections: The columns of `Activity.connections`, sorted by time, and `row` (a unique
            index), `direction` (`outbound`, `inbound` or `internal`), `is_failed`, `name`, `peer`,
            `peer_group`, `is_login_success` and `login_attempt_count`. Multicast, broadcast and
            ICMP messages other than requests are left out.
        queries: DNS events sorted by time, with their `peer_group`.
        peers: For each `peer_group` that internal hosts use, `user_count` (how many do),
            `name_count` and `peer_first_seen`.
        history: Who contacted whom before this activity, in `HISTORY_SCHEMA`.
        hosts: For each `source` with outbound connections, when it was `first_seen`, and whether
            the sensor logs its DNS queries (`has_queries`).
        start, end: The time range of the activity, in seconds since 1970.
    """

    connections: pl.DataFrame
    queries: pl.DataFrame
    peers: pl.DataFrame
    history: pl.DataFrame
    hosts: pl.DataFrame
    start: float
    end: float

    @property
    def host_count(self) -> int:
        """The number of internal hosts that make outbound connections."""
        return len(self.hosts)

    @property
    def observation_start(self) -> float:
        """The earliest time that the activity or its history covers."""
        return min(self.start, self.history.select(pl.min("first_seen")).item() or self.start)


def build_traffic(
    activity: Activity, history: pl.DataFrame, internal_networks: Sequence[Network]
) -> Traffic:
    """Return `activity` with its context. The result does not depend on the order of its rows."""
    events = activity.events.unique().sort(*ROW_ORDER, "name")
    connections = _add_logins(_keep_latest_updates(activity.connections), events)
    internal = find_internal_addresses(connections, internal_networks).implode()
    connections = _add_names(_drop_background(connections).sort(ROW_ORDER), events)
    connections = _mark_proxied(connections, internal)
    is_external_target = (~pl.col("target").is_in(internal) | pl.col("is_proxied")) & ~pl.col(
        "is_relayed"
    )
    direction = (
        pl.when(~pl.col("source").is_in(internal))
        .then(pl.lit("inbound"))
        .when(is_external_target)
        .then(pl.lit("outbound"))
        .otherwise(pl.lit("internal"))
    )
    # The name in an inbound request is the local server's, and an attacker's choice.
    connections = connections.with_columns(direction=direction.cast(pl.Categorical)).with_columns(
        name=pl.when(direction="outbound").then("name"),
        is_failed=pl.col("state").is_in(FAILED_STATES) | (pl.col("received_packets") == 0),
    )
    connections = _add_peer_groups(connections).with_columns(
        pl.col("is_failed").fill_null(False), peer=pl.coalesce("name", "target")
    )
    queries = _add_peer_groups(events.filter(kind="dns").drop_nulls("name"))
    outbound = connections.select("time", "source", "peer_group", "name").filter(
        connections["direction"] == "outbound"
    )
    times = pl.concat([connections["time"], queries["time"]]).to_frame()
    start, end = times.select(start=pl.min("time"), end=pl.max("time")).fill_null(0).row(0)
    return Traffic(
        connections=connections.with_row_index("row"),
        queries=queries,
        peers=_summarise_peers(outbound, history),
        history=history,
        hosts=_summarise_hosts(outbound, queries, history),
        start=start,
        end=end,
    )


def extend_history(traffic: Traffic) -> pl.DataFrame:
    """Return `traffic.history` with the contacts of `traffic.connections` added.

    Failed inbound connections are left out: the Internet's probing would fill any history.
    """
    daily = (
        traffic.connections.select(*HISTORY_KEY, "time", "sent_bytes", "direction", "is_failed")
        .filter((pl.col("direction") != "inbound") | ~pl.col("is_failed"))
        .group_by(*HISTORY_KEY, day=pl.col("time") // DAY)
        .agg(
            first_seen=pl.min("time"),
            last_seen=pl.max("time"),
            max_daily_sent_bytes=pl.sum("sent_bytes"),
        )
    )
    return (
        pl.concat([traffic.history, daily.drop("day").drop_nulls("source")])
        .group_by(HISTORY_KEY)
        .agg(pl.min("first_seen"), pl.max("last_seen", "max_daily_sent_bytes"))
    )


def _keep_latest_updates(connections: pl.DataFrame) -> pl.DataFrame:
    """Keep the longest row of each connection: a sensor reports an open one repeatedly."""
    identity = pl.struct(ROW_ORDER).hash()
    is_update = identity.is_duplicated() & (pl.col("uid") != "").fill_null(False)
    flagged = connections.with_columns(is_update=is_update)
    if not flagged["is_update"].any():
        return connections
    latest = flagged.filter("is_update").sort("duration", "sent_packets", "evidence", "state")
    parts = [flagged.filter(~pl.col("is_update")), latest.unique(ROW_ORDER, keep="last")]
    return pl.concat(parts).drop("is_update")


def _add_logins(connections: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Add each connection's login result. A login with no connection row stands in for one."""
    logins = events.filter(kind="login")
    unmatched = logins.join(connections, "uid", "anti").unique("uid", keep="first")
    results = logins.group_by("uid").agg(
        is_login_success=pl.max("is_success"), login_attempt_count=pl.sum("attempt_count")
    )
    stand_ins = unmatched.with_columns(protocol=pl.lit("tcp"), service=pl.lit("ssh"))
    connections = pl.concat([connections, build_frame(stand_ins, get_connection_schema())])
    return connections.join(results, "uid", "left")


def _drop_background(connections: pl.DataFrame) -> pl.DataFrame:
    multicast = match_networks(connections["target"], MULTICAST_NETWORKS).implode()
    is_broadcast = pl.col("target").cat.ends_with(".255") & (pl.col("protocol") == "udp")
    is_icmp_reply = (pl.col("protocol") == "icmp") & ~pl.col("source_port").is_in(
        ICMP_REQUEST_TYPES
    )
    is_unanswered = pl.col("received_packets") == 0
    return connections.remove(
        pl.col("target").is_in(multicast) | (is_broadcast & is_unanswered) | is_icmp_reply
    )


def _add_names(connections: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Add the `name` that each connection requested, or else the last resolved to its target."""
    requested = (
        events.filter(
            pl.col("kind").is_in(["tls", "http", "proxy"]),
            # A client that has no name for a server sends its address.
            ~pl.col("name").str.contains(r"^[\d.]*$|:"),
        )
        .group_by("uid")
        .agg(pl.first("name").cast(pl.Categorical), is_proxied=(pl.col("kind") == "proxy").any())
    )
    resolved = (
        events.filter(kind="dns")
        .select("time", resolved_name=pl.col("name").cast(pl.Categorical), target="answers")
        .explode("target")
        .drop_nulls()
        .cast({"target": pl.Categorical})
    )
    named = connections.join(requested, "uid", "left", maintain_order="left").join_asof(
        resolved,
        on="time",
        by="target",
        tolerance=MAX_DNS_ANSWER_AGE_SECONDS,
        check_sortedness=False,
    )
    named = named.with_columns(
        pl.col("is_proxied").fill_null(False), name=pl.coalesce("name", "resolved_name")
    )
    # A client may use a cached answer for longer than the log reaches back.
    pair = ["source", "target", "port"]
    only_names = (
        named.drop_nulls("name")
        .group_by(pair)
        .agg(only_name=pl.first("name"), is_only=pl.n_unique("name") == 1)
        .filter("is_only")
    )
    named = named.join(only_names.drop("is_only"), pair, "left", maintain_order="left")
    return named.with_columns(name=pl.coalesce("name", "only_name")).drop(
        "resolved_name", "only_name"
    )


def _mark_proxied(connections: pl.DataFrame, internal: pl.Series) -> pl.DataFrame:
    """Mark requests to an internal proxy as `is_proxied`, and its repetitions as `is_relayed`.

    A server that is asked for many unrelated domains is a proxy, even if no event says so.
    """
    is_local_request = pl.col("source").is_in(internal) & pl.col("target").is_in(internal)
    requests = connections.filter(is_local_request).select("target", "name", "is_proxied").unique()
    requests = _add_peer_groups(requests.drop_nulls("name")).filter(
        pl.col("is_proxied") | (pl.n_unique("peer_group").over("target") >= MIN_PROXY_DOMAIN_COUNT)
    )
    proxies, names = requests["target"].implode(), requests["name"].implode()
    has_proxied_name = pl.col("name").is_in(names).fill_null(False)
    return connections.with_columns(
        is_proxied=pl.col("target").is_in(proxies) & has_proxied_name,
        is_relayed=pl.col("source").is_in(proxies) & has_proxied_name,
    )


def _add_peer_groups(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the registered domain of each row's `name` as `peer_group`, or else its `target`."""
    # Looking up a name's parent gives the same domain, and a tunnel's names share few parents.
    names = rows.select(pl.col("name").unique().drop_nulls())
    names = names.with_columns(parent=pl.col("name").cast(pl.String).str.replace(r"^[^.]*\.", ""))
    parents = names["parent"].unique()
    domains = pl.Series(list(map(_find_registered_domain, parents)), dtype=pl.String)
    domain = pl.col("parent").replace_strict(parents, domains, return_dtype=pl.String)
    groups = names.select(
        "name", peer_group=domain.fill_null(pl.col("name").cast(pl.String)).cast(pl.Categorical)
    )
    rows = rows.join(groups, "name", "left", maintain_order="left")
    return rows.with_columns(peer_group=pl.coalesce("peer_group", "target"))


def _find_registered_domain(name: str) -> str | None:
    # Empty labels make a name invalid, and must not hide its domain.
    domain: str | None = _load_public_suffixes().privatesuffix(name.rpartition("..")[2].lstrip("."))
    return domain


@cache
def _load_public_suffixes() -> PublicSuffixList:
    return PublicSuffixList()


def _summarise_hosts(
    outbound: pl.DataFrame, queries: pl.DataFrame, history: pl.DataFrame
) -> pl.DataFrame:
    earlier = history.join(outbound, "source", "semi").select("source", "first_seen")
    return (
        pl.concat([outbound.select("source", first_seen="time"), earlier])
        .group_by("source")
        .agg(pl.min("first_seen"))
        .with_columns(has_queries=pl.col("source").is_in(queries["source"].unique().implode()))
    )


def _summarise_peers(outbound: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
    contacts = outbound.select("peer_group", "source", "name", first_seen="time")
    earlier = history.select("peer_group", "source", "first_seen")
    return (
        pl.concat([contacts, earlier], how="diagonal")
        .group_by("peer_group")
        .agg(
            user_count=pl.n_unique("source"),
            name_count=pl.col("name").drop_nulls().n_unique(),
            peer_first_seen=pl.min("first_seen"),
        )
    )
