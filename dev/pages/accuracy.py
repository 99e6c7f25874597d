"""The measured tables of the accuracy page."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.samples.draws import HALVES
from primrefs.opinfos.spec import OpSpec
from primrefs.tools.checking.checker import check
from primrefs.tools.checking.judging.passes import Way
from primrefs.tools.checking.reports.report import Report
from primrefs.tools.checking.reports.results import QUANTITIES
from primrefs.tools.checking.reports.text import by_op, by_quantity, render, worst_ulp
from primrefs.tools.checking.source import dtype_name
from primrefs.tools.files import write_whole

from ..bench.page import with_tables
from ..exhaustive import UNARY, worst_errors
from .reference import markdown_table

HELD = frozenset(
    {Way.EXACT, Way.NEARLY_EXACT, Way.ATEN, Way.SILENT_ATEN, Way.NAN_LIKE_ATEN, Way.FLUSHED}
)
"""The ways that hold an element to a number."""


def unheld_share(ways: Counter[str]) -> float:
    """The share of one quantity's passing elements that no number held."""
    return sum(count for way, count in ways.items() if way not in HELD) / (ways.total() or 1)


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(markdown_table(titles, rows)).strip()


def errors(report: Report) -> str:
    kinds = (["value"], ["gradient", "tangent"], ["second"])
    rows = [
        [f"`{op}`", *(worst_ulp(cells, *each) for each in kinds)]
        for op, cells in by_op(report).items()
    ]
    return _table(["Op", "Value", "Gradient, in reverse or forward mode", "Second order"], rows)


def unheld(report: Report) -> str:
    rows = []
    for cell in (cell for cell in report.cells if cell.dtype == "float32"):
        quantities = by_quantity(cell.passes).values()
        for ways in quantities:
            del ways[Way.AT_NAN]
        if any(shares := [unheld_share(ways) for ways in quantities]):
            rows.append([f"`{cell.op}`", *(f"{share:.1%}" for share in shares)])
    return _table(["Op", *(name.capitalize() for name in QUANTITIES.values())], rows)


def halves(specs: Sequence[OpSpec]) -> str:
    titles = [f"{dtype_name(half)} {kind}" for half in HALVES for kind in ("value", "gradient")]
    rows = [
        [f"`{op.name}`", *(f"{x:.4f}" for half in HALVES for x in worst_errors(op, half).values())]
        for op in specs
    ]
    return _table(["Op", *titles], rows)


def main(page: str) -> None:
    report = check(ops=list(SPECS), semantics="stable")
    if not report.passed:
        raise SystemExit(render(report))
    tables = {"errors": errors(report), "unheld": unheld(report), "halves": halves(UNARY)}
    write_whole(page, with_tables(Path(page).read_text("utf-8"), tables))


if __name__ == "__main__":
    main(*sys.argv[1:])
