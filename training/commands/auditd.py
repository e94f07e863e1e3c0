"""An incremental parser that extracts executed commands from Linux audit records.

One execution is an audit event of several records (lines), and events can be interleaved. The
SYSCALL record identifies the user and the executed file, and the EXECVE records contain the
argument vector. `audit_records` converts each supported log format to these records.
"""

import re
from dataclasses import dataclass, field

from picket.training.commands.audit_records import AuditRecord, parse_audit_records
from picket.training.commands.metadata import MAX_USER_NAME_LENGTH, EventId
from picket.training.commands.names import normalise_executed_command
from picket.training.core.stored import declare_stored_keys

MAX_OPEN_EVENTS = 1000
"""The limit on interleaved events. The kernel writes an event's records almost consecutively."""
MAX_PATH_LENGTH = 4096
MAX_LISTED_MALFORMED_LINES = 5
MAX_COMM_BYTES = 15
"""The kernel truncates `comm`, the base name of the executed file, to this length."""
SCRIPT_PATH_CANDIDATE_COUNT = 3
"""The leading `argv` items that can be a script's path, after an interpreter and one option."""
UNSET_LOGIN_UIDS = (b"4294967295", b"-1", b"unset")

_VALUE = rb'(?:"([^"]*)"|((?:[0-9A-Fa-f]{2})+)\b)'
_LOGIN_UID = re.compile(rb" auid=(-?\d{1,10}|unset)\b")
_LOGIN_NAME = re.compile(rb'(?:\x1d|#035| )AUID="([^"]+)"')
_COMM = re.compile(rb" comm=" + _VALUE)
_EXECUTABLE = re.compile(rb" exe=" + _VALUE)
_ARGUMENT = re.compile(rb" a(\d+)(\[\d+\])?=" + _VALUE)
_ARGV0_LENGTH = re.compile(rb" a0_len=(\d{1,9})")
_INVALID_NAME_CHARACTER = re.compile(r"[^\w.@\\$+-]")


@dataclass(frozen=True, slots=True)
class Execution:
    """A normalised command, named after the executed file, and the login user who ran it."""

    user: str
    command: str
    argv0_command: str = field(default="", compare=False)
    """The command named after `argv[0]`, as in profiles that earlier releases trained."""
    numeric_user: str = field(default="", compare=False)
    """`user` with the numeric login UID instead of the login name, such as `1000@web1`."""
    event_id: EventId | None = field(default=None, compare=False)
    """None if the log has no times."""


@declare_stored_keys(
    "user",
    "event_id",
    "comm",
    "command",
    numeric_user="uid_user",
    partial_argv0="program",
    remaining_argv0_length="unread",
)
@dataclass
class OpenEvent:
    """An audit event whose SYSCALL or EXECVE record has not been read yet."""

    user: str | None = None
    """The empty string if the process has no login user."""
    numeric_user: str = ""
    event_id: EventId | None = None
    comm: str = ""
    """The executed file's base name, possibly truncated: a script's, not its interpreter's."""
    command: str | None = None
    """The command named after `argv[0]`."""
    partial_argv0: str = ""
    """The fragments read so far of an `argv[0]` that spans several EXECVE records."""
    remaining_argv0_length: int = 0
    """The number of encoded characters of that `argv[0]` in records not read yet."""


@declare_stored_keys("events", unattributed_execution_count="no_login_user")
@dataclass
class AuditState:
    """The state of an `AuditReader`. It contains no command arguments, so it is safe to store."""

    events: dict[str, OpenEvent] = field(default_factory=dict)
    unattributed_execution_count: int = 0
    """The number of executions that were skipped because they have no login user."""


def is_audit_record(data: bytes) -> bool:
    """Return whether any line of `data` is an audit record, in any supported format."""
    return any(map(parse_audit_records, data.split(b"\n")))


