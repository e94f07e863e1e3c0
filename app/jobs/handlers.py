"""The handler of each job kind.

A handler does the computation without writing to the registry, and returns a `CommitCallback`.
The library imports are lazy because a process runs only one handler.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any
from urllib.parse import quote

from pydantic import TypeAdapter
from sqlalchemy.orm import Session

from picket.app.datasets.store import get_dataset, read_chunks
from picket.app.db.database import Database
from picket.app.errors import ConflictError
from picket.app.registry.models import MODELS, load_model, promote_model, store_model
from picket.app.schemas.jobs import (
    EnrolledUser,
    Evaluate,
    EvaluateResult,
    JobSpec,
    Rank,
    RankResult,
    RenewBaseline,
    RenewBaselineResult,
    StoredJobSpec,
    TrainCommands,
    TrainCommandsResult,
    TrainConnections,
    TrainConnectionsResult,
)
from picket.training.core.progress import ProgressCallback
from picket.training.data.addresses import Network
from picket.training.data.sources import Source
lazy from picket.app.baselines.candidates import store_candidate, train_candidate
lazy from picket.app.profiles.enrolment import decode_history_chunk, fit_profiles, store_profiles
lazy from picket.training.commands.histories import merge_histories
lazy from picket.training.connections.evaluation import evaluate_model
lazy from picket.training.connections.training import train_connection_model
lazy from picket.training.loading.tables import read_batches, read_training_table
lazy from picket.training.ranking.ranker import rank_features

type CommitCallback = Callable[[Session], object]
"""Stores a job's output and returns its result, in the transaction that marks it succeeded."""


@dataclass(frozen=True)
class JobContext:
    """The resources of a running job. `actor` is the name of the key that submitted it."""

    database: Database
    actor: str
    progress: ProgressCallback
    internal_networks: Sequence[Network]

    def build_sources(self, dataset_ids: Sequence[int]) -> list[Source]:
        """Return a source for each dataset, with its upload name for use in error messages."""
        with self.database.begin_read() as session:
            rows = [get_dataset(session, dataset_id) for dataset_id in dataset_ids]
        return [Source(row.name, partial(self._download_dataset, row.id)) for row in rows]

    def _download_dataset(self, dataset_id: int) -> IO[bytes]:
        # An anonymous temporary file is deleted even if this process is killed.
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the reader closes it)
        file.writelines(read_chunks(self.database, dataset_id))
        file.seek(0)
        return file


def execute_job(stored_spec: dict[str, Any], context: JobContext) -> CommitCallback:
    """Validate `stored_spec`, the JSON of a submitted job, and run the handler for its kind."""
    spec: JobSpec | RenewBaseline = TypeAdapter(StoredJobSpec).validate_python(stored_spec)
    match spec:
        case TrainConnections():
            return _train_connections(spec, context)
        case RenewBaseline():
            return _renew_baseline(spec, context)
        case TrainCommands():
            return _train_commands(spec, context)
        case Rank():
            return _rank_features(spec, context)
        case Evaluate():
            return _evaluate_model(spec, context)


def _train_connections(spec: TrainConnections, context: JobContext) -> CommitCallback:
    sources = context.build_sources(spec.datasets)
    table, decisions = read_training_table(
        sources, spec.table, context.progress, internal_networks=context.internal_networks
    )
    model = train_connection_model(table, spec.options, context.progress)

    def commit_model(session: Session) -> TrainConnectionsResult:
        number = store_model(session, spec.model, model, actor=context.actor).number
        promotion_error = None
        if spec.promote:
            try:
                promote_model(session, spec.model, number, actor=context.actor)
            except ConflictError as error:
                # The job still succeeds, so that the trained version is not discarded.
                promotion_error = str(error)
        is_live = MODELS.get_model(session, spec.model).live_version == number
        link = f"/models/{spec.model}/versions/{number}"
        return TrainConnectionsResult(spec.model, number, is_live, link, decisions, promotion_error)

    return commit_model


def _renew_baseline(spec: RenewBaseline, context: JobContext) -> CommitCallback:
    model = train_candidate(context.database, spec, context.progress)

    def commit_candidate(session: Session) -> RenewBaselineResult:
        number = store_candidate(session, spec, model)
        return RenewBaselineResult(spec.model, number, f"/models/{spec.model}/versions/{number}")

    return commit_candidate


def _train_commands(spec: TrainCommands, context: JobContext) -> CommitCallback:
    database, progress = context.database, context.progress
    histories = merge_histories(
        decode_history_chunk(chunk)
        for dataset_id in spec.datasets
        for chunk in read_chunks(database, dataset_id)
    )
    fitted = fit_profiles(
        database, histories, spec.options, max_commands=spec.first, progress=progress
    )

    def commit_profiles(session: Session) -> TrainCommandsResult:
        enrolment = store_profiles(session, fitted, actor=context.actor, promote=spec.promote)
        users = {}
        for profile in enrolment.users:
            link = f"/users/{quote(profile.user, safe='')}"
            users[profile.user] = EnrolledUser(profile.version, profile.live, link)
        return TrainCommandsResult(users, enrolment.skipped)

    return commit_profiles


def _rank_features(spec: Rank, context: JobContext) -> CommitCallback:
    sources = context.build_sources(spec.datasets)
    table, decisions = read_training_table(sources, spec.table, context.progress)
    rankings = rank_features(table, spec.options, spec.seed, context.progress)
    rankings[0].require_ranked_classes()
    return lambda _: RankResult(rankings, table.schema, decisions)


def _evaluate_model(spec: Evaluate, context: JobContext) -> CommitCallback:
    with context.database.begin_read() as session:
        version, model = load_model(session, spec.model, spec.version)
    sources = context.build_sources(spec.datasets)
    context.progress("Evaluating", 0)
    batches = (
        batch
        for source in sources
        for batch in read_batches(source, model.schema, labelled=True, classes=model.classes)
    )
    evaluation = evaluate_model(model, batches, spec.detector)
    return lambda _: EvaluateResult(spec.model, version.number, evaluation)
