import random
from dataclasses import replace

import numpy as np
import pytest

from picket.training.core.archive import pack_archive, unpack_archive
from picket.training.core.errors import InputError
from picket.training.datasets.command_histories import generate_histories
from picket.training.masquerade.enrolment import MAX_POPULATION_KEYS, Population, enrol_histories
from picket.training.masquerade.features import merge_keys
from picket.training.masquerade.options import METHODS, EnrolOptions
from picket.training.masquerade.profile import MAX_POPULATION_SIZE, Profile
from picket.training.masquerade.scorer import ProfileScorer


def test_short_history_is_rejected(training_histories):
    with pytest.raises(InputError) as raised:
        enrol_histories(
            {"alice": training_histories["alice"], "bob": training_histories["bob"][:650]}
        )
    assert raised.value.code == "history_too_short"
    assert raised.value.details == {"user": "bob", "command_count": 650}


def test_two_class_method_requires_two_users(training_histories):
    with pytest.raises(InputError) as raised:
        enrol_histories(
            {"bob": training_histories["bob"]}, options=EnrolOptions("two-class-svm-binary")
        )
    assert raised.value.code == "too_few_users"


@pytest.mark.parametrize(
    ("method", "budget"), [("svm", 0.01), ("default", 0), ("default", 1), ("default", np.nan)]
)
def test_invalid_options_are_rejected(method, budget):
    with pytest.raises(InputError) as raised:
        EnrolOptions(method, budget)
    expected_option = "false_alarm_budget" if method == "default" else "method"
    assert raised.value.details == {"option": expected_option}


def test_history_of_1000_commands_detects_masquerades(training_histories, evaluation_blocks):
    scorer = ProfileScorer(enrol_histories({"alice": training_histories["alice"][:1000]})["alice"])
    assert not any(scorer.score_block(block).masquerade for block in evaluation_blocks["alice"])
    assert sum(scorer.score_block(block).masquerade for block in evaluation_blocks["bob"]) > 30


def test_commands_after_last_complete_block_are_counted(training_histories):
    profile = enrol_histories({"alice": [*training_histories["alice"][:1000], "borg"]})["alice"]
    assert "borg" in profile.names


def test_population_from_profiles_equals_population_from_histories(training_histories):
    profiles = enrol_histories(training_histories)
    population = Population.from_profiles(
        profile for user, profile in profiles.items() if user != "alice"
    )
    incremental_profile = enrol_histories(
        {"alice": training_histories["alice"]}, population=population
    )["alice"]
    assert pack_archive(incremental_profile) == pack_archive(profiles["alice"])
    assert incremental_profile.card.other_users == 4


def test_profile_size_is_bounded_in_large_population():
    rng = random.Random(0)
    histories = {
        f"user{number}": [f"tool{int(rng.expovariate(0.02))}" for _ in range(800)]
        for number in range(120)
    }
    profile = enrol_histories(histories)["user7"]
    assert (profile.card.other_users, profile.population_counts.total) == (119, MAX_POPULATION_SIZE)
    assert (
        MAX_POPULATION_KEYS / 2
        < len(profile.population_counts.counts)
        <= MAX_POPULATION_KEYS + len(profile.block_counts.counts)
    )
    assert len(pack_archive(profile)) < 40_000


@pytest.mark.parametrize("method", METHODS)
def test_archived_profile_gives_same_scores(method, training_histories, evaluation_blocks):
    profile = enrol_histories(training_histories, options=EnrolOptions(method), source="shell")[
        "alice"
    ]
    unpacked_profile = unpack_archive(pack_archive(profile), Profile)
    assert (unpacked_profile.method, unpacked_profile.source) == (method, "shell")
    assert ProfileScorer(unpacked_profile).score_block(
        evaluation_blocks["bob"][0]
    ) == ProfileScorer(profile).score_block(evaluation_blocks["bob"][0])


@pytest.mark.parametrize(
    "corrupt_profile",
    [
        lambda profile: replace(profile.block_counts, bigrams=profile.block_counts.bigrams + 200),
        lambda profile: replace(
            profile.block_counts, bigrams=profile.block_counts.bigrams.astype(float)
        ),
        lambda profile: replace(profile.block_counts, counts=profile.block_counts.counts[1:]),
        lambda profile: replace(profile.block_counts, counts=profile.block_counts.counts * 0),
        lambda profile: replace(profile.block_counts, total=1),
        lambda profile: replace(
            profile, population_counts=replace(profile.population_counts, total=300)
        ),
        lambda profile: replace(profile, method="one-class-svm-binary"),
        lambda profile: replace(profile, update_threshold=None),
    ],
)
def test_inconsistent_profile_fields_are_rejected(corrupt_profile, alice_profile):
    with pytest.raises(ValueError):
        corrupt_profile(alice_profile)


def test_progress_callback_can_cancel_enrolment(training_histories):
    def raise_interrupt(stage, fraction):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        enrol_histories(training_histories, progress=raise_interrupt)


def test_merge_keys_equals_numpy_union():
    left, right = np.random.default_rng(0).integers(60, size=(2, 50), dtype=np.uint64)
    assert np.array_equal(merge_keys(left, right), np.union1d(left, right))


def test_generated_histories_are_determined_by_seed():
    assert generate_histories(1, 300)["bob"] == generate_histories(1, 900)["bob"][:300]
    assert generate_histories(1, 300) != generate_histories(2, 300)
