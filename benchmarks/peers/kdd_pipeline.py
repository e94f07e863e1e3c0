"""A conventional pandas and scikit-learn pipeline for KDD-99.

Usage: kdd_pipeline.py FUNCTION DIRECTORY FILE [MODEL], where DIRECTORY holds kdd.json and the
fitted models. Imports are inside functions so that a timed command loads only what it uses, also
on Python 3.14, which has no `lazy import`.
"""

import json
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd


def read_frame(path, metadata):
    frame = pd.read_csv(path, header=None, names=[*metadata["names"], "label"])
    return frame, frame.pop("label")


def build_encoder(metadata, numeric_transformer):
    from sklearn.compose import ColumnTransformer
    from sklearn.preprocessing import OneHotEncoder

    categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return ColumnTransformer(
        [("categories", categories, metadata["categories"])],
        remainder=numeric_transformer,
        sparse_threshold=0,
    )


def read_distinct_rows(path, metadata):
    frame, attacks = read_frame(path, metadata)
    frame["label"] = attacks.str.rstrip(".").map(metadata["classes"])
    frame = frame.drop_duplicates()
    return frame, frame.pop("label")


def fit_svms(directory, metadata, path):
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, MinMaxScaler
    from sklearn.svm import SVC

    numeric_transformer = make_pipeline(FunctionTransformer(np.log1p), MinMaxScaler())
    pipeline = make_pipeline(
        build_encoder(metadata, numeric_transformer), OneVsRestClassifier(SVC(C=10, gamma=0.5))
    )
    pipeline.fit(*read_distinct_rows(path, metadata))
    joblib.dump(pipeline, directory / "svm-pipeline.joblib")
    joblib.dump(pipeline[-1], directory / "svms.joblib")


def fit_forest(directory, metadata, path):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline

    frame, labels = read_distinct_rows(path, metadata)
    forest = RandomForestClassifier(100, n_jobs=-1, random_state=0)
    pipeline = make_pipeline(build_encoder(metadata, "passthrough"), forest).fit(frame, labels)
    joblib.dump(pipeline, directory / "forest-pipeline.joblib")
    example_input = np.zeros((1, forest.n_features_in_), np.float32)
    onnx = to_onnx(forest, example_input, options={"zipmap": False})
    (directory / "forest.onnx").write_bytes(onnx.SerializeToString())
    categories = pipeline[0].named_transformers_["categories"].categories_
    (directory / "categories.json").write_text(json.dumps([list(values) for values in categories]))


def classify_file(directory, metadata, path, model="forest"):
    frame, _ = read_frame(path, metadata)
    labels = joblib.load(directory / f"{model}-pipeline.joblib").predict(frame)
    pd.Series(labels, name="label").to_csv(sys.stdout, index=False)


def encode_file(directory, metadata, path):
    """Save the encoded rows, so that MLServer's timing excludes encoding."""
    frame, _ = read_frame(path, metadata)
    np.save(
        directory / "encoded.npy",
        joblib.load(directory / "svm-pipeline.joblib")[0].transform(frame),
    )


if __name__ == "__main__":
    command, directory, *arguments = sys.argv[1:]
    metadata = json.loads((Path(directory) / "kdd.json").read_text())
    commands = {
        function.__name__: function
        for function in (fit_svms, fit_forest, classify_file, encode_file)
    }
    commands[command](Path(directory), metadata, *arguments)
