"""The stored form of a user's fitted command profile.

Integer keys depend on the registry's hash key, so a profile stores command names instead. It can
then be imported into another registry, where only the hashed names no longer match.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from picket.training.commands.redaction import NameHasher
from picket.training.core.stored import declare_stored_keys
from picket.training.masquerade.features import (
    MIN_BIGRAM_KEY,
    KeyCounts,
    Keys,
    encode_bigrams,
    encode_commands,
    lookup_values,
)
from picket.training.masquerade.options import Method

MAX_POPULATION_SIZE = 50
"""The user counts of a larger population are rescaled to this total."""
MAX_WEIGHT_MAGNITUDE = 1e12


@dataclass(frozen=True, slots=True)
class LinearModel:
    """A fitted baseline method: one weight for each of the sorted command `keys`, and a bias."""

    keys: Keys
    weights: NDArray[np.float64]
    unseen_weight: float
    """The weight of any command that is not in `keys`."""
    bias: float
    binary: bool
    """Whether a command counts at most once per block."""

    def score_blocks(self, blocks: Keys) -> NDArray[np.float64]:
        """Return one score for each row of `blocks`, of shape (blocks, BLOCK_LENGTH)."""
        commands = np.sort(blocks)
        weights = lookup_values(self.keys, self.weights, commands, self.unseen_weight)
        if self.binary:
            weights[:, 1:][commands[:, 1:] == commands[:, :-1]] = 0
        scores: NDArray[np.float64] = weights.sum(axis=1) + self.bias
        return scores


@declare_stored_keys("names", "weights", "unseen_weight", "bias", "binary")
@dataclass(frozen=True, slots=True)
class NamedWeights:
    """The stored form of a `LinearModel`, with command names instead of keys."""

    names: tuple[str, ...]
    weights: NDArray[np.float64]
    unseen_weight: float
    bias: float
    binary: bool

    def __post_init__(self) -> None:
        if self.weights.dtype != np.float64 or self.weights.shape != (len(self.names),):
            raise ValueError(f"weights must be float64 with shape ({len(self.names)},)")
        if not (
            np.abs([*self.weights, self.unseen_weight, self.bias]) < MAX_WEIGHT_MAGNITUDE
        ).all():
            raise ValueError(f"weights and bias must have magnitudes below {MAX_WEIGHT_MAGNITUDE}")

    @classmethod
    def from_linear_model(cls, model: LinearModel, name_by_key: Mapping[int, str]) -> Self:
        names = tuple(map(name_by_key.__getitem__, model.keys.tolist()))
        return cls(names, model.weights, model.unseen_weight, model.bias, model.binary)

    def to_linear_model(self, hash_name: NameHasher) -> LinearModel:
        keys = encode_commands(self.names, hash_name)
        order = keys.argsort()
        return LinearModel(
            keys[order], self.weights[order], self.unseen_weight, self.bias, self.binary
        )


@declare_stored_keys("names", "counts", "total", bigrams="pairs")
@dataclass(frozen=True, slots=True)
class NameCounts:
    """The stored form of `KeyCounts`, with command names instead of keys."""

    names: tuple[str, ...]
    bigrams: NDArray[np.unsignedinteger[Any]]
    """Indices into `names`, with shape (bigrams, 2)."""
    counts: NDArray[np.unsignedinteger[Any]]
    """One count for each name, followed by one for each bigram."""
    total: int

    def __post_init__(self) -> None:
        bigrams, counts, name_count = self.bigrams, self.counts, len(self.names)
        if bigrams.dtype.kind != "u" or bigrams.shape[1:] != (2,) or (bigrams >= name_count).any():
            raise ValueError(f"bigrams must be pairs of unsigned indices below {name_count}")
        if counts.dtype.kind != "u" or counts.shape != (name_count + len(bigrams),):
            raise ValueError(f"counts must be {name_count + len(bigrams)} unsigned integers")
        if not (counts.all() and counts.max(initial=0) <= self.total < 2**32):
            raise ValueError(f"expected 1 <= counts <= total < 2**32, with total={self.total}")

    @classmethod
    def from_key_counts(cls, key_counts: KeyCounts, name_by_key: Mapping[int, str]) -> Self:
        commands, bigrams = np.split(key_counts.keys, [key_counts.command_count])
        indices = commands.searchsorted(np.stack(np.divmod(bigrams, MIN_BIGRAM_KEY), axis=1))
        return cls(
            tuple(map(name_by_key.__getitem__, commands.tolist())),
            indices.astype(np.min_scalar_type(len(commands))),
            key_counts.counts.astype(np.min_scalar_type(key_counts.total)),
            key_counts.total,
        )

    def to_key_counts(self, hash_name: NameHasher) -> KeyCounts:
        commands = encode_commands(self.names, hash_name)
        keys = np.concatenate((commands, encode_bigrams(*commands[self.bigrams.T])))
        order = keys.argsort()
        return KeyCounts(keys[order], self.counts[order].astype(np.int64), self.total)


@declare_stored_keys(
    "commands",
    "distinct_commands",
    "other_users",
    "false_alarm_budget",
    "held_out_blocks",
    "held_out_flagged",
    "history_sha256",
)
@dataclass(frozen=True, slots=True)
class ProfileCard:
    """A profile's training metadata. The field names are also public JSON fields."""

    commands: int
    distinct_commands: int
    other_users: int
    """The number of users in the population counts or in the negative class."""
    false_alarm_budget: float
    held_out_blocks: int
    """The number of overlapping blocks on which the threshold was calibrated."""
    held_out_flagged: float
    """The fraction of those blocks that score above the threshold."""
    history_sha256: str
    """The digest of the history's keys. Unlike a digest of names, it cannot be brute-forced."""


@declare_stored_keys(
    "method",
    "source",
    "threshold",
    "linear",
    "card",
    update_threshold="sure_below",
    block_counts="own",
    population_counts="others",
)
@dataclass(frozen=True, slots=True)
class Profile:
    """One user's fitted model and thresholds. `ProfileScorer` scores blocks with it."""

    archive_kind: ClassVar[str] = "Profile"

    method: Method
    source: str
    """The `CommandSource` of the training history."""
    threshold: float
    """A block with a higher score is flagged."""
    update_threshold: float | None
    """A block with a lower score is learned. None for the baseline methods, which never learn."""
    block_counts: NameCounts
    """The number of the user's blocks that contain each command and bigram."""
    population_counts: NameCounts
    """The number of other users of each command and bigram. Empty for the baseline methods."""
    linear: NamedWeights | None
    """The weights of a baseline method. None for the default method."""
    card: ProfileCard

    def __post_init__(self) -> None:
        is_default = self.method == "default"
        if is_default != (self.linear is None) or is_default == (self.update_threshold is None):
            raise ValueError(f"linear or update_threshold does not match method {self.method!r}")
        if not self.names:
            raise ValueError("block_counts must contain at least one command")
        if self.population_counts.total > MAX_POPULATION_SIZE:
            raise ValueError(f"population_counts.total exceeds {MAX_POPULATION_SIZE}")

    @property
    def names(self) -> tuple[str, ...]:
        """The user's distinct command names, plaintext or hashed as in the training history."""
        return self.block_counts.names
