"""What a check found."""

import sys
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

NO_GRADIENT = "no gradient"

REQUIREMENTS = {"gradients": "no_gradient", "coverage": "not_covered"}
"""What a run can require, and the count in a cell that must then be 0."""

QUANTITIES = {
    "value": "value",
    "gradient": "gradient",
    "tangent": "forward mode",
    "second": "second order",
}
"""Each kind of quantity that is judged, and what a report calls it."""

LARGEST_ERROR = 1e18
"""In ULP. Errors stop here, since JSON has no inf."""

_Ulp = Annotated[float, Meta(ge=0, le=LARGEST_ERROR)]
_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Count = Annotated[int, Meta(ge=0, le=2**62)]


@dataclass(kw_only=True)
class Cell:
    """The samples of one op in one dtype under one preset."""

    op: str
    dtype: str
    semantics: str
    checked: _Count = 0
    not_covered: _Count = 0
    failed: _Count = 0
    accepted: _Count = 0
    """Samples whose every failure is in the user's file of known differences."""
    worst_ulp: dict[str, _Ulp] = field(default_factory=dict)
    """By kind of quantity. A kind that the target does not compute is absent."""
    known: dict[str, _Count] = field(default_factory=dict)
    """The elements at which each of aten's recorded inexactnesses was met."""
    profile: list[list[_Finite]] = field(default_factory=list)
    """Pairs of an input and the worst error of the value near it."""
    no_gradient: _Count = 0
    """Samples that have a gradient, and for which the target gave only a value."""
    not_run: _Count = 0
    """Those of the samples not covered that were left out because the target kept dying."""
    judged: dict[str, _Count] = field(default_factory=dict)
    """The samples in which each kind of quantity was judged."""
    passes: dict[str, _Count] = field(default_factory=dict)
    """The elements that passed in each way, by "QUANTITY: WAY"."""

    @property
    def status(self) -> str:
        if self.failed:
            return "failed"
        return "known" if self.accepted else "passed" if self.checked else "not covered"


@dataclass(kw_only=True)
class Finding:
    """All failures of one op, kind and region, shown by the smallest."""

    op: str
    kind: str
    region: str
    samples: _Count
    dtypes: list[str]
    semantics: list[str]
    input: str
    quantity: str
    got: str
    wanted: str
    judge: str
    reproducer: str
    reason: str | None = None
    """Why the user's file of known differences accepts it."""
    detail: str = ""
    """The whole of an error's message, or the end of what a dying target wrote to stderr."""

    @property
    def title(self) -> str:
        return f"{self.op}: {self.kind} in {self.region}"


@dataclass(kw_only=True)
class EdgeAnswer:
    """What the target gives for the example of one edge, right or wrong."""

    op: str
    edge: str
    semantics: str
    input: str
    value: str
    gradient: str | None


@dataclass(kw_only=True)
class Results:
    target: str
    device: str
    torch: str
    primrefs: str
    seed: int
    cells: list[Cell] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    edges: list[EdgeAnswer] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    """Entries of the file of known differences that matched no failure."""
    regions: list[str] = field(default_factory=list)
    """Those that the run kept to, if it did not take all."""
    required: list[str] = field(default_factory=list)

    def total(self, count: str) -> int:
        return sum(getattr(cell, count) for cell in self.cells)

    @property
    def unmet(self) -> list[str]:
        """A line for each requirement that the target falls short of."""
        lines = []
        for name, count in REQUIREMENTS.items():
            ops = dict.fromkeys(cell.op for cell in self.cells if getattr(cell, count))
            if ops and name in self.required:
                lines.append(f"the run requires {name}, with gaps in {', '.join(ops)}")
        return lines

    @property
    def checked(self) -> int:
        return self.total("checked")

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.reason is None]

    @property
    def passed(self) -> bool:
        """A run that checked nothing has not passed."""
        return self.checked > 0 and not (self.failures or self.stale or self.unmet)

    @property
    def heading(self) -> str:
        only = f", only {', '.join(self.regions)}" if self.regions else ""
        return f"{self.target} on {self.device}, torch {self.torch}, seed {self.seed}{only}"
