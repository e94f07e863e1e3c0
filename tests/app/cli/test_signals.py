import os
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from tests.processes import PICKET_EXECUTABLE, Server, find_free_port, stop_process, wait_until


@pytest.mark.parametrize("worker_count", [1, 2])
def test_repeated_ctrl_c_stops_the_server_without_a_traceback(database_url, tmp_path, worker_count):
    port, log_path = find_free_port(), tmp_path / "server.log"
    command = [PICKET_EXECUTABLE, "serve", "--port", str(port), "--workers", str(worker_count)]
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stderr=log, start_new_session=True)
    try:
        wait_until(Server(f"http://127.0.0.1:{port}", process, log_path).is_ready)
        # A terminal sends Ctrl-C to every process in the foreground group.
        for _ in range(3):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.02)
        assert process.wait(60) == 0
    finally:
        stop_process(process)

    assert "Traceback" not in log_path.read_text()
