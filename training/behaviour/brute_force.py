"""Detects password guessing and spraying.

An **attempt** is a login that the sensor reports as failed or, where it reports no result, a short
answered connection to a login service. The statistic is the number of attempts by one source on one
port in an episode, against one target (guessing) or many (spraying).
"""

from collections.abc import Iterator

import polars as pl

from picket.training.behaviour.findings import (
    Finding,
    Statistic,
    add_episodes,
    describe_hosts,
    describe_service,
    format_bytes,
    format_duration,
    get_time_span,
    is_established,
    join_adjacent,
    keep_groups,
    split_inbound_days,
)
from picket.training.behaviour.peers import is_common_peer
from picket.training.behaviour.traffic import DAY, HOUR, MINUTE, Traffic
from picket.training.data.detections import Severity

CLIENT = ("source", "port")
LOGIN_SERVICES = ("ssh", "ftp", "telnet", "rdp", "rfb", "mysql", "postgresql", "imap", "pop3")
LOGIN_PORTS = (21, 22, 23, 110, 143, 1433, 1521, 2222, 2323, 3306, 3389, 5432, 5900, 5985, 6379)
DNS_PORT, SMB_PORT = 53, 445
WEB_PORTS = (80, 443, 3128, 8080, 8443)
MIN_ATTEMPT_COUNT = 20
MIN_REPORTED_FAILURE_COUNT = 10
MIN_SPRAYED_TARGET_COUNT = 10
MAX_ATTEMPT_BYTES, MAX_ATTEMPT_SECONDS = 10_000, MINUTE
MIN_SESSION_BYTES = 20_000
MAX_GAP_SECONDS = 6 * HOUR
BURST_SECONDS = 10 * MINUTE
MIN_BURST_ATTEMPT_COUNT, MIN_WEB_BURST_ATTEMPT_COUNT = 60, 200
"""For services that are not known to ask for a password, and for which only a burst is evidence."""
MAX_SIZE_DEVIATION = 0.15
MIN_UNIFORM_FRACTION = 0.8
MAX_GUESS_INTERVAL_SECONDS = 5 * MINUTE
MAX_FULL_SESSION_FRACTION = 0.2
MIN_EXCESS_FACTOR = 5


