"""Generates a seeded, synthetic Zeek conn.log of a small office, with optional attacks.

External addresses are in the ranges reserved for documentation and benchmarking.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address
from random import Random
from typing import Literal, NamedTuple

import msgspec

from picket.training.features import order
from picket.training.sensors.zeek import STANDARD_COLUMNS

type AttackKind = Literal["scan", "sweep", "flood", "half-open"]
type LogRow = tuple[str | int | float | None, ...]

CONNECTIONS_PER_SECOND = 8
WORKSTATION_COUNT = 60
RESOLVER, WEB_SERVER, FILE_SERVER, GATEWAY = "10.0.0.53", "10.0.0.80", "10.0.0.45", "10.0.0.1"

# For each attack: connections per second, and the probability that the target rejects one.
_ATTACK_RATES = {"scan": (50, 0.7), "sweep": (40, 0.1), "flood": (500, 0), "half-open": (100, 0)}
_FIRST_SWEEP_TARGET = IPv4Address("10.2.0.0")
_FIRST_FLOOD_SOURCE, _IPV4_FLOOD_SOURCE_COUNT = IPv4Address("198.18.0.0"), 1 << 17
_TCP_HISTORIES = {"SF": "ShADadFf", "RSTO": "ShADadR", "S1": "ShADad", "S0": "S", "REJ": "Sr"}
_COLUMN_TYPES = (
    "time string addr port addr port enum string interval count count string bool bool count"
    " string count count count count set[string] string string"
)


@dataclass(frozen=True)
class AttackSpec:
    """An attack to insert, which starts at `start_fraction` (0 to 1) of the log's duration."""

    kind: AttackKind
    connection_count: int = 2000
    start_fraction: float = 0.5


class _Connection(NamedTuple):
    time: float
    source: str
    target: str
    port: int
    proto: str = "tcp"
    service: str | None = None
    state: str = "S0"
    duration: float | None = None
    orig_bytes: int = 0
    resp_bytes: int = 0
    attack: str | None = None

    @property
    def log_time(self) -> float:
        """Zeek logs a connection after a delay that depends on its protocol and state."""
        if self.proto != "tcp":
            delay = (
                order.DNS_INACTIVITY_SECONDS
                if self.port == 53
                else order.DATAGRAM_INACTIVITY_SECONDS
            )
        elif self.state in order.UNCLOSED_TCP_STATES:
            delay = order.TCP_INACTIVITY_SECONDS
        else:
            delay = order.TCP_CLOSE_DELAY_SECONDS
        return self.time + (self.duration or 0) + delay


def generate_zeek_log(
    row_count: int,
    seed: int = 0,
    attacks: Sequence[AttackSpec] = (),
    *,
    labelled: bool = False,
    log_format: Literal["tsv", "json"] = "tsv",
    start_time: float = 1_767_600_000.0,
) -> bytes:
    """Return a log of `row_count` benign connections and the connections of `attacks`.

    Args:
        labelled: Add the columns `label` and `detailedlabel`.
        log_format: Both formats contain the same connections.
        start_time: The start of the log, in Unix seconds.
    """
    rng = Random(seed)
    duration = row_count / CONNECTIONS_PER_SECOND
    connections = [
        _generate_benign_connection(rng, start_time + rng.uniform(0, duration))
        for _ in range(row_count)
    ]
    for index, attack in enumerate(attacks):
        attack_time = start_time + attack.start_fraction * duration
        connections += _generate_attack(rng, attack, attack_time, f"203.0.113.{7 + index % 240}")
    connections.sort(key=lambda connection: connection.log_time)

    columns = (*STANDARD_COLUMNS, "label", "detailedlabel") if labelled else STANDARD_COLUMNS
    rows = (_build_log_row(connection, rng)[: len(columns)] for connection in connections)
    if log_format == "json":
        return b"".join(_format_json_line(columns, row) for row in rows)
    types = _COLUMN_TYPES.split()[: len(columns)]
    header = [
        *("#separator \\x09", "#set_separator\t,", "#empty_field\t(empty)", "#unset_field\t-"),
        *("#path\tconn", "\t".join(["#fields", *columns]), "\t".join(["#types", *types])),
    ]
    return "\n".join([*header, *map(_format_tsv_line, rows), ""]).encode()


