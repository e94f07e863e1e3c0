import math
from collections import Counter
from itertools import pairwise

import pytest

from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.frequency import (
    ALL_UNSEEN_WEIGHT,
    POPULATION_WEIGHTS,
    PRIOR_USER_COUNT,
    PRIOR_USER_FRACTION,
    SINGLE_USER_WEIGHTS,
    FrequencyWeights,
)
from picket.training.masquerade.scorer import ProfileScorer
from picket.training.papers.masquerade import split_into_blocks


def count_commands_and_bigrams(block):
    return Counter([*block, *pairwise(block)])


def compute_reference_score(block, user_blocks, other_histories):
    """Compute the formula in docs/methods/masquerade.md with dictionaries."""
    block_counts = Counter(
        key for user_block in user_blocks for key in count_commands_and_bigrams(user_block)
    )
    user_counts = Counter(
        key
        for names in other_histories
        for key in {
            key
            for user_block in split_into_blocks(names)
            for key in count_commands_and_bigrams(user_block)
        }
    )
    smoothed_user_count = len(other_histories) + PRIOR_USER_COUNT
    population_weight = len(other_histories) / smoothed_user_count
    weights = FrequencyWeights(
        *(
            start + population_weight * (end - start)
            for start, end in zip(SINGLE_USER_WEIGHTS, POPULATION_WEIGHTS, strict=True)
        )
    )

    def get_user_fraction(key):
        return (user_counts[key] + PRIOR_USER_FRACTION * PRIOR_USER_COUNT) / smoothed_user_count

    def get_popularity(key):
        return max(get_user_fraction(key) / (get_user_fraction(key) + 0.03), 0.15)

    rarity = {key: math.log(get_user_fraction(key), 0.01) for key in block_counts}
    frequency = {key: count / (len(user_blocks) + 1) for key, count in block_counts.items()}
    distinctiveness = {
        key: frequency[key] * rarity[key] for key in block_counts if isinstance(key, str)
    }
    counts, bigrams = count_commands_and_bigrams(block), set(pairwise(block))
    unseen_names = [name for name in block if name not in block_counts]
    return (
        weights.new_commands * math.sqrt(sum(map(get_popularity, unseen_names)))
        + weights.new_bigrams * math.sqrt(sum(map(get_popularity, bigrams - block_counts.keys())))
        + weights.rare_known_bigrams
        * math.log1p(sum(rarity[key] ** 4 for key in bigrams & block_counts.keys()))
        + weights.frequent_known_bigrams
        * sum(counts[key] * frequency[key] for key in bigrams & block_counts.keys())
        + weights.missing_distinctive
        * sum(value for key, value in distinctiveness.items() if key not in counts)
        / sum(distinctiveness.values())
        + weights.missing_frequent
        * sum(frequency[key] ** 3 for key in block_counts.keys() - counts.keys())
        + ALL_UNSEEN_WEIGHT * (len(unseen_names) / 100) ** 10
        + weights.history_length * max(1 - 50 / len(user_blocks), 0)
        + weights.bias
    )


@pytest.mark.parametrize("other_users", [(), ("bob", "carol", "dave")])
@pytest.mark.parametrize("learned_count", [0, 7])
def test_kernel_equals_reference_formula(
    training_histories, evaluation_blocks, other_users, learned_count
):
    profile = enrol_histories({user: training_histories[user] for user in ("alice", *other_users)})[
        "alice"
    ]
    learned_blocks = evaluation_blocks["alice"][:learned_count]
    scorer, user_blocks = (
        ProfileScorer(profile, learned_blocks),
        split_into_blocks(training_histories["alice"]) + learned_blocks,
    )
    edge_case_blocks = [["vim"] * 100, ["nmap"] * 100, [f"tool{number}" for number in range(100)]]
    for block in [*edge_case_blocks, *(blocks[-1] for blocks in evaluation_blocks.values())]:
        expected = compute_reference_score(
            block, user_blocks, [training_histories[user] for user in other_users]
        )
        assert scorer.score_block(block).score == pytest.approx(expected, abs=1e-4)


def test_only_other_users_blocks_are_flagged(alice_profile, evaluation_blocks):
    scorer = ProfileScorer(alice_profile)
    for user, blocks in evaluation_blocks.items():
        assert {scorer.score_block(block).masquerade for block in blocks} == {user != "alice"}


def test_score_increases_with_unseen_commands(alice_profile, evaluation_blocks):
    scorer, block = ProfileScorer(alice_profile), evaluation_blocks["alice"][0]
    scores = [
        scorer.score_block(block[count:] + ["xmrig"] * count).score for count in (0, 10, 50, 100)
    ]
    assert scores == sorted(set(scores))
    assert scores[-1] > alice_profile.threshold


def test_reordering_commands_increases_score(alice_profile, evaluation_blocks):
    scorer, block = ProfileScorer(alice_profile), evaluation_blocks["alice"][0]
    assert scorer.score_block(sorted(block)).score > scorer.score_block(block).score + 1
