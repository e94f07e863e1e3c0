"""The import contracts cannot tell a lazy import from an eager one, so these tests do."""

import subprocess
import sys

HEAVY_LIBRARIES = {"numpy", "pydantic", "sqlalchemy", "fastapi", "httpx"}


def list_loaded_modules(statement):
    script = f"import sys; {statement}; print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return set(process.stderr.decode().split())


def test_importing_picket_loads_no_heavy_library():
    assert not list_loaded_modules("import picket") & HEAVY_LIBRARIES


def test_help_loads_no_heavy_library():
    statement = (
        "from contextlib import suppress; from picket.app.cli.main import main\n"
        "sys.argv = ['picket', '--help']\n"
        "with suppress(SystemExit): main()\n"
        "pass"
    )
    modules = list_loaded_modules(statement)

    assert "typer" in modules
    assert not modules & HEAVY_LIBRARIES


def test_server_loads_no_training_library():
    modules = list_loaded_modules("import picket.app.api.server, picket.app.api.application")

    assert "fastapi" in modules
    assert not modules & {"sklearn", "matplotlib", "polars"}
