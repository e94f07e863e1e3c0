"""Input sources (files, directories, pipes and bytes), with transparent unpacking of archives."""

import bz2
import gzip
import io
import lzma
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from compression import zstd
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from picket.training.core.errors import InputError, LimitError

MAX_EXPANSION_RATIO = 250
"""Flow tables compress up to about 40-fold, and decompression bombs 1,000-fold or more."""
EXPANSION_ALLOWANCE_BYTES = 64 << 20
"""The decompressed size that is allowed regardless of the ratio."""
HEAD_BYTES = 1 << 16
MAX_ARCHIVE_DEPTH = 4
"""Levels of compression and archiving. A tar.gz of gzipped logs has three."""

OPENERS_BY_MAGIC: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
READ_ERRORS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(zipfile.BadZipFile, tarfile.TarError),
)
_TAR_MAGIC_OFFSET = 257
_MAX_READ_BYTES = 1 << 18
"""Bounds the data that a failing read discards."""

type DamageHandler = Callable[[InputError], None]


@dataclass(frozen=True)
class Source:
    """A named input, possibly compressed. `open` returns its binary stream."""

    name: str
    open: Callable[[], IO[bytes]]
    directory: Path | None = None
    """Set if the source is a directory, whose files `iter_documents` reads in place of `open`."""
    path: Path | None = None
    """Set if the source is a regular file, which can be opened more than once."""

    @classmethod
    def from_path(cls, path: str | Path) -> Source:
        """Return the source for a file or a directory, or for standard input if `path` is `-`."""
        if str(path) == "-":
            return cls("standard input", lambda: sys.stdin.buffer)
        path = Path(path)
        directory, file_path = path if path.is_dir() else None, path if path.is_file() else None
        return cls(str(path), lambda: path.open("rb"), directory, file_path)

    @classmethod
    def from_bytes(cls, name: str, data: bytes) -> Source:
        return cls(name, lambda: io.BytesIO(data))


@dataclass(frozen=True)
class Document:
    """One decompressed file."""

    name: str
    head: bytes
    """The first `HEAD_BYTES` bytes, for format detection. `stream` starts at byte 0."""
    stream: IO[bytes]
    is_member: bool = False
    """Whether it is one of the files of a directory or an archive, not named by the user."""
    is_damaged: Callable[[], bool] = lambda: False
    """Returns whether `stream` has ended early, at truncated or corrupt compressed data."""
    report_damage: Callable[[str], None] = lambda reason: None
    """Passes damage that a parser finds in the content to the DamageHandler, once."""
    path: Path | None = None
    """Set if the document is all of a regular file, which can be opened again."""


def raise_damage(error: InputError) -> None:
    """The default DamageHandler."""
    raise error


def iter_documents(
    source: Source,
    report_progress: Callable[[float], None] = lambda fraction: None,
    on_damage: DamageHandler = raise_damage,
) -> Iterator[Document]:
    """Yield the decompressed source, or each data file of a directory, a tar or a zip archive.

    A directory is read recursively, in order of path. Consume a document before the next one.

    Args:
        report_progress: Receives the fraction of the source read so far; for a pipe, always 0.
        on_damage: Receives the error when a file turns out to be truncated or corrupt. If it
            returns, that file ends there and reading continues with the next.
    """
    if source.directory is None:
        yield from _iter_file_documents(source, report_progress, on_damage, is_member=False)
        return
    with _translate_read_errors(source.name):
        paths = sorted(list_data_files(source.directory))
    if not paths:
        raise InputError(f"{source.name} contains no data files.", code="empty_archive")
    for index, path in enumerate(paths):

        def report_file_progress(fraction: float, file_index: int = index) -> None:
            report_progress((file_index + fraction) / len(paths))

        file = Source.from_path(path.absolute() if str(path) == "-" else path)
        yield from _iter_file_documents(file, report_file_progress, on_damage, is_member=True)


def check_expansion(name: str, expanded_bytes: int, stored_bytes: int) -> None:
    """Raise `LimitError` if the sizes of the file `name` indicate a decompression bomb."""
    if expanded_bytes > max(EXPANSION_ALLOWANCE_BYTES, MAX_EXPANSION_RATIO * stored_bytes):
        raise LimitError(
            f"{name} expands to more than {MAX_EXPANSION_RATIO} times its size, so it may be a "
            "decompression bomb. If you trust it, decompress it first.",
            code="decompression_bomb",
        )


