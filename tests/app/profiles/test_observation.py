from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from sqlalchemy import event, func, select

from picket.app.db.tables import AlertRow, LearnedBlockRow, ObservedRequestRow, ScoredBlockRow
from picket.app.profiles.cache import ProfileCache
from picket.app.profiles.scoring import RetentionLimits, observe_commands
from picket.app.schemas.users import ObserveRequest
from picket.training.core.errors import PicketError
from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.scorer import CarryOverState, ProfileScorer, observe_block
from tests.processes import run_server

OBSERVE_PATH = "/masquerade/alice/observe"


def extract_scores(blocks):
    return [(block["learned"], block["score"]) for block in blocks]


def test_hashing_and_storage_do_not_change_scores(
    enrol_user, post_json, sample_commands, evaluation_commands
):
    profile, log, carry_over = (
        enrol_histories({"alice": sample_commands["alice"][0]})["alice"],
        [],
        CarryOverState(),
    )
    enrol_user()
    for start in range(0, 2000, 100):
        result = observe_block(
            ProfileScorer(profile, log), carry_over, evaluation_commands[start : start + 100]
        )
        (block,) = post_json(OBSERVE_PATH, commands=evaluation_commands[start : start + 100])[
            "blocks"
        ]
        assert (block["learned"], block["score"]) == (
            len(log),
            pytest.approx(result.verdict.score, abs=1e-4),
        )
        carry_over, log = result.carry_over, [*log, *result.blocks_to_learn]


def test_verdicts_do_not_depend_on_request_boundaries(
    post_json, sample_commands, evaluation_commands, intrusion
):
    history = {"commands": sample_commands["alice"][0]}
    post_json("/users", 201, users={"alice": history, "copy": history})
    commands = [*evaluation_commands[:900], "rare", *intrusion, *evaluation_commands[900:1236]]
    single_response = post_json("/masquerade/copy/observe", commands=commands)
    responses = [
        post_json(OBSERVE_PATH, commands=commands[start : start + 73])
        for start in range(0, len(commands), 73)
    ]
    assert extract_scores(
        block for response in responses for block in response["blocks"]
    ) == extract_scores(single_response["blocks"])
    assert (
        len(single_response["blocks"]),
        single_response["pending"],
        responses[-1]["pending"],
    ) == (13, 37, 37)
    assert single_response["blocks"][-1]["learned"] > 0


@pytest.mark.both_databases
def test_learned_blocks_affect_stateless_scores_and_can_be_undone(
    enrol_user, post_json, evaluation_commands
):
    def score_last_block():
        return post_json("/masquerade/alice", commands=evaluation_commands[-100:])

    enrol_user()
    initial_verdict = score_last_block()
    post_json(OBSERVE_PATH, commands=evaluation_commands[:1000])
    intermediate_verdict = score_last_block()
    post_json(OBSERVE_PATH, commands=evaluation_commands[1000:2000])
    assert 0 < intermediate_verdict["learned"] < score_last_block()["learned"]
    assert (
        len({initial_verdict["score"], intermediate_verdict["score"], score_last_block()["score"]})
        == 3
    )
    assert post_json("/users/alice/undo", 409, to=999)["code"] == "unknown_learned_block"
    post_json("/users/alice/undo", to=intermediate_verdict["learned"])
    assert score_last_block() == intermediate_verdict
    post_json("/users/alice/undo")
    assert score_last_block() == initial_verdict


@pytest.mark.both_databases
def test_retry_returns_stored_response_without_side_effects(
    api, enrol_user, post_json, evaluation_commands, intrusion
):
    enrol_user()
    first_response = post_json(OBSERVE_PATH, commands=intrusion + evaluation_commands[:50], id="a")
    post_json(OBSERVE_PATH, commands=evaluation_commands[:60], id="b")
    alerts = api.get("/alerts").json()
    assert (
        post_json(OBSERVE_PATH, commands=intrusion + evaluation_commands[:50], id="a")
        == first_response
    )
    assert post_json(OBSERVE_PATH, 409, commands=["ls"], id="a")["code"] == "request_id_reused"
    assert post_json(OBSERVE_PATH, commands=[])["pending"] == 10
    assert api.get("/alerts").json() == alerts
    assert [alert["user"] for alert in alerts["alerts"]] == ["alice"]


