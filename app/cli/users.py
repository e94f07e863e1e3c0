"""The `picket users` commands."""

from pathlib import Path
from typing import Annotated

import typer

from picket.app.cli.backend import Backend
from picket.app.cli.options import (
    AuditHostOption,
    CommandGroup,
    ExistingFile,
    ExportPathOption,
    JsonFlag,
    OptionalVersionArgument,
    PromoteFlag,
    VersionArgument,
)
from picket.app.cli.output import print_diagnostic, print_json, print_result, print_table
from picket.app.cli.train import CommandLimitOption, HistoryPaths, train_profiles
from picket.app.schemas.constants import MAX_INT32
lazy from picket.app.core.files import write_file_atomically
lazy from picket.app.schemas.users import ScoredBlock, UserDetail

USER_PAGE_SIZE = 1000
RECENT_BLOCK_COUNT = 10
"""The number of recent blocks that `show` prints."""
MAX_UNUSUAL_COMMAND_COUNT = 5

commands = CommandGroup(help="Enrol, list, retrain and erase users.", no_args_is_help=True)
commands.command("enrol")(train_profiles)

UserArgument = Annotated[str, typer.Argument(help="The user's name.")]


@commands.command("list")
def list_users(
    backend: Backend,
    search: Annotated[str | None, typer.Argument(help="A substring of the name.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the enrolled users."""
    with backend.open_client() as client:
        page = client.users.list_users(search=search, limit=USER_PAGE_SIZE)
        users = page.users
        while page.next:
            page = client.users.list_users(search=search, after=page.next, limit=USER_PAGE_SIZE)
            users += page.users
    if as_json:
        print_json({"users": users})
        return
    if not users:
        print_diagnostic("No user matches. To enrol one: picket train commands HISTORY --user NAME")
        return
    rows = [
        [
            user.user,
            user.version,
            user.learned,
            user.method,
            user.source,
            user.observed_at and f"{user.observed_at:%F %R}",
            user.latest_block and _format_block_verdict(user.latest_block),
        ]
        for user in users
    ]
    print_table(["user", "version", "learned", "method", "source", "last seen", "last block"], rows)


@commands.command("show")
def show_user(backend: Backend, user: UserArgument, as_json: JsonFlag = False) -> None:
    """Show a user's profile versions and the verdicts on the most recent blocks."""
    with backend.open_client() as client:
        detail = client.users.get_user(user)
        blocks = client.users.list_blocks(user, limit=RECENT_BLOCK_COUNT).blocks
    if as_json:
        print_json(dict(detail) | {"blocks": blocks})
        return
    _print_live_version(detail)
    print_table(
        ["version", "live", "method", "source", "commands", "budget", "threshold", "created", "by"],
        [
            [
                version.version,
                "live" if version.live else "",
                version.method,
                f"{version.source} with flags" if version.flags else version.source,
                f"{version.commands:,}",
                f"{version.false_alarm_budget:g}",
                f"{version.threshold:.3g}",
                f"{version.created_at:%F %R}",
                version.created_by,
            ]
            for version in detail.versions
        ],
    )
    if blocks:
        print_table(
            ["block", "time", "version", "learned", "score", "verdict", "unusual commands"],
            map(_format_block_row, blocks),
            title="\nRecent blocks",
        )


@commands.command("retrain")
def retrain_user(
    backend: Backend,
    user: UserArgument,
    paths: HistoryPaths,
    max_commands: CommandLimitOption = None,
    host: AuditHostOption = None,
    promote: PromoteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train the user's next version, with the live version's method, budget and flags."""
    with backend.open_client() as client:
        versions = client.users.get_user(user).versions
    live_version = next(version for version in versions if version.live)
    train_profiles(
        backend,
        paths,
        user=user,
        max_commands=max_commands,
        method=live_version.method,
        false_alarm_budget=live_version.false_alarm_budget,
        flags=live_version.flags,
        host=host,
        promote=promote,
        as_json=as_json,
    )


@commands.command("promote")
def promote_version(backend: Backend, user: UserArgument, version: VersionArgument) -> None:
    """Make a version live. Running servers load it within two seconds."""
    with backend.open_client() as client:
        _print_live_version(client.users.promote_version(user, version))


@commands.command("rollback")
def roll_back_version(backend: Backend, user: UserArgument) -> None:
    """Restore the previously live version."""
    with backend.open_client() as client:
        _print_live_version(client.users.roll_back_version(user))


@commands.command("undo")
def undo_learning(
    backend: Backend,
    user: UserArgument,
    last_block: Annotated[
        int, typer.Option("--to", min=0, max=MAX_INT32, help="The last learned block to keep.")
    ] = 0,
) -> None:
    """Discard the blocks that the live version has learned: all, or those after --to."""
    with backend.open_client() as client:
        _print_live_version(client.users.undo_learning(user, last_block))


@commands.command("export")
def export_version(
    backend: Backend,
    user: UserArgument,
    version: OptionalVersionArgument = None,
    output_path: ExportPathOption = None,
) -> None:
    """Write a version and its learned blocks to a file, and print the file's path."""
    with backend.open_client() as client:
        version = version or client.users.get_user(user).version
        archive = client.users.export_version(user, version)
    output_path = output_path or Path(f"{user}-{version}.picket".replace("\\", "_"))
    write_file_atomically(output_path, archive)
    print_result(str(output_path))


@commands.command("import")
def import_version(
    backend: Backend, user: UserArgument, file: ExistingFile, promote: PromoteFlag = False
) -> None:
    """Store an exported file as a user's next version."""
    with backend.open_client() as client:
        response = client.users.import_version(user, file.read_bytes(), promote=promote)
    status = "is live" if response.live else "is not live until it is promoted"
    print_result(f"Stored version {response.version} of {user}. It {status}.")
    for warning in response.warnings:
        print_diagnostic(warning)


@commands.command("erase")
def erase_user(backend: Backend, user: UserArgument) -> None:
    """Erase a user's versions, learned blocks, verdicts, alerts and uploaded commands."""
    with backend.open_client() as client:
        client.users.erase_user(user)
    print_result(f"Erased {user}.")


def _print_live_version(detail: UserDetail) -> None:
    print_result(
        f"Version {detail.version} of {detail.user} is live. Blocks learned: {detail.learned}. "
        f"Commands pending: {detail.pending}."
    )


def _format_block_verdict(block: ScoredBlock) -> str:
    return "masquerade" if block.masquerade else "normal"


def _format_block_row(block: ScoredBlock) -> list[object]:
    unusual_commands = [reason.command for reason in block.reasons if reason.kind == "unusual"]
    return [
        block.number,
        f"{block.at:%F %R}",
        block.version,
        block.learned,
        f"{block.score:.3g}",
        _format_block_verdict(block),
        ", ".join(unusual_commands[:MAX_UNUSUAL_COMMAND_COUNT]) if block.masquerade else "",
    ]
