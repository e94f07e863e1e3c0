"""The `picket train` commands."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from picket.app.cli.backend import Backend, open_local_database, run_remote_job
from picket.app.cli.models import print_model_card, print_version_status
from picket.app.cli.options import (
    DEFAULT_RANKING,
    DEFAULT_TRAINING,
    AuditHostOption,
    BudgetOption,
    ClassifierOption,
    ColumnOptions,
    CommandFlagsFlag,
    CommandGroup,
    ForceFlag,
    InputFiles,
    JsonFlag,
    ModelOption,
    PromoteFlag,
    RankingCriteria,
    SeedOption,
    declare_ranking_option,
)
from picket.app.cli.output import (
    print_diagnostic,
    print_json,
    print_schema_decisions,
    print_table,
    show_progress,
)
from picket.app.schemas.access import get_local_caller
from picket.app.schemas.constants import DEFAULT_MODEL, validate_name
from picket.training.connections.options import TrainingOptions
from picket.training.masquerade.options import EnrolOptions, Method
from picket.training.ranking.options import FeatureSetName
from picket.training.som.fitting import SomTrainingMethod
lazy from picket.app.core.settings import load_settings
lazy from picket.app.profiles.enrolment import enrol_users
lazy from picket.app.registry.models import describe_version, store_model
lazy from picket.app.schemas.jobs import TrainConnections, TrainConnectionsResult
lazy from picket.app.schemas.models import VersionDetail
lazy from picket.app.schemas.users import EnrolmentResponse
lazy from picket.training.commands.histories import Histories, read_history_files
lazy from picket.training.connections.training import train_connection_model
lazy from picket.training.core.parallel import use_dask_scheduler
lazy from picket.training.data.sources import Source
lazy from picket.training.data.table import Table
lazy from picket.training.loading.tables import read_training_table
lazy from picket.training.tabular.columns import SchemaDecisions, TableOptions

DEFAULT_ENROLMENT = EnrolOptions()

commands = CommandGroup(help="Train a connection model, or enrol users.", no_args_is_help=True)

declare_som_option = functools.partial(typer.Option, rich_help_panel="Self-organising map")
HistoryPaths = Annotated[
    list[Path],
    typer.Argument(
        exists=True,
        metavar="PATH...",
        help="Shell histories, audit logs, or directories with a file named after each user.",
    ),
]
CommandLimitOption = Annotated[
    int | None,
    typer.Option("--first", min=1, metavar="N", help="Use only each user's first N commands."),
]


@commands.command("connections")
def train_connections(
    files: InputFiles,
    columns: ColumnOptions,
    criteria: RankingCriteria,
    backend: Backend,
    model: ModelOption = DEFAULT_MODEL,
    false_alarm_budget: BudgetOption = DEFAULT_TRAINING.false_alarm_budget,
    seed: SeedOption = DEFAULT_TRAINING.seed,
    promote: PromoteFlag = False,
    force: ForceFlag = False,
    feature_set: Annotated[
        FeatureSetName,
        declare_ranking_option(
            metavar="NAME",
            help="The SVMs' features: auto (the smallest set with no loss in validation), all, "
            "important, important-secondary or union. Prefix the last three with svdf- for the "
            "SVDF ranking, and then with paper- for Mukkamala and Sung's lists.",
        ),
    ] = DEFAULT_RANKING.feature_set,
    classifier: ClassifierOption = DEFAULT_RANKING.classifier,
    map_training: Annotated[
        SomTrainingMethod, declare_som_option(help="How training rows are selected.")
    ] = DEFAULT_TRAINING.map_training,
    map_size: Annotated[
        int, declare_som_option(help="The number of units along each side.")
    ] = DEFAULT_TRAINING.map_size,
    exclude_cluster: Annotated[
        list[int] | None, declare_som_option(help="Exclude a baseline's cluster. Repeatable.")
    ] = None,
    keep_cluster: Annotated[
        list[int] | None, declare_som_option(help="Do not trim this cluster. Repeatable.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train on connection records. Unlabelled records are used as a baseline of normal traffic."""
    validate_name(model)
    table_options = columns.to_table_options()
    options = TrainingOptions(
        false_alarm_budget=false_alarm_budget,
        seed=seed,
        ranking=criteria.to_ranking_options(classifier, feature_set),
        map_training=map_training,
        map_size=map_size,
        exclude_clusters=tuple(exclude_cluster or ()),
        keep_clusters=tuple(keep_cluster or ()),
    )
    if backend.url:
        detail, decisions = _train_on_server(backend, files, model, table_options, options)
    else:
        detail, decisions = _train_locally(files, model, table_options, options)
    try:
        if promote and not detail.live:
            with backend.open_client() as client:
                client.models.promote_version(model, detail.version, force=force)
            detail.live = True
    finally:
        # The version is stored even if its promotion is rejected.
        if as_json:
            print_json(dict(detail) | {"decisions": decisions})
        else:
            print_model_card(detail)
            print_version_status(detail)


