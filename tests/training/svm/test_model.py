from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.svm import SVC

from picket.training.core.archive import pack_archive, unpack_archive
from picket.training.core.stored import declare_stored_keys
from picket.training.datasets.kdd_records import generate_connections
from picket.training.svm.fitting import fit_svm, prepare_training_set
from picket.training.svm.model import OneVsRestSvm
from tests.synthetic_tables import generate_ranking_table

FEATURE_SETS = {
    "dos": ("service", "src_bytes", "count", "serror_rate", "flag"),
    "probe": ("count",),
}


@declare_stored_keys("svm")
@dataclass
class SvmArchive:
    archive_kind: ClassVar[str] = "SvmArchive"
    svm: OneVsRestSvm


@pytest.fixture(scope="module")
def table():
    return generate_connections(1500, seed=0)


@pytest.fixture(scope="module")
def svm(table):
    return fit_svm(table, feature_sets=FEATURE_SETS)


@pytest.fixture(scope="module")
def values():
    return generate_connections(300, seed=1).values


def build_reference_points(encoder, kernel, encoded):
    """Return one-hot rows whose Manhattan distance equals the kernel's distance."""
    scales = np.zeros(encoded.shape[1])
    scales[kernel.feature_indices] = kernel.scales / np.where(kernel.is_category, 2, 1)
    return encoder.expand_one_hot(encoded) * scales[encoder.column_features]


def test_decisions_match_scikit_learn_fitted_on_all_rows(table, svm, values):
    training_set = prepare_training_set(table, seed=0)
    decisions = svm.compute_decisions(values)
    for group in svm.groups:
        training_points, test_points = (
            build_reference_points(svm.encoder, group.kernel, encoded)
            for encoded in (training_set.encoded, training_set.scaler.encode_rows(values))
        )
        training_matrix = laplacian_kernel(training_points, gamma=1)
        test_matrix = laplacian_kernel(test_points, training_points, gamma=1)
        for code in group.class_codes:
            svc = SVC(kernel="precomputed", tol=1e-6)
            svc.fit(training_matrix, training_set.class_codes == code, training_set.row_penalties)
            assert decisions[:, code] == pytest.approx(svc.decision_function(test_matrix), abs=1e-3)


def test_decisions_and_contributions_match_numpy_outside_the_training_range(svm):
    rng, counts = np.random.default_rng(0), svm.encoder.category_counts
    numbers = rng.uniform(-1, 2, (150, 41)) * (rng.random((150, 41)) < 0.3)
    encoded = np.where(counts > 0, rng.integers(0, counts.clip(1), (150, 41)), numbers).astype("f")
    for group in svm.groups:
        kernel, indices = group.kernel, group.kernel.feature_indices
        differences = np.abs(encoded[:, None].astype(float) - group.support_vectors)[:, :, indices]
        distances = np.where(kernel.is_category, differences > 0, differences) * kernel.scales
        decisions = np.zeros((150, 5))
        group.add_decisions(encoded, decisions)
        for code, coefficients in zip(group.class_codes, group.coefficients.T, strict=True):
            terms = np.exp(-distances.sum(axis=2)) * coefficients
            mean = np.average(distances, axis=1, weights=np.abs(coefficients), keepdims=True)
            expected = -np.einsum("rv,rvf->rf", terms, distances - mean)
            # Rounding error grows with the terms' magnitude, and depends on the CPU's sum order.
            tolerance = np.minimum(1e-6 * np.abs(terms).sum(axis=1), 1e-3)
            np.testing.assert_array_less(np.abs(decisions[:, code] - terms.sum(axis=1)), tolerance)
            contributions = group.compute_contributions(encoded, code)
            assert contributions[:, indices] == pytest.approx(expected, abs=1e-3)


def test_scaler_adds_one_step_per_exceeded_threshold(svm, values):
    scaler, encoded = svm.scaler, svm.encoder.encode_values(values)
    exceeded_counts = (encoded[:, :, None] > scaler.thresholds).sum(axis=2)
    slope = 1 - scaler.step_heights * scaler.thresholds.shape[1]
    expected = encoded * slope + exceeded_counts * scaler.step_heights
    assert scaler.encode_rows(values) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("batch_size", [1, 7, 65])
def test_decisions_do_not_depend_on_batch_size(svm, values, batch_size):
    batches = [values[start : start + batch_size] for start in range(0, len(values), batch_size)]
    decisions = np.concatenate([svm.compute_decisions(batch) for batch in batches])
    assert np.array_equal(decisions, svm.compute_decisions(values))


def test_empty_input_gives_empty_output(svm, values):
    assert svm.compute_decisions(values[:0]).shape == (0, 5)
    assert svm.compute_contributions(values[:0], np.empty(0, np.int32)).shape == (0, 41)


def test_class_ignores_features_outside_its_set(table, svm, values):
    modified = values.copy()
    modified[:, table.schema.names.index("dst_bytes")] += 5000
    is_unchanged = (svm.compute_decisions(modified) == svm.compute_decisions(values)).all(axis=0)
    assert set(np.array(svm.classes)[is_unchanged]) == set(FEATURE_SETS)


def test_extreme_values_give_finite_decisions(svm):
    values = np.where(svm.encoder.category_counts > 0, 999, [[np.inf], [-1e300], [np.nan]])
    assert np.isfinite(svm.compute_decisions(values)).all()


def test_largest_contribution_is_the_feature_that_causes_the_attack():
    table = generate_ranking_table(label_noise=0)
    names = table.schema.names
    attack_values = {"level": 0.97, "band": 0.5, "port_kind": 3}
    normal_values = {"level": 0.4, "band": 0.15, "port_kind": 0, "size": 0.6, "size_in_bits": 4.8}
    records = [normal_values | {feature: value} for feature, value in attack_values.items()]
    values = np.array([[record.get(name, 0.0) for name in names] for record in records])
    contributions = fit_svm(table).compute_contributions(values, np.ones(3, np.int32))
    assert [names[index] for index in contributions.argmax(axis=1)] == list(attack_values)


def test_archive_round_trip_preserves_decisions(svm, values):
    loaded = unpack_archive(pack_archive(SvmArchive(svm)), SvmArchive).svm
    assert np.array_equal(loaded.compute_decisions(values), svm.compute_decisions(values))


def test_arrays_that_would_be_indexed_out_of_bounds_are_rejected(svm, values):
    group, *other_groups = svm.groups
    invalid_kernel = replace(group.kernel, feature_indices=group.kernel.feature_indices + 41)
    invalid_classes = replace(group, class_codes=group.class_codes + 5)
    invalid_categories = replace(group, support_vectors=group.support_vectors + 1e9)
    for instance, changes in [
        (group, {"kernel": invalid_kernel}),
        (group, {"coefficients": group.coefficients[1:]}),
        (group.kernel, {"scales": group.kernel.scales[1:]}),
        (svm, {"groups": (invalid_classes, *other_groups)}),
        (svm, {"groups": (invalid_categories, *other_groups)}),
        (svm, {"intercepts": svm.intercepts[1:]}),
        (svm.scaler, {"thresholds": svm.scaler.thresholds[1:]}),
    ]:
        with pytest.raises(ValueError):
            replace(instance, **changes)
    with pytest.raises(ValueError, match="40"):
        svm.compute_decisions(values[:, :40])
