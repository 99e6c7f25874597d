"""Holding one outcome against the two judges: exact arithmetic, and the aten kernel."""

import functools
import re
from dataclasses import dataclass

from torch import Tensor

from ....decomps import Profile
from ....opinfos.differences import KnownRefusal
from ....opinfos.oracles.cases import Case
from ....opinfos.oracles.expected import VALUE
from ....opinfos.spec import OpSpec
from ...errors import one_line
from ..evaluation import Outcome, Request
from .comparison import Comparison
from .passes import Way, pass_name
from .verdict import Mismatch, Standard, Verdict


@dataclass(frozen=True)
class Judge:
    spec: OpSpec
    standard: Standard
    stable: bool
    strides: bool
    profile: Profile | None = None

    def __call__(self, request: Request, outcome: Outcome, aten: Outcome | None) -> Verdict:
        verdict, case = Verdict(), request.case
        if aten is not None and aten.error is not None:
            if (refusal := self._known_refusal(request, aten.error, "aten")) is not None:
                verdict.known[refusal.name] += 1
                may_refuse = self.standard not in (Standard.REFERENCE, Standard.DIFFERENTIAL)
                if outcome.error is not None and (case is None or may_refuse):
                    return verdict  # The call has a second fault, or the target follows aten.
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
        flushes = self.profile is not None and not self.profile.subnormals
        unstrided = self.profile and not self.profile.strides
        any_strides = not self.strides or (unstrided and outcome.results[VALUE].is_contiguous())
        verdict.mismatches += _form(case, outcome, None if any_strides else aten)
        compare = functools.partial(Comparison, self.spec, self.standard, self.stable, request)
        if not any(mismatch.kind in ("dtype", "shape") for mismatch in verdict.mismatches):
            for quantity, got in outcome.results.items():
                if quantity in case.expected and got.numel():
                    compare(quantity, got, aten, verdict, flushes).run()
                elif got.numel():
                    verdict.passes[pass_name(quantity.kind, Way.SILENT)] += got.numel()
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
        for refusal in self.spec.refusals:
            in_force = refusal.by == by and (self.stable or not refusal.only_stable)
            # No sample meets a refusal on CPU. Elsewhere one holds a CPU scalar.
            if (
                in_force
                and (self.standard is Standard.DIFFERENTIAL or refusal.example is None)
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


def significant_strides(x: Tensor) -> list[int]:
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
