"""Reads users' command histories from shell history files and audit logs.

Error messages never quote the input, because any line can contain a password.
"""

import codecs
import io
import re
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from picket.training.commands.audit_records import is_log_line
from picket.training.commands.auditd import AuditReader, Execution, is_audit_record
from picket.training.commands.metadata import (
    CommandSource,
    EventId,
    get_common_source,
    validate_user_name,
)
from picket.training.commands.parser import extract_command_names
from picket.training.commands.shells import parse_shell_history, validate_commands
from picket.training.core.errors import InputError, LimitError
from picket.training.core.stored import declare_stored_keys

MAX_SHELL_HISTORY_BYTES = 64 * 2**20
MAX_AUDIT_LINE_BYTES = 2**23
"""Enough for a laurel event with the longest argument vector that Linux allows."""
FORMAT_DETECTION_LINE_COUNT = 100
MIN_MALFORMED_LINES_TO_REJECT_LOG = 10
"""An audit log is rejected if it has at least this many malformed lines, and fewer valid ones."""
REORDERING_WINDOW = 20
"""Interleaved audit events complete out of order by at most about this many events."""
FILE_SUFFIXES = (".txt", ".log", ".history", ".bash_history", ".zsh_history", ".fish_history")
SHELL_FILES = ("bash_history", "zsh_history", "fish_history", "zhistory", "history", "histfile")

_NULL_RUN = re.compile(rb"^\0+|\0{16,}")
_INTERPRETED_RECORD = re.compile(rb"(?:node=\S+ )?type=\S+ msg=audit\([^)]* \d\d:\d\d:\d\d")
"""`ausearch -i` replaces a record's Unix time with a date and a time."""


@declare_stored_keys("commands", "source", "flags", "started", "event_ids", "uses_argv0")
@dataclass(frozen=True)
class History:
    """One user's command names, oldest first. If `flags`, they include flag names."""

    commands: list[str]
    source: CommandSource = "plain"
    flags: bool = False
    started: float = field(default=0.0, compare=False)
    """The Unix time of the user's first event in an audit log, used to sort rotated logs."""
    event_ids: Sequence[EventId] = field(default=(), compare=False)
    """The ID of each command's audit event, or only the IDs of the first and last events."""
    uses_argv0: bool = False
    """Whether an earlier release read the audit log, and named the commands after `argv[0]`."""

    @property
    def event_range(self) -> tuple[EventId, EventId] | None:
        """The first and last audit events of `commands`, which may have been truncated."""
        event_ids = self.event_ids[: len(self.commands)]
        # `max` covers only the last events, so that an earlier, wrong timestamp is ignored.
        return (min(event_ids), max(event_ids[-REORDERING_WINDOW:])) if event_ids else None


type Histories = Mapping[str, History]
type WarningCallback = Callable[[str], object]


def build_history(
    entries: Sequence[str], source: CommandSource, flags: bool, event_ids: Sequence[EventId] = ()
) -> History:
    """Extract the commands of history entries, or raise `InputError` for non-command text."""
    commands = list(map(sys.intern, extract_command_names(entries, flags=flags)))
    if source != "auditd":
        validate_commands(entries, commands)
    return History(commands, source, flags, event_ids=event_ids)


def read_history_files(
    paths: Sequence[Path],
    *,
    user: str | None = None,
    host: str | None = None,
    flags: bool = False,
    on_warning: WarningCallback = str,
) -> dict[str, History]:
    """Read files and directories, and return the merged history of each user.

    If `user` is given, only that user is returned. Otherwise each shell history is attributed to
    the user in its file name. See `read_history_stream` for the other parameters.
    """
    read_stream = partial(read_history_stream, host=host, flags=flags)
    file_histories = []
    # Reading a file twice would double its counts, and so defeat the redaction of rare names.
    for path in {file.resolve(): file for file in _expand_directories(paths, user)}.values():
        file_user = user or _infer_user_name(path)
        warnings: list[str] = []
        with path.open("rb") as stream:
            try:
                histories = read_stream(stream, user=file_user, on_warning=warnings.append)
            except (InputError, LimitError) as error:
                raise type(error)(f"{path}: {error}", code=error.code, **error.details) from None
        file_histories.append(histories)
        for warning in warnings:
            on_warning(f"{path}: {warning}")
    return select_user_history(merge_histories(file_histories, on_warning), user, on_warning)


