"""The evaluator that suits a `Profile`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from ....refs.compat.tracing import known
from ....refs.core import Call, Op
from ....refs.core.evaluators import Evaluator
from ....refs.core.promotion import FLOATS
from ...compat.graphs import is_wrapper_subclass
from ...kernels.interface import path_of
from ...kernels.plain_power import lowered_pow
from ...kernels.tuning import Tuning
from ..profile import Profile
from .stand_ins import StandIn, StandingIn, log1p_by_log, stand_ins_for, unfolded_sub


@dataclass(frozen=True, kw_only=True)
class Fitted(Evaluator):
    profile: Profile
    stand_ins: Mapping[str, StandIn]
    below_autograd: bool = False
    """Nothing can differentiate the result, as someone might differentiate a table's graph."""

    @classmethod
    def to(cls, profile: Profile, below_autograd: bool = False) -> Self:
        stand_ins = stand_ins_for([*profile.untrusted], profile.gradients)
        if profile.reassociates:
            stand_ins["sub"] = unfolded_sub
        if not profile.log1p:
            stand_ins["log1p"] = log1p_by_log
        power = functools.partial(lowered_pow, has_float64=profile.float64)
        return cls(
            {"pow": power}, profile=profile, stand_ins=stand_ins, below_autograd=below_autograd
        )

    def run(self, op: Op[...], call: Call, *args: Any) -> Tensor:
        """A fast path's value leaves out the guards that only a gradient needs."""
        operands, result = [x for x in args if isinstance(x, Tensor)], None
        is_plain = call.dtype in FLOATS and not any(map(is_wrapper_subclass, operands))
        if is_plain and self.below_autograd:
            tuning = Tuning(call.dtype, operands[0].device, self.profile.float64)
            result = path_of(op).traced(tuning, call, *args)
        value = op.define(call, *args) if result is None else result.value
        # ExecuTorch aborts in a reduction over no rows, and OpenVINO drops an unused input.
        if is_plain and "dim" in call.arguments and known(value.numel() == 0):
            return operands[0].view(value.shape).clone()
        return value

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), StandingIn(self.stand_ins):
            yield
