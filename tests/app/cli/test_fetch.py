"""`picket datasets fetch`, against a loopback server that each test starts."""

import functools
import hashlib
import threading
import zipfile
from dataclasses import replace
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from picket.training.datasets import download

HISTORIES = {"User1": b"ls\n", "User2": b"vi\n"}


class NonLoggingHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def server_root(tmp_path):
    (tmp_path / "server").mkdir()
    return tmp_path / "server"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def server_url(server_root, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    handler = functools.partial(NonLoggingHandler, directory=server_root)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


@pytest.fixture
def stub_datasets(server_root, server_url, monkeypatch):
    """Replace the public datasets with two small files. The first URL of kdd99 returns 404."""
    (server_root / "mirrored").write_bytes(b"flows")
    with zipfile.ZipFile(server_root / "users.zip", "w") as archive:
        for name, content in {**HISTORIES, "../../escaped": b"x"}.items():
            archive.writestr(f"inner/{name}", content)
    flows_sha256 = hashlib.sha256(b"flows").hexdigest()
    users_sha256 = hashlib.sha256(b"".join(HISTORIES.values())).hexdigest()
    flows_urls = (f"{server_url}/flows.gz", f"{server_url}/mirrored")
    users_urls = (f"{server_url}/users.zip",)
    files = (
        download.PublicFile("kdd99", flows_urls, flows_sha256),
        download.PublicFile("schonlau", users_urls, users_sha256, tuple(HISTORIES)),
    )
    monkeypatch.setattr(download, "PUBLIC_FILES", files)


def read_directory(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_files_are_downloaded_once_from_the_first_working_url(cli, stub_datasets, output_directory):
    assert cli("datasets", "fetch", output_directory).stdout.count(": downloaded") == 2
    assert read_directory(output_directory) == {"kdd99/flows.gz": b"flows"} | {
        f"schonlau/{name}": content for name, content in HISTORIES.items()
    }
    assert cli("datasets", "fetch", output_directory).stdout.count("already present") == 2


@pytest.mark.parametrize(
    ("corrupt_file", "cause", "intact_dataset"),
    [("mirrored", "checksum_mismatch", "schonlau"), ("users.zip", "invalid_zip", "kdd99")],
)
def test_corrupt_download_is_not_written(
    get_cli_error, stub_datasets, server_root, output_directory, corrupt_file, cause, intact_dataset
):
    (server_root / corrupt_file).write_bytes(b"corrupt")

    error = get_cli_error("datasets", "fetch", output_directory)

    assert (error.code, error.details["causes"][-1]) == ("download_failed", cause)
    assert [path.name for path in output_directory.iterdir()] == [intact_dataset]


def test_conflicting_file_is_not_overwritten(get_cli_error, stub_datasets, output_directory):
    (output_directory / "kdd99").mkdir(parents=True)
    (output_directory / "kdd99/flows.gz").write_bytes(b"existing")

    assert get_cli_error("datasets", "fetch", output_directory).code == "file_conflict"
    assert read_directory(output_directory) == {"kdd99/flows.gz": b"existing"}


def test_public_data_matches_the_pinned_checksums(
    cli, public_data, server_root, server_url, output_directory, monkeypatch
):
    files = [
        replace(file, urls=(f"{server_url}/missing/{file.name}",)) for file in download.PUBLIC_FILES
    ]
    monkeypatch.setattr(download, "PUBLIC_FILES", files)
    for file in files:
        if file.members:
            with zipfile.ZipFile(server_root / file.name, "w") as archive:
                for name in file.members:
                    archive.write(public_data / file.directory / name, name)
        else:
            (server_root / file.name).symlink_to(public_data / file.directory / file.name)

    cli("datasets", "fetch", output_directory, "--mirror", server_url)

    contents = read_directory(output_directory)
    assert len(contents) == 53
    assert all(content == (public_data / name).read_bytes() for name, content in contents.items())
