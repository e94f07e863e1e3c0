"""The `picket models` commands, and the output that describes a model version."""

from pathlib import Path
from typing import Annotated

import typer

from picket.app.cli.backend import Backend
from picket.app.cli.options import (
    CommandGroup,
    ExistingFile,
    ExportPathOption,
    ForceFlag,
    JsonFlag,
    ModelOption,
    OptionalVersionArgument,
    PromoteFlag,
    VersionArgument,
)
from picket.app.cli.output import (
    format_display_value,
    format_percent,
    print_diagnostic,
    print_json,
    print_result,
    print_table,
)
from picket.app.schemas.constants import DEFAULT_MODEL, MAX_INT32
from picket.training.core.errors import InputError
lazy from picket.app.core.files import write_file_atomically
lazy from picket.app.schemas.baselines import RenewalUpdate
lazy from picket.app.schemas.models import VersionDetail
lazy from picket.training.connections.card import Cluster, Evaluation, ModelCard
lazy from picket.training.core.stored import decode_stored

commands = CommandGroup(help="List, promote, export and delete models.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(help="The model's name.")]


@commands.command("list")
def list_models(backend: Backend, as_json: JsonFlag = False) -> None:
    """List every version of every connection model."""
    with backend.open_client() as client:
        response = client.models.list_models()
    if as_json:
        print_json(response)
        return
    if not response.models:
        print_diagnostic("No model exists. To train one: picket train connections FILE")
        return
    rows = [
        [
            version.model,
            version.version,
            "live" if version.live else "",
            f"{version.source} (synthetic)" if version.synthetic else version.source,
            len(version.classes),
            f"{version.card['rows']:,}",
            f"{version.created_at:%F %R}",
            version.created_by,
        ]
        for model in response.models
        for version in model.versions
    ]
    print_table(["model", "version", "live", "source", "classes", "rows", "created", "by"], rows)


@commands.command("show")
def show_version(
    backend: Backend,
    name: NameArgument = DEFAULT_MODEL,
    version: OptionalVersionArgument = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a version's features, training parameters and validation metrics."""
    with backend.open_client() as client:
        detail = client.models.get_version(name, version)
    if as_json:
        print_json(detail)
        return
    card = decode_stored(detail.card, ModelCard)
    source = f"synthetic {detail.source}" if card.synthetic else detail.source
    print_result(
        f"{detail.model}, version {detail.version}{' (live)' if detail.live else ''}\n"
        f"Created:   {detail.created_at:%F %R} UTC by {detail.created_by}, seed {card.seed}\n"
        f"Data:      {card.rows:,} {source} rows, {card.distinct_rows:,} distinct, "
        f"SHA-256 {card.data_sha256[:16]}\n"
        f"Budget:    {card.options.false_alarm_budget:.2%} false alarms\n"
        f"Classes:   {', '.join(detail.classes)}\n"
        f"Features:  {', '.join(detail.record.names)}\n"
    )
    print_model_card(detail)


@commands.command("promote")
def promote_version(
    backend: Backend, name: NameArgument, version: VersionArgument, force: ForceFlag = False
) -> None:
    """Make a version live. Running servers load it within two seconds."""
    with backend.open_client() as client:
        model = client.models.promote_version(name, version, force=force)
    print_result(f"Version {model.live_version} of {model.name} is live.")


@commands.command("rollback")
def roll_back_version(backend: Backend, name: NameArgument = DEFAULT_MODEL) -> None:
    """Restore the previously live version."""
    with backend.open_client() as client:
        model = client.models.roll_back_version(name)
    print_result(f"Version {model.live_version} of {model.name} is live.")


@commands.command("baselines")
def list_baselines(backend: Backend, as_json: JsonFlag = False) -> None:
    """List each sensor's model, its renewal status and the latest decision."""
    with backend.open_client() as client:
        response = client.models.list_baselines()
    if as_json:
        print_json(response)
        return
    if not response.baselines:
        print_diagnostic("No sensor has sent connections. To send a log: picket ingest PATH")
        return
    rows = [
        [
            baseline.sensor,
            baseline.model,
            baseline.status,
            baseline.live_version or "",
            baseline.candidate_version or "",
            f"{baseline.sample_row_count:,}",
        ]
        for baseline in response.baselines
    ]
    print_table(["sensor", "model", "status", "live", "candidate", "sampled rows"], rows)
    for baseline in response.baselines:
        if baseline.last_decision:
            print_result(f"{baseline.model}: {baseline.last_decision}")


@commands.command("renew")
def set_renewal(
    backend: Backend,
    name: Annotated[
        str | None, typer.Argument(help="The model, if several score the sensor.")
    ] = None,
    sensor: Annotated[str, typer.Option(help="The sensor whose traffic is learned.")] = "default",
    is_disabled: Annotated[bool, typer.Option("--off", help="Stop renewing the model.")] = False,
) -> None:
    """Renew a sensor's model daily from its traffic, even if a user trained it."""
    update = RenewalUpdate.model_construct(enabled=not is_disabled, model=name)
    with backend.open_client() as client:
        baseline = client.models.set_renewal(sensor, update)
    state = "disabled" if is_disabled else "enabled"
    print_result(f"Renewal of {baseline.model} from sensor {baseline.sensor} is {state}.")


@commands.command("export")
def export_version(
    backend: Backend,
    name: NameArgument = DEFAULT_MODEL,
    version: OptionalVersionArgument = None,
    output_path: ExportPathOption = None,
) -> None:
    """Write a version to a file, and print the file's path."""
    with backend.open_client() as client:
        version = version or client.models.get_model(name).live_version
        archive = client.models.export_version(name, version)
    output_path = output_path or Path(f"{name}-{version}.picket")
    write_file_atomically(output_path, archive)
    print_result(str(output_path))


@commands.command("import")
def import_version(
    backend: Backend,
    file: ExistingFile,
    model: ModelOption = DEFAULT_MODEL,
    promote: PromoteFlag = False,
    force: ForceFlag = False,
) -> None:
    """Store an exported file as a model's next version."""
    with backend.open_client() as client:
        detail = client.models.import_version(model, file.read_bytes())
        try:
            if promote and not detail.live:
                client.models.promote_version(model, detail.version, force=force)
                detail.live = True
        finally:
            # The version is stored even if its promotion is rejected.
            print_version_status(detail)


@commands.command("delete")
def delete_model(
    backend: Backend,
    name: NameArgument,
    version: Annotated[int | None, typer.Argument(min=1, max=MAX_INT32)] = None,
    all_versions: Annotated[bool, typer.Option("--all", help="Delete every version.")] = False,
) -> None:
    """Delete a version that is not live, or the whole model."""
    if all_versions == (version is not None):
        raise InputError("pass exactly one of VERSION and --all", code="conflicting_options")
    with backend.open_client() as client:
        if version is None:
            client.models.delete_model(name)
            print_result(f"Deleted every version of {name}.")
        else:
            client.models.delete_version(name, version)
            print_result(f"Deleted version {version} of {name}.")


def print_version_status(detail: VersionDetail) -> None:
    """Print a new version's number and whether it is live."""
    promote_command = f"picket models promote {detail.model} {detail.version}"
    status = "It is live." if detail.live else f"To make it live: {promote_command}"
    print_result(f"Stored version {detail.version} of {detail.model}. {status}")


def print_model_card(detail: VersionDetail) -> None:
    """Print validation metrics, the clusters of an unlabelled baseline, and training notes."""
    card = decode_stored(detail.card, ModelCard)
    if validation := card.validation:
        false_alarm_rate = format_percent(validation.false_alarm_rate)
        if card.clusters:
            scope = "training" if validation.rows == card.rows else "held-out training"
            print_result(
                f"The model flags {false_alarm_rate} of {validation.rows:,} {scope} rows; "
                f"the false-alarm budget is {card.options.false_alarm_budget:.2%}."
            )
        else:
            print_result(
                f"Validation on {validation.rows:,} held-out training rows: "
                f"{format_percent(validation.detection_rate)} detected, "
                f"{false_alarm_rate} false alarms."
            )
            print_confusion_matrix(validation)
    if card.clusters:
        print_table(
            ["Cluster", "Rows", "Fraction", "Trimmed", "Distinguishing features"],
            map(_format_cluster_row, card.clusters),
            title="\nClusters in the baseline",
        )
        print_result(
            "If a cluster is an attack, retrain on the same files with --exclude-cluster N. "
            "If a trimmed cluster is normal, use --keep-cluster N."
        )
    for note in card.notes:
        print_result(f"Note: {note}")


def print_confusion_matrix(evaluation: Evaluation) -> None:
    """Print one row for each true class: counts by predicted class, precision and recall."""
    rows = [
        [
            metrics.name,
            *(f"{count:,}" for count in counts),
            format_percent(metrics.precision),
            format_percent(metrics.recall),
        ]
        for metrics, counts in zip(evaluation.classes, evaluation.confusion, strict=True)
    ]
    print_table(["True \\ predicted", *evaluation.predicted_classes, "Precision", "Recall"], rows)


def _format_cluster_row(cluster: Cluster) -> list[object]:
    trimmed = format_percent(cluster.trimmed_share) if cluster.trimmed_share else ""
    return [
        cluster.number,
        f"{cluster.rows:,}",
        format_percent(cluster.share),
        "excluded" if cluster.excluded else trimmed,
        " ".join(f"{name}={format_display_value(value)}" for name, value in cluster.traits.items()),
    ]
