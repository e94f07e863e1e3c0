"""Seeds the demo's registry with models, user profiles, alerts and a queued job."""

import io
import time
from pathlib import Path

from picket.app.db.database import Database
from picket.app.ingest.service import ingest_batch
from picket.app.jobs.queue import submit_job
from picket.app.jobs.uploads import store_upload
from picket.app.profiles.cache import ProfileCache
from picket.app.profiles.enrolment import enrol_users
from picket.app.profiles.scoring import observe_commands
from picket.app.registry.models import store_model
from picket.app.runtime import Runtime
from picket.app.schemas.connections import DEMO_MODEL
from picket.app.schemas.constants import DEFAULT_MODEL
from picket.app.schemas.jobs import Evaluate, UploadQuery
from picket.app.schemas.users import ObserveRequest
from picket.training.commands.histories import History, read_history_files
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.core.errors import InputError
from picket.training.core.progress import ProgressCallback
from picket.training.data.sources import Source
from picket.training.datasets.command_histories import generate_histories
from picket.training.datasets.download import KDD_TRAINING_FILE
from picket.training.datasets.kdd_records import generate_connections, generate_kdd_file
from picket.training.datasets.office import ATTACK_LABELS, Office, format_zeek_log
from picket.training.datasets.zeek_log import CONNECTIONS_PER_SECOND, AttackSpec, generate_zeek_log
from picket.training.loading.tables import read_training_table
from picket.training.masquerade.options import BLOCK_LENGTH, EnrolOptions

DEMO_ACTOR = "demo"
TRAINING_ROW_COUNT = 6000
EVALUATION_ROW_COUNT = 2000

BASELINE_CONNECTION_COUNT = 4000
INGESTED_CONNECTION_COUNT = 6000
ATTACKS = (
    AttackSpec("scan", connection_count=1000, start_fraction=0.15),
    AttackSpec("sweep", connection_count=250, start_fraction=0.4),
    AttackSpec("flood", connection_count=2000, start_fraction=0.7),
)
OFFICE_SEED = 6
SECONDS_PER_DAY = 86_400

ENROLMENT_COMMAND_COUNT = 5000
SYNTHETIC_BLOCK_COUNT = 30
SCHONLAU_BLOCK_COUNT = 20
INTRUDER_COMMANDS = (
    "id whoami uname cat ls find cat ss ps cd ls wget chmod nmap cat grep tar base64 curl history"
)


def seed_demo_registry(
    runtime: Runtime, data_directory: Path | None, progress: ProgressCallback
) -> None:
    """Insert all demo data.

    `data_directory` holds the public datasets. If it is None, all data is synthetic.
    """
    if data_directory is None:
        table = generate_connections(TRAINING_ROW_COUNT)
    elif (path := data_directory / KDD_TRAINING_FILE).is_file():
        table, _ = read_training_table([Source.from_path(path)])
    else:
        raise InputError(f"{path} does not exist", code="dataset_missing")
    options = TrainingOptions(synthetic=data_directory is None)
    model = train_connection_model(table, options, progress)
    with runtime.database.begin_write() as session:
        store_model(session, DEFAULT_MODEL, model, actor=DEMO_ACTOR)

    progress("Enrolling users", 0)
    enrol_sample_users(runtime.database)
    if data_directory and (data_directory / "schonlau").is_dir():
        _enrol_schonlau_users(runtime.database, data_directory / "schonlau")
    progress("Ingesting a sensor log", 0)
    seed_demo_traffic(runtime)
    _seed_office_traffic(runtime)
    runtime.analyser.finish_analyses()
    _submit_evaluation_job(runtime.database)


def seed_demo_traffic(runtime: Runtime) -> None:
    """Train a baseline on a synthetic Zeek log, then ingest a log that contains `ATTACKS`."""
    baseline = Source.from_bytes("conn.log", generate_zeek_log(BASELINE_CONNECTION_COUNT))
    table, _ = read_training_table([baseline])
    model = train_connection_model(table, TrainingOptions(synthetic=True))
    with runtime.database.begin_write() as session:
        store_model(session, DEMO_MODEL, model, actor=DEMO_ACTOR)
    start_time = time.time() - INGESTED_CONNECTION_COUNT / CONNECTIONS_PER_SECOND
    log = generate_zeek_log(
        INGESTED_CONNECTION_COUNT, seed=1, attacks=ATTACKS, start_time=start_time
    )
    served_model = runtime.models.get_model(DEMO_MODEL)
    ingest_batch(runtime.database, runtime.monitor, served_model, log, sensor="office")
    runtime.monitor.flush()


def _seed_office_traffic(runtime: Runtime) -> None:
    """Ingest, with no model, yesterday's logs of an office that has one attack of each kind."""
    start_time = (time.time() // SECONDS_PER_DAY - 1) * SECONDS_PER_DAY
    office = Office(len(ATTACK_LABELS), day_count=1, seed=OFFICE_SEED, start=start_time)
    for label, host in zip(ATTACK_LABELS, office.hosts, strict=True):
        office.add_attack(label, host)
    logs = b"".join(format_zeek_log(name, rows) for name, rows in office.build_logs().items())
    ingest_batch(runtime.database, runtime.monitor, None, logs, sensor="branch")


def enrol_sample_users(database: Database) -> list[str]:
    """Enrol synthetic users and return their names. The last one's history ends in a masquerade."""
    command_count = ENROLMENT_COMMAND_COUNT + SYNTHETIC_BLOCK_COUNT * BLOCK_LENGTH
    commands_by_user = generate_histories(command_count=command_count)
    victim_commands = list(commands_by_user.values())[-1]
    intruder_commands = INTRUDER_COMMANDS.split() * 10
    victim_commands[-len(intruder_commands) :] = intruder_commands
    return _seed_profiles(database, commands_by_user)


def _enrol_schonlau_users(database: Database, directory: Path) -> None:
    """Enrol Schonlau's users and observe their first test blocks, which include masquerades."""
    command_count = ENROLMENT_COMMAND_COUNT + SCHONLAU_BLOCK_COUNT * BLOCK_LENGTH
    histories = read_history_files(sorted(directory.glob("User*")))
    _seed_profiles(
        database, {user: history.commands[:command_count] for user, history in histories.items()}
    )


def _seed_profiles(database: Database, commands_by_user: dict[str, list[str]]) -> list[str]:
    """Enrol each user on the first commands and observe the rest. Return the enrolled names."""
    histories = {user: History(commands) for user, commands in commands_by_user.items()}
    response = enrol_users(
        database, histories, EnrolOptions(), actor=DEMO_ACTOR, max_commands=ENROLMENT_COMMAND_COUNT
    )
    users = [version.user for version in response.users]
    profile_cache = ProfileCache(database)
    for user in users:
        request = ObserveRequest(commands=commands_by_user[user][ENROLMENT_COMMAND_COUNT:])
        observe_commands(database, profile_cache, user, request)
    return users


def _submit_evaluation_job(database: Database) -> None:
    file = io.BytesIO(generate_kdd_file(EVALUATION_ROW_COUNT, seed=1))
    query = UploadQuery(kind="connections", name="synthetic-records.csv")
    dataset = store_upload(database, file, query, actor=DEMO_ACTOR)
    with database.begin_write() as session:
        submit_job(session, Evaluate(datasets=[dataset.id]), actor=DEMO_ACTOR)
