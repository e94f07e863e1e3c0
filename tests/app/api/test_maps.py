from dataclasses import replace

import numpy as np

from picket.app.registry.models import store_model
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.datasets.kdd_records import generate_connections


def test_map_describes_every_unit(live_model, api):
    som = api.get("/models/default/map").json()

    side, units = som["side"], som["units"]
    assert (som["model"], som["version"], som["training"]) == ("default", 1, "dss")
    assert np.shape(som["u_matrix"]) == (side, side)
    assert [(unit["row"], unit["column"]) for unit in units] == list(np.ndindex(side, side))
    assert all(unit["hits"] == sum(unit["classes"].values()) for unit in units)
    assert all((unit["label"] is None) == (unit["hits"] == 0) for unit in units)
    assert 0 < som["quantisation_error"] < 1
    assert som["trace"][0]["mean_distance"] > som["trace"][-1]["mean_distance"]
    assert som["children"] == []


def test_prototypes_are_unscaled_records(live_model, api):
    units = [unit for unit in api.get("/models/default/map").json()["units"] if unit["hits"] > 3]
    records = [unit["prototype"] for unit in units]

    results = api.post("/classify?detector=som", json=records).json()["results"]

    assert max(record["count"] for record in records) > 400
    label_matches = [
        result["label"] == unit["label"] for result, unit in zip(results, units, strict=True)
    ]
    assert np.mean(label_matches) > 0.95


def test_child_hit_counts_sum_to_those_of_the_parent(database, api):
    unlabelled_table = replace(generate_connections(1000, seed=0), labels=None)
    with database.begin_write() as session:
        model = train_connection_model(unlabelled_table, TrainingOptions(map_size=4))
        store_model(session, "default", model, actor="test")

    som = api.get("/models/default/map?children=true").json()
    assert [child["parent"] for child in som["children"]] == som["split_units"] != []
    for child in som["children"]:
        assert sum(unit["hits"] for unit in child["units"]) == som["units"][child["parent"]]["hits"]


def test_map_requires_an_existing_version_and_the_read_scope(live_model, api, create_api_key):
    assert api.get("/models/other/map").status_code == 404
    assert api.get("/models/default/map?version=2").status_code == 404
    score_headers = {"Authorization": f"Bearer {create_api_key('score')}"}
    assert api.get("/models/default/map", headers=score_headers).status_code == 403
