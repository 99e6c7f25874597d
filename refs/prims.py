"""The closed set of primitives that every ref is written in.

Arithmetic and comparisons are spelled with Python's operators, and the rest is wrapped here.
Some spellings trace to other ops and are avoided: `1 - x` gives `rsub`, and export keeps `&`, `|`,
`.to` and `.real` as ops of their own.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .compat.dtensors import (
    across_devices,
    is_dtensor,
    maximum_across_devices,
    replicated_beside,
    scattered_like,
)

_COMPUTE = (
    *("add", "sub", "mul", "div", "neg", "reciprocal", "abs", "floor"),
    *("sqrt", "exp", "log", "log1p"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "where"),
    *("bitwise_and", "bitwise_or", "bitwise_not"),
    *("sum", "amax", "rand"),
)
_VIEWS_AND_COPIES = (
    *("alias", "detach", "expand", "permute", "select", "slice", "squeeze", "view"),
    *("view_as_complex", "view_as_real"),
    *("_to_copy", "clone", "constant_pad_nd", "gather"),
)
_CONSTANTS = ("arange", "full", "full_like")

PRIMITIVES: frozenset[torch._ops.OpOverloadPacket] = frozenset(
    getattr(torch.ops.aten, name) for name in (*_COMPUTE, *_VIEWS_AND_COPIES, *_CONSTANTS)
)
"""What the default table emits. Backends count on this set, so it never grows."""

exp = torch.exp
floor = torch.floor
log = torch.log
log1p = torch.log1p
reciprocal = torch.reciprocal


_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Thread(threading.local):
    lowerings: Mapping[str, Callable[..., Tensor]] | None = None
    stock_call: str | None = None


_thread = _Thread()


def stock(function: Callable[..., _Result], *args: object, primitive: str = "") -> _Result:
    """Call torch's own op. Our hooks let it pass, or a definition would run a second time."""
    if torch.compiler.is_dynamo_compiling():
        return function(*args)
    outer = _thread.stock_call
    # With `finally`, a `KeyboardInterrupt` could come just outside and switch our hooks off.
    try:
        _thread.stock_call = primitive
        result = function(*args)
        _thread.stock_call = outer
    except BaseException:
        _thread.stock_call = outer
        raise
    return result


def forget() -> None:
    _thread.lowerings = None


def stock_call() -> str | None:
    """None outside `stock`. Inside, the name of the primitive that is running, if it is one."""
    return _thread.stock_call


@contextlib.contextmanager
def lowered(lowerings: Mapping[str, Callable[..., Tensor]]) -> Iterator[None]:
    """Within the block, these functions stand for the primitives that they are named after."""
    outer, _thread.lowerings = _thread.lowerings, lowerings
    try:
        yield
    finally:
        if _thread.lowerings is lowerings:  # Not after `forget`.
            _thread.lowerings = outer


def _primitive(name: str, kernel: Callable[..., Tensor], *args: object) -> Tensor:
    """A primitive that is an op of ours too, or that a backend may lack."""
    if _thread.lowerings is not None and name in _thread.lowerings:
        return _thread.lowerings[name](*args)
    return stock(kernel, *args, primitive=name)


def lowerable(function: _Function) -> _Function:
    """A helper that fast paths may replace by its name, where no derivative of it is needed."""

    def run(*args: Any) -> Any:
        return (_thread.lowerings or {}).get(function.__name__, function)(*args)

    return run  # type: ignore[return-value]


def _kernel(name: str) -> Callable[..., Tensor]:
    kernel = getattr(torch, name)
    return lambda *operands: _primitive(name, kernel, *operands)


sqrt = _kernel("sqrt")

# These are not among `PRIMITIVES`. Only the ops that guard them call them, and no table has those.
acos, asin, acosh, atan2, hypot = map(_kernel, ("acos", "asin", "acosh", "atan2", "hypot"))
asinh, atanh = map(_kernel, ("asinh", "atanh"))


def abs(x: Tensor) -> Tensor:
    # That of a complex number is an op of ours too.
    return _primitive("abs", torch.abs, x) if x.is_complex() else torch.abs(x)


def pow(x: Tensor, y: Tensor, literal: complex | None, dtype: torch.dtype) -> Tensor:
    """`x ** y`, to be rounded to `dtype`. `literal` is `y`, if that is known. Tables lower it."""
    return _primitive("pow", _aten_pow, x, y, literal, dtype)


def _aten_pow(x: Tensor, y: Tensor, literal: complex | None, dtype: torch.dtype) -> Tensor:
    # For a complex base, aten's square roots and reciprocals are better than its general power.
    return torch.pow(x, literal if x.is_complex() and literal is not None else y)


def constant(value: complex, like: Tensor) -> Tensor:
    """A 0-d tensor with the dtype and device of `like`."""
    return torch.full((), value, dtype=like.dtype, device=like.device)


