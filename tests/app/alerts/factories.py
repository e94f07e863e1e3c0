"""Synthetic alerts, and a small model trained on a synthetic Zeek log."""

from datetime import UTC, datetime, timedelta
from functools import cache

from sqlalchemy import insert

from picket.app.alerts.store import record_masquerade_alert
from picket.app.db.tables import AlertRow, EvidenceRow
from picket.app.registry.models import store_model
from picket.training.data.addresses import pack_address
from picket.training.data.detections import Detection, HostCount
lazy from picket.training.connections.options import TrainingOptions
lazy from picket.training.connections.training import train_connection_model
lazy from picket.training.data.sources import Source
lazy from picket.training.datasets.zeek_log import generate_zeek_log
lazy from picket.training.loading.tables import read_training_table

FIRST_SEEN = datetime(2026, 3, 1, tzinfo=UTC)
REASON = {"feature": "count", "value": 511, "detector": "som", "weight": 0.6, "usual": 3}
SWEEP = Detection(
    key="sweep",
    label="host_sweep",
    severity="medium",
    priority=1,
    source="10.0.0.1",
    target=None,
    port=445,
    domain=None,
    count=5,
    first_seen=1000,
    last_seen=2000,
    summary="10.0.0.1 probed 2 hosts",
    reasons=[],
    samples=[],
    sources=[HostCount("10.0.0.1", 5)],
    targets=[HostCount("10.0.0.2", 3), HostCount("10.0.0.3", 2)],
    timeline=[5],
    is_suppressed=False,
)


def add_alerts(session, count, **columns):
    """Insert open alerts, an hour apart, from 10.0.0.0, 10.0.0.1 and so on. Return their ids."""
    rows = []
    for index in range(count):
        timestamp = FIRST_SEEN + timedelta(hours=index)
        row = {
            **{"kind": "connection", "status": "open", "label": "anomaly", "count": 20},
            **{"severity": ("medium", "high")[index % 2], "summary": "20 connections on port 22"},
            **{"first_seen": timestamp, "last_seen": timestamp, "sensor": "edge", "model": "zeek"},
            **{"source": ".".join(map(str, (10, *index.to_bytes(3)))), "target": "192.0.2.1"},
            **{"version": 1, **columns},
        }
        for side in ("source", "target"):
            row[f"{side}_low"] = row[f"{side}_high"] = row[side] and pack_address(row[side])
        rows.append(row)
    ids = sorted(session.scalars(insert(AlertRow).returning(AlertRow.id), rows))
    evidence = {"reasons": [REASON] * 3, "samples": [{"uid": "C1", "target_port": 22}] * 5}
    session.execute(insert(EvidenceRow), [{"alert_id": alert_id, **evidence} for alert_id in ids])
    return ids


def add_masquerade_alert(database, user):
    with database.begin_write() as session:
        record_masquerade_alert(session, user, version=1, score=2.0, threshold=1.0, reasons=[])


@cache
def _train_zeek_model():
    table, _ = read_training_table([Source.from_bytes("conn.log", generate_zeek_log(4000))])
    return train_connection_model(table, TrainingOptions(synthetic=True))


def store_zeek_model(database):
    with database.begin_write() as session:
        store_model(session, "zeek", _train_zeek_model(), actor="test")
    return _train_zeek_model()