def list_data_files(directory: Path) -> Iterator[Path]:
    """Yield the data files below `directory`. Links are followed, but no directory repeats."""
    visited = set()

    def raise_error(error: OSError) -> None:
        raise error

    for parent, subdirectories, names in directory.walk(on_error=raise_error, follow_symlinks=True):
        if parent.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(parent.resolve())
        subdirectories[:] = sorted(filter(_is_data_file, subdirectories))
        yield from filter(Path.is_file, (parent / name for name in names if _is_data_file(name)))


def _iter_file_documents(
    source: Source,
    report_progress: Callable[[float], None],
    on_damage: DamageHandler,
    *,
    is_member: bool,
) -> Iterator[Document]:
    with _translate_read_errors(source.name):
        file = source.open()
    with file:
        size = _get_remaining_bytes(file)

        def report_bytes(byte_count: int) -> None:
            report_progress(min(raw.byte_count / size, 1.0) if size else 0.0)

        raw = _CountingReader(source.name, file, report_bytes, on_damage)
        with closing(_Unpacker(raw, on_damage).iter_documents(raw, is_member, 0)) as documents:
            for document in documents:
                yield replace(document, path=source.path if document.name == source.name else None)


class _Unpacker:
    """Unpacks the nested compression and archives of one file, within one limit of expansion."""

    def __init__(self, raw: _CountingReader, on_damage: DamageHandler) -> None:
        self._raw, self._on_damage = raw, on_damage
        self._bytes_by_depth = [0] * (MAX_ARCHIVE_DEPTH + 1)

    def iter_documents(
        self, reader: _CountingReader, is_member: bool, depth: int
    ) -> Generator[Document]:
        name, head = reader.name, reader.head
        opener = next(
            (OPENERS_BY_MAGIC[magic] for magic in OPENERS_BY_MAGIC if head.startswith(magic)), None
        )
        stream = io.BufferedReader(reader)
        if opener:
            with opener(stream) as decompressed:
                yield from self._iter_nested(name, decompressed, is_member, depth)
        elif head.startswith(b"PK\x03\x04"):
            yield from self._iter_zip_members(name, stream, is_member, depth)
        elif head.startswith((b"ustar\0", b"ustar  \0"), _TAR_MAGIC_OFFSET):
            yield from self._iter_tar_members(name, stream, depth)
        else:
            yield Document(
                name, head, stream, is_member, lambda: reader.is_damaged, reader.report_damage
            )

    def _iter_nested(
        self, name: str, stream: IO[bytes], is_member: bool, depth: int
    ) -> Iterator[Document]:
        if depth == MAX_ARCHIVE_DEPTH:
            message = f"{name} is nested in more than {MAX_ARCHIVE_DEPTH} archives."
            raise LimitError(message, code="nesting_too_deep", limit=MAX_ARCHIVE_DEPTH)

        def count_bytes(byte_count: int) -> None:
            self._bytes_by_depth[depth] += byte_count
            check_expansion(self._raw.name, self._bytes_by_depth[depth], self._raw.byte_count)

        reader = _CountingReader(name, stream, count_bytes, self._on_damage)
        return self.iter_documents(reader, is_member, depth + 1)

    def _iter_tar_members(self, name: str, stream: IO[bytes], depth: int) -> Iterator[Document]:
        try:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    # Links and devices have no content. Nothing is extracted to disk.
                    if member.isfile() and _is_data_file(member.name):
                        file = archive.extractfile(member)
                        assert file is not None
                        yield from self._iter_nested(f"{name}/{member.name}", file, True, depth)
        except tarfile.TarError as error:
            self._on_damage(_build_read_error(name, error))

    def _iter_zip_members(
        self, name: str, stream: IO[bytes], is_member: bool, depth: int
    ) -> Iterator[Document]:
        # A zip's central directory is at its end, so the input is first copied to a seekable file.
        with tempfile.TemporaryFile() as seekable_copy:
            shutil.copyfileobj(stream, seekable_copy)
            with _translate_read_errors(name, NotImplementedError, ValueError):
                archive = zipfile.ZipFile(seekable_copy)
            names = archive.namelist()
            members = [member for member in archive.infolist() if _is_data_file(member.filename)]
            expanded_bytes = sum(member.file_size for member in members)
            check_expansion(name, expanded_bytes, self._raw.byte_count)
            if "xl/workbook.xml" in names:
                seekable_copy.seek(0)
                head = seekable_copy.read(HEAD_BYTES)
                seekable_copy.seek(0)
                yield Document(name, head, seekable_copy, is_member)
                return
            if "[Content_Types].xml" in names or "mimetype" in names:
                message = f"{name} is an office document. Save it as CSV or as .xlsx."
                raise InputError(message, code="office_document")
            if not members:
                raise InputError(f"{name} contains no data files.", code="empty_archive")
            has_several = len(members) > 1
            for member in members:
                with _translate_read_errors(name, RuntimeError, ValueError):
                    file = archive.open(member)
                with file:
                    member_name = f"{name}/{member.filename}"
                    yield from self._iter_nested(
                        member_name if has_several else name, file, is_member or has_several, depth
                    )


