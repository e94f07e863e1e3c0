"""The `picket classify` command."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext, redirect_stdout
from typing import Annotated, Literal
lazy from concurrent.futures import ThreadPoolExecutor

import typer
lazy import msgspec
lazy import numpy as np
lazy import polars as pl

from picket.app.cli.analyze import InternalNetworksOption, build_site_options, print_detections
from picket.app.cli.backend import Backend, RemoteModel
from picket.app.cli.options import (
    CommandGroup,
    DetectorOption,
    InputFiles,
    ModelOption,
    VersionOption,
)
from picket.app.cli.output import (
    MAX_WARNING_COUNT,
    escape_csv_frame,
    format_reasons,
    format_verdict,
    print_diagnostic,
    print_read_report,
    print_result,
    print_table,
)
from picket.app.core.escaping import escape_control_characters
from picket.app.schemas.constants import DEFAULT_MODEL
from picket.training.core.errors import InputError
from picket.training.data.verdicts import ConnectionScorer, Detector, Reason, Verdicts
lazy from picket.app.schemas.results import build_results, round_scores
lazy from picket.training.data.connections import ConnectionBatch
lazy from picket.training.data.table import Table
lazy from picket.training.pipeline.files import FileScorer
lazy from picket.training.pipeline.scoring import ScoredBatch

MAX_EXAMPLES_PER_VERDICT = 3
MAX_REASON_COUNT = 3
"""The number of reasons in a table row."""
IDENTITY_COLUMNS = ("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p")

OutputFormat = Literal["table", "csv", "jsonl"]

commands = CommandGroup()


@commands.command("classify")
def classify_files(
    backend: Backend,
    files: InputFiles,
    model_name: ModelOption = DEFAULT_MODEL,
    version: VersionOption = None,
    detector: DetectorOption = "fused",
    output_format: Annotated[
        OutputFormat,
        typer.Option("--format", help="table summarises; csv and jsonl list every record."),
    ] = "table",
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add reasons to csv and jsonl output.")
    ] = False,
    internal_networks: InternalNetworksOption = None,
) -> None:
    """Score connection records or a sensor's log. For a log, also print its alerts."""
    if as_json:
        output_format = "jsonl"
    is_table = output_format == "table"
    explain = explain and not is_table
    site_options = build_site_options(internal_networks)
    with ExitStack() as stack:
        model: ConnectionScorer
        if backend.url:
            client = stack.enter_context(backend.open_client())
            model = RemoteModel(client, model_name, version, prefetch_reasons=explain)
        else:
            model = backend.load_model(model_name, version)
        scorer = FileScorer(model, model_name=model_name, detector=detector)
        # A thread that is blocked on a pipe or a terminal cannot be interrupted.
        is_on_disk = all(path.is_file() or path.is_dir() for path in files)
        batches = scorer.score_files(files)
        report = VerdictReport(model, detector)
        warnings: dict[str, None] = {}  # An insertion-ordered set.
        for batch in _prefetch_items(batches) if is_on_disk else batches:
            if len(warnings) < MAX_WARNING_COUNT:
                warnings |= dict.fromkeys(batch.table.warnings)
            if not is_table and len(batch.table):
                reasons = None
                if explain:
                    reasons = model.explain_verdicts(batch.table, batch.verdicts, detector)
                if output_format == "csv":
                    _write_csv(batch, reasons, first_record_number=report.record_count + 1)
                else:
                    _write_jsonl(batch, reasons)
            report.add_batch(
                batch.table, batch.verdicts, keep_examples=is_table and not scorer.report
            )

    print_read_report(scorer.report or scorer.skipped.to_report())
    if not report.record_count:
        raise InputError(f"no records in {', '.join(map(str, files))}", code="no_records")
    for warning in warnings:
        print_diagnostic(f"warning: {warning}")
    if is_table:
        report.print_tables()
    if scorer.report:
        detections = scorer.find_detections(site_options)
        with nullcontext() if is_table else redirect_stdout(sys.stderr):
            print_result("")
            print_detections(detections, include_low=False)


def _prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, computing the next one on a thread while the caller processes this one."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


