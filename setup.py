"""The one build step that `setup.cfg` cannot declare."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithRealFiles(build_py):
    """Copy the remote code and the shipped model into the package as real files, since a zip or Windows loses links."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, "openjev")
        code = [*Path().glob("*_openjev.py"), Path("jev_infer.py")]
        shutil.rmtree(package / "hub_repo", ignore_errors=True)
        shutil.copytree("hub_repo", package / "hub_repo", ignore=shutil.ignore_patterns("*.py", "__pycache__"))
        for file in code:
            shutil.copyfile(file, package / file.name)
            shutil.copyfile(file, package / "hub_repo" / file.name)


setup(cmdclass={"build_py": BuildWithRealFiles})
