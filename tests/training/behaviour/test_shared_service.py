"""A new service that many internal hosts use is a low finding, so that a baseline can learn it."""

import pytest

from picket.training.behaviour.analysis import analyse_activity
from picket.training.behaviour.anomaly import detect_anomalies
from picket.training.data.activity import Activity, build_frame, get_connection_schema


@pytest.mark.parametrize(
    ("client_count", "state", "interval_seconds", "is_alert"),
    [(12, "SF", 100, False), (5, "SF", 100, True), (12, "S0", 100, True), (12, "SF", 5, True)],
)
def test_only_an_answered_service_with_many_clients_over_hours_is_low(
    client_count, state, interval_seconds, is_alert
):
    constants = {"target": "10.0.0.9", "port": 9092, "protocol": "tcp", "state": state}
    constants |= {"verdict": "anomaly", "evidence": 4.0, "suspicion": 1.0}
    columns = {name: [value] * 120 for name, value in constants.items()}
    columns["time"] = [1e9 + index * interval_seconds for index in range(120)]
    columns["source"] = [f"10.0.1.{1 + index % client_count}" for index in range(120)]
    activity = Activity(build_frame(columns, get_connection_schema()))
    (detection,) = analyse_activity(activity, detectors=[detect_anomalies]).detections
    assert (detection.severity != "low") == is_alert
