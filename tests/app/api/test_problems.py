import json

from picket.app.api.problems import build_error_response
from picket.training.core.errors import InputError

REQUEST_SCOPE = {"path": "/classify", "state": {}}


def test_form_encoded_body_is_rejected_with_the_expected_content_type(api):
    problem = api.post("/keys", data={"name": "a"}).json()

    assert (problem["status"], problem["code"]) == (415, "unsupported_media_type")
    assert "application/json" in problem["detail"]


def test_validation_error_names_the_field_but_not_its_value(api):
    response = api.post("/keys", json={"name": "a", "scope": "s3cret"})
    problem = response.json()

    assert (problem["status"], problem["type"]) == (422, "about:blank")
    assert (problem["code"], problem["details"]) == ("invalid_request", {"fields": ["body.scope"]})
    assert "s3cret" not in response.text


def test_job_without_a_kind_error_names_the_field(api):
    assert "'kind'" in api.post("/jobs", json={}).json()["detail"]


def test_routing_errors_have_codes(api):
    assert api.get("/unknown").json()["code"] == "not_found"
    assert api.put("/keys").json()["code"] == "method_not_allowed"


def test_lone_surrogates_and_nan_produce_valid_json():
    error = InputError("invalid \ud800", column="\ud800", value=float("nan"))
    problem = json.loads(build_error_response(REQUEST_SCOPE, error).body)

    assert problem["detail"] == "invalid \\ud800"
    assert problem["details"] == {"column": "\ud800", "value": "NaN"}


def test_missing_window_features_error_refers_to_ingest():
    error = InputError("features are missing", code="missing_window_features")

    assert "/ingest" in json.loads(build_error_response(REQUEST_SCOPE, error).body)["detail"]
