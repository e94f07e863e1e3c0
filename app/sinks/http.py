"""The HTTP sink: one JSON POST for each alert, to a webhook or Splunk's HTTP Event Collector."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence

import httpx

from picket.app.schemas.alerts import AlertRead
from picket.app.sinks.base import SendFailure, SendResults, build_alert_link, build_delivery_id

# At INFO, httpx logs every request's URL, and a webhook URL often contains a token.
logging.getLogger("httpx").setLevel(logging.WARNING)

REQUEST_TIMEOUT_SECONDS = 10


def format_json_alert(console_url: str, alert: AlertRead) -> str:
    """Return the alert's JSON with the additional field `link`."""
    return json.dumps(_build_linked_alert(console_url, alert))


def format_splunk_event(console_url: str, alert: AlertRead) -> str:
    """Return the alert in the envelope of Splunk's `/services/collector/event` endpoint."""
    envelope = {
        "time": round(alert.last_seen.timestamp(), 3),
        "source": "picket",
        "sourcetype": "picket:alert",
        "event": _build_linked_alert(console_url, alert),
    }
    return json.dumps(envelope | ({"host": alert.sensor} if alert.sensor else {}))


def _build_linked_alert(console_url: str, alert: AlertRead) -> dict[str, object]:
    return alert.model_dump(mode="json") | {"link": build_alert_link(console_url, alert)}


class HttpSink:
    """A `Sink` that posts JSON, signed if there is a `secret`. Only a 2xx status is a success."""

    def __init__(
        self,
        url: str,
        format_body: Callable[[AlertRead], str] = AlertRead.model_dump_json,
        *,
        headers: Mapping[str, str] | None = None,
        secret: str | None = None,
        timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
    ) -> None:
        self._url = url
        self._format_body = format_body
        self._headers = headers
        self._secret = secret
        self._timeout_seconds = timeout_seconds
        self._ssl_context = httpx.create_ssl_context()

    def send_alerts(self, alerts: Sequence[AlertRead]) -> SendResults:
        # httpx's timeouts apply to each read. Only asyncio can limit the total time of a request.
        with asyncio.Runner() as runner:
            client = httpx.AsyncClient(timeout=None, verify=self._ssl_context)
            try:
                for alert in alerts:
                    yield runner.run(self._post_alert(client, alert))
            finally:
                runner.run(client.aclose())

    async def _post_alert(self, client: httpx.AsyncClient, alert: AlertRead) -> SendFailure | None:
        body = self._format_body(alert).encode()
        headers = self._build_headers(alert, body)
        try:
            # Streaming avoids reading a response body of unknown size.
            async with (
                asyncio.timeout(self._timeout_seconds),
                client.stream("POST", self._url, content=body, headers=headers) as response,
            ):
                if response.is_success:
                    return None
                retry_after = response.headers.get("Retry-After")
                return SendFailure.from_response(response.status_code, retry_after)
        except TimeoutError:
            return SendFailure(f"no response within {self._timeout_seconds:g} seconds")
        except httpx.RequestError as error:
            return SendFailure(f"{type(error).__name__}: {error}")

    def _build_headers(self, alert: AlertRead, body: bytes) -> httpx.Headers:
        headers = httpx.Headers({"Content-Type": "application/json"})
        headers.update(self._headers)
        headers["Picket-Delivery"] = build_delivery_id(alert)
        if self._secret:
            headers["Picket-Timestamp"] = timestamp = str(int(time.time()))
            digest = hmac.digest(self._secret.encode(), f"{timestamp}.".encode() + body, "sha256")
            headers["Picket-Signature"] = f"sha256={digest.hex()}"
        return headers
