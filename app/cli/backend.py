"""The target of a command: a server if `--url` is given, otherwise the local registry."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated
lazy import tarfile
lazy import tempfile

import typer
lazy import numpy as np
lazy from pydantic import TypeAdapter

from picket.app.cli.output import print_read_report, show_progress
from picket.app.schemas.access import get_local_caller
from picket.training.core.errors import PicketError
from picket.training.data.verdicts import Detector, Reason, Verdicts
lazy from picket.app.api.application import create_app
lazy from picket.app.api.middleware.authentication import LoopbackAuthenticator
lazy from picket.app.client import Client
lazy from picket.app.client.http import InProcessTransport
lazy from picket.app.core.settings import load_settings
lazy from picket.app.db.database import Database
lazy from picket.app.registry.models import load_model, unpack_model
lazy from picket.app.runtime import Runtime
lazy from picket.app.schemas.connections import ResultRead
lazy from picket.app.schemas.jobs import JobSpec
lazy from picket.training.connections.model import ConnectionModel
lazy from picket.training.data.sources import Source, list_data_files
lazy from picket.training.data.table import Table
lazy from picket.training.loading.inputs import open_inputs
lazy from picket.training.loading.reduction import reduce_sensor_data
lazy from picket.training.loading.sensor_data import ReadReport

MAX_RECORDS_PER_REQUEST = 10_000


@dataclass
class Backend:
    """The `--url` and `--key` options."""

    url: Annotated[
        str | None,
        typer.Option(
            envvar="PICKET_URL",
            help="Use this server instead of the local registry.",
            rich_help_panel="Server",
        ),
    ] = None
    key: Annotated[
        str | None,
        typer.Option(
            envvar="PICKET_API_KEY",
            help="The API key. Prefer the environment variable: arguments are visible in `ps`.",
            rich_help_panel="Server",
        ),
    ] = None

    def open_client(self, *, analyse: bool = False) -> Client:
        """Return a client. Without `url` it calls the API in this process, with no key.

        With `analyse`, a local client runs the pending analyses of ingested data when it opens and
        when it closes. A server does that in the background.
        """
        if self.url:
            return Client(self.url, self.key)
        runtime = Runtime(load_settings())

        def close_runtime() -> None:
            with closing(runtime.database):
                if analyse:
                    runtime.analyser.finish_analyses()

        if analyse:
            runtime.analyser.finish_analyses()
        app = create_app(runtime, LoopbackAuthenticator(get_local_caller()))
        return Client("http://localhost", transport=InProcessTransport(app, close_runtime))

    def load_model(self, name: str, version: int | None) -> ConnectionModel:
        """Load a version, or the live one. Downloading it from a server requires an admin key."""
        if self.url:
            with self.open_client() as client:
                return unpack_model(client.models.export_version(name, version))
        with open_local_database() as database, database.begin_read() as session:
            _, model = load_model(session, name, version)
        return model


@contextmanager
def open_local_database() -> Iterator[Database]:
    """Open the registry that `PICKET_DATABASE_URL` names."""
    with closing(Database(load_settings().database_url)) as database:
        yield database


@contextmanager
def _open_upload(source: Source) -> Iterator[IO[bytes]]:
    """Open a file, or a temporary tar archive of the data files in a directory."""
    if source.directory is None:
        with source.open() as file:
            yield file
        return
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
            for path in sorted(list_data_files(source.directory)):
                archive.add(path, str(path.relative_to(source.directory)))
        file.seek(0)
        yield file


def upload_connections(
    client: Client, paths: Sequence[Path], label_column: str | None, name: str | None = None
) -> Iterator[int]:
    """Upload `paths`, and yield the id of each dataset. By default, it is named after its path.

    Sensor data becomes one reduced dataset, because a connection may span several files.
    """
    sources = list(map(Source.from_path, paths))
    # A pipe cannot be read again after detection, so `upload` reduces it instead.
    if all(source.path or source.directory for source in sources):
        with closing(open_inputs(sources)) as inputs:
            if inputs.kind:
                report = ReadReport()
                chunks = reduce_sensor_data(inputs, report, label_column)
                yield client.datasets.upload_chunks(chunks, name or inputs.name, label_column).id
                print_read_report(report)
                return
    for source in sources:
        with _open_upload(source) as file:
            yield client.datasets.upload(file, name or source.name, label_column).id


def run_remote_job[Result](
    client: Client,
    paths: Sequence[Path],
    build_spec: Callable[[list[int]], JobSpec],
    result_type: type[Result],
    label_column: str | None = None,
) -> Result:
    """Upload files of connection records, run a job on them and return its result.

    `build_spec` receives the ids of the uploaded datasets. The datasets are always deleted
    afterwards, and Ctrl-C cancels the job.
    """
    with ExitStack() as cleanup, show_progress() as progress:
        dataset_ids = []
        progress("Uploading", 0)
        for dataset_id in upload_connections(client, paths, label_column):
            dataset_ids.append(dataset_id)
            cleanup.callback(_run_cleanup, client.datasets.delete_dataset, dataset_id)
        progress("Uploading", 1)
        job = client.jobs.submit(build_spec(dataset_ids))
        try:
            result = client.jobs.wait(job.id, progress).result
        except KeyboardInterrupt:
            _run_cleanup(client.jobs.cancel_job, job.id)
            raise
    return TypeAdapter(result_type).validate_python(result)


def _run_cleanup(send_request: Callable[[int], object], resource_id: int) -> None:
    """Send a clean-up request, ignoring an error that would mask the job's own result."""
    with suppress(PicketError):
        send_request(resource_id)


