"""Detects beacons: a host that contacts one peer at regular intervals.

The statistic is a log-likelihood ratio against random (Poisson) contacts. For a tolerance `w`, let
`f` be the fraction of the `n` intervals between `1 - w` and `1 + w` times their median. Random
contacts give `p = 2**(w - 1) - 2**(-w - 1)`. The **regularity**, in nats, is the largest
`n * KL(f || p)` among the tolerances at which `f - p` is at least 45% of `1 - p`. Jitter only
widens the tolerance, and a night of sleep costs one interval.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from picket.training.behaviour.findings import (
    Finding,
    Statistic,
    format_duration,
    get_time_span,
    keep_groups,
)
from picket.training.behaviour.peers import (
    HIGH_POINTS,
    MIN_POPULATION,
    Rating,
    describe_peer,
    describe_users,
    get_peer_summary,
    is_common_peer,
    is_tls,
    rate_contact,
)
from picket.training.behaviour.traffic import HOUR, MINUTE, Traffic

PAIR = ("source", "peer", "port", "protocol")
TOLERANCES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
BURST_SECONDS = (0.5, 3, 10, MINUTE)
"""Connections that follow one another within this time are one contact. Each value is tried."""
MIN_INTERVAL_COUNT = 5
MIN_EXCESS_FRACTION = 0.45
MIN_UNIFORM_SIZE_FRACTION = 0.7
MIN_REGULARITY = 10.0
MIN_ACTIVE_SECONDS, PERSISTENT_SECONDS = HOUR, 12 * HOUR
MIN_SHORT_LOG_INTERVAL_COUNT = 20
MAX_PERIOD_SECONDS = 20 * HOUR
"""Daily contacts are scheduled jobs and people's routines."""
MIN_REVISIT_SECONDS = 30 * MINUTE
MAX_MEDIAN_BYTES = 1_000_000
MAX_TIMER_TOLERANCE = 0.05
MIN_POLLER_COUNT = 3
MIN_SERVED_BYTES = 10_000
MIN_PUBLIC_CLIENT_COUNT = 10
NTP_PORT, MAX_NTP_PACKET_BYTES = 123, 68
INFRASTRUCTURE_PORTS = (53, 67, 68, 546, 547, 3478, 19302)
"""DNS, DHCP and STUN over UDP, which are periodic by design."""


@dataclass(slots=True)
class Beacon:
    """The connections of a periodic pair, with its row of `measure_regularity`."""

    rows: pl.DataFrame
    period: float
    jitter: float
    tolerance: float
    regular_count: int
    interval_count: int
    regularity: float

    @property
    def is_poller(self) -> bool:
        """Whether it is answered and exactly timed, as legitimate software's polling is."""
        is_answered = self.rows["is_failed"].sum() < len(self.rows) / 2
        return is_answered and self.jitter <= MAX_TIMER_TOLERANCE * self.period


