import json
from datetime import timedelta

import pytest
from sqlalchemy import delete, select

from picket.app.db.sensor_tables import SensorCountRow
from picket.app.db.tables import StreamRow, get_utc_now
from picket.app.health import check_health
from picket.training.datasets.zeek_log import generate_zeek_log
from tests.app.alerts.factories import store_zeek_model
from tests.app.ingest.requests import list_alerts, post_batch


def set_batch_ages(database, sensor, ages_minutes):
    """Replace the sensor's history with one batch at each of `ages_minutes` before now."""
    times = [get_utc_now() - timedelta(minutes=age) for age in ages_minutes]
    counts = {"connection_count": 10, "scored_count": 0, "flagged_count": 0}
    with database.begin_write() as session:
        stream = session.scalar(select(StreamRow).filter_by(sensor=sensor))
        stream.updated_at = max(times)
        session.execute(delete(SensorCountRow).filter_by(stream_id=stream.id))
        session.add_all(
            SensorCountRow(stream_id=stream.id, period=time, **counts) for time in times
        )


@pytest.mark.both_databases
def test_sensors_list_shows_rate_gaps_and_flagged_fraction(database, api, cli):
    store_zeek_model(database)
    log = generate_zeek_log(500, 1)
    for _ in range(2):
        post_batch(api, log, sensor="edge")
    post_batch(api, log, sensor="unscored", model=None)
    gap = {"id": "1", "log": "conn.log", "cause": "deleted", "until": get_utc_now().isoformat()}
    api.post("/ingest/gaps", params={"sensor": "edge"}, json=gap).raise_for_status()
    edge, unscored = json.loads(cli("sensors", "list", "--json").stdout)["sensors"]
    verdicts = api.get("/overview").json()["verdicts"]
    flagged_count = sum(verdict["count"] for verdict in verdicts if verdict["attack"])
    assert (edge["name"], edge["connection_count"], edge["gap_count"]) == ("edge", 500, 1)
    assert (edge["flagged_fraction"], edge["false_alarm_budget"]) == (flagged_count / 500, 0.01)
    assert 50 < edge["connections_per_minute"] <= 100
    assert unscored["model"] is unscored["flagged_fraction"] is None
    assert "1.00%" in cli("sensors", "list").stdout
    assert 'picket_sensor_gaps{model="zeek",sensor="edge"} 1.0' in api.get("/metrics").text


@pytest.mark.both_databases
def test_only_an_overdue_regular_sensor_has_an_alert_until_it_resumes(database, api):
    def list_silent_sensors():
        check_health(database, [], timedelta(minutes=30))
        return sorted(alert["sensor"] for alert in list_alerts(api, label="sensor_silent"))

    ages_by_sensor = {
        "stopped": [31, 36, 41],
        "active": [29, 34, 39],
        "imported": [5000],
        "hourly": [70, 130, 190],
        "hourly-stopped": [190, 250, 310],
    }
    for sensor, ages_minutes in ages_by_sensor.items():
        post_batch(api, generate_zeek_log(10), sensor=sensor, model=None)
        set_batch_ages(database, sensor, ages_minutes)
    assert list_silent_sensors() == list_silent_sensors() == ["hourly-stopped", "stopped"]
    assert 'picket_sensor_silent{model="",sensor="stopped"} 1.0' in api.get("/metrics").text
    post_batch(api, generate_zeek_log(10, 1), sensor="stopped", model=None)
    assert list_silent_sensors() == ["hourly-stopped"]
