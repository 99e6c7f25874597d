"""softmax and log_softmax."""

import math

import torch
from torch import Tensor

from .. import prims
from ..core.arguments import require_tensor
from ..core.autocasting import autocast
from ..core.promotion import FLOATS
from ..core.rowwise import rowwise
from ..prims import all_of, isinf, isnan, log1p, none_of, where
from ..semantics import STABLE, Semantics
from .shifting import Shifted, row_maximum, shift_by_maximum


def _limit_of_infinite_rows(x: Tensor, maximum: Tensor) -> tuple[Tensor, Tensor]:
    """Swap a row whose maximum is infinite for a constant one with the same winners."""
    winners = where(x == maximum, 0, where(isnan(x), math.nan, prims.constant(-math.inf, x)))
    return where(isinf(maximum), winners, x), where(isinf(maximum), 0, maximum)


def _shifted(x: Tensor, dims: list[int], semantics: Semantics) -> tuple[Tensor, Tensor, Shifted]:
    # aten's backward does not need the input, so callers may overwrite it. That of amax does.
    maximum = row_maximum(x.clone() if x.requires_grad else x, dims)
    x, peak = _limit_of_infinite_rows(x, maximum) if semantics._stable else (x, maximum)
    return x, maximum, shift_by_maximum(x, peak, dims)


def _is_masked(maximum: Tensor, row: Shifted) -> Tensor:
    return all_of(maximum == -math.inf, none_of(isnan(row.excess)))


@rowwise(dtypes=FLOATS, one_dim=True, exact_out_dtype=True, empty_of_any_dtype=True)
def _softmax(x: Tensor, dims: list[int], semantics: Semantics) -> Tensor:
    x, maximum, row = _shifted(x, dims, semantics)
    result = where(row.leader, 1, row.others) / (row.excess + 1)
    return where(_is_masked(maximum, row), 0, result) if semantics._stable else result


@rowwise(dtypes=FLOATS, one_dim=True, exact_out_dtype=True, empty_of_any_dtype=True)
def _log_softmax(x: Tensor, dims: list[int], semantics: Semantics) -> Tensor:
    x, maximum, row = _shifted(x, dims, semantics)
    result = where(row.leader, 0, x - row.shift) - log1p(row.excess)
    return where(_is_masked(maximum, row), -math.inf, result) if semantics._stable else result


def _in_dtype(name: str, input: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> Tensor:
    require_tensor(name, input)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name}(): dtype must be a torch.dtype, not {type(dtype).__name__}")
    return autocast(input, out) if dtype is None else prims.cast(input, dtype)


def softmax(
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`exp(input) / sum(exp(input))` over `dim`.

    Under `STABLE` a row that is all -inf gives zeros, and the +inf of a row share its weight.
    Neither row has a gradient.
    """
    return _softmax("softmax", _in_dtype("softmax", input, dtype, out), dim, semantics, out)


def log_softmax(
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`log(softmax(input))` over `dim`, accurate at any offset and for a weight close to 1."""
    return _log_softmax(
        "log_softmax", _in_dtype("log_softmax", input, dtype, out), dim, semantics, out
    )
