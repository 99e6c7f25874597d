"""Sums in log space."""

import math
from collections.abc import Sequence

from torch import Tensor

from . import prims
from .prims import exp, frozen, isfinite, isinf, log, log1p, where
from .promotion import COMPLEX, FLOATS
from .rowwise import rowwise
from .semantics import STABLE, Semantics
from .shifting import row_maximum, shift_by_maximum


@rowwise(dtypes=FLOATS + COMPLEX, integers_to_float=True)
def _logsumexp(x: Tensor, dims: list[int], semantics: Semantics) -> Tensor:
    if x.is_complex():
        return _complex_logsumexp(x, dims)
    maximum = row_maximum(x, dims)
    finite = isfinite(maximum)
    row = shift_by_maximum(where(finite, x, 0), where(finite, maximum, 0), dims)
    # Any other row is worth its maximum. Several +inf share the gradient, and -inf gets none.
    limit = where(maximum == -math.inf, -math.inf, maximum)
    return where(finite, row.shift + log1p(where(finite, row.excess, 0)), limit)


def _complex_logsumexp(x: Tensor, dims: list[int]) -> Tensor:
    maximum = frozen(row_maximum(prims.real(x), dims))
    shift = where(isinf(maximum), 0, maximum)
    total = prims.sum(exp(x - shift), dims)
    # The terms may all be 0, or cancel.
    return where(total == 0, -math.inf, log(where(total == 0, 1, total)) + shift)


def logsumexp(
    input: Tensor,
    dim: int | Sequence[int],
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    semantics: Semantics = STABLE,
) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, accurate at any offset and in the tails.

    A term of -inf gets a gradient of 0, even if the whole row is -inf. Terms of +inf share it.
    """
    return _logsumexp("logsumexp", input, dim, semantics, out, keepdim=keepdim)
