"""POST /classify on one core, with authentication and metrics, against other model servers."""

import gzip
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import numpy as np

from benchmarks import inputs
from benchmarks.harness import (
    PEERS_DIRECTORY,
    Harness,
    LoadResult,
    Measurement,
    RunningServer,
    get_peer_executable,
)
from picket.training.data.schema import KDD_SCHEMA
from picket.training.data.sources import Source
from picket.training.loading.tables import read_table, read_training_table
from picket.training.tabular.columns import TableOptions
from tests.processes import find_free_port

BATCH_SIZE = 1000
DISTINCT_ROW_COUNT = 20_000
REQUEST_SIZES = (1, BATCH_SIZE)
PICKET, FASTAPI_PEER, EMPTY_ROUTE = "Picket", "FastAPI + ONNX forest", "an empty FastAPI route"

BodiesBySize = dict[int, list[bytes]]
"""Request bodies, keyed by the number of records in each."""


@dataclass(frozen=True)
class Endpoint:
    server: RunningServer
    path: str
    bodies: BodiesBySize
    headers: dict[str, str] | None = None


@dataclass(frozen=True)
class EndpointResult:
    single: LoadResult
    batch: LoadResult

    @property
    def records_per_second(self) -> float:
        return self.batch.requests_per_second * BATCH_SIZE


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    training_file, test_file = inputs.prepare_kdd_files(harness)
    inputs.write_kdd_metadata(harness)
    harness.run_picket("train", "connections", training_file)
    harness.run_peer("kdd_pipeline.py", "fit_forest", harness.work_directory, training_file)
    harness.run_peer("kdd_pipeline.py", "fit_svms", harness.work_directory, training_file)
    test_table = read_table(Source.from_path(test_file), KDD_SCHEMA)
    records = inputs.build_records(inputs.sample_distinct_rows(test_table, DISTINCT_ROW_COUNT))
    bodies = {
        size: [inputs.encode_json(batch) for batch in inputs.split_into_batches(records, size)]
        for size in REQUEST_SIZES
    }

    headers = harness.create_auth_headers()
    with harness.start_picket_server() as server:
        url = f"{server.url}/classify"
        with ExitStack() as exit_stack:
            endpoints = _start_forest_peers(harness, exit_stack, bodies)
            endpoints["MLServer + SVMs"] = _start_mlserver(harness, exit_stack, records)
            endpoints[PICKET] = Endpoint(server, "/classify", bodies, headers)
            results = _run_interleaved_load(harness, endpoints)
        picket_result, empty_route_result = results.pop(PICKET), results.pop(EMPTY_ROUTE).single
        yield from _compare_with_peers(
            picket_result, results, empty_route_result, server.measure_memory_mb()
        )
        yield from _measure_cost(harness, url, headers, test_file)
        yield from _measure_request_formats(harness, url, headers, records, "KDD-99")
        yield from _measure_flow_table(harness, url, headers)


def _run_interleaved_load(
    harness: Harness, endpoints: dict[str, Endpoint]
) -> dict[str, EndpointResult]:
    """Load the endpoints alternately, so that variation in machine speed affects all equally."""
    servers = {endpoint.server for endpoint in endpoints.values()}
    runs: defaultdict[tuple[str, int], list[LoadResult]] = defaultdict(list)
    for _, size, name in itertools.product(range(harness.round_count), REQUEST_SIZES, endpoints):
        endpoint = endpoints[name]
        with ExitStack() as suspensions:
            for server in servers - {endpoint.server}:
                suspensions.enter_context(server.suspend())
            request = endpoint.server.url + endpoint.path, endpoint.bodies[size], endpoint.headers
            runs[name, size].append(
                harness.run_load(
                    *request, connection_count=_get_connection_count(size), repeat_count=1
                )
            )
    return {
        name: EndpointResult(*(LoadResult.from_median(runs[name, size]) for size in REQUEST_SIZES))
        for name in endpoints
    }


def _get_connection_count(size: int) -> int:
    return 16 if size == 1 else 2


def _start_forest_peers(
    harness: Harness, exit_stack: ExitStack, bodies: BodiesBySize
) -> dict[str, Endpoint]:
    bind_arguments = ("--host", "127.0.0.1", "--port", "{port}")
    servers = {
        FASTAPI_PEER: (
            [
                get_peer_executable("uvicorn"),
                "fastapi_forest:app",
                "--no-access-log",
                *bind_arguments,
            ],
            "/openapi.json",
        ),
        "BentoML + ONNX forest": (
            [get_peer_executable("bentoml"), "serve", "bentoml_forest:Service", *bind_arguments],
            "/readyz",
        ),
        "LitServe + ONNX forest": (
            [get_peer_executable("python"), PEERS_DIRECTORY / "litserve_forest.py", "{port}"],
            "/health",
        ),
    }
    env = {"BENTOML_DO_NOT_TRACK": "true", "BENTOML_HOME": str(harness.work_directory / "bentoml")}
    endpoints = {
        name: Endpoint(
            exit_stack.enter_context(harness.start_server(*server, env=env)), "/classify", bodies
        )
        for name, server in servers.items()
    }
    return endpoints | {EMPTY_ROUTE: replace(endpoints[FASTAPI_PEER], path="/empty")}


