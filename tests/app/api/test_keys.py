import json
from pathlib import Path

import pytest

from tests.processes import wait_until


def build_auth_headers(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.both_databases
def test_key_is_valid_immediately_within_its_scope_until_revoked(api, cli):
    key = cli("keys", "create", "siem", "--scope", "read").stdout.removesuffix("\n")

    assert api.get("/models", headers=build_auth_headers(key)).status_code == 200
    assert api.get("/keys", headers=build_auth_headers(key)).status_code == 403
    cli("keys", "revoke", "siem")
    wait_until(lambda: api.get("/models", headers=build_auth_headers(key)).status_code == 401)


def test_secret_key_is_neither_stored_nor_listed(cli, database_url):
    key = cli("keys", "create", "edge", "--scope", "ingest", "--sensor", "dmz").stdout.strip()
    listing = cli("keys", "list", "--json").stdout

    assert [(entry["name"], entry["sensors"]) for entry in json.loads(listing)["keys"]] == [
        ("edge", ["dmz"])
    ]
    directory = Path(database_url.removeprefix("sqlite:///")).parent
    assert key.encode() not in listing.encode() + b"".join(
        map(Path.read_bytes, directory.iterdir())
    )


def test_invalid_key_operations_return_error_codes(api, cli):
    def get_creation_error(**payload):
        return api.post("/keys", json=payload).json()["code"]

    cli("keys", "create", "a", "--scope", "read")

    assert get_creation_error(name="a", scope="admin") == "key_exists"
    code = get_creation_error(name="b", scope="read", users=["x"])
    assert code == "restriction_requires_ingest_scope"
    assert api.delete("/keys/b").json()["code"] == "key_not_found"
    assert "'a b'" in cli("keys", "create", "a b", "--scope=read", code=1).stderr


def test_authentication_precedes_reading_the_body(api):
    response = api.post("/keys", content="{not json", headers=build_auth_headers("guess"))

    assert response.status_code == 401
    assert response.headers["www-authenticate"] == "Bearer"


def test_error_explains_key_creation_when_no_key_exists(api):
    (admin_key,) = api.get("/keys").json()["keys"]
    api.delete(f"/keys/{admin_key['name']}")

    problem = api.get("/models").json()
    assert problem["code"] == "no_keys"
    assert "picket keys create" in problem["detail"]
    assert api.get("/health/ready").status_code == 200


@pytest.mark.parametrize(
    ("pattern", "user", "is_permitted"),
    [
        ("*@web1", "ubuntu@web1", True),
        ("*@web1", "ubuntu@web10", False),
        ("*@web?", "root@web2", True),
        ("*@web1", "root@WEB1", False),
        ("svc[1]", "svc[1]", True),
        ("svc[1]", "svc1", False),
    ],
)
def test_user_patterns_restrict_an_ingest_key(api, cli, pattern, user, is_permitted):
    key = cli("keys", "create", "host", "--scope", "ingest", "--user", pattern).stdout.strip()
    path = f"/masquerade/{user}/observe"
    response = api.post(path, json={"commands": ["ls"]}, headers=build_auth_headers(key))

    assert response.json()["code"] == ("user_not_found" if is_permitted else "user_not_permitted")
