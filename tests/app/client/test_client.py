import math

import httpx
import pytest

from picket.app.cli.backend import Backend
from picket.app.client import Client
from picket.app.errors import ApiError
from picket.training.core.errors import InputError
from picket.training.data.schema import KDD_SCHEMA, build_example_record


def test_infinite_value_is_sent_and_rejected_by_the_server(live_model):
    record = build_example_record(KDD_SCHEMA) | {"duration": math.inf}
    with Backend().open_client() as client, pytest.raises(ApiError) as error_info:
        client.connections.classify_records([record])

    error = error_info.value
    assert (error.status, error.code, error.details["column"]) == (422, "invalid_value", "duration")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (
            httpx.Response(
                404,
                json={"detail": "a problem document without a code"},
                headers={"Content-Type": "application/problem+json"},
            ),
            (404, "http_error"),
        ),
        (httpx.Response(504, text="a proxy's error page"), (504, "http_error")),
        (httpx.Response(200, text="another service"), (502, "invalid_response")),
    ],
)
def test_unexpected_response_raises_api_error(response, expected):
    transport = httpx.MockTransport(lambda request: response)
    with (
        Client("http://localhost", transport=transport) as client,
        pytest.raises(ApiError) as error_info,
    ):
        client.models.list_models()

    assert (error_info.value.status, error_info.value.code) == expected
    assert error_info.value.details == {}


def test_url_requires_a_scheme():
    with pytest.raises(InputError) as error_info:
        Client("localhost:8000")

    assert error_info.value.code == "invalid_url"


def test_invalid_model_name_is_rejected_before_the_request(database_url):
    with Backend().open_client() as client, pytest.raises(InputError) as error_info:
        client.models.get_model("../keys")

    assert error_info.value.code == "invalid_name"


def test_missing_certificate_file_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(InputError) as error_info:
        Client("https://127.0.0.1")

    assert error_info.value.code == "invalid_certificate"
