"""The checkpoint that lets `picket follow` resume a log, and the file that stores it."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from picket.app.core.files import write_file_atomically
from picket.app.follow.files import list_path_aliases
from picket.training.commands.auditd import AuditState
from picket.training.core.errors import InputError, PicketError
from picket.training.core.stored import declare_stored_keys, decode_stored, encode_stored

LogKind = Literal["connections", "audit"]


@declare_stored_keys(
    "offset", "ignored", "signature", line_count="lines", pending_end_offset="sending"
)
@dataclass
class FilePosition:
    """The number of bytes and lines of one file that the server has acknowledged."""

    offset: int = 0
    line_count: int = 0
    pending_end_offset: int | None = None
    """The end of the unacknowledged batch, which is resent unchanged under the same id."""
    ignored: bool = False
    """Whether the file was rotated before the log was first followed."""
    signature: tuple[int, int] | None = None
    """The rotated file's size and modification time when it was last read to its end."""

    @property
    def is_finished(self) -> bool:
        return self.ignored or self.signature is not None


@declare_stored_keys("inode", "header_size", "header_digest", "mtime_ns")
@dataclass(frozen=True)
class UnreadFile:
    """Identifies an active file with no shipped lines. It may have no fingerprint yet."""

    inode: int
    header_size: int
    header_digest: str
    mtime_ns: int


@declare_stored_keys(
    "kind",
    "positions",
    "header",
    "audit",
    "min_mtime_ns",
    "unread_file",
    "numbering_gap_ids",
    latest_fingerprint="latest",
)
@dataclass
class FollowState:
    """The checkpoint of one log. It contains no log records and no command arguments."""

    kind: LogKind | None = None
    positions: dict[str, FilePosition] = field(default_factory=dict)
    """Keyed by file fingerprint, oldest first."""
    latest_fingerprint: str | None = None
    """The fingerprint of the most recently read file."""
    header: str = ""
    """The Zeek header lines that apply at the end of the most recent batch."""
    audit: AuditState = field(default_factory=AuditState)
    min_mtime_ns: int = 0
    """Rotated files last modified before this time predate the first run, or were shipped."""
    unread_file: UnreadFile | None = None
    numbering_gap_ids: list[str] = field(default_factory=list)
    """The reported gaps in the rotated files' numbers, which remain visible after a restart."""

    def evict_positions(self, max_count: int) -> None:
        """Keep the newest `max_count` positions, and raise `min_mtime_ns` past evicted files."""
        while len(self.positions) > max_count:
            if signature := self.positions.pop(next(iter(self.positions))).signature:
                self.min_mtime_ns = max(self.min_mtime_ns, signature[1] + 1)


class StateFile:
    """The JSON file in `directory` that stores the `FollowState` of the log at `log_path`."""

    def __init__(self, directory: Path, log_path: Path) -> None:
        self._log_path = log_path
        paths = [
            directory / f"{hashlib.sha256(os.fsencode(alias)).hexdigest()[:16]}.json"
            for alias in list_path_aliases(log_path)
        ]
        self._path = next(filter(Path.exists, paths), paths[0])

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the state, or raise `InputError` if another process has it."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._path.with_suffix(".lock").open("w") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"another process is already following {self._log_path}"
                raise InputError(message, code="already_followed") from None
            yield

    def load_state(self) -> FollowState | None:
        """Return the stored state, or None if the log has not been followed before."""
        if not self._path.exists():
            return None
        try:
            return decode_stored(msgspec.json.decode(self._path.read_bytes()), FollowState)
        except msgspec.DecodeError as error:
            raise InputError(
                f"state file {self._path} is damaged ({error}); delete it to ship "
                f"{self._log_path} from the beginning",
                code="damaged_state_file",
            ) from None

    def save_state(self, state: FollowState) -> None:
        try:
            write_file_atomically(self._path, msgspec.json.encode(encode_stored(state)), fsync=True)
        except OSError as error:
            message = f"cannot write the state file {self._path}: {error}"
            raise PicketError(message, code="state_not_saved") from error

    def get_mtime_ns(self) -> int:
        """Return the time of the last save, from the same clock as the log files' mtimes."""
        return self._path.stat().st_mtime_ns
