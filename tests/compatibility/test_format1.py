"""Data stored by commit 4d01a65 (format 1) must keep its contents and its verdicts.

Each scenario replays recorded CLI commands and HTTP requests on a copy of the stored registry.
The stream scenarios expect new batches to leave the stored alerts unchanged.
"""

import gzip
import json
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from starlette.testclient import TestClient

from picket.app.api.application import create_app
from picket.app.core.settings import load_settings
from picket.app.db.database import Database
from picket.app.ingest.segments import FeatureWindow
from picket.app.runtime import Runtime
from tests.compatibility.format1.steps import FIXTURE_DIRECTORY, SENSOR_DATE, StepRunner
from tests.processes import PICKET_EXECUTABLE

RELEASED_REVISION = "0005"
MIGRATIONS_DIRECTORY = Path(__file__).parents[2] / "migrations"
SCENARIO_PATHS = sorted((FIXTURE_DIRECTORY / "scenarios").glob("*.json"))
REGISTRY_METADATA = json.loads((FIXTURE_DIRECTORY / "registry.json").read_text())


def reflect_tables(connection):
    metadata = sa.MetaData()
    metadata.reflect(connection)
    return [table for table in metadata.sorted_tables if table.name != "alembic_version"]


def shift_timestamps(connection):
    """Advance server timestamps by the fixture's age, so that retention deletes nothing."""
    age = datetime.now(UTC) - datetime.fromisoformat(REGISTRY_METADATA["created_at"])
    for table in reflect_tables(connection):
        for column in table.columns:
            if not isinstance(column.type, sa.DateTime):
                continue
            query = sa.select(column).where(column.is_not(None)).distinct().order_by(column.desc())
            for timestamp in connection.scalars(query).all():
                if not timestamp.isoformat().startswith(SENSOR_DATE):
                    update = table.update().where(column == timestamp)
                    connection.execute(update.values({column: timestamp + age}))


def copy_to_postgres(source, database_url):
    """Create the released schema at `database_url` and copy every row of `source` into it."""
    url = sa.make_url(database_url).set(drivername="postgresql+psycopg")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as target:
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY))
        command.upgrade(config, RELEASED_REVISION)
        source_tables = {table.name: table for table in reflect_tables(source)}
        for table in reflect_tables(target):
            target.execute(table.delete())
            if rows := source.execute(source_tables[table.name].select()).mappings().all():
                target.execute(table.insert(), rows)
            if "id" in table.columns:
                sequence = sa.func.pg_get_serial_sequence(table.name, "id")
                target.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.id))))


@pytest.fixture
def released_registry(database_url, tmp_path):
    """Load the stored registry into `database_url`, at the released schema revision."""
    url = sa.make_url(database_url)
    is_sqlite = url.get_backend_name() == "sqlite"
    path = Path(url.database) if is_sqlite else tmp_path / "released.db"
    path.write_bytes(gzip.decompress((FIXTURE_DIRECTORY / "registry.sqlite.gz").read_bytes()))
    with sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool).begin() as connection:
        shift_timestamps(connection)
        if not is_sqlite:
            copy_to_postgres(connection, database_url)


@pytest.fixture
def runner(released_registry, cli, tmp_path):
    with TestClient(create_app(Runtime(load_settings()))) as client:
        yield StepRunner(
            client=client,
            run_command=lambda *arguments: cli(*arguments).stdout,
            executable=PICKET_EXECUTABLE,
            api_keys=REGISTRY_METADATA["api_keys"],
            directory=tmp_path,
        )


def find_differences(actual, expected, path):
    """Yield a description of each difference. Objects in `actual` may have additional keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from find_differences(actual.get(key, "<missing>"), value, f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, value in enumerate(expected):
            yield from find_differences(actual[index], value, f"{path}[{index}]")
    elif actual != (
        pytest.approx(expected, rel=1e-4, abs=2e-4) if isinstance(expected, float) else expected
    ):
        yield f"{path}: got {actual!r:.200}, expected {expected!r:.200}"


@pytest.mark.both_databases
@pytest.mark.parametrize("scenario_path", SCENARIO_PATHS, ids=lambda path: path.stem)
def test_scenario_gives_released_results(runner, scenario_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "fixture")
    # The released code computed window features in the order of the lines.
    monkeypatch.setattr(
        "picket.training.loading.sensor_data.find_canonical_order",
        lambda connections: np.arange(len(connections)),
    )
    differences = []
    for index, step in enumerate(json.loads(scenario_path.read_text())):
        actual = runner.run_step(step)
        location = f"step {index} ({step.get('request') or step.get('command', '')}) result"
        differences += find_differences(actual, step["expected"], location)
    assert not differences, "\n".join(differences[:30])


def test_the_upgrade_keeps_each_streams_feature_window(released_registry, database_url):
    with sa.create_engine(database_url, poolclass=sa.NullPool).connect() as connection:
        states = connection.execute(sa.text("SELECT id, state FROM streams")).all()
    expected = {row.id: msgspec.msgpack.decode(row.state)["stream"]["history"] for row in states}
    with closing(Database(database_url)) as database, database.begin_read() as session:
        actual = {key: FeatureWindow.from_stream(session, key).to_history() for key in expected}
    assert actual == expected
    assert any(expected.values())
