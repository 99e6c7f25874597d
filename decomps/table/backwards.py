"""The backward kernels that appear in joint graphs. These are torch's formulas, in primitives."""

import math

import torch
from torch import Tensor

from ...refs import prims
from ...refs.compat import probe
from ...refs.compat.tracing import known
from ...refs.core import elementwise
from ...refs.core.outputs import contiguous
from ...refs.core.promotion import COMPLEX, FLOATS, INTEGERS, scalar_like, widened
from ...refs.ops.clamp import hardtanh
from ...refs.ops.logistic import logsigmoid, logsigmoid_slope, sigmoid, softplus, softplus_slope
from ...refs.ops.selection import relu
from ...refs.ops.softmax import log_softmax, softmax
from ...refs.prims import any_of, cast, exp, where
from ...refs.semantics import Semantics
from .entries import adapter


@adapter("_softmax_backward_data", of=softmax)
def softmax_backward(
    gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *, semantics: Semantics
) -> Tensor:
    g, p = (cast(x, widened(x.dtype)) for x in (gradient, output))
    return contiguous(cast(p * (g - prims.sum(g * p, [dim])), input_dtype))


@adapter("_log_softmax_backward_data", of=log_softmax)
def log_softmax_backward(
    gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *, semantics: Semantics
) -> Tensor:
    g, log_p = (cast(x, widened(x.dtype)) for x in (gradient, output))
    return contiguous(cast(g - exp(log_p) * prims.sum(g, [dim]), input_dtype))


@adapter("sigmoid_backward", of=sigmoid)
@elementwise(dtypes=FLOATS + COMPLEX)
def sigmoid_backward(g: Tensor, p: Tensor) -> Tensor:
    slope = (-p + 1) * p
    return g * (prims.real(slope) * 2 - slope if slope.is_complex() else slope)


@adapter("log_sigmoid_backward", of=logsigmoid)
@elementwise()
def log_sigmoid_backward(g: Tensor, x: Tensor, buffer: object) -> Tensor:
    return logsigmoid_slope(g, x)


@adapter("softplus_backward", of=softplus)
@elementwise()
def softplus_backward(g: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return softplus_slope(g, x, beta, math.inf if known(threshold != threshold) else threshold)


@adapter("threshold_backward", of=relu)
def threshold_backward(g: Tensor, x: Tensor, threshold: float, *, semantics: Semantics) -> Tensor:
    # The result follows the strides of `x` first.
    return threshold_gradient.kernel(x, g, threshold, semantics=semantics)


@elementwise(dtypes=INTEGERS + FLOATS)
def threshold_gradient(x: Tensor, g: Tensor, threshold: float) -> Tensor:
    return where(x <= scalar_like(threshold, x), 0, g)


@adapter("hardtanh_backward", of=hardtanh)
@elementwise()
def hardtanh_backward(g: Tensor, x: Tensor, min_val: float, max_val: float) -> Tensor:
    stops = any_of(x <= scalar_like(min_val, x), x >= scalar_like(max_val, x))
    if not probe.hardtanh_passes_gradient_at_nan():
        stops = any_of(stops, prims.isnan(x))
    return where(stops, 0, g)
