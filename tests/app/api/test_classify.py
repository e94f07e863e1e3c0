import json
import socket
import threading

import httpx
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from picket.app.api.routes.connections import SLICE_ROW_COUNT
from picket.app.schemas.results import build_results
from picket.training.data.schema import KDD_SCHEMA, build_example_record
from picket.training.data.verdicts import Verdicts
from picket.training.datasets.kdd_records import generate_connections
from tests.app.api.responses import get_comparable_parts
from tests.processes import run_server

pytestmark = pytest.mark.usefixtures("live_model")

EXAMPLE_RECORD = build_example_record(KDD_SCHEMA)


def extract_records(table):
    names = list(enumerate(table.schema.names))
    return [
        {name: table.get_value(row, index) for index, name in names} for row in range(len(table))
    ]


def test_unseen_records_are_classified_correctly(api):
    table = generate_connections(300, seed=5)
    classification = api.post("/classify", json={"records": extract_records(table)}).json()

    assert (classification["model"], classification["version"]) == ("default", 1)
    labels = [result["label"] for result in classification["results"]]
    assert np.mean(labels == table.labels.decode_names()) > 0.9
    for result in classification["results"]:
        assert result["attack"] == (result["label"] != "normal") == (result["suspicion"] > 0)
        assert list(result["scores"]) == ["normal", "probe", "dos", "u2r", "r2l"]


@pytest.mark.parametrize(
    ("media_type", "body"),
    [
        ("application/json; charset=utf-8", json.dumps(EXAMPLE_RECORD)),
        ("application/json", json.dumps([EXAMPLE_RECORD])),
        ("application/json", json.dumps({"records": [list(EXAMPLE_RECORD.values())]})),
        ("application/json", json.dumps(EXAMPLE_RECORD | {"protocol_type": "TCP"})),
        ("application/x-www-form-urlencoded", json.dumps(EXAMPLE_RECORD)),
        ("application/x-ndjson", json.dumps(EXAMPLE_RECORD) + "\n"),
        ("text/csv", ",".join(map(str, EXAMPLE_RECORD.values()))),
        (
            "TEXT/CSV",
            ",".join(EXAMPLE_RECORD) + "\r\n" + ",".join(map(str, EXAMPLE_RECORD.values())),
        ),
    ],
    ids=range(8),
)
def test_all_body_formats_give_the_same_response(api, media_type, body):
    expected = api.post("/classify", json={"records": [EXAMPLE_RECORD]}).json()
    assert expected["results"][0]["label"] == "normal"
    assert (
        api.post("/classify", content=body, headers={"Content-Type": media_type}).json() == expected
    )


def test_verdict_is_independent_of_the_batch(api):
    records = extract_records(generate_connections(SLICE_ROW_COUNT + 50, seed=6))
    batch_results = api.post("/classify?explain=true", json=records).json()["results"]

    assert len(batch_results) == len(records)
    for row in (0, SLICE_ROW_COUNT - 1, SLICE_ROW_COUNT, len(records) - 1):
        single_results = api.post("/classify?explain=true", json=records[row]).json()["results"]
        assert single_results == [batch_results[row]]


def test_reasons_contain_the_values_of_the_record(api):
    table = generate_connections(300, seed=5)
    (smurf_record,) = extract_records(
        table.take_rows(np.flatnonzero(table.attack_types.decode_names() == "smurf")[:1])
    )
    (result,) = api.post("/classify?explain=true", json=smurf_record).json()["results"]

    assert result["label"] == "dos"
    assert result["reasons"]
    assert all(reason["value"] == smurf_record[reason["feature"]] for reason in result["reasons"])
    assert "reasons" not in api.post("/classify", json=smurf_record).json()["results"][0]


def test_empty_batch_returns_no_results(api):
    assert api.post("/classify", json={"records": []}).json()["results"] == []


@pytest.mark.parametrize("value", ["null", "NaN", "1e999", '"many"', "-1", "[]", "true"])
def test_invalid_value_error_names_the_record_and_column(api, value):
    body = json.dumps([EXAMPLE_RECORD, EXAMPLE_RECORD | {"src_bytes": "?"}]).replace('"?"', value)
    response = api.post("/classify", content=body)

    assert response.status_code == 422
    assert response.headers["content-type"] == "application/problem+json"
    details = response.json()["details"]
    assert (details["record_number"], details["column"]) == (2, "src_bytes")


def test_unknown_category_and_extra_field_produce_warnings(api):
    classification = api.post(
        "/classify", json=EXAMPLE_RECORD | {"service": "quic", "colour": "red"}
    ).json()

    assert len(classification["results"]) == 1
    assert "quic" in str(classification["warnings"])
    assert "colour" in str(classification["warnings"])


