"""logcumsumexp on CPU, as ops of our own that Inductor calls.

Inductor has no scan there, and would call aten's. Our eager one is several times as fast, because
it can look at the values and see that their exponentials fit in float64.
"""

import functools

import torch
from torch import Tensor

from ...refs import prims
from ...refs.compat.tracing import known
from ...refs.core import Call, fast_path
from ...refs.ops.scan import logcumsumexp
from ...refs.semantics import STABLE
from ..kernels.rows import has_rows, showing_overflow
from ..kernels.scan_eager import scan_gradients, scanned
from ..kernels.steps import Steps
from ..kernels.traced import Traced

BY_KERNEL = "inductor, by a kernel of ours"

_WORTH_A_CALL = 4096
"""With fewer elements, the time would be that of the kernel's Python."""


def _accepts(call: Call) -> bool:
    is_small = known(call.arguments["input"].numel() < _WORTH_A_CALL)
    on_cpu = call.device().type == "cpu"
    return on_cpu and call.dtype != torch.float64 and has_rows(call) and not is_small


@fast_path(logcumsumexp, kind=BY_KERNEL, accepts=_accepts)
def _by_kernel(steps: Steps, call: Call, x: Tensor, dim: int) -> Traced:
    def backward(upstream: Tensor, x: Tensor) -> list[Tensor]:
        gradient = torch.ops.primrefs.logcumsumexp_backward(upstream, x, dim)
        return [showing_overflow(call, x, gradient)]

    return Traced(torch.ops.primrefs.logcumsumexp(x, dim), backward)


@functools.cache
def define_kernels() -> None:
    """A graph from the disk cache calls them without being traced, so every compile calls this."""

    @torch.library.custom_op("primrefs::logcumsumexp", mutates_args=(), device_types="cpu")
    def forward(x: Tensor, dim: int) -> Tensor:
        return prims.stock(scanned, STABLE, dim, x).contiguous()

    @torch.library.custom_op("primrefs::logcumsumexp_backward", mutates_args=(), device_types="cpu")
    def backward(upstream: Tensor, x: Tensor, dim: int) -> Tensor:
        return prims.stock(scan_gradients, STABLE, dim, upstream, x)[0].contiguous()

    forward.register_fake(lambda x, dim: x.new_empty(x.shape))
    backward.register_fake(lambda upstream, x, dim: x.new_empty(x.shape))
