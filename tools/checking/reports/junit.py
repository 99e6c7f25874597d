"""A report as JUnit XML: one test case for each op, dtype and preset."""

import re
from xml.etree import ElementTree

from .results import Cell, Results
from .text import by_cause, describe, verdict

_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
"""XML cannot hold these, not even escaped, and a target's error message may."""


def render(report: Results) -> str:
    suite = ElementTree.Element("testsuite", name=f"primrefs check: {report.heading}")
    for cell in report.cells:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=f"primrefs.{cell.op}",
            name=f"{cell.dtype} {cell.semantics}",
        )
        _describe_cell(case, cell, report)
    problems = report.stale + report.unmet if report.checked else [verdict(report)]
    for number, problem in enumerate(problems, start=1):
        case = ElementTree.SubElement(suite, "testcase", classname="primrefs", name=f"run {number}")
        ElementTree.SubElement(case, "failure", message=problem)
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f".//{tag}"))))
    suite.set("errors", "0")

    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    xml = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{_ILLEGAL.sub("?", xml)}\n'


def _describe_cell(case: ElementTree.Element, cell: Cell, report: Results) -> None:
    findings = [
        finding
        for finding in report.findings
        if finding.op == cell.op
        and cell.dtype in finding.dtypes
        and cell.semantics in finding.semantics
        and (finding.reason is None) == (cell.status == "failed")
    ]
    findings = by_cause(findings)
    if cell.status == "failed":
        failure = ElementTree.SubElement(
            case, "failure", message="; ".join(f.title for f in findings)
        )
        failure.text = "\n\n".join(
            "\n".join([f.title, *describe(f), f.reproducer]) for f in findings
        )
    elif cell.status != "passed":
        reasons = dict.fromkeys(finding.reason or "" for finding in findings)
        ElementTree.SubElement(case, "skipped", message="; ".join([cell.status, *reasons]))