@pytest.mark.parametrize(
    ("query", "status"),
    [("model=other", 404), ("version=2", 404), ("detector=forest", 422), ("modle=x", 422)],
)
def test_invalid_query_is_rejected(api, query, status):
    assert api.post(f"/classify?{query}", json=EXAMPLE_RECORD).status_code == status


def test_oversized_or_unsupported_bodies_are_rejected(api):
    chunks = (b" " * 2**20 for _ in range(65))
    assert api.post("/classify", content=chunks).status_code == 413
    oversized_csv = (",".join(map(str, EXAMPLE_RECORD.values())) + "\n") * 100_001
    csv_headers = {"Content-Type": "text/csv"}
    assert api.post("/classify", content=oversized_csv, headers=csv_headers).status_code == 413
    assert api.post("/classify", content="[" * 100_000).status_code in (413, 422)
    assert api.post("/classify", content="x", headers={"Content-Type": "a/b"}).status_code == 415


def test_fast_path_matches_the_fastapi_route(api, create_api_key):
    keys = [create_api_key(scope) for scope in ("ingest", "score", "read")] + ["wrong"]
    arbitrary_values = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4)
    records = st.dictionaries(
        st.sampled_from([*EXAMPLE_RECORD, "extra"]), arbitrary_values, max_size=1
    )
    parameters = st.sampled_from(
        [
            "model=default",
            "model=x",
            "version=1",
            "version=2",
            "version=",
            "explain=yes",
            "explain=2",
            "explain=0",
            "detector=som",
            "detector=svm",
            "detector=SVM",
            "other=1",
        ]
    )
    statuses = set()

    @settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(records, max_size=2), st.lists(parameters, max_size=2), st.sampled_from(keys))
    def compare_paths(changes, query, key):
        body = json.dumps([EXAMPLE_RECORD | change for change in changes]).encode()
        # A chunked body has no Content-Length, so it never takes the fast path.
        fast_response, route_response = (
            api.post(
                f"/classify?{'&'.join(query)}",
                content=content,
                headers={"Authorization": f"Bearer {key}"},
            )
            for content in (body, iter([body]))
        )
        assert get_comparable_parts(fast_response) == get_comparable_parts(route_response)
        statuses.add(fast_response.status_code)

    compare_paths()
    assert statuses >= {200, 401, 403, 422}


def test_missing_feature_error_suggests_training(api):
    record = {name: value for name, value in EXAMPLE_RECORD.items() if name != "srv_count"}
    problem = api.post("/classify", json=record).json()

    assert problem["code"] == "missing_features"
    assert "picket train connections" in problem["detail"]


def test_class_names_that_need_json_escapes_are_valid_score_keys():
    ones = np.ones(1, np.float32)
    classes = ("normal", 'a "quoted" \\ name')
    verdicts = Verdicts(classes, np.int32([1]), np.float32([[0, 2]]), ones, ones < 0, ones)
    assert build_results(verdicts, None)[0].scores == dict(zip(classes, (0, 2), strict=True))


def test_small_requests_complete_while_a_large_batch_is_scored(create_api_key):
    headers = {"Authorization": f"Bearer {create_api_key('score')}"}
    large_body = json.dumps([list(EXAMPLE_RECORD.values())] * 100_000)
    responses = []
    with run_server("serve", "--no-job-worker") as server, httpx.Client(headers=headers) as client:
        url = f"{server.url}/classify?explain=true"
        batch = threading.Thread(
            target=lambda: responses.append(
                httpx.post(url, content=large_body, headers=headers, timeout=120)
            )
        )
        batch.start()
        small_request_count = 0
        while batch.is_alive():
            client.post(url, json=EXAMPLE_RECORD).raise_for_status()
            small_request_count += 1

    assert len(responses[0].json()["results"]) == 100_000
    assert small_request_count > 30


def test_pipelined_responses_are_complete_and_ordered_when_the_connection_closes(create_api_key):
    body = json.dumps(EXAMPLE_RECORD)
    head = f"POST /classify HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {create_api_key()}\r\n"
    requests = [
        f"{head}Content-Length: {len(body)}\r\n\r\n{body}",
        f"{head}Content-Length: 1\r\nConnection: close\r\n\r\n{{",
    ]
    with (
        run_server("serve", "--no-job-worker") as server,
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 30) as connection,
        connection.makefile("rb") as stream,
    ):
        connection.sendall("".join(requests).encode())
        _, first_response, second_response = stream.read().split(b"HTTP/1.1 ")

    assert json.loads(first_response.partition(b"\r\n\r\n")[2])["results"][0]["label"] == "normal"
    assert json.loads(second_response.partition(b"\r\n\r\n")[2])["status"] == 422
