import json

import pytest

from tests.app.api.responses import get_comparable_parts
from tests.workloads import generate_history, generate_records

JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture
def bodies_by_path(live_model, api):
    """A valid request body for each route that has a fast path."""
    commands = generate_history().decode().split()
    api.post("/users/alice/versions", json={"commands": commands}).raise_for_status()
    api.post("/masquerade/alice", json={"commands": commands[:100]}).raise_for_status()
    (record,) = generate_records(1)
    matrix = {"name": "rows", "shape": [1, 41], "datatype": "FP64", "data": list(record.values())}
    payloads = {
        "/classify": record,
        "/masquerade/alice": {"commands": commands[:100]},
        "/v2/models/default/infer": {"inputs": [matrix]},
    }
    return {path: json.dumps(payload).encode() for path, payload in payloads.items()}


def test_fast_paths_skip_fastapi_and_return_the_same_response(bodies_by_path, api):
    fastapi_stack = api.app.api.middleware_stack
    routed_paths = []

    async def record_path(scope, receive, send):
        routed_paths.append(scope["path"])
        await fastapi_stack(scope, receive, send)

    api.app.api.middleware_stack = record_path
    for path, body in bodies_by_path.items():
        fast_response = api.post(path, content=body, headers=JSON_HEADERS)
        assert path not in routed_paths
        # A chunked body has no Content-Length, so it never takes the fast path.
        route_response = api.post(path, content=iter([body]), headers=JSON_HEADERS)
        assert path in routed_paths
        assert fast_response.headers["x-content-type-options"] == "nosniff"
        assert fast_response.status_code == 200
        assert get_comparable_parts(fast_response) == get_comparable_parts(route_response)


def test_requests_are_counted_under_their_route_template(live_model, api):
    api.post("/classify", content="{")
    api.post("/classify/unknown", content="{")
    api.get("/models/default")

    assert api.app.runtime.monitor.request_recorder.latencies.keys() == {
        ("POST", "/classify", 422),
        ("POST", "unrouted", 404),
        ("GET", "/models/{name}", 200),
    }


@pytest.mark.parametrize("is_chunked", [False, True])
def test_default_body_limit_returns_a_problem_document(api, is_chunked):
    body = b" " * (2**20 + 1)
    response = api.post("/keys", content=iter([body]) if is_chunked else body, headers=JSON_HEADERS)

    assert (response.status_code, response.json()["code"]) == (413, "content_too_large")
