"""The `picket evaluate` commands: metrics of a model, and reproductions of published results."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
lazy import msgspec

from picket.app.cli.backend import Backend
from picket.app.cli.models import print_confusion_matrix
from picket.app.cli.options import (
    DEFAULT_TRAINING,
    BudgetOption,
    ColumnOptions,
    CommandGroup,
    DetectorOption,
    InputFiles,
    JsonFlag,
    ModelOption,
    RankingCriteria,
    SeedOption,
    VersionOption,
)
from picket.app.cli.output import (
    MAX_WARNING_COUNT,
    format_percent,
    print_diagnostic,
    print_json,
    print_read_report,
    print_result,
    print_table,
    show_progress,
)
from picket.app.cli.train import DEFAULT_ENROLMENT
from picket.app.schemas.constants import DEFAULT_MODEL
from picket.training.connections.options import MAX_MAP_SIZE, TrainingOptions
from picket.training.core.errors import InputError
from picket.training.masquerade.options import METHODS, Method
lazy from picket.training.connections.card import Evaluation
lazy from picket.training.connections.evaluation import evaluate_model
lazy from picket.training.connections.training import evaluate_unseen_attacks
lazy from picket.training.data.sources import Source
lazy from picket.training.data.table import Table
lazy from picket.training.datasets.download import KDD_TEST_FILE, KDD_TRAINING_FILE
lazy from picket.training.loading.tables import read_batches, read_table, read_training_table
lazy from picket.training.papers import masquerade as masquerade_paper
lazy from picket.training.papers.masquerade_plots import save_plots
lazy from picket.training.papers.som import SomComparison, SomMethodResult, compare_training_methods
lazy from picket.training.papers.svm import ReproducedRow, reproduce_tables
lazy from picket.training.tabular.columns import TableOptions

DataDirectoryOption = Annotated[
    Path, typer.Option("--data", file_okay=False, help="The output of `picket datasets fetch`.")
]


class _DefaultCommandGroup(TyperGroup):
    """Parses `picket evaluate FILE` as `picket evaluate files FILE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["files", *args]
        return super().parse_args(ctx, args)


commands = CommandGroup(
    cls=_DefaultCommandGroup,
    help="Evaluate a model (picket evaluate FILE), or reproduce published results.",
    no_args_is_help=True,
)


@commands.command("files")
def evaluate_files(
    backend: Backend,
    files: InputFiles,
    model_name: ModelOption = DEFAULT_MODEL,
    version: VersionOption = None,
    detector: DetectorOption = "fused",
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a model on labelled records. The word `files` is optional.

    With --url the model is downloaded and run locally, which requires an admin key.
    """
    model = backend.load_model(model_name, version)
    warnings: dict[str, None] = {}  # An insertion-ordered set.

    def read_labelled_batches() -> Iterator[Table]:
        for index, path in enumerate(files):
            progress("Scoring", index / len(files))
            source = Source.from_path(path)
            for batch in read_batches(
                source,
                model.schema,
                labelled=True,
                classes=model.classes,
                on_report=print_read_report,
            ):
                warnings.update(dict.fromkeys(batch.warnings[: MAX_WARNING_COUNT - len(warnings)]))
                yield batch

    with show_progress() as progress:
        evaluation = evaluate_model(model, read_labelled_batches(), detector)
    for warning in warnings:
        print_diagnostic(f"warning: {warning}")
    if as_json:
        print_json(evaluation)
    else:
        _print_evaluation(evaluation)


def _print_evaluation(evaluation: Evaluation) -> None:
    print_result(f"{evaluation.rows:,} rows, scored by the {evaluation.detector} detector.\n")
    print_confusion_matrix(evaluation)
    rows = [
        [
            attack.name,
            "seen" if attack.seen else "unseen",
            f"{attack.rows:,}",
            format_percent(attack.detection_rate),
        ]
        for attack in sorted(evaluation.attack_types, key=lambda attack: attack.seen)
    ]
    if rows:
        headers = ["Attack type", "In training", "Rows", "Detected"]
        print_table(headers, rows, title="\nBy attack type")
    metrics = [
        ("Detection rate", evaluation.detection_rate, ".2%"),
        ("  of types seen in training", evaluation.seen_detection_rate, ".2%"),
        ("  of unseen types", evaluation.unseen_detection_rate, ".2%"),
        ("False-alarm rate", evaluation.false_alarm_rate, ".2%"),
        ("Accuracy by class", evaluation.accuracy, ".2%"),
        ("Accuracy, attack or not", evaluation.attack_accuracy, ".2%"),
        ("F1, attack or not", evaluation.attack_f1, ".4f"),
        ("ROC area", evaluation.roc_area, ".4f"),
        ("KDD Cup cost", evaluation.cost, ".4f"),
        ("Rows flagged only by the SOM", evaluation.overruled or None, ","),
        ("Rows that were also training rows", evaluation.training_overlap, ".2%"),
    ]
    print_result("")
    for name, value, format_spec in metrics:
        if value is not None:
            print_result(f"{name:35}{value:>8{format_spec}}")


@commands.command("unseen-attacks")
def evaluate_held_out_types(
    files: InputFiles,
    columns: ColumnOptions,
    false_alarm_budget: BudgetOption = DEFAULT_TRAINING.false_alarm_budget,
    seed: SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Estimate the detection rate of new attacks by holding out each attack type in turn."""
    options = TrainingOptions(false_alarm_budget=false_alarm_budget, seed=seed)
    with show_progress() as progress:
        sources = [Source.from_path(path) for path in files]
        table, _ = read_training_table(sources, columns.to_table_options(), progress)
        result = evaluate_unseen_attacks(table, options, progress)
    if as_json:
        print_json(result)
        return
    rows = [
        *((attack.name, f"{attack.rows:,}", attack.detection_rates) for attack in result.types),
        ("Mean of the types", "", result.mean_detection_rates),
        ("False alarms", "", result.false_alarm_rates),
    ]
    print_table(
        ["Held-out type", "Rows", *result.false_alarm_rates],
        [[name, count, *map(format_percent, rates.values())] for name, count, rates in rows],
    )


@commands.command("paper-svm")
def reproduce_svm_paper(
    criteria: RankingCriteria,
    data_path: Annotated[
        Path,
        typer.Option("--data", help="The output of `picket datasets fetch`, or KDD's 10% file."),
    ] = Path("data"),
    seed: SeedOption = 0,
    run_count: Annotated[
        int, typer.Option("--runs", min=1, max=100, help="The number of seeds, from --seed up.")
    ] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Reproduce the tables of SVMs on ranked features in Mukkamala and Sung's slides."""
    options = criteria.to_ranking_options("svm")
    source = _open_dataset(data_path if data_path.is_file() else data_path / KDD_TRAINING_FILE)
    with show_progress() as progress:
        training_table, _ = read_training_table([source], TableOptions(), progress)
        result = reproduce_tables(training_table, range(seed, seed + run_count), options, progress)
    if as_json:
        print_json(msgspec.to_builtins(result))
        return
    print_result(
        f"Means over seeds {', '.join(map(str, result.seeds))}; published values in brackets.\n"
        f"{result.duplicate_test_fraction:.0%} of the test rows equal a training row."
    )
    for table in result.tables:
        print_table(
            ["Class", "Features", "Train s", "Test s", "Accuracy", "Recall", "On published list"],
            [[name, *_format_svm_row(row)] for name, row in table.classes.items()],
            title=f"\n{table.title} (slide {table.slide})",
        )
    for method, features_by_class in result.important.items():
        rows = [
            [name, " ".join(map(str, features.ours)), " ".join(map(str, features.printed))]
            for name, features in features_by_class.items()
        ]
        title = f"\nImportant features by the {method} ranking"
        print_table(["Class", "Measured", "Published"], rows, title=title)


def _format_svm_row(row: ReproducedRow) -> list[str]:
    measured, published = row.ours, row.printed
    return [
        f"{measured.features:.3g} ({published.features})",
        f"{measured.training_seconds:.3f} ({published.training_seconds:.2f})",
        f"{measured.testing_seconds:.3f} ({published.testing_seconds:.2f})",
        f"{measured.accuracy:.3f} ({published.accuracy:.2f})",
        f"{measured.recall:.1f}",
        f"{row.with_published_features.accuracy:.3f}" if row.with_published_features else "",
    ]


@commands.command("paper-som")
def reproduce_som_paper(
    data_directory: DataDirectoryOption = Path("data"),
    map_size: Annotated[
        int, typer.Option(min=2, max=MAX_MAP_SIZE, help="The number of units along each side.")
    ] = DEFAULT_TRAINING.map_size,
    seed: SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Compare standard, DSS and random SOM training, as in Wetmore et al."""
    training_source = _open_dataset(data_directory / KDD_TRAINING_FILE)
    test_source = _open_dataset(data_directory / KDD_TEST_FILE)
    with show_progress() as progress:
        training_table, _ = read_training_table([training_source], TableOptions(), progress)
        test_table = read_table(test_source, training_table.schema, labelled=True)
        comparison = compare_training_methods(training_table, test_table, map_size, seed, progress)
    if as_json:
        print_json(comparison)
        return
    columns = [_format_som_column(result, comparison) for result in comparison.methods.values()]
    print_table(
        ["", *comparison.methods],
        [[metric, *(column[metric] for column in columns)] for metric in columns[0]],
        title=f"A two-level SOM of {map_size} by {map_size} units, seed {seed}.\n",
    )


def _format_som_column(result: SomMethodResult, comparison: SomComparison) -> dict[str, str]:
    """Format one training method's metrics, keyed by their row headings."""
    speed_up = comparison.methods["standard"].cpu_seconds / result.cpu_seconds
    column = {
        "Detection": format_percent(result.detection_rate),
        "False positives": format_percent(result.false_alarm_rate),
    }
    for name, accuracy in result.category_accuracy.items():
        column[f"Accuracy on {name}"] = format_percent(accuracy)
    column["CPU seconds, training"] = f"{result.cpu_seconds:.3f}"
    column["Speed-up over standard"] = f"{speed_up:.1f}"
    column["CPU seconds, second level and labels"] = f"{result.labelling_cpu_seconds:.3f}"
    column["Presentations"] = f"{result.presentations:,}"
    for name, fraction in comparison.training_shares.items():
        column[f"Selected {name} ({fraction:.2%} of rows)"] = format_percent(result.selected[name])
    column["Quantisation error"] = f"{result.quantisation_error:.4f}"
    column["Topographic error"] = f"{result.topographic_error:.3f}"
    return column


def _open_dataset(path: Path) -> Source:
    if not path.is_file():
        raise InputError(f"{path} does not exist", code="dataset_missing")
    return Source.from_path(path)


@commands.command("paper-masquerade")
def reproduce_masquerade_paper(
    data_directory: DataDirectoryOption = Path("data"),
    method: Annotated[
        Method | None, typer.Option(help="Only this method.", show_default="all")
    ] = None,
    false_alarm_budget: BudgetOption = DEFAULT_ENROLMENT.false_alarm_budget,
    per_user: Annotated[bool, typer.Option("--per-user", help="Add a row for each user.")] = False,
    plot_directory: Annotated[
        Path, typer.Option("--plots", file_okay=False, help="The directory for the ROC plots.")
    ] = Path("plots"),
    as_json: JsonFlag = False,
) -> None:
    """Reproduce Wang and Stolfo's masquerade experiments: Schonlau's protocol and 1v49."""
    dataset = masquerade_paper.read_schonlau_dataset(data_directory)
    methods = [method] if method else METHODS
    with show_progress() as progress:
        runs = masquerade_paper.run_experiments(dataset, methods, false_alarm_budget, progress)
    results = [masquerade_paper.summarise_run(run) for run in runs]
    comparisons = list(masquerade_paper.compare_published_claims(results))
    if as_json:
        print_json({"results": results, "published": msgspec.to_builtins(comparisons)})
    else:
        for protocol, title in masquerade_paper.PROTOCOL_TITLES.items():
            protocol_results = [result for result in results if result.protocol == protocol]
            _print_protocol_results(title, protocol_results, per_user)
        print_result(
            "Hits and false alarms use each user's calibrated threshold. The other columns sweep "
            "a threshold over the test blocks; ROC-5 and ROC-1 are scaled so that 1 is perfect.\n"
        )
        for comparison in comparisons:
            print_result(f"{comparison.published}\n  Measured: {comparison.measured}")
    print_diagnostic(f"Plots: {', '.join(map(str, save_plots(runs, results, plot_directory)))}")


def _print_protocol_results(
    title: str, results: Sequence[masquerade_paper.ExperimentResult], per_user: bool
) -> None:
    pooled = {result.setting: result.all_users.pooled for result in results}
    _print_detection_metrics(f"{title}, pooled over users", "Method", pooled)
    user_means = {result.setting: result.all_users.user_mean for result in results}
    _print_detection_metrics(f"{title}, mean over users", "Method", user_means)
    design, held_out = {}, {}
    for result in results:
        if result.setting.startswith("default") and result.held_out_users:
            design[result.setting] = result.design_users.pooled
            held_out[result.setting] = result.held_out_users.pooled
    if held_out:
        _print_detection_metrics(f"{title}, users 1-25 (used in the design)", "Method", design)
        _print_detection_metrics(f"{title}, users 26-50 (held out)", "Method", held_out)
    if per_user:
        for result in results:
            _print_detection_metrics(f"{title}, {result.setting}", "User", result.users)


def _print_detection_metrics(
    title: str, name_header: str, metrics_by_name: Mapping[str, masquerade_paper.DetectionMetrics]
) -> None:
    rows = []
    for name, metrics in metrics_by_name.items():
        cells = [
            (metrics.hits, ".1%"),
            (metrics.false_alarms, ".1%"),
            (metrics.roc_area, ".3f"),
            (metrics.roc_5, ".3f"),
            (metrics.roc_1, ".3f"),
            (metrics.hits_at_1_3, ".1%"),
        ]
        rows.append([name, *("-" if value is None else f"{value:{spec}}" for value, spec in cells)])
    headers = [name_header, "Hits", "False alarms", "ROC area", "ROC-5", "ROC-1", "Hits at 1.3%"]
    print_table(headers, rows, title=title)
    print_result("")
