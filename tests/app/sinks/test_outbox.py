import hashlib
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta
from email.utils import format_datetime

import pytest
from sqlalchemy import func, select, update

from picket.app.core.settings import load_settings
from picket.app.db.sink_tables import DeliveryRow, SinkRow
from picket.app.db.tables import AlertRow, get_utc_now
from picket.app.health import check_health
from picket.app.runtime import Runtime
from picket.app.schemas.alerts import AlertRead
from picket.app.sinks.base import parse_retry_after
from picket.app.sinks.configuration import ConfiguredSink
from picket.app.sinks.dispatcher import AlertDispatcher
from picket.app.sinks.http import HttpSink
from picket.app.sinks.outbox import delete_expired_deliveries, queue_deliveries
from picket.training.core.errors import InputError
from tests.app.alerts.factories import add_alerts, add_masquerade_alert
from tests.app.sinks.receivers import HttpHandler, list_delivery_ids, run_receiver
from tests.processes import run_server, wait_until

SECRET = "a shared secret"


@pytest.fixture
def webhook(receiver, monkeypatch):
    monkeypatch.setenv("PICKET_WEBHOOK_URL", receiver.url)
    monkeypatch.setenv("PICKET_WEBHOOK_SECRET", SECRET)


def count_pending(database):
    with database.begin_read() as session:
        alert_count = session.scalar(select(func.count(AlertRow.notify_at)))
        return alert_count + session.scalar(select(func.count(DeliveryRow.sink)))


def create_dispatcher(database, receiver, **limits):
    """Return a function that runs the periodic tasks of one sink once."""
    sink = ConfiguredSink("webhook", HttpSink(receiver.url, secret=SECRET))
    dispatcher = AlertDispatcher(database, sink, **limits)

    def dispatch_alerts():
        queue_deliveries(database, [sink])
        dispatcher.dispatch_alerts()

    return dispatch_alerts


def drain_outbox(database, dispatch_alerts):
    wait_until(lambda: dispatch_alerts() or not count_pending(database), 60)


def expire_leases(database):
    with database.begin_write() as session:
        session.execute(update(DeliveryRow).values(due_at=get_utc_now()))


def test_a_server_posts_a_signed_alert(database, receiver, webhook, api):
    add_masquerade_alert(database, "alice")
    [post] = wait_until(lambda: receiver.posts, 60)
    headers, body = post.headers, post.body
    message = headers["Picket-Timestamp"].encode() + b"." + body
    expected = hmac.new(SECRET.encode(), message, hashlib.sha256).hexdigest()
    assert headers["Picket-Signature"] == f"sha256={expected}"
    assert json.loads(body) == api.get("/alerts/1").json()


def test_failures_and_redirects_are_retried_and_the_url_is_not_logged(database, receiver, caplog):
    caplog.set_level("INFO")
    receiver.statuses += [500, 307]
    add_masquerade_alert(database, "alice")
    drain_outbox(database, create_dispatcher(database, receiver, max_retry_delay_seconds=0))
    assert list_delivery_ids(receiver) == ["1-medium"] * 3
    assert "status 500" in caplog.text
    assert "t0ken" not in caplog.text


@pytest.mark.both_databases
def test_several_workers_send_each_alert_once(database, receiver):
    with database.begin_write() as session:
        add_alerts(session, 20, notify_at=get_utc_now())
    dispatchers = [create_dispatcher(database, receiver, claim_batch_size=3) for _ in range(3)]
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(drain_outbox, [database] * 3, dispatchers))
    assert len(list_delivery_ids(receiver)) == len(set(list_delivery_ids(receiver))) == 20


@pytest.mark.both_databases
def test_an_alert_that_escalates_during_its_delivery_is_sent_again(database, receiver):
    receiver.may_respond.clear()
    add_masquerade_alert(database, "alice")
    dispatch_alerts = create_dispatcher(database, receiver)
    dispatch_alerts()  # Returns before the receiver responds.
    wait_until(lambda: receiver.posts, 60)
    add_masquerade_alert(database, "alice")
    add_masquerade_alert(database, "alice")
    dispatch_alerts()
    receiver.may_respond.set()
    drain_outbox(database, dispatch_alerts)
    assert list_delivery_ids(receiver) == ["1-medium", "1-high"]


def test_alerts_of_a_stopped_dispatcher_are_sent_after_its_lease_expires(database, receiver):
    receiver.may_respond.clear()
    receiver.statuses.append(500)
    add_masquerade_alert(database, "alice")
    create_dispatcher(database, receiver)()
    wait_until(lambda: receiver.posts, 60)
    receiver.may_respond.set()
    with database.begin_read() as session:
        assert session.scalar(select(DeliveryRow.due_at)) > get_utc_now()
    expire_leases(database)
    wait_until(lambda: not receiver.statuses, 60)
    drain_outbox(database, create_dispatcher(database, receiver))
    assert list_delivery_ids(receiver) == ["1-medium"] * 2


def test_old_and_suppressed_alerts_are_not_sent(database, receiver, cli):
    with database.begin_write() as session:
        add_alerts(
            session, 1, notify_at=get_utc_now(), updated_at=get_utc_now() - timedelta(days=2)
        )
    add_masquerade_alert(database, "alice")
    cli("alerts", "suppress", "--user", "alice")
    add_masquerade_alert(database, "alice")
    drain_outbox(database, create_dispatcher(database, receiver))
    assert receiver.posts == []