def read_training_files(
    files: Sequence[Path], options: TableOptions
) -> tuple[Table, SchemaDecisions]:
    """Read `files` into one training table, and print the inferred role of each column."""
    with show_progress() as progress:
        sources = [Source.from_path(path) for path in files]
        table, decisions = read_training_table(
            sources, options, progress, internal_networks=load_settings().internal_networks
        )
    print_schema_decisions(decisions)
    return table, decisions


def _train_locally(
    files: Sequence[Path], name: str, table_options: TableOptions, options: TrainingOptions
) -> tuple[VersionDetail, SchemaDecisions]:
    # The registry is opened first, so that an unusable one is reported before training.
    with open_local_database() as database:
        table, decisions = read_training_files(files, table_options)
        with use_dask_scheduler(load_settings().dask_scheduler), show_progress() as progress:
            model = train_connection_model(table, options, progress)
        with database.begin_write() as session:
            version = store_model(session, name, model, actor=get_local_caller().name)
            return describe_version(session, name, version.number), decisions


def _train_on_server(
    backend: Backend,
    files: Sequence[Path],
    name: str,
    table_options: TableOptions,
    options: TrainingOptions,
) -> tuple[VersionDetail, SchemaDecisions]:
    def build_spec(datasets: list[int]) -> TrainConnections:
        return TrainConnections(datasets=datasets, model=name, table=table_options, options=options)

    with backend.open_client() as client:
        result = run_remote_job(
            client, files, build_spec, TrainConnectionsResult, table_options.label
        )
        print_schema_decisions(result.decisions)
        return client.models.get_version(name, result.version), result.decisions


@commands.command("commands")
def train_profiles(
    backend: Backend,
    paths: HistoryPaths,
    user: Annotated[
        str | None, typer.Option(help="The owner of a history, or the user to select from a log.")
    ] = None,
    max_commands: CommandLimitOption = None,
    method: Annotated[
        Method, typer.Option(metavar="NAME", help="The scoring method, e.g. one-class-svm-binary.")
    ] = DEFAULT_ENROLMENT.method,
    false_alarm_budget: BudgetOption = DEFAULT_ENROLMENT.false_alarm_budget,
    flags: CommandFlagsFlag = False,
    host: AuditHostOption = None,
    promote: PromoteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Enrol users from their command histories, or train their next profile versions."""
    options = EnrolOptions(method, false_alarm_budget)
    full_histories = read_history_files(
        paths, user=user, host=host, flags=flags, on_warning=print_diagnostic
    )
    histories = {
        name: replace(history, commands=history.commands[:max_commands])
        for name, history in full_histories.items()
    }
    if backend.url:
        with backend.open_client() as client:
            response = client.users.enrol_users(histories, options, promote=promote)
    else:
        response = _enrol_locally(histories, options, promote)
    if as_json:
        print_json(response)
    else:
        _print_enrolment(response)


def _enrol_locally(histories: Histories, options: EnrolOptions, promote: bool) -> EnrolmentResponse:
    actor = get_local_caller().name
    with (
        open_local_database() as database,
        use_dask_scheduler(load_settings().dask_scheduler),
        show_progress() as progress,
    ):
        return enrol_users(
            database, histories, options, actor=actor, promote=promote, progress=progress
        )


def _print_enrolment(response: EnrolmentResponse) -> None:
    rows = [
        [
            version.user,
            version.version,
            "live" if version.live else "",
            version.source,
            f"{version.commands:,}",
            f"{version.distinct_commands:,}",
            f"{version.threshold:.3g}",
        ]
        for version in response.users
    ]
    print_table(["user", "version", "live", "source", "commands", "distinct", "threshold"], rows)
    for user, reason in response.skipped.items():
        print_diagnostic(f"Not enrolled: {user} has {reason}.")
    if unpromoted := next((version for version in response.users if not version.live), None):
        print_diagnostic(
            "A later version is not live until it is promoted: train with --promote, or run "
            f"picket users promote {shlex.quote(unpromoted.user)} {unpromoted.version}"
        )
