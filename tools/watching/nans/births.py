"""Where the NaN and infinities in an op's result come from: an operand, or the op itself."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any

import torch
from torch import Tensor

from ...compat import autograd, every_op
from ..blame import Site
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


class Zeros(IntEnum):
    """What strong zeros would make of a gradient. The worst of its nodes decides."""

    EXACT = auto()
    CONVENTION = auto()
    NO_CURE = auto()


@dataclass(eq=False)
class Birth:
    """One appearance of NaN or infinity. It holds no tensor, and lives while a tensor bears it."""

    how: How
    value: float
    site: Site
    op: str
    step: int
    event: str = ""
    """The op with its operands at one such element."""
    node: str | None = None
    forward: Site | None = None
    parent: "Birth | None" = None
    """The origin of the infinity that became this NaN, or of the value that was used here."""
    fits: torch.dtype | None = None
    """A wider dtype in which the op's result is finite."""
    before: tuple[str, ...] = ()
    """The ops that led to its operand."""
    after: list[str] = field(default_factory=list)
    """The first ops that it passed through."""
    leaves_infinity: bool = False
    is_loss_cured: bool = False
    """It is a step of a loss that is finite under `use()`."""
    zeros: Zeros | None = None
    is_judged: bool = False
    order: int = field(default_factory=itertools.count().__next__)

    @property
    def origin(self) -> "Birth":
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


def earliest(births: Iterable[Birth], most: int = 4) -> tuple[Birth, ...]:
    """One for each site. An accident comes before a mask."""
    first: dict[object, Birth] = {}
    for birth in sorted(births, key=lambda b: (b.origin.may_be_mask, b.origin.order, b.order)):
        first.setdefault((birth.site, birth.is_nan), birth)
    return tuple(first.values())[:most]


def born(call: Call, how: How, value: float, **details: Any) -> Birth:
    node = call.formula and call.formula.node
    is_formula = node is not None and call.forward is None
    op = autograd.op_of(node) if node and is_formula else every_op.schema(call.op).name
    name = node.name() if node else None
    return Birth(
        how,
        value,
        call.site,
        call.site.op or op,
        call.step,
        node=name,
        forward=call.forward,
        **details,
    )


def explain(
    call: Call, result: Tensor, births_in: Callable[[int], Sequence[Birth]]
) -> tuple[Birth, ...]:
    """The births that `result` bears, given those of each operand. This reads the tensors."""
    nan, infinite = result.isnan(), result.isinf()
    old_nan = old_infinite = torch.zeros_like(nan)
    carried: list[Birth] = []
    infinities: list[tuple[Tensor, list[Birth]]] = []
    for nans, infs, births in _sources(call, result, births_in):
        if (nans & nan).any():
            carried += [b for b in births() if b.is_nan]
        if (infs & (nan | infinite)).any():
            infinities.append((infs, [b for b in births() if not b.is_nan]))
        old_nan, old_infinite = old_nan | nans, old_infinite | infs

    carried = [_after(call, result, birth) for birth in carried]
    new_nan = nan & ~old_nan
    for infs, births_here in infinities:
        if (infs & infinite).any():
            carried += [_after(call, result, birth) for birth in births_here]
        if (infs & new_nan).any():
            for parent in earliest(births_here, 2):
                turn = _made(call, result, infs & new_nan, parent.origin)
                turn.zeros = parent.zeros if parent.node else None
                carried.append(turn)
    new = (new_nan | infinite) & ~old_infinite & ~old_nan
    if new.any():
        carried += [_made(call, result, at) for at in (new & infinite, new & nan) if at.any()]
    return earliest(carried)


def _sources(
    call: Call, result: Tensor, births_in: Callable[[int], Sequence[Birth]]
) -> Iterator[tuple[Tensor, Tensor, Callable[[], Sequence[Birth]]]]:
    """For each operand, the result's elements that its NaN and its infinities may reach."""

    def everywhere(flag: object) -> Tensor:
        return torch.tensor(bool(flag), device=result.device)

    for position, x in enumerate(call.before):

        def births(position: int = position) -> Sequence[Birth]:
            return births_in(position)

        if x is None:
            kinds = {birth.is_nan for birth in births()}
            yield everywhere(True in kinds), everywhere(False in kinds), births
        elif _lines_up(call, x, result):
            yield x.isnan().to(result.device), x.isinf().to(result.device), births
        else:
            yield everywhere(x.isnan().any()), everywhere(x.isinf().any()), births
    for number in calls.constants(call):
        written = [born(call, How.WRITTEN, number)]
        yield everywhere(math.isnan(number)), everywhere(math.isinf(number)), written.copy


def _lines_up(call: Call, x: Tensor, result: Tensor) -> bool:
    return every_op.schema(call.op).is_pointwise and calls.broadcasts(x, result)


def _after(call: Call, result: Tensor, birth: Birth) -> Birth:
    """`birth` goes on, unless this is the first real use of a value that was given."""
    note_passage(call, birth)
    if birth.how in (How.MADE, How.USED) or call.formula is not None:
        return birth
    is_total = result.numel() == 1 and any(x.numel() > 1 for x in call.operands)
    if is_total or (not birth.may_be_mask and any(x.requires_grad for x in call.operands)):
        event = calls.show(call, result, result.isnan() if birth.is_nan else result.isinf())[1]
        return born(call, How.USED, birth.value, event=event, parent=birth)
    return birth


def note_passage(call: Call, birth: Birth) -> None:
    if len(birth.after) < 4 and call.formula is None:
        birth.after.append(every_op.schema(call.op).name)


def _made(call: Call, result: Tensor, where: Tensor, parent: Birth | None = None) -> Birth:
    value, event = calls.show(call, result, where)
    if not call.operands:
        is_constant = result.ndim == 0 or bool(((result == 0) | (result == -math.inf)).all())
        return born(call, How.WRITTEN if is_constant else How.DATA, value)
    birth = born(call, How.MADE, value, event=event, parent=parent)
    birth.leaves_infinity = bool(result.isinf().any())
    birth.is_loss_cured = call.loss is not None and call.loss.is_finite_under_use()
    birth.fits = None if parent else calls.wide_enough(call, result.dtype)
    birth.before = calls.lineage(call)
    return birth
