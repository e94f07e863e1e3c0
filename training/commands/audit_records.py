"""Converts one line of an auditd, syslog, journald or laurel log into kernel audit records."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote_to_bytes

import msgspec

from picket.training.commands.metadata import EventId

MAX_PREFIX_BYTES = 600
"""The limit on the text before a record's fields, such as a syslog header."""
MAX_CLOCK_SKEW = timedelta(days=2)

_EVENT_KEY = r"\d{1,12}\.\d{1,9}:\d{1,20}"
_AUDITD_HEADER = re.compile(
    rf"(?:node=(\S{{1,255}}) )?type=(\S{{1,64}}) (?:msg=)?audit\(({_EVENT_KEY})\):".encode()
)
_SYSLOG_HEADER = re.compile(
    rb"(?:<\d{1,3}>(?:1 )?)?(?P<time>[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d|\d{4}-\d\d-\d\dT\S+)"
    rb"(?:\.\d+)? (?P<host>[^\s:]+) "
)
_JOURNAL_HEADER = re.compile(rb"(?:^| audit(?:\[\d+\])?: )(SYSCALL|EXECVE|PROCTITLE|EOE)(?= |$)")
_RECORD_START = re.compile(rb'(?:node=\S+ )?type=|\{"')
_OTHER_LOG_LINE = re.compile(
    rb"\S.{0,40}\d\d:\d\d:\d\d\S* (?:\S+ ){1,2}\S+: "  # syslog and journalctl
    rb"|\[[\w :.]+\d\] |\d{9,}\.\d+ "  # dmesg, and journalctl with numeric times
    rb"|--|time->"  # The separators of ausearch and journalctl
)
_QUOTE = re.compile(rb"['\"]")
_LOGIN_UID = re.compile(rb" auid=(?:-?\d{1,10}|unset)\b( ?)")
_COMPLETE_ARGUMENT = re.compile(rb' a\d+(?:_len=|(?:\[\d+\])?=(?:"[^"]*"|[0-9A-Fa-f]))| argc=0')
_PROCESS_ID = re.compile(rb" pid=(\d{1,10})")
_TYPE_BY_NUMBER = {b"1300": b"SYSCALL", b"1309": b"EXECVE", b"1320": b"EOE", b"1327": b"PROCTITLE"}


class AuditRecord(NamedTuple):
    """One record. `fields` is in auditd's `name=value` syntax, with a space before each field."""

    type: bytes
    fields: bytes
    host: bytes | None
    event_key: str
    """Shared by the records of one event. Empty in journald's text output, which omits it."""
    event_id: EventId | None


class _LaurelSyscall(msgspec.Struct):
    auid: int = -1
    login_name: str | None = msgspec.field(default=None, name="AUID")
    comm: str | None = None
    exe: str | None = None


class _JsonLine(msgspec.Struct, rename="upper"):
    """The fields of a laurel event, and of an entry from `journalctl --output json`."""

    id: Annotated[str, msgspec.Meta(pattern=rf"^{_EVENT_KEY}$")] | None = None
    node: str | None = None
    syscall: _LaurelSyscall | str | None = None
    execve: dict[str, Any] | None = None
    message: str | None = None
    hostname: str | None = msgspec.field(default=None, name="_HOSTNAME")
    serial: int | None = msgspec.field(default=None, name="_AUDIT_ID")
    microseconds: int = msgspec.field(default=0, name="_SOURCE_REALTIME_TIMESTAMP")


_decode_json_line = msgspec.json.Decoder(_JsonLine, strict=False).decode


def is_log_line(line: bytes) -> bool:
    """Return whether `line` has the syntax of a log that can contain audit records."""
    patterns = (_RECORD_START, _SYSLOG_HEADER, _OTHER_LOG_LINE)
    return any(pattern.match(line) for pattern in patterns) or bool(parse_audit_records(line))


