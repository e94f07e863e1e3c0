"""Extracts command names from shell command lines, discarding the arguments.

Training, scoring and log shipping all use `extract_command_names`. Arguments can contain
passwords, so no argument, quoted text or here-document line may be mistaken for a command name.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice

lazy import tree_sitter_bash
lazy from tree_sitter import Language, Node, Parser

from picket.training.commands.names import (
    ASSIGNMENT_ONLY,
    UNNAMED,
    is_bare_name,
    normalise_shell_command,
)

MAX_PARSED_LENGTH = 32_768
MAX_OPERATORS = 256
"""The limit for one history entry. Parsing time can be quadratic in the number of operators."""
MAX_HERE_DOCUMENT_LINES = 2000
MAX_CONTINUATION_LINES = 100
"""A here-document or quote that exceeds its line limit is treated as unterminated."""
BARE_NAME_CACHE_SIZE = 100_000

_QUOTE_OR_HERE_DOCUMENT = re.compile(
    r"""
      \\. | \$'(?:[^'\\]|\\.)*+' | '[^']*' | "(?:[^"\\]|\\.)*+" | (?<!\S)\#[^\n]* | <<<
    | \(\([^()]*\)\)
    | <<-?[ \t]*(?P<delimiter>'[^'\n]+' | "[^"\n]+" | \\?[^\s|&;<>()'"\\]+)
    | (?P<unclosed>['"] | \\\Z)
    """,
    re.VERBOSE | re.DOTALL,
)
_BRACKET_OR_SEPARATOR = re.compile(
    r"""
      \\. | '[^']*'? | "(?:[^"\\]|\\.)*+"? | `[^`]*`? | (?<!\S)\#[^\n]* | [<>][&|] | &>
    | (?P<opening>[({]) | (?P<closing>[)}]) | (?P<separator>&! | [;|&\n])
    """,
    re.VERBOSE | re.DOTALL,
)
_CONTINUATION_SYNTAX = re.compile(r"""['"\\]|<<""")
_ZSH_LINE_BREAK = re.compile(r"\S\\\Z")
"""zsh's default history format ends each inner line of an entry with an added backslash."""
_SHELL_SYNTAX = re.compile(r"""[|&;<>()`'"\\\n]|(?<!\S)#|\$[{\[]""")
_OPERATOR = re.compile(r"[|&;(`{]")
_WORD = re.compile(r"[^\s|&;<>()]+")
_UNQUOTED_NAME = re.compile(r"(?<!\S)[^\s';-]\S*")
_COMMAND_NODE_TYPES = ("command", "declaration_command", "unset_command")

_bare_name_cache: set[str] = set()


def extract_command_names(lines: Sequence[str], *, flags: bool = False) -> list[str]:
    """Return the names of the commands in `lines`, in order. The function is idempotent.

    Args:
        lines: Complete history entries. One entry may contain newlines and several commands.
        flags: Append each command's flag names to its name, as in `ls -l`.
    """
    if _bare_name_cache.issuperset(lines):
        return list(lines)
    return [command for line in lines for command in extract_line_commands(line, flags=flags)]


def extract_line_commands(line: str, *, flags: bool = False) -> list[str]:
    """Return the command names in one entry: at least one, unless it is blank or a comment."""
    if line in _bare_name_cache:
        return [line]
    if is_bare_name(line):
        if len(_bare_name_cache) >= BARE_NAME_CACHE_SIZE:
            _bare_name_cache.clear()
        _bare_name_cache.add(line)
        return [line]
    code = line.strip()
    if not code:
        return []
    if not _SHELL_SYNTAX.search(code):
        return [normalise_shell_command(code.split(), flags=flags)]
    return parse_entry(code, flags=flags)


def strip_arguments(line: str) -> str:
    """Return a line with the same command and flag names as `line`, and no arguments."""
    commands = extract_line_commands(line, flags=True)
    if len(commands) == 1:
        return commands[0]
    # Quoting prevents a name such as `[` or `done` from being parsed as syntax.
    return _UNQUOTED_NAME.sub(r"'\g<0>'", " ; ".join(commands))


def parse_entry(entry: str, *, flags: bool) -> list[str]:
    """Return the command names in `entry`, using the bash grammar.

    Text beyond `MAX_PARSED_LENGTH` or `MAX_OPERATORS` counts as one `UNNAMED` command, so that
    padding an entry still affects the score.
    """
    lines = iter_logical_lines(entry.split("\n"), is_single_entry=True)
    code = "\n".join(line for line in lines if line and not line.startswith("#"))
    excess_operator = next(islice(_OPERATOR.finditer(code), MAX_OPERATORS, None), None)
    end = min(MAX_PARSED_LENGTH, excess_operator.start() if excess_operator else len(code))
    if end < len(code):
        return [*_parse_command_names(code[:end], flags), UNNAMED]
    return _parse_command_names(code, flags) if code else []


def _parse_command_names(code: str, flags: bool) -> list[str]:
    # Separate lines are tried first, because the grammar can extend a pipeline into the next line.
    for fragments in (code.split("\n"), [code]):
        results = list(map(_parse_simple_commands, fragments))
        if all(is_valid for _, is_valid in results):
            commands = [words for fragment_commands, _ in results for words in fragment_commands]
            names = [normalise_shell_command(words, flags=flags) for words in commands]
            return names or [ASSIGNMENT_ONLY]
    # The code has zsh or fish syntax, or a typo. Parse each statement independently.
    commands = []
    for statement in map(str.strip, _split_statements(code)):
        if statement and not statement.startswith("#"):
            commands += _parse_simple_commands(statement)[0] or [_get_leading_words(statement)]
    return [normalise_shell_command(words, flags=flags) for words in commands] or [UNNAMED]


@cache
def _load_bash_grammar() -> Language:
    return Language(tree_sitter_bash.language())


def _parse_simple_commands(code: str) -> tuple[list[list[str]], bool]:
    """Return the words of each command in `code`, and whether `code` is valid bash.

    Commands after a syntax error are omitted: error recovery can turn an argument into a name.
    """
    commands, is_valid = [], True
    stack = [Parser(_load_bash_grammar()).parse(code.encode(errors="replace")).root_node]
    while stack:
        node = stack.pop()
        if node.is_error or node.is_missing:
            if node.child_count and node.children[0].type == "command":
                commands.append(_get_command_words(node.children[0]))
            is_valid = False
            break
        if node.type in _COMMAND_NODE_TYPES:
            commands.append(_get_command_words(node))
        elif node.type == "test_command":
            commands.append([_get_node_text(node.children[0])])
        stack.extend(reversed(node.children))
    return [words for words in commands if words], is_valid


def _get_command_words(command: Node) -> list[str]:
    words = []
    for child in command.children:
        if child.is_error:
            break
        if not child.type.endswith("_redirect") and child.end_byte > child.start_byte:
            words.append(_get_node_text(child))
    return words


def _get_node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _get_leading_words(statement: str) -> list[str]:
    """Return the words before the first metacharacter, or else the first word after it."""
    words = _SHELL_SYNTAX.split(statement, maxsplit=1)[0].split()
    return words or _WORD.findall(statement)[:1] or [UNNAMED]


def _split_statements(code: str) -> Iterator[str]:
    """Split `code` at each `;`, `|`, `&` and newline outside quotes and brackets."""
    start = depth = 0
    for token in _BRACKET_OR_SEPARATOR.finditer(code):
        depth += bool(token["opening"]) - bool(token["closing"] and depth)
        if token["separator"] and not depth:
            yield code[start : token.start()]
            start = token.end()
    yield code[start:]


def iter_logical_lines(lines: Sequence[str], *, is_single_entry: bool) -> Iterator[str]:
    """Join lines that a quote or a backslash continues, and remove here-documents.

    If `is_single_entry`, an unterminated quote or here-document consumes all remaining lines.
    Otherwise `lines` come from a history file: the lines after it are separate commands, and a
    multi-line entry in zsh's default format is yielded whole.
    """
    raw_lines, lines, index = lines, [line.strip() for line in lines], 0
    while index < len(lines):
        if not _CONTINUATION_SYNTAX.search(lines[index]):
            text, index = lines[index], index + 1
        elif not is_single_entry and (entry_lines := _get_zsh_entry_lines(raw_lines, index)):
            text, index = "\n".join(entry_lines).replace("\\\n", "\n"), index + len(entry_lines)
        else:
            text, index = _join_continued_lines(lines, index, is_single_entry)
        yield text


def _get_zsh_entry_lines(lines: Sequence[str], start: int) -> Sequence[str]:
    """Return the lines of the multi-line zsh entry at `start`, or none if there is no such entry.

    If every backslash follows a space, the lines are an ordinary continuation instead. zsh
    appends a space to an entry that itself ends in a backslash, so `lines` must not be stripped.
    """
    end = start
    while end < len(lines) - 1 and lines[end].endswith("\\"):
        end += 1
    return lines[start : end + 1] if any(map(_ZSH_LINE_BREAK.search, lines[start:end])) else []


def _join_continued_lines(
    lines: Sequence[str], index: int, is_single_entry: bool
) -> tuple[str, int]:
    """Return the logical line that starts at `index`, and the index of the line after it."""
    text, delimiters, unclosed = _scan_line(lines[index])
    index = _skip_here_documents(lines, index + 1, delimiters, is_single_entry)
    first_line_result = text, index
    for _ in range(MAX_CONTINUATION_LINES):
        if not unclosed or index == len(lines):
            break
        line, index = lines[index], index + 1
        if unclosed == "\\":
            continuation, delimiters, unclosed = _scan_line(line)
            text = f"{text[:-1]} {continuation}"
        elif unclosed in line:
            continuation, delimiters, unclosed = _scan_line(unclosed + line)
            text = f"{text} {continuation[1:]}"
        else:
            continue
        index = _skip_here_documents(lines, index, delimiters, is_single_entry)
    if unclosed in ("", "\\"):
        return text, index
    return (text, len(lines)) if is_single_entry else first_line_result


def _scan_line(line: str) -> tuple[str, list[str], str]:
    """Scan one physical line for here-documents and continuations.

    Returns:
        `line` without its `<<WORD` operators; the delimiter WORD of each; and the unclosed quote
        or trailing backslash, or the empty string if there is none.
    """
    delimiters, unclosed = [], ""

    def replace_token(token: re.Match[str]) -> str:
        nonlocal unclosed
        unclosed = unclosed or token["unclosed"] or ""
        if not token["delimiter"]:
            return token[0]
        delimiters.append(token["delimiter"].strip("'\"\\"))
        return " "

    return _QUOTE_OR_HERE_DOCUMENT.sub(replace_token, line), delimiters, unclosed


def _skip_here_documents(
    lines: Sequence[str], index: int, delimiters: list[str], is_single_entry: bool
) -> int:
    for delimiter in delimiters:
        end = len(lines) if is_single_entry else min(len(lines), index + MAX_HERE_DOCUMENT_LINES)
        try:
            index = lines.index(delimiter, index, end) + 1
        except ValueError:
            return len(lines) if is_single_entry else index
    return index
