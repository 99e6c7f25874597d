"""Checking a target on every op, in one process or several."""

import concurrent.futures
import functools
import importlib.metadata
import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ...opinfos.foreign import as_spec
from ...opinfos.ops import SPECS
from ...opinfos.samples.draws import BOOL, COMPLEX, FLOATS, INTEGERS
from ...opinfos.samples.regions import REGIONS
from ...opinfos.spec import OpSpec
from ...refs.semantics import PRESETS
from ..errors import UsageError, unknown
from ..reports.report import Report
from .judging import KINDS
from .known import load_known, stale_entries
from .op_check import OpCheck, OpResult
from .source import dtype_name
from .targets.eager import takes_semantics
from .targets.loading import load_target

DTYPES = {dtype_name(dtype): dtype for dtype in BOOL + INTEGERS + FLOATS + COMPLEX}


def check(
    target: Any = "refs",
    *,
    ops: Iterable[Any] | None = None,
    dtypes: Iterable[str | torch.dtype] | None = None,
    device: str = "cpu",
    semantics: str | None = None,
    seed: int = 0,
    known: str | Path | None = None,
    jobs: int | None = 1,
    progress: bool = False,
) -> Report:
    """Run the samples through `target` and judge the results. Bad arguments raise ValueError.

    `target` is a name as on the command line, a dict from aten overloads to callables, or a
    callable that takes a function and example inputs. `ops` holds names, `OpSpec`s or `OpInfo`s.
    `jobs=None` chooses the number of processes; they need a target and ops given by name.
    """
    specs = list(SPECS.values()) if ops is None else _specs(ops)
    chosen = list(DTYPES.values()) if dtypes is None else _dtypes(dtypes)
    if semantics is not None and semantics not in PRESETS:
        raise UsageError(unknown("semantics", semantics, PRESETS))
    if jobs is not None and jobs < 1:
        raise UsageError(f"jobs must be at least 1, not {jobs}")
    require_device(device)
    choices: dict[str, Sequence[str]] = {
        "op": list(dict.fromkeys([*SPECS, *(spec.name for spec in specs)])),
        "kind": KINDS,
        "region": (*REGIONS, "errors"),
        "dtypes": list(DTYPES),
        "semantics": list(PRESETS),
    }
    accepted = [] if known is None else load_known(known, choices)
    loaded = load_target(target)

    def presets(spec: OpSpec) -> Sequence[str]:
        usual = loaded.presets if takes_semantics(spec) else loaded.presets[:1]
        return [semantics] if semantics else usual

    checks = [
        OpCheck(loaded, spec, chosen, presets(spec), device, seed, accepted) for spec in specs
    ]
    portable = isinstance(target, str) and all(SPECS.get(spec.name) is spec for spec in specs)
    if jobs is None:
        shares_well = loaded.is_reentrant and device == "cpu" and len(checks) > 3
        jobs = min(_usable_cores(), 4) if shares_well else 1
    results = (
        _in_processes(target, checks, jobs) if portable and jobs > 1 else map(OpCheck.run, checks)
    )

    version = importlib.metadata.version("primrefs")
    report = Report(
        target=loaded.name, device=device, torch=torch.__version__, primrefs=version, seed=seed
    )
    failures = []
    bar = tqdm(
        results, total=len(checks), unit="op", leave=False, disable=None if progress else True
    )
    for result in bar:
        report.cells += result.cells
        report.findings += result.findings
        report.edges += result.edges
        failures += result.failures
    report.stale = stale_entries(accepted, failures, report, every_dtype=dtypes is None)
    return report


def _specs(ops: Iterable[Any]) -> list[OpSpec]:
    specs = []
    for op in [ops] if isinstance(ops, str) else ops:
        if isinstance(op, str) and op not in SPECS:
            raise UsageError(unknown("op", op, SPECS))
        specs.append(SPECS[op] if isinstance(op, str) else as_spec(op))
    return list(dict.fromkeys(specs))


def _dtypes(dtypes: Iterable[str | torch.dtype]) -> list[torch.dtype]:
    chosen = []
    for dtype in [dtypes] if isinstance(dtypes, (str, torch.dtype)) else dtypes:
        name = str(dtype).removeprefix("torch.")
        found = vars(torch).get(name)  # so that "half" and "long" work too
        if not isinstance(found, torch.dtype) or found not in DTYPES.values():
            raise UsageError(unknown("dtype", name, DTYPES))
        chosen.append(found)
    return list(dict.fromkeys(chosen))


def require_device(device: str) -> None:
    try:
        kind = torch.device(device).type
    except RuntimeError as error:
        raise UsageError(unknown("device", device, ("cpu", "cuda", "cuda:N"))) from error
    if kind == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"no CUDA GPU is available to torch {torch.__version__}")
    try:
        torch.ones(1, device=device).item()
    except Exception as error:
        raise UsageError(f"the device {device} cannot run samples here") from error


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _in_processes(target: str, checks: Sequence[OpCheck], jobs: int) -> Iterator[OpResult]:
    # A fork would inherit torch's thread pools in an unusable state.
    pool = concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        tasks = [
            (target, c.spec.name, c.dtypes, c.presets, c.device, c.seed, c.accepted) for c in checks
        ]
        yield from pool.map(_check_by_name, tasks)
    finally:
        pool.shutdown(cancel_futures=True)


_load_once = functools.cache(load_target)


def _check_by_name(task: tuple[Any, ...]) -> OpResult:
    target, op, *options = task
    torch.set_num_threads(1)
    return OpCheck(_load_once(target), SPECS[op], *options).run()
