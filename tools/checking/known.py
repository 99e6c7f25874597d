"""A backend's accepted differences, in TOML."""

import itertools
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...decomps.table.toml_files import TomlFile
from ..errors import unknown
from .reports.report import Report

VERSION = 1
_KILOBYTES = 8000
_KEYS = ("op", "kind", "region", "dtypes", "semantics", "reason")


class Failure(NamedTuple):
    """Where a sample failed."""

    op: str
    kind: str
    region: str
    dtype: str
    semantics: str


@dataclass(frozen=True)
class Accepted:
    """One entry. A field that is left out matches everything."""

    place: str
    op: str
    reason: str
    kind: str | None = None
    region: str | None = None
    dtypes: tuple[str, ...] = ()
    semantics: str | None = None

    def matches(self, failure: Failure) -> bool:
        return (
            self.op == failure.op
            and self.kind in (None, failure.kind)
            and self.region in (None, failure.region)
            and self.semantics in (None, failure.semantics)
            and (not self.dtypes or failure.dtype in self.dtypes)
        )


def stale_entries(
    entries: Sequence[Accepted], failures: Collection[Failure], report: Report, every_dtype: bool
) -> list[str]:
    """The entries that this run could have met and did not. Each listed dtype must fail."""
    stale = []
    for entry in entries:
        if report.regions and entry.region not in report.regions:
            continue
        cells = [
            c for c in report.cells if c.op == entry.op and entry.semantics in (None, c.semantics)
        ]
        failing = {failure.dtype for failure in failures if entry.matches(failure)}
        tried = {cell.dtype for cell in cells}
        fixed = [d for d in entry.dtypes if d not in failing and (every_dtype or d in tried)]
        if cells and (fixed or (every_dtype and not failing)):
            where = f" in {', '.join(fixed)}" if fixed else ""
            stale.append(f"{entry.place}: this entry for {entry.op} matches no failure{where}")
    return stale


def load_known(path: str | Path, choices: dict[str, Sequence[str]]) -> list[Accepted]:
    """`choices` holds the valid names for each key but `reason`. A bad file raises ValueError."""
    file = TomlFile(path, VERSION, _KILOBYTES)
    for key in file.keys.keys() - {"version", "known"}:
        raise file.error(unknown("key", key, ("version", "known")), key)
    tables = file.keys.get("known", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise file.error("each entry starts with a line [[known]]", "known")

    # An entry starts at its heading, or inline at its brace.
    opening = re.compile(r"""^\s*\[\[\s*["']?known|(?:^|[\[,])\s*+\{""")
    starts = [n for n, line in enumerate(file.lines) for _ in opening.findall(line)]
    if len(starts) != len(tables):
        starts = [0] * len(tables)
    spans = [range(a, max(b, a + 1)) for a, b in itertools.pairwise([*starts, len(file.lines)])]
    return [_entry(file, *pair, choices) for pair in zip(tables, spans, strict=True)]


def _entry(
    file: TomlFile, table: dict[str, Any], span: range, choices: dict[str, Sequence[str]]
) -> Accepted:
    fields = dict(table)
    for key, value in table.items():
        if key not in _KEYS:
            raise file.error(unknown("key", key, _KEYS), key, within=span)
        names = value if key == "dtypes" and isinstance(value, list) else [value]
        if not names or not all(isinstance(name, str) for name in names):
            form = "a list of names" if key == "dtypes" else "one string"
            raise file.error(f"{key} must be {form}", key, within=span)
        if key == "dtypes":
            names = [name.removeprefix("torch.") for name in names]
            fields[key] = tuple(names)
        for name in names if key != "reason" else ():
            if name not in choices[key]:
                what = "dtype" if key == "dtypes" else key
                raise file.error(unknown(what, name, choices[key]), key, name, span)
    place = f"{file.path}:{span.start + 1}"
    for key in ("op", "reason"):
        if not table.get(key, "").strip():
            raise ValueError(f"{place}: this entry needs its {key}")
    return Accepted(place=place, **fields)


def draft_known(report: Report) -> str:
    """A file that accepts the report's findings. Those already accepted keep their reasons."""
    lines = [f"version = {VERSION}"]
    for finding in report.findings:
        entry = {
            "op": finding.op,
            "kind": finding.kind,
            "region": finding.region,
            "dtypes": finding.dtypes,
            **({"semantics": finding.semantics[0]} if len(finding.semantics) == 1 else {}),
            "reason": finding.reason
            or f"Not yet explained: {finding.input} gives {finding.got}, not {finding.wanted}",
        }
        # A JSON string or list of strings is a TOML one too.
        pairs = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items()]
        lines += ["", "[[known]]", *pairs]
    return "\n".join(lines) + "\n"
