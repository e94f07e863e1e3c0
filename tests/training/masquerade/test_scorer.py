import subprocess
import sys

import pytest

from picket.training.commands.redaction import make_name_hasher
from picket.training.core.archive import pack_archive
from picket.training.core.errors import InputError
from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.features import CommandKeyCache, encode_commands
from picket.training.masquerade.options import EnrolOptions
from picket.training.masquerade.scorer import MAX_LEARNED_BLOCKS, ProfileScorer


def test_block_of_wrong_length_is_rejected(alice_profile):
    with pytest.raises(InputError) as raised:
        ProfileScorer(alice_profile).score_block(["ls"] * 99)
    assert raised.value.code == "invalid_block_length"
    assert raised.value.details == {"command_count": 99}


def test_reasons_list_unusual_and_absent_commands(alice_profile, training_histories):
    block = ["nmap"] * 30 + ["socat"] * 5 + ["vim"] * 65
    first, second, *absent = ProfileScorer(alice_profile).score_block(block).reasons
    assert (first.command, first.kind, first.count, first.usual) == ("nmap", "unusual", 30, 0)
    assert (second.command, second.count) == ("socat", 5)
    assert len(absent) == 5
    assert "pytest" in {reason.command for reason in absent}
    assert absent == sorted(absent, key=lambda reason: -reason.weight)
    history = training_histories["alice"]
    for reason in absent:
        containing_block_count = sum(
            reason.command in history[start : start + 100] for start in range(0, 5000, 100)
        )
        assert (reason.kind, reason.usual) == ("absent", containing_block_count / 50)
        assert reason.command not in block


def test_only_newest_learned_blocks_affect_score(alice_profile, evaluation_blocks):
    old_blocks, recent_blocks = (
        [["cobc"] * 100],
        [evaluation_blocks["alice"][0]] * MAX_LEARNED_BLOCKS,
    )
    assert ProfileScorer(alice_profile, old_blocks + recent_blocks).score_block(
        old_blocks[0]
    ) == ProfileScorer(alice_profile, recent_blocks).score_block(old_blocks[0])
    assert (
        ProfileScorer(alice_profile, old_blocks).score_block(old_blocks[0]).score
        < ProfileScorer(alice_profile).score_block(old_blocks[0]).score - 5
    )


def test_token_cache_eviction_does_not_change_keys(evaluation_blocks):
    block, cache = evaluation_blocks["bob"][0], CommandKeyCache(str, max_size=3)
    assert [cache[name] for name in block] == encode_commands(block, str).tolist()
    assert len(cache) <= 3


def test_arbitrary_strings_are_valid_names(alice_profile):
    assert ProfileScorer(alice_profile).score_block(["", "\udc80", "лс", "a b\n"] * 25).masquerade


@pytest.mark.parametrize("method", ["default", "two-class-nb-multinomial"])
def test_name_and_its_hash_score_equally(method, training_histories, evaluation_blocks):
    hash_name, options = make_name_hasher(b"key"), EnrolOptions(method)
    hashed_names = {"ruff", "tig", "psql"}
    redacted_histories = {
        user: [hash_name(name) if name in hashed_names else name for name in names]
        for user, names in training_histories.items()
    }
    profile = enrol_histories(redacted_histories, options=options, hash_name=hash_name)["alice"]
    plaintext_scorer = ProfileScorer(enrol_histories(training_histories, options=options)["alice"])
    assert not any(f'"{name}"'.encode() in pack_archive(profile) for name in hashed_names)
    for block in (evaluation_blocks["alice"][0], evaluation_blocks["carol"][0]):
        for encoded_block in (block, [hash_name(name) for name in block]):
            verdict = ProfileScorer(profile, hash_name=hash_name).score_block(encoded_block)
            assert verdict.score == pytest.approx(plaintext_scorer.score_block(block).score)


def test_name_of_single_user_is_hashed_in_other_profiles(training_histories):
    archive = pack_archive(
        enrol_histories(training_histories, hash_name=make_name_hasher(b"key"))["alice"]
    )
    assert b'"kubectl"' not in archive
    assert b'"ssh"' in archive


def test_profile_scores_equally_under_different_hash_key(training_histories, evaluation_blocks):
    source_hasher, target_hasher = make_name_hasher(b"source"), make_name_hasher(b"target")
    profile = enrol_histories({"alice": training_histories["alice"]}, hash_name=source_hasher)[
        "alice"
    ]
    for block in (evaluation_blocks["alice"][0], evaluation_blocks["bob"][0]):
        expected = ProfileScorer(profile, hash_name=source_hasher).score_block(block).score
        assert ProfileScorer(profile, hash_name=target_hasher).score_block(
            block
        ).score == pytest.approx(expected)


def test_importing_enrolment_and_scorer_does_not_load_scikit_learn():
    code = (
        "import sys, picket.training.masquerade.enrolment, picket.training.masquerade.scorer;"
        "sys.exit('sklearn' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
