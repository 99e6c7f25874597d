"""Several reports side by side.

It runs every reproducer first, and writes nothing if one does not reproduce.
"""

import importlib.metadata
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from primrefs.tools.checking.reports.report import Report
from primrefs.tools.checking.reports.results import Cell, Finding
from primrefs.tools.checking.reports.text import by_op, worst_ulp
from primrefs.tools.files import write_whole

from ..proofs import results
from .fits import HEADING
from .reference import markdown_table

_TITLES = {
    "torch-decomps": "torch's decompositions",
    "compile:inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "refs": "primrefs",
}

_INTRODUCTION = """\
# Scoreboard

This page compares implementations of the ops by [the checker](checker.md). `make scoreboard` runs
the same samples through each, in every dtype, with `--semantics aten`.
It also runs the reproducer of each of the {findings} findings. All of them
reproduce. The reports, with those reproducers, stay in `build/scoreboard/`.

It ran on {device} with torch {torch}, ONNX Runtime {runtime} and seed {seed}.

- A compiler or a decomposition passes if it gives aten's answer or the exact one. aten itself fails
  only where it misses the exact answer in a way that the [op reference](ops.md) does not record.
- Gradients of torch's decompositions come from autograd through them. A compiler that applies them
  after autograd does not have those faults. ONNX Runtime's gradients and strides are not checked.
- Most samples are edge cases, so a failure here says little about ordinary inputs.
"""

_COUNTEREXAMPLES = """\
## Counterexamples from the prover

[The prover](proofs.md) puts the refs' claims to torch's decompositions, in float32. They are the
claims of `STABLE`, which torch does not promise, and aten's kernel can break them too.
Of {total} claims it proves {proved}, leaves {undecided} undecided, and refutes those below.
Each input was replayed in torch.
"""


def reproduces(finding: Finding, names: dict[str, object] | None = None) -> bool:
    """Whether the reproducer fails as the finding says: by its assertion, or by the same error."""
    torch.compiler.reset()
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(finding.reproducer, dict(names or {}))
    except Exception as error:
        expected = (
            finding.got.partition(":")[0] if finding.wanted == "a result" else "AssertionError"
        )
        return type(error).__name__ == expected
    return False


def _score(cells: Sequence[Cell]) -> str:
    checked, failed = sum(c.checked for c in cells), sum(c.failed for c in cells)
    return f"{failed} / {checked}" if checked else "not covered"


def _errors(cells: Sequence[Cell]) -> str:
    single = [cell for cell in cells if cell.dtype == "float32"]
    return f"{worst_ulp(single, 'value')}, {worst_ulp(single, 'gradient')}"


def counterexamples() -> list[str]:
    stored = results.load("torch-decomps")
    counts = Counter(x.verdict for x in stored)
    rows = [[x.op, results.CLAIMS[x.claim], x.detail] for x in stored if x.verdict == "refuted"]
    return [
        _COUNTEREXAMPLES.format(
            total=len(stored), proved=counts["proved"], undecided=counts["not proved"]
        ),
        *markdown_table(["Op", "Claim", "The decomposition"], rows),
    ]


def render(reports: Sequence[Report]) -> str:
    titles = [_TITLES.get(report.target, report.target) for report in reports]
    ops = [by_op(report) for report in reports]
    scores = [[op, *(_score(cells[op]) for cells in ops)] for op in ops[0]]
    shown = ([cell for op in ops[0] for cell in cells[op]] for cells in ops)
    scores.append(["**all**", *(f"**{_score(cells)}**" for cells in shown)])
    counts = [Counter(finding.kind for finding in report.findings) for report in reports]
    kinds = [[kind, *(count[kind] for count in counts)] for kind in sorted(set().union(*counts))]
    errors = [[op, *(_errors(cells[op]) for cells in ops)] for op in ops[0]]
    introduction = _INTRODUCTION.format(
        findings=sum(len(report.findings) for report in reports),
        runtime=importlib.metadata.version("onnxruntime"),
        **{key: getattr(reports[0], key) for key in ("device", "torch", "seed")},
    )
    return "\n".join(
        [
            introduction,
            "## Samples failed, of those checked\n",
            *markdown_table(["Op", *titles], scores),
            "## Findings by kind\n",
            *markdown_table(["Kind", *titles], kinds),
            "## Worst finite error in float32\n",
            "Value and gradient, in ULP as [Accuracy](accuracy.md) counts them.\n",
            *markdown_table(["Op", *titles], errors),
            *counterexamples(),
        ]
    )


def main(page: str, *paths: str) -> None:
    reports = [Report.load(path) for path in paths]
    idle = [f"{r.target}, {f.title}" for r in reports for f in r.findings if not reproduces(f)]
    if idle:
        sys.exit("\n".join(["These findings do not reproduce:", *idle]))
    _, heading, fits = (Path(page).read_text("utf-8") if Path(page).is_file() else "").partition(
        HEADING
    )
    write_whole(page, render(reports) + ("\n" + heading + fits if heading else ""))


if __name__ == "__main__":
    main(*sys.argv[1:])
