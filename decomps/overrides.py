"""The refs as aten kernels, functional, in place and with `out=`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..refs.core import outputs
from ..refs.core.promotion import BOOL, COMPLEX, FLOATS, INTEGERS
from ..refs.core.routes import Route
from ..refs.semantics import Semantics
from .catalog import Overload
from .compat.dispatcher import Kernel, redefines_ops
from .compat.operators import arguments
from .guards import guarded
from .tables import bind

Overrides = dict[OpOverload, Kernel]

_DTYPES = frozenset(BOOL + INTEGERS + FLOATS + COMPLEX)
_DEFINITIONS = Route()


def overrides(
    overloads: Iterable[Overload], semantics: Semantics, route: Route = _DEFINITIONS
) -> Overrides:
    """A kernel for each variant of these overloads. Autograd through it gives the gradient.

    One that returns `NotImplemented` leaves the call to torch.
    """
    kernels = {}
    for overload in overloads:
        if overload.entry.is_backward:
            continue
        kernel = guarded(bind(overload, semantics, route), overload, semantics)
        kernels[overload.functional] = kernel
        if overload.in_place is not None:
            kernels[overload.in_place] = _in_place(kernel)
        if overload.out is not None:
            kernels[overload.out] = _with_out(kernel, arguments(overload.out)[-1].name)
    return kernels


def _in_place(functional: Kernel) -> Kernel:
    def kernel(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = functional(*outputs.kept_for_backward([input, *args]), **kwargs)
        if result is NotImplemented:
            return NotImplemented
        return outputs.write_in_place(functional.__name__ + "_", result, input)

    return kernel


def _with_out(functional: Kernel, keyword: str) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop(keyword)
        result = functional(*args, **kwargs)
        if result is NotImplemented:
            return NotImplemented
        return outputs.write_out(functional.__name__, result, out)

    return kernel


def refs_take(args: Iterable[object]) -> bool:
    """Sparse, nested, quantized and masked tensors, and rare dtypes, stay with torch's kernels."""
    for x in args:
        if isinstance(x, Tensor):
            if x.layout != torch.strided or x.is_nested or x.dtype not in _DTYPES:
                return False
            if type(x) is not Tensor and redefines_ops(x):
                return False
    return True