def parse_audit_records(line: bytes) -> Sequence[AuditRecord] | None:
    """Return the audit records in `line`: two for a laurel execution, otherwise at most one.

    The result is empty for a blank line or another program's message, and None if it is malformed.
    """
    syslog = _SYSLOG_HEADER.match(line)
    host = syslog["host"] if syslog else None
    json_start = line.find(b'{"', 0, MAX_PREFIX_BYTES)
    if json_start == 0 or (syslog and line.startswith(b'{"ID":', json_start)):
        return _parse_json_line(line[json_start:], host)
    header = _AUDITD_HEADER.search(line, 0, MAX_PREFIX_BYTES)
    # After a quote, the header is an argument of a command such as `grep`.
    if header and (syslog or not _QUOTE.search(line, 0, header.start())):
        node, record_type, event_key = header[1], header[2], header[3].decode()
        record_type, fields = _TYPE_BY_NUMBER.get(record_type, record_type), line[header.end() :]
        record = AuditRecord(
            record_type, fields, node or host, event_key, _parse_event_key(event_key)
        )
        return None if _is_truncated(record) else [record]
    if header := _JOURNAL_HEADER.search(line, 0, MAX_PREFIX_BYTES):
        fields, event_id = line[header.end() :], None
        # The process ID substitutes for the serial number: it also increases within a second.
        if syslog and (process_id := _PROCESS_ID.search(fields)):
            timestamp = _parse_syslog_time(syslog["time"].decode(errors="replace"))
            event_id = None if timestamp is None else (timestamp, int(process_id[1]))
        record = AuditRecord(header[1], fields, host, "", event_id)
        return None if _is_truncated(record) else [record]
    # journalctl indents the continuation lines of a message.
    return [] if syslog or not line[:1].strip() or _OTHER_LOG_LINE.match(line) else None


def _is_truncated(record: AuditRecord) -> bool:
    """Return whether `record` ends before the login UID or `argv[0]`, or inside a SYSCALL value."""
    if record.type == b"SYSCALL":
        login_uid = _LOGIN_UID.search(record.fields)
        # A record with the kernel's full field list, which includes `pid`, continues after `auid`.
        if not login_uid or (not login_uid[1] and _PROCESS_ID.search(record.fields)):
            return True
        # The kernel encodes a value that contains a quote as hexadecimal.
        return record.fields.count(b'"') % 2 == 1
    return record.type == b"EXECVE" and not _COMPLETE_ARGUMENT.search(record.fields)


def _parse_event_key(event_key: str) -> EventId:
    timestamp, _, serial = event_key.partition(":")
    return float(timestamp), int(serial)


def _parse_syslog_time(text: str) -> float | None:
    """Return the Unix time. If `text` has no year, assume UTC and the last twelve months."""
    latest_time = datetime.now(UTC) + MAX_CLOCK_SKEW
    try:
        if text[0].isdigit():
            return datetime.fromisoformat(text).timestamp()
        parsed_time = datetime.strptime(f"{latest_time.year} {text} Z", "%Y %b %d %H:%M:%S %z")
        if parsed_time > latest_time:
            parsed_time = parsed_time.replace(year=latest_time.year - 1)
    except ValueError:
        return None
    return parsed_time.timestamp()


def _parse_json_line(line: bytes, host: bytes | None) -> list[AuditRecord] | None:
    try:
        entry = _decode_json_line(line)
    except msgspec.ValidationError:
        # Other programs' entries can use the same field names with different types.
        return None if b'"SYSCALL"' in line or b'"_AUDIT_ID"' in line else []
    except ValueError, RecursionError:
        return None
    if entry.id:
        return _convert_laurel_event(entry, entry.id, entry.node.encode() if entry.node else host)
    if entry.serial is None or not entry.message:
        return []
    record_type, _, fields = entry.message.encode().partition(b" ")
    host = entry.hostname.encode() if entry.hostname else host
    event_id = entry.microseconds / 1e6, entry.serial
    record = AuditRecord(record_type, b" " + fields, host, str(entry.serial), event_id)
    return None if _is_truncated(record) else [record]


def _convert_laurel_event(
    event: _JsonLine, event_key: str, host: bytes | None
) -> list[AuditRecord]:
    syscall, event_id = event.syscall, _parse_event_key(event_key)
    if not isinstance(syscall, _LaurelSyscall) or not event.execve:
        return [AuditRecord(b"EOE", b"", host, event_key, event_id)]
    syscall_fields = f" auid={syscall.auid}" + _format_fields(comm=syscall.comm, exe=syscall.exe)
    if syscall.login_name:
        syscall_fields += f' AUID="{syscall.login_name}"'
    arguments = event.execve.get("ARGV")
    if not isinstance(arguments, list):
        arguments = str(event.execve.get("ARGV_STR", "?")).split()
    execve_fields = f" argc={len(arguments)}" + _format_fields(
        **{f"a{index}": argument for index, argument in enumerate(arguments)}
    )
    return [
        AuditRecord(b"SYSCALL", syscall_fields.encode(), host, event_key, event_id),
        AuditRecord(b"EXECVE", execve_fields.encode(), host, event_key, event_id),
    ]


def _format_fields(**values: object) -> str:
    """Convert laurel's percent-encoded strings to auditd's hexadecimal fields."""
    return "".join(
        f" {name}={unquote_to_bytes(value).hex() or '""'}"
        for name, value in values.items()
        if isinstance(value, str)
    )