def measure_regularity(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the most regular reading of each pair's intervals, if it reaches MIN_REGULARITY.

    Args:
        rows: Connections sorted by `time`, with a `pair` index.

    Returns:
        `pair`, `period` (the median interval, s), `jitter` (the median deviation from it, s),
        `tolerance`, `regular_count`, `interval_count` and `regularity` (nats).
    """
    gaps = rows.select("pair", "time", gap=pl.col("time").diff().over("pair"))
    deviation = (pl.col("interval") - pl.col("period")).abs()
    readings = []
    for burst_seconds in BURST_SECONDS:
        intervals = (
            gaps.remove(pl.col("gap") <= burst_seconds)
            .select("pair", interval=pl.col("time").diff().over("pair"))
            .drop_nulls()
            .with_columns(period=pl.quantile("interval", 0.5, "lower").over("pair"))
            # Merging bursts removes the short intervals, which would make any traffic look regular.
            .filter(pl.col("period") >= (20 * burst_seconds if burst_seconds > 1 else 1))
        )
        counts = intervals.group_by("pair").agg(
            *((deviation <= w * pl.col("period")).sum().alias(str(w)) for w in TOLERANCES),
            period=pl.first("period"),
            jitter=deviation.median(),
            interval_count=pl.len(),
        )
        index = ["pair", "period", "jitter", "interval_count"]
        readings.append(counts.unpivot(index=index, variable_name="tolerance", value_name="count"))

    tolerance, total = pl.col("tolerance"), pl.col("interval_count")
    observed = (pl.col("count") / total).clip(upper_bound=1 - 1e-9)
    expected = 2 ** (tolerance - 1) - 2 ** (-tolerance - 1)
    divergence = (
        observed * (observed / expected).log()
        + (1 - observed) * ((1 - observed) / (1 - expected)).log()
    )
    return (
        pl.concat(readings)
        .cast({"tolerance": pl.Float64})
        .filter(
            total >= MIN_INTERVAL_COUNT, observed - expected >= MIN_EXCESS_FRACTION * (1 - expected)
        )
        .with_columns(regularity=total * divergence)
        .filter(pl.col("regularity") >= MIN_REGULARITY)
        .sort("regularity", "period", "tolerance", descending=True)
        .unique("pair", keep="first", maintain_order=True)
        .rename({"count": "regular_count"})
    )


def detect_beacons(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield one finding for each periodic pair that crosses the network's perimeter."""
    rows = keep_groups(
        connections.remove(_is_ordinary(traffic)),
        PAIR,
        (pl.len() > MIN_INTERVAL_COUNT)
        # Scheduled transfers are the exfiltration detector's subject.
        & ~(pl.median("sent_bytes") > MAX_MEDIAN_BYTES).fill_null(False),
    ).with_columns(pair=pl.first("row").over(PAIR))
    readings = measure_regularity(rows)
    rows_by_pair = rows.join(readings, "pair", "semi", maintain_order="left").partition_by(
        "pair", as_dict=True
    )
    by_host = defaultdict(list)
    for reading in readings.sort("pair").iter_rows(named=True):
        beacon = Beacon(rows_by_pair[(reading.pop("pair"),)], **reading)
        is_inbound = beacon.rows["direction"][0] == "inbound"
        if _is_sustained(beacon, traffic):
            host = beacon.rows["target" if is_inbound else "source"][0]
            by_host[host, is_inbound].append((beacon, _rate_beacon(beacon, traffic)))
    for rated in by_host.values():
        _discount_pollers(rated)
        yield from (_build_finding(beacon, rating, traffic) for beacon, rating in rated)


def _is_ordinary(traffic: Traffic) -> pl.Expr:
    port, is_udp = pl.col("port"), pl.col("protocol") == "udp"
    is_ntp_sized = pl.col("sent_bytes") <= MAX_NTP_PACKET_BYTES * pl.col("sent_packets")
    # Zeek logs each keep-alive of an idle TCP connection as a connection with no handshake.
    is_keep_alive = (pl.col("protocol") == "tcp") & (pl.col("state") == "OTH")
    is_served = (pl.col("received_bytes") > 0).fill_null(False) & (pl.col("protocol") != "icmp")
    return (
        (pl.col("direction") == "internal")
        | ((pl.col("direction") == "inbound") & ~is_served)
        | (is_udp & (port.is_in(INFRASTRUCTURE_PORTS) | ((port == NTP_PORT) & is_ntp_sized)))
        | is_keep_alive
        | is_common_peer(traffic)
    )


def _is_sustained(beacon: Beacon, traffic: Traffic) -> bool:
    """Return whether the regular intervals cover an hour, or half of a shorter log."""
    if beacon.period > MAX_PERIOD_SECONDS:
        return False
    active_seconds = beacon.regular_count * beacon.period
    if beacon.regular_count >= MIN_SHORT_LOG_INTERVAL_COUNT:
        return active_seconds >= min(MIN_ACTIVE_SECONDS, (traffic.end - traffic.start) / 2)
    return active_seconds >= MIN_ACTIVE_SECONDS


def _rate_beacon(beacon: Beacon, traffic: Traffic) -> Rating:
    rows = beacon.rows
    rating = rate_contact(rows, traffic)
    span = get_time_span(rows)
    if span >= PERSISTENT_SECONDS:
        rating.add_points(1, "span", round(span), "s", f"It lasted {format_duration(span)}.")
    is_inbound = rows["direction"][0] == "inbound"
    if beacon.period >= MIN_REVISIT_SECONDS and (is_inbound or (rows["name"][0] and is_tls(rows))):
        text = (
            f"The period is as long as that of {'a crawler' if is_inbound else 'an update check'}."
        )
        rating.add_points(-3 if is_inbound else -2, "period", round(beacon.period), "s", text)
    sent, duration = pl.col("sent_bytes"), pl.col("duration")
    is_usual_size = (sent - sent.median()).abs() <= pl.max_horizontal(sent.median() / 2, 200)
    uniform_fraction, median_duration, failed_fraction, served_bytes = (
        rows.select(
            is_usual_size.mean(),
            duration.median(),
            pl.mean("is_failed"),
            pl.col("received_bytes").filter(~pl.col("is_failed")).median(),
        )
        .fill_null(0)
        .row(0)
    )
    if uniform_fraction < MIN_UNIFORM_SIZE_FRACTION:
        text = f"Only {uniform_fraction:.0%} of the requests have a similar size."
        rating.add_points(-1, "uniform_size_fraction", round(uniform_fraction, 2), None, text)
    if is_tls(rows) and median_duration >= MINUTE:
        text = f"Connections stay open for {format_duration(median_duration)}, as a browser's do."
        rating.add_points(-2, "median_duration", round(median_duration), "s", text)
    if failed_fraction >= 0.5 and served_bytes >= MIN_SERVED_BYTES:
        text = "The peer served content before, so these look like retries to a failed server."
        rating.add_points(-4, "failed_fraction", round(failed_fraction, 2), None, text)
    if is_inbound and beacon.is_poller and _is_public_service(rows, traffic):
        text = "The timer is exact and the service is public, so this looks like an uptime check."
        rating.add_points(-3, "public_service", rows["port"][0], None, text)
    has_population = not is_inbound and traffic.host_count >= MIN_POPULATION
    if beacon.is_poller and rating.points == HIGH_POINTS and not has_population:
        text = "The timer is exact, as a device's is, and there are few hosts to compare with."
        rating.add_points(-1, "jitter", round(beacon.jitter, 2), "s", text)
    return rating


def _is_public_service(rows: pl.DataFrame, traffic: Traffic) -> bool:
    """Return whether the target of `rows` is a web or TLS service with many external clients."""
    target, port, service = rows.select("target", "port", "service").row(0)
    if service != "http" and not is_tls(rows):
        return False
    is_served = pl.col("received_bytes") > 0
    clients = pl.col("source").filter(is_served, target=target, port=port, direction="inbound")
    return bool(traffic.connections.select(clients.n_unique()).item() >= MIN_PUBLIC_CLIENT_COUNT)


def _discount_pollers(rated: list[tuple[Beacon, Rating]]) -> None:
    """Discount all but the most suspicious of a host's exactly timed contacts, if it has many.

    Desktop software polls several services on exact timers.
    """
    pollers = [(beacon, rating) for beacon, rating in rated if beacon.is_poller]
    if len(pollers) >= MIN_POLLER_COUNT:
        pollers.sort(key=lambda poller: (poller[1].points, poller[0].regularity))
        text = f"The host polls {len(pollers)} services on exact timers."
        for _, rating in pollers[:-1]:
            rating.add_points(-4, "host_pollers", len(pollers), "peers", text)


def _build_finding(beacon: Beacon, rating: Rating, traffic: Traffic) -> Finding:
    rows = beacon.rows
    period, jitter = format_duration(beacon.period), format_duration(beacon.jitter)
    summary = (
        f"{rows['source'][0]} contacted {describe_peer(rows)} every {period} (±{jitter}) "
        f"for {format_duration(get_time_span(rows))}"
    )
    if rows["direction"][0] == "outbound":
        summary += f"; {describe_users(get_peer_summary(rows, traffic)[0])}"
    regularity_text = (
        f"{beacon.regular_count:,} of {beacon.interval_count:,} intervals are within "
        f"{beacon.tolerance:.0%} of the median."
    )
    statistics = [
        Statistic("period", round(beacon.period, 2), "s", f"The median interval is {period}."),
        Statistic("regularity", round(beacon.regularity, 1), "nats", regularity_text),
        *rating.statistics,
    ]
    subject = rows.select(PAIR).row(0)
    name = rows["name"][0]
    return Finding(
        "beacon", subject, rating.severity, summary, rows, statistics, name, rating.points
    )
