"""Administration commands: `picket keys`, `audit`, `drift`, `backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from picket.app.cli.backend import Backend
from picket.app.cli.options import CommandGroup, ExistingFile, JsonFlag, ModelOption, VersionOption
from picket.app.cli.output import print_diagnostic, print_json, print_result, print_table
from picket.app.schemas.access import Scope
from picket.app.schemas.constants import DEFAULT_MODEL, validate_name
lazy from picket.app.core.settings import load_settings
lazy from picket.app.db.backup import create_backup, restore_backup

MIN_DRIFT_ROW_COUNT = 10
"""The drift table shows this many features by descending distance, plus any other drifted one."""

commands = CommandGroup()
key_commands = CommandGroup(help="Create, list and revoke API keys.", no_args_is_help=True)


@key_commands.command("create")
def create_key(
    backend: Backend,
    name: str,
    scope: Annotated[Scope, typer.Option(help="The key's permissions.")],
    sensor: Annotated[
        list[str] | None, typer.Option(help="Restrict an ingest key to this sensor. Repeatable.")
    ] = None,
    user: Annotated[
        list[str] | None,
        typer.Option(
            help="Restrict an ingest key to this user, or to a pattern with * and ?. Repeatable."
        ),
    ] = None,
) -> None:
    """Create a key and print it. The key cannot be shown again."""
    validate_name(name)
    with backend.open_client() as client:
        response = client.keys.create_key(name, scope, sensors=sensor or (), users=user or ())
    print_result(response.key)


@key_commands.command("list")
def list_keys(backend: Backend, as_json: JsonFlag = False) -> None:
    """List the keys' names and scopes."""
    with backend.open_client() as client:
        response = client.keys.list_keys()
    if as_json:
        print_json(response)
        return
    rows = [
        [key.name, key.scope, ", ".join(key.sensors + key.users), f"{key.created_at:%F %R}"]
        for key in response.keys
    ]
    print_table(["name", "scope", "restricted to", "created"], rows)


@key_commands.command("revoke")
def revoke_key(backend: Backend, name: str) -> None:
    """Revoke a key. Running servers reject it within two seconds."""
    with backend.open_client() as client:
        client.keys.revoke_key(name)
    print_diagnostic(f"Revoked {name}.")


@commands.command("audit")
def show_audit_log(
    backend: Backend,
    limit: Annotated[int, typer.Option(help="The maximum number of entries.")] = 50,
    before: Annotated[int | None, typer.Option(help="Only entries with a lower id.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the audit log of changes to the registry, newest first."""
    with backend.open_client() as client:
        response = client.monitoring.get_audit_trail(before=before, limit=limit)
    if as_json:
        print_json(response)
        return
    rows = [
        [
            entry.id,
            f"{entry.at:%F %T}",
            entry.actor,
            entry.action,
            entry.kind,
            entry.subject,
            entry.detail,
        ]
        for entry in response.entries
    ]
    print_table(["id", "time (UTC)", "actor", "action", "kind", "subject", "detail"], rows)


@commands.command("drift")
def show_drift(
    backend: Backend,
    model: ModelOption = DEFAULT_MODEL,
    version: VersionOption = None,
    hours: Annotated[float, typer.Option(help="The period to compare; at most 168.")] = 24,
    as_json: JsonFlag = False,
) -> None:
    """Compare each feature's distribution in recent traffic with the training data."""
    with backend.open_client() as client:
        report = client.monitoring.get_drift_report(model, version, hours=hours)
    if as_json:
        print_json(report)
        return
    summary = (
        f"Version {report.version} of {report.model} has scored about {report.records:,} records "
        f"in the last {report.hours:g} hours"
    )
    if not report.enough:
        print_result(f"{summary}: too few to measure drift. {report.advice}")
        return
    rows = [
        [
            drift.feature,
            f"{drift.distance:.2f}",
            "yes" if drift.drifted else "",
            drift.grown,
            f"{drift.training_share:.1%}",
            f"{drift.recent_share:.1%}",
        ]
        for index, drift in enumerate(report.features)
        if drift.drifted or index < MIN_DRIFT_ROW_COUNT
    ]
    drifted_count = sum(drift.drifted for drift in report.features)
    print_table(
        ["feature", "distance", "drifted", "most increased bin", "in training", "recent"],
        rows,
        title=f"{summary}; {drifted_count} of {len(report.features)} features have drifted.",
    )
    print_result(report.advice)


@commands.command("backup")
def back_up_registry(file: Path) -> None:
    """Copy the local SQLite registry to a new file. Servers may keep running."""
    registry_path = create_backup(load_settings().database_url, file)
    print_diagnostic(f"Backed up {registry_path} to {file}.")


@commands.command("restore")
def restore_registry(
    file: ExistingFile,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite a registry that contains data.")
    ] = False,
) -> None:
    """Restore the local SQLite registry from a backup."""
    registry_path = restore_backup(load_settings().database_url, file, replace=replace)
    print_diagnostic(f"Restored {registry_path} from {file}.")
