"""Generates seeded, synthetic connection records in KDD's schema, for the demo and for tests."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from picket.training.data.schema import KDD_ATTACK_CLASSES, KDD_CLASSES, KDD_SCHEMA
from picket.training.data.table import Labels, Table

type Distribution = str | float | LogUniform | Uniform | Choice
"""How a feature's values are drawn. A string or a number is a constant."""

_MIN_ROWS_PER_PATTERN = 8
_ERROR_FLAGS = {"serror": ("s0", "s1", "sh"), "rerror": ("rej", "rsto", "rstr")}


@dataclass(frozen=True)
class LogUniform:
    """An integer from `low` to `high`, uniform on a log scale, for sizes and counts."""

    low: int
    high: int


@dataclass(frozen=True)
class Uniform:
    """A rate from `low` to `high`, uniform and rounded to two decimals."""

    low: float
    high: float


class Choice:
    """An equally weighted mixture of distributions. Repeat one to increase its weight."""

    def __init__(self, *options: Distribution) -> None:
        self.options = options


class Pattern:
    """One type of traffic: its label, its relative frequency and its features' distributions.

    `overrides` extend `base`. A feature in neither is derived from the others, or is zero.
    """

    def __init__(
        self, label: str, weight: float, base: Mapping[str, Distribution], **overrides: Distribution
    ) -> None:
        self.label, self.weight, self.distributions = label, weight, {**base, **overrides}


def _build_sparse_distribution(distribution: Distribution) -> Choice:
    """Return a mixture that draws from `distribution` in one row of six, and is otherwise zero."""
    return Choice(0, 0, 0, 0, 0, distribution)


_ANY_SERVICE = Choice(
    *["private"] * 12,
    *("other", "http", "telnet", "ftp", "ftp_data", "smtp", "finger", "auth", "domain", "pop_3"),
    *("imap4", "ssh", "sunrpc", "login", "shell", "ldap", "whois", "time", "echo", "netstat"),
)
_BASELINE: Mapping[str, Distribution] = {
    "protocol_type": "tcp",
    "flag": "sf",
    "count": LogUniform(1, 4),
    "same_srv_rate": 1,
    "dst_host_count": Choice(255, LogUniform(1, 255), LogUniform(20, 255)),
    "dst_host_same_srv_rate": Uniform(0.05, 1),
    "dst_host_diff_srv_rate": Uniform(0, 0.1),
    "dst_host_same_src_port_rate": Uniform(0, 0.05),
}
_LOGGED_IN = {**_BASELINE, "logged_in": 1}
_HTTP = {
    **_LOGGED_IN,
    "service": "http",
    "src_bytes": LogUniform(130, 450),
    "dst_bytes": LogUniform(100, 60_000),
    "count": LogUniform(1, 45),
    "srv_count": LogUniform(1, 60),
    "srv_diff_host_rate": Choice(0, Uniform(0, 0.5), _build_sparse_distribution(1)),
    "dst_host_srv_count": Choice(255, 255, LogUniform(20, 255)),
    "dst_host_same_srv_rate": 1,
    "dst_host_diff_srv_rate": 0,
    "dst_host_same_src_port_rate": Choice(0, Uniform(0, 0.1), Uniform(0, 0.1), Uniform(0, 1)),
    "dst_host_srv_diff_host_rate": Choice(0, Uniform(0, 0.12)),
}
_UDP = {
    **_BASELINE,
    "protocol_type": "udp",
    "dst_host_count": Choice(255, 255, LogUniform(5, 255)),
    "dst_host_same_srv_rate": Choice(Uniform(0.8, 1), Uniform(0.3, 1)),
    "dst_host_diff_srv_rate": Uniform(0, 0.03),
}
_ICMP = {**_BASELINE, "protocol_type": "icmp", "dst_host_same_src_port_rate": Uniform(0, 1)}
_HIGH_RATE = {**_BASELINE, "dst_host_count": 255, "dst_host_same_src_port_rate": 0}
_SINGLE_TARGET: Mapping[str, Distribution] = {
    "dst_host_count": LogUniform(1, 60),
    "dst_host_same_srv_rate": 1,
}

