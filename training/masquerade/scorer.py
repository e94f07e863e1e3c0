"""Scores and explains blocks of commands with a user's profile, and selects blocks to learn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain
from operator import attrgetter, itemgetter
from struct import Struct
from typing import Literal

import numpy as np

from picket.training.commands.redaction import NameHasher
from picket.training.core.errors import InputError
from picket.training.core.stored import declare_stored_keys
from picket.training.masquerade.features import (
    CommandKeyCache,
    KeyCounts,
    encode_commands,
    get_command_key_cache,
)
from picket.training.masquerade.options import BLOCK_LENGTH
from picket.training.masquerade.profile import LinearModel, Profile
lazy from picket.training.masquerade.frequency import (
    FrequencyModel,
    PopulationIndex,
    compute_short_history_margin,
)

MAX_LEARNED_BLOCKS = 100
"""Only the newest learned blocks affect the score, which bounds the size of a profile."""
MAX_REASONS_PER_KIND = 5
MAX_UNUSUAL_FREQUENCY = 0.05
"""A command in a smaller fraction of the user's blocks can be reported as `unusual`."""
MIN_ABSENT_FREQUENCY = 0.3
"""A command in at least this fraction of the user's blocks can be reported as `absent`."""
MAX_FREQUENT_COMMANDS = 15
CARRY_OVER_FRACTION = 0.5
MAX_CARRY_OVER = 3.0
"""Small enough that the carry-over alone does not cause a typical block to be flagged."""

_get_weight = attrgetter("weight")
_pack_block = Struct(f"{BLOCK_LENGTH}Q").pack


@dataclass(slots=True)
class CommandReason:
    """An unusual command that a block contains, or a frequent command that it lacks."""

    command: str
    kind: Literal["unusual", "absent"]
    count: int
    """The number of occurrences in the block."""
    usual: float
    """The fraction of the user's blocks that contain the command."""
    weight: float
    """`-count * log(p)` if unusual, `-log(1 - p)` if absent, where p is the smoothed `usual`."""


@dataclass(slots=True)
class BlockScore:
    """The result for one block. `masquerade` is true if `score` exceeds `threshold`."""

    score: float
    threshold: float
    masquerade: bool
    reasons: list[CommandReason]


class BlockExplainer:
    """Finds the commands in which a block differs most from the user's `block_counts`.

    Only the enrolled `names` can be reported as absent, because a command that was learned later
    may be known only by its hash.
    """

    __slots__ = ("_absent_reasons", "_block_count", "_common_keys", "_rare_counts")

    def __init__(
        self, block_counts: KeyCounts, names: Sequence[str], key_by_name: CommandKeyCache
    ) -> None:
        keys = block_counts.keys[: block_counts.command_count].tolist()
        count_by_key = dict(zip(keys, block_counts.counts[: len(keys)].tolist(), strict=True))
        self._block_count = block_counts.total
        self._rare_counts: dict[int, int] = {
            key: count
            for key, count in count_by_key.items()
            if count < MAX_UNUSUAL_FREQUENCY * block_counts.total
        }
        self._common_keys = frozenset(count_by_key.keys() - self._rare_counts.keys())
        counted_names = ((count_by_key[key_by_name[name]], name) for name in names)
        self._absent_reasons = [
            (key_by_name[name], self._build_reason(name, 0, count))
            for count, name in nlargest(MAX_FREQUENT_COMMANDS, counted_names)
            if count >= MIN_ABSENT_FREQUENCY * block_counts.total
        ]

    def explain_block(self, block: Sequence[str], keys: Sequence[int]) -> list[CommandReason]:
        """Return the `unusual` reasons, then the `absent` reasons, each by descending weight."""
        present_keys = set(keys)
        absent = [reason for key, reason in self._absent_reasons if key not in present_keys]
        unusual = [
            self._build_reason(
                block[index], keys.count(keys[index]), self._rare_counts.get(keys[index], 0)
            )
            for index in sorted(map(keys.index, present_keys - self._common_keys))
        ]
        unusual.sort(key=_get_weight, reverse=True)
        return unusual[:MAX_REASONS_PER_KIND] + absent[:MAX_REASONS_PER_KIND]

    def _build_reason(self, command: str, count: int, containing_block_count: int) -> CommandReason:
        frequency = containing_block_count / self._block_count
        probability = (containing_block_count + 0.5) / (self._block_count + 1)
        if count:
            weight = -count * math.log(probability)
            return CommandReason(command, "unusual", count, frequency, weight)
        return CommandReason(command, "absent", 0, frequency, -math.log(1 - probability))


