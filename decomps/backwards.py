"""The backward kernels that appear in joint graphs. These are torch's formulas, in primitives."""

import torch
from torch import Tensor

from ..refs import prims
from ..refs.compat import probe
from ..refs.core.elementwise import Call, elementwise
from ..refs.core.outputs import contiguous
from ..refs.core.promotion import COMPLEX, FLOATS, INTEGERS, Number, convert, widened
from ..refs.ops.logistic import logistic
from ..refs.prims import any_of, cast, exp, where
from ..refs.semantics import Semantics


def _widen(*tensors: Tensor) -> list[Tensor]:
    return [cast(x, widened(x.dtype)) for x in tensors]


def _constant(number: Number, like: Tensor) -> Tensor:
    return convert(number, like.dtype, like.dtype, like.device)


def softmax(
    gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *, semantics: Semantics
) -> Tensor:
    g, p = _widen(gradient, output)
    return contiguous(cast(p * (g - prims.sum(g * p, [dim])), input_dtype))


def log_softmax(
    gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *, semantics: Semantics
) -> Tensor:
    g, log_p = _widen(gradient, output)
    return contiguous(cast(g - exp(log_p) * prims.sum(g, [dim]), input_dtype))


@elementwise(dtypes=FLOATS + COMPLEX)
def _sigmoid(call: Call, g: Tensor, p: Tensor) -> Tensor:
    slope = (-p + 1) * p
    return g * (prims.real(slope) * 2 - slope if slope.is_complex() else slope)


def sigmoid(gradient: Tensor, output: Tensor, *, semantics: Semantics) -> Tensor:
    return _sigmoid("sigmoid_backward", (gradient, output), semantics)


@elementwise(dtypes=FLOATS)
def _log_sigmoid(call: Call, g: Tensor, x: Tensor) -> Tensor:
    return logistic(-x) * g


def log_sigmoid(gradient: Tensor, x: Tensor, buffer: Tensor, *, semantics: Semantics) -> Tensor:
    return _log_sigmoid("log_sigmoid_backward", (gradient, x), semantics)


@elementwise(dtypes=FLOATS)
def _softplus(call: Call, g: Tensor, x: Tensor, *, beta: Number, limit: Number) -> Tensor:
    scaled = x * _constant(beta, x)
    return where(scaled > _constant(limit, x), g, g * logistic(scaled))


def softplus(
    gradient: Tensor, x: Tensor, beta: Number, threshold: Number, *, semantics: Semantics
) -> Tensor:
    return _softplus("softplus_backward", (gradient, x), semantics, beta=beta, limit=threshold)


@elementwise(dtypes=INTEGERS + FLOATS)
def _threshold(call: Call, x: Tensor, g: Tensor, *, limit: Number) -> Tensor:
    return where(x <= _constant(limit, x), 0, g)


def threshold(gradient: Tensor, x: Tensor, threshold: Number, *, semantics: Semantics) -> Tensor:
    return _threshold("threshold_backward", (x, gradient), semantics, limit=threshold)


@elementwise(dtypes=FLOATS)
def _hardtanh(call: Call, g: Tensor, x: Tensor, *, low: Number, high: Number) -> Tensor:
    stops = any_of(x <= _constant(low, x), x >= _constant(high, x))
    if not probe.hardtanh_passes_gradient_at_nan():
        stops = any_of(stops, prims.isnan(x))
    return where(stops, 0, g)


def hardtanh(
    gradient: Tensor, x: Tensor, min_val: Number, max_val: Number, *, semantics: Semantics
) -> Tensor:
    return _hardtanh("hardtanh_backward", (gradient, x), semantics, low=min_val, high=max_val)
