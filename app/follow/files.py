"""Finds and reads the files of a rotating log: the active file and the rotated files."""

import glob
import hashlib
import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path

from picket.training.data.sources import OPENERS_BY_MAGIC, READ_ERRORS

HEAD_BYTES = 2**16
MAX_LINE_BYTES = 2**16
ROTATION_GRACE_SECONDS = 60
"""How long after its last change a rotated file may still be written or compressed."""
MAX_SEARCHED_OLD_FILES = 100
ZEEK_LOG_NAMES = ("conn", "dns", "ssl", "http", "ssh", "open_conn", "conn_long")

_FIRST_RECORD = re.compile(rb"^(?!(?:\xef\xbb\xbf)?(?:#|ts\t))[^\r\n].*\n", re.MULTILINE)
_FIRST_NON_COMMENT = re.compile(rb"^[^#]", re.MULTILINE)
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1c\x1f]")
_DATE_GLOB = "????-??-??"
_COMPRESSION_SUFFIX = r"\.(gz|bz2|xz|zstd?|lz4|lzo|lzma|Z|zip|br|7z|gpg)"
"""Includes unsupported formats, so that such a file is reported as a gap and not ignored."""

type FileId = tuple[int, int]
"""A device number and an inode number."""


class LogFile:
    """An open log file, plain or compressed. Offsets refer to the decompressed content."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._decompressor = None
        self._decompressed_head = b""
        prefix = os.pread(self._file.fileno(), 8, 0)
        for magic, open_decompressor in OPENERS_BY_MAGIC.items():
            if prefix.startswith(magic):
                self._decompressor = open_decompressor(self._file)

    def close(self) -> None:
        self._file.close()

    def get_stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read_head(self) -> bytes:
        """Return the first `HEAD_BYTES` of the content."""
        if self._decompressor is None:
            return os.pread(self._file.fileno(), HEAD_BYTES, 0)
        # Cached, because seeking backwards restarts decompression.
        self._decompressed_head = self._decompressed_head or self.read_chunk(0, HEAD_BYTES)
        return self._decompressed_head[:HEAD_BYTES]

    def read_header(self) -> bytes:
        """Return the leading comment lines, which in a Zeek log include its creation time."""
        head = self.read_head()
        return head[: match.start()] if (match := _FIRST_NON_COMMENT.search(head)) else head

    def is_binary(self) -> bool:
        """Return whether the content begins with control characters that no text log has."""
        return bool(_CONTROL_CHARACTER.search(self.read_head().lstrip(b"\0")[:64]))

    def compute_fingerprint(self) -> str | None:
        """Return a digest of the first record, or None if there is no complete record yet.

        The record's timestamp makes the digest unique. Unlike an inode or a name, it is unchanged
        by renaming, copying and compression.
        """
        head = self.read_head()
        record = _FIRST_RECORD.search(head)
        if not record and len(head) < HEAD_BYTES:
            return None
        # Only an audit record's header is hashed: a digest of arguments could be brute-forced.
        return compute_digest((record[0] if record else head).partition(b"):")[0])

    def read_chunk(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, extended to a line end by up to `MAX_LINE_BYTES`.

        A truncated archive returns its complete lines first, and then raises `EOFError`.
        """
        if self._decompressor is None:
            data = os.pread(self._file.fileno(), size + MAX_LINE_BYTES, offset)
            return data[: data.find(b"\n", size - 1) + 1 or None]
        self._decompressor.seek(offset)
        buffer = bytearray()
        try:
            while chunk := self._decompressor.read1(size - 1 - len(buffer)):
                buffer += chunk
            buffer += self._decompressor.readline(MAX_LINE_BYTES + 1)
        except EOFError:
            del buffer[buffer.rfind(b"\n") + 1 :]
            if not buffer:
                raise
        return bytes(buffer)


