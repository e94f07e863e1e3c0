"""The default masquerade model: a weighted sum of command and bigram frequency features.

Three statistics describe a key (a command or a bigram):

- frequency: the number of the user's blocks that contain it, divided by the block count plus one;
- popularity: a saturating function of the fraction of other users who use it;
- rarity: the logarithm of that fraction, scaled to equal 1 at `RARE_USER_FRACTION`.

docs/methods/masquerade.md defines each feature and explains how the weights were fitted.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.masquerade.features import (
    MIN_BIGRAM_KEY,
    KeyCounts,
    Keys,
    encode_bigrams,
    lookup_values,
)

type HashedKeys = NDArray[np.uint32]

PRIOR_USER_FRACTION = 0.07
PRIOR_USER_COUNT = 2
"""The fraction of users who use a key is smoothed towards 7%, with the weight of two users."""
POPULARITY_HALF_SATURATION = 0.03
MIN_POPULARITY = 0.15
RARE_USER_FRACTION = 0.01
REFERENCE_BLOCK_COUNT = 50
"""A profile with fewer blocks gets a higher threshold. One with more adds a term to each score."""
ALL_UNSEEN_WEIGHT = 6.0
"""The score added for a block of only unseen commands, regardless of their popularity."""
HASH_TABLE_SIZE = 512
"""Slots in the kernel's table, which counts a block's 100 commands and 99 bigrams."""

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class FrequencyWeights(NamedTuple):
    """The weight of each feature in the score, and the margin for learning a block."""

    new_commands: float
    new_bigrams: float
    rare_known_bigrams: float
    frequent_known_bigrams: float
    missing_distinctive: float
    missing_frequent: float
    bias: float
    history_length: float
    """The weight of both adjustments for a block count other than `REFERENCE_BLOCK_COUNT`."""
    update_margin: float
    """A block is learned only if its score is at least this far below the threshold."""


SINGLE_USER_WEIGHTS = FrequencyWeights(
    new_commands=0.48,
    new_bigrams=0.42,
    rare_known_bigrams=-0.5,
    frequent_known_bigrams=-0.031,
    missing_distinctive=0.25,
    missing_frequent=0.12,
    bias=-1.8,
    history_length=0.8,
    update_margin=2.0,
)
POPULATION_WEIGHTS = FrequencyWeights(
    new_commands=0.34,
    new_bigrams=0.8,
    rare_known_bigrams=-2.3,
    frequent_known_bigrams=0.0,
    missing_distinctive=3.45,
    missing_frequent=0.1,
    bias=-5.1,
    history_length=1.0,
    update_margin=3.0,
)


def hash_keys(keys: Keys) -> HashedKeys:
    """Hash 64-bit keys to 32 bits. About one unknown key in a million collides with a known one."""
    # numba also compiles this function for a scalar, which has no `astype` method.
    return np.uint32(keys * _HASH_MULTIPLIER // MIN_BIGRAM_KEY)  # type: ignore[return-value]


class PopulationIndex:
    """The number of other users who use each key, in five bytes per key.

    Attributes:
        keys: Sorted 32-bit keys, parallel to `user_counts`.
        fraction_by_user_count: The smoothed fraction of users, indexed by a user count.
        population_weight: 0 if no other user is enrolled, approaching 1 with many users.
    """

    __slots__ = ("fraction_by_user_count", "keys", "population_weight", "user_counts")

    def __init__(self, population_counts: KeyCounts) -> None:
        hashed_keys = hash_keys(population_counts.keys)
        order = hashed_keys.argsort()
        self.keys = hashed_keys[order]
        self.user_counts = population_counts.counts[order].astype(np.uint8)
        user_count = population_counts.total
        smoothed_counts = np.arange(user_count + 1) + PRIOR_USER_FRACTION * PRIOR_USER_COUNT
        self.fraction_by_user_count = smoothed_counts / (user_count + PRIOR_USER_COUNT)
        self.population_weight = user_count / (user_count + PRIOR_USER_COUNT)


def interpolate_weights(population: PopulationIndex) -> FrequencyWeights:
    """Interpolate from `SINGLE_USER_WEIGHTS` to `POPULATION_WEIGHTS` by population size."""
    return FrequencyWeights._make(
        start + population.population_weight * (end - start)
        for start, end in zip(SINGLE_USER_WEIGHTS, POPULATION_WEIGHTS, strict=True)
    )


def compute_short_history_margin(block_counts: KeyCounts, population: PopulationIndex) -> float:
    """Return the threshold increase for a history of fewer than `REFERENCE_BLOCK_COUNT` blocks.

    A short history lacks many of the user's normal commands. The margin is not subtracted from the
    score, because a lower score would also cause more blocks to be learned.
    """
    shortfall = max(REFERENCE_BLOCK_COUNT / block_counts.total - 1, 0)
    return interpolate_weights(population).history_length * shortfall


class FrequencyModel:
    """Scores blocks against one user's `block_counts` and the other users' `population`."""

    __slots__ = ("_kernel_arguments",)

    def __init__(self, block_counts: KeyCounts, population: PopulationIndex) -> None:
        weights = interpolate_weights(population)
        # An unseen command is stronger evidence if the history is long.
        excess_block_fraction = max(1 - REFERENCE_BLOCK_COUNT / block_counts.total, 0)
        bias = weights.bias + weights.history_length * excess_block_fraction
        fraction = population.fraction_by_user_count
        popularity = np.maximum(fraction / (fraction + POPULARITY_HALF_SATURATION), MIN_POPULARITY)

        profile_keys = hash_keys(block_counts.keys)
        order = profile_keys.argsort()
        profile_keys, is_command = profile_keys[order], block_counts.keys[order] < MIN_BIGRAM_KEY
        frequency = block_counts.counts[order] / (block_counts.total + 1)
        user_counts = lookup_values(population.keys, population.user_counts, profile_keys)
        rarity = (np.log(fraction) / math.log(RARE_USER_FRACTION))[user_counts]
        distinctiveness = is_command * frequency * rarity
        missing_penalty = (
            weights.missing_distinctive / distinctiveness.sum() * distinctiveness
            + weights.missing_frequent * frequency**3
        )
        kernel_weights = [
            weights.new_commands,
            weights.new_bigrams,
            weights.rare_known_bigrams,
            weights.frequent_known_bigrams,
            bias + missing_penalty.sum(),
        ]
        self._kernel_arguments = (
            profile_keys,
            np.array([missing_penalty, rarity**4, frequency], np.float32),
            population.keys,
            population.user_counts,
            popularity,
            np.array(kernel_weights),
        )

    def score_blocks(self, blocks: Keys) -> NDArray[np.float64]:
        """Return one score for each row of `blocks`, of shape (blocks, BLOCK_LENGTH)."""
        return _score_blocks_kernel(blocks, *self._kernel_arguments)


_encode_bigram = numba.njit(inline="always")(encode_bigrams)
_hash_key = numba.njit(inline="always")(hash_keys)


@numba.njit(cache=True, nogil=True)
def _find_key(keys: HashedKeys, key: np.uint32) -> int:
    """Return the index of `key` in the sorted `keys`, or -1, by branchless binary search."""
    low, span = 0, len(keys)
    while span > 1:
        half = span // 2
        low += half * (keys[low + half] <= key)
        span -= half
    return low if span and keys[low] == key else -1


@numba.njit(cache=True, nogil=True)
def _score_blocks_kernel(
    blocks: Keys,
    profile_keys: HashedKeys,
    profile_values: NDArray[np.float32],
    population_keys: HashedKeys,
    user_counts: NDArray[np.uint8],
    popularity_by_user_count: NDArray[np.float64],
    weights: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Score each block. `weights` has four feature weights, then the score of an empty block.

    The empty block's score includes the penalty for every missing profile key, so the kernel only
    subtracts the penalties of the keys that are present.
    """
    missing_penalty, rarity_weight = profile_values[0], profile_values[1]
    frequency = profile_values[2]
    new_command_weight, new_bigram_weight = weights[0], weights[1]
    rare_bigram_weight, frequent_bigram_weight = weights[2], weights[3]
    empty_block_score = weights[4]
    block_length = blocks.shape[1]
    scores = np.empty(len(blocks))
    slot_keys = np.empty(HASH_TABLE_SIZE, np.uint32)
    slot_counts = np.empty(HASH_TABLE_SIZE, np.int32)
    used_slots = np.empty(HASH_TABLE_SIZE, np.int32)
    for block_index in range(len(blocks)):
        # Count the commands, then the bigrams, in a hash table with linear probing.
        slot_counts[:] = 0
        distinct_key_count = distinct_command_count = 0
        for index in range(2 * block_length - 1):
            is_bigram = index >= block_length
            offset = index - block_length * is_bigram
            full_key = blocks[block_index, offset]
            if is_bigram:
                full_key = _encode_bigram(full_key, blocks[block_index, offset + 1])
            key = _hash_key(full_key)
            slot = key % HASH_TABLE_SIZE
            while slot_counts[slot] and slot_keys[slot] != key:
                slot = (slot + 1) % HASH_TABLE_SIZE
            if not slot_counts[slot]:
                slot_keys[slot], used_slots[distinct_key_count] = key, slot
                distinct_key_count += 1
                distinct_command_count += not is_bigram
            slot_counts[slot] += 1

        present_penalty = unseen_count = new_commands = new_bigrams = 0.0
        rare_known_bigrams = frequent_known_bigrams = 0.0
        for index in range(distinct_key_count):
            slot, is_bigram = used_slots[index], index >= distinct_command_count
            key, count = slot_keys[slot], slot_counts[slot]
            profile_index = _find_key(profile_keys, key)
            if profile_index >= 0:
                present_penalty += missing_penalty[profile_index]
                if is_bigram:
                    rare_known_bigrams += rarity_weight[profile_index]
                    frequent_known_bigrams += count * frequency[profile_index]
                continue
            population_index = _find_key(population_keys, key)
            user_count = user_counts[population_index] if population_index >= 0 else 0
            popularity = popularity_by_user_count[user_count]
            if is_bigram:
                new_bigrams += popularity
            else:
                new_commands += count * popularity
                unseen_count += count
        scores[block_index] = (
            new_command_weight * math.sqrt(new_commands)
            + new_bigram_weight * math.sqrt(new_bigrams)
            + rare_bigram_weight * math.log1p(rare_known_bigrams)
            + frequent_bigram_weight * frequent_known_bigrams
            + ALL_UNSEEN_WEIGHT * (unseen_count / block_length) ** 10
            + (empty_block_score - present_penalty)
        )
    return scores
