import pytest
from sqlalchemy import select, update

from picket.app.alerts.store import AlertOrigin, upsert_alerts
from picket.app.db.tables import AlertRow, StreamRow, get_utc_now


@pytest.fixture
def store_detections(database):
    """Return a function that stores one analysis, and returns each (id, status, is_notified)."""
    with database.begin_write() as session:
        stream = StreamRow(sensor="edge", model="", batches=0, updated_at=get_utc_now(), state=b"")
        session.add(stream)
    origin = AlertOrigin("connection", stream_id=stream.id, sensor="edge")

    def store_analysis(*detections, expired_until=None):
        with database.begin_write() as session:
            upsert_alerts(session, origin, detections, expired_until)
            query = select(AlertRow.id, AlertRow.status, AlertRow.notify_at.is_not(None))
            states = session.execute(query.order_by(AlertRow.id)).all()
            session.execute(update(AlertRow).values(notify_at=None))
        return states

    return store_analysis