class RotatingLog:
    """Tracks the active file at `path` and its rotated files.

    Rotated files in the log's directory are listed on every poll. `discover_files` finds those in
    subdirectories, in zeekctl's dated directories and under `archive_pattern`, an absolute glob.
    """

    def __init__(self, path: Path, archive_pattern: Path | None) -> None:
        self.path = path
        self.active_file: LogFile | None = None
        self.open_files: dict[FileId, LogFile] = {}
        """The files that were active during this run. They stay readable if they are deleted."""
        self._archive_pattern = archive_pattern
        self._aliases = list_path_aliases(path)
        self._discovered_paths: set[Path] = set()
        self._matched_file_ids: set[FileId] = set()
        self._finished_signatures: dict[FileId, tuple[int, int]] = {}

    def close(self) -> None:
        for file in self.open_files.values():
            file.close()

    def open_active_file(self) -> LogFile | None:
        """Open and return the file now at `path`, if there is one."""
        try:
            if (file_id := get_file_id(self.path.stat())) not in self.open_files:
                file = LogFile(self.path)
                file_id = get_file_id(file.get_stat())
                self.open_files[file_id] = file
            self.active_file = self.open_files[file_id]
        except FileNotFoundError:
            self.active_file = None
        return self.active_file

    def list_rotated_files(self, min_mtime_ns: int) -> list[tuple[Path, os.stat_result]]:
        """Return the candidate rotated files, oldest first, except those marked as finished.

        A file last modified before `min_mtime_ns` is included only if it is open, or if
        `discover_files` matched its fingerprint.
        """
        stat_by_path = _stat_files([*self._list_siblings(), *self._discovered_paths])
        candidates = {
            get_file_id(stat): (path, stat)
            for path, stat in stat_by_path.items()
            if stat.st_mtime_ns >= min_mtime_ns or get_file_id(stat) in self._matched_file_ids
        }
        for file_id, file in self.open_files.items():
            candidates[file_id] = file.path, file.get_stat()
        if self.active_file:
            del candidates[get_file_id(self.active_file.get_stat())]
        for file_id, signature in list(self._finished_signatures.items()):
            if file_id not in candidates or signature != get_file_signature(candidates[file_id][1]):
                del self._finished_signatures[file_id]
                continue
            _, stat = candidates.pop(file_id)
            if file_id in self.open_files and not is_recently_changed(stat.st_ctime):
                self.open_files.pop(file_id).close()
        # Among files with equal modification times, audit.log.2 precedes audit.log.1.
        sorted_by_name = sorted(candidates.values(), key=lambda entry: entry[0], reverse=True)
        return sorted(sorted_by_name, key=lambda entry: entry[1].st_mtime_ns)

    def mark_finished(self, stat: os.stat_result) -> None:
        """Exclude a file from `list_rotated_files` until its size or modification time changes."""
        self._finished_signatures[get_file_id(stat)] = get_file_signature(stat)

    def discover_files(
        self, fingerprints: Collection[str], min_mtime_ns: int, *, has_rotated: bool
    ) -> dict[str, int]:
        """Search every location for rotated files, and add them to `list_rotated_files`.

        A subdirectory or dated directory may belong to another sensor. Its files are added if it
        contains one of `fingerprints`. They are also added if `has_rotated` is true, none of
        `fingerprints` was found, and the directory has no active log of its own.

        Returns:
            The modification time in nanoseconds of each of `fingerprints` that was found.
        """
        self._discovered_paths = set(self._list_archive_paths())
        nearby_paths = self._list_nearby_paths() if fingerprints or has_rotated else []
        stat_by_path = _stat_files([*self._list_siblings(), *self._discovered_paths, *nearby_paths])
        paths = sorted(stat_by_path, key=lambda path: stat_by_path[path].st_mtime_ns, reverse=True)
        recent_count = sum(stat.st_mtime_ns >= min_mtime_ns for stat in stat_by_path.values())
        matches: dict[str, Path] = {}
        for path in paths[: recent_count + MAX_SEARCHED_OLD_FILES]:
            if len(matches) == len(fingerprints):
                break
            with suppress(*READ_ERRORS), closing(LogFile(path)) as file:
                if (fingerprint := file.compute_fingerprint()) and fingerprint in fingerprints:
                    matches.setdefault(fingerprint, path)
        self._matched_file_ids = {get_file_id(stat_by_path[path]) for path in matches.values()}
        directories = set(map(_get_archive_directory, matches.values()))
        for path in nearby_paths:
            if _get_archive_directory(path) in directories or (
                has_rotated and not matches and not path.with_name(self.path.name).exists()
            ):
                self._discovered_paths.add(path)
        return {key: stat_by_path[path].st_mtime_ns for key, path in matches.items()}

    def has_rotated_name(self, path: Path) -> bool:
        """Return whether `path` is the active path, a discovered path or a rotated file's name."""
        return (
            path == self.path or path in self._discovered_paths or is_rotation_of(self.path, path)
        )

    def has_rotated_file_since(self, mtime_ns: int) -> bool:
        """Return whether any known rotated file was last modified at or after `mtime_ns`."""
        paths = filter(self.has_rotated_name, [*self._list_siblings(), *self._discovered_paths])
        stats = [file.get_stat() for file in self.open_files.values() if file != self.active_file]
        return any(stat.st_mtime_ns >= mtime_ns for stat in [*stats, *_stat_files(paths).values()])

    def list_files_before_missing_numbers(self) -> list[tuple[Path, os.stat_result]]:
        """Return each numbered rotated file whose successor is absent: `.3` if there is no `.2`."""
        paths = _stat_files([*self._list_siblings(), *self._discovered_paths])
        files = {
            number: (path, stat)
            for path, stat in paths.items()
            if (number := _parse_rotation_number(self.path, path)) is not None
        }
        # If the numbers increase with time, a lower number is an older file and not a successor.
        mtimes = [files[number][1].st_mtime_ns for number in sorted(files)]
        if mtimes and mtimes[0] < mtimes[-1]:
            return []
        return [file for number, file in files.items() if number > 1 and number - 1 not in files]

    def _list_siblings(self) -> list[Path]:
        paths = self.path.parent.glob(f"{glob.escape(self.path.stem)}*")
        return [path for path in paths if path != self.path]

    def _list_archive_paths(self) -> list[Path]:
        if self._archive_pattern is None:
            return []
        root = Path(self._archive_pattern.anchor)
        return list(root.glob(str(self._archive_pattern.relative_to(root))))

    def _list_nearby_paths(self) -> list[Path]:
        """Return the rotated files in subdirectories and in zeekctl's dated directories."""
        pattern = f"{glob.escape(self.path.stem)}*"
        paths = list(self.path.parent.glob(f"*/{pattern}"))
        for directory in {alias.parent.parent.resolve() for alias in self._aliases}:
            paths += directory.glob(f"{_DATE_GLOB}/{pattern}")
        return [path for path in paths if _matches_rotation_name(self.path, path)]


