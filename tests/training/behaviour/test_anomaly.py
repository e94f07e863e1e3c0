import json

import numpy as np

from picket.training.data.activity import Activity, build_frame, get_connection_schema
from tests.training.behaviour.activities import (
    CLIENT,
    SERVER,
    find_alerts,
    find_detections,
    get_reason_values,
    list_addresses,
    make_probes,
    make_sessions,
)

FLAGGED = {"verdict": "anomaly", "evidence": 4, "suspicion": 1}


def test_certain_attack_alerts_alone_with_the_models_reasons():
    explanation = json.dumps({"reasons": [{"feature": "duration", "value": 9}]})

    [alert] = find_alerts(make_sessions([0], verdict="r2l", evidence=60, explanation=explanation))

    assert (alert.label, alert.severity) == ("r2l", "high")
    assert get_reason_values(alert) == {"evidence": 60, "duration": 9}


def test_mild_flags_add_up_only_on_a_quiet_host():
    flagged = make_sessions(np.arange(20), target=list_addresses("10.1", 20), **FLAGGED)
    ordinary = make_sessions(np.arange(100), target=list_addresses("198.18", 100))

    assert [found.severity for found in find_detections(flagged)] == ["medium"]
    assert [found.severity for found in find_detections(flagged, ordinary)] == ["low"]


def test_retries_of_one_server_never_add_up():
    assert find_alerts(make_probes(np.arange(500), target=SERVER, **FLAGGED)) == []


def test_flagged_scan_is_named_by_its_detector_only():
    scan = make_probes(np.arange(99), target=SERVER, port=np.arange(1, 100), **FLAGGED)
    bystanders = make_sessions(
        np.arange(40), source=list_addresses("10.1", 40), target=SERVER, **FLAGGED
    )

    assert [found.label for found in find_detections(scan, bystanders)] == ["port_scan"]


def test_many_sources_on_one_service_are_one_alert():
    sources = list_addresses("198.18", 40)

    [alert] = find_detections(
        make_sessions(np.arange(40), source=sources, target=SERVER, **FLAGGED)
    )

    assert (alert.source, alert.target, alert.count) == (None, SERVER, 40)


def test_scattered_flags_in_a_table_without_hosts_do_not_add_up():
    rows = Activity.concatenate([make_sessions([0] * 50, **FLAGGED), make_sessions([0] * 5000)])
    table = Activity(
        rows.connections.with_columns(rows.connections["source", "target"].clear(5050))
    )

    assert [found.severity for found in find_detections(table)] == ["low"]


def test_flags_on_many_ports_of_one_target_are_one_alert():
    flagged = make_sessions(np.arange(40), target=SERVER, port=np.arange(1, 41), **FLAGGED)

    [alert] = find_detections(flagged)

    assert (alert.severity, alert.source, alert.target, alert.count) == (
        "medium",
        CLIENT,
        SERVER,
        40,
    )


def test_summary_of_table_rows_names_the_port_without_a_protocol():
    rows = make_sessions([0] * 20, **FLAGGED).connections.drop("protocol")

    [alert] = find_detections(Activity(build_frame(rows, get_connection_schema())))

    assert alert.summary.endswith("on port 443")
