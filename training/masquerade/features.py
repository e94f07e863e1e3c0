"""Encodes commands and bigrams (pairs of consecutive commands) as integer keys, and counts them.

A command's key is the CRC-32 of its hashed name. A bigram's key is the 64-bit concatenation of its
two command keys, so in a sorted array of keys all commands precede all bigrams.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from picket.training.commands.redaction import NameHasher
from picket.training.masquerade.options import BLOCK_LENGTH

type Keys = NDArray[np.uint64]

MIN_BIGRAM_KEY = np.uint64(1 << 32)
KEY_CACHE_SIZE = 2**17


class CommandKeyCache(dict[str, int]):
    """Maps command names to keys, computed on first access. It subclasses dict for lookup speed."""

    def __init__(self, hash_name: NameHasher, max_size: int = KEY_CACHE_SIZE) -> None:
        self._hash_name = hash_name
        self._max_size = max_size

    def __missing__(self, name: str) -> int:
        if len(self) >= self._max_size:
            self.clear()
        # A bigram whose first key is 0 would fall in the range of command keys.
        key = self[name] = crc32(self._hash_name(name).encode("utf-8", "surrogatepass")) or 1
        return key


@lru_cache(maxsize=4)
def get_command_key_cache(hash_name: NameHasher) -> CommandKeyCache:
    """Return the cache that all profiles with this `hash_name` share."""
    return CommandKeyCache(hash_name)


def encode_commands(names: Collection[str], hash_name: NameHasher) -> Keys:
    """Return the key of each command name, with shape (len(names),)."""
    key_by_name = get_command_key_cache(hash_name)
    return np.fromiter(map(key_by_name.__getitem__, names), np.uint64, len(names))


def encode_bigrams(first: Keys, second: Keys) -> Keys:
    """Combine two arrays of command keys, element by element, into bigram keys."""
    return first * MIN_BIGRAM_KEY + second


def split_blocks(commands: Keys, step: int = BLOCK_LENGTH) -> Keys:
    """Return blocks that start every `step` commands, with shape (blocks, BLOCK_LENGTH).

    The final block ends at the last command, so it may overlap the previous block.
    """
    last_start = len(commands) - BLOCK_LENGTH
    starts = [*range(0, last_start, step), last_start]
    return commands[np.add.outer(starts, np.arange(BLOCK_LENGTH))]


def merge_keys(left: Keys, right: Keys) -> Keys:
    """Return the sorted union. `np.union1d` is several times slower at these sizes."""
    keys = np.sort(np.concatenate((left, right)))
    return np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))


def lookup_values(
    keys: NDArray[Any], values: NDArray[Any], queries: NDArray[Any], default: float = 0
) -> NDArray[Any]:
    """Map each of `queries` to its value, or to `default` if it is not in the sorted `keys`."""
    if not len(keys):
        return np.full(queries.shape, default, values.dtype)
    indices = np.minimum(keys.searchsorted(queries), len(keys) - 1)
    return np.where(keys[indices] == queries, values[indices], default)


@dataclass(frozen=True, slots=True)
class KeyCounts:
    """Document frequencies: `counts[i]` of `total` documents contain `keys[i]`.

    `keys` is sorted. A document is one block of a user, or one user of a population.
    """

    keys: Keys = field(default_factory=lambda: np.empty(0, np.uint64))
    counts: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    total: int = 0

    @classmethod
    def from_occurrences(cls, occurrences: Keys, total: int) -> Self:
        """Count `occurrences`, which lists a key once for each document that contains it."""
        keys, counts = np.unique(occurrences, return_counts=True)
        return cls(keys, counts, total)

    @classmethod
    def from_blocks(cls, blocks: Keys) -> Self:
        """Count the rows of `blocks` that contain each command and each bigram."""
        features = np.concatenate((blocks, encode_bigrams(blocks[:, :-1], blocks[:, 1:])), axis=1)
        features.sort()
        is_first_occurrence = np.ones(features.shape, np.bool_)
        is_first_occurrence[:, 1:] = features[:, 1:] != features[:, :-1]
        return cls.from_occurrences(features[is_first_occurrence], len(blocks))

    def __add__(self, other: KeyCounts) -> KeyCounts:
        keys = merge_keys(self.keys, other.keys)
        counts = self.get_counts(keys) + other.get_counts(keys)
        return KeyCounts(keys, counts, self.total + other.total)

    def get_counts(self, keys: Keys) -> NDArray[np.int64]:
        """Return the count of each of `keys`, or 0 for an unknown key."""
        return lookup_values(self.keys, self.counts, keys)

    @property
    def command_count(self) -> int:
        """The number of command keys. The remaining keys are bigrams."""
        return int(self.keys.searchsorted(MIN_BIGRAM_KEY))
