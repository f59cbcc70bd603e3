"""Draw the figures that `benchmark.py --output` wrote, as an SVG file. Needs matplotlib."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

# (suite, runtime): its label and colour
BARS = {
    ("nli", "shipped"): ("OpenJev", "#1f6feb"),
    ("laya", "laya-package"): ("laya package", "#8b949e"),
    ("nli", "zero-shot-pipeline"): ("zero-shot pipeline", "#8b949e"),
}
WORKLOADS = ("short", "multi", "wide", "bulk")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    lines = map(json.loads, arguments.figures.read_text().splitlines())
    runs = {(run["suite"].removesuffix("-onnx"), run["workload"]): run for run in lines}

    pyplot.rcParams["svg.fonttype"] = "none"
    measured = [name for name in WORKLOADS if all((suite, name) in runs for suite, _ in BARS)]
    figure, panels = pyplot.subplots(1, len(measured), figsize=(10, 1.9), sharey=True, layout="constrained")
    labels, colours = zip(*BARS.values(), strict=True)
    for panel, workload in zip(panels, measured, strict=True):
        times = [runs[suite, workload][runtime]["median_ms"] / 1000 for suite, runtime in BARS]
        panel.bar_label(panel.barh(labels, times, color=colours), fmt="%.3g s", padding=3)
        panel.set(title=workload, xticks=[], xlim=(0, 1.45 * max(times)), ylim=(len(BARS) - 0.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
