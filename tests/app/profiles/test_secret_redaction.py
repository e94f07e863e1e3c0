"""Secrets submitted through any input must not appear in any output or stored file."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from picket.app.client import Client
from picket.app.errors import ApiError
from picket.training.commands.histories import History
from tests.processes import run_server, wait_until

LINES_WITH_SECRET_ARGUMENTS = [
    "mysql -u root -pargsecret",
    "PGPASSWORD=argsecret psql",
    "sudo -p argsecret curl --user=me:argsecret https://example.org/argsecret",
    "psql <<EOF\nargsecret\nEOF",
    "echo 'first line\nargsecret'",
] * 4
SECRETS_TYPED_AS_COMMANDS = ["promptsecret"] * 4 + ["Tr0ub&promptsecret"]


def format_audit_log(names, first_serial=0):
    return "".join(
        f"type=SYSCALL msg=audit(1700000000.000:{serial}): syscall=59 auid=1000 uid=0\n"
        f'type=EXECVE msg=audit(1700000000.000:{serial}): argc=3 a0="{name}" a1="-pargsecret" '
        f"a2={b'a argsecret'.hex().upper()}\n"
        for serial, name in enumerate(names, first_serial)
    )


@contextmanager
def run_webhook_receiver():
    """Yield the URL of a local HTTP server and the list of request bodies that it receives."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def test_secrets_appear_in_no_output_or_stored_file(
    cli, create_api_key, sample_commands, evaluation_commands, intrusion, tmp_path
):
    lines = [*LINES_WITH_SECRET_ARGUMENTS, *SECRETS_TYPED_AS_COMMANDS, *sample_commands["alice"][0]]
    input_directory = tmp_path / "inputs"
    input_directory.mkdir()
    history, log = input_directory / "history", input_directory / "audit.log"
    history.write_text("\n".join(lines))
    log.write_text(format_audit_log(sample_commands["alice"][0]))
    key, outputs = create_api_key(), {}
    outputs["cli"] = [
        cli("train", "commands", history, "--user", "local", "--flags", "--json"),
        cli("train", "commands", history, "--user", "short", "--first", 30, code=1),
        cli("train", "commands", log, "--host", "web1", "--flags"),
    ]
    with run_webhook_receiver() as (webhook_url, webhook_bodies):
        settings = {
            "PICKET_WEBHOOK_URL": webhook_url,
            "PICKET_WEBHOOK_SECRET": "s" * 32,
            "PICKET_JOB_PRIORITY": "normal",
        }
        with run_server("serve", env=settings) as server:
            server_options = ("--url", server.url, "--key", key)
            with httpx.Client(
                base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=120
            ) as http:
                outputs["responses"] = call_all_routes(http, lines, evaluation_commands, intrusion)
            log.write_text(format_audit_log(intrusion + evaluation_commands[:10], 10_000))
            state_options = ("--state", tmp_path / "follow")
            outputs["cli"] += [
                cli(
                    "follow",
                    log,
                    "--once",
                    "--flags",
                    "--host",
                    "web1",
                    *state_options,
                    *server_options,
                ),
                cli("users", "show", "alice", *server_options),
            ]
            wait_until(lambda: len({json.loads(body)["user"] for body in webhook_bodies}) == 2)
            outputs["files"] = read_stored_files(tmp_path, input_directory)
            outputs["log"], outputs["webhooks"] = server.read_log(), webhook_bodies
    outputs["files after stopping"] = read_stored_files(tmp_path, input_directory)
    for output_name, content in outputs.items():
        for secret in ("argsecret", "promptsecret", "Tr0ub"):
            assert secret not in repr(content), output_name
            assert secret.encode().hex() not in repr(content).lower(), output_name
    # Positive control: the outputs do contain the non-secret commands.
    assert b"mysql -p -u" in outputs["files"]
    assert "implant" in repr(outputs["webhooks"])


def call_all_routes(http, lines, evaluation_commands, intrusion):
    """Return the body of every response, including error responses."""
    secret_lines = [*LINES_WITH_SECRET_ARGUMENTS[:5], *SECRETS_TYPED_AS_COMMANDS]
    response_bodies = []

    def send_request(status, method, path, **options):
        response = http.request(method, path, **options)
        assert response.status_code == status, response.text
        response_bodies.append(response.content)
        return response

    send_request(201, "POST", "/users/alice/versions", json={"commands": lines})
    upload = send_request(
        201, "POST", "/datasets?kind=commands&user=job", content="\n".join(lines)
    ).json()
    job = send_request(
        202, "POST", "/jobs", json={"kind": "train-commands", "datasets": [upload["id"]]}
    )
    # Learned blocks, a flagged block and an incomplete block. The second request is a retry.
    commands = [
        *secret_lines,
        *evaluation_commands[:989],
        *secret_lines,
        *intrusion[:89],
        *secret_lines,
    ]
    for _ in range(2):
        payload = {"commands": commands, "id": "argsecret"}
        response = send_request(200, "POST", "/masquerade/alice/observe", json=payload).json()
    assert response["blocks"][-1]["masquerade"]
    assert response["blocks"][-1]["learned"] > 0
    send_request(
        409, "POST", "/masquerade/alice/observe", json={"commands": secret_lines, "id": "argsecret"}
    )
    send_request(422, "POST", "/masquerade/alice", json={"commands": secret_lines})
    send_request(
        422,
        "POST",
        "/masquerade/alice",
        json={"commands": [secret_lines], "source": secret_lines[0]},
    )
    send_request(404, "POST", "/masquerade/nobody", json={"commands": secret_lines})
    send_request(422, "POST", "/users/short/versions", json={"commands": secret_lines})
    send_request(422, "POST", "/datasets?kind=commands", content="\n".join(lines))
    job_path = f"/jobs/{job.json()['id']}"
    wait_until(
        lambda: send_request(200, "GET", job_path).json()["status"] not in ("queued", "running")
    )
    for user in ("alice", "local", "job", "1000@web1"):
        for suffix in ("", "/export", "/blocks"):
            send_request(200, "GET", f"/users/{user}{suffix}")
    for path in ("/alerts", "/alerts/export?format=csv", "/alerts/export?format=json", "/metrics"):
        send_request(200, "GET", path)
    return response_bodies


def read_stored_files(directory, input_directory):
    files = [
        file
        for file in directory.rglob("*")
        if file.is_file() and input_directory not in file.parents
    ]
    return b"".join(file.read_bytes() for file in files)


def test_client_sends_no_arguments():
    request_bodies = []

    def record_request(request):
        request_bodies.append(request.content)
        return httpx.Response(503)

    with Client("http://localhost", transport=httpx.MockTransport(record_request)) as client:
        for method in (client.users.score_block, client.users.observe_commands):
            with pytest.raises(ApiError):
                method("alice", [*LINES_WITH_SECRET_ARGUMENTS, "cat argsecret | wc"])
        with pytest.raises(ApiError):
            client.users.enrol_users({"alice": History(LINES_WITH_SECRET_ARGUMENTS)})
    assert all(b"mysql" in body and b"argsecret" not in body for body in request_bodies)
