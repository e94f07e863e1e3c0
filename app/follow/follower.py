"""Reads a log in batches across rotation, truncation and restarts, and reports what was lost."""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from picket.app.follow.files import (
    MAX_LINE_BYTES,
    LogFile,
    RotatingLog,
    compute_digest,
    get_file_id,
    get_file_signature,
    is_recently_changed,
)
from picket.app.follow.state import FilePosition, FollowState, LogKind, StateFile, UnreadFile
from picket.training.commands.auditd import is_audit_record
from picket.training.core.errors import InputError
from picket.training.data.sources import READ_ERRORS
from picket.training.sensors.readers import detect_log_format

BATCH_BYTES = 900_000
"""Extended to a line end, a batch stays below the 1 MB body limit of common proxies."""
MAX_TRACKED_FILES = 100
"""Bounds the state file, which is rewritten for every batch."""
DISCOVERY_INTERVAL_SECONDS = 300
"""Other directories can be large, so they are searched only at this interval and on rotation."""
ARCHIVE_HINT = "If it is rotated to another directory, add --archive to send the missing lines."


@dataclass(frozen=True)
class LogBatch:
    """Consecutive lines of the file at `path`. `id` is their idempotency key."""

    id: str
    lines: bytes
    path: Path
    preceding_line_count: int


@dataclass(frozen=True)
class LogGap:
    """Lines of the log at `path` that cannot be read. `id` is the report's idempotency key."""

    id: str
    path: Path
    cause: str
    since: datetime | None