def read_history_stream(
    stream: BinaryIO,
    *,
    user: str | None = None,
    host: str | None = None,
    flags: bool = False,
    on_warning: WarningCallback = str,
    max_bytes: int = MAX_SHELL_HISTORY_BYTES,
) -> dict[str, History]:
    """Detect the format of one shell history or audit log, and return each user's history.

    Args:
        user: The owner of a shell history. Audit records identify their own users.
        host: The host name for audit records without a `node` field. Defaults to the local host.
        flags: Include flag names in the commands.
        on_warning: Called with a message if audit events or malformed lines were skipped.
        max_bytes: The size limit of a shell history. Audit logs have no limit.
    """
    data = stream.read(max_bytes + 1)
    # A system crash can leave runs of null bytes in a file.
    text = _NULL_RUN.sub(b"", data.removeprefix(codecs.BOM_UTF8))
    if b"\0" in text[:512]:
        raise InputError(
            "the history is not UTF-8 text; decompress it or convert it to UTF-8",
            code="invalid_encoding",
        )
    head = list(islice(filter(bytes.strip, io.BytesIO(text)), FORMAT_DETECTION_LINE_COUNT))
    # The majority decides, because a shell history can contain a few pasted log lines.
    if 2 * sum(map(is_log_line, head)) > len(head):
        if any(map(_INTERPRETED_RECORD.match, head)):
            raise InputError(
                "the output of `ausearch -i` is not supported; use `ausearch --raw`",
                code="interpreted_audit_log",
            )
        read_line = partial(stream.readline, MAX_AUDIT_LINE_BYTES)
        lines = chain(io.BytesIO(text + read_line()), iter(read_line, b""))
        reader = AuditReader(host or socket.gethostname(), flags=flags)
        histories = _read_audit_log(lines, reader, flags, on_warning)
        if histories or is_audit_record(text):
            return histories
    if len(data) > max_bytes:
        raise LimitError(
            f"the shell history exceeds the limit of {max_bytes // 2**20} MB",
            code="history_too_large",
            max_bytes=max_bytes,
        )
    entries, source = parse_shell_history(text.replace(b"\0", b""))
    history = build_history(entries, source, flags)
    if user is None:
        raise InputError(
            "`user` is required, because a shell history does not identify its user",
            code="user_required",
            option="user",
        )
    return {validate_user_name(user): history}


def merge_histories(
    file_histories: Iterable[Histories], on_warning: WarningCallback = str
) -> dict[str, History]:
    """Concatenate each user's histories: audit logs by start time, others in the given order.

    An audit event that occurs several times is kept once, and `on_warning` receives the count.
    """
    histories_by_user: dict[str, list[History]] = {}
    command_count = 0
    for histories in file_histories:
        for user, history in histories.items():
            histories_by_user.setdefault(user, []).append(history)
            command_count += len(history.commands)
    merged = {
        user: _concatenate_histories(user, parts) for user, parts in histories_by_user.items()
    }
    if duplicate_count := command_count - sum(len(history.commands) for history in merged.values()):
        on_warning(f"skipped {duplicate_count:,} duplicate audit events")
    return merged


def select_user_history(
    histories: dict[str, History], user: str | None, on_warning: WarningCallback = str
) -> dict[str, History]:
    """Return only the entry for `user`, or all of `histories` if `user` is None.

    If `user` has no `@HOST` suffix and an audit log has exactly one user, that user is selected
    provided that the login equals `user` or is a numeric UID.
    """
    if user is None:
        return histories
    if user in histories:
        return {user: histories[user]}
    if len(histories) == 1 and "@" not in user:
        [(audit_user, history)] = histories.items()
        login = audit_user.rpartition("@")[0]
        if login == user or login.isdecimal():
            on_warning(f"using {audit_user!r} as {user!r}; shipped logs use the first name")
            return {validate_user_name(user): history}
    raise InputError(
        f"the log has no commands for user {user!r}; "
        f"users in the log: {', '.join(histories) or 'none'}",
        code="history_not_found",
        user=user,
    )