PATTERNS = (
    Pattern("normal", 30, _HTTP),
    Pattern(
        "normal",
        1,
        _HTTP,
        flag="rej",
        src_bytes=0,
        dst_bytes=0,
        logged_in=0,
        count=LogUniform(1, 3),
        srv_count=LogUniform(1, 6),
        dst_host_count=LogUniform(1, 40),
    ),
    Pattern(
        "normal",
        6,
        _LOGGED_IN,
        service="smtp",
        duration=_build_sparse_distribution(LogUniform(1, 8)),
        src_bytes=LogUniform(450, 6000),
        dst_bytes=LogUniform(270, 480),
        srv_diff_host_rate=Choice(0, 1),
    ),
    Pattern(
        "normal",
        6,
        _UDP,
        service="domain_u",
        src_bytes=LogUniform(28, 56),
        dst_bytes=Choice(0, LogUniform(40, 150), LogUniform(40, 150)),
        count=LogUniform(1, 220),
        srv_count=LogUniform(2, 260),
        srv_diff_host_rate=_build_sparse_distribution(Uniform(0, 1)),
    ),
    Pattern(
        "normal",
        5,
        _UDP,
        service=Choice("private", "private", "other", "ntp_u"),
        src_bytes=LogUniform(45, 150),
        dst_bytes=Choice(0, LogUniform(45, 150), LogUniform(100, 150)),
    ),
    Pattern(
        "normal",
        3,
        _LOGGED_IN,
        service="ftp_data",
        src_bytes=LogUniform(10, 200_000),
        count=LogUniform(1, 20),
        logged_in=Choice(0, 1, 1),
        dst_host_same_srv_rate=Uniform(0.05, 0.6),
        dst_host_same_src_port_rate=Uniform(0, 0.6),
    ),
    Pattern(
        "normal",
        2,
        _LOGGED_IN,
        service=Choice("telnet", "ftp", "ssh", "pop_3"),
        duration=LogUniform(0, 5000),
        src_bytes=LogUniform(30, 3000),
        dst_bytes=LogUniform(90, 40_000),
        dst_host_same_srv_rate=Uniform(0.01, 0.3),
    ),
    Pattern(
        "normal",
        1,
        _BASELINE,
        service=Choice("finger", "auth"),
        src_bytes=LogUniform(5, 12),
        dst_bytes=LogUniform(30, 400),
        dst_host_same_srv_rate=Uniform(0.01, 0.3),
    ),
    Pattern(
        "normal",
        1,
        _ICMP,
        service=Choice("eco_i", "ecr_i", "urp_i"),
        src_bytes=LogUniform(30, 190),
        dst_host_same_srv_rate=Uniform(0, 0.3),
        dst_host_same_src_port_rate=Uniform(0, 0.3),
    ),
    # Echo replies from a whole network, sent to one victim.
    Pattern(
        "smurf",
        10,
        _ICMP,
        service="ecr_i",
        src_bytes=Choice(1032, LogUniform(500, 1100)),
        count=Choice(511, LogUniform(100, 511)),
        dst_host_count=255,
        dst_host_diff_srv_rate=0,
        dst_host_same_srv_rate=Choice(1, 1, Uniform(0.2, 1)),
        dst_host_same_src_port_rate=Choice(1, 1, Uniform(0.2, 1)),
    ),
    # A SYN flood over many ports: half-open or rejected connections.
    Pattern(
        "neptune",
        14,
        _HIGH_RATE,
        service=_ANY_SERVICE,
        flag=Choice("s0", "s0", "rej"),
        count=LogUniform(60, 320),
        same_srv_rate=Uniform(0, 0.18),
        diff_srv_rate=Uniform(0.04, 0.1),
        dst_host_same_srv_rate=Uniform(0, 0.1),
        dst_host_diff_srv_rate=Uniform(0.04, 0.1),
    ),
    Pattern(
        "back",
        1.5,
        _HTTP,
        src_bytes=LogUniform(45_000, 56_000),
        dst_bytes=LogUniform(7000, 8500),
        hot=2,
        num_compromised=1,
        count=LogUniform(2, 8),
        srv_count=LogUniform(2, 8),
    ),
    Pattern(
        "teardrop",
        1,
        _UDP,
        service="private",
        src_bytes=28,
        wrong_fragment=3,
        count=LogUniform(2, 100),
        dst_host_same_srv_rate=Uniform(0, 0.4),
        dst_host_same_src_port_rate=Uniform(0, 0.4),
    ),
    Pattern("pod", 0.5, _ICMP, service="ecr_i", src_bytes=1480, wrong_fragment=1),
    Pattern(
        "satan",
        3,
        _HIGH_RATE,
        service=Choice("other", _ANY_SERVICE),
        flag=Choice("rej", "rej", "s0"),
        count=LogUniform(20, 511),
        same_srv_rate=Uniform(0, 0.05),
        diff_srv_rate=Uniform(0.6, 1),
        dst_host_same_srv_rate=0,
        dst_host_diff_srv_rate=Uniform(0.5, 1),
    ),
    Pattern(
        "portsweep",
        2,
        _HIGH_RATE,
        service=_ANY_SERVICE,
        flag=Choice("rej", "rstr", "sh"),
        src_bytes=_build_sparse_distribution(1),
        dst_host_same_srv_rate=Uniform(0, 0.02),
        dst_host_diff_srv_rate=Uniform(0.2, 1),
        dst_host_same_src_port_rate=Uniform(0.3, 1),
    ),
    Pattern(
        "ipsweep",
        2,
        {**_ICMP, **_SINGLE_TARGET},
        service="eco_i",
        src_bytes=Choice(8, 18, 20),
        count=1,
        srv_count=LogUniform(1, 50),
        srv_diff_host_rate=Choice(0, 1, 1),
        dst_host_count=LogUniform(1, 5),
        dst_host_srv_count=LogUniform(5, 255),
        dst_host_same_src_port_rate=1,
        dst_host_srv_diff_host_rate=Uniform(0.25, 1),
    ),
    Pattern(
        "guess_passwd",
        1.5,
        {**_BASELINE, **_SINGLE_TARGET},
        service=Choice("telnet", "pop_3", "ftp"),
        flag=Choice("sf", "rsto"),
        duration=LogUniform(0, 5),
        src_bytes=LogUniform(25, 130),
        dst_bytes=LogUniform(90, 200),
        num_failed_logins=Choice(1, 1, LogUniform(1, 5)),
        hot=Choice(0, 1),
    ),
    Pattern(
        "warezmaster",
        1,
        _LOGGED_IN,
        service="ftp",
        is_guest_login=1,
        hot=LogUniform(2, 28),
        duration=LogUniform(5, 400),
        src_bytes=LogUniform(140, 1300),
        dst_bytes=LogUniform(500, 2600),
    ),
    Pattern(
        "buffer_overflow",
        0.7,
        {**_LOGGED_IN, **_SINGLE_TARGET},
        service="telnet",
        root_shell=1,
        duration=LogUniform(20, 350),
        src_bytes=LogUniform(1200, 6500),
        dst_bytes=LogUniform(2000, 20_000),
        hot=LogUniform(1, 5),
        num_compromised=LogUniform(1, 4),
        num_file_creations=LogUniform(0, 4),
    ),
    Pattern(
        "rootkit",
        0.4,
        _LOGGED_IN,
        service="telnet",
        root_shell=Choice(0, 1, 1),
        duration=LogUniform(40, 700),
        src_bytes=LogUniform(150, 2000),
        dst_bytes=LogUniform(2000, 30_000),
        num_root=LogUniform(1, 12),
        num_file_creations=LogUniform(1, 5),
        num_shells=LogUniform(0, 2),
    ),
)