@dataclass(slots=True)
class _ExplainedVerdicts(Verdicts):
    """Verdicts with the reasons that arrived in the same response."""

    reasons: list[list[Reason]] | None = None


class RemoteModel:
    """A `ConnectionScorer` that scores through a server's `/classify` route.

    The version number is resolved once, so a promotion cannot change the model during a file.
    With `prefetch_reasons`, one request returns both the verdicts and their reasons.
    """

    def __init__(
        self, client: Client, name: str, version: int | None, *, prefetch_reasons: bool
    ) -> None:
        self._client = client
        self._prefetch_reasons = prefetch_reasons
        self._detail = client.models.get_version(name, version)
        self.schema = self._detail.record
        self.classes = tuple(self._detail.classes)

    def score_table(self, table: Table, detector: Detector = "fused") -> Verdicts:
        results = self._request_results(table, detector, explain=self._prefetch_reasons)
        scores = [[result.scores[name] for name in self.classes] for result in results]
        return _ExplainedVerdicts(
            self.classes,
            labels=np.array([self.classes.index(result.label) for result in results], np.int32),
            scores=np.array(scores, np.float32).reshape(-1, len(self.classes)),
            novelty=np.array([result.novelty for result in results], np.float32),
            overruled=np.array([result.overruled for result in results], np.bool_),
            suspicion=np.array([result.suspicion for result in results], np.float32),
            reasons=[result.reasons for result in results] if self._prefetch_reasons else None,
        )

    def explain_verdicts(
        self, table: Table, verdicts: Verdicts, detector: Detector = "fused"
    ) -> list[list[Reason]]:
        if isinstance(verdicts, _ExplainedVerdicts) and verdicts.reasons is not None:
            return verdicts.reasons
        return [result.reasons for result in self._request_results(table, detector, explain=True)]

    def _request_results(self, table: Table, detector: Detector, explain: bool) -> list[ResultRead]:
        features = list(enumerate(table.schema.names))
        results = []
        for start in range(0, len(table), MAX_RECORDS_PER_REQUEST):
            rows = range(start, min(start + MAX_RECORDS_PER_REQUEST, len(table)))
            results += self._client.connections.classify_records(
                [{name: table.get_value(row, index) for index, name in features} for row in rows],
                model=self._detail.model,
                version=self._detail.version,
                detector=detector,
                explain=explain,
            ).results
        return results
