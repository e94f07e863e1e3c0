"""Jobs that the command line submits, on a server and on the local registry."""

import json

from picket.app.schemas.jobs import Rank, TrainCommands
from tests.processes import run_server
from tests.workloads import (
    generate_history,
    generate_labelled_csv,
    run_queued_jobs,
    submit_job,
    upload_dataset,
)


def test_remote_training_ranking_and_evaluation_equal_local_results(cli, create_api_key, tmp_path):
    def run_json_command(*arguments):
        return json.loads(cli(*arguments, "--json").stdout)

    path = tmp_path / "rows.csv"
    path.write_bytes(generate_labelled_csv(600))
    key = create_api_key()
    with run_server("serve") as server:
        remote_options = ("--url", server.url, "--key", key)
        cli("train", "connections", path, "--seed", 3, *remote_options)
        cli("train", "connections", path, "--seed", 3)
        (model,) = run_json_command("models", "list")["models"]
        remote_version, local_version = model["versions"]
        assert remote_version["sha256"] == local_version["sha256"]
        assert remote_version["created_by"].startswith("admin-")

        assert run_json_command("rank", path, *remote_options) == run_json_command("rank", path)
        assert run_json_command("datasets", "list", *remote_options) == {"datasets": []}

        upload = cli("datasets", "upload", path, "--kind", "connections", *remote_options)
        spec = {"kind": "evaluate", "datasets": [int(upload.stdout)]}
        cli("jobs", "submit", json.dumps(spec), *remote_options)
        expected = run_json_command("jobs", "wait", 3, *remote_options)["result"]["evaluation"]
        for options in (remote_options, ()):
            assert run_json_command("evaluate", path, *options) == expected
        assert "/models/default/versions/1" in cli("jobs", "show", 1, *remote_options).stdout


def test_rank_job_fails_if_no_class_can_be_ranked(cli, database):
    dataset_id = upload_dataset(
        database, b"size,label\n1,normal\n2,normal\n3,dos\n4,dos\n", kind="connections"
    )
    job_id = submit_job(database, Rank(datasets=[dataset_id]))
    run_queued_jobs(database)
    assert "dos" in cli("jobs", "wait", job_id, code=1).stderr


def test_enrolment_job_reports_live_versions_and_skipped_users(cli, database):
    dataset_ids = [
        upload_dataset(database, content, kind="commands", user=user)
        for user, content in (("alice", generate_history()), ("bob", b"ls\n"))
    ]
    job_ids = [submit_job(database, TrainCommands(datasets=dataset_ids)) for _ in range(2)]
    run_queued_jobs(database)
    first, second = (cli("jobs", "wait", job_id) for job_id in job_ids)
    assert "version 1, live" in first.stdout
    assert "version 2, not live" in second.stdout
    assert "Skipped bob" in second.stderr