def where(condition: Tensor, chosen: Tensor | complex, other: Tensor | complex) -> Tensor:
    """Select by element. One branch may be a number, which takes the dtype of the other."""
    if not isinstance(chosen, Tensor):
        assert isinstance(other, Tensor)
        chosen = constant(chosen, other)
    elif not isinstance(other, Tensor):
        other = constant(other, chosen)
    return torch.where(condition, chosen, other)


def all_of(mask: Tensor, *more: Tensor) -> Tensor:
    for other in more:
        mask = torch.bitwise_and(mask, other)
    return mask


def any_of(mask: Tensor, *more: Tensor) -> Tensor:
    for other in more:
        mask = torch.bitwise_or(mask, other)
    return mask


def none_of(mask: Tensor, *more: Tensor) -> Tensor:
    return torch.bitwise_not(any_of(mask, *more))


def has_bit(x: Tensor, bit: int) -> Tensor:
    return torch.bitwise_and(x, 1 << bit) != 0


def isnan(x: Tensor) -> Tensor:
    # Inductor vectorizes a comparison on CPU, and takes `isnan` and `isinf` an element at a time.
    # But in torch 2.11 a DTensor has no `!=` of two tensors.
    return torch.isnan(x) if is_dtensor(x) else x != x


def isinf(x: Tensor) -> Tensor:
    # The modulus of a finite complex number can overflow.
    return torch.isinf(x) if x.is_complex() else abs(x) == math.inf


def isfinite(x: Tensor) -> Tensor:
    return abs(x) < math.inf


def signbit(x: Tensor) -> Tensor:
    """True for negative numbers and for -0, whose reciprocal is -inf."""
    return any_of(x < 0, reciprocal(x) < 0)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    converted: Tensor = torch.ops.aten._to_copy.default(x, dtype=dtype)
    return converted


def parts(x: Tensor) -> Tensor:
    """The real and imaginary parts of `x`, along a new last dimension."""
    # The copy resolves a lazy conjugate, which has no real view.
    return torch.view_as_real(x.clone())


def from_parts(x: Tensor) -> Tensor:
    return torch.view_as_complex(x).clone()


def real(x: Tensor) -> Tensor:
    return parts(x).select(-1, 0)


def imag(x: Tensor) -> Tensor:
    return parts(x).select(-1, 1)


def frozen(x: Tensor) -> Tensor:
    """`x` as a constant, for accuracy alone.

    Export turns `detach` into `alias`, so a formula must have the same derivatives without it.
    """
    return x.detach()


def sum(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The sum over `dims`, which are kept with length 1."""
    # torch reduces a 0-d tensor over dim 0, but ONNX does not.
    return across_devices(torch.sum(x, list(dims), keepdim=True)) if x.ndim else x


def amax(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The maximum over `dims`, which are kept with length 1. Ties share the gradient equally."""
    return maximum_across_devices(x, dims) if x.ndim else x


def transposed(x: Tensor) -> Tensor:
    return x.permute([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The products of matrices whose batches broadcast, in their own dtype even under autocast."""
    batch, device = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.device.type

    def stacked(x: Tensor) -> Tensor:
        whole = x.expand([*batch, *x.shape[-2:]]).clone(memory_format=torch.contiguous_format)
        return whole.view([math.prod(batch), *x.shape[-2:]])

    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return matmul(a, b)
    return torch.bmm(stacked(a), stacked(b)).view([*batch, a.shape[-2], b.shape[-1]])


def pad(x: Tensor, dim: int, before: int, value: float) -> Tensor:
    """Put `before` copies of `value` at the start of the non-negative dimension `dim`."""
    return torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim) + [before, 0], value)


def first(x: Tensor, dim: int, count: int) -> Tensor:
    """The first `count` elements along `dim`."""
    head: Tensor = torch.ops.aten.slice.Tensor(x, dim, 0, count)
    return head


def positions(x: Tensor, dim: int) -> Tensor:
    """0, 1, 2, ... along the non-negative dimension `dim`, shaped to broadcast against `x`."""
    indices = torch.arange(0, x.shape[dim], 1, device=x.device)
    return replicated_beside(indices.view([x.shape[dim]] + [1] * (x.ndim - 1 - dim)), x)


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The elements at `index` along `dim`, for an index that broadcasts against `x`."""
    return torch.gather(x, dim, index.expand(x.shape))


def uniform(like: Tensor, dtype: torch.dtype, generator: torch.Generator | None) -> Tensor:
    """Draws from [0, 1]. Which of the two ends can occur depends on the generator."""
    if generator is None:
        # Naming the argument at all picks an overload that compilers do not take.
        draws = torch.rand(like.shape, dtype=dtype, device=like.device)
    else:
        draws = torch.rand(like.shape, dtype=dtype, device=like.device, generator=generator)
    return scattered_like(draws, like)
