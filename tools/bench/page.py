"""Putting a report's tables and chart into the speed page: `python -m ...page PAGE REPORT`."""

import importlib
import io
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import UsageError
from ..files import read_text, write_whole
from .parts import Row
from .tables import speed_up, tables


def with_tables(page: str, found: dict[str, str]) -> str:
    """Each table goes between `<!-- NAME -->` and `<!-- end -->`. All else stays."""

    def filled(block: re.Match[str]) -> str:
        name = block[1]
        return f"<!-- {name} -->\n\n{found[name]}\n\n<!-- end -->" if name in found else block[0]

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", filled, page, flags=re.DOTALL)


def chart(rows: Sequence[Row]) -> str:
    """Every row's speed-up as a dot, in SVG."""
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(8, 7), layout="tight")
    axes, works = figure.subplots(), list(dict.fromkeys(row["work"] for row in rows))
    for backward, label, marker, colour, offset in (
        (False, "forward", "o", "#0072b2", -0.15),
        (True, "forward and backward", "D", "#d55e00", 0.15),
    ):
        chosen = [row for row in rows if row["backward"] == backward]
        heights = [works.index(row["work"]) + offset for row in chosen]
        gains = [speed_up(row, "stable") for row in chosen]
        axes.scatter(gains, heights, s=16, marker=marker, color=colour, alpha=0.7, label=label)
    ticks = [0.5, 1, 2, 4, 8, 16]
    axes.set(xscale="log", xlabel="Speed-up of STABLE over stock Inductor, one dot for each row")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(works)), works)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.25)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    svg = io.StringIO()
    with importlib.import_module("matplotlib").rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def main(page: str, report: str) -> None:
    try:
        loaded = json.loads(read_text(report))
    except json.JSONDecodeError as error:
        raise UsageError(f"{report} is not JSON: {error}") from error
    if not isinstance(loaded, dict) or loaded.get("format") != "primrefs-bench":
        raise UsageError(f"{report} is not a report of the benchmark")
    parts = loaded["parts"]
    text = with_tables(read_text(page), tables(parts))
    if parts.get("backend"):
        write_whole(Path(page).with_suffix(".svg"), chart(parts["backend"]))
    write_whole(page, text)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except UsageError as error:
        sys.exit(f"primrefs: {error}")
