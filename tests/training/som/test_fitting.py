from dataclasses import replace

import numpy as np
import pytest

from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Labels, Table
from picket.training.datasets.kdd_records import generate_connections
from picket.training.som.fitting import (
    build_two_level_map,
    compute_topographic_error,
    sample_by_difficulty_and_age,
    train_grid,
)
from picket.training.som.model import UNLABELLED, fit_weighted_encoder
from picket.training.som.trainer import FINAL_RATE, FINE_TUNE_RATE, Exemplars

METHODS = ["standard", "dss", "random"]


def build_exemplars(values):
    features = tuple(Feature(f"x{index}", "number", index + 1) for index in range(values.shape[1]))
    table = Table(Schema("table", features), values)
    return Exemplars(fit_weighted_encoder(table), values, np.arange(len(values)))


def run_trainer(exemplars, method, side=8, seed=0):
    return train_grid(exemplars, side, method, np.random.default_rng(seed))


@pytest.fixture(scope="module")
def small_som():
    table = generate_connections(300, seed=0)
    exemplars = Exemplars(fit_weighted_encoder(table), table.values, np.arange(300))
    return build_two_level_map(run_trainer(exemplars, "random", side=4), table.labels, "random")


@pytest.mark.parametrize("method", METHODS)
def test_grid_covers_a_uniform_square_and_preserves_topology(method):
    exemplars = build_exemplars(np.random.default_rng(0).random((4000, 2)))
    points = exemplars.read_points(slice(None))

    prototypes = run_trainer(exemplars, method).grid.prototypes

    assert exemplars.find_nearest_units(prototypes)[1].mean() < 1.1 * 0.383 * np.ptp(points) / 8
    assert compute_topographic_error(prototypes, 8, points) < 0.1
    shuffled = np.random.default_rng(0).permutation(prototypes)
    assert compute_topographic_error(shuffled, 8, points) > 0.7


@pytest.mark.parametrize("method", METHODS)
def test_seed_determines_the_prototypes(method):
    exemplars = build_exemplars(np.random.default_rng(0).random((500, 3)))
    first, same_seed, other_seed = (
        run_trainer(exemplars, method, seed=seed).grid.prototypes for seed in (1, 1, 2)
    )
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


def test_standard_training_presents_every_row_equally_often():
    trainer = run_trainer(build_exemplars(np.random.default_rng(0).random((7000, 2))), "standard")
    assert trainer.presentation_counts.min() == trainer.presentation_counts.max() >= 2


def test_dss_prefers_difficult_blocks_but_selects_every_block():
    values = np.zeros((20_000, 4))
    values[-2000:] = np.random.default_rng(0).random((2000, 4))

    counts = run_trainer(build_exemplars(values), "dss", side=20).presentation_counts

    assert counts[-2000:].sum() > 0.6 * counts.sum()
    assert counts.reshape(20, -1).sum(axis=1).min() > 0


def test_dss_rate_is_monotonic_only_during_fine_tuning():
    rng = np.random.default_rng(0)
    blocks = [rng.random((1000, 30)) * (1 if index % 3 == 0 else 0.2) for index in range(30)]

    trainer = run_trainer(build_exemplars(np.vstack(blocks)), "dss", side=20)

    _, rates, radii, _ = np.array(trainer.trace).T
    is_ordering = rates > FINE_TUNE_RATE
    assert (np.diff(rates[is_ordering]) > 0).any()
    assert np.corrcoef(rates[is_ordering], radii[is_ordering])[0, 1] == pytest.approx(1)
    assert (np.diff(rates[~is_ordering]) <= 0).all()
    assert rates[-1] == pytest.approx(FINAL_RATE)


def test_sampling_probability_combines_difficulty_and_age():
    difficulties, ages = np.array([3, 1, 0], np.float32), np.array([1, 1, 8], np.float32)
    rng = np.random.default_rng(0)
    indices = sample_by_difficulty_and_age(difficulties, ages, 0.7, 100_000, rng)
    np.testing.assert_allclose(np.bincount(indices) / 100_000, [0.555, 0.205, 0.24], atol=0.01)


def test_memory_mapped_values_give_the_same_prototypes(tmp_path):
    values = np.random.default_rng(0).random((3000, 3))
    np.save(tmp_path / "rows.npy", values)
    in_memory = build_exemplars(values)
    mapped = replace(in_memory, values=np.load(tmp_path / "rows.npy", mmap_mode="r"))
    expected = run_trainer(in_memory, "dss").grid.prototypes
    assert np.array_equal(run_trainer(mapped, "dss").grid.prototypes, expected)


def test_second_level_separates_classes_that_share_a_unit():
    values = np.random.default_rng(0).random((6000, 2))
    labels = Labels(("normal", "attack"), (np.hypot(*(values - 0.5).T) < 0.3).astype(np.int32))

    som = build_two_level_map(run_trainer(build_exemplars(values), "dss"), labels, "dss")

    top_level_errors = som.hit_counts[:64].min(axis=1)
    error_count = np.sum(som.compute_class_scores(values)[0].argmax(axis=1) != labels.codes)
    assert error_count < 0.6 * top_level_errors.sum()
    assert top_level_errors.argmax() in som.split_units
    for parent, grid in zip(som.split_units, som.grids[1:], strict=True):
        assert np.array_equal(som.hit_counts[grid].sum(axis=0), som.hit_counts[parent])


def test_units_without_hits_are_unlabelled_and_never_match():
    values = np.repeat([[0.0], [1.0]], 200, axis=0)
    values += np.random.default_rng(0).random((400, 1)) / 100
    labels = Labels(("normal", "anomaly"), np.zeros(400, np.int32))

    som = build_two_level_map(run_trainer(build_exemplars(values), "random"), labels, "random")

    empty_units = np.flatnonzero(som.hit_counts.sum(axis=1) == 0)
    assert len(empty_units)
    assert np.all(som.labels[empty_units] == UNLABELLED)
    assert som.compute_normalised_distances(np.array([[0.4]])) > 0.15


def test_u_matrix_is_the_mean_distance_to_adjacent_units(small_som):
    def compute_mean_distance(unit, neighbours):
        differences = small_som.prototypes[neighbours] - small_som.prototypes[unit]
        return np.linalg.norm(differences, axis=1).mean()

    u_matrix = small_som.compute_u_matrix(small_som.grids[0])
    assert u_matrix[0, 0] == pytest.approx(compute_mean_distance(0, [1, 4]))
    assert u_matrix[1, 2] == pytest.approx(compute_mean_distance(6, [2, 5, 7, 10]))


@pytest.mark.parametrize("field_name", ["prototypes", "labels", "hit_counts"])
def test_array_with_a_wrong_shape_is_rejected(small_som, field_name):
    with pytest.raises(ValueError, match=field_name):
        replace(small_som, **{field_name: getattr(small_som, field_name)[1:]})
