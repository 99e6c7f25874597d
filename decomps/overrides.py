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
from .compat.dispatcher import Kernel
from .compat.operators import arguments
from .tables import bind

Overrides = dict[OpOverload, Kernel]

_DTYPES = frozenset(BOOL + INTEGERS + FLOATS + COMPLEX)
_DEFINITIONS = Route()


def overrides(
    overloads: Iterable[Overload], semantics: Semantics, route: Route = _DEFINITIONS
) -> Overrides:
    """A kernel for each variant of these overloads. Autograd through it gives the gradient."""
    kernels = {}
    for overload in overloads:
        if overload.entry.is_backward:
            continue
        kernels[overload.functional] = kernel = bind(overload, semantics, route)
        if overload.in_place is not None:
            kernels[overload.in_place] = _in_place(kernel)
        if overload.out is not None:
            kernels[overload.out] = _with_out(kernel, arguments(overload.out)[-1].name)
    return kernels


def _in_place(functional: Kernel) -> Kernel:
    def kernel(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = functional(*outputs.kept_for_backward([input, *args]), **kwargs)
        return outputs.write_in_place(functional.__name__ + "_", result, input)

    return kernel


def _with_out(functional: Kernel, keyword: str) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        out = kwargs.pop(keyword)
        return outputs.write_out(functional.__name__, functional(*args, **kwargs), out)

    return kernel


def refs_take(args: Iterable[object]) -> bool:
    """Sparse, nested and quantized tensors, and rare dtypes, stay with torch's kernels."""
    return all(
        x.layout == torch.strided and not x.is_nested and x.dtype in _DTYPES
        for x in args
        if isinstance(x, Tensor)
    )
