"""The interface that every sink implements."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Protocol, Self

from picket.app.schemas.alerts import AlertRead

MAX_RETRY_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class SendFailure:
    """Why a sink did not accept an alert. `message` is stored and logged, so it has no secrets."""

    message: str
    retry_after_seconds: float = 0

    @classmethod
    def from_response(cls, status: int, retry_after: str | None) -> Self:
        """Describe an HTTP error response, given the value of its `Retry-After` header."""
        return cls(f"the receiver returned status {status}", parse_retry_after(retry_after or ""))


type SendResults = Generator[SendFailure | None]


class Sink(Protocol):
    """A destination for alerts."""

    def send_alerts(self, alerts: Sequence[AlertRead]) -> SendResults:
        """Send each alert in turn, and yield None or its failure. The caller may stop early."""


def parse_retry_after(value: str) -> float:
    """Convert seconds or an HTTP date to a delay in seconds. An invalid value gives 0."""
    seconds = 0.0
    try:
        seconds = float(value)
    except ValueError:
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(value)
            seconds = (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0


def build_alert_link(console_url: str, alert: AlertRead) -> str:
    """Return the URL of the alert's page. The test alert has id 0, and links to the list."""
    return f"{console_url.rstrip('/')}/#/alerts" + (f"/{alert.id}" if alert.id else "")


def build_delivery_id(alert: AlertRead) -> str:
    """Return an id that is the same for every retry, so that a receiver can drop duplicates."""
    return f"{alert.id}-{alert.severity}"