def _generate_benign_connection(rng: Random, time: float) -> _Connection:
    def draw_lognormal(median: float, sigma: float) -> float:
        return rng.lognormvariate(math.log(median), sigma)

    def draw_tcp_session(
        target: str, port: int, service: str, median_seconds: float, median_bytes: int
    ) -> _Connection:
        state = rng.choices(("SF", "RSTO", "S1", "S0"), (90, 6, 3, 1))[0]
        if state == "S0":
            return _Connection(time, source, target, port)
        sizes = int(draw_lognormal(median_bytes / 8, 0.7)), int(draw_lognormal(median_bytes, 1.2))
        duration = draw_lognormal(median_seconds, 1)
        return _Connection(time, source, target, port, "tcp", service, state, duration, *sizes)

    # The exponents skew the traffic towards a few workstations and a few external sites.
    source = f"10.0.1.{10 + int(WORKSTATION_COUNT * rng.random() ** 1.5)}"
    site_number = 1 + int(250 * rng.random() ** 3)
    site = f"198.51.100.{site_number}"
    quantile = rng.random()
    if quantile < 0.35:
        sizes = rng.randint(28, 60), rng.randint(60, 240)
        duration = draw_lognormal(0.01, 0.8)
        return _Connection(time, source, RESOLVER, 53, "udp", "dns", "SF", duration, *sizes)
    if quantile < 0.70:
        return draw_tcp_session(site, 443, "ssl", 3, 14_000)
    if quantile < 0.75:
        source = source.replace("10.0.1.", "2001:db8:1::")
        return draw_tcp_session(f"2001:db8:ff::{site_number:x}", 443, "ssl", 3, 14_000)
    if quantile < 0.88:
        return draw_tcp_session(WEB_SERVER if quantile < 0.84 else site, 80, "http", 0.3, 4_000)
    if quantile < 0.94:
        return draw_tcp_session(FILE_SERVER, 445, "smb", 10, 60_000)
    if quantile < 0.96:
        return draw_tcp_session(FILE_SERVER, 22, "ssh", 90, 30_000)
    if quantile < 0.99:
        duration = draw_lognormal(0.002, 0.4)
        return _Connection(time, source, GATEWAY, 123, "udp", "ntp", "SF", duration, 48, 48)
    duration = draw_lognormal(0.001, 0.4)
    return _Connection(time, source, GATEWAY, 0, "icmp", None, "OTH", duration, 56, 56)


def _generate_attack(
    rng: Random, attack: AttackSpec, start_time: float, attacker: str
) -> Iterator[_Connection]:
    connections_per_second, rejection_probability = _ATTACK_RATES[attack.kind]
    for index in range(attack.connection_count):
        time = start_time + (index + rng.random()) / connections_per_second
        endpoints = _select_endpoints(attack.kind, attacker, index)
        connection = _Connection(time, *endpoints, attack=attack.kind)
        is_rejected = rng.random() < rejection_probability
        yield connection._replace(state="REJ", duration=0.0002) if is_rejected else connection


def _select_endpoints(kind: AttackKind, attacker: str, index: int) -> tuple[str, str, int]:
    """Return the source, target and port of the connection at `index` in an attack."""
    match kind:
        case "scan":
            return attacker, FILE_SERVER, 1 + index % 65535
        case "sweep":
            return attacker, str(_FIRST_SWEEP_TARGET + index), 3389
        case "flood" if index < _IPV4_FLOOD_SOURCE_COUNT:
            return str(_FIRST_FLOOD_SOURCE + index), WEB_SERVER, 80
        case "flood":
            return f"2001:db8:bad::{index >> 16:x}:{index & 0xFFFF:x}", WEB_SERVER, 80
        case "half-open":
            return attacker, WEB_SERVER, 80


def _build_log_row(connection: _Connection, rng: Random) -> LogRow:
    """Return the values of `STANDARD_COLUMNS`, followed by the two labels."""
    time, source, target, port, proto, service, state, duration, *_ = connection
    orig_bytes, resp_bytes, attack = connection.orig_bytes, connection.resp_bytes, connection.attack
    if proto != "tcp":
        orig_packets, resp_packets, header_bytes = 1, 1, 28
    elif state in ("S0", "REJ"):
        orig_packets, resp_packets, header_bytes = 1, int(state == "REJ"), 60
    else:
        orig_packets = 5 + orig_bytes // 1400 + resp_bytes // 4200
        resp_packets, header_bytes = 4 + resp_bytes // 1400, 52
    return (
        *(round(time, 6), f"C{rng.getrandbits(68):017x}"),
        *(source, 8 if proto == "icmp" else rng.randrange(32768, 61000), target, port),
        *(proto, service),
        *((None, None, None) if duration is None else (round(duration, 6), orig_bytes, resp_bytes)),
        *(state, None, None, 0, {"tcp": _TCP_HISTORIES.get(state), "udp": "Dd"}.get(proto)),
        *(orig_packets, orig_bytes + header_bytes * orig_packets),
        *(resp_packets, resp_bytes + header_bytes * resp_packets),
        *(None, "Malicious" if attack else "Benign", attack),
    )


def _format_tsv_line(row: LogRow) -> str:
    return "\t".join(
        "-" if cell is None else f"{cell:.6f}" if type(cell) is float else str(cell) for cell in row
    )


def _format_json_line(columns: Sequence[str], row: LogRow) -> bytes:
    record = {name: cell for name, cell in zip(columns, row, strict=True) if cell is not None}
    return msgspec.json.encode(record) + b"\n"
