import pytest

from picket.app.client.http import quote_path_segment
from picket.training.datasets.command_histories import generate_histories

HISTORY_LENGTH = 3000


@pytest.fixture(scope="session")
def sample_commands():
    """Each sample user's training commands and evaluation commands."""
    histories = generate_histories(command_count=2 * HISTORY_LENGTH)
    return {
        user: (commands[:HISTORY_LENGTH], commands[HISTORY_LENGTH:])
        for user, commands in histories.items()
    }


@pytest.fixture
def evaluation_commands(sample_commands):
    return sample_commands["alice"][1]


@pytest.fixture
def intrusion():
    return ["nmap", "nc", "whoami", "implant", "wget"] * 20


@pytest.fixture
def post_json(api):
    """A function that posts JSON, asserts the status and returns the response body."""

    def post_json(path, status=200, **body):
        response = api.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()

    return post_json


@pytest.fixture
def enrol_user(post_json, sample_commands):
    """A function that adds a version for a user, by default on Alice's training commands."""

    def enrol_user(user="alice", commands=None, **options):
        commands = commands or sample_commands["alice"][0]
        return post_json(
            f"/users/{quote_path_segment(user)}/versions", 201, commands=commands, **options
        )

    return enrol_user
