"""What a check found, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, get_args

from ..errors import UsageError
from ..files import read_text

FORMAT = "primrefs-check"
VERSION = 1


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

    @property
    def checked(self) -> int:
        return sum(cell.checked for cell in self.cells)

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.reason is None]

    @property
    def passed(self) -> bool:
        """A run that checked nothing has not passed."""
        return self.checked > 0 and not self.failures and not self.stale

    @property
    def heading(self) -> str:
        return f"{self.target} on {self.device}, torch {self.torch}, seed {self.seed}"

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, "passed": self.passed, **asdict(self)}
        return json.dumps(document, indent=1, allow_nan=False) + "\n"

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            document = json.loads(read_text(path))
        except (json.JSONDecodeError, RecursionError) as error:
            raise UsageError(f"{path} is not JSON: {error}") from error
        if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
            raise UsageError(f"{path} is not a report of primrefs check")
        if (version := document.pop("version", None)) != VERSION:
            raise UsageError(f"{path} has format version {version!r}; this release reads {VERSION}")
        document.pop("passed", None)
        try:
            report: Self = _build(cls, document, "the report")
        except TypeError as error:
            raise UsageError(f"{path} is damaged: {error}") from error
        return report


def _build(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type `kind`, or a TypeError that says what does not fit."""
    origin, arguments = getattr(kind, "__origin__", kind), get_args(kind)
    fields = getattr(kind, "__dataclass_fields__", None)
    allowed: Any = dict if fields else (int, float) if kind is float else origin
    if not isinstance(value, allowed):
        raise TypeError(f"{where} has the wrong type")
    if fields:
        return kind(**{k: _build(f.type, value[k], k) for k, f in fields.items() if k in value})
    if origin is list:
        return [_build(arguments[0], item, where) for item in value]
    if origin is dict:
        return {key: _build(arguments[1], item, where) for key, item in value.items()}
    return value
