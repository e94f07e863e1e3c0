from contextlib import closing

import pytest

from picket.app.db.database import Database
from picket.app.errors import NotFoundError, UnavailableError
from picket.app.profiles.cache import ProfileCache
from picket.app.profiles.enrolment import enrol_users
from picket.training.commands.histories import History
from picket.training.masquerade.options import EnrolOptions

PRELOAD_SECONDS = 600
"""Long enough for one refresh to load every user."""


@pytest.mark.both_databases
def test_second_cache_sees_each_change_after_one_refresh(
    api, database, enrol_user, post_json, evaluation_commands
):
    cache = ProfileCache(database)

    def refresh_and_get_state():
        cache.refresh_profiles(PRELOAD_SECONDS)
        profile = cache.get_cached_profile("alice")
        return profile and (profile.version, profile.learned_block_count > 0)

    assert refresh_and_get_state() is None
    enrol_user()
    assert refresh_and_get_state() == (1, False)
    post_json("/masquerade/alice/observe", commands=evaluation_commands[:1000])
    assert refresh_and_get_state() == (1, True)
    enrol_user(promote=True)
    assert refresh_and_get_state() == (2, False)
    post_json("/users/alice/rollback")
    assert refresh_and_get_state() == (1, True)
    api.delete("/users/alice")
    enrol_user()
    assert refresh_and_get_state() == (1, False)
    api.delete("/users/alice")
    assert refresh_and_get_state() is None
    with pytest.raises(NotFoundError):
        cache.get_profile("alice")


def test_stale_profile_is_not_cached(database, enrol_user):
    enrol_user()
    stale_profile, cache = ProfileCache(database).get_profile("alice"), ProfileCache(database)
    enrol_user(promote=True)
    cache.evict_stale_profiles()
    cache.put_if_current(stale_profile, stale_profile.revision)
    assert cache.get_profile("alice").version == 2


def test_users_beyond_capacity_are_loaded_on_demand(database, enrol_user):
    cache = ProfileCache(database, capacity=2)
    for user in "abc":
        enrol_user(user)
    cache.refresh_profiles(PRELOAD_SECONDS)
    assert [cache.get_profile(user).user for user in "abc"] == list("abc")
    assert sum(cache.get_cached_profile(user) is not None for user in "abc") == 2


def test_cached_profile_scores_while_database_is_unavailable(
    dedicated_cluster, sample_commands, evaluation_commands
):
    with closing(Database(dedicated_cluster.create_database())) as database:
        enrol_users(
            database, {"alice": History(sample_commands["alice"][0])}, EnrolOptions(), actor="test"
        )
        profiles = ProfileCache(database)
        profiles.refresh_profiles(PRELOAD_SECONDS)
        dedicated_cluster.stop()
        with pytest.raises(UnavailableError):
            profiles.refresh_profiles(PRELOAD_SECONDS)
        assert (
            not profiles.get_profile("alice")
            .scorer.score_block(evaluation_commands[:100])
            .masquerade
        )
