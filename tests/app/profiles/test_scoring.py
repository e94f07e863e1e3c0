import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from picket.app.api.middleware.fast_path import MAX_FAST_PATH_BYTES
from picket.app.client.http import quote_path_segment

SCORE_PATH = "/masquerade/alice"


def test_scoring_returns_verdict_and_reasons_without_side_effects(
    api, enrol_user, post_json, evaluation_commands, intrusion
):
    enrol_user()
    initial_state = api.get("/users/alice").json()
    user_verdict, intruder_verdict = (
        post_json(SCORE_PATH, commands=evaluation_commands[:100]),
        post_json(SCORE_PATH, commands=intrusion),
    )
    assert [user_verdict[field] for field in ("user", "version", "learned")] == ["alice", 1, 0]
    assert (user_verdict["masquerade"], intruder_verdict["masquerade"]) == (False, True)
    reasons = {reason["command"]: reason["kind"] for reason in intruder_verdict["reasons"]}
    assert reasons["implant"] == "unusual"
    assert "absent" in reasons.values()
    assert api.get("/users/alice").json() == initial_state
    assert api.get("/alerts").json()["alerts"] == []


def test_command_lines_score_equal_to_their_names(
    enrol_user, post_json, sample_commands, evaluation_commands
):
    def build_command_lines(names):
        return [f"A=1 sudo -u root /usr/bin/{name} -x 'a b' > out" for name in names]

    enrol_user()
    enrol_user("lines", build_command_lines(sample_commands["alice"][0]), promote=True)
    for user in ("alice", "lines"):
        path = f"/masquerade/{user}"
        assert post_json(
            path, commands=build_command_lines(evaluation_commands[:100])
        ) == post_json(path, commands=evaluation_commands[:100])


def test_all_commands_in_pipelines_are_scored(
    enrol_user, post_json, evaluation_commands, intrusion
):
    enrol_user()
    pipeline = " | ".join(intrusion)
    assert post_json(SCORE_PATH, commands=[pipeline, *evaluation_commands[:99]])["masquerade"]
    assert post_json(SCORE_PATH, commands=[*evaluation_commands[:99], pipeline])["masquerade"]
    assert not post_json(
        SCORE_PATH, commands=[" | ".join(evaluation_commands[:30]), *evaluation_commands[30:129]]
    )["masquerade"]


def test_invalid_requests_return_error_codes(enrol_user, post_json, evaluation_commands):
    enrol_user(source="shell")
    problem = post_json("/masquerade/eve", 404, commands=evaluation_commands[:100])
    assert (problem["code"], problem["details"]) == ("user_not_found", {"user": "eve"})
    problem = post_json(SCORE_PATH, 422, commands=evaluation_commands[:37])
    assert (problem["code"], problem["details"]["command_count"]) == ("invalid_block_length", 37)
    assert "/masquerade/alice/observe" in problem["detail"]
    problem = post_json(SCORE_PATH, 422, commands=[*evaluation_commands[:99], "# comment"])
    assert problem["details"] == {"command_count": 99, "line_count": 100}
    for path in (SCORE_PATH, f"{SCORE_PATH}/observe"):
        problem = post_json(path, 409, commands=evaluation_commands[:100], source="auditd")
        assert (problem["code"], problem["details"]) == ("source_mismatch", {"user": "alice"})
        # Shippers of earlier releases depend on the quoted user name.
        assert "'alice'" in problem["detail"]
    assert (
        post_json("/users/eve/versions", 422, commands=evaluation_commands[:100])["code"]
        == "history_too_short"
    )


def test_flags_distinguish_commands_with_equal_names(
    enrol_user, post_json, sample_commands, evaluation_commands
):
    enrol_user(commands=[f"{name} -a x" for name in sample_commands["alice"][0]], flags=True)
    assert not post_json(
        SCORE_PATH, commands=[f"{name} -aS3cret" for name in evaluation_commands[:100]]
    )["masquerade"]
    assert post_json(SCORE_PATH, commands=[f"{name} -z" for name in evaluation_commands[:100]])[
        "masquerade"
    ]
    assert (
        post_json(f"{SCORE_PATH}/observe", 409, commands=["ls"], flags=False)["code"]
        == "flags_required"
    )


@pytest.mark.parametrize("user", ["j.doe@corp", "CORP\\jdoe", "<script> é?#%", "..", "observe"])
def test_user_names_with_special_characters_are_supported(
    api, enrol_user, post_json, evaluation_commands, user
):
    enrol_user(user)
    for _ in ("from the database", "from the cache"):
        assert (
            post_json(
                f"/masquerade/{quote_path_segment(user)}", commands=evaluation_commands[:100]
            )["user"]
            == user
        )
    assert (
        post_json(f"/masquerade/{quote_path_segment(user)}/observe", commands=["ls"])["pending"]
        == 1
    )
    assert api.get(f"/users/{quote_path_segment(user)}/export").status_code == 200
    assert api.delete(f"/users/{quote_path_segment(user)}").status_code == 204


def test_fast_path_response_equals_route_response(api, enrol_user, post_json, evaluation_commands):
    enrol_user()
    post_json(SCORE_PATH, commands=evaluation_commands[:100])

    @settings(
        max_examples=60,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.lists(st.sampled_from(["ls", "a | b", "", "\ud800", 7, None]), max_size=2),
        st.sampled_from([{}, {}, {"source": "shell"}, {"source": 1}, {"flags": "no"}, {"x": 1}]),
        st.sampled_from(["application/json", "application/json; charset=utf-8", "text/plain"]),
    )
    def assert_responses_match(extra_commands, fields, media_type):
        body = json.dumps({"commands": evaluation_commands[:99] + extra_commands, **fields})
        fast_response, routed_response = (
            api.post(SCORE_PATH, content=body + padding, headers={"Content-Type": media_type})
            for padding in ("", " " * MAX_FAST_PATH_BYTES)
        )
        assert fast_response.status_code in (200, 415, 422)
        assert (fast_response.status_code, fast_response.json()) == (
            routed_response.status_code,
            routed_response.json(),
        )

    assert_responses_match()