def _concatenate_histories(user: str, histories: list[History]) -> History:
    histories.sort(key=lambda history: (history.started, list(history.event_ids[:1])))
    source = get_common_source({history.source for history in histories})
    if source is None:
        raise InputError(
            f"user {user!r} has both shell histories and audit logs, which record different "
            "commands; use only one type",
            code="mixed_sources",
            user=user,
        )
    if len({history.flags for history in histories}) > 1:
        raise InputError(
            f"the histories of user {user!r} were read with different values of `flags`",
            code="mixed_flags",
            user=user,
        )
    histories = list(_remove_duplicate_events(histories))
    commands = [command for history in histories for command in history.commands]
    event_ids = [event_id for history in histories for event_id in history.event_ids]
    return replace(histories[0], commands=commands, source=source, event_ids=event_ids)


def _remove_duplicate_events(histories: Iterable[History]) -> Iterator[History]:
    """Yield `histories` without the audit events that occurred earlier in any of them."""
    # The command is part of the key: in journald's text, one process's executions can share an ID.
    seen_events: set[tuple[EventId, str]] = set()
    for history in histories:
        if len(history.event_ids) != len(history.commands):
            yield history
            continue
        all_events = dict.fromkeys(zip(history.event_ids, history.commands, strict=True))
        events = [event for event in all_events if event not in seen_events]
        seen_events.update(events)
        event_ids = [event_id for event_id, _ in events]
        yield replace(history, commands=[command for _, command in events], event_ids=event_ids)


def _expand_directories(paths: Sequence[Path], user: str | None) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        files = sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
        # Other users' shell histories must not be attributed to `user`.
        selected_files = [file for file in files if _infer_user_name(file) == user] or [
            file for file in files if user is None or file.name.startswith("audit.log")
        ]
        if not selected_files:
            description = f"history file for user {user!r}" if files else "history files"
            raise InputError(
                f"{path}: the directory contains no {description}",
                code="history_not_found",
                user=user,
            )
        yield from selected_files


def _infer_user_name(path: Path) -> str | None:
    """Return the user in a file name such as `alice.txt`, or None for a shell's default name."""
    name = path.stem if path.suffix.lower() in FILE_SUFFIXES else path.name
    return None if name.lstrip(".") in SHELL_FILES else name


def _read_audit_log(
    lines: Iterable[bytes], reader: AuditReader, flags: bool, on_warning: WarningCallback
) -> dict[str, History]:
    executions_by_user: dict[str, list[Execution]] = {}
    for execution in filter(None, map(reader.parse_line, lines)):
        executions_by_user.setdefault(execution.user, []).append(execution)
    _report_malformed_lines(reader, on_warning)
    if skipped_count := reader.state.unattributed_execution_count:
        on_warning(f"skipped {skipped_count:,} commands with no login user, such as daemons'")
    histories = {}
    for user, executions in executions_by_user.items():
        commands = [sys.intern(execution.command) for execution in executions]
        event_ids = [execution.event_id for execution in executions if execution.event_id]
        start_timestamp = event_ids[0][0] if event_ids else 0.0
        histories[user] = History(commands, "auditd", flags, start_timestamp, event_ids)
    return histories


def _report_malformed_lines(reader: AuditReader, on_warning: WarningCallback) -> None:
    """Warn about the malformed lines of a log, or raise `InputError` if they are the majority."""
    if not (malformed_count := reader.malformed_line_count):
        return
    line_number = reader.malformed_line_numbers[0]
    description = f"{malformed_count:,} of {reader.line_count:,} lines"
    is_majority = 2 * malformed_count > reader.line_count
    if is_majority and malformed_count >= MIN_MALFORMED_LINES_TO_REJECT_LOG:
        raise InputError(
            f"{description} are malformed audit records; the first is line {line_number}",
            code="malformed_audit_log",
            line_number=line_number,
            malformed_line_count=malformed_count,
        )
    on_warning(f"skipped {description} as malformed; the first is line {line_number}")
