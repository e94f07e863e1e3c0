"""Structured logging: one JSON object per line, on stderr."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

current_request_id: ContextVar[str | None] = ContextVar("current_request", default=None)


class JsonFormatter(logging.Formatter):
    """Formats a record as JSON, including the request id and `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": format_timestamp(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().strip(),
        }
        if request_id := current_request_id.get():
            entry["request_id"] = request_id
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


def format_timestamp(epoch_seconds: float) -> str:
    """Return the time in ISO 8601 format, in UTC with milliseconds."""
    return datetime.fromtimestamp(epoch_seconds, UTC).isoformat(timespec="milliseconds")


def configure_logging() -> None:
    """Log INFO and above from Picket and uvicorn, and WARNING and above from other libraries."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    # Below WARNING, libraries log URLs, which may contain secrets.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for name in ("app", "picket", "uvicorn"):
        logging.getLogger(name).setLevel(logging.INFO)
