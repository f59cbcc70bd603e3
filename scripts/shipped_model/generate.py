"""Write the rule-labelled training rows, the two held-out sets and the probes as JSON Lines."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from openjev.data.files import atomic_write

from .generators import SPLITS, generate
from .probes import LENGTHS, probes


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--rows", type=int, default=30_000, help="training rows")
    parser.add_argument("--held-out-pairs", type=int, default=500, help="contrast pairs in each held-out set")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, help="words in the probes' long states")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    if min(arguments.rows, arguments.held_out_pairs, *arguments.lengths) < 1:
        parser.error("--rows, --held-out-pairs and --lengths must be at least 1")

    sizes = dict.fromkeys(SPLITS, 2 * arguments.held_out_pairs) | {"train": arguments.rows}
    files = {split: generate(split, size, arguments.seed) for split, size in sizes.items()}
    files["probes"] = probes(arguments.seed, arguments.lengths)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        path = arguments.output / f"{name}.jsonl"
        with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
