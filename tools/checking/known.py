"""A backend's accepted differences, in TOML."""

import json
import re
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..errors import UsageError, unknown
from ..files import read_document, require_version
from .reports.report import Report

VERSION = 1
_MEGABYTES = 8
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
        mended = [d for d in entry.dtypes if d not in failing and (every_dtype or d in tried)]
        if cells and (mended or (every_dtype and not failing)):
            where = f" in {', '.join(mended)}" if mended else ""
            stale.append(f"{entry.place}: this entry for {entry.op} matches no failure{where}")
    return stale


def load_known(path: str | Path, choices: dict[str, Sequence[str]]) -> list[Accepted]:
    """`choices` holds the valid names for each key but `reason`."""
    text = read_document(path, _MEGABYTES)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    except ValueError as error:
        raise UsageError(f"{path} holds a number with too many digits") from error
    lines = text.split("\n")
    for key in document.keys() - {"version", "known"}:
        line = _line_of(key, lines, range(len(lines)))
        raise UsageError(f"{path}:{line}: " + unknown("key", key, ("version", "known")))
    require_version(path, document.get("version", VERSION), VERSION)
    tables = document.get("known", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        line = _line_of("known", lines, range(len(lines)))
        raise UsageError(f"{path}:{line}: each entry starts with a line [[known]]")

    starts = [n for n, line in enumerate(lines) if re.match(r"\s*\[\[\s*[\"']?known", line)]
    if len(starts) != len(tables):  # inline tables
        starts = [
            n for n, line in enumerate(lines) for _ in re.findall(r"\{\s*[\"']?\w+[\"']?\s*=", line)
        ]
    starts = [*starts, *[0] * len(tables)][: len(tables)]
    spans = [
        range(a, max(b, a + 1)) for a, b in zip(starts, [*starts[1:], len(lines)], strict=False)
    ]
    return [_entry(path, t, lines, span, choices) for t, span in zip(tables, spans, strict=True)]


def _line_of(key: str, lines: Sequence[str], span: range) -> int:
    """tomllib keeps no positions, so look the key up again."""
    pattern = re.compile(rf"(^|[\[{{,])\s*+[\"']?{re.escape(key[:1000])}[\"']?\s*[=\].]")
    return next((n for n in span if pattern.search(lines[n])), span.start) + 1


def _entry(
    path: str | Path,
    table: dict[str, Any],
    lines: Sequence[str],
    span: range,
    choices: dict[str, Sequence[str]],
) -> Accepted:
    def refuse(key: str, message: str) -> NoReturn:
        raise UsageError(f"{path}:{_line_of(key, lines, span)}: {message}")

    fields = dict(table)
    for key, value in table.items():
        if key not in _KEYS:
            refuse(key, unknown("key", key, _KEYS))
        names = value if key == "dtypes" and isinstance(value, list) else [value]
        if not names or not all(isinstance(name, str) for name in names):
            refuse(key, f"{key} must be {'a list of names' if key == 'dtypes' else 'one string'}")
        if key == "dtypes":
            names = [name.removeprefix("torch.") for name in names]
            fields[key] = tuple(names)
        for name in names if key != "reason" else ():
            if name not in choices[key]:
                refuse(key, unknown("dtype" if key == "dtypes" else key, name, choices[key]))
    place = f"{path}:{span.start + 1}"
    for key in ("op", "reason"):
        if not table.get(key, "").strip():
            raise UsageError(f"{place}: this entry needs its {key}")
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
