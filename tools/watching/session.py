"""A watch from its start to its report."""

import contextlib
import importlib.metadata
import linecache
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Iterator

import torch

from ...decomps.eager.blocks import observing
from ..checking.answers import edge_requests, show_gradients, show_value
from ..checking.evaluation import Depth, evaluate
from ..checking.source import show_call
from ..compat import autograd as internals
from .conditions import watched_ops
from .observer import Observer, Site
from .report import Answer, Finding, Gap, WatchReport

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork)


def _children_so_far() -> tuple[int, str]:
    """Changes whenever a process is forked or spawned. Reading the counter would advance it."""
    return _forks, repr(vars(multiprocessing.process).get("_process_counter"))


@contextlib.contextmanager
def watch() -> Iterator[WatchReport]:
    """Watch all threads during the block, and then report on stderr, also after an exception.

    The report that it yields is filled in when the block ends.
    """
    report = None
    try:
        with watch_silently() as report:
            yield report
    finally:
        if report is not None:
            print(report, file=sys.stderr)


@contextlib.contextmanager
def watch_silently() -> Iterator[WatchReport]:
    version = importlib.metadata.version("primrefs")
    report = WatchReport(torch=str(torch.__version__), primrefs=version)
    with internals.unobserved():
        specs = watched_ops()
    observer = Observer(specs)
    children = _children_so_far()
    if internals.has_compiled():
        report.not_watched.append(Gap(what="code that was compiled before the watch began"))
    try:
        with observing({**specs, internals.SAFE_SOFTMAX: None}, observer):
            yield report
    finally:
        report.calls = observer.calls
        report.not_watched += observer.gaps
        if children != _children_so_far():
            report.not_watched.append(Gap(what="child processes, such as DataLoader workers"))
        report.findings += _findings(list(observer.totals()))


def _findings(totals: list[tuple[Site, int, int]]) -> list[Finding]:
    findings: list[Finding] = []

    def describe() -> None:
        with torch.autograd.set_detect_anomaly(False):
            findings.extend(_finding(*total) for total in totals)

    # A new thread is in none of the program's modes, so the examples run on plain torch.
    if totals:
        thread = threading.Thread(target=describe, name="primrefs-watch")
        thread.start()
        thread.join()
    if len(findings) != len(totals):
        raise RuntimeError("primrefs watch could not run the examples of the edges that it found")
    return findings


def _finding(site: Site, calls: int, elements: int) -> Finding:
    spec = site.spec
    edge = next(edge for edge in spec.edges if edge.name == site.edge)
    assert edge.cure is not None
    request = edge_requests(spec, dtype=edge.dtype)[edge.name]
    installed, stable = (
        Answer(value=show_value(outcome), gradient=show_gradients(outcome))
        for function in (spec.torch_op or spec.op, spec.op)
        for outcome in [evaluate(function, request, Depth.GRADIENT)]
    )
    return Finding(
        file=site.line.file,
        line=site.line.number,
        source=linecache.getline(*site.line).strip(),
        op=spec.name,
        edge=edge.name,
        calls=calls,
        elements=elements,
        says=edge.says,
        example=show_call(spec.name, request.call, torch.float32),
        torch=installed,
        stable=stable,
        cure=edge.cure,
    )
