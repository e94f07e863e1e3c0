"""Reads logs, captures and flow exports into connections and events, in a canonical order."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from picket.training.core.errors import InputError
from picket.training.data.activity import (
    Activity,
    build_frame,
    get_connection_schema,
    get_event_schema,
)
from picket.training.data.connections import (
    LABEL_COLUMNS,
    LOCALITY_COLUMNS,
    NUMERIC_COLUMNS,
    ConnectionBatch,
    format_addresses,
)
from picket.training.data.events import MAX_LISTED_ERRORS, EventBatch
from picket.training.data.schema import SensorKind
from picket.training.data.sorting import ExternalSorter
from picket.training.data.sources import Document, Source
from picket.training.features.order import estimate_log_times, find_canonical_order
from picket.training.features.windows import HISTORY_DTYPE, FeatureColumns, compute_window_features
from picket.training.loading.inputs import Inputs, open_inputs
from picket.training.sensors.flow_exports import describe_incomplete_header
from picket.training.sensors.readers import SENSOR_FORMATS, SensorReader, read_declared_kind
from picket.training.sensors.zeek import PAYLOAD_COUNTING_KINDS, ZeekFormat, create_zeek_format

MAX_PART_ROW_COUNT = 1 << 20
"""An input with more connections and events is sorted in a temporary file."""
ACTIVITY_BATCH_ROWS = 1 << 17
"""Limits the size of the intermediate arrays of `build_activity`."""
MIN_MALFORMED_LINES_TO_REJECT_FILE = 10
"""A file is rejected if it has at least this many malformed lines, and fewer valid ones."""
MAX_SKIP_CAUSES = 50
_LISTED_NOTE_COUNT = 5
_TCP_HEADER_BYTES, _DATAGRAM_HEADER_BYTES, _IPV6_EXTRA_HEADER_BYTES = 52, 28, 20

type PathArgument = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class ReadError:
    """A malformed line or, if `line_number` is None, the read error at which a file ended."""

    file: str
    line_number: int | None
    message: str

    def __str__(self) -> str:
        line = f", line {self.line_number}" if self.line_number else ""
        return f"{self.file}{line}: {self.message}"


@dataclass(slots=True)
class ReadReport:
    """What was read from an input, and what was not."""

    connection_count: int = 0
    """Closed connections, each counted once."""
    event_count: int = 0
    row_count: int = 0
    """Connections, interim reports and events, including duplicates."""
    malformed_line_count: int = 0
    damaged_file_count: int = 0
    skipped_lines: Counter[str] = field(default_factory=Counter)
    """Valid lines or packets that were not used, by cause."""
    skipped_files: Counter[str] = field(default_factory=Counter)
    errors: list[ReadError] = field(default_factory=list)
    """The corrupt files, then the first MAX_LISTED_ERRORS malformed lines."""
    unrecognised_files: list[str] = field(default_factory=list)
    """The names of the first few skipped files of no known format."""

    @property
    def skipped_line_count(self) -> int:
        return self.malformed_line_count + self.skipped_lines.total()

    def format_notes(self) -> list[str]:
        """Return a sentence for each kind of input that was not used, and the first errors."""
        notes = [
            f"Skipped {_format_count(counts.total(), unit)}: {_format_causes(counts)}."
            for unit, counts in (("file", self.skipped_files), ("record", self.skipped_lines))
            if counts
        ]
        if self.unrecognised_files:
            notes.append(f"The unrecognised files include: {', '.join(self.unrecognised_files)}.")
        if self.damaged_file_count:
            files = _format_count(self.damaged_file_count, "truncated or corrupt file")
            notes.append(f"Read {files} up to the damage.")
        if self.malformed_line_count:
            notes.append(f"Skipped {_format_count(self.malformed_line_count, 'malformed line')}.")
        return notes + list(map(str, self.errors[:_LISTED_NOTE_COUNT]))


@dataclass(frozen=True, slots=True)
class SensorData:
    """What one sensor recorded in an input, or in a part of it.

    Only `input_indices` depends on the line order.
    """

    kind: SensorKind
    connections: ConnectionBatch
    """The closed connections, in the order of `find_canonical_order`."""
    input_indices: NDArray[np.intp]
    """The position of each connection among those of the input."""
    events: pl.DataFrame
    """The columns of `get_event_schema`, sorted by time."""
    open_connections: ConnectionBatch
    report: ReadReport
    """Shared by the parts of an input. Its counts are complete after the last part."""
    unset_columns: frozenset[str]
    """The numeric and label columns that have no value in any connection of the whole input."""

    def build_activity(self) -> Activity:
        """Return the detectors' input: a row for each of `connections`, then the open ones."""
        batches = (self.connections, self.open_connections)
        frames = [
            build_activity_frame(
                batch.take_rows(slice(start, start + ACTIVITY_BATCH_ROWS)), self.kind
            )
            for batch in batches
            for start in range(0, len(batch), ACTIVITY_BATCH_ROWS)
        ]
        return Activity(pl.concat([get_connection_schema().to_frame(), *frames]), self.events)

    def to_frame(self, *, features: bool = False) -> pl.DataFrame:
        """Return the connections in input order, as in `build_connection_frame`."""
        columns: FeatureColumns = {}
        if features:
            columns, _ = compute_window_features(np.empty(0, HISTORY_DTYPE), self.connections)
        frame = build_connection_frame(self.connections, columns, self.unset_columns)
        return frame[np.argsort(self.input_indices)]


