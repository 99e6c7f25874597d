"""Holding one outcome against the two judges: exact arithmetic, and the aten kernel."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ...opinfos.edges import KnownDifference, KnownRefusal
from ...opinfos.oracles.cases import Case
from ...opinfos.oracles.expected import VALUE, Expected, Quantity, identical, ulp, widest
from ...opinfos.samples.draws import is_inexact
from ...opinfos.spec import OpSpec
from ..errors import one_line
from .evaluation import Depth, Outcome, Request, evaluate

KINDS = (
    *("error", "dtype", "shape", "strides", "mutation", "aliasing"),
    *("value", "nan-inf", "zero-sign", "gradient", "forward-mode", "second-order"),
)
_DERIVATIVE_KINDS = {"gradient": "gradient", "tangent": "forward-mode", "second": "second-order"}

_SPARE_ULP = 2
"""What an outside target gets on top of the op's bound and aten's own error."""
_MOST_BORROWED_ULP = 64
"""Where aten is known to be inexact, its worst error in a sample counts for all, up to this."""


class Standard(Enum):
    REFERENCE = "the exact answer, and aten's too unless the difference is a recorded one"
    EXACT = "the exact answer"
    KERNEL = "the exact answer, unless the difference is a recorded one"
    DIFFERENTIAL = "aten's answer, and where it is another, all that REFERENCE asks"
    BACKEND = "aten's answer or the exact one"


@dataclass(frozen=True)
class Mismatch:
    kind: str
    got: Any
    wanted: Any
    judge: str = "aten"
    quantity: Quantity = VALUE
    index: tuple[int, ...] = ()
    tolerance: float = 0.0
    """The distance from `wanted` that would have passed."""
    ulp: float = math.inf
    elements: int = 1


@dataclass
class Verdict:
    mismatches: list[Mismatch] = field(default_factory=list)
    worst: dict[str, float] = field(default_factory=dict)
    """The largest finite distance from the exact answer, by kind of quantity."""
    known: Counter[str] = field(default_factory=Counter)
    """The elements that each known difference excused."""
    value_errors: Tensor | None = None


@dataclass(frozen=True)
class Judge:
    spec: OpSpec
    standard: Standard
    stable: bool
    strides: bool

    def __call__(self, request: Request, outcome: Outcome, aten: Outcome | None) -> Verdict:
        verdict, case = Verdict(), request.case
        if aten is not None and aten.error is not None:
            if (refusal := self._known_refusal(request, aten.error, "aten")) is not None:
                verdict.known[refusal.name] += 1
                if case is None and outcome.error is not None:
                    return verdict  # the call has a second fault
            elif not self._departs(case):
                verdict.mismatches += self._missing_error(request, outcome.error, aten.error)
                return verdict
            aten = None
        if outcome.error is not None:
            if (refusal := self._known_refusal(request, outcome.error, "ref")) is not None:
                verdict.known[refusal.name] += 1
            else:
                verdict.mismatches.append(Mismatch("error", one_line(outcome.error), "a result"))
            return verdict

        assert case is not None
        verdict.mismatches += _form(case, outcome, aten if self.strides else None)
        if not any(mismatch.kind in ("dtype", "shape") for mismatch in verdict.mismatches):
            for quantity, got in outcome.results.items():
                if quantity in case.expected and got.numel():
                    _Comparison(self, request, case, quantity, got, aten, verdict).run()
        return verdict

    def _departs(self, case: Case | None) -> bool:
        """Whether `STABLE` gives a result for this call, which aten refuses."""
        if not self.stable or case is None:
            return False
        # An empty result has no element to carry the convention.
        return bool(case.expected[VALUE].convention.any()) or any(
            edge.before_promotion and edge.convention and case.lies_on(edge) for edge in case.edges
        )

    def _known_refusal(self, request: Request, error: Exception, by: str) -> KnownRefusal | None:
        for refusal in self.spec.refusals if self.standard is Standard.DIFFERENTIAL else ():
            in_force = refusal.by == by and (self.stable or not refusal.only_stable)
            if (
                in_force
                and re.search(refusal.message, str(error))
                and refusal.applies(*request.call.args)
            ):
                return refusal
        return None

    def _missing_error(
        self, request: Request, got: Exception | None, wanted: Exception
    ) -> list[Mismatch]:
        if self.standard in (Standard.REFERENCE, Standard.DIFFERENTIAL):
            excused = isinstance(got, type(wanted))
        else:
            # Compilers wrap errors in types of their own, and a backend may take more dtypes.
            dtype = getattr(request.call.args[0], "dtype", self.spec.dtypes[0])
            lacks_kernel = isinstance(wanted, NotImplementedError) or dtype not in self.spec.dtypes
            excused = got is not None or lacks_kernel
        outcome = "a result" if got is None else one_line(got)
        return [] if excused else [Mismatch("error", outcome, type(wanted).__name__)]


def _form(case: Case, outcome: Outcome, aten: Outcome | None) -> list[Mismatch]:
    result, found = outcome.results[VALUE], []
    if outcome.mutated is not None:
        found.append(Mismatch("mutation", "changed", "unchanged", index=(outcome.mutated,)))
    if outcome.aliased is not None:
        found.append(
            Mismatch("aliasing", "an input's memory", "new memory", index=(outcome.aliased,))
        )
    if result.dtype != case.dtype:
        found.append(Mismatch("dtype", result.dtype, case.dtype))
    if result.shape != case.cotangent.shape:
        found.append(Mismatch("shape", tuple(result.shape), tuple(case.cotangent.shape)))
    elif aten is not None and result.numel():
        strides = [significant_strides(x) for x in (result, aten.results[VALUE])]
        if strides[0] != strides[1]:
            found.append(Mismatch("strides", strides[0], strides[1]))
    return found


def _room(bound: float) -> float:
    """The ULP by which two results may differ, if each may miss the exact one by `bound`."""
    return 2 * bound + _SPARE_ULP if bound else 0


def alike(spec: OpSpec, quantity: Quantity, got: Tensor, kernel: Tensor) -> Tensor:
    """Where a result agrees with aten's in plain ULP, which need no oracle and are no larger."""
    dtype, got, kernel = kernel.dtype, widest(got), widest(kernel)
    same = identical(got, kernel, signed_zeros=quantity == VALUE)
    if same.all() or not is_inexact(dtype):
        return same
    room = ulp(kernel, dtype) * _room(spec.bounds.of(quantity.kind, dtype))
    return same | (((got - kernel).abs() <= room) & (got != kernel))


