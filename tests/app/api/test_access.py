import re
import ssl
import stat
import subprocess

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from picket.app.schemas.access import GRANTED_SCOPES, Scope
from tests.processes import run_server, wait_until
from tests.workloads import create_http_client

PUBLIC_OPERATIONS = r"GET (/v2)?/health/(live|ready)"
SCOPE_BY_OPERATION = {
    r"POST /ingest(/gaps)?|POST /masquerade/\{user\}/observe": Scope.INGEST,
    r"POST /classify|POST /masquerade/\{user\}|\w+ /v2.*": Scope.SCORE,
    r"GET (/keys|/audit|/(models|users)/.*/export)": Scope.ADMIN,
    r"GET .*": Scope.READ,
    r"\w+ /(alerts|suppressions).*": Scope.TRIAGE,
    r".*": Scope.ADMIN,
}
"""The first matching pattern applies, so a new route defaults to the strictest scope."""


def iterate_operations(api):
    for template, methods in api.get("/openapi.json").json()["paths"].items():
        for method in map(str.upper, methods):
            yield f"{method} {template}", method, re.sub(r"\{.*?\}", "1", template)


def test_every_route_except_health_requires_a_key_with_its_scope(api, create_api_key):
    keys = {scope: create_api_key(scope) for scope in Scope} | {None: "", "unknown": "picket_0"}
    actual, expected = {}, {}
    for operation, method, path in iterate_operations(api):
        required_scope = next(
            SCOPE_BY_OPERATION[pattern]
            for pattern in SCOPE_BY_OPERATION
            if re.fullmatch(pattern, operation)
        )
        for scope, key in keys.items():
            headers = {"Authorization": f"Bearer {key}".strip()}
            status = api.request(method, path, headers=headers).status_code
            actual[operation, scope] = status if status in (401, 403) else "authorised"
            if re.fullmatch(PUBLIC_OPERATIONS, operation) or required_scope in GRANTED_SCOPES.get(
                scope, ()
            ):
                expected[operation, scope] = "authorised"
            else:
                expected[operation, scope] = 403 if scope in GRANTED_SCOPES else 401
    assert len(actual) > 40 * len(keys)
    assert actual == expected


def test_every_api_route_is_in_the_openapi_document(api):
    documented = {operation for operation, _, _ in iterate_operations(api)}
    routed = {
        f"{method} {route.path_format}"
        for route in iter_route_contexts(api.app.api.routes)
        for method in route.methods or ["GET"]
    }
    pages = r"\w+ (/|/console.*|/docs.*|/openapi.json)"
    assert {operation for operation in routed if not re.fullmatch(pages, operation)} == documented


def test_sqlite_files_are_accessible_only_to_their_owner(api, tmp_path):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("registry*")}
    assert modes == {f"registry.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm")}


def test_server_uses_tls_and_rejects_a_key_revoked_by_another_process(cli, tmp_path):
    certificate, private_key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=picket -days 1 -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), names, "-keyout", private_key, "-out", certificate], check=True
    )
    key = cli("keys", "create", "siem", "--scope", "read").stdout.strip()
    tls = ("--tls-cert", certificate, "--tls-key", private_key)
    missing_key_result = cli("serve", "--workers", "2", *tls[:2], code=1)
    assert "--tls-key" in missing_key_result.stderr
    tls_context = ssl.create_default_context(cafile=certificate)
    with (
        run_server("serve", "--no-job-worker", *tls, scheme="https") as server,
        create_http_client(server, key, verify=tls_context) as client,
    ):
        assert client.get("/models").status_code == 200
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https", "http"))
        untrusted_result = cli("models", "list", "--url", server.url, "--key", key, code=1)
        assert "CERTIFICATE_VERIFY_FAILED" in untrusted_result.stderr
        cli("keys", "revoke", "siem")
        wait_until(lambda: client.get("/models").status_code == 401, timeout=2)
