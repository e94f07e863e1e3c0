"""Fixtures that all tests share: an isolated registry, the API, the CLI and a model."""

import os
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
lazy from starlette.testclient import TestClient

lazy from picket.app.api.application import create_app
lazy from picket.app.auth import create_key
lazy from picket.app.cli.main import main
lazy from picket.app.core.settings import load_settings
lazy from picket.app.db.database import Database
lazy from picket.app.registry.models import store_model
lazy from picket.app.runtime import Runtime
lazy from picket.app.schemas.access import Caller, Scope
lazy from picket.training.connections.options import TrainingOptions
lazy from picket.training.connections.training import train_connection_model
lazy from picket.training.datasets.kdd_records import generate_connections

pytest_plugins = ["tests.postgres"]


@pytest.fixture(scope="session")
def public_data():
    """The directory of public data sets. Skips the test if PICKET_TEST_DATA is unset."""
    directory = os.environ.get("PICKET_TEST_DATA")
    if not directory:
        pytest.skip("PICKET_TEST_DATA does not name a directory of public data sets")
    return Path(directory).resolve()


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Keep tests from using the developer's settings, registry or state directory."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PICKET_")]:
            if name != "PICKET_TEST_DATA":
                patch.delenv(name)
        directory = tmp_path_factory.mktemp("home")
        patch.setenv("PICKET_DATABASE_URL", f"sqlite:///{directory / 'registry.db'}")
        patch.setenv("XDG_STATE_HOME", str(directory))
        # A job with idle priority would starve while other tests use every core.
        patch.setenv("PICKET_JOB_PRIORITY", "normal")
        yield


@pytest.fixture
def database_url(request, tmp_path, monkeypatch):
    """The URL of an empty registry, which is also set as PICKET_DATABASE_URL.

    The `both_databases` marker runs a test on SQLite and on PostgreSQL.
    """
    if getattr(request, "param", "sqlite") == "sqlite":
        url = f"sqlite:///{tmp_path / 'registry.db'}"
    else:
        url = request.getfixturevalue("postgres_url")
    monkeypatch.setenv("PICKET_DATABASE_URL", url)
    return url


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_databases"):
        metafunc.parametrize("database_url", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as database:
        yield database


@pytest.fixture
def create_api_key(database):
    """A function that stores an API key with the given scope and returns its secret."""

    def create_api_key(scope="admin", **limits):
        with database.begin_write() as session:
            caller = Caller(f"{scope}-{os.urandom(3).hex()}", Scope(scope), **limits)
            return create_key(session, caller, actor="test")

    return create_api_key


@pytest.fixture
def api(create_api_key):
    """A test client, with an admin key, for the service running in this process."""
    headers = {"Authorization": f"Bearer {create_api_key()}"}
    with TestClient(create_app(Runtime(load_settings())), headers=headers) as client:
        yield client


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(database_url, monkeypatch, capfd):
    """A function that runs `picket` in this process and asserts that it exits with `code`."""

    def run_cli(*arguments, code=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["picket", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        result = CliResult(exit_info.value.code, *capfd.readouterr())
        assert result.exit_code == code, result
        return result

    return run_cli


@pytest.fixture(scope="session")
def sample_model():
    return train_connection_model(generate_connections(2000, seed=0), TrainingOptions())


@pytest.fixture
def live_model(database, sample_model):
    """`sample_model` stored as version 1 of `default`. Request this fixture before `api`."""
    with database.begin_write() as session:
        store_model(session, "default", sample_model, actor="test")
    return sample_model
