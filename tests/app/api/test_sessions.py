from datetime import timedelta

import pytest

from picket.app.auth import open_session
from picket.app.schemas.access import Caller, Scope

CONSOLE_HEADERS = {"X-Picket-Console": "1"}
SUPPRESSION = {"host": "192.0.2.7"}


@pytest.fixture
def sign_in(api, create_api_key):
    del api.headers["Authorization"]

    def sign_in_with_scope(scope):
        return api.post(
            "/console/session", json={"key": create_api_key(scope)}, headers=CONSOLE_HEADERS
        )

    return sign_in_with_scope


@pytest.mark.both_databases
def test_session_has_the_scope_of_its_key_until_revocation(api, sign_in, cli):
    response = sign_in("triage")

    assert {"HttpOnly", "SameSite=strict"} <= set(response.headers["set-cookie"].split("; "))
    assert api.get("/alerts").status_code == 200
    assert api.get("/keys").status_code == 403
    cli("keys", "revoke", response.json()["name"])
    assert api.get("/alerts").status_code == 401


def test_cross_site_requests_cannot_write_or_sign_in(api, sign_in, create_api_key):
    sign_in("triage")

    assert api.post("/suppressions", json=SUPPRESSION).status_code == 403
    assert api.post("/console/session", json={"key": create_api_key()}).status_code == 403
    assert "access-control-allow-origin" not in api.options("/suppressions").headers
    assert api.post("/suppressions", json=SUPPRESSION, headers=CONSOLE_HEADERS).status_code == 201


def test_sign_out_invalidates_the_token_on_the_server(api, sign_in):
    token = sign_in("read").cookies["picket_session"]
    api.delete("/console/session", headers=CONSOLE_HEADERS)

    assert api.get("/alerts", headers={"Cookie": f"picket_session={token}"}).status_code == 401


def test_expired_session_is_rejected(api, sign_in, database):
    caller = Caller(sign_in("read").json()["name"], Scope.READ)
    api.cookies.clear()
    token = open_session(database, caller, lifetime=timedelta(seconds=-1))
    headers = {"Cookie": f"picket_session={token}"}

    assert api.get("/console/session", headers=headers).json() is None
    assert api.get("/alerts", headers=headers).json()["code"] == "invalid_session"


@pytest.mark.parametrize("scope", ["ingest", "score"])
def test_sign_in_requires_the_read_scope(sign_in, scope):
    response = sign_in(scope)

    assert response.status_code == 403
    assert "set-cookie" not in response.headers
