"""The 100-tree forest in ONNX Runtime, which the FastAPI, BentoML and LitServe peers all serve."""

import json
from operator import itemgetter
from pathlib import Path

import numpy as np
import onnxruntime

METADATA = json.loads(Path("kdd.json").read_text())
NUMERIC_FEATURES = [name for name in METADATA["names"] if name not in METADATA["categories"]]


class Forest:
    def __init__(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession("forest.onnx", options)
        categories = json.loads(Path("categories.json").read_text())
        pairs = [
            (name, value)
            for name, values in zip(METADATA["categories"], categories, strict=True)
            for value in values
        ]
        self.columns = {pair: column for column, pair in enumerate(pairs)}
        self.get_numeric_values = itemgetter(*NUMERIC_FEATURES)

    def classify_records(self, records):
        rows = np.zeros((len(records), len(self.columns) + len(NUMERIC_FEATURES)), np.float32)
        rows[:, len(self.columns) :] = [self.get_numeric_values(record) for record in records]
        for row, record in enumerate(records):
            for name in METADATA["categories"]:
                if (column := self.columns.get((name, record[name]))) is not None:
                    rows[row, column] = 1
        labels, scores = self.session.run(None, {"X": rows})
        return {
            "results": [
                {"label": label, "scores": row}
                for label, row in zip(labels.tolist(), scores.tolist(), strict=True)
            ]
        }
