import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parent.parent
INSTALL_PATH_BY_DIRECTORY = {
    "picket": "picket",
    "app": "picket/app",
    "training": "picket/training",
    "migrations": "picket/migrations",
}


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for directory in INSTALL_PATH_BY_DIRECTORY:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / directory, source / directory, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=source, check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


def test_wheel_contains_every_source_file_under_one_package(wheel_path):
    expected = {
        Path(install_path, path.relative_to(ROOT / directory)).as_posix()
        for directory, install_path in INSTALL_PATH_BY_DIRECTORY.items()
        for path in (ROOT / directory).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel_path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected


def test_wheel_runs_beside_user_modules_named_app_and_training(wheel_path, tmp_path, database_url):
    site_directory = tmp_path / "site"
    shutil.unpack_archive(wheel_path, site_directory, "zip")
    for name in ("app.py", "training.py"):
        (tmp_path / name).write_text("raise SystemExit('the user module was imported')")
    script = (
        "from picket import *; import picket.migrations; print(picket.migrations.__file__)\n"
        "assert issubclass(ApiError, PicketError) and Client('http://localhost').jobs\n"
        "from picket.app.cli.main import main; main()"
    )
    # -S skips the .pth file of the editable installation, which points to the checkout.
    search_path = os.pathsep.join([str(site_directory), sysconfig.get_path("purelib")])

    migrations_path, api_key = subprocess.check_output(
        [sys.executable, "-S", "-c", script, "keys", "create", "first", "--scope", "read"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": search_path},
        text=True,
    ).split()

    assert Path(migrations_path).is_relative_to(site_directory)
    assert api_key.startswith("picket_")


def test_declared_minimum_versions_are_the_tested_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for text in (*project["dependencies"], *extras["postgres"], *extras["dask"]):
        requirement = Requirement(text)
        [minimum] = requirement.specifier
        assert Version(minimum.version) == Version(version(requirement.name)), text
