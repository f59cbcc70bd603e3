"""Every Python block of the manual runs as written, with a tiny model in place of each published one."""

import re
import shutil
from pathlib import Path

import pytest
import tiny

import openjev
from openjev import loading

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    model = tiny.model(tiny.publish(folder / "backbone", nli=True), calibration={"temperatures": {"default": 1.1}})
    model.save_pretrained(folder / "model", thin=True)
    return folder / "model"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, shipped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "shipped_model", lambda: shipped)
    shutil.copytree(shipped, "hub_repo")
    scope = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), scope)
    assert scope.keys() > {"__name__", "__builtins__"}


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_exported_name_exists():
    assert all(getattr(openjev, name) for name in openjev.__all__)
