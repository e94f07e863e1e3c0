"""The batches of events that sensor readers produce."""

from collections import Counter
from dataclasses import dataclass, field

lazy import polars as pl

from picket.training.data.connections import ConnectionBatch, MalformedLine

MAX_LISTED_ERRORS = 100
MAX_MESSAGE_CHARACTERS = 200


@dataclass(slots=True)
class LineErrors:
    """Counts malformed lines, and keeps the first MAX_LISTED_ERRORS in bounded memory."""

    count: int = 0
    _errors: list[MalformedLine] = field(default_factory=list)

    def add_error(self, line_number: int, message: str) -> None:
        """Record one malformed line. Lines may be added in any order."""
        self.count += 1
        self._errors.append(MalformedLine(line_number, message[:MAX_MESSAGE_CHARACTERS]))
        if len(self._errors) > 10 * MAX_LISTED_ERRORS:
            self._errors = self.list_first_errors()

    def list_first_errors(self) -> list[MalformedLine]:
        """Return the errors with the lowest line numbers, in ascending order."""
        return sorted(self._errors, key=lambda error: error.line_number)[:MAX_LISTED_ERRORS]


@dataclass(frozen=True, slots=True)
class EventBatch:
    """The events that a reader parsed from one chunk of its input."""

    connections: ConnectionBatch
    line_errors: LineErrors = field(default_factory=LineErrors)
    """Numbered from the start of the file."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of lines or packets that were valid but not used, by cause."""
    events: pl.DataFrame | None = None
    """Names and login results, with the columns of `get_event_schema`."""
    open_connections: ConnectionBatch | None = None
    """Interim reports of connections that have not ended. They are never scored or counted."""
    deferred_count: int = 0
    """The number of valid records that `flush_events` will yield later, or that add no row."""

    @property
    def record_count(self) -> int:
        """The number of valid records that were used."""
        parts = (self.connections, self.events, self.open_connections)
        return self.deferred_count + sum(len(part) for part in parts if part is not None)

    @property
    def skipped_line_count(self) -> int:
        return self.skipped.total()
