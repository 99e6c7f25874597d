"""Joins the rows in a progress.json of `cuda.py` into each step's reports, beside that file."""

import importlib
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree


def _tool(name: str) -> Any:
    return importlib.import_module(f"primrefs.tools.{name}")


def _checks(results: Sequence[str]) -> dict[str, str]:
    reports = []
    with tempfile.TemporaryDirectory() as folder:
        for result in results:
            (path := Path(folder, "report.json")).write_text(result, "utf-8")
            reports.append(_tool("checking.reports.report").Report.load(path))
    joined, *others = reports
    for report in others:
        joined.cells += report.cells
        joined.findings += report.findings
        joined.edges += report.edges
    text, html = (_tool(f"checking.reports.{kind}").render(joined) for kind in ("text", "html"))
    return {"txt": f"{text}\n", "json": joined.to_json(), "html": html}


def _tests(results: Sequence[str]) -> dict[str, str]:
    joined = ElementTree.Element("testsuites")
    for result in results:
        joined.extend(ElementTree.fromstring(result))
    return {"xml": ElementTree.tostring(joined, "unicode")}


def _bench(results: Sequence[str]) -> dict[str, str]:
    joined, *others = map(json.loads, results)
    for report in others:
        for part, rows in report["parts"].items():
            joined["parts"].setdefault(part, []).extend(rows)
    tables = importlib.import_module("dev.bench.page").blocks(joined["parts"])
    text = "".join(f"## {name}\n\n{table}\n\n" for name, table in tables.items())
    return {"txt": text, "json": json.dumps(joined, indent=1) + "\n"}


def write(folder: Path, step: str, rows: Mapping[str, Any]) -> None:
    results = [row["result"] for row in rows.values() if row["result"]]
    reports = {"tests": _tests, "bench": _bench}.get(step, _checks)(results) if results else {}
    # A check's report holds its findings, but only the log says why a row ended without one.
    logs = "".join(
        f"### {name} exited with {row['status']}\n{row['log']}\n"
        for name, row in rows.items()
        if step == "tests" or (row["status"] and (step == "bench" or not row["result"]))
    )
    reports["txt"] = logs + reports.get("txt", "")
    for suffix, text in reports.items():
        _tool("files").write_whole(folder / f"{step}.{suffix}", text)


if __name__ == "__main__":
    progress = Path(sys.argv[1])
    for step, rows in json.loads(progress.read_bytes())["rows"].items():
        if rows:
            write(progress.parent, step, rows)
