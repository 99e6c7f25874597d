"""The functions of `torch.nn.functional` that have no aten op at which a block could catch them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...refs.compat.engine import ThreadState, is_tracing
from ...refs.compat.tensors import values_of
from ...refs.compat.tracing import known
from ...refs.core.promotion import FLOATS, HALVES, INTEGERS, autocast
from ...refs.ops.likelihoods import multilabel_soft_margin_loss
from ...refs.ops.ramps import softsign
from ...refs.ops.rescaling import normalize
from ...refs.semantics import Semantics
from ...refs.zeros.screening import exempt
from ..compat.dispatcher import Hook, Kernel, redirect
from ..compat.graphs import is_wrapper_subclass
from ..kernels import reading
from ..kernels.fused import seen_between, through_float32
from .layers import ATTENTION
from .overrides import refs_take
from .scopes import in_force

VECTOR_NORM = torch.ops.aten.linalg_vector_norm.default
"""Whatever replaces this also replaces `normalize`."""
LOGSIGMOID = torch.ops.aten.log_sigmoid.default
"""The same for `multilabel_soft_margin_loss`."""
ABS = torch.ops.aten.abs.default
"""The same for `softsign`."""

traced = ThreadState("primrefs.functions")
"""In a compile, the semantics of each of those that it replaces."""

observers: list[Hook] = []
"""Each is passed the calls of ops, and of these functions, that are left to torch."""

_REACH = 2.0**60


@functools.cache
def follow_functions() -> None:
    for function, handler in HANDLERS.items():
        redirect(function, functools.partial(_handled, function, handler))


def _handled(function: Any, handler: Kernel, stock: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        stock = with_observers(function, stock)
    return handler(stock, *args, **kwargs)


def with_observers(op: Any, stock: Kernel) -> Kernel:
    for observer in tuple(observers):
        stock = functools.partial(_observed, observer, op, stock)
    return stock


def _observed(observer: Hook, op: Any, stock: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return observer(op, stock, args, kwargs)


def _normalize(
    stock: Callable[..., Tensor],
    input: Any,
    p: Any = 2.0,
    dim: Any = 1,
    eps: Any = 1e-12,
    out: Tensor | None = None,
) -> Tensor:
    if torch.compiler.is_dynamo_compiling() or not _takes(input, p, eps):
        return stock(input, p, dim, eps, out)
    semantics: Semantics | None = (traced.get() or {}).get(VECTOR_NORM)
    if semantics is not None:
        return normalize.kernel(input, p, dim, eps, out=out, semantics=semantics)
    if in_force.kernel(VECTOR_NORM) is None or is_tracing():
        return stock(input, p, dim, eps, out)
    is_seen = reading.may_read(input) and values_of(input) is not None
    if is_seen and not (p >= 1 and eps > 1 / _REACH and seen_between(input, -_REACH, _REACH)):
        return normalize.kernel(input, p, dim, eps, out=out)
    if input.dtype != torch.float16 or autocast(input) is not input:
        result = stock(input, p, dim, eps, out)
        if is_seen and input.dtype != torch.float16:
            exempt(result.grad_fn)  # No slope of the quotient is above `1 / eps`.
        return result
    if out is not None:
        return normalize.kernel(input, p, dim, eps, out=out)
    rounded: Tensor = through_float32(lambda x: stock(x, p, dim, eps), input)
    return rounded


def _multilabel(
    stock: Callable[..., Tensor],
    input: Any,
    target: Any,
    weight: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    def by(function: Callable[..., Tensor], x: Tensor, **more: Any) -> Tensor:
        return function(x, target, weight, *args, **kwargs, **more)

    others = [x for x in (target, weight) if x is not None]
    if torch.compiler.is_dynamo_compiling() or not _takes(input) or not all(map(_is_real, others)):
        return by(stock, input)
    if (semantics := (traced.get() or {}).get(LOGSIGMOID)) is not None:
        return by(multilabel_soft_margin_loss.kernel, input, semantics=semantics)
    if in_force.kernel(LOGSIGMOID) is None or is_tracing() or not reading.may_read(input):
        return by(stock, input)
    # aten's own steps round to a half type.
    is_half = input.dtype in HALVES
    if all(x.dtype in (input.dtype, torch.int64) for x in others):
        wide = [x.float() if is_half and x is not None else x for x in (target, weight)]
        result: Tensor = through_float32(lambda x: stock(x, *wide, *args, **kwargs), input)
        if not result.numel() or seen_between(result, -math.inf, math.inf):
            return result
    return by(multilabel_soft_margin_loss.kernel, input, semantics=_semantics_of(LOGSIGMOID))


def _softsign(stock: Callable[..., Tensor], input: Any) -> Tensor:
    if torch.compiler.is_dynamo_compiling() or not _takes(input, dtypes=INTEGERS + FLOATS):
        return stock(input)
    semantics: Semantics | None = (traced.get() or {}).get(ABS)
    if semantics is None and (in_force.kernel(ABS) is None or is_tracing()):
        return stock(input)
    return softsign.kernel(input, semantics=semantics or _semantics_of(ABS))


def _multi_head(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """To give its weights it attends by hand, where a weight of 0 does not stop a NaN."""
    padding = kwargs.get("key_padding_mask")
    if torch.compiler.is_compiling() or padding is None or not kwargs.get("need_weights", True):
        return stock(*args, **kwargs)

    def cleaned(x: Any) -> Any:
        is_seen = _takes(x) and reading.may_read(x) and values_of(x) is not None
        if not is_seen or seen_between(x, -math.inf, math.inf):
            return x
        hidden = (padding == -math.inf if padding.is_floating_point() else padding).t()
        return x.masked_fill(hidden[..., None], 0) if hidden.shape == x.shape[:-1] else x

    is_ours = in_force.kernel(ATTENTION) is not None and not is_tracing()
    if is_ours and _semantics_of(ATTENTION).zero_weight == "wins":
        args = (*args[:1], *map(cleaned, args[1:3]), *args[3:])
    return stock(*args, **kwargs)


HANDLERS: dict[Kernel, Kernel] = {
    torch.nn.functional.normalize: _normalize,
    torch.nn.functional.multilabel_soft_margin_loss: _multilabel,
    torch.nn.functional.softsign: _softsign,
    torch.nn.functional.multi_head_attention_forward: _multi_head,
}


def _semantics_of(base: object) -> Semantics:
    return next(x.choice.semantics for x in in_force.get() if base in x.kernels and x.choice)


def _is_real(x: Any) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) or (is_tracing() and isinstance(x, Tensor))
    return is_plain and refs_take([x]) and not x.is_complex()


def _takes(x: Any, *numbers: Any, dtypes: Sequence[torch.dtype] = FLOATS) -> bool:
    if not isinstance(x, Tensor) or torch.overrides.has_torch_function_unary(x):
        return False
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False  # Its sizes are tensors.
    are_numbers = all(isinstance(n, (int, float, torch.SymFloat)) for n in numbers)
    is_dense = refs_take([x]) and not is_wrapper_subclass(x)
    return are_numbers and is_dense and x.dtype in dtypes and not known(x.numel() == 0)
