"""The route of a block: how a fast path takes a definition's place in eager code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...refs import prims
from ...refs.compat.nodes import under_compiled_autograd
from ...refs.compat.tracing import beyond_reverse_mode
from ...refs.core import Call, Op, elementwise, fast_path, loss, rowwise
from ...refs.core.promotion import FLOATS
from ...refs.core.routes import Route
from ...refs.idioms import zeros
from ...refs.semantics import Semantics
from ..compat.aten_kernels import are_plain, bare_apply, without_grad
from . import small
from .steps import Steps
from .traced import Traced

Gradients = Sequence[Tensor | None]


class Solved(NamedTuple):
    value: Tensor
    """It has aten's dtype and strides, and is no view."""
    backward: Callable[..., Gradients]
    """From the upstream gradient, the tensor operands and `kept`, to a gradient for each operand.

    It holds no tensor of its own, and does not sum over broadcast dimensions.
    """
    kept: tuple[Tensor, ...] = ()
    dims: Sequence[int] = ()
    """Those of a row."""
    copies: Sequence[int] = ()
    """The places of the operands that torch does not save, and so a program may overwrite."""
    has_finite_slopes: bool = False
    """They are known to be, so strong zeros need not look at the gradient."""
    stand_in: Callable[..., Tensor] | None = None
    """If given, the one operand is neither saved nor passed to `backward`. From `kept`, this makes
    a tensor at which the definition has the same derivatives."""


eager = functools.partial(fast_path, kind="eager")
"""Attaches a function from the semantics and the op's arguments to a `Solved`, or to None.

It sees plain tensors on one device, none of them empty, and all but labels of one float dtype.
It runs without autograd. A call that it answers with None runs the definition.
"""

left_to_aten = functools.partial(fast_path, kind="aten")
"""Attaches a test of whether aten already gives our answer, so that the call is simply passed on.

It gets the semantics, whether a derivative may be taken, and the op's arguments.
"""


