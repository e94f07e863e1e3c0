import json
from dataclasses import replace

import pytest
from sqlalchemy import update

from picket.app.db.tables import VersionRow
from picket.app.registry.cache import MAX_PINNED_VERSIONS, ModelCache
from picket.app.registry.models import ModelInterface, find_breaking_change, store_model
from picket.training.data.schema import KDD_SCHEMA, build_example_record
from tests.processes import wait_until

EXAMPLE_RECORD = build_example_record(KDD_SCHEMA)


@pytest.fixture
def store_versions(database, sample_model):
    def store_versions(name="default", version_count=1, model=sample_model):
        with database.begin_write() as session:
            return [
                store_model(session, name, model, actor="test").id for _ in range(version_count)
            ]

    return store_versions


def get_served_version(api, query=""):
    return api.post(f"/classify?{query}", json=EXAMPLE_RECORD).json().get("version")


@pytest.mark.both_databases
def test_running_server_applies_promotion_rollback_and_deletion(store_versions, api, cli):
    store_versions(version_count=3)
    assert get_served_version(api) == 1
    assert get_served_version(api, "version=2") == 2

    cli("models", "promote", "default", 3)
    wait_until(lambda: get_served_version(api) == 3)
    cli("models", "delete", "default", 3, code=1)
    assert api.delete("/models/default/versions/3").json()["code"] == "version_is_live"

    assert "Version 1 " in cli("models", "rollback", "default").stdout
    wait_until(lambda: get_served_version(api) == 1)
    cli("models", "rollback", "default", code=1)
    assert api.post("/models/default/rollback").json()["code"] == "no_previous_version"

    cli("models", "delete", "default", 2)
    wait_until(lambda: get_served_version(api, "version=2") is None)
    cli("models", "delete", "default", "--all")
    wait_until(lambda: api.post("/classify", json=EXAMPLE_RECORD).status_code == 404)


def test_deleted_version_number_is_not_reused(store_versions, cli):
    store_versions(version_count=2)
    cli("models", "delete", "default", 2)
    store_versions()

    (model,) = json.loads(cli("models", "list", "--json").stdout)["models"]
    assert [(version["version"], version["live"]) for version in model["versions"]] == [
        (1, True),
        (3, False),
    ]


def test_rollback_skips_deleted_versions(store_versions, cli):
    store_versions(version_count=3)
    for version in (2, 3):
        cli("models", "promote", "default", version)
    cli("models", "delete", "default", 2)

    assert "Version 1 " in cli("models", "rollback").stdout


def test_export_and_import_preserve_the_checksum(store_versions, api, cli, tmp_path):
    store_versions()
    path = tmp_path / "model.picket"
    cli("models", "export", "-o", path)
    cli("models", "import", path, "--model", "copy")

    original, copy = (api.get(f"/models/{name}/versions/1").json() for name in ("default", "copy"))
    assert original["sha256"] == copy["sha256"]
    assert "src_bytes" in cli("models", "show", "copy").stdout

    damaged_archive = bytearray(path.read_bytes())
    damaged_archive[len(damaged_archive) // 2] ^= 1
    path.write_bytes(damaged_archive)
    cli("models", "import", path, "--model", "bad", code=1)
    response = api.post("/models/bad/versions", content=bytes(damaged_archive))
    assert response.json()["code"] == "damaged_model"
    assert api.get("/models/bad").status_code == 404


@pytest.fixture
def damaged_model(store_versions, database):
    store_versions()
    version_ids = store_versions("broken", version_count=2)
    with database.begin_write() as session:
        session.execute(
            update(VersionRow).where(VersionRow.id.in_(version_ids)).values(archive=b"corrupt")
        )


def test_damaged_model_is_rejected_while_other_models_are_served(damaged_model, api):
    assert api.post("/classify?model=broken", json=EXAMPLE_RECORD).json()["code"] == "damaged_model"
    response = api.post("/models/broken/promote", json={"version": 2})
    assert response.json()["code"] == "damaged_model"
    assert get_served_version(api) == 1


def test_breaking_promotion_requires_force(store_versions, sample_model, cli):
    store_versions()
    renamed_features = [
        replace(feature, name=f"new_{feature.name}") for feature in sample_model.schema.features
    ]
    store_versions(
        model=replace(sample_model, schema=replace(KDD_SCHEMA, features=tuple(renamed_features)))
    )

    assert "new_duration" in cli("models", "promote", "default", 2, code=1).stderr
    assert "Version 2 " in cli("models", "promote", "default", 2, "--force").stdout


def test_breaking_changes_are_detected():
    all_features = ModelInterface(KDD_SCHEMA, supervised=True)
    fewer_features = ModelInterface(
        KDD_SCHEMA.select_features(KDD_SCHEMA.names[:30]), supervised=True
    )
    first_feature, *other_features = KDD_SCHEMA.features
    bounded_schema = replace(
        KDD_SCHEMA, features=(replace(first_feature, maximum=5), *other_features)
    )

    assert find_breaking_change(all_features, all_features) is None
    assert find_breaking_change(all_features, fewer_features) is None
    assert "dst_host_count" in find_breaking_change(fewer_features, all_features)
    assert "detector=svm" in find_breaking_change(
        all_features, replace(all_features, supervised=False)
    )
    assert "duration" in find_breaking_change(
        all_features, replace(all_features, schema=bounded_schema)
    )
    assert "arrays" in find_breaking_change(
        fewer_features, ModelInterface(KDD_SCHEMA.select_features(["land"]), True)
    )


def test_cache_limits_the_number_of_pinned_versions(store_versions, database):
    numbers = range(2, MAX_PINNED_VERSIONS + 4)
    store_versions(version_count=numbers[-1])
    cache = ModelCache(database)
    cache.refresh_models()
    for number in numbers:
        cache.get_model("default", number)

    assert (
        sum(cache.get_cached_model("default", number) is not None for number in numbers)
        == MAX_PINNED_VERSIONS
    )
    assert cache.get_cached_model("default", 1) is cache.get_cached_model("default")
