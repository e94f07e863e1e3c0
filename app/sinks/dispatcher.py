"""Sends one sink's deliveries from the outbox. Each sink has its own dispatcher and thread."""

import threading
import time
from collections import deque
from contextlib import closing

from picket.app.db.database import Database
from picket.app.sinks.base import SendFailure
from picket.app.sinks.configuration import ConfiguredSink
from picket.app.sinks.outbox import Delivery, claim_deliveries, logger, record_delivery_results

CLAIM_BATCH_SIZE = 100
SEND_DEADLINE_SECONDS = 15
"""No delivery starts later than this after the claim, so that all finish within the lease."""
JOIN_TIMEOUT_SECONDS = 0.25
MAX_RETRY_DELAY_SECONDS = 600


class AlertDispatcher:
    """Sends due alerts on a daemon thread, so that a slow sink cannot delay a shutdown."""

    def __init__(
        self,
        database: Database,
        configured_sink: ConfiguredSink,
        *,
        claim_batch_size: int = CLAIM_BATCH_SIZE,
        max_retry_delay_seconds: float = MAX_RETRY_DELAY_SECONDS,
    ) -> None:
        self._database = database
        self._sink_name = configured_sink.name
        self._sink = configured_sink.sink
        self._claim_batch_size = claim_batch_size
        self._max_retry_delay_seconds = max_retry_delay_seconds
        self._sender = threading.Thread()
        self._finished: deque[Delivery] = deque()

    def dispatch_alerts(self) -> None:
        """Record finished deliveries and start the next batch. Call this periodically."""
        # Read first, so that a `Retry-After` from the sender is recorded before the next claim.
        is_sending = self._sender.is_alive()
        self._record_results()
        if is_sending:
            return
        if deliveries := claim_deliveries(self._database, self._sink_name, self._claim_batch_size):
            self._sender = threading.Thread(
                target=self._send_deliveries, args=(deliveries,), daemon=True
            )
            self._sender.start()
            self._sender.join(JOIN_TIMEOUT_SECONDS)
            self._record_results()

    def _send_deliveries(self, deliveries: list[Delivery]) -> None:
        deadline = time.monotonic() + SEND_DEADLINE_SECONDS
        last_failure, is_stopped = None, False
        alerts = [delivery.alert for delivery in deliveries]
        with closing(self._sink.send_alerts(alerts)) as results:
            for delivery in deliveries:
                if not is_stopped and time.monotonic() < deadline:
                    try:
                        failure = next(results)
                        is_stopped = bool(failure and failure.retry_after_seconds)
                    except Exception as error:
                        # The exception's text is omitted because it may contain a URL.
                        failure, is_stopped = SendFailure(type(error).__name__), True
                    delivery.is_delivered, delivery.failure = failure is None, failure
                    last_failure = failure or last_failure
                self._finished.append(delivery)
        if last_failure:
            message = "delivery to sink %s failed and will be retried: %s"
            logger.warning(message, self._sink_name, last_failure.message)

    def _record_results(self) -> None:
        if finished := self._finished.copy():
            with self._database.begin_write() as session:
                record_delivery_results(
                    session, self._sink_name, finished, self._max_retry_delay_seconds
                )
            for _ in finished:
                self._finished.popleft()
