"""What a check found, and its JSON form."""

import json
import re
import sys
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Self, get_args

from ...errors import UsageError
from ...files import read_document, require_version

FORMAT = "primrefs-check"
VERSION = 1
NO_GRADIENT = "no gradient"

REQUIREMENTS = {"gradients": "no_gradient", "coverage": "not_covered"}
"""What a run can require, and the count in a cell that must then be 0."""

_OPTIONAL = {"no_gradient", "not_run", "judged", "passes", "detail", "regions", "required"}
"""The keys that a file may lack. They are left out where they are empty."""
_MEGABYTES = 64
_BROKEN_TEXT = re.compile("[\ud800-\udc7f\udd00-\udfff]")
"""Half a surrogate pair, but for those by which Python holds a file name's undecodable bytes."""


@dataclass(kw_only=True)
class Cell:
    """The samples of one op in one dtype under one preset."""

    op: str
    dtype: str
    semantics: str
    checked: int = 0
    not_covered: int = 0
    failed: int = 0
    accepted: int = 0
    """Samples whose every failure is in the user's file of known differences."""
    worst_ulp: dict[str, float] = field(default_factory=dict)
    """By kind of quantity. A kind that the target does not compute is absent."""
    known: dict[str, int] = field(default_factory=dict)
    """The elements at which each of aten's recorded inexactnesses was met."""
    profile: list[list[float]] = field(default_factory=list)
    """Pairs of an input and the worst error of the value near it."""
    no_gradient: int = 0
    """Samples that have a gradient, and for which the target gave only a value."""
    not_run: int = 0
    """Those of the samples not covered that were left out because the target kept dying."""
    judged: dict[str, int] = field(default_factory=dict)
    """The samples in which each kind of quantity was judged."""
    passes: dict[str, int] = field(default_factory=dict)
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
    samples: int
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
class Report:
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

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, "passed": self.passed, **_keys(self)}
        return json.dumps(document, indent=1, allow_nan=False, default=_keys) + "\n"

    @classmethod
    def load(cls, path: str | Path) -> Self:
        text = read_document(path, _MEGABYTES)
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path} is not JSON: {error}") from error
        except TypeError as error:
            raise UsageError(f"{path} is damaged: {error}") from error
        except ValueError as error:
            raise UsageError(f"{path} holds a number with too many digits") from error
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise UsageError(f"{path} is not a report of primrefs check")
        require_version(path, document.get("version"), VERSION)
        try:
            report: Self = _build(cls, document, "the report")
        except TypeError as error:
            raise UsageError(f"{path} is damaged: {error}") from error
        return report


def _keys(part: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(part).items() if value or key not in _OPTIONAL}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise TypeError("an object has the same key twice")
    return found


def _build(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type `kind`, or a TypeError that says what does not fit."""
    origin, arguments = getattr(kind, "__origin__", kind), get_args(kind)
    parts = fields(kind) if is_dataclass(kind) else ()
    allowed: Any = dict if parts else (int, float) if kind is float else origin
    if not isinstance(value, allowed) or isinstance(value, bool):
        raise TypeError(f"{where} has the wrong type")
    if isinstance(value, (int, float)) and not abs(value) <= sys.float_info.max:
        raise TypeError(f"{where} holds a number that is not finite or is too large")
    if isinstance(value, str) and _BROKEN_TEXT.search(value):
        raise TypeError(f"{where} is not valid Unicode")
    for part in parts:
        if part.name not in value and part.name not in _OPTIONAL:
            raise TypeError(f"{where} lacks the key {part.name!r}")
    if parts:
        present = [part for part in parts if part.name in value]
        return origin(**{p.name: _build(p.type, value[p.name], p.name) for p in present})
    if origin is list:
        return [_build(arguments[0], item, where) for item in value]
    if origin is dict:
        return {key: _build(arguments[1], item, where) for key, item in value.items()}
    return value
