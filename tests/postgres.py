"""Temporary PostgreSQL clusters, run from Debian's packages."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.processes import find_free_port, wait_until

# PostgreSQL refuses to run as root.
SERVER_USER = "nobody" if os.geteuid() == 0 else None


def find_postgres_program(name):
    path = max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    return path or pytest.skip("PostgreSQL is not installed: apt-get install postgresql")


class Cluster:
    def __init__(self, directory):
        self._directory = directory
        self._port = find_free_port()
        self._database_numbers = itertools.count()
        subprocess.run(
            [
                find_postgres_program("initdb"),
                "-U",
                "picket",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "--locale=C",
                "-N",
                ".",
            ],
            cwd=directory,
            user=SERVER_USER,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def start(self):
        options = ["-D", ".", "-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-F"]
        self._process = subprocess.Popen(
            [find_postgres_program("postgres"), *options],
            cwd=self._directory,
            user=SERVER_USER,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._is_ready)

    def stop(self):
        """Stop in fast mode, which closes open connections as a service restart does."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def create_database(self, encoding="UTF8"):
        name = f"registry_{next(self._database_numbers)}"
        with self._connect() as connection:
            connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
        return self._build_url(name)

    def _build_url(self, name):
        return f"postgresql://picket@127.0.0.1:{self._port}/{name}"

    def _connect(self):
        return pytest.importorskip("psycopg").connect(self._build_url("postgres"), autocommit=True)

    def _is_ready(self):
        assert self._process.poll() is None, "PostgreSQL did not start"
        try:
            with self._connect():
                return True
        except pytest.importorskip("psycopg").OperationalError:
            return False


@contextmanager
def run_cluster():
    # SERVER_USER cannot access pytest's temporary directories, which have mode 0700.
    with tempfile.TemporaryDirectory(prefix="picket-postgres-") as directory:
        if SERVER_USER:
            shutil.chown(directory, SERVER_USER)
        cluster = Cluster(directory)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="session")
def shared_cluster():
    with run_cluster() as cluster:
        yield cluster


@pytest.fixture
def dedicated_cluster():
    """A cluster that the test may stop and start."""
    with run_cluster() as cluster:
        yield cluster


@pytest.fixture
def postgres_url(shared_cluster):
    """The URL of an empty database."""
    return shared_cluster.create_database()
