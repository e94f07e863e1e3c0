"""The pipeline from files to detections, with and without a trained model."""

import json
import random

import numpy as np
import pytest

from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.core.errors import InputError
from picket.training.data.sources import Source
from picket.training.datasets.kdd_records import generate_connections
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from picket.training.loading.sensor_data import read_sensor_data
from picket.training.loading.tables import read_training_table
from picket.training.pipeline.files import FileScorer, analyse_files
from picket.training.pipeline.stream import compute_identities

ATTACKER = "203.0.113.7"


def train_model(log):
    table, _ = read_training_table([Source.from_bytes("conn.log", log)])
    return train_connection_model(table, TrainingOptions())


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="conn.log"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write_content


def find_alerts(path, model=None, baseline_paths=()):
    detections = analyse_files([path], baseline_paths, model).detections
    return [detection for detection in detections if detection.severity != "low"]


@pytest.fixture(scope="module", params=["unlabelled", "labelled"])
def model(request):
    if request.param == "unlabelled":
        return train_model(generate_zeek_log(6000, 1))
    attacks = [
        AttackSpec("scan", 200, 0.2),
        AttackSpec("sweep", 200, 0.5),
        AttackSpec("flood", 200, 0.8),
    ]
    return train_model(generate_zeek_log(6000, 1, attacks, labelled=True))


@pytest.mark.parametrize(
    ("attack", "side", "address"),
    [
        (AttackSpec("scan"), "source", ATTACKER),
        (AttackSpec("sweep"), "source", ATTACKER),
        (AttackSpec("flood"), "target", "10.0.0.80"),
        (AttackSpec("half-open", 200), "source", ATTACKER),
    ],
)
def test_an_attack_within_normal_traffic_is_one_alert(model, write_file, attack, side, address):
    (alert,) = find_alerts(write_file(generate_zeek_log(5000, 2, [attack])), model)
    assert getattr(alert, side) == alert.samples[-1][side] == address
    assert alert.count == pytest.approx(attack.connection_count, rel=0.1)
    model_reasons = [reason for reason in alert.reasons if reason["detector"] in ("svm", "som")]
    assert model_reasons
    assert all(f"({reason['feature']}) is " in reason["text"] for reason in model_reasons)


def test_normal_traffic_raises_no_alert(model, write_file):
    assert find_alerts(write_file(generate_zeek_log(20_000, 3)), model) == []


def test_rows_keep_the_file_order_and_detections_do_not_depend_on_it(model, write_file):
    log = generate_zeek_log(1000, 2, [AttackSpec("scan", 300)], log_format="json")
    lines = log.splitlines(keepends=True)
    random.Random(0).shuffle(lines)
    scorer = FileScorer(model)
    (batch,) = scorer.score_files([write_file(b"".join(lines), "shuffled.log")])
    assert batch.connections.to_frame()["uid"].to_list() == [
        json.loads(line)["uid"] for line in lines
    ]
    assert scorer.find_detections() == analyse_files([write_file(log)], model=model).detections


def test_a_log_is_analysed_without_a_model_and_its_damage_is_counted(write_file):
    log = generate_zeek_log(1000, 2, [AttackSpec("scan", 300)]) + b"invalid\n"
    analysis = analyse_files([write_file(log)])
    assert (analysis.connection_count, analysis.skipped_line_count) == (1300, 1)
    assert (analysis.detections[0].label, analysis.detections[0].count) == ("port_scan", 300)


def test_an_upload_that_the_baseline_contains_is_ordinary(write_file):
    def write_uploads(days):
        endpoints = {"id.orig_h": "10.0.0.7", "id.resp_h": "198.51.100.9", "id.resp_p": 443}
        fields = {"id.orig_p": 40_000, "proto": "tcp", "conn_state": "SF", "duration": 600}
        sizes = {"orig_bytes": 5 * 10**9, "resp_bytes": 10**5}
        records = (endpoints | fields | sizes | {"ts": 1.7e9 + day * 86_400} for day in days)
        return write_file("\n".join(map(json.dumps, records)).encode(), f"{days[0]}.log")

    path = write_uploads([7])
    assert [alert.label for alert in find_alerts(path)] == ["exfiltration"]
    assert find_alerts(path, baseline_paths=[write_uploads(range(7))]) == []


def test_a_table_is_analysed_only_with_a_model(write_file):
    table = generate_connections(3000, seed=5)
    model = train_connection_model(table, TrainingOptions())

    def write_records(rows):
        names = table.schema.names
        lines = [names, *([table.get_value(row, i) for i in range(len(names))] for row in rows)]
        return write_file("\n".join(",".join(map(str, line)) for line in lines).encode(), "kdd.csv")

    path = write_records(range(600))
    assert "dos" in {alert.label for alert in find_alerts(path, model)}
    with pytest.raises(InputError) as raised:
        analyse_files([path])
    assert raised.value.code == "no_sensor_data"
    normal_rows = np.flatnonzero(table.labels.codes == 0).tolist()
    assert find_alerts(write_records(normal_rows * 20), model) == []


def test_stored_identities_keep_their_values():
    endpoints = {"id.orig_h": "10.0.0.7", "id.orig_p": 1, "id.resp_h": "::1", "id.resp_p": 2}
    line = json.dumps(endpoints | {"ts": 1.7e9, "uid": "C1", "proto": "tcp", "conn_state": "S0"})
    data = read_sensor_data([Source.from_bytes("conn.log", line.encode())])
    assert compute_identities(data.connections).tolist() == [13922974151807231006]


@pytest.mark.parametrize("capture", ["ctu-008-mixed", "ctu-011-mixed", "iot23-34-1"])
def test_a_model_raises_at_most_one_alert_per_thousand_benign_connections(
    public_data, write_file, capture
):
    path = public_data / "zeek" / f"{capture}.conn.log.labeled"
    lines = path.read_bytes().splitlines(keepends=True)
    header, benign = lines[:8], [line for line in lines if b"Benign" in line]
    midpoint = len(benign) // 2
    model = train_model(b"".join(header + benign[:midpoint]))
    later_path = write_file(b"".join(header + benign[midpoint:]))
    anomalies = [alert for alert in find_alerts(later_path, model) if alert.label == "anomaly"]
    assert len(anomalies) <= midpoint / 1000
    assert find_alerts(path, model)
