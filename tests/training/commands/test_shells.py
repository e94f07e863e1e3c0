import io
import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from picket.training.commands.histories import read_history_stream
from picket.training.core.errors import InputError

LINES = ["git status", "./deploy 3", "7z x a.7z", "ls", "sleep 5", "tool2 -x", "cd /tmp"] * 40
NAMES = [line.split()[0].removeprefix("./") for line in LINES]
TIMES = [
    datetime(2026, 1, 28, tzinfo=UTC) + timedelta(hours=7 * index) for index in range(len(LINES))
]


def read_commands(text):
    data = text if isinstance(text, bytes) else text.encode()
    return read_history_stream(io.BytesIO(data), user="u")["u"].commands


@pytest.mark.parametrize(
    "time_format",
    [
        *("", "%F %T ", "%b %d %T ", "%h %e %H:%M:%S ", "%d/%m/%y %T ", "%s ", "%c ", "%T "),
        *("[%F %T] ", "%FT%T%z ", "%A, %d %B %Y at %r: ", "%F %T %Z | ", "%Y%m%d-%H%M%S\t"),
        *("%F %T alice 192.0.2.7 ", "%d janv. %Y %T ", "%l:%M %P ", "%Y年%m月%d日 %T "),
    ],
)
def test_history_listing_is_read_with_any_time_format(time_format):
    rows = enumerate(zip(TIMES, LINES, strict=True), 1)
    text = "".join(
        f"{number:5}  {time:{time_format or ' '}}{line}\n" for number, (time, line) in rows
    )
    assert read_commands(text) == NAMES


def test_numbered_private_programs_are_not_mistaken_for_a_time():
    names = [f"tool{index % 7}" for index in range(50)]
    text = "".join(f"{number:5}  10:00 {name}\n" for number, name in enumerate(names))
    assert read_commands(text) == names


@pytest.mark.parametrize("step", [1, -1])
def test_atuin_list_is_read_oldest_first(step):
    lines = ["cat <<EOF\nS3cret\nEOF", *LINES[1:]]
    rows = [f"{time:%F %T}\t{line}\t12ms\n" for time, line in zip(TIMES, lines, strict=True)]
    assert read_commands("".join(rows[::step])) == ["cat", *NAMES[1:]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("wget -q \\\\\n  https://example.org/T0ken \\\\\n  -O x\nls\n", "wget ls"),
        ("while true\\\ndo\\\n  date\\\ndone\nls\n", "true date ls"),
        ("psql <<END\\\nT0ken\\\nEND\nls\n", "psql ls"),
        ("echo 'a\\\nT0ken'\nls\n", "echo ls"),
        ("echo $'a\\'b'\nid\necho 'c'\n", "echo id echo"),
        ("echo a\\\\ \nid\n", "echo id"),
        # A bash here-document whose body resembles a zsh entry.
        ("cat <<END\na\\\nT0ken\nEND\nls\n", "cat ls"),
    ],
)
def test_multi_line_entries_in_default_zsh_format_keep_their_arguments(text, expected):
    assert read_commands(text) == expected.split()


def test_zsh_escaped_bytes_are_decoded_without_extended_history():
    assert read_commands(b"\xd0\xb4\xd1\x83\xab\xd1\x80 x\n" + "у x".encode()) == ["дыр", "у"]  # noqa: RUF001


@pytest.mark.parametrize("null_count", [1, 3, 5000])
def test_leading_null_bytes_are_ignored(null_count):
    assert read_commands(b"\0" * null_count + b": 1700000000:0;ls -l\n") == ["ls"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (r"for f in (ls)\n  gzip $f\nend", "ls gzip"),
        (r"echo 'a\\'; T0ken' | uniq", "echo uniq"),
        ("set -x PATH (brew --prefix)/bin $PATH", "set brew"),
        ("make 2>| tee log; or id &| wc >out 2>&1", "make tee id wc"),
        (r"if test -f x\n  cat x\nelse\n  pwd # ; T0ken\nend", "test cat pwd"),
        (r"switch $x\ncase T0ken\n  df\nend", "df"),
        ("A='x y' sudo env", "env"),
    ],
)
def test_fish_entries_are_parsed_with_fish_syntax(entry, expected):
    assert read_commands(f"- cmd: {entry}\n  when: 1700000000\n") == expected.split()


@pytest.mark.parametrize(
    "format_line",
    [
        lambda time, line: json.dumps({"time": str(time), "command": line}),
        lambda time, line: f"{time:%b %d %T} web1 sudo: alice : COMMAND={line}",
        lambda time, line: f"{time:%F},alice,{line}",
        lambda time, line: f"alice,{line}",
        lambda time, line: f"alice@web1:~$ {line}",
        lambda time, line: f"$ {line}",
        lambda time, line: f"INFO ran {line}",
        lambda time, line: f'192.0.2.1 - - [{time:%d/%b/%Y}] "GET / HTTP/1.1" 200',
        lambda time, line: "".join(random.Random(str(time)).choices("abcdefgh", k=9)),
    ],
)
def test_other_text_is_rejected_without_being_quoted(format_line):
    with pytest.raises(InputError) as raised:
        read_commands("\n".join(map(format_line, TIMES, LINES, strict=True)))
    assert raised.value.code == "unknown_history_format"
    assert "deploy" not in str(raised.value)


def test_bare_names_of_private_programs_are_accepted():
    names = [f"tool{index % 30}" for index in range(900)]
    assert read_commands("\n".join(names)) == names