@dataclass(frozen=True, slots=True)
class _SensorRows:
    """Unsorted rows. An index counts the connections, then the open ones, then the events."""

    connections: ConnectionBatch
    input_indices: NDArray[np.intp]
    open_connections: ConnectionBatch
    events: pl.DataFrame

    @classmethod
    def from_batch(cls, batch: EventBatch, first_index: int) -> _SensorRows:
        schema = get_event_schema()
        return cls(
            batch.connections,
            np.arange(len(batch.connections)) + first_index,
            batch.open_connections or batch.connections.take_rows(np.empty(0, np.intp)),
            schema.to_frame() if batch.events is None else build_frame(batch.events, schema),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[_SensorRows]) -> _SensorRows:
        return cls(
            ConnectionBatch.concatenate([part.connections for part in parts]),
            np.concatenate([np.empty(0, np.intp), *(part.input_indices for part in parts)]),
            ConnectionBatch.concatenate([part.open_connections for part in parts]),
            pl.concat([get_event_schema().to_frame(), *(part.events for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.connections) + len(self.open_connections) + len(self.events)

    def estimate_log_times(self) -> NDArray[np.float64]:
        times = map(estimate_log_times, (self.connections, self.open_connections))
        return np.concatenate([*times, self.events["time"].to_numpy()])

    def take_rows(self, indices: NDArray[np.intp]) -> _SensorRows:
        open_start, event_start = len(self.connections), len(self) - len(self.events)
        closed_indices = indices[indices < open_start]
        open_indices = indices[(indices >= open_start) & (indices < event_start)] - open_start
        return _SensorRows(
            self.connections.take_rows(closed_indices),
            self.input_indices[closed_indices],
            self.open_connections.take_rows(open_indices),
            self.events[indices[indices >= event_start] - event_start],
        )


class _PartBuilder:
    """Collects the batches of one input, and divides them into sorted parts without duplicates."""

    def __init__(self, kind: SensorKind, report: ReadReport, max_row_count: int) -> None:
        self._kind, self._report = kind, report
        self._sorter = ExternalSorter(
            _SensorRows.estimate_log_times,
            _SensorRows.take_rows,
            _SensorRows.concatenate,
            max_row_count,
        )
        self._connection_count = 0
        # These describe the whole input, so that no result depends on the boundaries of the parts.
        self._absent_columns = self._absent_open_columns = self._unset_columns = frozenset[str]()

    def add_batch(self, batch: EventBatch) -> None:
        rows = _SensorRows.from_batch(batch, self._connection_count)
        if batch.connections:
            unset = frozenset(batch.connections.find_unset_columns())
            self._unset_columns = self._unset_columns & unset if self._connection_count else unset
            self._absent_columns |= batch.connections.absent_columns
        if batch.open_connections:
            self._absent_open_columns |= batch.open_connections.absent_columns
        self._connection_count += len(batch.connections)
        self._report.row_count += len(rows)
        self._sorter.add_rows(rows, len(rows))

    def iter_parts(self) -> Iterator[SensorData]:
        return map(self._build_part, self._sorter.iter_parts())

    def _build_part(self, rows: _SensorRows) -> SensorData:
        report, order = self._report, find_canonical_order(rows.connections)
        events = rows.events.unique().sort(pl.exclude("answers"))
        if duplicate_count := len(rows.connections) - len(order):
            report.skipped_lines["duplicate connection"] += duplicate_count
        report.connection_count += len(order)
        report.event_count += len(events)
        return SensorData(
            self._kind,
            replace(rows.connections.take_rows(order), absent_columns=self._absent_columns),
            rows.input_indices[order],
            events,
            replace(rows.open_connections, absent_columns=self._absent_open_columns),
            report,
            self._unset_columns if self._connection_count else frozenset(LABEL_COLUMNS),
        )


def read_connections(
    path: PathArgument | Iterable[PathArgument], *, features: bool = False
) -> pl.DataFrame:
    """Return one row for each connection in some logs, captures or flow exports.

    The columns have Zeek's names. If lines are malformed or a file is truncated, a UserWarning
    gives their count and first locations.

    Args:
        path: One or several files, directories or archives.
        features: Also compute the window features.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    data = read_sensor_data([Source.from_path(os.fspath(path)) for path in paths])
    if data.report.errors:
        warnings.warn(" ".join(data.report.format_notes()), stacklevel=2)
    return data.to_frame(features=features)


def read_sensor_data(
    inputs: Inputs | Sequence[Source],
    *,
    label_column: str | None = None,
    zeek_format: ZeekFormat | None = None,
    allow_malformed: bool = False,
) -> SensorData:
    """Return all of `inputs` as one part, in memory. See `read_sensor_parts`."""
    (data,) = read_sensor_parts(
        inputs,
        ReadReport(),
        label_column=label_column,
        zeek_format=zeek_format,
        allow_malformed=allow_malformed,
        max_row_count=sys.maxsize,
    )
    return data


def read_sensor_parts(
    inputs: Inputs | Sequence[Source],
    report: ReadReport,
    *,
    label_column: str | None = None,
    zeek_format: ZeekFormat | None = None,
    allow_malformed: bool = False,
    max_row_count: int = MAX_PART_ROW_COUNT,
) -> Iterator[SensorData]:
    """Read all files of `inputs`, and return one or more consecutive parts of the canonical order.

    Malformed lines and corrupt files are reported, not raised.

    Args:
        report: An empty report to fill. It is complete when the last part has been returned.
        max_row_count: The approximate limit of the rows in a part, and of those held in memory.
        label_column: The column of a Zeek log that contains the labels, if it is not `label`.
        zeek_format: The header state of a stream that `inputs` continues. It is updated in place.
        allow_malformed: Accept a mostly malformed file, and count the lines of unused logs.

    Raises:
        InputError: The input is not sensor data, mixes kinds, or has a mostly malformed file.
    """
    inputs = inputs if isinstance(inputs, Inputs) else open_inputs(inputs)
    with closing(inputs):
        if (kind := inputs.kind) is None:
            raise _build_unrecognised_error(inputs)
        zeek_format = zeek_format or create_zeek_format(label_column)
        readers: dict[SensorKind, SensorReader] = {}
        builder = _PartBuilder(kind, report, max_row_count)
        for document in inputs.documents:
            if not document.head.strip() or not inputs.detect_kind(document):
                _report_skipped_file(document, report)
                continue
            reader_kind = "zeek" if read_declared_kind(document.head) else kind
            if reader_kind not in readers:
                readers[reader_kind] = SENSOR_FORMATS[reader_kind].create_reader(zeek_format)
            batches = readers[reader_kind].read_events(document)
            _read_file(batches, builder, report, document.name, kind, is_strict=not allow_malformed)
    for reader in readers.values():
        for batch in reader.flush_events():
            builder.add_batch(batch)
            _add_counts(report.skipped_lines, batch.skipped)
    reason_by_file = {error.details["file"]: error.details["reason"] for error in inputs.damage}
    report.damaged_file_count = len(reason_by_file)
    report.errors[:0] = [ReadError(file, None, reason) for file, reason in reason_by_file.items()]
    if not report.row_count and report.errors and not allow_malformed:
        raise _build_malformed_error(report.errors[0], "The input has no valid record")
    return builder.iter_parts()


def build_connection_frame(
    connections: ConnectionBatch, window_features: FeatureColumns, unset_columns: frozenset[str]
) -> pl.DataFrame:
    """Return `connections` under Zeek's column names, followed by any `window_features`.

    The label columns are omitted if they are among `unset_columns`. A column that the sensor does
    not record is null.
    """
    frame = connections.to_frame().drop(unset_columns.intersection(LABEL_COLUMNS))
    absent_columns = connections.absent_columns.intersection(NUMERIC_COLUMNS)
    frame = frame.with_columns(
        pl.col("proto").str.to_lowercase(),
        *(pl.lit(None, frame.schema[name]).alias(name) for name in absent_columns),
    )
    frame = frame.rename({"detail": "detailedlabel"}, strict=False)
    return frame.hstack([pl.Series(name, values) for name, values in window_features.items()])


def _read_file(
    batches: Iterable[EventBatch],
    builder: _PartBuilder,
    report: ReadReport,
    name: str,
    kind: SensorKind,
    *,
    is_strict: bool,
) -> None:
    """Add the `batches` of the file `name` to `builder`, and what they omit to `report`."""
    errors: list[ReadError] = []
    skipped: Counter[str] = Counter()
    malformed_count = used_count = 0
    for batch in batches:
        builder.add_batch(batch)
        if len(errors) < MAX_LISTED_ERRORS:
            lines = batch.line_errors.list_first_errors()
            errors += [ReadError(name, line.line_number, line.message) for line in lines]
        malformed_count += batch.line_errors.count
        used_count += batch.record_count
        _add_counts(skipped, batch.skipped)
    if is_strict and malformed_count >= max(
        MIN_MALFORMED_LINES_TO_REJECT_FILE, used_count + skipped.total() + 1
    ):
        raise _build_malformed_error(errors[0], f"Most lines ({malformed_count:,}) are malformed")
    report.malformed_line_count += malformed_count
    report.errors += errors[: max(0, MAX_LISTED_ERRORS - len(report.errors))]
    if is_strict and kind == "zeek" and len(skipped) == 1 and not used_count:
        _add_counts(report.skipped_files, Counter(skipped.keys()))
    else:
        _add_counts(report.skipped_lines, skipped)


def _report_skipped_file(document: Document, report: ReadReport) -> None:
    if not document.head.strip():
        report.skipped_files["empty"] += 1
    elif reason := describe_incomplete_header(document.head):
        report.skipped_files["incomplete header"] += 1
        if len(report.errors) < MAX_LISTED_ERRORS:
            report.errors.append(ReadError(document.name, None, reason))
    else:
        report.skipped_files["unrecognised format"] += 1
        if len(report.unrecognised_files) < _LISTED_NOTE_COUNT:
            report.unrecognised_files.append(document.name)


def _build_unrecognised_error(inputs: Inputs) -> InputError:
    """Return the error for `inputs` that contain no sensor data."""
    document = next((document for document in inputs.documents if document.head.strip()), None)
    if document is None:
        return InputError(f"{inputs.name} is empty.", code="no_records")
    message = f"{inputs.name} contains no Zeek or Suricata log, packet capture or flow export."
    if reason := describe_incomplete_header(document.head):
        message += f" In {document.name}, {reason}."
    return InputError(message, code="no_sensor_data")


def _add_counts(totals: Counter[str], counts: Counter[str]) -> None:
    """Add `counts` to `totals`. Causes come from the input, so their number is bounded."""
    for cause, count in counts.items():
        if count:
            totals[cause if cause in totals or len(totals) < MAX_SKIP_CAUSES else "other"] += count


def _build_malformed_error(first: ReadError, summary: str) -> InputError:
    return InputError(
        f"{summary}. The first error is at {first}.",
        code="malformed_input",
        file=first.file,
        line_number=first.line_number,
        reason=first.message,
    )


def build_activity_frame(connections: ConnectionBatch, kind: SensorKind) -> pl.DataFrame:
    """Return `connections` with the columns of `Activity.connections`, without verdicts."""
    frame = connections.to_frame(["uid", *NUMERIC_COLUMNS, *LOCALITY_COLUMNS]).with_columns(
        source=format_addresses(connections.sources, categorical=True),
        target=format_addresses(connections.targets, categorical=True),
        protocol=connections.to_categorical("proto", _normalise_protocol),
        service=connections.to_categorical("service"),
        state=connections.to_categorical("conn_state", str.upper),
        is_unopened=connections.map_string_column(
            "conn_state", ("S0", "REJ").__contains__, np.bool_
        ),
    )
    frame = frame.with_columns(
        time="ts",
        source_port="id.orig_p",
        port="id.resp_p",
        sent_bytes=_estimate_payload_bytes("orig", kind, connections.absent_columns),
        received_bytes=_estimate_payload_bytes("resp", kind, connections.absent_columns),
        sent_packets="orig_pkts",
        received_packets="resp_pkts",
        is_source_local="local_orig",
        is_target_local="local_resp",
    )
    return build_frame(frame, get_connection_schema())


def _normalise_protocol(name: str) -> str:
    return "icmp" if "icmp" in name.lower() else name.lower()


def _estimate_payload_bytes(side: str, kind: SensorKind, absent_columns: frozenset[str]) -> pl.Expr:
    """Return the payload bytes that `side` (orig or resp) sent.

    Zeek derives its count from TCP sequence numbers, which a forged packet can advance by
    gigabytes, so the count is capped by the IP bytes that were seen or missed. Without a count,
    the payload is the IP bytes minus typical headers.
    """
    payload, ip_bytes = pl.col(f"{side}_bytes"), pl.col(f"{side}_ip_bytes")
    is_tcp = pl.col("protocol") == "tcp"
    is_ipv6 = pl.col("source").cast(pl.String).str.contains(":", literal=True)
    header_bytes = (
        pl.when(is_tcp).then(_TCP_HEADER_BYTES).otherwise(_DATAGRAM_HEADER_BYTES)
        + is_ipv6.cast(pl.Int64) * _IPV6_EXTRA_HEADER_BYTES
        + SENSOR_FORMATS[kind].link_header_bytes
    )
    estimate = (ip_bytes - pl.col(f"{side}_pkts").fill_null(0) * header_bytes).clip(0)
    # The options of a SYN make it longer than a typical header.
    estimate = pl.when(is_tcp, "is_unopened").then(0).otherwise(estimate)
    if f"{side}_bytes" in absent_columns:
        return estimate.fill_null(0)
    if kind not in PAYLOAD_COUNTING_KINDS:
        payload = payload.replace(0, None)
    max_payload_bytes = ip_bytes + pl.col("missed_bytes").fill_null(0)
    return pl.min_horizontal(pl.coalesce(payload, estimate, 0), max_payload_bytes)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_causes(counts: Counter[str]) -> str:
    listed = ", ".join(
        f"{cause} ({count:,})" for cause, count in counts.most_common(_LISTED_NOTE_COUNT)
    )
    return f"{listed} and others" if len(counts) > _LISTED_NOTE_COUNT else listed
