"""The reader interface for sensor data, the table of formats, and format detection."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from picket.training.data.schema import SensorKind
from picket.training.sensors.flow_exports import FlowExportReader, FlowFormat, detect_flow_format
from picket.training.sensors.suricata import SuricataReader, is_suricata_line
from picket.training.sensors.zeek import ZeekFormat, ZeekReader, is_zeek_line, parse_source_kind

# The log shipper imports this module for format detection, and must not load numba or polars.
lazy from picket.training.data.events import EventBatch
lazy from picket.training.data.sources import Document
lazy from picket.training.sensors.captures import CaptureReader

HEAD_BYTES = 1 << 16
HEAD_LINES = 20
"""The detection of a text log inspects at most this many lines, within the first HEAD_BYTES."""

# The first bytes of pcap, in both byte orders, and of pcapng.
_CAPTURE_MAGIC = re.compile(
    rb"\xa1\xb2(\xc3\xd4|\x3c\x4d|\xcd\x34)|(\xd4\xc3|\x4d\x3c|\x34\xcd)\xb2\xa1"
    rb"|\n\r\r\n[\s\S]{4}(\x1a\x2b\x3c\x4d|\x4d\x3c\x2b\x1a)"
)


class SensorReader(Protocol):
    """Parses one format. One instance reads all of the files of an input, in order."""

    def read_events(self, document: Document) -> Iterator[EventBatch]:
        """Yield the events of one file. A malformed line is reported in a batch, not raised."""

    def flush_events(self) -> Iterator[EventBatch]:
        """Yield the events that are complete only after the last file, such as paired flows."""


@dataclass(frozen=True)
class SensorFormat:
    """A kind of sensor data. To support another kind, add it to SENSOR_FORMATS."""

    display_name: str
    matches_head: Callable[[bytes], bool]
    """Returns whether a file's first decompressed bytes are in this format."""
    create_reader: Callable[[ZeekFormat], SensorReader]
    link_header_bytes: int = 0
    """The bytes of each packet that the sensor counts in addition to the IP packet."""


def _build_line_matcher(matches_line: Callable[[bytes], bool]) -> Callable[[bytes], bool]:
    def matches_head(head: bytes) -> bool:
        lines = head[:HEAD_BYTES].removeprefix(BOM_UTF8).lstrip().splitlines()
        return any(map(matches_line, lines[:HEAD_LINES]))

    return matches_head


def _build_flow_format(kind: FlowFormat, name: str, link_header_bytes: int = 0) -> SensorFormat:
    return SensorFormat(
        name,
        lambda head: detect_flow_format(head) == kind,
        lambda _: FlowExportReader(),
        link_header_bytes,
    )


SENSOR_FORMATS: dict[SensorKind, SensorFormat] = {
    "capture": SensorFormat(
        "packet capture", lambda head: bool(_CAPTURE_MAGIC.match(head)), lambda _: CaptureReader()
    ),
    "suricata": SensorFormat(
        "Suricata", _build_line_matcher(is_suricata_line), lambda _: SuricataReader(), 14
    ),
    "zeek": SensorFormat("Zeek", _build_line_matcher(is_zeek_line), ZeekReader),
    "nfdump": _build_flow_format("nfdump", "nfdump"),
    "argus": _build_flow_format("argus", "Argus", link_header_bytes=14),
    "vpc": _build_flow_format("vpc", "AWS VPC"),
}
"""In order of detection: binary formats come first, because a payload may contain a log."""
LOG_FORMAT_NAMES: dict[str, str] = {
    kind: sensor_format.display_name for kind, sensor_format in SENSOR_FORMATS.items()
}


def detect_log_format(head: bytes) -> SensorKind | None:
    """Return the kind of sensor data that starts with `head`, or None for any other input."""
    if declared_kind := read_declared_kind(head):
        return declared_kind
    matches = (kind for kind, candidate in SENSOR_FORMATS.items() if candidate.matches_head(head))
    return next(matches, None)


def read_declared_kind(head: bytes) -> SensorKind | None:
    """Return the kind that Zeek-format lines declare, if they were converted from sensor data."""
    kind = parse_source_kind(head[:HEAD_BYTES])
    return kind if kind in SENSOR_FORMATS else None
