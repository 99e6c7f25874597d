"""The results that flushing subnormal numbers to zero explains."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....opinfos.oracles.expected import VALUE, Quantity, identical, widest
from ....opinfos.spec import OpSpec
from ..evaluation import Depth, Request, evaluate


def explained_by_flushing(
    spec: OpSpec,
    request: Request,
    quantity: Quantity,
    got: Tensor,
    alike: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Where `got` is 0 for a subnormal answer, or the answer for some operands flushed."""
    assert request.case is not None
    expected = request.case.expected[quantity]
    if not expected.dtype.is_floating_point:
        return torch.zeros_like(expected.stated)
    exact = expected.value.to(expected.dtype)
    explained = (got == 0) & _is_subnormal(exact)

    def answer(op: Callable[..., Any], request: Request) -> Tensor:
        depth = Depth.VALUE if quantity == VALUE else Depth.GRADIENT
        return evaluate(op, request, depth).results.get(quantity, exact).cpu()

    # aten and the ref can differ at a zero, as in the sign of `pow(-0., 0.5)`.
    for op in filter(None, (spec.torch_op, spec.op)):
        plain, selects = answer(op, request), not spec.bounds.value
        for flushed in _with_flushed_operands(request, expected.dtype):
            other = answer(op, flushed)
            changed = ~identical(other, plain, signed_zeros=True)
            explained |= changed & (alike(got, other) | ((got == 0) & _is_subnormal(other)))
            if selects:
                # A comparison takes a subnormal for 0, but what it selects is copied whole.
                explained |= (widest(other) == 0) & _is_subnormal_operand(got, request, exact.dtype)
    return explained


def _is_subnormal_operand(got: Tensor, request: Request, dtype: torch.dtype) -> Tensor:
    operands = [x for x in request.call.args if isinstance(x, (Tensor, float))]
    numbers = torch.cat([torch.as_tensor(x, dtype=dtype).cpu().flatten() for x in operands])
    return torch.isin(got, widest(numbers[_is_subnormal(numbers)]))


def _is_subnormal(x: Tensor) -> Tensor:
    """Half types compute in float32, where no float16 number is subnormal."""
    least = torch.finfo(torch.promote_types(x.dtype, torch.float32)).smallest_normal
    return (x != 0) & (widest(x).abs() < least)


def _flushed(x: Any, dtype: torch.dtype) -> Any:
    """None if `x` holds no subnormal number."""
    if isinstance(x, float):
        return x * 0 if _is_subnormal(torch.tensor(x, dtype=dtype)) else None
    if isinstance(x, Tensor) and x.is_floating_point() and _is_subnormal(x.cpu()).any():
        return torch.where(_is_subnormal(x.cpu()).to(x.device), x * 0, x)
    return None


def _with_flushed_operands(request: Request, dtype: torch.dtype) -> Iterator[Request]:
    """In every combination, since one kernel of a backend may flush and another not."""
    forms = [(x,) if (y := _flushed(x, dtype)) is None else (x, y) for x in request.call.args]
    for args in itertools.islice(itertools.product(*forms), 1, None):
        yield replace(request, call=request.call._replace(args=args))