def _is_data_file(member_name: str) -> bool:
    """Return False for directories, hidden files, READMEs, licences and macOS metadata."""
    path = PurePosixPath(member_name)
    is_metadata = (
        path.name.lower().startswith((".", "readme", "license")) or "__MACOSX" in path.parts
    )
    return not (is_metadata or member_name.endswith("/"))


def _get_remaining_bytes(file: IO[bytes]) -> int:
    """Return the number of unread bytes in `file`, or 0 if it is not seekable."""
    if not file.seekable():
        return 0
    start = file.tell()
    size = file.seek(0, io.SEEK_END) - start
    file.seek(start)
    return size


@contextmanager
def _translate_read_errors(name: str, *extra_types: type[Exception]) -> Iterator[None]:
    error_types = READ_ERRORS + extra_types
    try:
        yield
    except error_types as error:
        raise _build_read_error(name, error) from error


def _build_read_error(name: str, error: Exception | str) -> InputError:
    reason = str(getattr(error, "strerror", None) or error)
    message = f"Cannot read {name}: {reason}."
    return InputError(message, code="unreadable_source", file=name, reason=reason)


class _CountingReader(io.RawIOBase):
    """Wraps a stream to expose its `head`, count the bytes read and report damage.

    It delivers all of the data that precedes a read error before it calls `on_damage`.
    """

    def __init__(
        self,
        name: str,
        stream: IO[bytes],
        on_read: Callable[[int], None],
        on_damage: DamageHandler,
    ) -> None:
        self.name, self._on_read, self._on_damage = name, on_read, on_damage
        self._stream = stream
        self._read_error: Exception | None = None
        self.byte_count, self.is_damaged = 0, False
        head, head_size = memoryview(bytearray(HEAD_BYTES)), 0
        while head_size < HEAD_BYTES and (size := self._fill_buffer(head[head_size:])):
            head_size += size
        self.head = bytes(head[:head_size])
        if not self.head and self._read_error:
            self.report_damage(self._read_error)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.byte_count < len(self.head):
            data = self.head[self.byte_count : self.byte_count + len(buffer)]
            buffer[: len(data)], size = data, len(data)
        else:
            size = self._fill_buffer(memoryview(buffer)[:_MAX_READ_BYTES])
        if not size and self._read_error:
            self.report_damage(self._read_error)
        self.byte_count += size
        self._on_read(size)
        return size

    def report_damage(self, reason: Exception | str) -> None:
        if not self.is_damaged:
            self.is_damaged = True
            self._on_damage(_build_read_error(self.name, reason))

    def _fill_buffer(self, buffer: memoryview) -> int:
        try:
            if self._read_error:
                return 0
            if type(self._stream) is io.BufferedReader:
                return self._stream.readinto1(buffer)
            # Of a decompressor's methods, only `read1` keeps the data that precedes an error.
            data = getattr(self._stream, "read1", self._stream.read)(len(buffer))
            buffer[: len(data)] = data
            return len(data)
        except READ_ERRORS as error:
            self._read_error = error
            return 0