def significant_strides(x: Tensor) -> list[int]:
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


class _Comparison:
    """One quantity of one sample, element by element."""

    def __init__(
        self,
        judge: Judge,
        request: Request,
        case: Case,
        quantity: Quantity,
        got: Tensor,
        aten: Outcome | None,
        verdict: Verdict,
    ) -> None:
        self.judge, self.request, self.case, self.quantity = judge, request, case, quantity
        self.got, self.aten, self.verdict = widest(got), aten, verdict
        self.is_value = quantity == VALUE
        self.expected: Expected = case.expected[quantity]
        self.bound = judge.spec.bounds.of(quantity.kind, self.expected.dtype)
        self.speaks = self.expected.stated & (judge.stable | ~self.expected.convention)
        self.error = self.expected.error(self.got, self.is_value)

    def run(self) -> None:
        self._record_errors()
        right = self.speaks & (self.error <= self.bound)
        standard = self.judge.standard
        if standard in (Standard.REFERENCE, Standard.EXACT):
            self._report(self.speaks & ~right, None, self.error, self.bound)
        if self.aten is None or self.quantity not in self.aten.results:
            if standard in (Standard.BACKEND, Standard.DIFFERENTIAL):
                self._report(self.speaks & ~right, None, self.error, self.bound)
            return

        kernel = widest(self.aten.results[self.quantity])
        if standard is Standard.DIFFERENTIAL:
            apart = ~alike(
                self.judge.spec, self.quantity, self.got, self.aten.results[self.quantity]
            )
            self._report(apart & self.speaks & ~right, None, self.error, self.bound)
        if standard is Standard.KERNEL:
            wrong = self._binding(kernel) & self.speaks & ~right
            wrong &= self.error > self.bound + _SPARE_ULP
            self._report(self._unexcused(wrong, wrong), None, self.error, self.bound + _SPARE_ULP)
        elif standard is Standard.BACKEND:
            self._as_backend(kernel)
        else:
            distance, allowed = self._distance(kernel), self._room_for_both()
            differs = self._binding(kernel) & (distance > allowed) & (right | ~self.speaks)
            if standard is Standard.EXACT:
                differs &= ~self.speaks
            self._report(self._unexcused(differs, right), kernel, distance, allowed)

    def _room_for_both(self) -> float:
        return _room(self.bound)

    def _record_errors(self) -> None:
        errors = self.error.where(self.speaks & self.error.isfinite(), 0.0)
        worst, kind = self.verdict.worst, self.quantity.kind
        worst[kind] = max(worst.get(kind, 0.0), errors.max().item())
        if self.is_value:
            self.verdict.value_errors = self.error.where(self.speaks, math.nan)

    def _binding(self, kernel: Tensor) -> Tensor:
        """Where aten's answer counts: not a gradient that is not finite or is at a NaN value."""
        assert self.aten is not None
        convention = self.expected.convention
        binding = ~convention if self.judge.stable else torch.ones_like(convention)
        if self.is_value:
            return binding
        at_nan = self.case.by_point(self.aten.results[VALUE].isnan().cpu())
        return (
            binding & kernel.isfinite() & (convention | ~self.case.touched(at_nan, self.quantity))
        )

    def _units_beside(self, other: Tensor) -> Expected:
        """Where the oracle has no answer, a ULP is that of torch's."""
        if not (other.is_floating_point() or other.is_complex()):
            return self.expected
        rounded = other.isfinite() & (other != 0)
        return self.expected.with_unit(~self.speaks, ulp(other, self.expected.dtype) * rounded)

    def _distance(self, other: Tensor) -> Tensor:
        """From torch's answer."""
        expected = self._units_beside(other)
        distance = expected.distance(self.got, other, self.is_value)
        if other.is_complex():
            # Which parts of a complex infinity are NaN differs between aten's own kernels.
            distance = distance.where(self.got.isfinite() | other.isfinite(), 0.0)
        return distance

    def _known(self) -> list[tuple[KnownDifference, Tensor]]:
        marked = [
            (known, self.case.touched(known.applies(self.case), self.quantity))
            for known in self.judge.spec.known
            if known.kind == self.quantity.kind
        ]
        return [(known, covered) for known, covered in marked if covered.any()]

    def _agrees_with_stand_in(self, known: KnownDifference) -> Tensor:
        if known.instead is not None:
            results = evaluate(known.instead, self.request, Depth.GRADIENT).results
            if self.quantity in results:
                return self._distance(widest(results[self.quantity])) <= self._room_for_both()
        return torch.zeros_like(self.speaks)

    def _unexcused(self, differs: Tensor, right: Tensor) -> Tensor:
        remaining = differs
        for known, covered in self._known() if differs.any() else ():
            excused = (
                differs & covered & (right | (~self.speaks & self._agrees_with_stand_in(known)))
            )
            if excused.any():
                self.verdict.known[known.name] += int(excused.sum())
                remaining = remaining & ~excused
        return remaining

    def _as_backend(self, kernel: Tensor) -> None:
        distance, room = self._distance(kernel), self._room_for_both()
        own_error = self.expected.error(kernel, self.is_value).nan_to_num(posinf=0.0)
        allowed = own_error + (self.bound + _SPARE_ULP if self.bound else 0)
        passes = (distance <= room) | (self.speaks & (self.error <= allowed))
        passes |= ~self.speaks & ~self._binding(kernel)
        if not self.is_value:
            assert self.aten is not None
            at_nan = self.case.by_point(self.aten.results[VALUE].isnan().cpu())
            passes |= self.case.touched(at_nan, self.quantity) & ~self.expected.convention
            # Where aten's is no use, another NaN or infinity is no worse.
            passes |= ~kernel.isfinite() & ~self.got.isfinite() & (kernel != self.expected.value)
        for known, covered in self._known() if not passes.all() else ():
            borrowed = (
                own_error.where(covered & self.speaks, 0.0).max().clamp(max=_MOST_BORROWED_ULP)
            )
            unsigned_error = self.expected.error(self.got)
            as_inexact = self.speaks & (unsigned_error <= allowed + own_error + borrowed)
            if known.floor:
                lost = known.floor * torch.finfo(self.expected.dtype).eps * _SPARE_ULP
                as_inexact |= self.speaks & ((self.got - self.expected.value).abs() <= lost)
            passes |= covered & (as_inexact | self._agrees_with_stand_in(known))
        self._report(~passes & self.speaks, None, self.error, allowed)
        self._report(~passes & ~self.speaks, kernel, distance, room)

    def _report(
        self, failed: Tensor, kernel: Tensor | None, distance: Tensor, allowed: Tensor | float
    ) -> None:
        """One mismatch for each kind, at its worst element. Without `kernel`, the oracle judged."""
        if not failed.any():
            return
        wanted = self.expected.value if kernel is None else kernel
        if self.is_value:
            special = ~(self.got.isfinite() & wanted.isfinite())
            sign = identical(self.got, wanted, signed_zeros=False)
            kinds = {"nan-inf": special, "zero-sign": sign & ~special, "value": ~sign & ~special}
        else:
            kinds = {_DERIVATIVE_KINDS[self.quantity.kind]: failed}
        tolerance = (self._units_beside(wanted).unit * allowed).nan_to_num(nan=0.0)
        for kind, mask in kinds.items():
            if (mask := mask & failed).any():
                flat = distance.where(mask, -1.0).argmax()
                index = (
                    tuple(int(i) for i in torch.unravel_index(flat, mask.shape))
                    if mask.ndim
                    else ()
                )
                self.verdict.mismatches.append(
                    Mismatch(
                        kind,
                        self.got[index].item(),
                        wanted[index].item(),
                        "exact" if kernel is None else "aten",
                        self.quantity,
                        index,
                        tolerance[index].item(),
                        distance[index].item(),
                        int(mask.sum()),
                    )
                )
