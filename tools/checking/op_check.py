"""Checking one op: its samples through the target, judged, and the failures grouped."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...opinfos.oracles.cases import Arguments
from ...opinfos.oracles.expected import VALUE
from ...opinfos.samples.draws import FLOATS, is_inexact
from ...opinfos.spec import OpSpec, build_args
from ..reports.report import Cell, EdgeAnswer, Finding
from .answers import edge_requests, show_gradients, show_value
from .error_profile import ErrorProfile
from .evaluation import Depth, Outcome, Request, evaluate
from .judging import Judge, Mismatch, Verdict
from .known import Accepted, Failure
from .reproducers import reproducer
from .source import dtype_name, literal, show_call
from .targets.eager import Target


class Prepared(NamedTuple):
    request: Request
    aten: Outcome | None


class Failed(NamedTuple):
    where: Failure
    request: Request
    mismatch: Mismatch
    with_gradients: bool


@dataclass
class OpResult:
    cells: list[Cell] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    edges: list[EdgeAnswer] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class OpCheck:
    target: Target
    spec: OpSpec
    dtypes: Sequence[torch.dtype]
    presets: Sequence[str]
    device: str
    seed: int
    accepted: Sequence[Accepted]

    def run(self) -> OpResult:
        result = OpResult()
        failed: list[Failed] = []
        with warnings.catch_warnings():
            # Samples at the edges draw warnings by the hundred, and none is a finding.
            warnings.simplefilter("ignore")
            for dtype in self.dtypes:
                samples = self._samples(dtype)
                for semantics in self.presets if samples else ():
                    failed += self._check_cell(dtype, semantics, samples, result)
            result.findings = self._findings(failed)
        result.failures = list(dict.fromkeys(failure.where for failure in failed))
        return result

    def _samples(self, dtype: torch.dtype) -> list[Prepared]:
        """With aten's answers and the exact ones. They do not depend on the target."""
        return [self._prepare(region, call) for region, call in self._calls(dtype)]

    def _calls(self, dtype: torch.dtype) -> Iterator[tuple[str, Arguments]]:
        if dtype not in self.spec.dtypes:
            return
        yield from self.spec.calls(self.device, dtype, self.seed)
        for bad in self.spec.bad_calls:
            # A call in a dtype that the op lacks goes with float32.
            if dtype == (bad.dtype if bad.dtype in self.spec.dtypes else torch.float32):
                yield "errors", Arguments(build_args(bad.args, bad.dtype, self.device), {})

    def _prepare(self, region: str, call: Arguments) -> Prepared:
        kernel, plain = self.spec.torch_op, Request(region, call)
        first = evaluate(kernel or self.spec.op, plain, Depth.VALUE)
        if region == "errors":
            return Prepared(Request(region, call, may_raise=True), first)
        tensor = next(x for x in call.args if isinstance(x, Tensor))
        # For an op that torch lacks, there is only its own word on the result's dtype.
        dtype = first.results[VALUE].dtype if first.error is None else tensor.dtype
        case = self.spec.oracle.bind(call, dtype, self.spec.edges)
        request = Request(region, call, case, may_raise=bool(kernel and first.error))
        if kernel is None or first.error is not None:
            return Prepared(request, first if kernel else None)
        aten = evaluate(kernel, request, Depth.GRADIENT)
        if aten.error is None:
            return Prepared(request, aten)
        return Prepared(replace(request, differentiable=False), first)

    def _judge(self, semantics: str) -> Judge:
        standard = self.target.standard(semantics)
        return Judge(self.spec, standard, semantics == "stable", self.target.has_strides)

    def _check_cell(
        self, dtype: torch.dtype, semantics: str, samples: Sequence[Prepared], result: OpResult
    ) -> list[Failed]:
        cell = Cell(op=self.spec.name, dtype=dtype_name(dtype), semantics=semantics)
        probes = edge_requests(self.spec, self.device, dtype)
        requests = [*(sample.request for sample in samples), *probes.values()]
        outcomes = self.target.run(self.spec, requests, semantics)

        # A target that refuses every call has not thereby got the refusals right.
        covered = any(o for s, o in zip(samples, outcomes, strict=False) if not s.request.may_raise)
        failed, known, profile = [], Counter[str](), ErrorProfile()
        for (request, aten), outcome in zip(samples, outcomes, strict=False):
            if outcome is None or not covered:
                cell.not_covered += 1
                continue
            verdict = self._judge(semantics)(request, outcome, aten)
            found = [
                Failed(
                    Failure(cell.op, mismatch.kind, request.region, cell.dtype, semantics),
                    request,
                    mismatch,
                    outcome.with_gradients,
                )
                for mismatch in verdict.mismatches
            ]
            failed += found
            cell.checked += 1
            if any(self._reason(failure) is None for failure in found):
                cell.failed += 1
            elif found:
                cell.accepted += 1
            known += verdict.known
            if request.case is not None and request.case.dtype == dtype:
                for kind, error in verdict.worst.items():
                    cell.worst_ulp[kind] = max(cell.worst_ulp.get(kind, 0.0), _short(error))
                if dtype in FLOATS and verdict.value_errors is not None:
                    profile.add(request.case.abscissa(), verdict.value_errors)
        cell.known = dict(known)
        cell.profile = [[x, _short(error)] for x, error in profile.points()]
        result.cells.append(cell)

        for (edge, probe), outcome in zip(probes.items(), outcomes[len(samples) :], strict=True):
            if outcome is not None and covered:
                result.edges.append(
                    EdgeAnswer(
                        op=cell.op,
                        edge=edge,
                        semantics=semantics,
                        input=show_call(cell.op, probe.call, torch.float32),
                        value=show_value(outcome),
                        gradient=show_gradients(outcome),
                    )
                )
        return failed

    def _reason(self, failure: Failed) -> str | None:
        return next((e.reason for e in self.accepted if e.matches(failure.where)), None)

    def _findings(self, failed: Sequence[Failed]) -> list[Finding]:
        groups: dict[tuple[str, str, str | None], list[Failed]] = {}
        for failure in failed:
            key = (failure.where.kind, failure.where.region, self._reason(failure))
            groups.setdefault(key, []).append(failure)
        shown = self._shrunk([min(group, key=_awkwardness) for group in groups.values()])
        return [
            self._finding(group, example, reason)
            for ((_, _, reason), group), example in zip(groups.items(), shown, strict=True)
        ]

    def _shrunk(self, failures: Sequence[Failed]) -> list[Failed]:
        """For each failure, the smallest excerpt of its sample that fails in the same way."""
        smallest = list(failures)
        for semantics in self.presets:
            trials = [
                (number, self._prepare(failure.request.region, call))
                for number, failure in enumerate(failures)
                if failure.where.semantics == semantics
                for call in reversed(_excerpts(failure))
            ]
            outcomes = self.target.run(
                self.spec, [replace(t.request, alone=True) for _, t in trials], semantics
            )
            for (number, (request, aten)), outcome in zip(trials, outcomes, strict=True):
                verdict = self._judge(semantics)(request, outcome, aten) if outcome else Verdict()
                for mismatch in verdict.mismatches:
                    if mismatch.kind == failures[number].where.kind:
                        smallest[number] = failures[number]._replace(
                            request=request, mismatch=mismatch
                        )
        return smallest

    def _finding(self, group: Sequence[Failed], example: Failed, reason: str | None) -> Finding:
        where, request, mismatch, with_gradients = example
        return Finding(
            op=where.op,
            kind=where.kind,
            region=where.region,
            samples=len({(id(f.request), f.where.semantics) for f in group}),
            dtypes=list(dict.fromkeys(f.where.dtype for f in group)),
            semantics=list(dict.fromkeys(f.where.semantics for f in group)),
            input=show_call(where.op, request.call),
            quantity=self._describe(request, mismatch),
            got=_show(mismatch.got, request),
            wanted=_show(mismatch.wanted, request),
            judge=mismatch.judge,
            reproducer=reproducer(
                self.target, self.spec, request, where.semantics, mismatch, with_gradients
            ),
            reason=reason,
        )

    def _describe(self, request: Request, mismatch: Mismatch) -> str:
        if mismatch.kind in ("mutation", "aliasing"):
            return f"argument {mismatch.index[0]}"
        if isinstance(mismatch.got, (str, tuple, list, torch.dtype)):
            return "outcome" if mismatch.kind == "error" else mismatch.kind
        names = self.spec.oracle.operand_names
        by = " and ".join(
            names[i] if i < len(names) else f"argument {i}" for i in mismatch.quantity.by
        )
        title = {"second": "second derivative"}.get(mismatch.quantity.kind, mismatch.quantity.kind)
        distance = f", {mismatch.ulp:.3g} ULP off" if math.isfinite(mismatch.ulp) else ""
        return f"{title}{f' by {by}' if by else ''} at {list(mismatch.index)}{distance}"


def _show(x: object, request: Request) -> str:
    if isinstance(x, (float, complex)) and request.case and is_inexact(request.case.dtype):
        return literal(x, request.case.dtype)
    return str(x)


def _excerpts(failure: Failed) -> list[Arguments]:
    case, mismatch = failure.request.case, failure.mismatch
    if case is not None and mismatch.kind == "error" and case.cotangent.numel():
        return case.excerpts(VALUE, (0,) * case.cotangent.ndim)
    if case is None or isinstance(mismatch.got, (str, tuple, list, torch.dtype)):
        return []
    return case.excerpts(mismatch.quantity, mismatch.index)


def _awkwardness(failure: Failed) -> tuple[bool, int]:
    """Float32 reads best, and then whatever is small."""
    size = sum(x.numel() for x in failure.request.call.args if isinstance(x, Tensor))
    return failure.where.dtype != "float32", size


def _short(number: float) -> float:
    """Three digits of an error. It stops at 1e18, since JSON has no inf."""
    return float(f"{min(number, 1e18):.3g}")
