"""Publish `hub_repo/` to a Hub repository, with real files in place of its links."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from openjev.loading import shipped_model
from openjev.training.publishing import claim_repository, push


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", help="such as you/openjev-base")
    parser.add_argument("--public", action="store_true", help="make a new repository public")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that the repository holds")
    arguments = parser.parse_args(argv)
    name = claim_repository(arguments.repository, not arguments.public, arguments.overwrite)
    push(shipped_model(), name)
    print(f"Published {name}")


if __name__ == "__main__":
    main()
