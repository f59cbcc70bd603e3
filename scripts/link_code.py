"""Link every remote-code file at the root into `openjev/` and `hub_repo/`. Run it after adding or removing one."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    code = [*ROOT.glob("*_openjev.py"), ROOT / "jev_infer.py"]
    for folder in (ROOT / "openjev", ROOT / "hub_repo"):
        for link in folder.glob("*.py"):
            if link.is_symlink() and not link.exists():
                link.unlink()
        for file in code:
            if not (folder / file.name).is_symlink():
                (folder / file.name).symlink_to(Path("..", file.name))


if __name__ == "__main__":
    main()