def list_log_paths(path: Path) -> list[Path]:
    """Return `path`, or for a directory the paths of `ZEEK_LOG_NAMES` in it, existing or not."""
    if not path.is_dir():
        return [path]
    # The json-streaming-logs package writes a prefixed copy of each log, or only that copy.
    prefix = "json_streaming_" if any(path.glob("json_streaming_*")) else ""
    return [path / f"{prefix}{name}.log" for name in ZEEK_LOG_NAMES]


def list_path_aliases(path: Path) -> list[Path]:
    """Return the absolute `path`, and its other names through symbolic links to its directory.

    zeekctl's `logs/current` is a link to `spool/NODE`, and `logs` contains the archive. A process
    that is started inside the link sees only the target as its working directory.
    """
    directory = path.parent.resolve()
    links = [Path(os.environ.get("PWD", "/")), directory.parent.parent / "logs" / "current"]
    directories = [path.parent, directory, *(link for link in links if link.resolve() == directory)]
    return list(dict.fromkeys(directory / path.name for directory in directories))


def is_rotation_of(log_path: Path, path: Path) -> bool:
    """Return whether `path` is a rotated file of `log_path` in the same directory."""
    return path.parent == log_path.parent and _matches_rotation_name(log_path, path)


def is_recently_changed(change_time: float) -> bool:
    return time.time() - change_time < ROTATION_GRACE_SECONDS


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def get_file_id(stat: os.stat_result) -> FileId:
    return stat.st_dev, stat.st_ino


def get_file_signature(stat: os.stat_result) -> tuple[int, int]:
    """Return the size and the modification time, which identify a file's unchanged content."""
    return stat.st_size, stat.st_mtime_ns


def _matches_rotation_name(log_path: Path, path: Path) -> bool:
    stem, suffix = re.escape(log_path.stem), re.escape(log_path.suffix)
    forms = (
        rf"{suffix}[._-]\d[\d._:T-]*",  # audit.log.1, eve.json-20260301
        rf"\.\d+{suffix}",  # conn.1.log
        rf"[._-]+\d\d[\d._:T-]{{4,}}([a-z][\w=,-]*)?{suffix}",  # conn.13:00-14:00-logger-1.log
    )
    return bool(re.fullmatch(rf"{stem}({'|'.join(forms)})({_COMPRESSION_SUFFIX})?", path.name))


def _parse_rotation_number(log_path: Path, path: Path) -> int | None:
    """Return 2 for `conn.log.2.gz` or `conn.2.log`, and None for any other form, such as a date."""
    stem, suffix = re.escape(log_path.stem), re.escape(log_path.suffix)
    forms = rf"{suffix}\.(\d{{1,3}})|\.(\d{{1,3}}){suffix}"
    match = re.fullmatch(rf"{stem}(?:{forms})(?:{_COMPRESSION_SUFFIX})?", path.name)
    return int(match[1] or match[2]) if match else None


def _get_archive_directory(path: Path) -> Path:
    """Return the parent directory, treating sibling directories named by date as one."""
    return path.parent.with_name(_DATE_GLOB) if path.parent.match(_DATE_GLOB) else path.parent


def _stat_files(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    """Return the status of each of `paths` that is a regular file."""
    stat_by_path = {}
    for path in paths:
        with suppress(FileNotFoundError):
            if path.is_file():
                stat_by_path[path] = path.stat()
    return stat_by_path
