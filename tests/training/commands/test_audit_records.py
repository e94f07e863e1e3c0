import io
import json

import pytest

from picket.training.commands.auditd import AuditReader
from picket.training.commands.histories import (
    merge_histories,
    read_history_stream,
    select_user_history,
)
from picket.training.core.errors import InputError

# Each execution is `comm`, `exe` and the argument vector.
EXECUTIONS = [
    ("nmap", "/usr/bin/nmap", ["ls", "-n", "S3cret"]),
    ("backup.py", "/usr/bin/python3.13", ["/usr/bin/python3", "./backup.py"]),
    ("rotate-all-cert", "/usr/bin/dash", ["/bin/sh", "-e", "/opt/rotate-all-certificates"]),
    ("systemd-analyze", "/usr/bin/systemd-analyze", ["systemd-analyze-not"]),
    ("vi", "/usr/bin/vim.basic", ["vi"]),
    ("3", "/usr/bin/socat", ["cat"]),
]
NAMES = ["nmap", "backup.py", "rotate-all-certificates", "systemd-analyze", "vi", "socat"]


def format_fields(serial, comm, exe, arguments):
    syscall = f'syscall=59 ppid=1 pid={serial} auid=1000 uid=0 comm="{comm}" exe="{exe}"'
    values = " ".join(f'a{index}="{argument}"' for index, argument in enumerate(arguments))
    return {"SYSCALL": syscall, "EXECVE": f"argc={len(arguments)} {values}"}


def format_auditd(serial, *execution, prefix=""):
    return [
        f"{prefix}type={record_type} msg=audit(1700000000.000:{serial}): {fields}"
        for record_type, fields in format_fields(serial, *execution).items()
    ]


def format_ausearch(serial, *execution):
    return ["----", "time->Tue Nov 14 22:13:20 2023", *format_auditd(serial, *execution)[::-1]]


def format_syslog(serial, *execution):
    other_lines = ["Nov 14 22:13:20 web1 cron[7]: started"] * 20
    return other_lines + format_auditd(serial, *execution, prefix="Nov 14 22:13:20 web1 audispd: ")


def format_kernel_log(serial, *execution):
    lines = format_auditd(serial, *execution, prefix="Nov 14 22:13:20 web1 kernel: audit: ")
    return [line.replace("SYSCALL msg=", "1300 ").replace("EXECVE msg=", "1309 ") for line in lines]


def format_journal(serial, *execution):
    return [
        f"2023-11-14T22:13:20+0000 web1 audit[{serial}]: {record_type} {fields}"
        for record_type, fields in format_fields(serial, *execution).items()
    ]


def format_journal_json(serial, *execution):
    entry = {"_HOSTNAME": "web1", "_AUDIT_ID": str(serial)}
    entry["_SOURCE_REALTIME_TIMESTAMP"] = "1700000000000000"
    return [
        json.dumps(entry | {"MESSAGE": f"{record_type} {fields}"})
        for record_type, fields in format_fields(serial, *execution).items()
    ]


def format_laurel(serial, comm, exe, arguments):
    syscall = {"auid": 1000, "comm": comm, "exe": exe}
    # A long argument list must not hide the event.
    execve = {"ARGV": [*arguments, "x" * 100_000, {"skipped_args": 2}]}
    event = {"ID": f"1700000000.000:{serial}", "NODE": "web1", "SYSCALL": syscall, "EXECVE": execve}
    return [json.dumps(event)]


def read_log(format_event, **options):
    lines = [line for serial, args in enumerate(EXECUTIONS) for line in format_event(serial, *args)]
    return read_history_stream(io.BytesIO("\n".join(lines).encode()), host="web1", **options)


@pytest.mark.parametrize(
    "format_event",
    [
        *(format_auditd, format_ausearch, format_syslog, format_kernel_log),
        *(format_journal, format_journal_json, format_laurel),
    ],
)
def test_every_format_names_the_executed_file(format_event):
    [(user, history)] = read_log(format_event).items()
    assert (user, history.source, history.commands) == ("1000@web1", "auditd", NAMES)
    assert history.event_range == ((1_700_000_000, 0), (1_700_000_000, 5))
    assert read_log(format_event, flags=True)[user].commands[0] == "nmap -n"


