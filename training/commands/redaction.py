"""Replaces command names with keyed hashes before they are stored, unless they are public.

A password entered at the prompt by mistake appears in the history as a command name. Neither
its form nor its frequency distinguishes it from a private program, so both are hashed.
"""

import hashlib
import re
import tomllib
from collections.abc import Callable, Container, Sequence
from functools import cache, lru_cache
from pathlib import Path

from picket.training.commands.names import ASSIGNMENT_ONLY, UNNAMED

type NameHasher = Callable[[str], str]
"""Maps a name to its keyed hash. It is idempotent, so a name and its hash are the same command."""

HASH_PREFIX = "hidden:"
HASH_BYTES = 4
"""Long enough to distinguish a user's commands, but too short to identify a password uniquely."""
HASH_CACHE_SIZE = 2**17

_HASHED_NAME = re.compile(rf"{HASH_PREFIX}[0-9a-f]{{{2 * HASH_BYTES}}}")
_PROGRAM_WITH_SHORT_FLAGS = re.compile(r"(?:sudo |doas )?(?P<program>[^ ]+)(?: -[A-Za-z])*")


@cache
def load_public_programs() -> frozenset[str]:
    """Return the names of widely used programs and shell built-ins, which cannot be secrets."""
    document = tomllib.loads(Path(__file__).with_name("programs.toml").read_text())
    return frozenset(document["names"].split())


def make_name_hasher(key: bytes) -> NameHasher:
    """Return a function that maps a name to `hidden:` and its BLAKE2b digest under `key`."""

    @lru_cache(maxsize=HASH_CACHE_SIZE)
    def hash_name(name: str) -> str:
        if is_hashed_name(name):
            return name
        digest = hashlib.blake2b(name.encode(), key=key, digest_size=HASH_BYTES)
        return HASH_PREFIX + digest.hexdigest()

    return hash_name


def is_hashed_name(name: str) -> bool:
    """Return whether `name` has the format that a `NameHasher` produces."""
    return bool(_HASHED_NAME.fullmatch(name))


def redact_names(
    commands: Sequence[str],
    hash_name: NameHasher,
    *,
    is_user_input: bool,
    executed_names: Container[str] = (),
) -> list[str]:
    """Return `commands` with every name hashed that is not known to be a program's name.

    A command with a long flag is always hashed, because the flag is arbitrary user input.

    Args:
        is_user_input: False if the names come from an audit log, which lists only executed files.
        executed_names: Names that an audit log has shown to be programs.
    """
    public_programs = load_public_programs()

    def redact_name(name: str) -> str:
        if match := _PROGRAM_WITH_SHORT_FLAGS.fullmatch(name):
            program = match["program"]
            is_public = program in public_programs or program in (ASSIGNMENT_ONLY, UNNAMED)
            if is_public or not is_user_input or program in executed_names:
                return name
        return hash_name(name)

    redacted_by_name = {name: redact_name(name) for name in set(commands)}
    return [redacted_by_name[name] for name in commands]