def generate_connections(row_count: int, seed: int = 0) -> Table:
    """Return `row_count` labelled records in random order.

    Every class occurs if `row_count` is at least `len(PATTERNS)`.
    """
    rng = np.random.default_rng(seed)
    weights = np.array([pattern.weight for pattern in PATTERNS])
    min_count = min(_MIN_ROWS_PER_PATTERN, row_count // len(PATTERNS))
    remaining_count = row_count - min_count * len(PATTERNS)
    counts = min_count + rng.multinomial(remaining_count, weights / weights.sum())
    pattern_columns = [
        _draw_columns(pattern, count, rng) for pattern, count in zip(PATTERNS, counts, strict=True)
    ]

    features, values = [], np.empty((row_count, len(KDD_SCHEMA.features)))
    for index, feature in enumerate(KDD_SCHEMA.features):
        column = np.concatenate([columns[feature.name] for columns in pattern_columns])
        if feature.kind == "category":
            categories = Labels.from_names(column)
            feature, column = replace(feature, categories=categories.names), categories.codes
        features.append(feature)
        values[:, index] = column

    class_codes = [KDD_CLASSES.index(KDD_ATTACK_CLASSES[pattern.label]) for pattern in PATTERNS]
    attack_types = np.repeat([pattern.label for pattern in PATTERNS], counts)
    table = Table(
        replace(KDD_SCHEMA, features=tuple(features)),
        values,
        Labels(tuple(KDD_CLASSES), np.repeat(class_codes, counts).astype(np.int32)),
        Labels.from_names(attack_types, first_label=KDD_SCHEMA.normal_class),
    )
    return table.take_rows(rng.permutation(row_count))


def generate_kdd_file(row_count: int, seed: int = 0) -> bytes:
    """Return the records of `generate_connections` as KDD-99 CSV: no header, attack name last."""
    table = generate_connections(row_count, seed)
    assert table.attack_types is not None
    lines = []
    for row, attack_type in enumerate(table.attack_types.decode_names()):
        values = (table.get_value(row, index) for index in range(len(table.schema.features)))
        cells = ",".join(str(value).removesuffix(".0") for value in values)
        lines.append(f"{cells},{attack_type}.\n")
    return "".join(lines).encode()


def _draw_columns(
    pattern: Pattern, row_count: int, rng: np.random.Generator
) -> dict[str, NDArray[np.generic]]:
    """Draw the features that `pattern` specifies, and derive the dependent window features."""
    columns = {
        name: _draw_values(distribution, row_count, rng)
        for name, distribution in pattern.distributions.items()
    }
    derived = {}
    for prefix in ("", "dst_host_"):
        counts = np.asarray(columns[f"{prefix}count"], np.float64)
        rates = np.asarray(columns[f"{prefix}same_srv_rate"], np.float64)
        derived[f"{prefix}srv_count"] = np.maximum(1, np.round(counts * rates))
    # All connections in a window are assumed to end with the same flag.
    for error_type, flags in _ERROR_FLAGS.items():
        error_rates = np.isin(columns["flag"], flags).astype(np.float64)
        for prefix in ("", "srv_", "dst_host_", "dst_host_srv_"):
            derived[f"{prefix}{error_type}_rate"] = error_rates
    return dict.fromkeys(KDD_SCHEMA.names, np.zeros(row_count)) | derived | columns


def _draw_values(
    distribution: Distribution, row_count: int, rng: np.random.Generator
) -> NDArray[np.generic]:
    match distribution:
        case LogUniform(low, high):
            return np.round(np.expm1(rng.uniform(np.log1p(low), np.log1p(high), row_count)))
        case Uniform(low, high):
            return rng.uniform(low, high, row_count).round(2)
        case Choice(options=options):
            option_indices = rng.integers(len(options), size=row_count)
            values = np.stack([_draw_values(option, row_count, rng) for option in options])
            return values[option_indices, np.arange(row_count)]
        case _:
            return np.full(row_count, distribution)
