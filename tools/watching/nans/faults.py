"""Where the NaN and infinities in an op's result come from: an operand, or the op itself."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from ...compat import autograd, every_op
from ..blame import Site
from ..report import Phase
from . import calls
from .calls import Call


class How(Enum):
    MADE = auto()
    """By arithmetic: from finite numbers, or a NaN from an infinity."""
    WRITTEN = auto()
    """As a constant, such as a mask's -inf."""
    DATA = auto()
    UNSET = auto()
    """It lay in memory that was never filled."""
    USED = auto()
    """A value that was given in one of those three ways met the model, or went into a total."""
    UNSEEN = auto()


@dataclass(eq=False)
class Fault:
    """One appearance of NaN or infinity. It holds no tensor, and lives while a tensor has it."""

    how: How
    value: float
    site: Site
    op: str
    step: int
    phase: Phase
    event: str = ""
    """The op with its operands at one such element."""
    node: str | None = None
    forward: Site | None = None
    parent: "Fault | None" = None
    """The origin of the infinity that became this NaN, or of the value that was used here."""
    fits: torch.dtype | None = None
    """A wider dtype in which the op's result is finite."""
    is_judged: bool = False
    is_replayable: bool = True
    """False once a hook or a custom backward, which no replay runs, has put it in a gradient."""
    order: int = field(default_factory=itertools.count().__next__)

    @property
    def origin(self) -> "Fault":
        return self.parent or self

    @property
    def is_nan(self) -> bool:
        return math.isnan(self.value)

    @property
    def may_be_mask(self) -> bool:
        """Whether it is an infinity that the program may well have meant."""
        if self.how is How.WRITTEN:
            return not self.is_nan
        return self.how is How.DATA and self.value == -math.inf


def earliest(faults: Iterable[Fault], most: int = 4) -> tuple[Fault, ...]:
    """One for each site. An accident comes before a mask."""
    first: dict[object, Fault] = {}
    for fault in sorted(faults, key=lambda b: (b.origin.may_be_mask, b.origin.order, b.order)):
        first.setdefault((fault.site, fault.is_nan), fault)
    return tuple(first.values())[:most]


def fault_at(call: Call, how: How, value: float, **details: Any) -> Fault:
    node = call.formula and call.formula.node
    is_formula = node is not None and call.forward is None
    op = autograd.op_of(node) if node and is_formula else every_op.schema(call.op).name
    name = node.name() if node else None
    how = How.MADE if how is How.WRITTEN and call.site.is_ours and math.isnan(value) else how
    when, op = (call.step, call.phase), call.site.op or op
    return Fault(how, value, call.site, op, *when, node=name, forward=call.forward, **details)


def explain(
    call: Call, result: Tensor, faults_in: Callable[[int], Sequence[Fault]]
) -> tuple[Fault, ...]:
    """The faults in `result`, given those of each operand. This reads the tensors."""
    nan, infinite = result.isnan(), result.isinf()
    old_nan = old_infinite = torch.zeros_like(nan)
    carried: list[Fault] = []
    infinities: list[tuple[Tensor, list[Fault]]] = []
    for nans, infs, faults in _sources(call, result, faults_in):
        if (nans & nan).any():
            carried += [b for b in faults() if b.is_nan]
        if (infs & (nan | infinite)).any():
            infinities.append((infs, [b for b in faults() if not b.is_nan]))
        old_nan, old_infinite = old_nan | nans, old_infinite | infs

    carried = [_after(call, result, fault) for fault in carried]
    new_nan = nan & ~old_nan
    for infs, faults_here in infinities:
        if (infs & infinite).any():
            carried += [_after(call, result, fault) for fault in faults_here]
        if (infs & new_nan).any():
            for parent in earliest(faults_here, 2):
                carried.append(_made(call, result, infs & new_nan, parent.origin))
    new = (new_nan | infinite) & ~old_infinite & ~old_nan
    if new.any():
        carried += [_made(call, result, at) for at in (new & infinite, new & nan) if at.any()]
    upstream = call.formula.upstream if call.formula else None
    if call.forward is not None and (upstream is None or upstream.isfinite().all()):
        for fault in carried:
            fault.origin.is_replayable = False
    return earliest(carried)


def _sources(
    call: Call, result: Tensor, faults_in: Callable[[int], Sequence[Fault]]
) -> Iterator[tuple[Tensor, Tensor, Callable[[], Sequence[Fault]]]]:
    """For each operand, the result's elements that its NaN and its infinities may reach."""

    def everywhere(flag: object) -> Tensor:
        return torch.tensor(bool(flag), device=result.device)

    for position, x in enumerate(call.before):

        def faults(position: int = position) -> Sequence[Fault]:
            return faults_in(position)

        if x is None:
            kinds = {fault.is_nan for fault in faults()}
            yield everywhere(True in kinds), everywhere(False in kinds), faults
        elif _lines_up(call, x, result):
            yield x.isnan().to(result.device), x.isinf().to(result.device), faults
        else:
            yield everywhere(x.isnan().any()), everywhere(x.isinf().any()), faults
    for number in calls.constants(call):
        written = [fault_at(call, How.WRITTEN, number)]
        yield everywhere(math.isnan(number)), everywhere(math.isinf(number)), written.copy


def _lines_up(call: Call, x: Tensor, result: Tensor) -> bool:
    return every_op.schema(call.op).is_pointwise and calls.broadcasts(x, result)


def _after(call: Call, result: Tensor, fault: Fault) -> Fault:
    """`fault` goes on, unless this is the first real use of a value that was given."""
    if fault.how in (How.MADE, How.USED) or call.formula is not None:
        return fault
    is_total = result.numel() == 1 and any(x.numel() > 1 for x in call.operands)
    if is_total or (not fault.may_be_mask and any(x.requires_grad for x in call.operands)):
        event = calls.show(call, result, result.isnan() if fault.is_nan else result.isinf())[1]
        return fault_at(call, How.USED, fault.value, event=event, parent=fault)
    return fault


def _made(call: Call, result: Tensor, where: Tensor, parent: Fault | None = None) -> Fault:
    value, event = calls.show(call, result, where)
    if not call.operands:
        is_constant = result.ndim == 0 or bool(((result == 0) | (result == -math.inf)).all())
        return fault_at(call, How.WRITTEN if is_constant else How.DATA, value)
    fault = fault_at(call, How.MADE, value, event=event, parent=parent)
    if parent is None:
        fault.fits = calls.wide_enough(call, result.dtype)
        if call.recorded is not None:
            call.recorded.fault = fault
    return fault
