"""A report for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from .report import Cell, Finding, Report


def columns(rows: Sequence[Sequence[object]], numbers: range = range(0)) -> list[str]:
    """Aligned lines. The columns in `numbers` are flush right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if n in numbers else cell.ljust(width)
            for n, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def by_op(report: Report) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in report.cells:
        groups.setdefault(cell.op, []).append(cell)
    return groups


def overall_status(cells: Sequence[Cell]) -> str:
    statuses = {cell.status for cell in cells}
    return next(s for s in ("failed", "known", "passed", "not covered") if s in statuses)


def worst_ulp(cells: Sequence[Cell], *kinds: str) -> str:
    errors = [cell.worst_ulp[kind] for cell in cells for kind in kinds if kind in cell.worst_ulp]
    return f"{max(errors):.3g}" if errors else "-"


def describe(finding: Finding) -> list[str]:
    """Its input and both results."""
    scope = f"{count(finding.samples, 'sample')} in {', '.join(finding.dtypes)}"
    return [
        f"{scope}, under {' and '.join(finding.semantics)}",
        *columns(
            [
                ["input", finding.input],
                ["where", finding.quantity],
                ["got", finding.got],
                [finding.judge, finding.wanted],
            ]
        ),
    ]


def verdict(report: Report) -> str:
    if not report.checked:
        return "FAILED: nothing was checked, since the target covers none of these ops and dtypes"
    totals = Counter[str]()
    for cell in report.cells:
        totals.update(
            {"failed": cell.failed, "known": cell.accepted, "not covered": cell.not_covered}
        )
    parts = [f"{count(report.checked, 'sample')} checked"]
    parts += [f"{number:,} {title}" for title, number in totals.items() if number]
    parts += [count(len(report.failures), "finding")] * bool(report.failures)
    parts += [f"{len(report.stale)} stale in the known differences"] * bool(report.stale)
    return f"{'PASSED' if report.passed else 'FAILED'}: {', '.join(parts)}"


def render(report: Report, reproducers: int = 10) -> str:
    """Reproducers are printed for the first few findings. The files hold them all."""
    lines = [f"primrefs check: {report.heading}", ""]
    for number, finding in enumerate(report.failures):
        lines += [finding.title, *(f"  {line}" for line in describe(finding)), ""]
        if number < reproducers and len(finding.reproducer) < 2000:
            lines += [textwrap.indent(finding.reproducer, "    "), ""]
    if len(report.failures) > reproducers:
        lines += ["--json and --html give a reproducer for every finding.", ""]

    rows: list[list[object]] = [
        ["op", "checked", "failed", "not covered", "value ULP", "gradient ULP", "result"]
    ]
    for op, cells in by_op(report).items():
        counts = [
            sum(getattr(c, key) for c in cells) for key in ("checked", "failed", "not_covered")
        ]
        errors = [worst_ulp(cells, "value"), worst_ulp(cells, "gradient", "tangent")]
        rows.append([op, *counts, *errors, overall_status(cells)])
    return "\n".join([*lines, *columns(rows, range(1, 6)), "", *report.stale, verdict(report)])
