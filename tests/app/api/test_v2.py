import gzip
import json

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from picket.app.errors import UnavailableError
from tests.app.api.responses import get_comparable_parts
from tests.processes import run_server
from tests.workloads import create_http_client, generate_records

INFER_PATH = "/v2/models/default/infer"


def build_tensors(batch):
    return [
        {
            "name": name,
            "shape": [len(batch)],
            "datatype": "BYTES" if isinstance(batch[0][name], str) else "FP64",
            "data": [record[name] for record in batch],
        }
        for name in batch[0]
    ]


def extract_outputs(response):
    assert response.status_code == 200, response.text
    return {output["name"]: output["data"] for output in response.json()["outputs"]}


def convert_to_outputs(classify_response):
    rows = [
        {f"score_{name}": score for name, score in result.pop("scores").items()} | result
        for result in classify_response.json()["results"]
    ]
    return {name: [row[name] for row in rows] for name in rows[0]}


def test_triton_client_results_match_classify(live_model, create_api_key):
    key, batch = create_api_key("score"), generate_records(50)
    headers = {"Authorization": f"Bearer {key}"}
    with (
        run_server("serve", "--no-job-worker") as server,
        create_http_client(server, key) as http_client,
        triton.InferenceServerClient(server.url.removeprefix("http://")) as client,
    ):
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.get_server_metadata(headers)["name"] == "picket"
        assert client.is_model_ready("default", "1", headers)
        assert not client.is_model_ready("default", "2", headers)
        metadata = client.get_model_metadata("default", headers=headers)
        expected = convert_to_outputs(http_client.post("/classify", json=batch))
        assert metadata["versions"] == ["1"]
        assert {output["name"] for output in metadata["outputs"]} == expected.keys()

        for binary, version in ((True, ""), (False, "1")):
            inputs = [
                triton.InferInput(tensor["name"], [50], tensor["datatype"]).set_data_from_numpy(
                    np.array(
                        [record[tensor["name"]] for record in batch],
                        object if tensor["datatype"] == "BYTES" else float,
                    ),
                    binary,
                )
                for tensor in metadata["inputs"]
            ]
            result = client.infer("default", inputs, version, request_id="42", headers=headers)
            assert result.get_response()["id"] == "42"
            assert result.as_numpy("label").tolist() == expected["label"]
            assert result.as_numpy("novelty") == pytest.approx(expected["novelty"])

        with pytest.raises(triton.InferenceServerException, match="'other'"):
            client.infer("other", inputs, headers=headers)
        with pytest.raises(triton.InferenceServerException, match=r"\[401\]"):
            client.infer("default", inputs)


@pytest.mark.parametrize("row_count", [1, 400])
def test_all_tensor_layouts_match_classify(live_model, api, row_count):
    batch = generate_records(row_count)
    expected = convert_to_outputs(api.post("/classify?detector=svm", json=batch))
    columns, nested = build_tensors(batch), [list(record.values()) for record in batch]
    matrix = {"name": "records", "shape": [row_count, 41], "datatype": "FP64"}
    for inputs in (
        columns,
        columns[::-1],
        [
            tensor | {"shape": [row_count, 1], "data": [[value] for value in tensor["data"]]}
            for tensor in columns
        ],
        [matrix | {"data": nested}],
        [matrix | {"data": [value for row in nested for value in row]}],
    ):
        payload = {"inputs": inputs, "parameters": {"detector": "svm"}}
        assert extract_outputs(api.post(INFER_PATH, json=payload)) == expected


def test_response_has_only_the_requested_outputs_and_the_warnings(live_model, api):
    inputs = build_tensors([generate_records(1)[0] | {"service": "gemini"}])
    response = api.post(INFER_PATH, json={"inputs": inputs, "outputs": [{"name": "attack"}]})
    assert list(extract_outputs(response)) == ["attack"]
    assert "gemini" in response.json()["parameters"]["warnings"]
    error_response = api.post(INFER_PATH, json={"inputs": inputs, "outputs": [{"name": "x"}]})
    assert (error_response.json()["code"], error_response.json()["details"]) == (
        "unknown_output",
        {"output": "x"},
    )


