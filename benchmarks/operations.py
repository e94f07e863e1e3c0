"""Memory growth over a million requests, and V2 inference throughput."""

import json
from collections.abc import Iterator, Sequence

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import inputs
from benchmarks.harness import Harness, Measurement, RunningServer
from picket.training.data.schema import KDD_SCHEMA
from picket.training.data.sources import Source
from picket.training.loading.tables import read_table

Headers = dict[str, str]


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    training_file, test_file = inputs.prepare_kdd_files(harness)
    harness.run_picket("train", "connections", training_file)
    table = read_table(Source.from_path(test_file), KDD_SCHEMA)
    records = inputs.build_records(inputs.sample_distinct_rows(table, 10_000))
    single_record_bodies = [
        inputs.encode_json(batch) for batch in inputs.split_into_batches(records, 1)
    ]
    headers = harness.create_auth_headers()
    with harness.start_picket_server("--no-job-worker") as server:
        yield _measure_memory_growth(harness, server, headers, single_record_bodies)
        yield from _measure_v2_throughput(harness, server, headers, records)


def _measure_memory_growth(
    harness: Harness, server: RunningServer, headers: Headers, bodies: Sequence[bytes]
) -> Measurement:
    def measure_memory_after(request_count: float) -> float:
        while _read_request_count(server, headers) < request_count:
            harness.run_load(f"{server.url}/classify", bodies, headers)
        return server.measure_memory_mb()

    request_count = 2000 if harness.quick else 1_000_000
    initial_mb = measure_memory_after(request_count / 20)
    final_mb = measure_memory_after(_read_request_count(server, headers) + request_count)
    return Measurement(
        "Memory growth over a million requests",
        final_mb - initial_mb,
        "MB",
        better="lower",
        target=5,
        peak_mb=final_mb,
    )


def _read_request_count(server: RunningServer, headers: Headers) -> float:
    families = text_string_to_metric_families(
        httpx.get(f"{server.url}/metrics", headers=headers).text
    )
    (counter,) = (family for family in families if family.name == "picket_requests")
    return sum(sample.value for sample in counter.samples)


def _measure_v2_throughput(
    harness: Harness, server: RunningServer, headers: Headers, records: list[inputs.Record]
) -> Iterator[Measurement]:
    for size in (1, 100, 10_000):
        batches = inputs.split_into_batches(records, size)
        per_feature_rate, matrix_rate = (
            len(batches[0])
            * harness.run_load(
                f"{server.url}/v2/models/default/infer",
                [json.dumps({"inputs": build_tensors(batch)}).encode() for batch in batches],
                headers,
                connection_count=16 if size == 1 else 2,
                seconds=1,
            ).requests_per_second
            for build_tensors in (_build_feature_tensors, _build_matrix_tensor)
        )
        note = f"as one matrix: {matrix_rate:,.0f}"
        yield Measurement(
            f"V2 infer, {size:,} per request", per_feature_rate, "records/s", note=note
        )


def _build_feature_tensors(records: list[inputs.Record]) -> list[dict[str, object]]:
    return [
        {
            "name": name,
            "shape": [len(records)],
            "datatype": "BYTES" if isinstance(value, str) else "FP64",
            "data": [record[name] for record in records],
        }
        for name, value in records[0].items()
    ]


def _build_matrix_tensor(records: list[inputs.Record]) -> list[dict[str, object]]:
    cells = [cell for record in records for cell in record.values()]
    shape = [len(records), len(records[0])]
    return [{"name": "records", "shape": shape, "datatype": "FP64", "data": cells}]
