"""The Apprise sink: a plain-text message for each alert, to a chat service or by mail."""

import logging
import re
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import apprise
import requests

from picket.app.core.escaping import escape_control_characters
from picket.app.schemas.alerts import AlertRead
from picket.app.sinks.base import SendFailure, SendResults, build_alert_link

# Apprise's warnings can quote URLs and responses, which may contain tokens.
logging.getLogger("apprise").propagate = False

SEND_TIMEOUT_SECONDS = 30
MAX_SUMMARY_LENGTH = 400
MAX_FIELD_LENGTH = 100
MARKUP_PATTERN = re.compile(
    r"(?<![a-z0-9])@|@(?=all|channel|everyone|here)|<(?=\S)|\](?=[(\[:])|:(?=//)", re.IGNORECASE
)
"""The characters that begin a mention, tag or link in some chat service."""

_http_failures: ContextVar[list[SendFailure]] = ContextVar("http_failures")
_send_request = requests.Session.send


def _send_and_record_failure(
    session: requests.Session, request: requests.PreparedRequest, **options: Any
) -> requests.Response:
    response = _send_request(session, request, **options)
    if not response.ok and (failures := _http_failures.get(None)) is not None:
        retry_after = response.headers.get("Retry-After")
        failures.append(SendFailure.from_response(response.status_code, retry_after))
    return response


# Apprise exposes neither its responses nor its sessions, so `Retry-After` is visible only here.
requests.Session.send = _send_and_record_failure  # type: ignore[method-assign,assignment]


class AppriseSink:
    """A `Sink` for one Apprise URL. The constructor raises `ValueError` for an invalid `url`."""

    def __init__(self, url: str, console_url: str) -> None:
        service = apprise.Apprise.instantiate(url)
        if service is None:
            raise ValueError("url is not a valid Apprise URL")
        self._notifier = apprise.Apprise(service)
        self._service_name = str(service.service_name)
        self._console_url = console_url

    def send_alerts(self, alerts: Sequence[AlertRead]) -> SendResults:
        for alert in alerts:
            yield self._send_message(alert)

    def _send_message(self, alert: AlertRead) -> SendFailure | None:
        failures = [SendFailure(f"Apprise could not deliver to {self._service_name}")]
        is_urgent = alert.severity == "high"
        with (
            _http_failures.set(failures),
            self._notifier.notify(
                title=f"Picket: {neutralise_markup(alert.label)} ({alert.severity})",
                body=format_message(alert, self._console_url),
                notify_type=apprise.NotifyType.FAILURE if is_urgent else apprise.NotifyType.WARNING,
                body_format=apprise.NotifyFormat.TEXT,
                interpret_escapes=False,
                timeout=SEND_TIMEOUT_SECONDS,
            ) as result,
        ):
            return None if result else failures[-1]


def format_message(alert: AlertRead, console_url: str) -> str:
    """Return the alert's summary, its parties and its link, one to a line."""
    fields = {
        "Source": alert.source,
        "Target": alert.target,
        "Port": alert.port,
        "Domain": alert.domain,
        "User": alert.user,
        "Sensor": alert.sensor,
        "Last seen": f"{alert.last_seen:%F %T} UTC",
    }
    lines = [
        f"{name}: {neutralise_markup(str(value))}"
        for name, value in fields.items()
        if value is not None
    ]
    summary = neutralise_markup(alert.summary, MAX_SUMMARY_LENGTH)
    return "\n".join([summary, *lines, build_alert_link(console_url, alert)])


def neutralise_markup(text: str, max_length: int = MAX_FIELD_LENGTH) -> str:
    """Reduce untrusted `text` to one line, with a zero-width space in each mention, tag and link.

    Apprise escapes text for services that it knows to render markup, but not for all that do.
    """
    line = escape_control_characters(text).replace("\n", r"\n")
    if len(line) > max_length:
        line = f"{line[:max_length]}..."
    return MARKUP_PATTERN.sub("\\g<0>\N{ZERO WIDTH SPACE}", line)
