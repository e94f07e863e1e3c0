import json
import shlex

import httpx
import numpy as np
import pytest

from picket.app.registry.models import unpack_model
from picket.training.data.sources import Source
from picket.training.datasets.office import ATTACK_LABELS
from picket.training.loading.tables import read_table
from tests.processes import run_server


@pytest.fixture(scope="module")
def demo_server():
    with run_server("demo") as server:
        yield server


@pytest.fixture(scope="module")
def demo_client(demo_server):
    with httpx.Client(base_url=demo_server.url, timeout=60) as client:
        yield client


def test_printed_curl_command_scores_a_record(demo_server):
    output = demo_server.read_log()
    (command,) = [line for line in output.splitlines() if line.startswith("curl")]
    _, url, _, header, _, body = shlex.split(command)

    response = httpx.post(url, content=body, headers=[header.split(": ")])

    assert response.json()["results"][0]["label"] == "normal"
    assert f"{demo_server.url}/docs" in output


def test_every_resource_is_seeded_and_models_are_marked_synthetic(demo_client):
    models = demo_client.get("/models").json()["models"]
    alerts = demo_client.get("/alerts").json()["alerts"]

    assert [version["synthetic"] for model in models for version in model["versions"]] == [True] * 2
    assert {alert["kind"] for alert in alerts} == {"connection", "masquerade"}
    assert {alert["label"] for alert in alerts} >= set(ATTACK_LABELS)
    assert demo_client.get("/hosts").json()["hosts"]
    assert demo_client.get("/users").json()["users"]
    assert demo_client.get("/overview").json()["verdicts"]


@pytest.mark.parametrize(
    "headers", [{"Host": "example.org"}, {"Origin": "http://example.org"}, {"Origin": "null"}]
)
def test_foreign_host_or_origin_is_forbidden(demo_client, headers):
    assert demo_client.get("/models", headers=headers).status_code == 403


def test_synthetic_model_is_accurate_on_kdd_test_data(demo_client, public_data):
    model = unpack_model(demo_client.get("/models/default/versions/1/export").content)
    source = Source.from_path(public_data / "kdd99" / "corrected.gz")
    table = read_table(source, model.schema, labelled=True)

    assert np.mean((model.score_table(table).labels > 0) == (table.labels.codes > 0)) >= 0.85


def build_example(schema, schemas):
    """Return the value that Swagger UI shows: the declared example, or one built by property."""
    if "$ref" in schema:
        return build_example(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    if "examples" in schema:
        return schema["examples"][0]
    if "properties" in schema:
        return {name: build_example(field, schemas) for name, field in schema["properties"].items()}
    return schema["default"] if "default" in schema else schema["enum"][0]


def generate_example_requests(document):
    """Yield httpx's request arguments for each example in an OpenAPI document."""
    schemas = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            values = {
                parameter["name"]: build_example(parameter["schema"], schemas)
                for parameter in operation.get("parameters", [])
                if parameter["required"] or parameter["schema"].get("examples")
            }
            query = {name: value for name, value in values.items() if f"{{{name}}}" not in path}
            request = {"method": method, "url": path.format(**values), "params": query}
            if "requestBody" not in operation:
                yield request
                continue
            for media_type, content in operation["requestBody"]["content"].items():
                if content["schema"].get("format") == "binary" and "example" not in content:
                    continue
                bodies = [example["value"] for example in content.get("examples", {}).values()] or [
                    content.get("example") or build_example(content["schema"], schemas)
                ]
                for body in bodies:
                    text = body if isinstance(body, str) else json.dumps(body)
                    yield request | {"content": text, "headers": {"Content-Type": media_type}}


def test_every_openapi_example_is_accepted(demo_client):
    document = demo_client.get("/openapi.json").json()
    # DELETE requests would remove the resources that other examples refer to.
    requests = [
        request for request in generate_example_requests(document) if request["method"] != "delete"
    ]
    error_codes = {
        (request["method"], request["url"]): response.json()["code"]
        for request in requests
        if (response := demo_client.request(**request)).is_error
    }

    assert len(requests) > 40
    assert error_codes == {
        ("post", "/models/default/rollback"): "no_previous_version",
        ("post", "/users/alice/rollback"): "no_previous_version",
    }
