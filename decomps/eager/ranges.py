"""aten's own kernel and node, for a call whose operand lies in the op's `aten_within`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...refs.compat import nodes, operands
from ...refs.core.evaluators import Evaluator
from ...refs.core.promotion import FLOATS, HALVES
from ...refs.semantics import Semantics
from ...refs.zeros.screening import exempt
from ..compat.aten_kernels import are_plain
from ..compat.autograd import saves_through_hooks
from ..compat.dispatcher import Kernel
from ..kernels import reading
from ..kernels.interface import FastPath, Gradients, by_autograd


def in_range_first(path: FastPath, ours: Kernel, semantics: Semantics, in_place: bool) -> Kernel:
    span = path.op.signature.aten_within
    assert span is not None

    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_tracked = x.requires_grad and torch.is_grad_enabled()
        # An unfused op rounds each step to a half type, and may lack an in-place gradient.
        is_sound = path.has_backward_kernel or not (x.dtype in HALVES or (in_place and is_tracked))
        may_look = x.dtype in FLOATS and reading.may_read(x) and are_plain(x)
        if not (is_sound and may_look and reading.within(x, *span)):
            return ours(x, *args, **kwargs)
        return functools.partial(tracked, x, args, kwargs) if is_tracked else NotImplemented

    def tracked(x: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any], stock: Kernel) -> Any:
        result = stock(x, *args, **kwargs)
        node = result.grad_fn
        exempt(node)
        # A checkpoint or an offloader lets the operand be read only once.
        if operands.saves_operand(node) and not saves_through_hooks():
            node.register_hook(functools.partial(differentiable, args, kwargs))
        return result

    def differentiable(
        args: Sequence[Any], kwargs: Mapping[str, Any], gradients: Gradients, upstream: Gradients
    ) -> Gradients | None:
        """aten's second derivatives lose the tails, so the definition gives those."""
        (found,), (given,) = gradients, upstream
        if not torch.is_grad_enabled() or found is None or given is None or given.is_sparse:
            return None
        definition = functools.partial(by_definition, **kwargs)
        x = operands.operand(nodes.running_node())
        return tuple(by_autograd(definition, [..., *args], [x], [True], given))

    def by_definition(*args: Any, **kwargs: Any) -> Tensor:
        with Evaluator().active():
            return path.op.kernel(*args, **kwargs, semantics=semantics)

    return kernel
