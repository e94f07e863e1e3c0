import csv
import os
import re
import subprocess
from pathlib import Path

from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from tests.processes import PICKET_EXECUTABLE, find_free_port

GUIDE_PATH = Path(__file__).parents[3] / "docs" / "guides" / "own-logs.md"
STOP_SERVER_ON_EXIT = "trap 'kill $(jobs -p); wait' EXIT"


def test_the_commands_in_the_guide_produce_an_alert(database_url, tmp_path):
    (tmp_path / "quiet.log").write_bytes(generate_zeek_log(3000))
    (tmp_path / "conn.log").write_bytes(generate_zeek_log(1000, 1, [AttackSpec("scan", 500)]))
    commands = "".join(re.findall(r"```sh\n(.*?)```", GUIDE_PATH.read_text(), re.DOTALL))
    result = subprocess.run(
        [
            "bash",
            "-euc",
            f"{STOP_SERVER_ON_EXIT}\n{commands.replace('8000', str(find_free_port()))}",
        ],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(PICKET_EXECUTABLE).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    with (tmp_path / "alerts.csv").open() as csv_file:
        [alert] = csv.DictReader(csv_file)
    assert (alert["source"], alert["status"]) == ("203.0.113.7", "true")
    assert (alert["label"], alert["count"]) == ("port_scan", "500")