@pytest.mark.parametrize(
    ("overrides", "status", "code"),
    [
        ({"data": [1]}, 422, "shape_mismatch"),
        ({"shape": [2, 2]}, 422, "shape_mismatch"),
        ({"shape": [10**6]}, 413, "too_many_records"),
        ({"data": [[1, 2], []]}, 422, "invalid_tensor_data"),
        ({"data": [0, "soon"]}, 422, "invalid_value"),
        ({"data": [0, {}]}, 422, "invalid_tensor_data"),
        ({"name": "src_bytes"}, 422, "duplicate_input"),
        ({"name": "other"}, 422, "missing_features"),
        ({"datatype": "FP128"}, 422, "invalid_inference_request"),
        ({"parameters": {"binary_data_size": 16}}, 422, "shape_mismatch"),
    ],
)
def test_invalid_tensor_returns_its_error_code(live_model, api, overrides, status, code):
    first, *others = build_tensors(generate_records(2))
    response = api.post(INFER_PATH, json={"inputs": [first | overrides, *others]})
    assert response.status_code == status
    assert response.json()["code"] == code
    assert response.json()["error"] == response.json()["detail"]


def test_matrix_value_count_must_match_its_shape(live_model, api):
    matrix = {"name": "records", "datatype": "FP64", "data": list(generate_records(1)[0].values())}
    incomplete_response = api.post(INFER_PATH, json={"inputs": [matrix | {"shape": [2, 41]}]})
    details = incomplete_response.json()["details"]
    assert (details["value_count"], details["expected_shape"]) == (41, [2, 41])
    empty_response = api.post(
        INFER_PATH, json={"inputs": [matrix | {"shape": [0, 41], "data": []}]}
    )
    assert extract_outputs(empty_response)["label"] == []


def test_compressed_request_is_rejected(live_model, api):
    body = gzip.compress(json.dumps({"inputs": build_tensors(generate_records(1))}).encode())
    response = api.post(INFER_PATH, content=body, headers={"Content-Encoding": "gzip"})
    assert (response.status_code, response.json()["code"]) == (415, "unsupported_encoding")


def test_metadata_is_served_during_a_database_outage(live_model, api, monkeypatch):
    def raise_unavailable():
        raise UnavailableError("the registry cannot be used")

    expected = api.get("/v2/models/default").json()
    monkeypatch.setattr(api.app.runtime.database, "begin_read", raise_unavailable)
    assert api.get("/v2/models/default").json() == expected


TENSOR_VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
TENSOR_OVERRIDES = st.fixed_dictionaries(
    {},
    optional={
        "shape": st.lists(st.integers(-1, 3), max_size=3),
        "datatype": st.sampled_from(["BOOL", "BYTES", "FP16", "UINT64"]),
        "data": st.recursive(
            TENSOR_VALUES, lambda inner: st.lists(inner, max_size=3), max_leaves=4
        ),
        "parameters": st.fixed_dictionaries({"binary_data_size": st.integers(0, 12)}),
    },
)


@settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(overrides=TENSOR_OVERRIDES, is_only_input=st.booleans(), binary=st.binary(max_size=12))
def test_fast_path_matches_the_fastapi_route(live_model, api, overrides, is_only_input, binary):
    first, *others = build_tensors(generate_records(2))
    body = json.dumps({"inputs": [first | overrides, *([] if is_only_input else others)]}).encode()
    # A chunked body has no Content-Length, so it never takes the fast path.
    fast_response = api.post(INFER_PATH, content=body)
    route_response = api.post(INFER_PATH, content=iter([body]))
    assert get_comparable_parts(fast_response) == get_comparable_parts(route_response)
    headers = {"Inference-Header-Content-Length": str(len(body))}
    binary_response = api.post(INFER_PATH, content=body + binary, headers=headers)
    assert {fast_response.status_code, binary_response.status_code} <= {200, 422}


def test_bytes_tensors_may_contain_numbers_as_text(live_model, api):
    batch = generate_records(3)
    expected = convert_to_outputs(api.post("/classify", json=batch))
    text_batch = [{name: str(value) for name, value in record.items()} for record in batch]
    values = [value for record in text_batch for value in record.values()]
    matrix = {"name": "records", "shape": [3, 41], "datatype": "BYTES"}
    for inputs in ([matrix | {"data": values}], build_tensors(text_batch)):
        assert extract_outputs(api.post(INFER_PATH, json={"inputs": inputs})) == expected

    binary_data = b"".join(len(value).to_bytes(4, "little") + value.encode() for value in values)
    binary_matrix = matrix | {"parameters": {"binary_data_size": len(binary_data)}}
    envelope = json.dumps({"inputs": [binary_matrix]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(envelope))}
    response = api.post(INFER_PATH, content=envelope + binary_data, headers=headers)
    assert extract_outputs(response) == expected

    response = api.post(INFER_PATH, json={"inputs": [matrix | {"data": ["soon", *values[1:]]}]})
    assert (response.status_code, response.json()["details"]["column"]) == (422, "duration")
