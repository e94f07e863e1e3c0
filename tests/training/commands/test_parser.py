import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from picket.training.commands.parser import (
    MAX_OPERATORS,
    extract_command_names,
    extract_line_commands,
    parse_entry,
    strip_arguments,
)

WORDS = "ls sudo env -u -l --all A=1 ./x export $X"
SYNTAX = (
    "timeout if do done for in [ ] { } ! --all=x -- é | ; && & > < ( ) ` $( ${ ' \" \\ # <<E E ="
)
TOKENS = (*WORDS.split(), *SYNTAX.split(), *"    \n\t\0\x1b\ud800\r")
random_shell_lines = st.lists(st.sampled_from(TOKENS), max_size=14).map("".join)
deterministic_settings = settings(max_examples=400, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("ls -l /tmp", "ls"),
        ("/usr/bin/ls", "ls"),
        ("\\ls; 'ls' && l\"s\"", "ls ls ls"),
        ("cat a | grep b 2>&1 | wc -l > out", "cat grep wc"),
        ("A=1 B='x y' ./run.sh &", "run.sh"),
        ("sudo -Hu bob --prompt pw env -u X A=1 nice -n 5 timeout 3 make", "make"),
        ("sudo -i", "sudo"),
        ("command -v rg", "command"),
        ('echo "$(date) `id`" <(sort x)', "echo date id sort"),
        ("for f in a b; do gzip $f; done", "gzip"),
        ("[ -f x ] && export A=b", "[ export"),
        ("TOKEN=abc", "="),
        ("make; and make install", "make make"),
        ("ls **/*.py(.) 2>&1 | wc -l &! nmap x", "ls wc nmap"),
        ("echo ${(j:;:)paths} 'a;b' | tr a b # c; d", "echo tr"),
        ("for f in *.c; gcc $f; end", "for gcc end"),
        ("if test -f 'x'\n  cat x\nend", "test cat end"),
        ("a x | b y | c z\nd e > f", "a b c d"),
        ("if true\nthen\n  ls\nfi", "true ls"),
        ("keys=(\nfirst\nsecond\n)", "="),
        ("'<script>' x", "'<script>'"),
        ("  # a comment", ""),
        ("", ""),
    ],
)
def test_command_names_are_extracted_from_lines(line, names):
    assert extract_line_commands(line) == names.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("mysql -pS3cret -u root --password=S3cret", "mysql --password -p -u"),
        ("sudo -p S3cret ls -la", "sudo ls -l"),
        ("${EDITOR} -u x", "'${EDITOR}' -u"),
        ("c# -u x", "c# -u"),
        ("kill -1234 -- -x", "kill"),
        ("login --token --S3cret", "login --token"),
    ],
)
def test_flag_names_are_kept_without_values(line, expected):
    assert extract_line_commands(line, flags=True) == [expected]


@pytest.mark.parametrize(
    "line",
    [
        "mysql -p (S3cret",
        "mysql -pa(S3cret)",
        'mysql -p"a S3cret',
        "echo a) S3cret",
        "ls *(.); mysql -p'a;S3cret",
        "ls *(.); psql <<E\nS3cret\nE",
        'PASSWORD="a S3cret" psql',
        'PASSWORD="a S3cret',
        '"mysql -pS3cret"',
        "sudo --prom S3cret ls",
        "env -S 'S3cret x'",
        "psql <<EOF | wc\nS3cret\nEOF",
        "psql <<-'EOF'\n\tS3cret",
        "psql <<< S3cret",
        "curl \\\n  S3cret",
        "curl\\\n  S3cret",
        "echo 'a\nS3cret\n'",
        "git commit -m \"$(cat <<'E'\nit's\nS3cret\nE\n)\"",
        "ls # ; S3cret",
        "--password=S3cret",
    ],
)
def test_arguments_are_never_extracted_as_names(line):
    commands = extract_line_commands(line, flags=True)
    assert commands
    assert "S3cret" not in "".join(commands)


def test_bare_names_are_unchanged():
    names = ["%backup%", "=", "==", "=p", "[", ".xinitrc", "c++filt", "sudo", "env", "done", "1.1"]
    assert extract_command_names(names) == names
    assert extract_command_names(names, flags=True) == names


@deterministic_settings
@given(random_shell_lines)
def test_extraction_is_idempotent(line):
    names, names_with_flags = extract_line_commands(line), extract_line_commands(line, flags=True)
    assert extract_command_names(names) == extract_command_names(names_with_flags) == names
    assert extract_command_names(names_with_flags, flags=True) == names_with_flags
    assert extract_line_commands(strip_arguments(line), flags=True) == names_with_flags
    assert all(name.isprintable() for name in names_with_flags)


@deterministic_settings
@given(st.lists(st.sampled_from(WORDS.split()), min_size=1))
def test_fast_path_equals_grammar_parser(words):
    line = " ".join(words)
    assert extract_line_commands(line, flags=True) == parse_entry(line, flags=True)


def test_deeply_nested_and_oversized_entries_are_truncated():
    assert extract_line_commands("echo " + "$(" * 5000 + ")" * 5000)[0] == "echo"
    assert extract_line_commands("echo '" + "x" * 1_000_000 + "'") == ["echo", "?"]
    assert extract_line_commands("a|" * 20_000) == ["a"] * (MAX_OPERATORS + 1) + ["?"]
