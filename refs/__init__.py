"""Reference ops with torch's names and arguments, and stated behaviour at every edge."""

from .idioms.gradients import apply_where, clip_grad, replace_grad, straight_through, zero_nan_grad
from .idioms.noise import exponential_like, gumbel_like, gumbel_softmax
from .idioms.zeros import strong_zeros
from .ops.clamp import (
    clamp,
    clamp_,
    clamp_max,
    clamp_max_,
    clamp_min,
    clamp_min_,
    hardtanh,
    hardtanh_,
)
from .ops.entropy import entr, xlog1py, xlogy, xlogy_
from .ops.logistic import logsigmoid, sigmoid, sigmoid_, softplus
from .ops.logsum import logaddexp, logaddexp2, logsumexp
from .ops.power import pow, pow_
from .ops.scan import logcumsumexp
from .ops.selection import maximum, minimum, nan_to_num, nan_to_num_, relu, relu_
from .ops.softmax import log_softmax, softmax
from .prims import PRIMITIVES
from .semantics import ATEN, STABLE, Semantics

__all__ = [
    "ATEN",
    "PRIMITIVES",
    "STABLE",
    "Semantics",
    "apply_where",
    "clamp",
    "clamp_",
    "clamp_max",
    "clamp_max_",
    "clamp_min",
    "clamp_min_",
    "clip_grad",
    "entr",
    "exponential_like",
    "gumbel_like",
    "gumbel_softmax",
    "hardtanh",
    "hardtanh_",
    "log_softmax",
    "logaddexp",
    "logaddexp2",
    "logcumsumexp",
    "logsigmoid",
    "logsumexp",
    "maximum",
    "minimum",
    "nan_to_num",
    "nan_to_num_",
    "pow",
    "pow_",
    "relu",
    "relu_",
    "replace_grad",
    "sigmoid",
    "sigmoid_",
    "softmax",
    "softplus",
    "straight_through",
    "strong_zeros",
    "xlog1py",
    "xlogy",
    "xlogy_",
    "zero_nan_grad",
]