class VerdictReport:
    """Counts records by verdict, and keeps the first examples of each attack verdict."""

    def __init__(self, model: ConnectionScorer, detector: Detector) -> None:
        self._model = model
        self._detector = detector
        # A verdict's index is its class index, plus the class count if the SOM overruled the SVMs.
        self._verdict_names = [
            format_verdict(name, overruled=overruled)
            for overruled in (False, True)
            for name in model.classes
        ]
        self._counts = np.zeros(len(self._verdict_names), np.int64)
        self._example_rows: list[tuple[int, str, str, str]] = []

    @property
    def record_count(self) -> int:
        return int(self._counts.sum())

    def add_batch(self, table: Table, verdicts: Verdicts, *, keep_examples: bool) -> None:
        verdict_indices = verdicts.labels + len(verdicts.classes) * verdicts.overruled
        batch_counts = np.bincount(verdict_indices, minlength=len(self._counts))
        if keep_examples:
            example_counts = np.minimum(batch_counts, MAX_EXAMPLES_PER_VERDICT - self._counts)
            example_counts[0] = 0  # Index 0 is the normal class.
            for index in np.flatnonzero(example_counts > 0):
                row_indices = np.flatnonzero(verdict_indices == index)[: example_counts[index]]
                for row_index in row_indices.tolist():
                    self._add_example(table, row_index, self._verdict_names[index])
        self._counts += batch_counts

    def print_tables(self) -> None:
        rows = [
            [name, f"{count:,}", f"{count / self.record_count:.2%}"]
            for name, count in zip(self._verdict_names, self._counts, strict=True)
            if count
        ]
        print_table(["verdict", "records", "fraction"], rows)
        if self._example_rows:
            print_table(
                ["record", "verdict", "novelty", "reasons"],
                sorted(self._example_rows),
                title="\nFirst examples of each attack (--format csv or jsonl lists every record):",
            )

    def _add_example(self, table: Table, row_index: int, verdict_name: str) -> None:
        record = table.take_rows(slice(row_index, row_index + 1))
        verdicts = self._model.score_table(record, self._detector)
        (reasons,) = self._model.explain_verdicts(record, verdicts, self._detector)
        record_number = self.record_count + row_index + 1
        novelty = f"{verdicts.novelty[0]:.2f}"
        explanation = format_reasons(reasons[:MAX_REASON_COUNT])
        self._example_rows.append((record_number, verdict_name, novelty, explanation))


def _write_jsonl(batch: ScoredBatch, reasons: Sequence[Sequence[Reason]] | None) -> None:
    """Write one batch of verdicts to stdout, as one JSON object for each record."""
    lines = msgspec.json.Encoder().encode_lines(build_results(batch.verdicts, reasons))
    if batch.connections:
        identities = _build_identity_frame(batch.connections).write_ndjson().encode()
        # Merge each pair of objects as text, which avoids building a dictionary for each record.
        pairs = zip(identities.splitlines(), lines.splitlines(), strict=True)
        lines = b"".join(b"%b,%b\n" % (identity[:-1], result[1:]) for identity, result in pairs)
    sys.stdout.buffer.write(lines)


def _write_csv(
    batch: ScoredBatch, reasons: Sequence[Sequence[Reason]] | None, *, first_record_number: int
) -> None:
    """Write one batch of verdicts to stdout, with a header if it is the first batch."""
    verdicts = batch.verdicts
    score_names = [escape_control_characters(f"score_{name}") for name in verdicts.classes]
    class_names = escape_csv_frame(pl.DataFrame({"label": verdicts.classes}))["label"]
    frame = pl.DataFrame(
        {
            "record": np.arange(len(verdicts.labels)) + first_record_number,
            "label": class_names.gather(verdicts.labels),
            "attack": verdicts.labels > 0,
            "overruled": verdicts.overruled,
            **dict(
                zip([*score_names, "novelty", "suspicion"], round_scores(verdicts), strict=True)
            ),
        }
    )
    if batch.connections:
        frame = frame.hstack(escape_csv_frame(_build_identity_frame(batch.connections)))
    if reasons is not None:
        explanations = pl.DataFrame({"reasons": list(map(format_reasons, reasons))})
        frame = frame.hstack(escape_csv_frame(explanations))
    sys.stdout.buffer.write(frame.write_csv(include_header=first_record_number == 1).encode())


def _build_identity_frame(connections: ConnectionBatch) -> pl.DataFrame:
    """Return the time, uid and endpoints of each connection, named as in an alert's samples."""
    microseconds = (pl.col("ts") * 1e6).round().cast(pl.Int64)
    return connections.to_frame(IDENTITY_COLUMNS).select(
        time=microseconds.cast(pl.Datetime("us", "UTC")).dt.to_string("%FT%T%.6f%:z"),
        uid="uid",
        source="id.orig_h",
        source_port="id.orig_p",
        target="id.resp_h",
        target_port="id.resp_p",
    )
