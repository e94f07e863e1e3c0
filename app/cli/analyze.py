"""The `picket analyze` command, which finds attacks in files with no server or training."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated
lazy from ipaddress import ip_network

import typer

from picket.app.cli.backend import Backend
from picket.app.cli.options import (
    CommandGroup,
    InputFiles,
    JsonFlag,
    OptionalModelOption,
    validate_output_path,
)
from picket.app.cli.output import (
    print_diagnostic,
    print_json,
    print_result,
    print_table,
    show_progress,
)
from picket.training.core.errors import InputError
lazy from picket.app.cli.report import render_report
lazy from picket.app.core.files import write_file_atomically
lazy from picket.app.core.settings import load_settings
lazy from picket.app.schemas.alerts import AnalysisRead, DetectionRead
lazy from picket.training.behaviour.analysis import SiteOptions
lazy from picket.training.data.detections import Detection
lazy from picket.training.pipeline.files import analyse_files

commands = CommandGroup()

InternalNetworksOption = Annotated[
    list[str] | None,
    typer.Option(
        "--internal",
        metavar="NETWORK",
        help="An internal address or network. Repeatable. Defaults to PICKET_INTERNAL_NETWORKS, "
        "then the log's own flags, then the private ranges.",
    ),
]


@commands.command("analyze")
def analyse_paths(
    backend: Backend,
    paths: InputFiles,
    baseline_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--baseline",
            exists=True,
            metavar="PATH",
            help="Earlier traffic of the same network, whose peers are ordinary. Repeatable.",
        ),
    ] = None,
    model_name: OptionalModelOption = None,
    internal_networks: InternalNetworksOption = None,
    include_low: Annotated[bool, typer.Option("--all", help="Also list low alerts.")] = False,
    as_json: JsonFlag = False,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", dir_okay=False, metavar="FILE", help="Write an HTML report."),
    ] = None,
) -> None:
    """Find attacks in logs, captures or flow exports, and list them most urgent first."""
    options = build_site_options(internal_networks)
    if report_path:
        validate_output_path(report_path, [*paths, *(baseline_paths or ())])
    model = backend.load_model(model_name, None) if model_name else None
    with show_progress() as progress:
        result = analyse_files(
            paths, baseline_paths or (), model, options, model_name=model_name, progress=progress
        )
    notes = result.report.format_notes()
    if result.baseline_report:
        notes += [f"Baseline: {note}" for note in result.baseline_report.format_notes()]
    for note in notes:
        print_diagnostic(note)
    analysis = AnalysisRead(
        connection_count=result.connection_count,
        skipped_line_count=result.skipped_line_count,
        alerts=list(map(DetectionRead.from_detection, result.detections)),
    )
    if report_path:
        page = render_report(analysis, [path.name or str(path) for path in paths], notes)
        write_file_atomically(report_path, page.encode())
        print_diagnostic(f"Wrote {report_path}.")
    if as_json:
        print_json(analysis)
    else:
        print_result(f"Connections: {result.connection_count:,}.")
        print_detections(result.detections, include_low=include_low)


def build_site_options(internal_networks: Sequence[str] | None) -> SiteOptions:
    """Parse the values of `--internal`, each of which may be a comma-separated list."""
    if not internal_networks:
        return SiteOptions(load_settings().internal_networks)
    texts = ",".join(internal_networks).split(",")
    try:
        return SiteOptions([ip_network(text.strip(), strict=False) for text in texts])
    except ValueError as error:
        raise InputError(f"--internal: {error}", code="invalid_network") from error


def print_detections(detections: Sequence[Detection], *, include_low: bool) -> None:
    """Print the counts by severity, and a row for each listed detection."""
    counts = Counter(detection.severity for detection in detections)
    low_note = (
        " (not listed; see picket analyze --all)" if counts["low"] and not include_low else ""
    )
    print_result(
        f"Alerts: {counts['high']:,} high, {counts['medium']:,} medium, "
        f"{counts['low']:,} low{low_note}."
    )
    rows = [
        [
            rank,
            detection.severity,
            detection.label,
            f"{datetime.fromtimestamp(detection.first_seen, UTC):%F %R}",
            detection.summary,
        ]
        for rank, detection in enumerate(detections, 1)
        if include_low or detection.severity != "low"
    ]
    if rows:
        print_table(["#", "severity", "label", "first seen (UTC)", "summary"], rows)
