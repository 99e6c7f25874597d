"""The Euclidean vector_norm."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...refs.ops.norm import vector_norm
from ...refs.semantics import Semantics
from .logsum_eager import row_dims
from .roots_eager import square_root
from .steps_eager import in_float32, in_slabs, may_read, surely_between
from .untraced import Gradients, Solved, as_compiled, eager

_SAFE = 2.0**-40, 2.0**40
"""Between these norms no square overflows, and none that underflows would have counted."""


@eager(vector_norm)
def _euclidean(
    semantics: Semantics,
    x: Tensor,
    ord: Any = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Solved | None:
    dims = row_dims(x, dim or range(x.ndim))
    if dims is None or ord != 2 or dtype not in (None, x.dtype):
        return None

    def norms(x: Tensor) -> Gradients:
        # aten's own kernel adds in sequence, and loses digits in a long row.
        if may_read(x) and surely_between(norm := square_root((x * x).sum(dims, True)), *_SAFE):
            return [norm]
        return [as_compiled(vector_norm, semantics, x, 2, dims).value]

    def gradient(x: Tensor, upstream: Tensor, norm: Tensor) -> Gradients:
        if surely_between(norm, *_SAFE):
            return [x * (upstream / norm)]
        return as_compiled(vector_norm, semantics, x, 2, dims).backward(upstream, x)

    def backward(upstream: Tensor, x: Tensor, norm: Tensor) -> Gradients:
        return in_float32(gradient, x, upstream.reshape(norm.shape), norm, dims=dims)

    (norm,) = in_slabs(norms, x, dims=dims)
    value = norm.to(x.dtype, copy=True).contiguous()
    return Solved(value if keepdim else value.squeeze_(dims), backward, (norm,), dims)
