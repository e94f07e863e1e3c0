"""ZAT's anomaly-detection recipe: a conn.log as a data frame, then a matrix, then IsolationForest.

Usage: zat_forest.py train LOG MODEL | zat_forest.py classify LOG MODEL > verdicts.csv
"""

import contextlib
import sys
import warnings

import joblib
import pandas as pd
from sklearn.ensemble import IsolationForest
from zat.dataframe_to_matrix import DataFrameToMatrix
from zat.log_to_dataframe import LogToDataFrame

CATEGORICAL_COLUMNS = ["proto", "service", "conn_state"]
NUMERIC_COLUMNS = [
    *("id.resp_p", "duration", "orig_bytes", "resp_bytes"),
    *("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"),
]


def read_log(path: str) -> pd.DataFrame:
    """Read only the columns that are needed, as ZAT's notes on large logs advise."""
    frame = LogToDataFrame().create_dataframe(
        path, usecols=[*CATEGORICAL_COLUMNS, *NUMERIC_COLUMNS]
    )
    frame["duration"] = frame["duration"].dt.total_seconds()
    frame[NUMERIC_COLUMNS] = frame[NUMERIC_COLUMNS].astype(float).fillna(0)
    return frame


def main(action: str, log_path: str, model_path: str) -> None:
    warnings.simplefilter("ignore")
    frame = read_log(log_path)
    if action == "train":
        to_matrix = DataFrameToMatrix()
        forest = IsolationForest(contamination=0.01, random_state=0)
        joblib.dump((to_matrix, forest.fit(to_matrix.fit_transform(frame))), model_path)
        return
    to_matrix, forest = joblib.load(model_path)
    with contextlib.redirect_stdout(sys.stderr):
        scores = -forest.decision_function(to_matrix.transform(frame))
    pd.DataFrame({"attack": scores > 0, "score": scores.round(4)}).to_csv(sys.stdout, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
