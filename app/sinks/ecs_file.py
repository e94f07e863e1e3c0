"""The file sink: one line of JSON in Elastic Common Schema (ECS) for each alert."""

import fcntl
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from picket.app.schemas.alerts import AlertRead
from picket.app.sinks.base import SendFailure, SendResults, build_alert_link, build_delivery_id
from picket.training.data.addresses import pack_address

ECS_VERSION = "8.17.0"
FILE_MODE = 0o640
PICKET_FIELDS = ("id", "kind", "status", "severity", "count", "model", "version")
ECS_SEVERITIES = {"low": 21, "medium": 47, "high": 73}
"""The numbers that Elastic Security assigns to these severities."""


class EcsFileSink:
    """A `Sink` that appends to `path`. It reopens the file for each alert, to allow rotation."""

    def __init__(self, path: Path, console_url: str) -> None:
        self._path = path
        self._console_url = console_url

    def send_alerts(self, alerts: Sequence[AlertRead]) -> SendResults:
        for alert in alerts:
            try:
                self._append_line(json.dumps(build_ecs_document(alert, self._console_url)))
            except OSError as error:
                yield SendFailure(f"cannot append to the file: {error.strerror}")
            else:
                yield None

    def _append_line(self, line: str) -> None:
        with open(self._path, "a+b", opener=partial(os.open, mode=FILE_MODE)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            # A crash or a full disk may have left an incomplete line.
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")
            file.write(f"{line}\n".encode())
            file.flush()
            os.fsync(file.fileno())


def build_ecs_document(alert: AlertRead, console_url: str) -> dict[str, Any]:
    """Map an alert to ECS fields. Those with no ECS equivalent are under `picket`."""
    values = alert.model_dump(mode="json")
    hosts = (host.address for host in (*alert.top_sources, *alert.top_targets))
    addresses = [
        address
        for address in dict.fromkeys((alert.source, alert.target, *hosts))
        if address and pack_address(address)
    ]
    field_sets: dict[str, dict[str, Any]] = {
        "ecs": {"version": ECS_VERSION},
        "event": {
            "kind": "alert",
            "category": ["intrusion_detection"],
            "type": ["info"],
            "module": "picket",
            "dataset": "picket.alert",
            "id": build_delivery_id(alert),
            "severity": ECS_SEVERITIES[alert.severity],
            "start": values["first_seen"],
            "end": values["last_seen"],
            "created": values["created_at"],
            "url": build_alert_link(console_url, alert),
        },
        "rule": {"name": alert.label},
        "observer": {"product": "Picket", "type": "ids", "name": alert.sensor},
        "source": {
            "address": alert.source,
            "ip": alert.source if alert.source in addresses else None,
        },
        "destination": {
            "address": alert.target,
            "ip": alert.target if alert.target in addresses else None,
            "port": alert.port,
            "domain": alert.domain,
        },
        "user": {"name": alert.user},
        "related": {"ip": addresses or None},
        # The values in reasons and samples vary in type, which an index mapping would reject.
        "picket": {
            **{name: values[name] for name in PICKET_FIELDS},
            "reasons": [reason["text"] for reason in alert.reasons if reason.get("text")],
        },
    }
    document = {"@timestamp": values["last_seen"], "message": alert.summary}
    for name, field_set in field_sets.items():
        if present := {key: value for key, value in field_set.items() if value is not None}:
            document[name] = present
    return document
