import msgspec
import pytest

from picket.training.commands.auditd import MAX_OPEN_EVENTS, AuditReader, AuditState, Execution
from picket.training.commands.histories import read_history_files
from picket.training.core.stored import decode_stored, encode_stored


def format_record(record_type, serial, fields, node=""):
    return f"{node}type={record_type} msg=audit(1700000000.123:{serial}): {fields}\n".encode()


def format_syscall(serial, auid=1000, extra_fields="", node=""):
    return format_record(
        "SYSCALL", serial, f"syscall=59 a0=55f2 auid={auid} uid=0{extra_fields}", node
    )


def encode_hex(text):
    return text.encode().hex().upper()


LOG_LINES = [
    format_syscall(1),
    format_syscall(2, auid=1001),
    format_record(
        "EXECVE",
        2,
        f'argc=3 a0={encode_hex("/opt/my app/run")} a1="-pS3cret" a2={encode_hex("a S3cret")}',
    ),
    format_record("EXECVE", 1, 'argc=3 a0="sudo" a1="ls" a2="-l"'),
    format_record("PROCTITLE", 1, f"proctitle={encode_hex('S3cret')}"),
    format_syscall(3, auid=4294967295),
    format_record("EXECVE", 3, 'argc=1 a0="cron"'),
    format_syscall(4),
    format_record("EXECVE", 4, f"argc=3 a0_len=18 a0[0]={encode_hex('/bin/')}"),
    format_record("EXECVE", 4, f" a0[1]={encode_hex('curl')} a1_len=16 a1[0]={encode_hex('-uS3')}"),
    format_record("EXECVE", 4, f' a1[1]={encode_hex("cret")} a2="S3cret"'),
    format_record("EXECVE", 5, 'argc=1 a0="-bash"', node="node=db1 "),
    format_syscall(5, extra_fields='\x1dARCH=x86_64 AUID="alice" UID="root"', node="node=db1 "),
    # A program that was not found has no EXECVE record.
    format_syscall(6),
    format_record("PATH", 6, 'item=0 name="S3cret"'),
    format_record("EOE", 6, ""),
    b"junk \xff\n",
]
EXPECTED_EXECUTIONS = [
    Execution("1001@web1", "run -p"),
    Execution("1000@web1", "sudo"),
    Execution("1000@web1", "curl -u"),
    Execution("alice@db1", "bash"),
]


@pytest.mark.parametrize("split_index", range(len(LOG_LINES) + 1))
def test_reader_resumes_at_any_line_from_state_without_arguments(split_index):
    first_reader = AuditReader("web1", flags=True)
    executions = [first_reader.parse_line(line) for line in LOG_LINES[:split_index]]
    stored_state = msgspec.json.encode(encode_stored(first_reader.state))
    state = decode_stored(msgspec.json.decode(stored_state), AuditState)
    second_reader = AuditReader("web1", flags=True, state=state)
    executions += [second_reader.parse_line(line) for line in LOG_LINES[split_index:]]
    assert list(filter(None, executions)) == EXPECTED_EXECUTIONS
    assert second_reader.state == AuditState(unattributed_execution_count=1)
    assert b"S3" not in stored_state


def test_open_event_count_is_bounded():
    reader = AuditReader("web1")
    for serial in range(2 * MAX_OPEN_EVENTS):
        reader.parse_line(format_syscall(serial))
    assert len(reader.state.events) == MAX_OPEN_EVENTS


def test_public_audit_log_is_grouped_by_login_user(public_data):
    warnings = []
    log = public_data / "auditd" / "msticpy-auditd_log.txt"
    histories = read_history_files([log], host="h", on_warning=warnings.append)
    assert set(histories) == {"0@h", "998@h", "1000@h"}
    assert {"sudo", "tail"} <= set(histories["1000@h"].commands)
    skipped_count = 146 - sum(len(history.commands) for history in histories.values())
    [warning] = warnings
    assert str(skipped_count) in warning.split()
