"""Downloads the public data sets that the papers use, and verifies their checksums."""

import hashlib
import io
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from picket.training.core.errors import InputError, PicketError
from picket.training.core.progress import ProgressCallback, ignore_progress

MAX_DOWNLOAD_BYTES = 32 << 20
"""About ten times the largest download, and more than the extracted size of the zip archive."""
KDD_TRAINING_FILE = Path("kdd99/kddcup.data_10_percent.gz")
KDD_TEST_FILE = Path("kdd99/corrected.gz")

type Downloader = Callable[[str], Iterable[tuple[bytes, float]]]
"""Yields a URL's content in chunks, each with the fraction received. Raises DownloadError."""


class DownloadError(PicketError):
    """A download that failed, or whose content is not the published file."""

    code = "download_failed"


@dataclass(frozen=True)
class PublicFile:
    """A published file, and the subdirectory to store it in."""

    directory: str
    urls: tuple[str, ...]
    """Tried in order. The first URL ends with the file name."""
    sha256: str
    """The digest of the file or, for a zip archive, of its concatenated `members`."""
    members: tuple[str, ...] = ()
    """The files to extract, if the download is a zip archive."""

    @property
    def name(self) -> str:
        return self.urls[0].rpartition("/")[2]


_KDD_URL = "http://kdd.ics.uci.edu/databases/kddcup99"
_SCHONLAU_URL = "http://www.schonlau.net/masquerade"
PUBLIC_FILES = (
    PublicFile(
        "kdd99",
        (f"{_KDD_URL}/kddcup.data_10_percent.gz", "https://ndownloader.figshare.com/files/5976042"),
        "8045aca0d84e70e622d1148d7df782496f6333bf6eb979a1b0837c42a9fd9561",
    ),
    PublicFile(
        "kdd99",
        (f"{_KDD_URL}/corrected.gz",),
        "74f0daef49b242badc09f2adbd457dea6a45b4f77177efbd11216d333651044b",
    ),
    PublicFile(
        "schonlau",
        (f"{_SCHONLAU_URL}/masquerade-data.zip",),
        "1ab5b75cc80d89bdd00dbbdaf47a6c2307f6293e757b6b47991563864d75fac4",
        members=tuple(f"User{number}" for number in range(1, 51)),
    ),
    PublicFile(
        "schonlau",
        (f"{_SCHONLAU_URL}/masquerade_summary.txt",),
        "8bb9bce04c1f1c46a9f3a71017b0da9e53151986e68343a9878f4ecede090b6e",
    ),
)


def fetch_file(
    file: PublicFile,
    root: Path,
    download: Downloader,
    *,
    mirror: str | None = None,
    progress: ProgressCallback = ignore_progress,
    max_bytes: int = MAX_DOWNLOAD_BYTES,
) -> bool:
    """Download `file` to `root / file.directory`. Nothing is written unless its checksum matches.

    Args:
        mirror: A base URL to use instead of `file.urls`.

    Returns:
        False if a valid copy already existed, otherwise True.
    """
    directory = root / file.directory
    paths = [directory / name for name in file.members or [file.name]]
    urls = [f"{mirror.rstrip('/')}/{file.name}"] if mirror else file.urls
    try:
        if all(map(Path.is_file, paths)) and _matches_checksum(map(Path.read_bytes, paths), file):
            return False
        _write_files(paths, _download_verified_contents(file, urls, download, progress, max_bytes))
    except OSError as error:
        message = f"Cannot write to {directory}: {error.strerror}."
        raise InputError(message, code="unwritable_directory") from error
    return True


def _download_verified_contents(
    file: PublicFile,
    urls: Sequence[str],
    download: Downloader,
    progress: ProgressCallback,
    max_bytes: int,
) -> list[bytes]:
    """Return the file, or its members, from the first URL whose content passes verification."""
    errors = {}
    for url in urls:
        try:
            body = bytearray()
            for chunk, fraction in download(url):
                body += chunk
                _check_size(len(body), max_bytes)
                progress(file.name, fraction)
            contents = (
                _extract_zip(body, file.members, max_bytes) if file.members else [bytes(body)]
            )
            if _matches_checksum(contents, file):
                return contents
            raise DownloadError(f"the SHA-256 is not {file.sha256}", code="checksum_mismatch")
        except DownloadError as error:
            errors[url] = error
    reasons = "; ".join(f"{url}: {error}" for url, error in errors.items())
    causes = [error.code for error in errors.values()]
    raise DownloadError(f"Cannot download {file.name}. {reasons}.", causes=causes)


def _extract_zip(body: bytearray, names: Sequence[str], max_bytes: int) -> list[bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            by_name = {PurePosixPath(member.filename).name: member for member in archive.infolist()}
            members = [by_name[name] for name in names]
            _check_size(sum(member.file_size for member in members), max_bytes)
            return [archive.read(member) for member in members]
    except KeyError as error:
        raise DownloadError(f"the zip archive has no member {error}", code="invalid_zip") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DownloadError(f"invalid zip archive ({error})", code="invalid_zip") from None


def _write_files(paths: Sequence[Path], contents: Sequence[bytes]) -> None:
    """Write each file atomically. An existing file with different content is an error."""
    for path, content in zip(paths, contents, strict=True):
        if path.exists() and path.read_bytes() != content:
            message = f"{path} differs from the published file. Move or delete it, then retry."
            raise InputError(message, code="file_conflict", path=str(path))
    directory = paths[0].parent
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".fetching-") as staging_directory:
        for path, content in zip(paths, contents, strict=True):
            with Path(staging_directory, path.name).open("wb") as staged_file:
                staged_file.write(content)
                staged_file.flush()
                os.fsync(staged_file.fileno())
        for path in paths:
            Path(staging_directory, path.name).replace(path)


def _check_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise DownloadError(f"the content exceeds {max_bytes:,} bytes", code="download_too_large")


def _matches_checksum(contents: Iterable[bytes], file: PublicFile) -> bool:
    return hashlib.sha256(b"".join(contents)).hexdigest() == file.sha256
