"""The baseline for the SVM benchmarks: scikit-learn's RBF SVC with conventional preprocessing."""

import numpy as np
from numpy.typing import NDArray
from sklearn.svm import SVC

from picket.training.data.encoder import Encoder
from picket.training.data.table import Table


def create_baseline_svc() -> SVC:
    return SVC(C=10, gamma=0.5, cache_size=1000)


def encode_baseline_features(encoder: Encoder, table: Table) -> NDArray[np.float64]:
    """Return a (rows, columns) matrix: log1p and min-max for numbers, one-hot for categories."""
    return encoder.expand_one_hot(encoder.encode_values(table.values)).astype(np.float64)
