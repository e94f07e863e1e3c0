"""Normalises the words of one simple shell command to a command name and optional flag names."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

MAX_NAME_LENGTH = 128
MAX_FLAGS = 8
ASSIGNMENT_ONLY = "="
"""The placeholder name of a statement that only assigns variables, such as `A=1`."""
UNNAMED = "?"
"""The placeholder name of a command whose name cannot be determined."""

_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(\[[^\]]*\])?\+?=")
_BARE_NAME = re.compile(rf"[^\s|&;<>()`'\"\\/#-][^\s|&;<>()`'\"\\/]{{0,{MAX_NAME_LENGTH - 1}}}")
_ASSIGNMENT_OR_EXPANSION = re.compile(rf"^{_ASSIGNMENT.pattern}|\$[{{\[]")
_DELETE_QUOTES = str.maketrans("", "", "'\"\\")
_FLAG = re.compile(r"-[A-Za-z]|--[a-z][a-z-]{0,30}(?==|\Z)")


@dataclass(frozen=True)
class WrapperSyntax:
    """The arguments that a wrapper, such as `sudo`, accepts before the command that it runs."""

    short_options_with_value: str = ""
    long_options_with_value: tuple[str, ...] = ()
    operand_count: int = 0

    def has_separate_value(self, option: str) -> bool:
        """Return whether the word after `option` is its value. Long options may be abbreviated."""
        if option.startswith("--"):
            prefix = option[2:]
            names = self.long_options_with_value
            return bool(prefix) and any(name.startswith(prefix) for name in names)
        for index, letter in enumerate(option):
            if letter in self.short_options_with_value:
                # Any remaining letters are the value, as in `-uroot`.
                return index == len(option) - 1
        return False


_SUDO_LONG_OPTIONS = (
    *("auth-type", "chdir", "chroot", "close-from", "command-timeout", "group", "host"),
    *("other-user", "prompt", "role", "type", "user"),
)
_PRIVILEGE_WRAPPERS = {
    "sudo": WrapperSyntax("aCcDghpRrTtUu", _SUDO_LONG_OPTIONS),
    "doas": WrapperSyntax("aCu"),
}
_WRAPPERS = {
    **_PRIVILEGE_WRAPPERS,
    "command": WrapperSyntax("vV"),
    "env": WrapperSyntax("aCPSu", ("argv0", "chdir", "split-string", "unset")),
    "exec": WrapperSyntax("a"),
    "ionice": WrapperSyntax("cnPpu", ("class", "classdata", "pgid", "pid", "uid")),
    "nice": WrapperSyntax("n", ("adjustment",)),
    "stdbuf": WrapperSyntax("eio", ("error", "input", "output")),
    "time": WrapperSyntax("fo", ("format", "output")),
    "timeout": WrapperSyntax("ks", ("kill-after", "signal"), operand_count=1),
    **dict.fromkeys(("builtin", "noglob", "nohup", "setsid"), WrapperSyntax()),
    # Keywords of sh and fish that precede a command.
    **dict.fromkeys(("!", "{", "do", "elif", "else", "if", "then", "until"), WrapperSyntax()),
    **dict.fromkeys(("while", "and", "begin", "not", "or"), WrapperSyntax()),
}


def is_bare_name(text: str) -> bool:
    """Return whether `text` is a command name with no path, arguments or shell syntax."""
    return (
        bool(_BARE_NAME.fullmatch(text))
        and text.isprintable()
        and not _ASSIGNMENT_OR_EXPANSION.search(text)
    )


def normalise_program_name(word: str) -> str:
    """Return the base name of the path `word`, quoted if a shell would otherwise interpret it."""
    if is_bare_name(word):
        return word
    base_name = word.translate(_DELETE_QUOTES).rstrip("/").rpartition("/")[2]
    # Text after a space is probably an argument, as in `"mysql -pS3cret"`, so it is discarded.
    first_word = next(iter(base_name.split(maxsplit=1)), UNNAMED)[:MAX_NAME_LENGTH]
    name = "".join(character if character.isprintable() else UNNAMED for character in first_word)
    # A leading dash indicates a fragment of a longer command, such as `--password=S3cret`.
    if name.startswith("-"):
        return UNNAMED
    if _ASSIGNMENT.match(name):
        return ASSIGNMENT_ONLY
    return name if is_bare_name(name) else shlex.quote(name)


def normalise_executed_command(words: Sequence[str], *, flags: bool) -> str:
    """Return the program name of the argument vector `words`, with its flag names if `flags`."""
    name = normalise_program_name(words[0])
    # A wrapper's flags are omitted so that `extract_command_names` returns the result unchanged.
    if not flags or name in _WRAPPERS:
        return name
    return " ".join([name, *_extract_flag_names(words[1:])])


def normalise_shell_command(words: Sequence[str], *, flags: bool) -> str:
    """Return the name of the command in `words`, skipping assignments and wrappers.

    `A=1 sudo /bin/ls -l` gives `ls`. With `flags` it gives `sudo ls -l`.
    """
    start = _skip_assignments(words, 0)
    if start == len(words):
        return ASSIGNMENT_ONLY
    privilege_prefix = ""
    while wrapper := _WRAPPERS.get(name := normalise_program_name(words[start])):
        wrapped_start = _skip_assignments(words, _skip_options(words, start + 1, wrapper))
        if wrapped_start >= len(words):
            break
        start = wrapped_start
        if flags and name in _PRIVILEGE_WRAPPERS:
            privilege_prefix = f"{name} "
    return privilege_prefix + normalise_executed_command(words[start:], flags=flags)


def _skip_assignments(words: Sequence[str], index: int) -> int:
    while index < len(words) and _ASSIGNMENT.match(words[index]):
        index += 1
    return index


def _skip_options(words: Sequence[str], index: int, wrapper: WrapperSyntax) -> int:
    while index < len(words) and words[index].startswith("-"):
        index += 2 if wrapper.has_separate_value(words[index]) else 1
    return index + wrapper.operand_count


def _extract_flag_names(arguments: Sequence[str]) -> list[str]:
    """Return the sorted flag names in `arguments`, at most `MAX_FLAGS`.

    Only the first letter after a single dash is kept, so `-la` gives `-l`. The remaining letters
    could be a secret value, as in `-pS3cret`.
    """
    names = set()
    for argument in arguments:
        if argument == "--":
            break
        if flag := _FLAG.match(argument):
            names.add(flag[0])
    return sorted(names)[:MAX_FLAGS]
