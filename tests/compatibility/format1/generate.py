"""Generates the format 1 fixtures and records the results that commit 4d01a65 gives for them.

    python -m tests.compatibility.format1.generate PATH/TO/4d01a65/.venv/bin/picket

The fixtures stand for data that users have stored, so do not regenerate them to make a test
pass. The released code is driven only through its CLI and HTTP API. The synthetic records come
from its sample generators, which run in its own interpreter.
"""

import gzip
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import httpx

from tests.compatibility.format1.steps import (
    FIXTURE_DIRECTORY,
    StepRunner,
    get_state_path,
    read_input,
)

METHODS = [
    "default",
    *(
        f"{classes}-class-{model}"
        for classes in ("one", "two")
        for model in ("svm-binary", "svm-counts", "nb-bernoulli", "nb-multinomial")
    ),
]
INTRUDER_COMMANDS = ["id", "whoami", "uname", "cat", "wget", "chmod", "nmap", "tar", "ss", "zq-x"]
INTRUSION = [*INTRUDER_COMMANDS * 24, "zq-rare"]
"""Two blocks and part of a third. The last name is rare, so it is stored as a hash."""
AUDIT_USER = "1000@sensor"
FOLLOW_OPTIONS = {
    "conn.log": "--model zeek --sensor branch",
    "audit.log": "--host sensor --sensor branch",
}
SAMPLE_SCRIPT = """
import json
from training.data.sample import sample_connections, sample_file
from training.data.traffic.sample import Episode, sample_log
from training.masquerade.sample import sample_histories

def generate_records(row_count, seed):
    table = sample_connections(row_count, seed)
    names = table.schema.names
    return [{n: table.value(row, i) for i, n in enumerate(names)} for row in range(row_count)]

attacks = [Episode("scan", 300, 0.05), Episode("sweep", 120, 0.2), Episode("half-open", 100, 0.1),
           Episode("scan", 600, 0.42), Episode("flood", 200, 0.8)]
print(json.dumps({
    "labelled": sample_file(1200).decode(),
    "upload": sample_file(500, 1).decode(),
    "records": generate_records(240, 2),
    "baseline": sample_log(2000).decode(),
    "office": sample_log(700, 1, attacks).decode(),
    "branch": sample_log(200, 2, [Episode("scan", 500, 0.1)]).decode(),
    "rotated": sample_log(20, 3, [Episode("sweep", 150, 0.1)]).decode(),
    "probe": sample_log(25, 4, [Episode("scan", 25, 0.5)]).decode(),
    "histories": sample_histories(commands=3000),
}))
"""


def write_input(name, text):
    content = gzip.compress(text.encode(), mtime=0)
    (FIXTURE_DIRECTORY / "inputs" / f"{name}.gz").write_bytes(content)


def format_audit_records(commands, first_serial, login_uid=1000):
    return "".join(
        f"type=SYSCALL msg=audit(1767600000.000:{serial}): syscall=59 auid={login_uid}\n"
        f'type=EXECVE msg=audit(1767600000.000:{serial}): argc=1 a0="{command}"\n'
        for serial, command in enumerate(commands, first_serial)
    )


def format_flows(records, first_index):
    """Return JSON lines in which every second record has addresses."""
    addresses = {"src_ip": "192.0.2.9", "dst_ip": "10.0.0.80", "dst_port": 80}
    return "".join(
        json.dumps(record | (addresses if index % 2 else {})) + "\n"
        for index, record in enumerate(records, first_index)
    )


def write_inputs(samples):
    """Write the inputs that the scenarios send, and return the parts of the followed logs."""
    office = samples["office"].splitlines(keepends=True)
    write_input("office-1.log", "".join(office[:1250]))
    write_input("office-2.log", "".join(office[1250:]))
    write_input("probe.log", samples["probe"])
    write_input("records.json", json.dumps(samples["records"][:30]))
    write_input("flows-1.jsonl", format_flows(samples["records"][:120], 0))
    write_input("flows-2.jsonl", format_flows(samples["records"][120:], 120))

    branch = samples["branch"].splitlines(keepends=True)
    commands = samples["histories"]["dave"][1500:]
    prefix = "msg=audit(1767600000.000:"
    # The first part ends within three events, which sets every field of an open event.
    open_events = (
        f"type=SYSCALL {prefix}901): syscall=59 auid=1000\n"
        f'type=EXECVE {prefix}902): argc=1 a0="helm"\n'
        f"type=SYSCALL {prefix}903): syscall=59 auid=1000\n"
        f'type=EXECVE {prefix}903): argc=1 a0_len=16 a0[0]="/usr/bin/kub"\n'
    )
    event_ends = (
        f'type=EXECVE {prefix}901): argc=1 a0="terraform"\n'
        f"type=SYSCALL {prefix}902): syscall=59 auid=1000\n"
        f'type=EXECVE {prefix}903): a0[1]="ectl"\n'
    )
    parts = {
        "conn.log": ["".join(branch[:250]), "".join(branch[250:450]), "".join(branch[450:])],
        "audit.log": [
            format_audit_records(commands[:40], 100)
            + format_audit_records(["cron"], 900, login_uid=4294967295)
            + open_events,
            format_audit_records(commands[40:70], 1000),
            event_ends + format_audit_records(commands[70:130], 2000),
        ],
    }
    write_input("follow-conn.log.1", samples["rotated"])
    write_input("follow-audit.log.1", format_audit_records(commands[200:220], 1))
    for name, log_parts in parts.items():
        write_input(f"follow-{name}", "".join(log_parts))
    return parts


