import socket

import pytest

from tests.app.sinks.receivers import run_receiver


@pytest.fixture(autouse=True)
def _require_loopback(monkeypatch):
    """Fail before any lookup of another host, because many Apprise services have a default host."""
    get_address_info = socket.getaddrinfo

    def get_loopback_info(host, *arguments, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"{host} is not the loopback address"
        return get_address_info(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", get_loopback_info)
    monkeypatch.setattr(socket, "getfqdn", lambda name="": "localhost")
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def receiver():
    with run_receiver() as server:
        yield server


@pytest.fixture
def write_sinks_file(tmp_path, monkeypatch):
    """A function that writes its argument to the file that PICKET_SINKS_FILE names."""
    monkeypatch.setenv("PICKET_SINKS_FILE", str(tmp_path / "sinks.toml"))
    monkeypatch.setenv("PICKET_CONSOLE_URL", "https://picket.example.test")
    return (tmp_path / "sinks.toml").write_text
