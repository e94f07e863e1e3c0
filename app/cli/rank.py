"""The `picket rank` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from picket.app.cli.backend import Backend, run_remote_job
from picket.app.cli.options import (
    DEFAULT_RANKING,
    ClassifierOption,
    ColumnOptions,
    CommandGroup,
    JsonFlag,
    ModelOption,
    RankingCriteria,
    SeedOption,
    VersionOption,
)
from picket.app.cli.output import (
    format_percent,
    print_json,
    print_notes,
    print_result,
    print_schema_decisions,
    print_table,
    show_progress,
)
from picket.app.cli.train import read_training_files
from picket.app.schemas.constants import DEFAULT_MODEL
from picket.training.core.errors import InputError
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.results import (
    FeatureChoice,
    ImportanceLevel,
    Ranking,
    RankingAgreement,
    RankingMethod,
)
lazy from picket.app.core.settings import load_settings
lazy from picket.app.schemas.jobs import Rank, RankResult
lazy from picket.app.schemas.rankings import (
    RankedFeatureRead,
    RankingRead,
    describe_ranking,
    format_ranking_csv,
    select_classes,
)
lazy from picket.training.core.parallel import use_dask_scheduler
lazy from picket.training.data.schema import Schema
lazy from picket.training.data.table import Table
lazy from picket.training.ranking.ranker import compare_classifiers, rank_features
lazy from picket.training.tabular.columns import TableOptions

commands = CommandGroup()


@commands.command("rank")
def show_ranking(
    criteria: RankingCriteria,
    columns: ColumnOptions,
    backend: Backend,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            exists=True,
            allow_dash=True,
            help="Labelled records to rank; nothing is stored. Omit to show a stored ranking.",
        ),
    ] = None,
    model: ModelOption = DEFAULT_MODEL,
    version: VersionOption = None,
    method: Annotated[RankingMethod, typer.Option(help="The ranking to show.")] = "performance",
    class_name: Annotated[str | None, typer.Option("--class", help="Only this class.")] = None,
    level: Annotated[ImportanceLevel | None, typer.Option(help="Only this level.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Rank with both an SVM and a neural network.")
    ] = False,
    output_format: Annotated[Literal["table", "csv"], typer.Option("--format")] = "table",
    as_json: JsonFlag = False,
    seed: SeedOption = 0,
    classifier: ClassifierOption = DEFAULT_RANKING.classifier,
) -> None:
    """Rank the features by their importance for each class."""
    options = criteria.to_ranking_options(classifier)
    table_options = columns.to_table_options()
    if not files:
        if compare or seed or options != DEFAULT_RANKING or table_options != TableOptions():
            raise InputError(
                "--compare, --seed and the ranking and column options require a file, because "
                "a stored ranking is fixed at training time",
                code="conflicting_options",
            )
        with backend.open_client() as client:
            ranking = client.rankings.get_ranking(
                model, version=version, method=method, class_name=class_name, level=level
            )
    elif model != DEFAULT_MODEL or version:
        message = "--model and --version select a stored ranking, and cannot be used with a file"
        raise InputError(message, code="conflicting_options")
    elif compare:
        if output_format == "csv" or level or method == "svdf":
            message = "--compare cannot be used with --format csv, --level or --method svdf"
            raise InputError(message, code="conflicting_options")
        table, _ = read_training_files(files, table_options)
        _run_comparison(table, options, seed, class_name, as_json)
        return
    else:
        rankings, schema = _rank_files(backend, files, table_options, options, seed)
        rankings[0].require_ranked_classes()
        ranking = describe_ranking(rankings, schema, method, class_name, level)

    if as_json:
        print_json(ranking)
    elif output_format == "csv":
        print_result(format_ranking_csv(ranking).replace("\r\n", "\n").removesuffix("\n"))
    else:
        _print_ranking(ranking)


def _rank_files(
    backend: Backend,
    files: Sequence[Path],
    table_options: TableOptions,
    options: RankingOptions,
    seed: int,
) -> tuple[tuple[Ranking, ...], Schema]:
    """Compute each method's ranking, in a job on the server or else in this process."""
    if not backend.url:
        table, _ = read_training_files(files, table_options)
        with use_dask_scheduler(load_settings().dask_scheduler), show_progress() as progress:
            return rank_features(table, options, seed, progress), table.schema

    def build_spec(datasets: list[int]) -> Rank:
        return Rank(datasets=datasets, table=table_options, options=options, seed=seed)

    with backend.open_client() as client:
        result = run_remote_job(client, files, build_spec, RankResult, table_options.label)
    print_schema_decisions(result.decisions)
    return result.rankings, result.schema_


