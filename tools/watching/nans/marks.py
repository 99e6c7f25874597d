"""Memory that holds NaN or an infinity bears a mark, which names the births that put them there."""

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, UntypedStorage

from ...compat import autograd, every_op
from .. import blame
from ..blame import Site
from . import births, calls
from .births import Birth, How, Zeros
from .calls import Call
from .zeros import strong_zeros_on


@dataclass(eq=False)
class _Mark:
    births: tuple[Birth, ...]
    infinities: set[float]
    is_forward: bool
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
        self.latest: tuple[Birth, ...] = ()
        self._marks = weakref.WeakKeyDictionary[UntypedStorage, _Mark]()
        self._loose: dict[Site, Birth] = {}

    def move(self, call: Call, results: list[tuple[Tensor, set[float]]]) -> None:
        """From the operands to the results, each with the NaN and infinities that it holds."""
        marks = [mark for mark in map(self._mark_of, call.operands) if mark]
        found = [self._births(call, x, values, marks) if values else () for x, values in results]
        for mark in marks:
            mark.is_loose &= not results
            mark.may_be_scratch &= call.site.is_ours
        for (x, values), borne in zip(results, found, strict=True):
            old = self._mark_of(x)
            if old is not None:
                old.is_loose = False
                if x.nbytes >= x.untyped_storage().nbytes():
                    del self._marks[x.untyped_storage()]
                elif borne:
                    borne = births.earliest([*borne, *old.births])
            if borne:
                self.latest = borne
                # Nobody reads the -inf in a tensor of log probabilities as a failure.
                is_loose = x.numel() == 1 or values != {-math.inf}
                is_loose &= x is results[0][0] and autograd.running_node() is None
                self._set_mark(x, borne, call, is_loose and bool(call.operands), values)

    def _births(
        self, call: Call, result: Tensor, values: set[float], marks: list[_Mark]
    ) -> tuple[Birth, ...]:
        known = [birth for mark in marks for birth in mark.births if birth.how is not How.UNSET]
        written = calls.constants(call)
        given = set(filter(math.isinf, written)).union(*(mark.infinities for mark in marks))
        # A mask is passed on in every step of a healthy run, so it takes no further reading.
        if call.formula is None and result.numel() > 1 and values <= given:
            for birth in known:
                births.note_passage(call, birth)
            new = [births.born(call, How.WRITTEN, value) for value in written]
            return births.earliest(b for b in (*known, *new) if not b.is_nan)
        borne = births.explain(call, result, lambda position: self._births_in(call, position))
        if call.formula is not None and (
            any(mark.is_forward for mark in marks) or any(b not in known for b in borne)
        ):
            # Behind a NaN from upstream, a cure depends on that NaN's.
            zeros = strong_zeros_on(call, result) or _worst(self._zeros_upstream(call))
            for birth in borne:
                birth.zeros = _worst([birth.zeros, zeros])
        # If the result has waited, a later op may have overwritten it.
        return borne or births.earliest(known or [births.born(call, How.MADE, min(values))])

    def _zeros_upstream(self, call: Call) -> list[Zeros | None]:
        upstream = call.formula.upstream if call.formula else None
        elements = None if upstream is None else every_op.elements_of(upstream)
        return [] if elements is None else [birth.zeros for birth in self.births_of(elements)]

    def _births_in(self, call: Call, position: int) -> Sequence[Birth]:
        """Those of an operand. What no op was seen to put there has come in from outside."""
        x, as_read = call.operands[position], call.before[position]
        mark = self._mark_of(x)
        borne = list(mark.births if mark else ())
        if as_read is not None:
            how = How.DATA if call.formula is None else How.UNSEEN
            for is_nan, where in ((True, as_read.isnan()), (False, as_read.isinf())):
                if all(birth.is_nan != is_nan for birth in borne) and where.any():
                    borne.append(births.born(call, how, as_read[where][0].real.item()))
                    self._set_mark(x, borne, call, False, {b.value for b in borne})
        return borne

    def _mark_of(self, x: Tensor) -> _Mark | None:
        return self._marks.get(x.untyped_storage()) if self._marks else None

    def _set_mark(
        self,
        x: Tensor,
        borne: Sequence[Birth],
        call: Call,
        is_loose: bool,
        values: set[float] | None = None,
    ) -> None:
        infinities = set(filter(math.isinf, values or ()))
        mark = _Mark(
            tuple(borne),
            infinities,
            call.formula is None,
            is_loose,
            call.site.is_ours,
            self._note_if_loose,
        )
        self._marks[x.untyped_storage()] = mark

    def leave_unset(self, call: Call, x: Tensor) -> None:
        """The mark counts only if an op then finds that `x` is not finite."""
        kinds = [births.born(call, How.UNSET, value) for value in (math.nan, math.inf)]
        self._set_mark(x, kinds, call, is_loose=False)

    def take(self, x: Tensor) -> None:
        """`x` has been put to use. If it is a view, the rest of its memory has been discarded."""
        if mark := self._mark_of(x):
            mark.is_loose = False

    def __contains__(self, x: Tensor) -> bool:
        return self._mark_of(x) is not None

    def births_of(self, x: Tensor) -> tuple[Birth, ...]:
        mark = self._mark_of(x)
        return tuple(b for b in mark.births if b.how is not How.UNSET) if mark else ()

    def _note_if_loose(self, mark: _Mark) -> None:
        for birth in mark.births if mark.is_loose else ():
            is_mask = birth.how is not How.MADE and birth.how is not How.USED and not birth.is_nan
            if not (is_mask or birth.origin.is_judged or birth.origin.node):
                self._loose.setdefault(birth.origin.site, birth)

    def loose_ends(self) -> tuple[Birth, ...]:
        """The births that nothing discarded, and that no backward pass has judged."""
        for mark in list(self._marks.values()):
            self._note_if_loose(mark)
        return births.earliest(b for b in list(self._loose.values()) if not b.origin.is_judged)


def _worst(verdicts: list[Zeros | None]) -> Zeros | None:
    return max(filter(None, verdicts), default=None)