def is_tracked(args: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for x in args:
            if isinstance(x, Tensor) and x.requires_grad:
                return True
    return False


def is_atens(op: Op[...], semantics: Semantics, args: Sequence[Any]) -> bool:
    test = op.fast_paths.get("aten")
    tracked = is_tracked(args) or beyond_reverse_mode()
    return test is not None and test.function(semantics, tracked, *args)


def needs_no_hook(op: Op[...]) -> bool:
    """Whether aten gives our answer to every call on this machine."""
    return "unhooked" in op.fast_paths and bool(op.fast_paths["unhooked"].function())


def attempt(op: Op[...], semantics: Semantics, args: Sequence[Any], kwargs: Any) -> Tensor | None:
    """The result by the op's fast path, if that takes the call. The arguments have valid types."""
    path, operands = op.fast_paths.get("eager"), [x for x in args if isinstance(x, Tensor)]
    if path is None or not are_plain(*operands) or not _are_alike(op, *operands):
        return None
    if under_compiled_autograd():
        return None
    solved: Solved | None = without_grad(path.function, semantics, *args, **kwargs)
    if solved is None:
        return None
    if not is_tracked(operands):
        return solved.value
    solved, operands = _safe_to_save(solved, operands)
    blanks = [... if isinstance(x, Tensor) else x for x in args]
    result = _node_of(op)((solved, (op, semantics, blanks, kwargs)), *operands)
    if solved.has_finite_slopes:
        zeros.exempt(result.grad_fn)
    return result


def _safe_to_save(solved: Solved, operands: list[Tensor]) -> tuple[Solved, list[Tensor]]:
    """With copies of what a program may overwrite, and of what autograd refuses to save."""
    copies = {id(operands[place]): operands[place].clone() for place in solved.copies}
    for x in (*operands, *solved.kept):
        if x.is_inference() and id(x) not in copies:
            copies[id(x)] = x.clone()
    if not copies:
        return solved, operands
    kept = tuple(copies.get(id(x), x) for x in solved.kept)
    return solved._replace(kept=kept), [copies.get(id(x), x) for x in operands]


def _are_alike(op: Op[...], first: Tensor, *others: Tensor) -> bool:
    for x in others:
        is_label = x.dtype == torch.int64 and x is others[0] and isinstance(op.signature, loss)
        if x.device != first.device or not (x.dtype == first.dtype or is_label) or not x.numel():
            return False
    return first.dtype in FLOATS and first.numel() > 0


def as_compiled(
    op: Op[...], semantics: Semantics, x: Tensor, *args: Any, kind: str = "compiled"
) -> Traced:
    """The op's path for compilers, step by step. That is slow, but right at every edge."""
    call = Call(op.name, semantics, {}, None, False, FLOATS, False, dtype=x.dtype)
    return Traced(*op.fast_paths[kind].function(Steps(x.dtype, x.device), call, x, *args))


@dataclass(frozen=True)
class Eager(Route):
    """Serves the calls that come by a ref or an adapter, or whose operands need promotion."""

    def shortcut(self, op: Op[...], call: Call) -> Tensor | None:
        # The signature has applied these.
        arguments = {k: x for k, x in call.arguments.items() if k not in ("inplace", "dtype")}
        if arguments.pop("per_batch", False):
            if arguments["reduction"] != "sum":
                return None
            arguments["reduction"] = "batchmean"
        arguments.update({k: None for k in ("size_average", "reduce") if k in arguments})
        if call.dtype in FLOATS and isinstance(op.signature, elementwise):
            for name in call.operands:
                if isinstance(arguments[name], Tensor) and arguments[name].is_floating_point():
                    arguments[name] = prims.cast(arguments[name], call.dtype)
        args = [*arguments.values()]
        if op.aten:
            stock = functools.partial(prims.stock, getattr(torch.ops.aten, op.aten[0]))
            if is_atens(op, call.semantics, args):
                result: Tensor = stock(*args)
                return result
            test, widens = small.test_of(op)
            if test is not None and small.is_small(args, widens) and test(*args):
                return small.by_aten(args, widens, stock)
        return prims.stock(attempt, op, call.semantics, args, {})


EAGER = Eager()


class _ClosedForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Solved, Any], *operands: Tensor) -> Tensor:
        solved, ctx.call = given
        ctx.closed_form, ctx.stand_in = solved.backward, solved.stand_in
        ctx.row_dims = solved.dims
        ctx.save_for_backward(*(() if solved.stand_in else operands), *solved.kept)
        return solved.value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():
            # Compiled autograd can trace neither way, so it has to break its graph here.
            return None, *torch.compiler.disable(_gradients)(ctx, upstream)
        return None, *_gradients(ctx, upstream)


def _gradients(ctx: Any, upstream: Tensor) -> Gradients:
    if torch.is_grad_enabled() or not are_plain(upstream):
        return _by_definition(ctx, upstream)
    gradients: Gradients = ctx.closed_form(upstream, *ctx.saved_tensors)
    return gradients


def _by_definition(ctx: Any, upstream: Tensor) -> Gradients:
    """A second derivative may follow, or something that maps or traces the backward pass."""
    op, semantics, blanks, kwargs = ctx.call
    needed, goes_on, saved = ctx.needs_input_grad[1:], torch.is_grad_enabled(), ctx.saved_tensors
    with torch.enable_grad(), Route().taken():
        if ctx.stand_in is not None:
            saved = [ctx.stand_in(*saved)]
        # Views tell the operands apart, if one of them was computed from another.
        operands = [x.view_as(x) for x in saved[: len(needed)]]
        given = iter(operands)
        args = [next(given) if x is ... else x for x in blanks]
        result = op.kernel(*args, **kwargs, semantics=semantics)
    inputs = [x for x, need in zip(operands, needed, strict=True) if need]
    grad = functools.partial(torch.autograd.grad, create_graph=goes_on, allow_unused=True)
    found = iter(prims.stock(grad, result, inputs, upstream))
    return [next(found) if need else None for need in needed]


@functools.cache
def _node_of(op: Op[...]) -> Callable[..., Tensor]:
    """A class for each op names it in profiles, and tells strong zeros what it is."""
    signature = op.signature
    marks = {
        "elementwise": isinstance(signature, elementwise) and not signature.selects,
        "rowwise": isinstance(signature, rowwise),
    }
    return bare_apply(type(op.name.title().replace("_", ""), (_ClosedForm,), marks))
