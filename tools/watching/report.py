"""What a watch found, as text and as JSON."""

import json
import textwrap
from dataclasses import asdict, dataclass, field

from ..reports.text import columns, count

FORMAT = "primrefs-watch"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Answer:
    value: str
    gradient: str | None

    def __str__(self) -> str:
        return f"value {self.value}" + (f", gradient {self.gradient}" if self.gradient else "")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """All the calls of one op from one line that met one edge."""

    file: str
    line: int
    source: str
    op: str
    edge: str
    calls: int
    elements: int
    says: str
    example: str
    torch: Answer
    """What the installed torch gives for the example."""
    stable: Answer
    cure: str


@dataclass(frozen=True, kw_only=True)
class Gap:
    """Something that ran without being watched."""

    what: str
    file: str | None = None
    line: int | None = None


@dataclass(kw_only=True)
class WatchReport:
    """It is filled in when the watch ends."""

    torch: str
    primrefs: str
    calls: int = 0
    """How many calls of the watched ops were seen."""
    findings: list[Finding] = field(default_factory=list)
    not_watched: list[Gap] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n"

    def __str__(self) -> str:
        lines = []
        for finding in self.findings:
            lines += [*self._describe(finding), ""]
        for gap in self.not_watched:
            lines.append(f"{gap.file}:{gap.line}: " * bool(gap.file) + f"not watched: {gap.what}")
        found = count(len(self.findings), "finding") if self.findings else "no findings"
        return "\n".join(
            [*lines, f"primrefs watch: {found} in {count(self.calls, 'watched call')}"]
        )

    def _describe(self, finding: Finding) -> list[str]:
        rows: list[list[object]] = [
            ["met by", f"{count(finding.elements, 'element')} in {count(finding.calls, 'call')}"],
            ["example", finding.example],
            [f"torch {self.torch}", finding.torch],
            ["STABLE", finding.stable],
        ]
        rows += [["", line] for line in textwrap.wrap(finding.says, 76)]
        rows.append(["cure", finding.cure])
        return [
            f"{finding.file}:{finding.line}: {finding.op}: {finding.edge}",
            *[f"    {finding.source}"] * bool(finding.source),
            *(f"  {line}" for line in columns(rows)),
        ]
