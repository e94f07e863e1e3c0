import gzip
import io

import pytest

from picket.training.commands.histories import (
    History,
    merge_histories,
    read_history_files,
    read_history_stream,
)
from picket.training.core.errors import InputError, LimitError

BASH = b"""ls -l
cat > f <<EOF
S3cret
EOF
echo "a
S3cret"
curl \\
  S3cret
cd /tmp
"""
BASH_WITH_TIMESTAMPS = b"""#1700000001
ls -l
#1700000002
cat > f <<EOF
S3cret
#1700000003
echo "a
S3cret"
curl x
#1700000004
cd /tmp
"""
ZSH = b"""ls -l
: 1700000002:0;cat > f <<EOF\\
S3cret\\
EOF
: 1700000003:12;echo "a\\
S3cret"
: 1700000004:0;curl \\\\
  S3cret
: 1700000005:0;cd /tmp
"""
FISH = b"""- cmd: ls -l
  when: 1700000001
- cmd: cat f
  when: 1700000002
  paths:
    - S3cret
- cmd: echo "a\\nS3cret"
  when: 1700000003
- cmd: curl \\\\\\n S3cret\\ncd /tmp
  when: 1700000004
"""
HISTORY_LISTING = b"""    1  ls -l
    2* cat f
    3  2026-01-31 10:00:00 echo a
    4  curl x
    5  cd
"""
PURDUE = b"**SOF** ls -l <1> cat <1> | echo > <1> **EOF** <GENSYM:0>/curl & cd".replace(b" ", b"\n")


def read_history(data, **options):
    return read_history_stream(io.BytesIO(data), user="u", **options)["u"]


@pytest.mark.parametrize("data", [BASH, BASH_WITH_TIMESTAMPS, ZSH, FISH, HISTORY_LISTING, PURDUE])
@pytest.mark.parametrize(
    "transform",
    [bytes, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), lambda data: b"\n" + data],
)
def test_all_formats_give_the_same_commands(data, transform):
    assert read_history(transform(data)) == History(["ls", "cat", "echo", "curl", "cd"], "shell")
    assert read_history(transform(data), flags=True).commands[0] == "ls -l"


def test_bare_names_have_plain_source():
    assert read_history(b"ls\r\rcd \rvi") == History(["ls", "cd", "vi"], "plain")


def test_unterminated_quote_or_here_document_does_not_consume_later_lines():
    assert read_history(b"echo don't\nls\ncat <<EOF\npwd\n").commands == [
        "echo",
        "ls",
        "cat",
        "pwd",
    ]


def test_zsh_escaped_bytes_are_decoded():
    assert read_history(b": 1700000001:0;\xd0\xb4\xd1\x83\xab\xd1\x80 x\n").commands == ["дыр"]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (gzip.compress(BASH, mtime=0), "invalid_encoding"),
        ("ls\n".encode("utf-16"), "invalid_encoding"),
        (
            b"----\ntype=EXECVE msg=audit(01/31/26 10:00:00.1:5) : a0=S3cret\n",
            "interpreted_audit_log",
        ),
    ],
)
def test_unsupported_content_is_rejected(data, code):
    with pytest.raises(InputError) as raised:
        read_history(data)
    assert raised.value.code == code


def test_history_above_size_limit_is_rejected():
    with pytest.raises(LimitError) as raised:
        read_history(b"ls\n" * 50, max_bytes=100)
    assert raised.value.code == "history_too_large"


def test_user_names_are_inferred_from_file_names(tmp_path):
    for name in ("j.doe@corp", "CORP\\jdoe.txt", "bob.bash_history", ".bash_history"):
        (tmp_path / name).write_text(f"ls\n{len(name)}\n")
    assert set(read_history_files([tmp_path])) == {"j.doe@corp", "CORP\\jdoe", "bob"}
    assert read_history_files([tmp_path], user="bob") == {"bob": History(["ls", "16"])}
    with pytest.raises(InputError) as raised:
        read_history_files([tmp_path], user="eve")
    assert (raised.value.code, raised.value.details) == ("history_not_found", {"user": "eve"})
    with pytest.raises(InputError) as raised:
        read_history_files([tmp_path / ".bash_history"])
    assert (raised.value.code, raised.value.details) == ("user_required", {"option": "user"})
    assert ".bash_history" in str(raised.value)


def test_audit_logs_merge_in_time_order_and_mixed_sources_are_rejected():
    newer, older = History(["b"], "auditd", started=2), History(["a"], "auditd", started=1)
    assert merge_histories([{"u": newer}, {"u": older}]) == {"u": History(["a", "b"], "auditd")}
    with pytest.raises(InputError) as raised:
        merge_histories([{"u": newer}, {"u": History(["cd"], "shell")}])
    assert raised.value.code == "mixed_sources"


def test_schonlau_commands_are_unchanged(public_data):
    files = sorted((public_data / "schonlau").glob("User*"))
    assert read_history_files(files) == {
        file.name: History(file.read_text().split()) for file in files
    }


def test_duplicate_path_is_read_once(tmp_path):
    (tmp_path / "ann").write_text("ls\n")
    assert read_history_files([tmp_path, tmp_path / "ann"])["ann"].commands == ["ls"]


@pytest.mark.parametrize(
    "lines",
    [
        b"zgrep 'type=EXECVE msg=audit(1700000000.000:7): argc=1 a0=6c73' old.gz",
        b"zgrep -F 'msg=audit(' old.gz",
        b'type=SYSCALL msg=audit(1.0:7): auid=5 uid=5\ntype=EXECVE msg=audit(1.0:7): argc=1 a0="w"',
    ],
)
def test_shell_history_that_contains_audit_records_is_not_an_audit_log(lines):
    history = read_history(lines + b"\nmake\ngit push\nvim a\n")
    assert (history.source, history.commands[-3:]) == ("plain", ["make", "git", "vim"])


def test_quoted_audit_record_is_a_command_argument():
    assert read_history(b"grep 'type=EOE msg=audit(1.0:7): ' audit.log\n").commands == ["grep"]
