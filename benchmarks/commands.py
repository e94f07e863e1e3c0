"""Duration and memory of whole commands: training, classifying a file, and start-up."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import httpx

from benchmarks import inputs
from benchmarks.harness import Harness, Measurement
from picket.training.data.schema import KDD_SCHEMA, build_example_record
from tests.processes import PICKET_EXECUTABLE

MAX_TRAINING_MEMORY_MB = 4096


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    training_file, test_file = inputs.prepare_kdd_files(harness)
    inputs.write_kdd_metadata(harness)
    yield from _measure_training(harness, training_file)
    yield from _measure_classification(harness, training_file, test_file)
    yield from _measure_start_up(harness)


def _write_tenfold_copy(harness: Harness, path: Path) -> Path:
    copy_path = harness.work_directory / f"tenfold-{path.name}"
    inputs.write_larger_copy(path, copy_path, copy_count=10)
    return copy_path


def _measure_training(harness: Harness, training_file: Path) -> Iterator[Measurement]:
    picket_run, peer_run = harness.run_interleaved(
        partial(harness.run_picket, "train", "connections", training_file),
        partial(
            harness.run_peer, "kdd_pipeline.py", "fit_svms", harness.work_directory, training_file
        ),
        round_count=harness.repeat_count,
    )
    yield Measurement(
        "`picket train connections`, KDD-99",
        picket_run.seconds,
        "s",
        "pandas + five `SVC`s",
        peer_run.seconds,
        better="lower",
        target_ratio=1,
        peak_mb=picket_run.peak_mb,
        note=f"the peer peaks at {peer_run.peak_mb:,.0f} MB",
    )
    tenfold_run = harness.run_picket(
        "train", "connections", _write_tenfold_copy(harness, training_file), "--model", "tenfold"
    )
    name = "`picket train connections`, ten times the rows"
    note = f"{tenfold_run.seconds:.1f} s"
    yield Measurement(
        name,
        tenfold_run.seconds / picket_run.seconds,
        "x the time",
        better="lower",
        target=12,
        note=note,
    )
    yield Measurement(
        f"{name}: memory", tenfold_run.peak_mb, "MB", better="lower", target=MAX_TRAINING_MEMORY_MB
    )


def _measure_classification(
    harness: Harness, training_file: Path, test_file: Path
) -> Iterator[Measurement]:
    harness.run_peer("kdd_pipeline.py", "fit_forest", harness.work_directory, training_file)
    output_formats = ("table", "csv", "jsonl")
    peer_run, *picket_runs = harness.run_interleaved(
        partial(
            harness.run_peer, "kdd_pipeline.py", "classify_file", harness.work_directory, test_file
        ),
        *(
            partial(harness.run_picket, "classify", test_file, "--format", output_format)
            for output_format in output_formats
        ),
    )
    for output_format, picket_run in zip(output_formats, picket_runs, strict=True):
        yield Measurement(
            f"`picket classify corrected.gz --format {output_format}`",
            picket_run.seconds,
            "s",
            "pandas + a saved forest",
            peer_run.seconds,
            better="lower",
            target_ratio=2,
            peak_mb=picket_run.peak_mb,
            note=f"the peer peaks at {peer_run.peak_mb:,.0f} MB",
        )
    tenfold_run = harness.run_picket(
        "classify", _write_tenfold_copy(harness, test_file), "--format", "jsonl"
    )
    yield Measurement(
        "`picket classify`, ten times the rows: memory",
        tenfold_run.peak_mb / picket_run.peak_mb,
        "x",
        better="lower",
        target=1.25,
        peak_mb=tenfold_run.peak_mb,
        note=f"{tenfold_run.seconds:.1f} s",
    )


def _measure_start_up(harness: Harness) -> Iterator[Measurement]:
    (help_run,) = harness.run_interleaved(partial(harness.run_picket, "--help"))
    yield Measurement("`picket --help`", help_run.seconds, "s", better="lower", target=0.3)

    headers, ready_durations, first_request_ms = harness.create_auth_headers(), [], []
    for _ in range(harness.repeat_count):
        with (
            harness.start_picket_server(single_core=False) as server,
            httpx.Client(headers=headers) as client,
        ):
            start_time = time.perf_counter()
            client.post(
                f"{server.url}/classify?explain=true", json=build_example_record(KDD_SCHEMA)
            ).raise_for_status()
            first_request_ms.append(1000 * (time.perf_counter() - start_time))
            ready_durations.append(server.ready_seconds)
    yield Measurement(
        "Server start-up, until ready",
        statistics.median(ready_durations),
        "s",
        better="lower",
        target=3,
    )
    yield Measurement(
        "First request after start-up",
        statistics.median(first_request_ms),
        "ms",
        better="lower",
        target=100,
    )

    demo_command, demo_durations = [PICKET_EXECUTABLE, "demo", "--port", "{port}"], []
    for repeat in range(harness.repeat_count):
        empty_cache_env = {"NUMBA_CACHE_DIR": str(harness.work_directory / f"compiled-{repeat}")}
        with harness.start_server(
            demo_command, "/health/ready", single_core=False, env=empty_cache_env
        ) as server:
            demo_durations.append(server.ready_seconds)
    name = "`picket demo` start-up, with no compiled code cached"
    yield Measurement(name, statistics.median(demo_durations), "s", better="lower", target=30)
