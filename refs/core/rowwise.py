"""The decorator that makes an op over dimensions out of a formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import prims
from ..compat.tracing import known
from ..semantics import Semantics, require_semantics
from . import outputs, promotion
from .arguments import require_dtype, require_tensor, wrap_dims

RowFormula = Callable[[Tensor, list[int], Semantics], Tensor]


@dataclass(frozen=True, kw_only=True)
class rowwise:
    """Declares all of an op over dimensions but its mathematics.

    The formula is called as `formula(x, dims, semantics)`, with `x` in the dtype that arithmetic
    runs in and `dims` sorted and non-negative. It keeps every dimension.
    """

    dtypes: Sequence[torch.dtype]
    """The result dtypes that aten has a kernel for."""
    integers_to_float: bool = False
    one_dim: bool = False
    exact_out_dtype: bool = False
    empty_of_any_dtype: bool = False
    """aten returns a result shaped like an empty input before it looks for a kernel."""

    def __call__(self, formula: RowFormula) -> "RowwiseOp":
        return RowwiseOp(self, formula)


@dataclass(frozen=True)
class RowwiseOp:
    rules: rowwise
    formula: RowFormula

    def __call__(
        self,
        name: str,
        input: Tensor,
        dim: int | Sequence[int],
        semantics: Semantics,
        out: Tensor | None = None,
        *,
        keepdim: bool = True,
    ) -> Tensor:
        require_semantics(semantics)
        require_tensor(name, input)
        if not isinstance(keepdim, bool):
            raise TypeError(f"{name}(): keepdim must be a bool, not {type(keepdim).__name__}")
        dims = wrap_dims(name, [dim] if self.rules.one_dim else dim, input.ndim)
        if not dims and not keepdim and input.ndim > 0 and input.numel() > 0:
            raise RuntimeError(f"{name}(): an empty list of dims needs keepdim=True")
        dims = dims or list(range(input.ndim))
        dtype = promotion.floating(input.dtype) if self.rules.integers_to_float else input.dtype
        if (
            dtype not in self.rules.dtypes
            and self.rules.empty_of_any_dtype
            and known(input.numel() == 0)
        ):
            result = input.clone()
        else:
            require_dtype(name, dtype, self.rules.dtypes)
            formula = semantics._formula(self.formula, dtype)
            result = formula(prims.cast(input, promotion.widened(dtype)), dims, semantics)
        if not keepdim and input.ndim > 0:
            # One at a time, since a DTensor of torch 2.11 takes no list.
            for squeezed in sorted(dims, reverse=True):
                result = result.squeeze(squeezed)
        result = outputs.contiguous(prims.cast(result, dtype))
        return outputs.write_out(name, result, out, self.rules.exact_out_dtype)
