"""The route that suits a `Profile`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from ....refs.compat.tracing import known
from ....refs.core import Call
from ....refs.core.promotion import FLOATS
from ....refs.core.routes import Route
from ...compat.graphs import is_wrapper_subclass
from ...kernels.steps import Steps
from ..profile import Profile
from .plain_power import lowered_pow
from .stand_ins import Mend, Mending, log1p_by_log, mends_for, unfolded_sub


class _WithoutFloat64(Steps):
    has_float64 = False


@dataclass(frozen=True, kw_only=True)
class Fitted(Route):
    profile: Profile
    mends: Mapping[str, Mend]

    @classmethod
    def to(cls, profile: Profile) -> Self:
        mends = mends_for([*profile.untrusted])
        if profile.reassociates:
            mends["sub"] = unfolded_sub
        if not profile.log1p:
            mends["log1p"] = log1p_by_log
        power = functools.partial(lowered_pow, has_float64=profile.float64)
        return cls({"pow": power}, profile=profile, mends=mends)

    @property
    def kinds(self) -> Sequence[str]:
        """A fast path's value leaves out the guards that only a gradient needs."""
        return () if self.profile.gradients else Steps.kinds

    def run(
        self, path: Callable[..., Any], definition: Callable[..., Tensor], call: Call, *args: Any
    ) -> Tensor:
        operands = [x for x in args if isinstance(x, Tensor)]
        if call.dtype not in FLOATS or any(map(is_wrapper_subclass, operands)):
            return definition(*args)
        steps = Steps if self.profile.float64 else _WithoutFloat64
        value: Tensor = path(steps(call.dtype, operands[0].device), call, *args)[0]
        # ExecuTorch aborts in a reduction over no rows, and OpenVINO drops an unused input.
        if "dim" in call.arguments and known(value.numel() == 0):
            return operands[0].view(value.shape).clone()
        return value

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with super().taken(), Mending(self.mends):
            yield