class ProfileScorer:
    """An immutable scorer for a profile and the blocks learned since enrolment, oldest first."""

    __slots__ = ("_explainer", "_key_by_name", "model", "threshold", "update_threshold")

    def __init__(
        self,
        profile: Profile,
        learned_blocks: Sequence[Sequence[str]] = (),
        hash_name: NameHasher = str,
    ) -> None:
        block_counts = enrolled_counts = profile.block_counts.to_key_counts(hash_name)
        if learned_blocks:
            names = list(chain.from_iterable(learned_blocks[-MAX_LEARNED_BLOCKS:]))
            commands = encode_commands(names, hash_name)
            block_counts += KeyCounts.from_blocks(commands.reshape(-1, BLOCK_LENGTH))
        self.threshold = profile.threshold
        self.update_threshold = profile.update_threshold
        self._key_by_name = get_command_key_cache(hash_name)
        self._explainer = BlockExplainer(block_counts, profile.names, self._key_by_name)
        self.model: FrequencyModel | LinearModel
        if profile.linear:
            self.model = profile.linear.to_linear_model(hash_name)
        else:
            population = PopulationIndex(profile.population_counts.to_key_counts(hash_name))
            self.model = FrequencyModel(block_counts, population)
            # The stored threshold includes the margin at enrolment, which learned blocks reduce.
            enrolled_margin = compute_short_history_margin(enrolled_counts, population)
            current_margin = compute_short_history_margin(block_counts, population)
            self.threshold -= enrolled_margin - current_margin

    def score_block(self, block: Sequence[str]) -> BlockScore:
        """Score exactly `BLOCK_LENGTH` command names. A higher score is more suspicious."""
        if len(block) != BLOCK_LENGTH:
            raise InputError(
                f"the block has {len(block)} commands; expected {BLOCK_LENGTH}",
                code="invalid_block_length",
                command_count=len(block),
            )
        keys = itemgetter(*block)(self._key_by_name)
        # struct converts Python integers to an array twice as fast as numpy does.
        blocks = np.ndarray((1, BLOCK_LENGTH), np.uint64, bytearray(_pack_block(*keys)))
        score = self.model.score_blocks(blocks).item()
        reasons = self._explainer.explain_block(block, keys)
        return BlockScore(score, self.threshold, score > self.threshold, reasons)


@declare_stored_keys("evidence")
@dataclass(frozen=True, slots=True)
class CarryOverState:
    """The `evidence` added to the next block's score, because masquerades span several blocks."""

    evidence: float = 0.0


@dataclass(frozen=True, slots=True)
class ObservationResult:
    """The verdict for one block of a stream, and the updates to apply before the next block."""

    verdict: BlockScore
    carry_over: CarryOverState
    blocks_to_learn: tuple[tuple[str, ...], ...]


def observe_block(
    scorer: ProfileScorer, carry_over: CarryOverState, block: Sequence[str]
) -> ObservationResult:
    """Score the next block of a user's stream, adding the previous block's `carry_over`.

    If the sum is below the update threshold, the block is to be learned. Otherwise a fraction of
    the excess is carried over to the next block. The baseline methods do neither.
    """
    result = scorer.score_block(block)
    if scorer.update_threshold is None:
        return ObservationResult(result, carry_over, ())
    score = result.score + carry_over.evidence
    verdict = BlockScore(score, result.threshold, score > result.threshold, result.reasons)
    excess = score - scorer.update_threshold
    if excess < 0:
        return ObservationResult(verdict, CarryOverState(), (tuple(block),))
    evidence = min(CARRY_OVER_FRACTION * excess, MAX_CARRY_OVER)
    return ObservationResult(verdict, CarryOverState(evidence), ())
