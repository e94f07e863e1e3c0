"""Runs benchmark topics and updates their tables in the documentation."""

import importlib
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness import ROOT, Harness, Measurement
from benchmarks.report import TOPIC_TITLES, format_row, update_pages

RESULTS_DIRECTORY = ROOT / "build" / "benchmarks"


def run_topic(topic: str, data_directory: Path, quick: bool) -> list[Measurement]:
    """Run the module `benchmarks.<topic>`, printing each measurement as it completes."""
    measurements = []
    with tempfile.TemporaryDirectory() as work_directory:
        harness = Harness(data_directory, Path(work_directory), quick)
        for measurement in importlib.import_module(f"benchmarks.{topic}").run_benchmarks(harness):
            print(format_row(measurement), flush=True)
            measurements.append(measurement)
    return measurements


def main(
    data: Annotated[Path, typer.Option(envvar="PICKET_TEST_DATA", exists=True, resolve_path=True)],
    topics: Annotated[list[str] | None, typer.Argument(help="By default, all topics.")] = None,
    quick: Annotated[bool, typer.Option(help="Use minimal sizes and write no results.")] = False,
) -> None:
    if unknown := set(topics or ()) - TOPIC_TITLES.keys():
        raise typer.BadParameter(f"unknown topics {sorted(unknown)}; use {list(TOPIC_TITLES)}")
    # A spawned process can unpickle the function only under its module's importable name.
    runner = importlib.import_module("benchmarks.__main__").run_topic
    for topic in topics or TOPIC_TITLES:
        # A new process for each topic, so that its memory and threads do not affect the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measurements = pool.submit(runner, topic, data, quick).result()
        if not quick:
            RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
            content = json.dumps(list(map(asdict, measurements)), default=float)
            (RESULTS_DIRECTORY / f"{topic}.json").write_text(content)
            update_pages(topic, measurements)


if __name__ == "__main__":
    typer.run(main)
