"""The one build step that `setup.cfg` cannot declare."""

import os
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

CODE = [*Path().glob("*_openjev.py"), Path("jev_infer.py")]


def restore(link: Path) -> None:
    """A zip or a Windows checkout drops a link to the root, or leaves a file that holds its target's name."""
    target = f"../{link.name}"
    if link.exists() and link.read_bytes() != target.encode():
        return
    link.unlink(missing_ok=True)
    try:
        link.symlink_to(os.path.normpath(target))
    except OSError:
        shutil.copyfile(link.name, link)


class BuildWithRealFiles(build_py):
    """Mend lost links, which an editable install runs from. Put the code and the shipped model in a wheel as files."""

    def run(self) -> None:
        for file in CODE:
            restore("openjev" / file)
            restore("hub_repo" / file)
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, "openjev")
        shutil.rmtree(package / "hub_repo", ignore_errors=True)
        shutil.copytree("hub_repo", package / "hub_repo", ignore=shutil.ignore_patterns("*.py", "__pycache__"))
        for file in CODE:
            shutil.copyfile(file, package / file.name)
            shutil.copyfile(file, package / "hub_repo" / file.name)


setup(cmdclass={"build_py": BuildWithRealFiles})