def _run_comparison(
    table: Table, options: RankingOptions, seed: int, class_name: str | None, as_json: bool
) -> None:
    """Rank with an SVM and with a neural network, and print both results."""
    with use_dask_scheduler(load_settings().dask_scheduler), show_progress() as progress:
        svm_ranking, comparisons = compare_classifiers(table, options, seed, progress)
    svm_ranking.require_ranked_classes()
    comparisons = {name: comparisons[name] for name in select_classes(svm_ranking, class_name)}
    if as_json:
        print_json(comparisons)
        return
    rows = [
        [
            name,
            classifier,
            format_percent(result.accuracy),
            format_percent(result.false_positive_rate),
            format_percent(result.false_negative_rate),
            ", ".join(result.important),
        ]
        for name, comparison in comparisons.items()
        for classifier, result in (("svm", comparison.svm), ("network", comparison.network))
    ]
    print_table(["Class", "Classifier", "Accuracy", "FP", "FN", "Important"], rows)
    agreements = {name: comparison.agreement for name, comparison in comparisons.items()}
    _print_agreements(agreements, "the SVM and the network")
    print_notes(svm_ranking.notes)


def _print_ranking(ranking: RankingRead) -> None:
    source = f" of {ranking.model} version {ranking.version}" if ranking.model else ""
    if ranking.method == "performance":
        method_headers = ["Points lost", "FP", "FN", "Rule"]
        print_result(
            f"Performance-based ranking{source} ({ranking.classifier}, {ranking.rows:,} rows)\n"
            "Without each feature: accuracy lost, and the false positive and negative rates."
        )
    else:
        method_headers = ["Weight", "Description"]
        print_result(
            f"SVDF ranking{source} ({ranking.rows:,} rows)\n"
            "A weight is positive if higher values, or the named category, indicate the class."
        )
    for name, entries in ranking.classes.items():
        rows = [
            [entry.rank, entry.number, entry.feature, entry.level, *_format_method_cells(entry)]
            for entry in entries
        ]
        print_table(["Rank", "No.", "Feature", "Level", *method_headers], rows, title=f"\n{name}")
    _print_agreements(ranking.agreement, "the two methods")
    if ranking.feature_set:
        _print_feature_choice(ranking.feature_set)
    print_notes(ranking.notes)


def _format_method_cells(entry: RankedFeatureRead) -> list[str]:
    """Format the ablation result of a performance-based entry, or the weight of an SVDF entry."""
    if evidence := entry.evidence:
        rates = (evidence.false_positive_rate, evidence.false_negative_rate)
        return [f"{entry.score:.2f}", *map(format_percent, rates), evidence.rule]
    category = f" ({entry.category})" if entry.category else ""
    return [f"{entry.weight:+.3f}{category}", entry.description]


def _print_agreements(agreements: Mapping[str, RankingAgreement], subject: str) -> None:
    rows = [
        [
            name,
            f"{agreement.overlap:.0%}",
            f"{agreement.rank_correlation:.2f}",
            ", ".join(agreement.shared_important),
        ]
        for name, agreement in agreements.items()
    ]
    headers = ["Class", "Overlap", "Rank correlation", "Important in both"]
    print_table(headers, rows, title=f"\nAgreement between {subject}")


def _print_feature_choice(choice: FeatureChoice) -> None:
    sizes = ", ".join(f"{name} {len(features)}" for name, features in choice.sets.items())
    print_result(f"\nThe SVMs use the feature set '{choice.name}'. Features: {sizes}.")
    rows = []
    for trial in choice.trials:
        rates = trial.accuracy, trial.macro_f1, trial.false_alarm_rate, trial.unseen_detection_rate
        rows.append([trial.name, f"{trial.mean_features:.1f}", *map(format_percent, rates)])
    if rows:
        headers = ["Set", "Features", "Accuracy", "Macro-F1", "False alarms", "Unseen detected"]
        print_table(headers, rows)
