"""PostgreSQL deployments other than a direct connection to a UTF-8 database."""

import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import make_url

from picket.app.datasets.store import list_datasets
from picket.app.db.database import Database
from picket.app.db.tables import JobRow
from picket.app.jobs.queue import list_jobs
from picket.app.schemas.jobs import Rank
from tests.postgres import SERVER_USER
from tests.processes import find_free_port, stop_process, wait_until
from tests.workloads import (
    get_job,
    run_queued_jobs,
    submit_enrolments,
    submit_job,
    upload_dataset,
)

PGBOUNCER_CONFIG = """
[databases]
* = host=127.0.0.1 port={postgres_port} user=picket
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def pgbouncer_url(postgres_url):
    """The URL of an empty database behind PgBouncer in transaction mode."""
    program = shutil.which("pgbouncer", path="/usr/sbin:/usr/bin:/usr/local/bin")
    if not program:
        pytest.skip("PgBouncer is not installed: apt-get install pgbouncer")
    url, port = make_url(postgres_url), find_free_port()
    with tempfile.TemporaryDirectory(prefix="picket-pgbouncer-") as directory:
        if SERVER_USER:
            shutil.chown(directory, SERVER_USER)
        config_path = Path(directory, "pgbouncer.ini")
        config_path.write_text(PGBOUNCER_CONFIG.format(postgres_port=url.port, port=port))
        process = subprocess.Popen([program, "--quiet", config_path], user=SERVER_USER)
        try:
            wait_until(lambda: is_listening(port))
            yield url.set(port=port).render_as_string()
        finally:
            stop_process(process)


def test_concurrent_transactions_and_jobs_work_through_pgbouncer(pgbouncer_url, monkeypatch):
    monkeypatch.setenv("PICKET_DATABASE_URL", pgbouncer_url)
    with closing(Database(pgbouncer_url)) as database:
        (job_id,) = submit_enrolments(database)

        def count_jobs(_):
            with database.begin_read() as session:
                return len(list_jobs(session))

        with ThreadPoolExecutor(8) as executor:
            assert set(executor.map(count_jobs, range(200))) == {1}
        run_queued_jobs(database)
        assert get_job(database, job_id).status == "succeeded"


def test_postgres_scheme_is_accepted(postgres_url):
    with closing(Database(postgres_url.replace("postgresql://", "postgres://"))) as database:
        assert submit_enrolments(database) == [1]


def test_sql_ascii_database_stores_unicode_text_and_json(shared_cluster):
    name = "zażółć-日本.csv"
    with closing(Database(shared_cluster.create_database(encoding="SQL_ASCII"))) as database:
        dataset_id = upload_dataset(database, b"1,2\n", kind="connections", name=name)
        job_id = submit_job(database, Rank(datasets=[dataset_id], table={"label": name}))
        with database.begin_read() as session:
            assert [dataset.name for dataset in list_datasets(session)] == [name]
            assert session.get_one(JobRow, job_id).spec["table"]["label"] == name
