"""`FastPath`: how an op runs in eager and in compiled code, with the ways that need no kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...refs import prims
from ...refs.compat.nodes import Growth, growth_of
from ...refs.core import Call, Op, mixing, rowwise
from ...refs.core.evaluators import Evaluator, current_evaluator
from ...refs.core.outputs import strided_like
from ...refs.core.promotion import FLOATS
from ...refs.semantics import Semantics
from ..compat.aten_kernels import unhooked
from .eager_math import LOWERINGS, in_slabs, rounded
from .reading import is_small, may_read, within
from .tuning import Tuning

Gradients = Sequence[Tensor | None]


class Result(NamedTuple):
    value: Tensor
    """In eager code it has aten's dtype and strides, and is no view."""
    backward: Callable[..., Gradients]
    """From the upstream gradient, the tensor operands and `kept`, to a gradient for each operand.

    It may be run again, so it writes to none of them. It does not sum over broadcast dimensions.
    In eager code it holds no tensor of its own. In traced code it may use the value and a row's
    totals if `Tuning.backward_reuses_forward`, and computes all else again, which saves memory.
    """
    kept: tuple[Tensor, ...] = ()
    dims: Sequence[int] = ()
    """Those of a row."""
    copies: Sequence[int] = ()
    """The places of the operands that torch does not save, and so a program may overwrite."""
    has_finite_slopes: bool = False
    """An upstream of 0 is sure to give 0, so strong zeros need not look at the gradient."""
    is_tame: bool = False
    """What is more, the values show that no slope is infinite or NaN."""
    stand_in: Callable[..., Tensor] | None = None
    """If given, the one operand is neither saved nor passed to `backward`. From `kept`, this makes
    a tensor at which the definition has the same derivatives."""
    recover: Callable[..., Tensor] | None = None
    """The same for the first operand, where `kept` has no part in the graph. `backward` gets zeros
    of its shape."""


class FastPath:
    """As it stands, this serves any op. A hand-written kernel overrides what it does faster."""

    ordinary: tuple[float, float] | None = None
    """The operands for which torch's op is within our bounds, at every order."""
    needs_float64 = True
    """It is so only in float64."""
    is_rowwise = False
    spared: Sequence[object] = ()
    """Overloads that `use()` does not override, because no call of theirs should pay for that."""

    def __init__(self, op: Op[...]) -> None:
        self.op, self.is_rowwise = op, self.is_rowwise or isinstance(op.signature, rowwise)
        if isinstance(op.signature, mixing) and op.signature.dims:
            self.is_rowwise = True
        if op.slope is not None:
            self.ordinary, self.needs_float64 = op.slope.ordinary, op.slope.needs_float64

    # Eager code asks these in turn. They get the arguments of the public function.

    def is_atens(self, semantics: Semantics, tracked: bool, *args: Any, **kwargs: Any) -> bool:
        """Whether aten gives our answer to this call. If `tracked`, a derivative may be taken."""
        has_atens_value = self.op.signature.guards_kernel and not getattr(self.op.slope, "value", 0)
        if tracked or not has_atens_value or args[0].dtype not in FLOATS:
            return self.op.signature.aten_suffices
        # A small call that runs in float64 must give the same value with no gradient.
        is_widened = self.needs_float64 and is_small(args, widens=True)
        return not is_widened and all(x.dtype == args[0].dtype for x in args)

    def is_ordinary(self, *args: Any, **kwargs: Any) -> bool:
        """Whether a small float32 call may go to aten, which costs less than a closed form."""
        if self.ordinary is None:
            return False
        for x in args:
            if (not self.is_rowwise or isinstance(x, Tensor)) and not within(x, *self.ordinary):
                return False
        return True

    def eager(self, semantics: Semantics, *args: Any, **kwargs: Any) -> Result | None:
        """`value`, with the stated slope. A call that is answered with None runs the definition.

        This runs without autograd, on plain tensors of one device. None of them is empty, and all
        but labels have one float dtype.
        """
        slope = self.op.slope
        if slope is None:
            return None
        call = self.op.bare_call(semantics, args, kwargs)
        tensors, given = call.tensors(), call.arguments
        for name in call.operands:
            # The backward holds the call, which therefore holds no tensor.
            given[name] = (
                ... if isinstance(given[name], Tensor) else rounded(given[name], call.dtype)
            )
        if any(given[name] is None for name in call.operands) or complex in map(type, args):
            return None

        def gradients(upstream: Tensor, *tensors: Tensor) -> Gradients:
            found = _each(slope.gradients(call, upstream, *self._arguments(call, tensors)))
            return [x for x, name in zip(found, call.operands, strict=True) if given[name] is ...]

        value = self.value(call, *tensors)
        backward = functools.partial(_stated_in_slabs, gradients)
        copies = [0] * self.op.signature.saves_result
        # A look at the operands costs less than the backward that strong zeros would run.
        is_steep = growth_of(self.op.name) is Growth.OTHER and any(x.requires_grad for x in tensors)
        is_tame = is_steep and all(map(may_read, tensors)) and self.is_ordinary(*args, **kwargs)
        return None if value is None else Result(value, backward, copies=copies, is_tame=is_tame)

    def value(self, call: Call, *tensors: Tensor) -> Tensor | None:
        """The one that is stated with the slope, or else aten's."""
        stated = self.op.slope and self.op.slope.value
        if not stated:
            return self.aten(*self._arguments(call, tensors)) if self.op.aten else None
        whole = torch.broadcast_tensors(*tensors)
        (value,) = _stated_in_slabs(lambda *x: [stated(call, *self._arguments(call, x))], *whole)
        return strided_like(value, tensors)

    @functools.cached_property
    def aten(self) -> Callable[..., Tensor]:
        """torch's kernel for the op, beneath our hooks."""
        return unhooked(getattr(torch.ops.aten, self.op.aten[0]))

    def _arguments(self, call: Call, tensors: Sequence[Tensor]) -> list[Any]:
        args, own = [call.arguments[name] for name in self.op.names], iter(tensors)
        for place, name in enumerate(self.op.names):
            if name in call.operands:
                x = args[place]
                args[place] = next(own) if x is ... else tensors[0].new_full((), x)
        return args

    def briefly(self, *args: Any) -> Tensor | None:
        """For `torch.func` and second derivatives: a long definition in a few of aten's ops."""
        return None

    def adjust_upstream(self, call: Call) -> Callable[[Tensor], Tensor | None] | None:
        """Where the definition's backward differs from torch's in kind, a hook that evens them."""
        return linked_to(call.tensors()[0]) if self.has_backward_kernel else None

    @functools.cached_property
    def has_backward_kernel(self) -> bool:
        """Whether torch's gradient is a kernel of aten's, rather than a formula in other ops."""
        return any(hasattr(torch.ops.aten, f"{name}_backward") for name in self.op.aten)

    # Compiled code.

    def traced(self, tuning: Tuning, call: Call, *args: Any, **kwargs: Any) -> Result | None:
        """The definition's value. The backward is the stated slope, or the definition again.

        This gets the definition's arguments, and only real floats. None leaves both to autograd.
        """
        slope, define = self.op.slope, functools.partial(self.op.define, call)
        lowerings = {**current_evaluator().lowerings, **tuning.lowerings}

        def backward(upstream: Tensor, *tensors: Tensor) -> Gradients:
            if slope is None:
                needed = [x.is_floating_point() for x in tensors]
                return by_autograd(define, args, tensors, needed, upstream)
            with prims.lowered(lowerings):
                return _each(slope.gradients(call, upstream, *with_tensors(args, tensors)))

        with prims.lowered(lowerings):
            value = slope.value(call, *args) if slope and slope.value else define(*args)
        return Result(value, backward, dims=self.op.signature.row_dims(call.arguments) or ())

    def in_primitives(self, semantics: Semantics, *args: Any) -> Result:
        """`traced`, run on real tensors. That is slow, but right at every edge."""
        call = self.op.bare_call(semantics, args, {})
        result = self.traced(Tuning(call.dtype, args[0].device), call, *args)
        assert result is not None
        return result