def test_audit_log_above_shell_history_limit_is_read_whole():
    assert read_log(format_auditd, max_bytes=200)["1000@web1"].commands == NAMES


def test_execution_has_argv0_name_and_numeric_user_name():
    syscall, execve = format_auditd(1, *EXECUTIONS[0])
    reader = AuditReader("web1")
    reader.parse_line(f'{syscall}\x1dARCH=x86_64 AUID="alice" UID="root"'.encode())
    execution = reader.parse_line(execve.encode())
    assert (execution.command, execution.argv0_command) == ("nmap", "ls")
    assert (execution.user, execution.numeric_user) == ("alice@web1", "1000@web1")


def test_user_name_without_host_selects_only_a_matching_or_numeric_login():
    [history] = read_log(format_auditd).values()
    for login in ("1000", "alice"):
        assert select_user_history({f"{login}@web1": history}, "alice") == {"alice": history}
    for users, user in [(["bob@web1"], "alice"), (["1@a"], "2@a"), (["1@a", "2@a"], "alice")]:
        with pytest.raises(InputError) as raised:
            select_user_history(dict.fromkeys(users, history), user)
        assert raised.value.code == "history_not_found"


@pytest.mark.parametrize(
    "line",
    [b'{"ID": 1}', b'{"ID": "1.0:1", "SYSCALL": [], "EXECVE": 1}', b'{"a":' * 9999, b'{"\xff'],
)
def test_malformed_json_lines_are_ignored(line):
    assert AuditReader("web1").parse_line(line) is None


def read_lines(lines):
    """Return the histories in `lines`, and the warnings."""
    warnings, stream = [], io.BytesIO("\n".join(lines).encode())
    return read_history_stream(stream, host="web1", on_warning=warnings.append), warnings


def format_events(format_event, serials):
    return [line for serial in serials for line in format_event(serial, *EXECUTIONS[serial])]


@pytest.mark.parametrize(
    ("format_event", "line_index", "last_text"),
    [
        (format_auditd, 0, "type=SYS"),
        (format_auditd, 0, "syscall=5"),
        (format_auditd, 0, "auid=10"),
        (format_auditd, 0, 'comm="nm'),
        (format_auditd, 1, 'a0="l'),
        (format_journal, 0, "ppid=1"),
        (format_journal_json, 0, "auid=1000"),
        (format_laurel, 0, '"ARGV"'),
    ],
)
def test_truncated_line_is_counted_as_malformed(format_event, line_index, last_text):
    lines = format_events(format_event, range(6))
    lines[line_index] = lines[line_index].partition(last_text)[0] + last_text
    histories, warnings = read_lines(lines)
    assert {user: history.commands for user, history in histories.items()} == {
        "1000@web1": NAMES[1:]
    }
    assert warnings == [
        f"skipped 1 of {len(lines)} lines as malformed; the first is line {line_index + 1}"
    ]


@pytest.mark.parametrize("format_event", [format_ausearch, format_syslog, format_kernel_log])
def test_separators_and_other_messages_are_not_malformed(format_event):
    assert read_lines(format_events(format_event, range(6)))[1] == []


def test_mostly_malformed_log_is_rejected():
    lines = format_events(format_laurel, range(6))
    with pytest.raises(InputError) as raised:
        read_lines(lines + [line[:60] for line in lines] * 2)
    assert raised.value.code == "malformed_audit_log"
    assert raised.value.details == {"line_number": 7, "malformed_line_count": 12}


@pytest.mark.parametrize("format_event", [format_auditd, format_journal, format_laurel])
@pytest.mark.parametrize(
    "files", [[range(6), range(3)], [range(2, 6), range(5)], [[*range(6), 1, 2, 3]]]
)
def test_duplicate_events_are_learned_once(format_event, files):
    warnings = []
    file_histories = [read_lines(format_events(format_event, serials))[0] for serials in files]
    history = merge_histories(file_histories, warnings.append)["1000@web1"]
    assert history.commands == NAMES
    assert [serial for _, serial in history.event_ids] == list(range(6))
    assert warnings == ["skipped 3 duplicate audit events"]
