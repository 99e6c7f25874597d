"""Memory that holds NaN or an infinity has a mark, which names the faults that put them there."""

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, UntypedStorage

from ...compat import autograd
from .. import blame
from ..advice.recording import Op
from ..blame import Site
from . import calls, faults
from .calls import Call
from .faults import Fault, How


@dataclass(eq=False)
class _Mark:
    faults: tuple[Fault, ...]
    infinities: set[float]
    made_by: Op | None
    is_loose: bool
    """No op has taken the tensor further, so it may be what the program was after."""
    may_be_scratch: bool
    """A ref made it, and the program has not looked at it."""
    on_release: Callable[["_Mark"], None]

    def __del__(self) -> None:
        if not (self.may_be_scratch and blame.is_primrefs_at_work(sys._getframe().f_back)):
            self.on_release(self)


class Marks:
    def __init__(self) -> None:
        self.latest: tuple[Fault, ...] = ()
        self._marks = weakref.WeakKeyDictionary[UntypedStorage, _Mark]()
        self._loose: dict[Site, tuple[Fault, Op | None]] = {}

    def move(self, call: Call, results: list[tuple[Tensor, set[float]]]) -> None:
        """From the operands to the results, each with the NaN and infinities that it holds."""
        marks = [mark for mark in map(self._mark_of, call.operands) if mark]
        each = [self._faults(call, x, values, marks) if values else () for x, values in results]
        for mark in marks:
            mark.is_loose &= not results
            mark.may_be_scratch &= call.site.is_ours
        for (x, values), found in zip(results, each, strict=True):
            old = self._mark_of(x)
            if old is not None:
                old.is_loose = False
                if x.nbytes >= x.untyped_storage().nbytes():
                    del self._marks[x.untyped_storage()]
                elif found:
                    found = faults.earliest([*found, *old.faults])
            if found:
                self.latest = found
                # Nobody reads the -inf in a tensor of log probabilities as a failure.
                is_loose = x.numel() == 1 or values != {-math.inf}
                is_loose &= x is results[0][0] and autograd.running_node() is None
                self._set_mark(x, found, call, is_loose and bool(call.operands), values)

    def _faults(
        self, call: Call, result: Tensor, values: set[float], marks: list[_Mark]
    ) -> tuple[Fault, ...]:
        known = [fault for mark in marks for fault in mark.faults if fault.how is not How.UNSET]
        written = calls.constants(call)
        given = set(filter(math.isinf, written)).union(*(mark.infinities for mark in marks))
        # A mask is passed on in every step of a healthy run, so it takes no further reading.
        if call.formula is None and result.numel() > 1 and values <= given:
            new = [faults.fault_at(call, How.WRITTEN, value) for value in written]
            return faults.earliest(b for b in (*known, *new) if not b.is_nan)
        found = faults.explain(call, result, lambda position: self._faults_in(call, position))
        # If the result has waited, a later op may have overwritten it.
        return found or faults.earliest(known or [faults.fault_at(call, How.MADE, min(values))])

    def _faults_in(self, call: Call, position: int) -> Sequence[Fault]:
        """Those of an operand. What no op was seen to put there has come in from outside."""
        x, as_read = call.operands[position], call.before[position]
        mark = self._mark_of(x)
        found = list(mark.faults if mark else ())
        if as_read is not None:
            how = How.DATA if call.formula is None else How.UNSEEN
            for is_nan, where in ((True, as_read.isnan()), (False, as_read.isinf())):
                if all(fault.is_nan != is_nan for fault in found) and where.any():
                    found.append(faults.fault_at(call, how, as_read[where][0].real.item()))
                    self._set_mark(x, found, call, False, {b.value for b in found})
        return found

    def _mark_of(self, x: Tensor) -> _Mark | None:
        return self._marks.get(x.untyped_storage()) if self._marks else None

    def _set_mark(
        self,
        x: Tensor,
        found: Sequence[Fault],
        call: Call,
        is_loose: bool,
        values: set[float] | None = None,
    ) -> None:
        infinities = set(filter(math.isinf, values or ()))
        self._marks[x.untyped_storage()] = _Mark(
            tuple(found),
            infinities,
            call.recorded,
            is_loose,
            call.site.is_ours,
            self._note_if_loose,
        )

    def leave_unset(self, call: Call, x: Tensor) -> None:
        """The mark counts only if an op then finds that `x` is not finite."""
        kinds = [faults.fault_at(call, How.UNSET, value) for value in (math.nan, math.inf)]
        self._set_mark(x, kinds, call, is_loose=False)

    def take(self, x: Tensor) -> None:
        """`x` has been put to use. If it is a view, the rest of its memory has been discarded."""
        if mark := self._mark_of(x):
            mark.is_loose = False

    def __contains__(self, x: Tensor) -> bool:
        return self._mark_of(x) is not None

    def faults_of(self, x: Tensor) -> tuple[Fault, ...]:
        mark = self._mark_of(x)
        return tuple(b for b in mark.faults if b.how is not How.UNSET) if mark else ()

    def _note_if_loose(self, mark: _Mark) -> None:
        for fault in mark.faults if mark.is_loose else ():
            is_mask = fault.how is not How.MADE and fault.how is not How.USED and not fault.is_nan
            if not (is_mask or fault.origin.is_judged or fault.origin.node):
                self._loose.setdefault(fault.origin.site, (fault, mark.made_by))

    def loose_ends(self) -> dict[Fault, Op | None]:
        """The faults that nothing discarded and no pass has judged, with their last ops."""
        for mark in list(self._marks.values()):
            self._note_if_loose(mark)
        return {f: op for f, op in list(self._loose.values()) if not f.origin.is_judged}
