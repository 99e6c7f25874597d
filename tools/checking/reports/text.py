"""A report for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...errors import gist
from .results import NO_GRADIENT, QUANTITIES, Cell, Finding, Results

_WORDED = ("error", "crash", "timeout", "state", "mutation", "aliasing", "dtype")
"""The kinds of finding whose words name their cause. Two wrong numbers may have two causes."""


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


def by_op(report: Results) -> dict[str, list[Cell]]:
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


def by_cause(findings: Sequence[Finding]) -> list[Finding]:
    """One finding for each cause, to display. Files keep one for each region."""
    groups: dict[object, list[Finding]] = {}
    for number, f in enumerate(findings):
        is_worded = f.kind in _WORDED or f.got == NO_GRADIENT
        # A message may name its cause only after its first line.
        words = gist(f.got + (f.detail if f.kind == "error" else ""))
        cause = (f.op, f.kind, words, f.wanted, f.reason) if is_worded else number
        groups.setdefault(cause, []).append(f)
    return [
        replace(
            group[0],
            region=", ".join(f.region for f in group),
            samples=sum(f.samples for f in group),
            dtypes=list(dict.fromkeys(dtype for f in group for dtype in f.dtypes)),
            semantics=list(dict.fromkeys(name for f in group for name in f.semantics)),
        )
        for group in groups.values()
    ]


def by_quantity(passes: Mapping[str, int]) -> dict[str, Counter[str]]:
    """From counts by "QUANTITY: WAY" to the counts of each quantity's ways."""
    found: dict[str, Counter[str]] = {}
    for name, count in passes.items():
        quantity, _, way = name.partition(": ")
        found.setdefault(quantity, Counter())[way] += count
    return {quantity: found[quantity] for quantity in QUANTITIES.values() if quantity in found}


def ways_to_pass(cells: Sequence[Cell]) -> list[tuple[str, str, str, str]]:
    """Each quantity and way, with its elements and their share of the quantity's."""
    ways = by_quantity(sum((Counter(cell.passes) for cell in cells), Counter[str]()))
    return [
        (quantity, way, f"{elements:,}", f"{elements / counts.total():.2%}")
        for quantity, counts in ways.items()
        for way, elements in counts.most_common()
    ]


def notes(report: Results) -> list[str]:
    """What was judged, and what was not."""
    judged = sum((Counter(cell.judged) for cell in report.cells), Counter[str]())
    parts = [f"{name} {judged[kind]:,}" for kind, name in QUANTITIES.items() if judged[kind]]
    lines = [f"Samples judged: {', '.join(parts)}."] if parts else []
    if missing := report.total("no_gradient"):
        ops = ", ".join(dict.fromkeys(cell.op for cell in report.cells if cell.no_gradient))
        how = f"no gradient for {count(missing, 'sample')} of {ops}"
        lines.append(f"The target gave {how if judged['gradient'] else 'no gradient at all'}.")
    if skipped := report.total("not_run"):
        lines.append(f"Not run after a crash or a timeout: {count(skipped, 'sample')}.")
    return lines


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
        *(f"| {line}".rstrip() for line in finding.detail.splitlines()),
    ]


def verdict(report: Results) -> str:
    if not report.checked:
        return "FAILED: nothing was checked, since the target covers none of these ops and dtypes"
    titles = {
        "failed": "failed",
        "accepted": "known",
        "not_covered": "not covered",
        "no_gradient": "with no gradient",
    }
    totals = {title: report.total(name) for name, title in titles.items()}
    parts = [f"{count(report.checked, 'sample')} checked"]
    parts += [f"{number:,} {title}" for title, number in totals.items() if number]
    parts += [count(len(by_cause(report.failures)), "finding")] * bool(report.failures)
    parts += [f"{len(report.stale)} stale in the known differences"] * bool(report.stale)
    return f"{'PASSED' if report.passed else 'FAILED'}: {', '.join(parts)}"


def render(report: Results, reproducers: int = 10) -> str:
    """Reproducers are printed for the first few findings. The files hold them all."""
    lines = [f"primrefs check: {report.heading}", ""]
    failures = by_cause(report.failures)
    for number, finding in enumerate(failures):
        lines += [finding.title, *(f"  {line}" for line in describe(finding)), ""]
        if number < reproducers and len(finding.reproducer) < 2000:
            lines += [textwrap.indent(finding.reproducer, "    "), ""]
    if len(failures) > reproducers or any(len(f.reproducer) >= 2000 for f in failures):
        lines += ["--json and --html give a reproducer for every finding.", ""]
    if ways := ways_to_pass(report.cells):
        lines += [
            *columns([("quantity", "passed as", "elements", "share"), *ways], range(2, 4)),
            "",
        ]

    rows: list[list[object]] = [
        ["op", "checked", "failed", "not covered", "value ULP", "gradient ULP", "result"]
    ]
    for op, cells in by_op(report).items():
        counts = [
            sum(getattr(c, key) for c in cells) for key in ("checked", "failed", "not_covered")
        ]
        errors = [worst_ulp(cells, "value"), worst_ulp(cells, "gradient", "tangent")]
        rows.append([op, *counts, *errors, overall_status(cells)])
    ending = [*notes(report), *report.stale, *report.unmet, verdict(report)]
    return "\n".join([*lines, *columns(rows, range(1, 6)), "", *ending])
