from pathlib import Path

import httpx
import pytest

from picket.app.client import Client
from picket.app.errors import ApiError
from picket.app.follow.follower import LogBatch, LogGap
from picket.app.follow.shipper import SMALL_BATCH_BYTES, Shipper, SmallBatchLimiter
from picket.app.follow.state import FollowState

USER = "1000@web1"
AUDIT_LINES = (
    b"type=SYSCALL msg=audit(1700000000.000:1): syscall=59 auid=1000 uid=0\n"
    b'type=EXECVE msg=audit(1700000000.000:1): argc=1 a0="ls"\n'
)


def ship_audit_batch(status, problem):
    """Ship one command to a mock server that responds with `problem`, and return the totals."""
    headers = {"Content-Type": "application/problem+json"}
    transport = httpx.MockTransport(lambda _: httpx.Response(status, json=problem, headers=headers))
    with Client("http://localhost", transport=transport) as client:
        shipper = Shipper(client, "sensor", "default", "web1", flags=False, print_diagnostic=print)
        shipper.ship_update(LogBatch("id", AUDIT_LINES, Path("audit.log"), 0), FollowState("audit"))
    return shipper.totals


@pytest.mark.parametrize(
    ("status", "problem"),
    [
        (404, {"detail": "any text", "code": "user_not_found", "details": {"user": USER}}),
        (403, {"detail": "any text", "code": "user_not_permitted", "details": {"user": USER}}),
        # Servers of earlier releases send no code.
        (404, {"detail": f"no user is named {USER!r}"}),
    ],
)
def test_user_specific_error_skips_the_user(status, problem):
    assert ship_audit_batch(status, problem)["Commands of skipped users"] == 1


@pytest.mark.parametrize(
    ("status", "problem"),
    [
        (403, {"detail": repr(USER), "code": "forbidden", "details": {}}),
        (404, {"detail": "Not Found"}),
        (422, {"detail": "any text", "code": "invalid_input", "details": {"user": USER}}),
    ],
)
def test_other_errors_are_raised(status, problem):
    with pytest.raises(ApiError) as raised:
        ship_audit_batch(status, problem)
    assert raised.value.status == status


def ship_to_mock_server(update, response):
    """Ship one update of a connection log, and return the request that was sent."""
    requests = []
    transport = httpx.MockTransport(lambda request: requests.append(request) or response)
    with Client("http://localhost", transport=transport) as client:
        shipper = Shipper(client, "sensor", None, "web1", flags=False, print_diagnostic=print)
        shipper.ship_update(update, FollowState("connections"))
    return requests[0]


def test_server_without_the_gap_route_does_not_stop_shipping(capsys):
    gap = LogGap("id", Path("conn.log"), "The cause.", None)
    assert ship_to_mock_server(gap, httpx.Response(404)).url.path == "/ingest/gaps"
    assert gap.cause in capsys.readouterr().out


def test_gap_is_retried_after_a_server_error():
    with pytest.raises(ApiError):
        ship_to_mock_server(LogGap("id", Path("conn.log"), "The cause.", None), httpx.Response(503))


def test_steady_low_rate_is_sent_in_under_800_requests_per_day():
    current_time, request_count = 0, 0
    limiter = SmallBatchLimiter(clock=lambda: current_time)
    while (current_time := current_time + 2) < 86_400:
        if limiter.get_min_batch_bytes() == 0:
            limiter.record_batch(119)
            request_count += 1
        assert limiter.get_min_batch_bytes() in (0, SMALL_BATCH_BYTES)
    assert 720 <= request_count <= 780
    current_time += 120
    assert limiter.get_min_batch_bytes() == 0


def test_malformed_audit_lines_are_counted_and_located():
    diagnostics = []
    lines = b'\ntype=SYSCALL msg=audit(1700000000.000:1): sysc\n{"ID":"1700000000.000:2","SYS\n'
    transport = httpx.MockTransport(lambda _: httpx.Response(500))
    with Client("http://localhost", transport=transport) as client:
        shipper = Shipper(client, "sensor", None, "web1", False, diagnostics.append)
        shipper.ship_update(LogBatch("id", lines, Path("audit.log"), 40), FollowState("audit"))
    assert +shipper.totals == {"Malformed lines": 2}
    assert diagnostics == [f"audit.log, line {line}: malformed audit record" for line in (42, 43)]