def detect_brute_force(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield findings for internal attackers and for successes, and daily summaries of the rest."""
    sessions = connections.filter(~pl.col("is_failed"), ~is_common_peer(traffic), protocol="tcp")
    attempts = _find_attempts(sessions)
    summarised = [attempts.clear()]
    later_sessions = sessions.join(attempts, [*CLIENT, "target"], "semi", maintain_order="left")
    sessions_by_client = later_sessions.partition_by(CLIENT, as_dict=True)
    for rows in attempts.partition_by(*CLIENT, "episode"):
        subject = rows.select(CLIENT).row(0)
        success = _find_success(rows, sessions_by_client[subject])
        if rows["direction"][0] == "inbound" and success.is_empty():
            summarised.append(rows)
        elif not _is_automation(rows, traffic):
            rows = pl.concat([rows, success], how="diagonal").unique("row").sort("row")
            finding = _build_finding(subject, "high", rows)
            finding.priority = 5
            if not success.is_empty():
                _add_success(finding, success)
            yield finding
    for subject, severity, rows in split_inbound_days(pl.concat(summarised).sort("row"), ["port"]):
        yield _build_finding(subject, severity, rows)


def _count_reported_failures() -> pl.Expr:
    success_count = pl.col("is_login_success").fill_null(False).cast(pl.Int64)
    return (pl.col("login_attempt_count") - success_count).clip(0).sum()


def _find_attempts(sessions: pl.DataFrame) -> pl.DataFrame:
    """Return the attempts of every episode that has enough of them, with its `episode` number."""
    is_login_service = (
        pl.col("service").is_in(LOGIN_SERVICES).fill_null(False)
        | pl.col("port").is_in(LOGIN_PORTS)
        | pl.col("login_attempt_count").is_not_null()
    )
    is_short = (
        (pl.col("sent_bytes") + pl.col("received_bytes")).is_between(1, MAX_ATTEMPT_BYTES)
        & (pl.col("duration") <= MAX_ATTEMPT_SECONDS)
    ).fill_null(True)
    # Repeated logins from the Internet are guesses even if a honeypot accepts them all.
    is_inbound = pl.col("direction") == "inbound"
    is_accepted = pl.col("is_login_success").fill_null(False)
    is_attempt = (is_short & (is_inbound | ~is_accepted)) | (
        ~pl.col("is_login_success") & (pl.col("login_attempt_count") > 0)
    ).fill_null(False)
    candidates = pl.concat(
        [
            sessions.filter(is_login_service, is_attempt),
            _find_uniform_bursts(sessions.filter(~is_login_service, is_short)),
        ]
    )
    episodes = add_episodes(candidates.sort("row"), CLIENT, MAX_GAP_SECONDS)
    # Slow guessing from the Internet pauses for longer than an episode allows.
    episodes = episodes.with_columns(episode=pl.when(is_inbound).then(0).otherwise("episode"))
    return keep_groups(
        episodes,
        [*CLIENT, "episode"],
        (pl.len() >= MIN_ATTEMPT_COUNT)
        | (_count_reported_failures() >= MIN_REPORTED_FAILURE_COUNT)
        | (pl.n_unique("target") >= MIN_SPRAYED_TARGET_COUNT),
    )


def _find_uniform_bursts(sessions: pl.DataFrame) -> pl.DataFrame:
    """Return the bursts of near-identical connections that other clients of a port do not make."""
    is_web = pl.col("port").is_in(WEB_PORTS) | (pl.col("service") == "http")
    rows = sessions.remove((pl.col("direction") == "outbound") | (pl.col("port") == DNS_PORT))
    rows = rows.with_columns(burst=pl.col("time") // BURST_SECONDS)
    # Workstations log in to a few file servers all day, so SMB counts only across many hosts.
    is_sprayed = (pl.first("port") == SMB_PORT) & (
        pl.n_unique("target") >= MIN_SPRAYED_TARGET_COUNT
    )
    min_count = (
        pl.when(is_web.any()).then(MIN_WEB_BURST_ATTEMPT_COUNT).otherwise(MIN_BURST_ATTEMPT_COUNT)
    )
    is_burst = is_sprayed | (pl.len() >= min_count)
    bursts = rows.group_by(*CLIENT, "burst").agg(count=pl.len(), is_burst=is_burst)
    is_shared = pl.n_unique("source").over("port") >= 3
    usual_count = pl.when(is_shared).then(pl.median("count").over("port")).otherwise(0)
    unusual = bursts.filter(
        "is_burst",
        pl.col("count") >= MIN_EXCESS_FACTOR * usual_count,
    )
    rows = join_adjacent(rows, unusual, [*CLIENT, "burst"]).drop("burst")
    return keep_groups(rows, CLIENT, _has_uniform_responses())


def _has_uniform_responses() -> pl.Expr:
    """Return an aggregate condition: the responses have nearly one size, as rejections do."""
    sizes = pl.col("received_bytes")
    is_usual = (sizes - sizes.median()).abs() <= MAX_SIZE_DEVIATION * sizes.median()
    return is_usual.mean() >= MIN_UNIFORM_FRACTION


def _find_success(attempts: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Return the first of the client's `sessions` that shows a login after the failures, if any."""
    is_accepted = pl.col("is_login_success").fill_null(False)
    if attempts.select(is_accepted.mean()).item() >= 0.5:
        return sessions.clear()
    failure_times = attempts.remove(is_accepted)["time"]
    is_large = (pl.col("sent_bytes") + pl.col("received_bytes") >= MIN_SESSION_BYTES).fill_null(
        False
    )
    is_success = pl.col("is_login_success").fill_null(is_large)
    start = failure_times[min(len(failure_times), MIN_REPORTED_FAILURE_COUNT) - 1]
    # A client that also has full sessions before the attempts is an ordinary user of the service.
    if not sessions.filter(is_success, pl.col("time") < start).is_empty():
        return sessions.clear()
    is_after = pl.col("time").is_between(start, failure_times[-1] + HOUR)
    return sessions.filter(is_success, is_after).head(1)


def _is_automation(rows: pl.DataFrame, traffic: Traffic) -> bool:
    """Return whether attempts with no reported failure are a health check or a scheduled job."""
    if rows.select(_count_reported_failures()).item() >= MIN_REPORTED_FAILURE_COUNT:
        return False
    if is_established(rows, traffic):
        return True
    client = traffic.connections.filter(source=rows["source"][0], port=rows["port"][0])
    known = client.filter(pl.col("target").is_in(rows["target"].implode()))
    is_full_session = pl.col("sent_bytes") + pl.col("received_bytes") >= MIN_SESSION_BYTES
    # Each target counts once, so that one server in daily use cannot hide the spraying of others.
    span, full_fraction = (
        known.group_by("target")
        .agg(span=pl.max("time") - pl.min("time"), full_fraction=is_full_session.mean())
        .select(pl.median("span"), pl.mean("full_fraction"))
        .fill_null(0)
        .row(0)
    )
    observed_seconds = traffic.end - traffic.start
    if observed_seconds >= 2 * HOUR and span >= min(observed_seconds / 2, 2 * DAY):
        return True
    has_full_sessions = full_fraction > MAX_FULL_SESSION_FRACTION
    is_slow = pl.col("time").diff().median() > MAX_GUESS_INTERVAL_SECONDS
    # Different servers reject with different sizes, so only one target's can be compared.
    is_varied = (pl.n_unique("target") == 1) & ~_has_uniform_responses()
    return bool(has_full_sessions or rows.select(is_slow | is_varied).item())


def _build_finding(subject: tuple[object, ...], severity: Severity, rows: pl.DataFrame) -> Finding:
    target_count, failure_count, median_bytes = rows.select(
        pl.n_unique("target"),
        _count_reported_failures(),
        (pl.col("sent_bytes") + pl.col("received_bytes")).median(),
    ).row(0)
    text = f"{len(rows):,} connections were short logins."
    statistics = [Statistic("attempts", len(rows), "connections", text)]
    if failure_count:
        text = f"The sensor reported {failure_count:,} failed logins."
        statistics.append(Statistic("failed_logins", failure_count, "logins", text))
    if median_bytes:
        text = f"A typical attempt exchanged {format_bytes(median_bytes)}."
        statistics.append(Statistic("median_bytes", median_bytes, "bytes", text))
    if target_count >= MIN_SPRAYED_TARGET_COUNT:
        text = f"The attempts are spread over {target_count:,} hosts, as in password spraying."
        statistics.append(Statistic("targets", target_count, "hosts", text))
    summary = (
        f"{describe_hosts(rows, 'source')} made {len(rows):,} login attempts on "
        f"{describe_hosts(rows, 'target')}, {describe_service(rows)}, "
        f"in {format_duration(get_time_span(rows))}"
    )
    return Finding("brute_force", subject, severity, summary, rows, statistics, priority=1)


def _add_success(finding: Finding, success: pl.DataFrame) -> None:
    target, uid, is_reported = success.select("target", "uid", "is_login_success").row(0)
    outcome = "succeeded" if is_reported else "was followed by a full session"
    text = f"After the failures, a login on {target} {outcome} (connection {uid})."
    finding.statistics.insert(0, Statistic("successful_login", target, None, text))
    finding.summary += f"; one on {target} {outcome}"
    finding.priority = 10
