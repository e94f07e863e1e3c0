import numpy as np
import pytest

from picket.training.datasets.kdd_records import generate_connections
from picket.training.som.codebook import Codebook
from picket.training.som.model import fit_weighted_encoder
from picket.training.som.trainer import KohonenGrid


def generate_sparse_points(rng, row_count, column_count):
    shape = row_count, column_count
    return (rng.normal(size=shape) * (rng.random(shape) < 0.4)).astype(np.float32)


@pytest.mark.parametrize(("unit_count", "column_count"), [(1, 1), (7, 3), (50, 22), (403, 121)])
def test_nearest_units_match_brute_force_search(unit_count, column_count):
    rng = np.random.default_rng(0)
    prototypes = generate_sparse_points(rng, unit_count, column_count)
    points = generate_sparse_points(rng, 200, column_count)
    all_distances = np.linalg.norm(points[:, None].astype(float) - prototypes, axis=2)
    expected = all_distances.min(axis=1)

    units, distances = Codebook(prototypes).find_nearest_units(points)

    np.testing.assert_allclose(distances, expected, atol=1e-5)
    np.testing.assert_allclose(all_distances[np.arange(200), units], expected, atol=1e-5)


def test_short_distances_far_from_the_origin_are_accurate():
    prototypes = np.full((1, 40), 10, np.float32)
    point = prototypes.copy()
    point[0, 0] += 2**-10
    assert Codebook(prototypes).find_nearest_units(point)[1] == pytest.approx(2**-10, rel=1e-4)


@pytest.mark.parametrize(("rate", "radius"), [(0.5, 2.0), (0.1, 1.0), (0.02, 0.25)])
def test_update_matches_kohonens_rule(rate, radius):
    rng = np.random.default_rng(1)
    side, points = 4, generate_sparse_points(rng, 300, 9)
    prototypes = rng.normal(size=(side * side, 9)).astype(np.float32).astype(float)
    grid = KohonenGrid(side, prototypes.astype(np.float32))
    coordinates = np.column_stack(np.divmod(np.arange(side * side), side))
    expected = []
    for point in points:
        distances = np.linalg.norm(prototypes - point, axis=1)
        expected.append(distances.min())
        weights = np.exp(-0.5 * ((coordinates - coordinates[distances.argmin()]) / radius) ** 2)
        rates = rate * np.where(weights < 1e-3, 0, weights).prod(axis=1)
        prototypes += rates[:, None] * (point - prototypes)

    np.testing.assert_allclose(grid.present_exemplars(points, rate, radius), expected, atol=2e-3)
    np.testing.assert_allclose(grid.prototypes, prototypes, atol=1e-4)


def test_decoding_inverts_encoding():
    table = generate_connections(300, seed=0)
    encoder = fit_weighted_encoder(table)
    points = encoder.encode_rows(table.values)
    np.testing.assert_allclose(encoder.decode_points(points), table.values, rtol=1e-4, atol=1e-5)
    assert np.count_nonzero(points, axis=1).max() <= len(table.schema.features)
