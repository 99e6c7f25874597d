"""Gradient idioms that are visible in model code, unlike a hook."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import prims
from ..compat.dtensors import pick_by_shard
from ..compat.tracing import (
    beyond_reverse_mode,
    copy_in_graph,
    define_copy,
    is_exporting,
    is_making_graph,
)
from ..core import promotion
from ..core.arguments import as_real_number, require_dtype, require_tensor
from ..core.promotion import COMPLEX, FLOATS
from ..prims import cast, floor, frozen, isfinite, where


class _EditGradient(torch.autograd.Function):
    """The identity, whose gradient has its NaN, its infinities or its outliers replaced.

    This rule is not linear in the gradient, so no composition of ops can carry it, and it has no
    forward-mode counterpart.
    """

    generate_vmap_rule = True
    selects = True
    """So a mask's zero is still known for one on the other side."""

    @staticmethod
    def forward(x: Tensor, numbers: tuple[float | None, ...]) -> Tensor:
        return copy_in_graph(_traced_op(), x, *numbers) if is_making_graph() else x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.numbers = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        result = prims.parts(gradient) if gradient.is_complex() else gradient
        nan, posinf, neginf, low, high = (
            None if n is None else promotion.scalar_like(n, result) for n in ctx.numbers
        )
        edits = [
            (prims.isnan(result), nan),
            (result == math.inf, posinf),
            (result == -math.inf, neginf),
        ]
        edits += [] if low is None else [(result < low, low)]
        edits += [] if high is None else [(result > high, high)]
        for found, replacement in edits:
            if replacement is not None:
                result = where(found, replacement, result)
        return (prims.from_parts(result) if gradient.is_complex() else result, None)


@functools.cache
def _traced_op() -> Callable[..., Tensor]:
    """`make_fx` records no `autograd.Function`, so its graph gets an op that carries the rule."""
    schema = (
        "(Tensor x, float? nan, float? posinf, float? neginf, float? low, float? high) -> Tensor"
    )
    return define_copy("edit_gradient", schema, lambda x, *n: _edit_gradient("replace_grad", x, *n))


def _edit_gradient(name: str, x: Tensor, *numbers: float | None) -> Tensor:
    require_tensor(name, x)
    require_dtype(name, x.dtype, FLOATS + COMPLEX)
    checked = tuple(None if n is None else as_real_number(name, n) for n in numbers)
    if is_exporting() and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name}(): an exported program cannot carry this gradient rule. "
            "For inference, export under torch.no_grad()."
        )
    if torch.compiler.is_dynamo_compiling() and beyond_reverse_mode():
        raise RuntimeError(
            f"{name}(): torch.compile would drop this gradient rule inside a torch.func "
            "transform or in forward mode. Run that uncompiled, or use backward()."
        )
    result: Tensor = _EditGradient.apply(x, checked)  # type: ignore[no-untyped-call]
    return result


def replace_grad(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`x`, with NaN, +inf and -inf replaced in its gradient. A kind with no value is left alone."""
    return _edit_gradient("replace_grad", x, nan, posinf, neginf, None, None)


def zero_nan_grad(x: Tensor) -> Tensor:
    """`x`, with 0 for each NaN in its gradient."""
    return _edit_gradient("zero_nan_grad", x, 0.0, None, None, None, None)


def clip_grad(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """`x`, with each element of its gradient clamped. A NaN stays."""
    if min is None and max is None:
        raise ValueError("clip_grad(): at least one of 'min' or 'max' must not be None")
    low = -math.inf if min is None else as_real_number("clip_grad", min)
    high = math.inf if max is None else as_real_number("clip_grad", max)
    if not low <= high:
        raise ValueError("clip_grad(): min must not be above max, and neither may be NaN")
    return _edit_gradient("clip_grad", x, None, None, None, min, max)


def straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    """Exactly the value of `hard`, with the gradient of `soft`.

    An element of `soft` that is not finite gets the gradient only where `hard` equals it.
    """
    require_tensor("straight_through", hard)
    require_tensor("straight_through", soft)
    require_dtype("straight_through", soft.dtype, FLOATS)
    dtype = torch.promote_types(hard.dtype, soft.dtype)
    require_dtype("straight_through", dtype, FLOATS)
    value, carrier = (cast(x, promotion.widened(dtype)) for x in (frozen(hard), soft))
    # Where export has undone `frozen`, the first slope cancels that of `hard`.
    result = value - (_zero_with_slope(value) - _zero_with_slope(carrier))
    return cast(where(prims.all_of(prims.isinf(carrier), carrier == value), carrier, result), dtype)


def _zero_with_slope(x: Tensor) -> Tensor:
    """+0, with a slope of 1 at finite `x`: `floor` has none, and the sum absorbs the rest."""
    x = where(isfinite(x), x, 0)
    return (x - floor(x) + 2.0**60) - 2.0**60


def apply_where(
    condition: Tensor, f: Callable[..., Tensor], *operands: Any, otherwise: Tensor | complex = 0
) -> Tensor:
    """`where(condition, f(*operands), otherwise)`, whose unused elements give no NaN gradient.

    `f` must be elementwise. In place of an unused element it sees a copy of a used one, or ones if
    no element is used. The copy also protects a scalar that it closes over. Only operands are
    protected in every case, so a tensor that varies by element must be an operand.
    """
    require_tensor("apply_where", condition)
    if condition.dtype != torch.bool:
        raise TypeError(f"apply_where(): condition must be a bool tensor, not {condition.dtype}")
    tensors = [x for x in operands if isinstance(x, Tensor)]
    for tensor in tensors:
        require_tensor("apply_where", tensor)
    condition = torch.broadcast_tensors(condition, *tensors)[0]
    dtype = promotion.result_dtype(tensors, [False] * len(tensors))
    masked = [
        _with_stand_ins(condition, x, dtype) if isinstance(x, Tensor) else x for x in operands
    ]
    return torch.where(condition, f(*masked), otherwise)


def _with_stand_ins(used: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.ndim == 0 and promotion.kind(x.dtype) == promotion.kind(dtype):
        x = cast(x, dtype)  # once it has dimensions, it would win the promotion that it loses now
    stand_in = pick_by_shard(_first_used, frozen(x).expand(used.shape), used)
    return where(used, x, stand_in)


def _first_used(x: Tensor, used: Tensor) -> Tensor:
    # One more element at the end serves when none is used, or there is none at all.
    candidates = torch.nn.functional.pad(x.flatten(), (0, 1), value=1)
    usable = torch.nn.functional.pad(cast(used, torch.uint8).flatten(), (0, 1), value=1)
    return candidates.gather(0, usable.argmax(0, keepdim=True)).squeeze(0)
