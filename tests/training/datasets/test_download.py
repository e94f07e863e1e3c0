import hashlib
import io
import zipfile

import pytest

from picket.training.datasets.download import DownloadError, PublicFile, fetch_file
from tests.training.tabular.documents import expect_error

CONTENT = b"flows" * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
PLAIN_FILE = PublicFile("kdd99", ("mock/flows",), SHA256)
ZIP_FILE = PublicFile("kdd99", ("mock/flows.zip",), SHA256, members=("flows",))


def build_zip(member_name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member_name, CONTENT)
    return file.getvalue()


@pytest.mark.parametrize(
    ("file", "body", "max_bytes", "cause"),
    [
        (PLAIN_FILE, CONTENT, len(CONTENT) - 1, "download_too_large"),
        (ZIP_FILE, build_zip("flows"), len(CONTENT) - 1, "download_too_large"),
        (PLAIN_FILE, b"corrupt", len(CONTENT), "checksum_mismatch"),
        (ZIP_FILE, b"corrupt", len(CONTENT), "invalid_zip"),
        (ZIP_FILE, build_zip("other"), len(CONTENT), "invalid_zip"),
    ],
    ids=range(5),
)
def test_invalid_download_writes_nothing(tmp_path, file, body, max_bytes, cause):
    with expect_error("download_failed", DownloadError, causes=[cause]):
        fetch_file(file, tmp_path, lambda url: [(body, 1.0)], max_bytes=max_bytes)
    assert list(tmp_path.iterdir()) == []


def test_download_at_the_size_limit_is_written_once(tmp_path):
    results = [
        fetch_file(PLAIN_FILE, tmp_path, lambda url: [(CONTENT, 1.0)], max_bytes=len(CONTENT))
        for _ in range(2)
    ]
    assert results == [True, False]
    assert (tmp_path / "kdd99/flows").read_bytes() == CONTENT
