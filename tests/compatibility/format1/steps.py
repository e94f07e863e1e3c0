"""Executes the steps of a compatibility scenario, for both the generator and the tests.

A step is a JSON object with one of these keys:

- `request`: "METHOD PATH", with an optional `json` body, `input` or `export` file, and `key` name.
- `command`: arguments of `picket`, in which `{directory}` and `{exports}` are substituted.
- `run_jobs`: the ids of queued jobs to run with `picket worker`.
- `follow`: the name of a log to resume shipping from its stored state file, and `options`.

`fields` restricts the result to these dotted paths. `clock` is the Unix time at which the step
was recorded, if its result depends on that. `expected` is the result of the released code.
"""

import gzip
import hashlib
import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parent
SENSOR_DATE = "2026-01-05"
"""The date of the synthetic Zeek logs. Every other timestamp comes from the server's clock."""
JOB_TIMEOUT_SECONDS = 180
PROSE_KEYS = frozenset(
    {
        "cause",
        "description",
        "detail",
        "grown",
        "log",
        "message",
        "notes",
        "reason",
        "rule",
        "stage",
        "summary",
        "title",
        "warnings",
    }
)
TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d")


def read_input(name):
    return gzip.decompress((FIXTURE_DIRECTORY / "inputs" / f"{name}.gz").read_bytes())


def get_state_path(state_directory, log_path):
    """Return the path at which format 1 stores the `follow` state of `log_path`."""
    return state_directory / f"{hashlib.sha256(os.fsencode(log_path)).hexdigest()[:16]}.json"


def normalise_result(value):
    """Remove prose and mask the timestamps that depend on the server's clock."""
    if isinstance(value, dict):
        return {key: normalise_result(item) for key, item in value.items() if key not in PROSE_KEYS}
    if isinstance(value, list):
        return [normalise_result(item) for item in value]
    if isinstance(value, str) and TIMESTAMP_PATTERN.match(value):
        return value if value.startswith(SENSOR_DATE) else "<timestamp>"
    return value


@dataclass
class StepRunner:
    client: object
    """An httpx client for the service."""
    run_command: Callable[..., str]
    """Runs `picket` on the service's registry and returns its standard output."""
    executable: str
    api_keys: dict[str, str]
    directory: Path

    def run_step(self, step):
        """Execute `step` and return its normalised result."""
        if "request" in step:
            result = self.send_request(step)
        elif "command" in step:
            result = self._run_cli(step)
        elif "run_jobs" in step:
            result = self._run_jobs(step["run_jobs"])
        else:
            result = self._resume_follow(step["follow"], step["options"])
        if "fields" in step:
            result = {path: reduce(getitem, path.split("."), result) for path in step["fields"]}
        return normalise_result(result)

    def send_request(self, step):
        method, path = step["request"].split()
        headers = {"Authorization": f"Bearer {self.api_keys[step.get('key', 'admin')]}"}
        content = None
        if "input" in step:
            content = read_input(step["input"])
        elif "export" in step:
            content = (FIXTURE_DIRECTORY / "exports" / step["export"]).read_bytes()
        response = self.client.request(
            method, path, headers=headers, content=content, json=step.get("json")
        )
        has_body = response.is_success and response.content
        return {"status": response.status_code, "body": response.json() if has_body else None}

    def _run_cli(self, step):
        if "input" in step:
            (self.directory / step["input"]).write_bytes(read_input(step["input"]))
        arguments = [
            argument.format(directory=self.directory, exports=FIXTURE_DIRECTORY / "exports")
            for argument in step["command"].split()
        ]
        output = self.run_command(*arguments)
        if "--json" not in arguments:
            return None
        try:
            return json.loads(output)
        except json.JSONDecodeError:
            return [json.loads(line) for line in output.splitlines()]

    def _run_jobs(self, job_ids):
        deadline = time.monotonic() + JOB_TIMEOUT_SECONDS
        with subprocess.Popen([self.executable, "worker"]) as worker:
            try:
                while True:
                    jobs = [
                        self.send_request({"request": f"GET /jobs/{job_id}"})["body"]
                        for job_id in job_ids
                    ]
                    if all(job["finished_at"] for job in jobs):
                        return [{"status": job["status"], "error": job["error"]} for job in jobs]
                    assert time.monotonic() < deadline, f"jobs {job_ids} timed out"
                    time.sleep(0.2)
            finally:
                worker.terminate()

    def _resume_follow(self, name, options):
        """Ship the log `name` and its rotated file, and return the resulting state."""
        log_path = self.directory / name
        log_path.write_bytes(read_input(f"follow-{name}"))
        log_path.with_name(f"{name}.1").write_bytes(read_input(f"follow-{name}.1"))
        state_path = get_state_path(self.directory / "state", log_path)
        state_path.parent.mkdir(exist_ok=True)
        state_path.write_bytes((FIXTURE_DIRECTORY / "follow" / f"{name}.json").read_bytes())
        self.run_command(
            "follow", log_path, "--once", "--state", state_path.parent, *options.split()
        )
        return json.loads(state_path.read_bytes())
