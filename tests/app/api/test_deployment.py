"""Behaviour that depends on the deployment: proxies, containers and outages."""

import json
import os
import re
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import update

from picket.app.db.tables import AuditRow, get_utc_now
from picket.app.errors import UnavailableError
from tests.processes import PICKET_EXECUTABLE, find_free_port, run_server, wait_until

DOCKERFILE_PATH = Path(__file__).parents[3] / "Dockerfile"
CONSOLE_HEADERS = {"X-Picket-Console": "1"}


def test_only_an_admin_sees_the_database_address_during_an_outage(api, create_api_key, monkeypatch):
    def raise_unavailable():
        raise UnavailableError("connection to server at db.example, port 5433 failed")

    ingest_key, read_key = create_api_key("ingest"), create_api_key("read")
    api.app.runtime.keys.refresh_keys()
    monkeypatch.setattr(api.app.runtime.database, "begin_read", raise_unavailable)
    responses = [
        api.get("/models", headers={"Authorization": "Bearer invalid"}),
        api.get("/models", headers={"Authorization": f"Bearer {read_key}"}),
        api.post(
            "/ingest?model=x", content="x\n", headers={"Authorization": f"Bearer {ingest_key}"}
        ),
        api.post("/console/session", json={"key": "invalid"}, headers=CONSOLE_HEADERS),
        api.get("/console/session"),
    ]

    for response in responses:
        assert (response.status_code, response.json()["code"]) == (503, "unavailable")
        assert not re.search("db.example|5433", response.text)
    assert "db.example" in api.get("/models").json()["detail"]


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [
        ({"X-Forwarded-Proto": "https"}, True),
        ({"Origin": "https://picket.example"}, True),
        ({"Origin": "http://picket.example"}, False),
        ({}, False),
    ],
)
def test_cookie_is_secure_behind_an_untrusted_tls_proxy(api, create_api_key, headers, is_secure):
    payload = {"key": create_api_key("read")}
    response = api.post("/console/session", json=payload, headers=CONSOLE_HEADERS | headers)

    assert ("Secure" in response.headers["set-cookie"].split("; ")) == is_secure


def test_container_health_check_ignores_the_proxy_variables(database_url):
    _, *arguments = json.loads(re.search(r'CMD (\["python".*\])', DOCKERFILE_PATH.read_text())[1])
    with run_server("serve", "--no-job-worker") as server, socket.socket() as closed_proxy:
        closed_proxy.bind(("127.0.0.1", 0))
        proxy_url = f"http://127.0.0.1:{closed_proxy.getsockname()[1]}"
        arguments = [
            argument.replace("http://127.0.0.1:8000", server.url) for argument in arguments
        ]
        assert server.url in arguments[-1]
        result = subprocess.run([sys.executable, *arguments], env={"http_proxy": proxy_url})

    assert result.returncode == 0


def test_webhook_url_without_a_secret_fails_with_no_traceback(database_url):
    port = find_free_port()
    result = subprocess.run(
        [PICKET_EXECUTABLE, "serve", "--no-job-worker", "--port", str(port)],
        env=os.environ | {"PICKET_WEBHOOK_URL": f"http://127.0.0.1:{port}/hook"},
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert result.returncode == 1
    assert "PICKET_WEBHOOK_SECRET" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_server_deletes_expired_audit_entries(database, create_api_key, request):
    create_api_key("read")
    with database.begin_write() as session:
        session.execute(update(AuditRow).values(at=get_utc_now() - timedelta(days=1000)))
    api = request.getfixturevalue("api")

    wait_until(lambda: [row["detail"] for row in api.get("/audit").json()["entries"]] == ["admin"])
