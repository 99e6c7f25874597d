"""`primrefs diff`: what changed between two reports."""

import argparse
from collections.abc import Iterator
from typing import Any

from ...files import show
from .report import Report
from .results import EdgeAnswer


def changes(before: Report, after: Report) -> list[str]:
    """Presets are paired by name, or with each other if each report has a single one."""
    presets = [{cell.semantics for cell in report.cells} for report in (before, after)]
    if all(len(names) == 1 for names in presets):
        pairs = [(*presets[0], *presets[1])]
    else:
        pairs = [(name, name) for name in sorted(presets[0] | presets[1])]
    return [
        line + (f" (under {a})" if len(pairs) > 1 else "")
        for a, b in pairs
        for compare in (_edges, _findings, _cells)
        for line in compare(before, a, after, b)
    ]


def _edges(before: Report, a: str, after: Report, b: str) -> Iterator[str]:
    def answers(report: Report, semantics: str) -> dict[tuple[str, str], EdgeAnswer]:
        return {(e.op, e.input): e for e in report.edges if e.semantics == semantics}

    later = answers(after, b)
    for key, old in answers(before, a).items():
        for part in ("value", "gradient") if key in later else ():
            was, now = getattr(old, part), getattr(later[key], part)
            if was != now and None not in (was, now):
                example = f"{old.input} gave {was}, and now {now}"
                yield f"{old.op}: the {part} changed where {old.edge}: {example}"


def _findings(before: Report, a: str, after: Report, b: str) -> Iterator[str]:
    for verb, one, preset, other, other_preset in (
        ("new", after, b, before, a),
        ("gone", before, a, after, b),
    ):
        # A finding is not gone from a dtype that the other run did not check.
        tried = {(c.op, c.dtype) for c in other.cells if c.semantics == other_preset and c.checked}
        shared = {
            (f.title, d) for f in other.findings if other_preset in f.semantics for d in f.dtypes
        }
        for f in one.findings:
            dtypes = [d for d in f.dtypes if (f.op, d) in tried and (f.title, d) not in shared]
            if dtypes and preset in f.semantics and f.region in (other.regions or [f.region]):
                example = f"{f.input} gives {f.got}, not {f.wanted}"
                where = f"{f.kind} in {f.region} ({', '.join(dtypes)})"
                yield f"{f.op}: {verb} finding, {where}: {example}"


def _cells(before: Report, a: str, after: Report, b: str) -> Iterator[str]:
    old, new = (
        {(c.op, c.dtype): c for c in report.cells if c.semantics == semantics and c.checked}
        for report, semantics in ((before, a), (after, b))
    )
    for which, one, other in (("first", old, new), ("second", new, old)):
        missing: dict[str, list[str]] = {}
        for op, dtype in (key for key in one if key not in other):
            missing.setdefault(op, []).append(dtype)
        for op, dtypes in missing.items():
            yield f"{op}: only the {which} report covers {', '.join(dtypes)}"
        for (op, dtype), cell in one.items():
            rival = other.get((op, dtype), cell)
            if rival.no_gradient and "gradient" in cell.worst_ulp.keys() - rival.worst_ulp.keys():
                yield f"{op}: only the {which} report has gradients in {dtype}"
    for (op, dtype), cell in old.items():
        for kind, was in cell.worst_ulp.items() if (op, dtype) in new else ():
            now = new[op, dtype].worst_ulp.get(kind)
            # Smaller moves are rounding luck.
            if now is not None and max(was, now) > 2 * min(was, now) + 1:
                yield f"{op}: the worst {kind} error in {dtype} went from {was:g} to {now:g} ULP"


def render(before: Report, after: Report) -> str:
    lines = changes(before, after) or ["No changes."]
    return "\n".join([f"before: {before.heading}", f"after:  {after.heading}", "", *lines])


def add_parser(commands: Any) -> None:
    diff = commands.add_parser("diff", help="say what changed between two JSON reports")
    diff.set_defaults(run=_diff)
    diff.add_argument("before", metavar="A.json")
    diff.add_argument("after", metavar="B.json")


def _diff(options: argparse.Namespace) -> int:
    before, after = Report.load(options.before), Report.load(options.after)
    show(render(before, after))
    return 1 if changes(before, after) else 0
