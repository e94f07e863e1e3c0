"""Record schemas, and the built-in schema of KDD Cup 1999 and NSL-KDD.

Detectors take their features from a schema and never refer to a column by name.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

from picket.training.core.stored import declare_stored_keys

SensorKind = Literal["zeek", "suricata", "capture", "nfdump", "argus", "vpc"]
"""The inputs that describe connections, from which Picket computes the traffic features."""
SENSOR_KINDS: tuple[SensorKind, ...] = get_args(SensorKind)
SourceKind = Literal["kdd", "table", SensorKind]


@declare_stored_keys(
    "name",
    "kind",
    "number",
    "description",
    "minimum",
    "maximum",
    "optional",
    "categories",
    "windowed",
)
@dataclass(frozen=True)
class Feature:
    """One numeric or categorical input of a model."""

    name: str
    kind: Literal["number", "category"]
    number: int
    """The 1-based column number in the source. Dropping other features does not change it."""
    description: str = ""
    minimum: float | None = None
    maximum: float | None = None
    optional: bool = False
    """Whether the value may be missing or, for a numeric feature, infinite."""
    categories: tuple[str, ...] = ()
    """The values seen in training, in lower case."""
    windowed: bool = False
    """Whether it is derived from earlier connections, and not from the record alone."""

    @property
    def encoded_category_count(self) -> int:
        """The number of categories plus 1 for all unseen ones, or 0 for a numeric feature."""
        return len(self.categories) + 1 if self.kind == "category" else 0


@declare_stored_keys(
    "source", "features", "columns", "label_column", "normal_class", "normal_patterns"
)
@dataclass(frozen=True)
class Schema:
    """The features of a model's records, and the layout of the source that they came from."""

    source: SourceKind
    features: tuple[Feature, ...]
    columns: tuple[str, ...] = ()
    """All of the source's columns in order, including dropped ones, for headerless input."""
    label_column: str | None = None
    normal_class: str = "normal"
    normal_patterns: tuple[str, ...] = ()
    """Labels, or shell patterns of labels, that also denote the normal class."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    def select_features(self, names: Collection[str]) -> Schema:
        selected = tuple(feature for feature in self.features if feature.name in names)
        return replace(self, features=selected)


KDD_CLASSES = ("normal", "probe", "dos", "u2r", "r2l")

_KDD_ATTACK_TYPES = {
    "normal": "normal",
    "probe": "ipsweep mscan nmap portsweep saint satan",
    "dos": "apache2 back land mailbomb neptune pod processtable smurf teardrop udpstorm",
    "u2r": "buffer_overflow httptunnel loadmodule perl ps rootkit sqlattack xterm",
    "r2l": "ftp_write guess_passwd imap multihop named phf sendmail snmpgetattack snmpguess spy"
    " warezclient warezmaster worm xlock xsnoop",
}
KDD_ATTACK_CLASSES = {
    attack_type: class_name
    for class_name, attack_types in _KDD_ATTACK_TYPES.items()
    for attack_type in attack_types.split()
}
"""Maps each attack type, and `normal`, to the class that the KDD Cup assigned to it."""

DIFFICULTY_COLUMN_NAMES = (
    "difficulty",
    "difficulty_level",
    "difficulty_score",
    "level",
    "last_flag",
)
"""Common names of NSL-KDD's last column, which rates the difficulty of classifying a row."""