class LogFollower:
    """Yields the unshipped lines of `log` in batches of about `batch_bytes`.

    After `iter_updates` is exhausted, `is_at_end` is false if the active file's last line is
    incomplete.
    """

    def __init__(
        self,
        log: RotatingLog,
        state_file: StateFile,
        batch_bytes: int = BATCH_BYTES,
        max_tracked_files: int = MAX_TRACKED_FILES,
    ) -> None:
        self.log = log
        self.is_at_end = True
        self._state_file = state_file
        self._batch_bytes = batch_bytes
        self._max_tracked_files = max_tracked_files
        self._searched_file_key: str | int | None = None
        self._next_discovery_time = 0.0
        self._has_checked_numbering = False
        self.state = state_file.load_state() or self._create_initial_state()
        self.state.evict_positions(max_tracked_files)
        if not self.state.min_mtime_ns:
            self.state.min_mtime_ns = state_file.get_mtime_ns()
            self._save_state()

    def iter_updates(self, min_bytes: int = 0) -> Iterator[LogBatch | LogGap]:
        """Yield the unshipped batches and gaps in order. Advancing the iterator acknowledges one.

        The active file is not read until it has at least `min_bytes` of unshipped content.
        """
        active_file = self.log.open_active_file()
        fingerprint = active_file.compute_fingerprint() if active_file else None
        # If the file has no fingerprint, only its mtime shows that it was written and truncated.
        file_key = fingerprint or (active_file.get_stat().st_mtime_ns if active_file else None)
        if file_key != self._searched_file_key or time.monotonic() > self._next_discovery_time:
            yield from self._discover_files(fingerprint)
            self._searched_file_key = file_key
            self._next_discovery_time = time.monotonic() + DISCOVERY_INTERVAL_SECONDS
        # Only at the start: a running follower opens each file, and may observe a partial rotation.
        if not self._has_checked_numbering:
            yield from self._report_numbering_gaps()
            self._has_checked_numbering = True
        yield from self._track_unread_file(active_file, fingerprint)
        for path, stat in self.log.list_rotated_files(self.state.min_mtime_ns):
            yield from self._read_rotated_file(path, stat, fingerprint)
        if active_file and fingerprint:
            yield from self._handle_truncation(active_file, fingerprint)
            position = self.state.positions.get(fingerprint)
            if not position or active_file.get_stat().st_size - position.offset >= min_bytes:
                self.is_at_end = yield from self._read_file(active_file, fingerprint, False)
            if position and self.state.latest_fingerprint != fingerprint:
                self.state.latest_fingerprint = fingerprint
                self._save_state()

    def _create_initial_state(self) -> FollowState:
        """Save and return a state that ignores the files rotated before the first run.

        `min_mtime_ns` is not sufficient, because compressing a file can update its mtime.
        """
        active_file = self.log.open_active_file()
        active_fingerprint = active_file and active_file.compute_fingerprint()
        state = FollowState()
        for path, _ in self.log.list_rotated_files(0)[-self._max_tracked_files :]:
            with suppress(*READ_ERRORS), closing(LogFile(path)) as file:
                fingerprint = (
                    file.compute_fingerprint() if self.log.has_rotated_name(path) else None
                )
                if fingerprint and fingerprint != active_fingerprint:
                    state.positions[fingerprint] = FilePosition(ignored=True)
        self._state_file.save_state(state)
        return state

    def _discover_files(self, active_fingerprint: str | None) -> Iterator[LogGap]:
        """Locate the rotated files, and report a gap if the most recently read one is missing."""
        state, latest = self.state, self.state.latest_fingerprint
        unfinished = {key for key, position in state.positions.items() if not position.is_finished}
        has_rotated = latest is None or latest != active_fingerprint
        fingerprints = {key for key in (*unfinished, latest) if key and key != active_fingerprint}
        mtimes = self.log.discover_files(fingerprints, state.min_mtime_ns, has_rotated=has_rotated)
        # A file with a later mtime than an unfinished file must be read, so lower `min_mtime_ns`.
        for fingerprint in unfinished & mtimes.keys():
            state.min_mtime_ns = min(state.min_mtime_ns, mtimes[fingerprint] + 1)
        open_fingerprints = {file.compute_fingerprint() for file in self.log.open_files.values()}
        if has_rotated and latest in unfinished - mtimes.keys() - open_fingerprints:
            cause = f"The log was truncated, or rotated to an unknown location. {ARCHIVE_HINT}"
            yield self._build_gap(f"{latest}-missing", cause)
            state.latest_fingerprint = None
            self._save_state()

    def _report_numbering_gaps(self) -> Iterator[LogGap]:
        """Report the numbers that are missing among the files rotated since the checkpoint."""
        state, gaps = self.state, []
        for path, stat in self.log.list_files_before_missing_numbers():
            fingerprint = None
            with suppress(*READ_ERRORS), closing(LogFile(path)) as file:
                fingerprint = file.compute_fingerprint()
            gap_id = f"{fingerprint or stat.st_mtime_ns}-successor-missing"
            is_reported = gap_id in state.numbering_gap_ids
            if not is_reported and self._has_unshipped_successor(fingerprint, stat.st_mtime_ns):
                cause = f"The file that was rotated after {path} is missing. {ARCHIVE_HINT}"
                gaps.append(self._build_gap(gap_id, cause))
        for gap in gaps:
            yield gap
            state.numbering_gap_ids = [*state.numbering_gap_ids, gap.id][-self._max_tracked_files :]
            self._save_state()

    def _has_unshipped_successor(self, fingerprint: str | None, mtime_ns: int) -> bool:
        """Return whether a rotated file is the one at the checkpoint, or a later one."""
        state = self.state
        if fingerprint in state.positions:
            return fingerprint == state.latest_fingerprint
        if state.unread_file and mtime_ns >= state.unread_file.mtime_ns:
            return True
        return mtime_ns >= (state.min_mtime_ns if fingerprint else self._state_file.get_mtime_ns())

    def _track_unread_file(self, file: LogFile | None, fingerprint: str | None) -> Iterator[LogGap]:
        """Track an active file with no shipped lines, and report a gap if it disappears."""
        previous, current = self.state.unread_file, None
        header = file.read_header() if file else b""
        inode = file.get_stat().st_ino if file else None
        if previous:
            header_digest = compute_digest(header[: previous.header_size])
            is_same_file = (inode, header_digest) == (previous.inode, previous.header_digest)
            if not (is_same_file or self.log.has_rotated_file_since(previous.mtime_ns)):
                cause = f"The log was rotated to an unknown location while unread. {ARCHIVE_HINT}"
                yield self._build_gap(f"{previous.inode}-{previous.mtime_ns}-missing", cause)
        if file and fingerprint not in self.state.positions:
            stat = file.get_stat()
            current = UnreadFile(stat.st_ino, len(header), compute_digest(header), stat.st_mtime_ns)
        if current != previous:
            self.state.unread_file = current
            self._save_state()

    def _read_rotated_file(
        self, path: Path, stat: os.stat_result, active_fingerprint: str | None
    ) -> Iterator[LogBatch | LogGap]:
        """Yield the unshipped batches of a rotated file, or a gap if the file is unreadable."""
        positions, signature = self.state.positions, get_file_signature(stat)
        open_file = self.log.open_files.get(get_file_id(stat))
        belongs_to_log = self.log.has_rotated_name(path)
        fingerprint = None
        try:
            with nullcontext(open_file) if open_file else closing(LogFile(path)) as file:
                if get_file_id(file.get_stat()) != get_file_id(stat):
                    return  # The files were rotated again; the next poll lists them again.
                fingerprint = file.compute_fingerprint()
                position = positions.get(fingerprint or "")
                if belongs_to_log and not position and file.is_binary():
                    raise OSError("the compression format is not gzip, bzip2, xz or zstd")
                needs_reading = position.signature != signature if position else belongs_to_log
                if fingerprint and needs_reading:
                    # The writer may append to this file until it has started a new one.
                    is_complete = active_fingerprint not in (None, fingerprint)
                    if not (yield from self._read_file(file, fingerprint, is_complete)):
                        return
                    if fingerprint != active_fingerprint and fingerprint in positions:
                        positions[fingerprint].signature = signature
                        self._save_state()
        except FileNotFoundError:
            return
        except READ_ERRORS as error:
            if isinstance(error, EOFError) and is_recently_changed(stat.st_mtime):
                return  # The file is probably still being compressed.
            position = positions.get(fingerprint or "")
            if belongs_to_log and not (position and position.is_finished):
                cause = f"The rotated file {path} cannot be read: {error}."
                yield LogGap("{}-{}-unreadable".format(*signature), self.log.path, cause, None)
        self.log.mark_finished(stat)

    def _read_file(
        self, file: LogFile, fingerprint: str, is_complete: bool
    ) -> Generator[LogBatch, None, bool]:
        """Yield the file's unshipped batches, and return whether no unread bytes remain.

        An unterminated last line is included only if `is_complete`: the file will not grow.
        """
        position = self.state.positions.get(fingerprint) or FilePosition()
        while not position.ignored:
            pending_end = position.pending_end_offset
            size = pending_end - position.offset if pending_end else self._batch_bytes
            data = file.read_chunk(position.offset, size)
            if file.compute_fingerprint() != fingerprint:
                # The file was truncated and rewritten during the read.
                return False
            lines = data[:size] if pending_end else self._trim_partial_line(data, is_complete)
            if not lines or (pending_end and len(lines) < size and not is_complete):
                return not data
            self.state.kind = self._detect_log_kind(file)
            position.pending_end_offset = end_offset = position.offset + len(lines)
            position.signature = None
            self.state.positions[fingerprint] = position
            self.state.latest_fingerprint = fingerprint
            if file is self.log.active_file:
                self.state.unread_file = None
            self.state.evict_positions(self._max_tracked_files)
            self._save_state()
            batch_id = f"{fingerprint}-{position.offset}-{end_offset}"
            # A writer that keeps its offset after truncation leaves leading null bytes.
            yield LogBatch(batch_id, lines.lstrip(b"\0"), file.path, position.line_count)
            position.offset, position.pending_end_offset = end_offset, None
            position.line_count += lines.count(b"\n")
            self._save_state()
        return True

    def _trim_partial_line(self, data: bytes, is_complete: bool) -> bytes:
        """Remove an unterminated last line, unless `is_complete` or one line fills `data`."""
        end = data.rfind(b"\n") + 1
        is_oversized_line = not end and len(data) >= self._batch_bytes + MAX_LINE_BYTES
        return data if is_complete or is_oversized_line else data[:end]

    def _handle_truncation(self, file: LogFile, fingerprint: str) -> Iterator[LogGap]:
        """Resume at the new end of a file that was truncated but kept its first record."""
        position = self.state.positions.get(fingerprint)
        size = file.get_stat().st_size
        if position is None or size >= (position.pending_end_offset or position.offset):
            return
        if file.compute_fingerprint() == fingerprint:
            gap_id = f"{fingerprint}-{position.offset}-truncated"
            yield self._build_gap(gap_id, f"The log was truncated to {size:,} bytes.")
            position.offset, position.pending_end_offset = min(position.offset, size), None
            self._save_state()

    def _detect_log_kind(self, file: LogFile) -> LogKind:
        """Classify `file`. An unrecognised log is rejected, because it could contain secrets."""
        head = file.read_head()
        if detect_log_format(head) in ("zeek", "suricata"):
            return "connections"
        if is_audit_record(head):
            return "audit"
        if self.state.kind and not file.is_binary():
            return self.state.kind
        raise InputError(
            f"{file.path} is not a Zeek log, a Suricata EVE log or an audit log",
            code="unknown_log_format",
        )

    def _build_gap(self, gap_id: str, cause: str) -> LogGap:
        """Return a gap that began at the last checkpoint."""
        since = datetime.fromtimestamp(self._state_file.get_mtime_ns() / 1e9, UTC)
        return LogGap(gap_id, self.log.path, cause, since)

    def _save_state(self) -> None:
        self._state_file.save_state(self.state)
