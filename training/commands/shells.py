"""Splits shell history files and listings into entries, and rejects other types of text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from picket.training.commands.metadata import CommandSource
from picket.training.commands.names import normalise_shell_command
from picket.training.commands.parser import iter_logical_lines
from picket.training.commands.redaction import is_hashed_name, load_public_programs
from picket.training.core.errors import InputError

MIN_SAMPLE_SIZE = 20
"""The minimum number of entries for the statistical checks of a file's format."""
MAX_SAMPLE_SIZE = 2000
MIN_PREFIX_FRACTION = 0.98
"""A token type belongs to the timestamp if at least this fraction of entries have it."""
MAX_INVALID_NAME_FRACTION = 0.3
MIN_PUBLIC_PROGRAM_FRACTION = 0.1
MIN_DOCUMENT_NAME_COUNT = 100
MAX_DISTINCT_PRIVATE_FRACTION = 0.5
"""Users repeat their commands, whereas most lines of a document start with a new word."""

_ZSH_ENTRY = re.compile(r"^: *\d+:\d+;((?:[^\n]*\\\n)*+[^\n]*)", re.MULTILINE)
_ZSH_ESCAPED_BYTE = re.compile(rb"\x83(.)", re.DOTALL)
_BASH_TIMESTAMP = re.compile(r"^#\+?\d{9,}[ \t]*$", re.MULTILINE)
_HERE_DOCUMENT_OR_CONTINUATION = re.compile(r"""<<|\\$""")
_CD_COMMAND = re.compile(r"^cd +\S", re.MULTILINE)
_PURDUE_IGNORED_TOKEN = re.compile(r"\*\*[SE]OF\*\*|<\d+>|[|&;<>()`!]*")
_ATUIN_TIME = re.compile(r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\t", re.MULTILINE)
_ATUIN_DURATION = re.compile(r"\t\d+\w+\s*\Z")

_ENTRY_NUMBER = re.compile(r"^ *\d+\*?[ \t]+", re.MULTILINE)
_ISO_TIME = re.compile(r"^\[?[\d/.-]{8,10}[ T]+\d\d:\d\d(?::\d\d)?\]?:? +", re.MULTILINE)
_DIGITS, _LETTERS, _SPACES = r"\d+", r"[^\W\d]+", r"[ \t]+"
_TIME_TOKEN = re.compile(rf"({_DIGITS})|({_LETTERS})|({_SPACES})|.")

_FISH_ENTRY = re.compile(r"^- cmd: ?(.*)", re.MULTILINE)
_FISH_ESCAPE = re.compile(r"\\([\\n])")
_FISH_TOKEN = re.compile(
    r"""
      (?P<ignored> (?<!\S)\#[^\n]* | \\\n )
    | (?P<separator> \d*>\| | &\| | [;|\n] | &(?!>) )
    | (?P<redirection> (?:\d*|&)[<>]+[&?]? )
    | (?P<opening>\$?\() | (?P<closing>\)) | (?P<space>\s)
    | '(?:[^'\\]|\\.)*+'? | "(?:[^"\\]|\\.)*+"? | \\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
_FISH_BLOCK_KEYWORDS = ("begin", "else", "end")
_FISH_BLOCK_HEADERS = ("case", "for", "function", "switch")

_INVALID_NAME_PATTERNS = {
    "a date, a time or a number": re.compile(
        r"\W*(?:\d[\d\W_TZ]*|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
        r"|Mon|Tue|Wed|Thu|Fri|Sat|Sun)\W*"
    ),
    "JSON, markup or delimited fields": re.compile(r"'?[{<].*|.*[,:].*|\[.+"),
    "a prompt or punctuation": re.compile(r".*@.*|\W+"),
}


def parse_shell_history(data: bytes) -> tuple[list[str], CommandSource]:
    """Split a history file into entries, and return them with their source.

    The source is `shell` if the file has a shell's history format or a `cd` command, else `plain`.
    """
    text = "\n".join(map(_decode_line, data.splitlines()))
    start = text.lstrip("\n")
    if _ZSH_ENTRY.search(text):
        return list(_parse_zsh_entries(text)), "shell"
    if _FISH_ENTRY.match(start):
        return _parse_fish_entries(text), "shell"
    if start.startswith("**SOF**"):
        return _parse_purdue_entries(text), "shell"
    if _ATUIN_TIME.match(start):
        return _parse_atuin_entries(text), "shell"
    if _ENTRY_NUMBER.match(start):
        return list(_parse_bash_entries(_strip_listing_prefixes(text))), "shell"
    # `cd` is a shell built-in, so a process log never contains it.
    is_shell = _BASH_TIMESTAMP.search(text) or _CD_COMMAND.search(text)
    return list(_parse_bash_entries(text)), "shell" if is_shell else "plain"


def validate_commands(entries: Sequence[str], commands: Sequence[str]) -> None:
    """Raise `InputError` if the `commands` in `entries` show that the text is not a history.

    The message gives statistics and no names, because any name could be a password.
    """
    if len(commands) < MIN_SAMPLE_SIZE:
        return
    public_programs = load_public_programs()
    counts = Counter(commands)
    public_count = distinct_private_count = 0
    invalid_counts: Counter[str] = Counter()
    for command, count in counts.items():
        program = command.partition(" ")[0]
        if program in public_programs or is_hashed_name(program):
            public_count += count
            continue
        distinct_private_count += 1
        for description, pattern in _INVALID_NAME_PATTERNS.items():
            if pattern.fullmatch(program):
                invalid_counts[description] += count
                break
    # A list of bare names may have only private programs. Full command lines include public ones.
    has_arguments = sum(len(entry.split()) > 1 for entry in entries) > len(entries) / 2
    has_public_programs = public_count >= MIN_PUBLIC_PROGRAM_FRACTION * len(commands)
    if invalid_counts.total() > MAX_INVALID_NAME_FRACTION * len(commands):
        [(description, count)] = invalid_counts.most_common(1)
        cause = f"{count:,} of {len(commands):,} command names would be {description}"
    elif distinct_private_count > max(
        MAX_DISTINCT_PRIVATE_FRACTION * len(commands), MIN_DOCUMENT_NAME_COUNT
    ):
        cause = f"{len(commands):,} commands have {distinct_private_count:,} distinct unknown names"
    elif has_arguments and not has_public_programs:
        cause = f"only {public_count:,} of {len(commands):,} names are known programs, such as ls"
    else:
        return
    raise InputError(
        f"the text is not a list of commands: {cause}. Expected one command line per line, a "
        "bash, zsh or fish history, the output of `history` or `atuin history list`, or audit "
        "records from auditd, journald, syslog or laurel",
        code="unknown_history_format",
    )


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        # zsh escapes some bytes of multi-byte characters, which always gives invalid UTF-8.
        unescaped = _ZSH_ESCAPED_BYTE.sub(lambda match: bytes([match[1][0] ^ 0x20]), line)
        return unescaped.decode(errors="replace")


def _parse_bash_entries(text: str) -> Iterator[str]:
    # A timestamp always starts an entry, but sessions without timestamps can share the file.
    preamble, *timestamped_sections = _BASH_TIMESTAMP.split(text)
    yield from iter_logical_lines(preamble.split("\n"), is_single_entry=False)
    for section in timestamped_sections:
        lines = section.strip("\n").split("\n")
        is_single_entry = bool(_HERE_DOCUMENT_OR_CONTINUATION.search(lines[0]))
        yield from iter_logical_lines(lines, is_single_entry=is_single_entry)


def _parse_zsh_entries(text: str) -> Iterator[str]:
    for index, section in enumerate(_ZSH_ENTRY.split(text)):
        if index % 2:
            yield section.replace("\\\n", "\n")
        else:
            # Lines between the entries were written without the EXTENDED_HISTORY option.
            yield from _parse_bash_entries(section)


def _parse_atuin_entries(text: str) -> list[str]:
    """Parse `atuin history list`: a time, an entry and a duration, separated by tabs."""
    _, *fields = _ATUIN_TIME.split(text)
    times, entries = fields[::2], [_ATUIN_DURATION.sub("", entry) for entry in fields[1::2]]
    return entries[::-1] if times[0] > times[-1] else entries


def _parse_purdue_entries(text: str) -> list[str]:
    """Parse the Purdue data set, whose tokens are commands, flags, argument counts or operators."""
    entries: list[str] = []
    for token in text.split():
        if token.startswith("-"):
            if entries:
                entries[-1] += f" {token}"
        elif not _PURDUE_IGNORED_TOKEN.fullmatch(token):
            entries.append(token.rpartition("/")[2] or token)
    return entries


def _strip_listing_prefixes(text: str) -> str:
    """Remove the entry numbers and times from the output of `history`."""
    _, *sections = _ENTRY_NUMBER.split(text)
    sample = sections[:: len(sections) // MAX_SAMPLE_SIZE + 1]
    time_pattern = _infer_time_pattern([section.partition("\n")[0] for section in sample])
    listing_prefix = re.compile(rf"{_ENTRY_NUMBER.pattern}(?:{time_pattern})?", re.MULTILINE)
    # Sessions with and without times can be mixed, and then no pattern is inferred.
    return _ISO_TIME.sub("", listing_prefix.sub("", text))


def _infer_time_pattern(lines: list[str]) -> str:
    """Return a regular expression for the time that starts `lines`, in any `strftime` format.

    The time is the longest sequence of token types (digits, letters, spaces or one punctuation
    character) that the lines share, up to the first word that can be a command.
    """
    rows = [list(_TIME_TOKEN.finditer(line[:200])) for line in lines]
    patterns: list[str] = []
    values: list[list[str]] = []
    while rows:
        index = len(patterns)
        row_patterns = [_get_token_pattern(row[index]) if index < len(row) else "" for row in rows]
        [(pattern, count)] = Counter(row_patterns).most_common(1)
        if not pattern or count < MIN_PREFIX_FRACTION * len(lines):
            break
        rows = [row for row, other in zip(rows, row_patterns, strict=True) if other == pattern]
        patterns.append(pattern)
        values.append([row[index][0] for row in rows])
    for index, pattern in enumerate(patterns):
        if pattern == _LETTERS and not _is_time_word(values[index], patterns[index + 1 :]):
            del patterns[index:]
            break
    return "".join(patterns) if _DIGITS in patterns else ""


def _get_token_pattern(token: re.Match[str]) -> str:
    if token.lastindex:
        return (_DIGITS, _LETTERS, _SPACES)[token.lastindex - 1]
    return re.escape(token[0])


def _is_time_word(words: list[str], following_patterns: list[str]) -> bool:
    """Return whether `words`, from one position of each line, belong to the time format."""
    distinct_words = set(words)
    if distinct_words == {"at"}:
        return True
    if not distinct_words.isdisjoint(load_public_programs()) or len(distinct_words) > 12:
        return False
    # A month, a weekday, a time zone, AM or PM, the T of ISO 8601, or a caseless alphabet.
    if not any(word[0].islower() for word in distinct_words):
        return True
    if following_patterns[:1] == [_DIGITS]:
        return False
    # A lower-case month, or literal text such as a user name.
    is_literal = len(distinct_words) == 1 or distinct_words == {"am", "pm"}
    return len(words) >= MIN_SAMPLE_SIZE and (is_literal or _DIGITS in following_patterns[:3])


def _parse_fish_entries(text: str) -> list[str]:
    """Return one normalised command per entry, because the bash grammar cannot parse fish."""
    entries = []
    for escaped_code in _FISH_ENTRY.findall(text):
        code = _FISH_ESCAPE.sub(lambda match: "\n" if match[1] == "n" else "\\", escaped_code)
        for words in _split_fish_commands(code):
            is_bare_keyword = len(words) == 1 and words[0] in _FISH_BLOCK_KEYWORDS
            if not is_bare_keyword and words[0] not in _FISH_BLOCK_HEADERS:
                entries.append(normalise_shell_command(words, flags=True))
    return entries


def _split_fish_commands(code: str) -> list[list[str]]:
    """Return the words of each command in `code`, including command substitutions."""
    words = [""]
    commands, enclosing_commands = [words], []
    for token in _FISH_TOKEN.finditer(code):
        match token.lastgroup:
            case "opening":
                words[-1] += "?"
                enclosing_commands.append(words)
                commands.append(words := [""])
            case "closing" if enclosing_commands:
                words = enclosing_commands.pop()
            case "separator":
                commands.append(words := [""])
            case "space" | "redirection":
                words.append("")
            case None:
                words[-1] += token[0]
    return [words for command in commands if (words := list(filter(None, command)))]