class AuditReader:
    """Assembles audit records into executions, attributed to users named `LOGIN@HOST`.

    LOGIN is the login UID, which `sudo` and `su` preserve, or its name in an enriched log. HOST is
    the host in the record, or else `host`. With `flags`, commands include their flag names.

    Attributes:
        line_count, malformed_line_count: The lines that this instance has parsed.
        malformed_line_numbers: The 1-based numbers of the first malformed lines.
    """

    def __init__(self, host: str, *, flags: bool = False, state: AuditState | None = None) -> None:
        self.state = state or AuditState()
        self.line_count = self.malformed_line_count = 0
        self.malformed_line_numbers: list[int] = []
        self._host = host
        self._flags = flags
        # For each open event, the paths that may complete a truncated `comm`: SYSCALL's `exe`, then
        # the leading `argv` items. They are not in `state`, because arguments must not be stored.
        self._candidate_paths: dict[str, list[str]] = {}

    def parse_line(self, line: bytes) -> Execution | None:
        """Update the state with `line`, and return the execution that it completes, if any."""
        self.line_count += 1
        if (records := parse_audit_records(line)) is None:
            self.malformed_line_count += 1
            if len(self.malformed_line_numbers) < MAX_LISTED_MALFORMED_LINES:
                self.malformed_line_numbers.append(self.line_count)
            return None
        execution = None
        for record in records:
            execution = self._add_record(record) or execution
        return execution

    def _add_record(self, record: AuditRecord) -> Execution | None:
        if record.type not in (b"SYSCALL", b"EXECVE", b"PROCTITLE", b"EOE"):
            return None
        host = _decode_text(record.host) if record.host else self._host
        key, events = f"{host} {record.event_key}", self.state.events
        event = events.get(key) or OpenEvent()
        if record.type == b"SYSCALL":
            self._parse_syscall(event, record, key, host)
        elif record.type == b"EXECVE" and (b" argc=" in record.fields or key in events):
            event.command = event.command or self._parse_argv0_command(event, record.fields, key)
        else:
            # The end of an event without an EXECVE record, or the rest of a long argument list.
            if event.command is None:
                self._close_event(key)
            return None
        if event.user is None or event.command is None:
            # Records without an event key are paired by order, so EXECVE must follow SYSCALL.
            if record.event_key or event.user is not None:
                events[key] = event
            if len(events) > MAX_OPEN_EVENTS:
                self._close_event(next(iter(events)))
            return None
        candidate_paths = self._close_event(key)
        if not event.user:
            self.state.unattributed_execution_count += 1
            return None
        command = event.command
        if event.comm:
            words = [_complete_comm(event.comm, candidate_paths), *event.command.split()[1:]]
            command = normalise_executed_command(words, flags=self._flags)
        numeric_user = event.numeric_user or event.user
        return Execution(event.user, command, event.command, numeric_user, event.event_id)

    def _close_event(self, key: str) -> list[str]:
        self.state.events.pop(key, None)
        return self._candidate_paths.pop(key, [])

    def _parse_syscall(self, event: OpenEvent, record: AuditRecord, key: str, host: str) -> None:
        uid = _LOGIN_UID.search(record.fields)
        if not uid or uid[1] in UNSET_LOGIN_UIDS:
            event.user = ""
            return
        name = _LOGIN_NAME.search(record.fields)
        login = name[1] if name and not name[1].startswith(b"unknown(") else uid[1]
        event.user, event.numeric_user = _format_user(login, host), _format_user(uid[1], host)
        event.event_id = record.event_id
        event.comm = _find_value(_COMM, record.fields)
        executable = _find_value(_EXECUTABLE, record.fields)
        if event.comm.isdecimal() and executable:
            # `fexecve` sets `comm` to the number of a file descriptor.
            event.comm = executable.rpartition("/")[2]
        # These exist only if the EXECVE record preceded this one.
        argument_paths = self._candidate_paths.get(key, [])[-SCRIPT_PATH_CANDIDATE_COUNT:]
        self._candidate_paths[key] = [executable, *argument_paths]

    def _parse_argv0_command(self, event: OpenEvent, fields: bytes, key: str) -> str | None:
        """Return an EXECVE record's normalised command, or None if `argv[0]` is incomplete."""
        if argv0_length := _ARGV0_LENGTH.search(fields):
            event.remaining_argv0_length = int(argv0_length[1])
        path, arguments, has_argv0 = b"", [], False
        for argument_index, fragment_index, quoted, hexadecimal in _ARGUMENT.findall(fields):
            value = bytes.fromhex(hexadecimal.decode()) if hexadecimal else quoted
            if argument_index == b"0":
                path, has_argv0 = path + value, True
                event.remaining_argv0_length -= len(hexadecimal or quoted)
            elif fragment_index in (b"", b"[0]"):
                arguments.append(_decode_text(value))
        event.partial_argv0 = (event.partial_argv0 + _decode_text(path))[-MAX_PATH_LENGTH:]
        if not arguments and (event.remaining_argv0_length > 0 or not has_argv0):
            return None
        # A login shell is started as `-bash`.
        words, event.partial_argv0 = [event.partial_argv0.removeprefix("-"), *arguments], ""
        # Keep the `exe` path, which is the first item if the SYSCALL record preceded this one.
        executable_paths = self._candidate_paths.get(key, [])[:1]
        self._candidate_paths[key] = [*executable_paths, *words[:SCRIPT_PATH_CANDIDATE_COUNT]]
        return normalise_executed_command(words, flags=self._flags)


def _complete_comm(comm: str, candidate_paths: list[str]) -> str:
    """Return `comm`, or if it was truncated, the first base name that extends it."""
    if len(comm.encode()) < MAX_COMM_BYTES:
        return comm
    names = (path.rpartition("/")[2] for path in candidate_paths)
    return next((name for name in names if name.startswith(comm)), comm)


def _find_value(pattern: re.Pattern[bytes], fields: bytes) -> str:
    """Return the quoted or hexadecimal value of a field, or the empty string if it is absent."""
    match = pattern.search(fields)
    if not match:
        return ""
    return _decode_text(bytes.fromhex(match[2].decode()) if match[2] else match[1])


def _format_user(login: bytes, host: str) -> str:
    return _INVALID_NAME_CHARACTER.sub("_", f"{_decode_text(login)}@{host}")[:MAX_USER_NAME_LENGTH]


def _decode_text(value: bytes) -> str:
    return value.decode(errors="replace")
