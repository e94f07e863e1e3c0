"""Atomic file writes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file with mode 0600, which replaces `path` if the block succeeds."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"directory {path.parent} does not exist")
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory, "staged")
        temporary_path.touch(mode=0o600)
        yield temporary_path
        temporary_path.replace(path)


def write_file_atomically(path: Path, content: bytes, *, fsync: bool = False) -> None:
    """Replace `path` with a file of mode 0600. With `fsync`, the write survives a power failure."""
    with stage_file(path) as temporary_path:
        temporary_path.write_bytes(content)
        if fsync:
            _sync_path(temporary_path)
    if fsync:
        _sync_path(path.parent)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
