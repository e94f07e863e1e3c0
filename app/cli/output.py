"""Terminal output. Results go to stdout; progress, warnings and errors go to stderr.

Control characters are escaped in all output, because names and values come from input files.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
lazy import json

lazy import polars as pl
lazy import rich.box
lazy import rich.console
lazy import rich.progress
lazy import rich.table
lazy from pydantic_core import to_jsonable_python
lazy from rich.text import Text

from picket.app.core.escaping import escape_control_characters, escape_spreadsheet_formula
lazy from picket.training.core.progress import ProgressCallback
lazy from picket.training.data.verdicts import Reason
lazy from picket.training.loading.sensor_data import ReadReport
lazy from picket.training.tabular.columns import SchemaDecisions

MAX_WARNING_COUNT = 20
"""The maximum number of distinct input warnings that a command prints."""
PIPE_WIDTH = 1000
"""The table width in characters when stdout is not a terminal, so that rows do not wrap."""


def print_result(message: str) -> None:
    """Print a line to stdout."""
    print(escape_control_characters(message))


def print_diagnostic(message: str) -> None:
    """Print a line to stderr."""
    print(escape_control_characters(message), file=sys.stderr)


def print_json(result: object) -> None:
    """Print any nesting of pydantic models, dataclasses, arrays and JSON values as JSON."""
    value = to_jsonable_python(result, inf_nan_mode="null", fallback=lambda array: array.tolist())
    print(json.dumps(value, indent=2))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    """Print a table to stdout. None is printed as an empty cell."""

    def format_cell(value: object) -> Text:
        # Rich would interpret square brackets in a plain string as markup.
        return Text("" if value is None else escape_control_characters(str(value)))

    columns = (rich.table.Column(format_cell(header), overflow="fold") for header in headers)
    table = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(format_cell, row))
    if title:
        print_result(title)
    rich.console.Console(width=None if sys.stdout.isatty() else PIPE_WIDTH).print(table)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_diagnostic(f"Note: {note}")


def print_read_report(report: ReadReport) -> None:
    """Print the counts of skipped files and lines, and the first errors, to stderr."""
    for note in report.format_notes():
        print_diagnostic(note)


def print_schema_decisions(decisions: SchemaDecisions) -> None:
    """Print the role that schema inference assigned to each column, to stderr."""
    print_diagnostic(f"Source:      {decisions.source}")
    label = "none; the rows are used as a baseline of normal traffic"
    if decisions.label_column:
        label = f"{decisions.label_column}; the normal class is {decisions.normal_class!r}"
    print_diagnostic(f"Label:       {label}")
    for heading, role in (("Numeric:", "number"), ("Categorical:", "category")):
        names = [column.name for column in decisions.columns if column.role == role]
        print_diagnostic(f"{heading:13}{', '.join(names) or 'none'}")
    for column in decisions.excluded_columns:
        print_diagnostic(f"Excluded:    {column.name} ({column.reason})")
    print_notes(decisions.notes)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar for each stage on a terminal, or else prints its name."""
    console = rich.console.Console(stderr=True)
    display = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )
    task_by_stage: dict[str, rich.progress.TaskID] = {}

    def report_progress(stage: str, fraction: float) -> None:
        if stage not in task_by_stage:
            task_by_stage[stage] = display.add_task(escape_control_characters(stage), total=1)
            if display.disable:
                print_diagnostic(f"{stage}...")
        display.update(task_by_stage[stage], completed=fraction)

    with display:
        yield report_progress
        for task in task_by_stage.values():
            display.update(task, completed=1)


def escape_csv_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Escape the text values that a terminal or a spreadsheet would interpret."""
    for column in frame.select(pl.col(pl.String)):
        texts = column.filter(column.str.contains(r"^\W|[^ -~]")).unique()
        if escaped := [
            escape_spreadsheet_formula(escape_control_characters(text)) for text in texts
        ]:
            frame = frame.with_columns(column.replace(texts, escaped))
    return frame


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def format_verdict(label: str, *, overruled: bool) -> str:
    """Format a class label. If the SOM overruled the SVMs, the class is only a hint."""
    return f"anomaly (perhaps {label})" if overruled else label


def format_display_value(value: object) -> str:
    """Format a feature value: floats to three significant digits, or as integers from 1,000."""
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "missing" if value is None else str(value)


def format_reasons(reasons: Iterable[Reason]) -> str:
    """Format reasons as `feature=value`, each with the nearest normal value if that differs."""
    descriptions = []
    for reason in reasons:
        description = f"{reason.feature}={format_display_value(reason.value)}"
        if reason.usual not in (None, reason.value):
            description += f" (nearest normal: {format_display_value(reason.usual)})"
        descriptions.append(description)
    return "; ".join(descriptions)
