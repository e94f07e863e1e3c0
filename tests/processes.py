"""Runs the `picket` command and server as child processes."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

PICKET_EXECUTABLE = str(Path(sys.executable).with_name("picket"))
TIMEOUT_SECONDS = 180


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {condition}"
        time.sleep(0.05)
    return result


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    def read_log(self):
        return self.log_path.read_text()

    def is_ready(self):
        assert self.process.poll() is None, f"the server exited:\n{self.read_log()}"
        try:
            return httpx.get(f"{self.url}/health/ready", verify=False).is_success
        except httpx.TransportError:
            return False


@contextmanager
def run_server(*arguments, env=None, port=None, scheme="http"):
    """Run `picket ARGUMENTS --port PORT` and yield the `Server` once it is ready."""
    port = port or find_free_port()
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [PICKET_EXECUTABLE, *map(str, arguments), "--port", str(port)],
            env=os.environ | (env or {}),
            stdout=log,
            stderr=log,
        )
        server = Server(f"{scheme}://127.0.0.1:{port}", process, Path(log.name))
        try:
            wait_until(server.is_ready)
            yield server
        finally:
            stop_process(process)


def stop_process(process):
    """Terminate `process`, then kill any of its descendants that remain."""
    if process.poll() is not None:
        return
    descendants = [*psutil.Process(process.pid).children(recursive=True)]
    process.terminate()
    try:
        process.wait(30)
    finally:
        process.kill()
        for child in psutil.wait_procs(descendants, timeout=0)[1]:
            child.kill()