def test_a_url_without_a_secret_is_rejected(database_url, webhook, monkeypatch):
    monkeypatch.delenv("PICKET_WEBHOOK_SECRET")
    runtime = Runtime(load_settings())
    with (
        closing(runtime.database),
        pytest.raises(InputError) as raised,
        runtime.run_background_tasks(),
    ):
        pass
    assert raised.value.code == "missing_webhook_secret"


def test_the_timeout_covers_a_response_that_arrives_slowly(database, api):
    class SlowHandler(HttpHandler):
        def do_POST(self):
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 204 No Content\r\n")
                for _ in range(40):
                    self.wfile.write(b"Padding: 1\r\n")
                    time.sleep(0.1)
                self.wfile.write(b"\r\n")

    add_masquerade_alert(database, "alice")
    alert = AlertRead.model_validate(api.get("/alerts/1").json())
    with run_receiver(SlowHandler) as server:
        [failure] = HttpSink(server.url, timeout_seconds=1).send_alerts([alert])
    assert "1 seconds" in failure.message


@pytest.mark.both_databases
def test_retry_after_pauses_every_delivery_to_the_sink(database, receiver):
    receiver.statuses.append(429)
    with database.begin_write() as session:
        add_alerts(session, 3, notify_at=get_utc_now())
    drain_outbox(database, create_dispatcher(database, receiver, max_retry_delay_seconds=0))
    assert sorted(list_delivery_ids(receiver)) == ["1-medium", "1-medium", "2-high", "3-medium"]
    assert receiver.posts[1].received_at - receiver.posts[0].received_at >= 2


def test_retry_after_is_seconds_or_a_date_and_is_bounded():
    date = format_datetime(get_utc_now() + timedelta(seconds=100), usegmt=True)
    assert 90 < parse_retry_after(date) <= 100
    values = ["7", "", "soon", "-1", "nan", "inf", "Wed, 21 Oct 2015 07:28:00 GMT"]
    assert list(map(parse_retry_after, values)) == [7, 0, 0, 0, 0, 3600, 0]


def test_a_queued_delivery_is_cancelled_by_suppression_or_expires(database, receiver, cli):
    add_masquerade_alert(database, "alice")
    queue_deliveries(database, [ConfiguredSink(name, None) for name in ("webhook", "removed")])
    cli("alerts", "suppress", "--user", "alice")
    create_dispatcher(database, receiver)()
    delete_expired_deliveries(database)
    assert (receiver.posts, count_pending(database)) == ([], 1)
    with database.begin_write() as session:
        session.execute(update(DeliveryRow).values(queued_at=get_utc_now() - timedelta(days=8)))
    delete_expired_deliveries(database)
    assert count_pending(database) == 0


def test_a_blocked_sink_delays_no_other_and_sigkill_loses_no_delivery(
    database, receiver, write_sinks_file
):
    with run_receiver() as blocked_receiver:
        blocked_receiver.may_respond.clear()
        write_sinks_file(
            f'blocked = {{type = "http", url = "{blocked_receiver.url}"}}\n'
            f'urgent = {{type = "http", url = "{receiver.url}", min_severity = "high"}}'
        )
        with run_server("serve", "--no-job-worker") as server:
            with database.begin_write() as session:
                add_alerts(session, 20, notify_at=get_utc_now())
            wait_until(lambda: len(receiver.posts) == 10 and blocked_receiver.posts, 60)
            assert len(blocked_receiver.posts) == 1
            server.process.kill()
            server.process.wait()
        blocked_receiver.posts.clear()
        blocked_receiver.may_respond.set()
        expire_leases(database)
        with Runtime(load_settings()).run_background_tasks():
            wait_until(lambda: not count_pending(database), 60)
    assert len(set(list_delivery_ids(blocked_receiver))) == 20
    assert set(list_delivery_ids(receiver)) == {f"{number}-high" for number in range(2, 21, 2)}


@pytest.mark.both_databases
def test_a_failing_sink_raises_one_alert_until_it_recovers(database, receiver, api):
    def list_health_alerts():
        check_health(database, ["webhook"], timedelta(hours=1))
        return api.get("/alerts", params={"kind": "health"}).json()["alerts"]

    def get_metrics():
        dispatch_alerts()
        return api.get("/metrics").text

    api.app.runtime.sink_names = ["webhook"]
    receiver.statuses += [500] * 1000
    add_masquerade_alert(database, "alice")
    dispatch_alerts = create_dispatcher(database, receiver, max_retry_delay_seconds=0)
    wait_until(lambda: 'picket_sink_up{sink="webhook"} 0.0' in get_metrics(), 60)
    assert 'picket_sink_pending{sink="webhook"} 1.0' in get_metrics()
    assert 'picket_alerts{severity="medium",status="open"} 1.0' in get_metrics()
    assert list_health_alerts() == []
    with database.begin_write() as session:
        session.execute(update(SinkRow).values(failing_since=get_utc_now() - timedelta(minutes=6)))
    [alert] = list_health_alerts()
    assert alert["label"] == "sink_failing"
    assert "status 500" in alert["summary"]
    assert list_health_alerts() == [alert]
    receiver.statuses.clear()
    drain_outbox(database, dispatch_alerts)
    assert list_health_alerts() == []