_KDD_CATEGORICAL_FEATURES = ("protocol_type", "service", "flag")
# (name, maximum, description). Every numeric feature has minimum 0.
_KDD_FEATURES = (
    ("duration", None, "Seconds that the connection lasted"),
    ("protocol_type", None, "Transport protocol: tcp, udp or icmp"),
    ("service", None, "Service on the destination port, such as http or smtp"),
    ("flag", None, "How the connection ended: SF is a clean close, S0 no reply, REJ rejected"),
    ("src_bytes", None, "Payload bytes that the source sent"),
    ("dst_bytes", None, "Payload bytes that the destination sent"),
    ("land", 1, "1 if both ends have the same address and port"),
    ("wrong_fragment", None, "Malformed fragments"),
    ("urgent", None, "Packets with the urgent bit set"),
    ("hot", None, "Sensitive actions in the session, such as entering a system directory"),
    ("num_failed_logins", None, "Logins that failed"),
    ("logged_in", 1, "1 if a login succeeded"),
    ("num_compromised", None, "Signs of compromise seen in the session"),
    ("root_shell", 1, "1 if the session got a root shell"),
    ("su_attempted", None, "Above 0 if the session tried su root"),
    ("num_root", None, "Actions taken as root"),
    ("num_file_creations", None, "Files created"),
    ("num_shells", None, "Shell prompts seen"),
    ("num_access_files", None, "Operations on files that control access"),
    ("num_outbound_cmds", None, "Outbound commands in an FTP session"),
    ("is_host_login", 1, "1 if the login is a privileged account"),
    ("is_guest_login", 1, "1 if the login is a guest account"),
    ("count", None, "Connections to this host in the last two seconds"),
    ("srv_count", None, "Connections to this service in the last two seconds"),
    ("serror_rate", 1, "Fraction of count with an incomplete handshake"),
    ("srv_serror_rate", 1, "Fraction of srv_count with an incomplete handshake"),
    ("rerror_rate", 1, "Fraction of count that was rejected"),
    ("srv_rerror_rate", 1, "Fraction of srv_count that was rejected"),
    ("same_srv_rate", 1, "Fraction of count that went to this service"),
    ("diff_srv_rate", 1, "Fraction of count that went to other services"),
    ("srv_diff_host_rate", 1, "Fraction of srv_count that went to other hosts"),
    ("dst_host_count", None, "Connections to this host among the most recent ones"),
    ("dst_host_srv_count", None, "Connections to this service among the most recent ones"),
    ("dst_host_same_srv_rate", 1, "Fraction of dst_host_count that went to this service"),
    ("dst_host_diff_srv_rate", 1, "Fraction of dst_host_count that went to other services"),
    (
        "dst_host_same_src_port_rate",
        1,
        "Fraction of dst_host_count from this source port",
    ),
    ("dst_host_srv_diff_host_rate", 1, "Fraction of dst_host_srv_count that went to other hosts"),
    ("dst_host_serror_rate", 1, "Fraction of dst_host_count with an incomplete handshake"),
    ("dst_host_srv_serror_rate", 1, "Fraction of dst_host_srv_count with an incomplete handshake"),
    ("dst_host_rerror_rate", 1, "Fraction of dst_host_count that was rejected"),
    ("dst_host_srv_rerror_rate", 1, "Fraction of dst_host_srv_count that was rejected"),
)

KDD_SCHEMA = Schema(
    source="kdd",
    features=tuple(
        Feature(name, "category", number, description)
        if name in _KDD_CATEGORICAL_FEATURES
        else Feature(name, "number", number, description, minimum=0, maximum=maximum)
        for number, (name, maximum, description) in enumerate(_KDD_FEATURES, 1)
    ),
    columns=tuple(name for name, _, _ in _KDD_FEATURES),
    label_column="label",
)
"""`categories` is empty here; the schema of a training table lists the observed values."""

_KDD_EXAMPLE_VALUES: dict[str, str | float] = {
    "protocol_type": "tcp",
    "service": "http",
    "flag": "SF",
    "src_bytes": 260,
    "dst_bytes": 4100,
    "logged_in": 1,
    "count": 6,
    "srv_count": 6,
    "same_srv_rate": 1,
    "dst_host_count": 40,
    "dst_host_srv_count": 255,
    "dst_host_same_srv_rate": 1,
}


def build_example_record(schema: Schema) -> dict[str, str | float]:
    """Return a valid record built from `schema` alone, so that it reveals no real traffic."""
    preset_values = _KDD_EXAMPLE_VALUES if schema.source == "kdd" else {}
    return {
        feature.name: preset_values.get(feature.name, _get_default_value(feature))
        for feature in schema.features
    }


def _get_default_value(feature: Feature) -> str | float:
    if feature.kind == "category":
        return feature.categories[0] if feature.categories else "other"
    return feature.minimum or 0
