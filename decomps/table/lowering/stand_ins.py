"""Stand-ins for the primitives that a backend gets wrong. Each sees real floats alone.

A stand-in calls the backend's own kernel for ordinary numbers, and selects the rest by `where`.
It may rely on those that are listed before it in `STAND_INS`, on `==` and `!=`, and on `where` for
all but the sign of a zero.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from math import inf, nan
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ....refs import prims
from ....refs.core.promotion import scalar_like
from ....refs.prims import all_of, any_of, constant, isnan, where

StandIn = Callable[..., Tensor]

_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


_ordinary_constants = WeakTensorKeyDictionary()
"""Those that an entry has made from a number other than 0."""


def _where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """For a kernel that turns a -0 in its first branch into +0. Each operand comes second once."""
    if chosen in _ordinary_constants:
        return torch.where(condition, chosen, other)
    one = constant(1, chosen)
    # An optimizer takes a negation out of a condition by swapping the branches.
    flags = torch.where(condition, one, constant(0, one))
    return torch.where(flags == 0, one, chosen) * torch.where(flags == 1, one, other)


def _with_float(name: str) -> StandIn:
    """A comparison with no whole number in it. IREE misfolds `2.0 < 0`, but not `2.0 < 0.0`."""
    return lambda a, b: getattr(operator, name)(a, float(b) if type(b) is int else b)


def _ordered(name: str) -> StandIn:
    """A comparison that is false at NaN."""

    def compare(a: Tensor, b: Any) -> Tensor:
        operands = [x for x in (a, b) if isinstance(x, Tensor)]
        return all_of(getattr(operator, name)(a, b), *(x == x for x in operands))

    return compare


def _mirrored(name: str) -> StandIn:
    """`a > b` as `b < a`, which costs nothing."""

    def compare(a: Tensor, b: Any) -> Tensor:
        mirror: StandIn = getattr(operator, _MIRRORS[name])
        return mirror(b if isinstance(b, Tensor) else scalar_like(b, a), a)

    return compare


def _neg(x: Tensor) -> Tensor:
    """`0 - x` would lose the sign of a zero."""
    return x * -1


def _exp(x: Tensor) -> Tensor:
    return where(x == -inf, 0, where(x < inf, torch.exp(x), x))


def _scaled_down(x: Tensor) -> tuple[Tensor, Tensor]:
    """Where `x` is near overflow, at which some kernels fail too, and `x` over 2**64 there."""
    large = x > 2.0**120
    return large, where(large, x * 2.0**-64, x)


def _log(x: Tensor) -> Tensor:
    """Within 1 ULP more than the backend's own."""
    large, small = _scaled_down(x)
    # A sum keeps the infinite slope at 0.
    offset = where(x == 0, -inf, where(large, 64 * math.log(2), constant(0, x)))
    return where(x < 0, nan, where(x < inf, torch.log(small) + offset, x))


def _sqrt(x: Tensor) -> Tensor:
    large, small = _scaled_down(x)
    result = torch.sqrt(small) * where(large, 2.0**32, constant(1, x))
    return where(x < 0, nan, where(all_of(x != 0, x < inf), result, x))


def _amax(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """For `prims.amax`. A row's top rank says if its maximum is -inf, finite, inf or NaN."""
    ranks = where(isnan(x), 3, where(x == inf, 2, where(x == -inf, 0, constant(1, x))))
    rank = torch.amax(ranks, dims, keepdim)
    limit = where(rank == 0, -inf, where(rank == 2, inf, constant(nan, x)))
    # The gradient of a maximum that equals no element would be 0 / 0.
    maximum = torch.amax(where(rank == 0, 0, x), dims, keepdim)
    return where(rank == 1, maximum, maximum + limit)


def _pad(x: Tensor, widths: Sequence[int], value: float) -> Tensor:
    """For `prims.pad`, with no infinity as a pad's value."""
    if math.isfinite(value):
        return torch.constant_pad_nd(x, widths, value)
    padded, dim = torch.constant_pad_nd(x, widths, 0), x.ndim - len(widths) // 2
    return where(prims.positions(padded, dim) < widths[-2], value, padded)


STAND_INS: dict[str, StandIn] = {
    "where": _where,
    **{name: _ordered(name) for name in _MIRRORS},
    "neg": _neg,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "amax": _amax,
    "constant_pad_nd": _pad,
}
"""By the names that a profile may list as untrusted."""


def _exp_with_slopes(x: Tensor) -> Tensor:
    finite = prims.isfinite(x)
    limit = where(finite, 1, x)
    root = where(x < 0, limit.reciprocal(), limit)
    return where(finite, torch.exp(x), root * root)


def _log_with_slopes(x: Tensor) -> Tensor:
    return _log(x) + where(x == inf, where(x == inf, x, 1).reciprocal(), 0)


_WITH_SLOPES = {"exp": _exp_with_slopes, "log": _log_with_slopes}
"""At an infinity these multiply by a slope of 0, so that an overflow's gradient is NaN."""


def stand_ins_for(untrusted: Sequence[str], gradients: bool = False) -> dict[str, StandIn]:
    known = STAND_INS | _WITH_SLOPES if gradients else STAND_INS
    stand_ins = {name: stand_in for name, stand_in in known.items() if name in untrusted}
    mirrored = [name for name in stand_ins if name in _MIRRORS and _MIRRORS[name] not in stand_ins]
    trusted = {name: _with_float(name) for name in ("eq", "ne", *_MIRRORS) if name not in stand_ins}
    return trusted | stand_ins | {name: _mirrored(name) for name in mirrored}


def unfolded_sub(x: Tensor, y: Any) -> Tensor:
    """An optimizer does not look through the `where` for a sum to fold a number into."""
    return x - y if isinstance(y, Tensor) else where(isnan(x), nan, x) - y


def log1p_by_log(x: Tensor) -> Tensor:
    """The logarithm of the rounded sum, plus what rounding lost. Within 1 ULP more than `log`."""
    total = x + 1
    lost = x - (total - 1)
    exact = any_of(total == 0, total == inf)
    correction = prims.frozen(where(exact, 0, lost) / where(exact, 1, total))
    return where(x == 0, x, torch.log(total) + correction)


class StandingIn(TorchFunctionMode):
    """Definitions spell comparisons with Python's operators, which only a mode can replace."""

    def __init__(self, stand_ins: Mapping[str, StandIn]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", "").strip("_"), kwargs or {}
        if name not in self._stand_ins or not args[name == "where"].is_floating_point():
            result = function(*args, **kwargs)
            if function is torch.full and type(args[1]) in (int, float) and args[1] != 0:
                _ordinary_constants[result] = True
            return result
        earlier = list(self._stand_ins)[: list(self._stand_ins).index(name)]
        with StandingIn({key: self._stand_ins[key] for key in earlier}):
            return self._stand_ins[name](*args, **kwargs)