def _start_mlserver(
    harness: Harness, exit_stack: ExitStack, records: list[inputs.Record]
) -> Endpoint:
    rows_file = harness.work_directory / "rows.csv"
    rows_file.write_text(
        "".join(",".join(map(str, record.values())) + ",x\n" for record in records)
    )
    harness.run_peer("kdd_pipeline.py", "encode_file", harness.work_directory, rows_file)
    encoded = np.load(harness.work_directory / "encoded.npy")

    def encode_request(rows: np.ndarray) -> bytes:
        tensor = {
            "name": "x",
            "shape": rows.shape,
            "datatype": "FP64",
            "data": rows.ravel().tolist(),
        }
        return json.dumps({"inputs": [tensor]}).encode()

    bodies = {
        size: [encode_request(encoded[start : start + size]) for start in range(0, 2000, size)]
        for size in REQUEST_SIZES
    }
    model = {
        "name": "svms",
        "implementation": "mlserver_sklearn.SKLearnModel",
        "parameters": {"uri": "./svms.joblib"},
    }
    (harness.work_directory / "model-settings.json").write_text(json.dumps(model))
    env = {
        "MLSERVER_HOST": "127.0.0.1",
        "MLSERVER_HTTP_PORT": "{port}",
        "MLSERVER_GRPC_PORT": str(find_free_port()),
        "MLSERVER_METRICS_PORT": str(find_free_port()),
        "MLSERVER_DEBUG": "false",
        # On one core, a pool of workers only adds inter-process overhead.
        "MLSERVER_PARALLEL_WORKERS": "0",
    }
    command = [get_peer_executable("mlserver", "mlserver"), "start", harness.work_directory]
    server = exit_stack.enter_context(
        harness.start_server(command, "/v2/models/svms/ready", env=env)
    )
    return Endpoint(server, "/v2/models/svms/infer", bodies)


def _compare_with_peers(
    picket_result: EndpointResult,
    peers: dict[str, EndpointResult],
    empty_route_result: LoadResult,
    memory_mb: float,
) -> Iterator[Measurement]:
    rate = picket_result.single.requests_per_second
    for name, peer in peers.items():
        single_target, batch_target = (10, 20) if name.startswith("MLServer") else (2, 5)
        yield Measurement(
            "/classify, 1 record",
            rate,
            "requests/s",
            name,
            peer.single.requests_per_second,
            target_ratio=single_target,
        )
        yield Measurement(
            "/classify, 1,000 records",
            picket_result.records_per_second,
            "records/s",
            name,
            peer.records_per_second,
            target_ratio=batch_target,
            peak_mb=memory_mb,
        )
    fastest_peer = min(peers, key=lambda name: peers[name].single.p99_ms)
    yield Measurement(
        "/classify, 1 record, p99",
        picket_result.single.p99_ms,
        "ms",
        fastest_peer,
        peers[fastest_peer].single.p99_ms,
        better="lower",
        target_ratio=1,
    )
    yield Measurement(
        "/classify, 1 record",
        rate,
        "requests/s",
        EMPTY_ROUTE,
        empty_route_result.requests_per_second,
    )


def _measure_cost(
    harness: Harness, url: str, headers: dict[str, str], test_file: Path
) -> Iterator[Measurement]:
    lines = gzip.decompress(test_file.read_bytes()).splitlines(keepends=True)
    labels = [
        result["label"]
        for start in range(0, len(lines), 50_000)
        for result in httpx.post(
            url,
            content=b"".join(lines[start : start + 50_000]),
            headers=headers | {"Content-Type": "text/csv"},
            timeout=60,
        ).json()["results"]
    ]
    for model, peer in (("forest", "the peers' forest"), ("svm", "MLServer's SVMs")):
        predicted = harness.run_peer(
            "kdd_pipeline.py", "classify_file", harness.work_directory, test_file, model
        )
        yield Measurement(
            "KDD Cup cost on `corrected.gz`, over HTTP",
            inputs.compute_mean_cost(test_file, labels),
            "",
            peer,
            inputs.compute_mean_cost(test_file, predicted.stdout.split()[1:]),
            better="lower",
            target=0.2430,
        )


def _measure_request_formats(
    harness: Harness, url: str, headers: dict[str, str], records: list[inputs.Record], data_set: str
) -> Iterator[Measurement]:
    formats = (
        ("JSON", "application/json", inputs.encode_json),
        ("CSV", "text/csv", inputs.encode_csv),
    )
    for size, (format_name, media_type, encode) in itertools.product((1, 100, 10_000), formats):
        batches = inputs.split_into_batches(records, size)
        plain_rate, explained_rate = (
            len(batches[0])
            * harness.run_load(
                str(httpx.URL(url).copy_add_param("explain", explain)),
                [encode(batch) for batch in batches],
                headers | {"Content-Type": media_type},
                connection_count=_get_connection_count(size),
                # Large requests need longer runs to limit the counting error.
                seconds=4 if size > BATCH_SIZE else 1,
            ).requests_per_second
            for explain in ("false", "true")
        )
        name = f"/classify, {data_set}, {size:,} per request, {format_name}"
        yield Measurement(
            name, plain_rate, "records/s", note=f"with `explain`: {explained_rate:,.0f}"
        )


def _measure_flow_table(
    harness: Harness, url: str, headers: dict[str, str]
) -> Iterator[Measurement]:
    path = harness.data_directory / "unsw-nb15" / "UNSW_NB15_training-set.zip"
    harness.run_picket("train", "connections", path, "--model", "unsw", "--label", "attack_cat")
    table, _ = read_training_table([Source.from_path(path)], TableOptions(label="attack_cat"))
    records = inputs.build_records(inputs.sample_distinct_rows(table, DISTINCT_ROW_COUNT))
    yield from _measure_request_formats(harness, f"{url}?model=unsw", headers, records, "UNSW-NB15")
