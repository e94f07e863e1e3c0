"""Builds small activities for the detectors' tests."""

import itertools

import numpy as np
import polars as pl

from picket.training.behaviour.analysis import SiteOptions, analyse_activity
from picket.training.data.activity import (
    Activity,
    build_frame,
    get_connection_schema,
    get_event_schema,
)

START = 1_780_272_000
MINUTE, HOUR, DAY = 60, 3600, 86_400
CLIENT, SERVER, PEER, OUTSIDER = "10.0.0.5", "10.0.0.80", "203.0.113.21", "198.51.100.66"
SESSION = {
    "source": CLIENT,
    "source_port": 50000,
    "target": PEER,
    "port": 443,
    "protocol": "tcp",
    "state": "SF",
    "duration": 1.0,
    "sent_bytes": 600,
    "received_bytes": 1500,
    "sent_packets": 6,
    "received_packets": 6,
}
PROBE = {
    "state": "S0",
    "sent_bytes": 0,
    "received_bytes": 0,
    "sent_packets": 1,
    "received_packets": 0,
}

_uid_numbers = itertools.count()


def make_sessions(offsets, **columns):
    """Return one answered connection at each of `offsets` (s). Columns are scalars or sequences."""
    values = SESSION | columns | {"time": START + np.asarray(offsets, float)}
    values["uid"] = [f"C{next(_uid_numbers)}" for _ in offsets]
    frame = pl.DataFrame(
        {name: np.broadcast_to(value, len(offsets)) for name, value in values.items()}
    )
    return Activity(build_frame(frame, get_connection_schema()))


def make_probes(offsets, **columns):
    return make_sessions(offsets, **(PROBE | columns))


def add_events(activity, kind, **columns):
    """Return `activity` with one event of `kind` for each of its connections."""
    count = len(activity.connections)
    values = [
        pl.Series(name, value if isinstance(value, list) else [value] * count)
        for name, value in (columns | {"kind": kind}).items()
    ]
    events = build_frame(activity.connections.with_columns(values), get_event_schema())
    return Activity(activity.connections, events)


def make_queries(offsets, names, answers=None, **columns):
    lookups = make_sessions(
        offsets, **({"target": "10.0.0.2", "port": 53, "protocol": "udp"} | columns)
    )
    return add_events(lookups, "dns", name=names, answers=[answers] * len(names))


def make_browsing(host_count=20, seconds=DAY):
    """Return irregular connections of `host_count` hosts, which give peers a population."""
    rng = np.random.default_rng(0)
    count = 20 * host_count
    return make_sessions(
        np.append(0, rng.uniform(0, seconds, count - 1)),
        source=[f"10.0.9.{1 + index % host_count}" for index in range(count)],
        target=[f"192.0.2.{number}" for number in rng.integers(1, 30, count)],
    )


def list_addresses(prefix, count):
    return [f"{prefix}.{index // 250}.{1 + index % 250}" for index in range(count)]


def find_detections(*activities, history=None, **options):
    activity = Activity.concatenate(activities)
    return analyse_activity(activity, history, SiteOptions(**options)).detections


def find_alerts(*activities, **arguments):
    """Return the medium and high detections."""
    return [found for found in find_detections(*activities, **arguments) if found.severity != "low"]


def get_reason_values(detection):
    return {reason["feature"]: reason["value"] for reason in detection.reasons}