def run_picket(*arguments):
    command = [sys.argv[1], *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def run_service(directory, api_keys):
    """Serve `directory`/registry.db with the released code, and yield a `StepRunner` for it."""
    os.environ["PICKET_DATABASE_URL"] = f"sqlite:///{directory}/registry.db"
    if not api_keys:
        api_keys["admin"] = run_picket("keys", "create", "admin", "--scope", "admin").strip()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.argv[1], "serve", "--port", str(port), "--workers", "1", "--no-job-worker"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        try:
            while server.poll() is None:
                try:
                    client.get("/health/ready")
                    break
                except httpx.TransportError:
                    time.sleep(0.2)
            yield StepRunner(client, run_picket, sys.argv[1], api_keys, directory)
        finally:
            server.terminate()


def call_api(runner, request, **arguments):
    response = runner.send_request({"request": request, **arguments})
    assert response["status"] < 300, (request, response)
    return response["body"]


def download_export(runner, path, name):
    content = runner.client.get(path).raise_for_status().content
    (FIXTURE_DIRECTORY / "exports" / name).write_bytes(content)


def create_models(runner, samples):
    client = runner.client
    for name, kind in (("labelled", "csv"), ("baseline", "log"), ("upload", "csv")):
        path = f"/datasets?kind=connections&name={name}.{kind}"
        client.post(path, content=samples[name]).raise_for_status()
    history = "\n".join(samples["histories"]["carol"][:1200])
    client.post("/datasets?kind=commands&user=frank&flags=true", content=history).raise_for_status()
    options = {"map_size": 6, "synthetic": True, "false_alarm_budget": 0.02}
    for specification in (
        {"datasets": [1], "options": options | {"seed": 1, "ranking": {"feature_set": "all"}}},
        {"datasets": [1], "options": options, "promote": True},
        {"datasets": [2], "options": options, "model": "zeek"},
    ):
        call_api(runner, "POST /jobs", json={"kind": "train-connections", **specification})
    jobs = runner.run_step({"run_jobs": [1, 2, 3]})
    call_api(runner, "POST /jobs", json={"kind": "evaluate", "datasets": [3]})
    call_api(runner, "POST /jobs", json={"kind": "rank", "datasets": [3]})
    jobs += runner.run_step({"run_jobs": [4, 5]})
    assert all(job["status"] == "succeeded" for job in jobs), jobs
    for dataset_id in (1, 2):
        call_api(runner, f"DELETE /datasets/{dataset_id}")
    download_export(runner, "/models/default/versions/2/export", "labelled.picket")
    download_export(runner, "/models/zeek/versions/1/export", "zeek.picket")


def create_users(runner, histories):
    # A name that is rare and not well known is stored as a hash.
    enrolment = {user: {"commands": ["zq-x", *names[:1500]]} for user, names in histories.items()}
    call_api(runner, "POST /users", json={"users": enrolment})
    audit_history = {"commands": histories["dave"][:1500], "source": "auditd"}
    call_api(runner, f"POST /users/{AUDIT_USER}/versions", json=audit_history)
    observation = {"commands": histories["alice"][1500:2100], "id": "first"}
    call_api(runner, "POST /masquerade/alice/observe", json=observation)
    observation = {"commands": INTRUSION, "id": "second"}
    call_api(runner, "POST /masquerade/alice/observe", json=observation)
    download_export(runner, "/users/alice/export", "user-learned.picket")
    for version, method in enumerate(METHODS, 2):
        users = {user: enrolment[user] for user in ("bob", "erin")}
        options = {"method": method, "false_alarm_budget": 0.05, "flags": method == "default"}
        call_api(runner, "POST /users", json={"users": users, **options})
        download_export(runner, f"/users/bob/export?version={version}", f"user-{method}.picket")
    call_api(runner, "DELETE /users/erin")
    call_api(runner, "POST /users/bob/promote", json={"version": 3})


def create_alerts(runner):
    suppression = {"host": "203.0.113.8", "note": "Authorised scanner."}
    call_api(runner, "POST /suppressions", json=suppression)
    call_api(runner, "POST /suppressions", json={"user": "carol"})
    call_api(runner, "POST /ingest?model=zeek&sensor=office", input="office-1.log")
    for source, status in (("203.0.113.7", "true"), ("203.0.113.9", "false")):
        alert = call_api(runner, f"GET /alerts?source={source}")["alerts"][0]
        call_api(runner, f"PATCH /alerts/{alert['id']}", json={"status": status, "note": "Seen."})
    call_api(runner, "POST /ingest?sensor=flows&id=first", input="flows-1.jsonl")


def create_follow_state(runner, name, parts):
    """Store a state whose last batch was received by the server but not acknowledged."""
    log_path = runner.directory / name
    log_path.with_name(f"{name}.1").write_bytes(read_input(f"follow-{name}.1"))
    state_directory = runner.directory / "state"
    arguments = ["follow", log_path, "--once", "--state", state_directory]
    arguments += [*FOLLOW_OPTIONS[name].split(), "--url", runner.client.base_url, "--key"]
    log_path.write_text(parts[0])
    run_picket(*arguments, runner.api_keys["admin"])
    log_path.write_text(parts[0] + parts[1])
    try:
        run_picket(*arguments, runner.api_keys["reader"])
    except subprocess.CalledProcessError:
        state_path = get_state_path(state_directory, log_path)
        shutil.copyfile(state_path, FIXTURE_DIRECTORY / "follow" / f"{name}.json")
    run_picket(*arguments, runner.api_keys["admin"])


def queue_jobs(runner):
    ranking = {"feature_set": "all", "rules": "paper", "tolerance": 0.1, "svdf_threshold": 0.3}
    options = {"seed": 7, "map_size": 4, "false_alarm_budget": 0.03, "ranking": ranking}
    enrolment = {"method": "one-class-nb-bernoulli", "false_alarm_budget": 0.04}
    for specification in (
        {"kind": "evaluate", "datasets": [3], "version": 1, "detector": "svm"},
        {"kind": "train-commands", "datasets": [4], "options": enrolment, "first": 1000},
        {"kind": "train-connections", "datasets": [3], "options": options, "model": "queued"},
    ):
        call_api(runner, "POST /jobs", json=specification)


def build_scenarios(histories):
    """Return the steps of each scenario. Each scenario starts from the stored registry."""

    def get(*paths):
        return [{"request": f"GET {path}"} for path in paths]

    def post(path, **arguments):
        return {"request": f"POST {path}", **arguments}

    def classify(query, name):
        return post(f"/classify?explain=true&{query}", input=name)

    def classify_log(model):
        command = f"classify {{directory}}/probe.log --model {model} --explain --json"
        return {"command": command, "input": "probe.log"}

    def score(user, owner):
        blocks = histories[owner][2500:2600], INTRUDER_COMMANDS * 10
        return [post(f"/masquerade/{user}", json={"commands": block}) for block in blocks]

    alerts = "/alerts?limit=1000&status=open&status=true&status=false&status=suppressed"
    alerts += "&status=watching"
    detectors = ("fused", "svm", "som")
    return {
        "exported-models": [
            post("/models/copy/versions", export="labelled.picket"),
            *(classify(f"model=copy&detector={name}", "records.json") for name in detectors),
            *get("/rankings?model=copy", "/models/copy/map", "/v2/models/copy"),
            {"command": "models import {exports}/zeek.picket --model site"},
            {"command": "models show site --json"},
            classify_log("site"),
        ],
        "exported-users": [
            *(
                step
                for method in METHODS
                for step in (
                    post(f"/users/{method}/import", export=f"user-{method}.picket"),
                    *score(method, "bob"),
                )
            ),
            {"command": "users import copy {exports}/user-learned.picket"},
            {"command": "users show copy --json"},
            *score("copy", "alice"),
        ],
        "registry-contents": [
            *get(
                "/models",
                "/models/default/versions/1",
                "/models/zeek/map",
                "/rankings?version=1&method=svdf",
            ),
            *get("/users", "/users/alice", "/users/bob", "/users/alice/blocks", alerts),
            *get("/alerts?source=203.0.113.0/24", "/suppressions", "/datasets", "/keys", "/jobs"),
            *get("/jobs/2", "/jobs/4", "/jobs/5", "/audit?limit=100", "/models/zeek/drift"),
            classify("version=1", "records.json"),
            classify_log("zeek"),
            *score("alice", "alice"),
            *score("bob", "bob"),
            {"request": "GET /suppressions", "key": "reader"},
            {"request": "GET /keys", "key": "reader"},
            post("/ingest?model=zeek&sensor=other", input="probe.log", key="shipper"),
            post("/ingest?model=zeek&sensor=office", input="office-1.log", key="shipper"),
            {"command": "models rollback default"},
            {"request": "GET /models/default", "fields": ["body.live_version"]},
            {"command": "users rollback bob"},
            {"command": "users list --json"},
        ],
        "zeek-stream": [
            post("/ingest?model=zeek&sensor=office", input="office-2.log"),
            *get(f"{alerts}&sensor=office"),
        ],
        "flow-stream": [
            post("/ingest?sensor=flows&id=first", input="flows-1.jsonl"),
            post("/ingest?sensor=flows&id=second", input="flows-2.jsonl", clock=None),
            *get(f"{alerts}&sensor=flows"),
        ],
        "pending-block": [
            post(
                "/masquerade/alice/observe",
                json={"commands": INTRUSION, "id": "second"},
            ),
            post("/masquerade/alice/observe", json={"commands": histories["alice"][2100:2700]}),
            *get("/users/alice", f"{alerts}&user=alice"),
            post("/users/alice/undo", json={"to": 1}),
            *score("alice", "alice"),
        ],
        "queued-jobs": [
            {"run_jobs": [6, 7, 8]},
            *get("/jobs/6", "/users/frank"),
            {"request": "GET /models/queued/versions/1", "fields": ["body.card.options"]},
        ],
        "follow-state": [
            *({"follow": name, "options": options} for name, options in FOLLOW_OPTIONS.items()),
            *get(f"{alerts}&sensor=branch", f"/users/{AUDIT_USER}"),
        ],
    }


def record_scenario(name, steps, registry, api_keys):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "registry.db").write_bytes(registry)
        with run_service(Path(directory), api_keys) as runner:
            for step in steps:
                if "clock" in step:
                    step["clock"] = time.time()
                step["expected"] = runner.run_step(step)
    lines = ",\n".join(json.dumps(step, separators=(",", ":")) for step in steps)
    (FIXTURE_DIRECTORY / "scenarios" / f"{name}.json").write_text(f"[\n{lines}\n]\n")


