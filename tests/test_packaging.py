"""The wheel holds real files, even when it is built from a copy of the source that has lost its links."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = ["openjev", "hub_repo", "setup.cfg", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A source tree whose links have become one-line files or are gone, as in a zip."""
    source = tmp_path_factory.mktemp("source")
    for path in (*(ROOT / name for name in SOURCES), *ROOT.glob("*.py")):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, source / path.name)
    for link in (path for folder in ("openjev", "hub_repo") for path in (ROOT / folder).iterdir() if path.is_symlink()):
        (source / link.relative_to(ROOT)).write_text(os.readlink(link))
    (source / "openjev/answers_openjev.py").unlink()
    return source


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    """Its unpacked wheel, built by way of a source distribution."""
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    (wheel,) = (source / "dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    return site


def test_the_wheel_carries_the_code_and_the_shipped_model(installed):
    for file in (ROOT / "hub_repo").iterdir():
        if file.is_file():
            assert (installed / "openjev/hub_repo" / file.name).read_bytes() == file.read_bytes()
    for file in (ROOT / "openjev").rglob("*.*"):
        if "__pycache__" not in file.parts:
            assert (installed / file.relative_to(ROOT)).read_bytes() == file.read_bytes()
    assert (installed / "jev_infer.py").is_file()


def test_an_editable_install_mends_lost_links(source, installed, tmp_path):
    build = f"from setuptools.build_meta import build_editable; build_editable({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    for file in ROOT.glob("*_openjev.py"):
        for folder in "openjev", "hub_repo":
            assert (source / folder / file.name).samefile(source / file.name)


def test_help_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from openjev.cli import main; main(['--help'])"
    assert "decide" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.mark.hub
def test_the_installed_command_answers_with_the_shipped_model(installed):
    command = [sys.executable, "-m", "openjev", "decide", ROOT / "examples/request.json", "--json"]
    done = subprocess.run(command, cwd=installed, check=True, capture_output=True)
    answers = json.loads(done.stdout)["answers"]
    assert answers["team"]["choice"] == "billing"
    assert answers["refund"]["noul"] > 0.5
