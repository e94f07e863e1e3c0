"""The commands that copy sensor data elsewhere: `picket convert` and `picket ingest`."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Annotated, Literal, get_args
lazy import gzip
lazy import hashlib
lazy import socket
lazy from tempfile import TemporaryDirectory

import typer
lazy import polars as pl

from picket.app.cli.backend import Backend
from picket.app.cli.options import (
    CommandGroup,
    InputFiles,
    JsonFlag,
    OptionalModelOption,
    SensorOption,
    validate_output_path,
)
from picket.app.cli.output import (
    escape_csv_frame,
    print_diagnostic,
    print_json,
    print_read_report,
    print_result,
    show_progress,
)
from picket.app.schemas.constants import validate_name
from picket.training.core.errors import InputError, PicketError
lazy from picket.app.core.files import stage_file
lazy from picket.training.core.progress import ProgressCallback
lazy from picket.training.data.sources import Source
lazy from picket.training.loading.inputs import Inputs, open_inputs
lazy from picket.training.loading.sensor_data import ReadReport, read_sensor_parts
lazy from picket.training.loading.sensor_logs import iter_connection_frames
lazy from picket.training.sensors.zeek import SOURCE_KIND_COLUMN
lazy from picket.training.sensors.zeek_export import iter_zeek_chunks

MAX_REPORTED_LINE_ERRORS = 5

TableFormat = Literal["jsonl", "csv", "parquet"]

commands = CommandGroup()


@commands.command("convert")
def convert_paths(
    paths: InputFiles,
    output_format: Annotated[
        TableFormat | None,
        typer.Option("--format", help="Defaults to the suffix of --output, or else jsonl."),
    ] = None,
    features: Annotated[bool, typer.Option("--features", help="Add the window features.")] = False,
    output_path: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="Defaults to stdout.")
    ] = None,
) -> None:
    """Write one row for each connection in logs, captures or flow exports, with Zeek's columns."""
    suffix = output_path.suffix.removeprefix(".").lower() if output_path else ""
    format_name = output_format or (suffix if suffix in get_args(TableFormat) else "jsonl")
    if output_path:
        validate_output_path(output_path, paths)
    elif format_name == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is binary; use --output or a pipe", code="conflicting_options")
    report = ReadReport()
    with show_progress() as progress:
        inputs = open_inputs([Source.from_path(path) for path in paths], progress)
        parts = read_sensor_parts(inputs, report)
    frames = (
        frame.with_columns(pl.lit(inputs.kind).alias(SOURCE_KIND_COLUMN))
        for frame in iter_connection_frames(parts, features=features)
    )
    if output_path:
        with stage_file(output_path) as staged_path, staged_path.open("wb") as file:
            _write_frames(frames, format_name, file)
    else:
        _write_frames(frames, format_name, sys.stdout.buffer)
    print_read_report(report)
    print_diagnostic(f"Wrote {report.connection_count:,} connections.")


def _write_frames(frames: Iterable[pl.DataFrame], format_name: str, file: IO[bytes]) -> None:
    if format_name == "parquet":
        _write_parquet(frames, file)
        return
    for index, frame in enumerate(frames):
        if format_name == "csv":
            file.write(escape_csv_frame(frame).write_csv(include_header=index == 0).encode())
        else:
            file.write(frame.write_ndjson().encode())


def _write_parquet(frames: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    # polars cannot append to a Parquet file, but it can stream several files into one.
    with TemporaryDirectory(prefix="picket-") as directory:
        paths = []
        for index, frame in enumerate(frames):
            paths.append(Path(directory, str(index)))
            frame.write_parquet(paths[-1], compression="lz4")
        pl.scan_parquet(paths, glob=False).sink_parquet(file)


@commands.command("ingest")
def ingest_paths(
    backend: Backend,
    paths: InputFiles,
    sensor: SensorOption = None,
    model: OptionalModelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Load logs, captures or flow exports into a server or the local registry.

    To resume an interrupted load, run the same command again. Nothing is counted twice.
    """
    sensor = validate_name(sensor or socket.gethostname())
    totals = Counter(dict.fromkeys(("accepted", "scored", "events", "repeated", "rejected"), 0))
    with (
        backend.open_client(analyse=True) as client,
        show_progress() as progress,
        closing(open_inputs([Source.from_path(path) for path in paths], progress)) as inputs,
    ):
        for name, body in _iter_request_bodies(inputs, progress):
            # The id depends only on the content, so the server recognises a resent batch.
            batch_id = hashlib.sha256(body).hexdigest()
            try:
                response = client.alerts.ingest_lines(
                    gzip.compress(body, 3, mtime=0), sensor=sensor, model=model, id=batch_id
                )
            except PicketError, KeyboardInterrupt:
                if totals.total():
                    print_diagnostic("The load is incomplete. Run the same command to resume it.")
                raise
            if response.duplicate:
                totals.update(repeated=response.accepted)
            else:
                totals.update(
                    accepted=response.accepted, scored=response.scored, events=response.events
                )
            totals.update(repeated=response.repeated, rejected=response.rejected)
            for error in response.errors[:MAX_REPORTED_LINE_ERRORS]:
                print_diagnostic(f"{name}, line {error.line}: {error.cause}")
    if as_json:
        print_json({"sensor": sensor, **totals})
        return
    print_result(
        f"Loaded {totals['accepted']:,} connections and {totals['events']:,} protocol events "
        f"for the sensor {sensor}.\nScored by a model: {totals['scored']:,}. "
        f"Already present: {totals['repeated']:,}. Rejected: {totals['rejected']:,}."
    )
    print_diagnostic("To see the results: picket alerts list --order urgency")


def _iter_request_bodies(inputs: Inputs, progress: ProgressCallback) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each request: a whole table, or a chunk of sensor data."""
    if inputs.kind is None:
        yield from ((document.name, document.stream.read()) for document in inputs.documents)
        return
    report, sent_count, batch_count = ReadReport(), 0, 0
    for part in read_sensor_parts(inputs, report):
        frames = part.connections.to_frame(), part.open_connections.to_frame(), part.events
        for body, row_count in iter_zeek_chunks(part.kind, *frames):
            progress("Sending", sent_count / report.row_count)
            batch_count += 1
            yield f"batch {batch_count}", body
            sent_count += row_count
        del part, frames
    print_read_report(report)
