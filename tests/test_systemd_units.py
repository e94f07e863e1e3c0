import subprocess
from pathlib import Path

import pytest

from tests.processes import PICKET_EXECUTABLE

UNIT_DIRECTORY = Path(__file__).parents[1] / "deploy"


@pytest.mark.parametrize("name", ["picket.service", "picket-follow.service"])
def test_unit_passes_systemd_analyze_without_warnings(name, tmp_path):
    unit = (UNIT_DIRECTORY / name).read_text()
    (tmp_path / name).write_text(unit.replace("/opt/picket/bin/picket", PICKET_EXECUTABLE))
    command = ["systemd-analyze", "verify", "--recursive-errors=no", tmp_path / name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