def main():
    os.environ |= {"LOGNAME": "fixture", "USER": "fixture", "PICKET_JOB_PRIORITY": "normal"}
    for name in ("inputs", "exports", "follow", "scenarios"):
        (FIXTURE_DIRECTORY / name).mkdir(exist_ok=True)
    python = Path(sys.argv[1]).with_name("python")
    samples = json.loads(subprocess.check_output([python, "-I", "-c", SAMPLE_SCRIPT]))
    log_parts = write_inputs(samples)
    api_keys = {}
    with tempfile.TemporaryDirectory() as directory:
        with run_service(Path(directory), api_keys) as runner:
            runner.client.headers["Authorization"] = f"Bearer {api_keys['admin']}"
            for key in (
                {"name": "reader", "scope": "read"},
                {"name": "shipper", "scope": "ingest", "sensors": ["office"], "users": ["alice"]},
            ):
                api_keys[key["name"]] = call_api(runner, "POST /keys", json=key)["key"]
            create_models(runner, samples)
            create_users(runner, samples["histories"])
            for name, parts in log_parts.items():
                create_follow_state(runner, name, parts)
            queue_jobs(runner)
            create_alerts(runner)
        with closing(sqlite3.connect(f"{directory}/registry.db")) as connection:
            connection.execute("PRAGMA journal_mode=DELETE")
            connection.execute("VACUUM")
        registry = Path(directory, "registry.db").read_bytes()
    (FIXTURE_DIRECTORY / "registry.sqlite.gz").write_bytes(gzip.compress(registry, mtime=0))
    metadata = {"created_at": datetime.now(UTC).isoformat(), "api_keys": api_keys}
    (FIXTURE_DIRECTORY / "registry.json").write_text(json.dumps(metadata, indent=2) + "\n")
    scenarios = build_scenarios(samples["histories"])
    # Flows are timed by their arrival, so this scenario must run before its groups expire.
    for name in sorted(scenarios, key=lambda name: name != "flow-stream"):
        record_scenario(name, scenarios[name], registry, api_keys)


if __name__ == "__main__":
    main()
