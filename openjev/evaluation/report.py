"""An evaluation as one self-contained web page."""

from __future__ import annotations

import math
import os
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..data.files import atomic_write
from .tables import Result, detail_tables, full_breakdowns, remarks, score_tables, series


def write_report(result: Result, path: str | os.PathLike[str], title: str = "Evaluation") -> None:
    """Write what `evaluate` returned as a page with no scripts, which fetches nothing."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    curves = series(result)
    risks = [point["risk"] for entry in curves.values() for point in entry["risk_coverage"]]
    page = templates.get_template("report.html.jinja").render(
        title=title,
        remarks=remarks(result),
        series=curves,
        highest_risk=max(math.ceil(10 * max(risks)), 1) / 10,
        scores=list(score_tables(result)),
        details=[*detail_tables(result), *full_breakdowns(result)],
    )
    with atomic_write(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")
