import subprocess
import sys
from pathlib import Path

from tests.processes import run_server
from tests.workloads import create_http_client, generate_history, submit_training

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance"
)


def test_responses_conform_to_the_openapi_document(
    live_model, database, create_api_key, tmp_path, monkeypatch
):
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", str(Path(__file__).with_name("schemathesis_hooks.py")))
    key = create_api_key()
    submit_training(database)
    with (
        run_server("serve", "--no-job-worker") as server,
        create_http_client(server, key) as client,
    ):
        enrolment = {"commands": generate_history().decode().split()}
        client.post("/users/alice/versions", json=enrolment).raise_for_status()
        # DELETE operations run last, because the other routes need the resources.
        for method_option in ("--exclude-method", "--include-method"):
            run = subprocess.run(
                [
                    *(Path(sys.executable).with_name("schemathesis"), "run"),
                    *(f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {key}"),
                    *("--checks", CHECKS, "--phases", "examples,fuzzing", method_option, "DELETE"),
                    *("--max-examples", "10", "--seed", "0", "--suppress-health-check", "all"),
                    # This operation could revoke the key that the test uses.
                    *("--exclude-name", "DELETE /keys/{name}"),
                ],
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            assert run.returncode == 0, run.stdout + run.stderr
