"""Flow records of one connection that arrive in separate requests."""

import pytest

from picket.app.ingest.segments import iter_sensor_activity
from tests.app.ingest.requests import list_alerts, post_batch

HEADER = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flags\n"
CLIENT = "10.0.0.5"
START_TIME = 1_780_000_000


def build_records(protocol, counts, flags, *, is_reply, delay_seconds=0):
    lines = []
    for index in range(100):
        endpoints = [f"{CLIENT},{30000 + index}", f"10.0.1.{index + 1},161"]
        source, target = endpoints[::-1] if is_reply else endpoints
        time = START_TIME + index + delay_seconds + 0.25 * is_reply
        lines.append(f"{time},0.5,{protocol},{source},{target},{counts},{flags}\n")
    return "".join(lines)


def ingest_bodies(api, database, sensor, *bodies):
    """Return the sensor's connections and the labels of its alerts."""
    for body in bodies:
        post_batch(api, HEADER + body, model=None, sensor=sensor)
        alerts = list_alerts(api, sensor=sensor)
    ((_, activity),) = iter_sensor_activity(database, sensor)
    rows = activity.connections.drop("uid").sort("time", "source_port").rows()
    return rows, [alert["label"] for alert in alerts]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("protocol", "request_record", "reply_record", "expected_labels"),
    [
        ("udp", ("1,80", ""), ("1,180", ""), []),
        ("tcp", ("9,1900", "APSF"), ("12,14000", "APSF"), []),
        ("tcp", ("1,44", "S"), ("1,40", "AR"), ["host_sweep"]),
    ],
)
def test_directions_in_separate_requests_equal_one_request(
    api, database, order, protocol, request_record, reply_record, expected_labels
):
    bodies = [
        build_records(protocol, *request_record, is_reply=False),
        build_records(protocol, *reply_record, is_reply=True),
    ]
    rows, labels = ingest_bodies(api, database, "split", *bodies[::order])

    assert (len(rows), labels) == (100, expected_labels)
    assert (rows, labels) == ingest_bodies(api, database, "whole", "".join(bodies))


@pytest.mark.parametrize(("delay_seconds", "expected_count"), [(30, 100), (90, 200)])
def test_later_records_continue_a_connection_until_the_timeout(
    api, database, delay_seconds, expected_count
):
    bodies = [
        build_records("udp", "1,80", "", is_reply=False, delay_seconds=delay)
        for delay in (0, delay_seconds)
    ]
    rows, _ = ingest_bodies(api, database, "split", *bodies)

    assert len(rows) == expected_count
    assert rows == ingest_bodies(api, database, "whole", "".join(bodies))[0]