def test_alert_storage_failure_rolls_back_request(database, enrol_user, post_json, intrusion):
    def reject_alert_insert(connection, cursor, statement, *_):
        if statement.startswith(f"INSERT INTO {AlertRow.__tablename__}"):
            raise PicketError("simulated storage failure")

    enrol_user()
    request = ObserveRequest(commands=[*intrusion, "ls"], id="a")
    event.listen(database.engine, "before_cursor_execute", reject_alert_insert)
    with pytest.raises(PicketError):
        observe_commands(database, ProfileCache(database), "alice", request)
    response = post_json(OBSERVE_PATH, commands=[*intrusion, "ls"], id="a")
    assert (len(response["blocks"]), response["pending"]) == (1, 1)


def test_ingest_key_gets_only_acknowledgement_for_permitted_users(
    api, enrol_user, create_api_key, intrusion
):
    enrol_user()
    enrol_user("bob")
    headers = {"Authorization": f"Bearer {create_api_key('ingest', users=('alice',))}"}

    def send_commands(path):
        return api.post(path, json={"commands": intrusion, "id": "a"}, headers=headers)

    assert (
        send_commands(OBSERVE_PATH).json()
        == send_commands(OBSERVE_PATH).json()
        == {"accepted": 100}
    )
    assert send_commands("/masquerade/bob/observe").status_code == 403
    assert send_commands("/masquerade/nobody/observe").status_code == 403
    assert send_commands("/masquerade/alice").status_code == 403


def test_reasons_name_well_known_programs_but_not_other_rare_names(
    enrol_user, post_json, evaluation_commands
):
    enrol_user()
    block = post_json(
        OBSERVE_PATH, commands=[*evaluation_commands[:98], "nmap -sS host", "hunter2"]
    )["blocks"][0]
    unusual = [reason["command"] for reason in block["reasons"] if reason["kind"] == "unusual"]
    assert "nmap" in unusual
    assert "hunter2" not in unusual


def test_retention_limits_bound_stored_rows(api, database, enrol_user, evaluation_commands):
    limits = RetentionLimits(max_verdicts=4, max_requests=3, max_learned_blocks=2)
    enrol_user()
    cache = ProfileCache(database)
    for start in range(0, 2000, 200):
        request = ObserveRequest(commands=evaluation_commands[start : start + 200], id=str(start))
        observe_commands(database, cache, "alice", request, limits)
    with database.begin_read() as session:
        tables = ScoredBlockRow, ObservedRequestRow, LearnedBlockRow
        assert [session.scalar(select(func.count()).select_from(table)) for table in tables] == [
            4,
            3,
            2,
        ]
    blocks = api.get("/users/alice/blocks").json()["blocks"]
    assert [block["number"] for block in blocks] == [17, 18, 19, 20]


@pytest.mark.both_databases
def test_concurrent_workers_and_restart_match_single_process(
    api, post_json, sample_commands, evaluation_commands
):
    history = {"commands": sample_commands["alice"][0]}
    post_json("/users", 201, users=dict.fromkeys(("alice", "copy", "concurrent"), history))
    expected = post_json("/masquerade/copy/observe", commands=evaluation_commands[:1540])["blocks"]

    def send_commands(user, start, target):
        body = {"commands": evaluation_commands[start : start + 70], "id": str(start)}
        if target is api:
            return post_json(f"/masquerade/{user}/observe", **body)
        url = f"{target.url}/masquerade/{user}/observe"
        return httpx.post(url, json=body, headers=api.headers, verify=False).raise_for_status()

    with (
        run_server("serve", "--workers", 2, "--no-job-worker") as server,
        ThreadPoolExecutor(6) as pool,
    ):
        for start in range(0, 1050, 70):
            list(pool.map(send_commands, ["alice"] * 3, [start] * 3, [server, server, api]))
        list(
            pool.map(lambda index: send_commands("concurrent", index // 2 * 70, server), range(30))
        )
    for start in range(980, 1540, 70):
        send_commands("alice", start, api)
    assert extract_scores(api.get("/users/alice/blocks").json()["blocks"]) == extract_scores(
        expected
    )
    concurrent_user = api.get("/users/concurrent").json()
    assert (concurrent_user["latest_block"]["number"], concurrent_user["pending"]) == (10, 50)