_Class = TypeVar("_Class", bound=type[FastPath])
_paths: dict[Op[...], FastPath] = {}


def fast_path(*ops: Op[...]) -> Callable[[_Class], _Class]:
    """Attach a subclass of `FastPath` to these ops."""

    def attach(subclass: _Class) -> _Class:
        _paths.update({op: subclass(op) for op in ops})
        return subclass

    return attach


def path_of(op: Op[...]) -> FastPath:
    return _paths.get(op) or _paths.setdefault(op, FastPath(op))


@functools.cache
def node_class(base: type[torch.autograd.Function], op: Op[...]) -> Any:
    """A class for each op names it in profiles, and tells strong zeros what it is."""
    mark = "rowwise" if path_of(op).is_rowwise else "elementwise"
    mark = "selects" if op.signature.is_selection() else mark
    # Of an op that mixes elements and names no rows, they may assume nothing.
    is_known = path_of(op).is_rowwise or not isinstance(op.signature, mixing)
    return type(op.name.title().replace("_", ""), (base,), {mark: is_known})


def linked_to(x: Tensor) -> Callable[[Tensor], Tensor]:
    """Where an op is linear, torch's gradient can still be differentiated by `x`, and gives 0."""
    zero = x.unsqueeze(0)[:0].sum()
    return lambda upstream: upstream - zero if torch.is_grad_enabled() else upstream


def with_tensors(args: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """`args`, with these in the places of its tensors, or of the `...` that stand for them."""
    given = iter(tensors)
    return [next(given) if x is ... or isinstance(x, Tensor) else x for x in args]


def by_autograd(
    function: Callable[..., Tensor],
    args: Sequence[Any],
    tensors: Sequence[Tensor],
    needed: Sequence[bool],
    upstream: Tensor,
) -> Gradients:
    """The gradients of `function`, run again. In grad mode they can be differentiated in turn."""
    goes_on = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views tell the operands apart, if one of them was computed from another.
        tensors = [x.view_as(x) if goes_on else x.detach() for x in tensors]
        for x, need in zip(tensors, needed, strict=True) if not goes_on else ():
            x.requires_grad = need  # `vmap` refuses the method.
        result = function(*with_tensors(args, tensors))
    inputs = [x for x, need in zip(tensors, needed, strict=True) if need]
    grad = functools.partial(torch.autograd.grad, create_graph=goes_on, allow_unused=True)
    found = iter(prims.stock(grad, result, inputs, upstream))
    return [next(found) if need else None for need in needed]


class _EagerValues(Evaluator):
    def shortcut(self, op: Op[...], call: Call) -> Tensor | None:
        args = [call.arguments[name] for name in op.names]
        result = path_of(op).eager(call.semantics, *args)
        return None if result is None else result.value


_EAGER_VALUES = _EagerValues(LOWERINGS)


def _stated_in_slabs(function: Callable[..., Gradients], *tensors: Tensor) -> Sequence[Any]:
    """A slope or value, with aten's kernels for its helpers and for the ops that it calls."""
    with _EAGER_VALUES.active():
        return in_slabs(function, *tensors)


def _each(gradients: Tensor | Gradients) -> Gradients:
    return [gradients] if isinstance(gradients, Tensor) else gradients
