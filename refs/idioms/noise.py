"""Exponential and Gumbel noise that is always finite, and gumbel_softmax.

A uniform generator can return an end of its interval: 0 on CPU, and 1 on CUDA. The plain formula
turns that into an exponential sample of 0, whose logarithm makes a row of NaN. In float16 an
ordinary small sample rounds to 0 as well.
"""

import math

import torch
from torch import Tensor

from .. import prims
from ..compat.tracing import is_symbolic, require, require_all
from ..core import outputs, promotion
from ..core.arguments import as_operand, as_real_number, require_dtype, require_tensor, wrap_dim
from ..core.promotion import FLOATS, autocast, widened
from ..ops.shifting import row_maximum
from ..ops.softmax import softmax
from ..prims import all_of, cast, frozen, isnan, log, log1p, where
from .gradients import straight_through


def exponential_from_uniform(uniform: Tensor, lambd: float, dtype: torch.dtype) -> Tensor:
    """The exponential sample of `dtype` that a draw from [0, 1] stands for: never 0, never inf."""
    # Generators differ in which end they can return. Either stands for the draws that round to it.
    step = torch.finfo(uniform.dtype).eps / 2
    inside = where(uniform == 0, step / 2, where(uniform == 1, 1 - step, uniform))
    sample, normal = -log1p(-inside), torch.finfo(uniform.dtype)
    if not is_symbolic(lambd) and not normal.smallest_normal <= lambd <= normal.max:
        # The dtype cannot hold this rate, but may hold the sample.
        scale = 2.0**64 if lambd < 1 else 2.0**-64
        sample, lambd = sample * scale, lambd * scale
    sample = sample / promotion.scalar_like(lambd, uniform)
    limits = torch.finfo(dtype)
    smallest = limits.smallest_normal * limits.eps
    sample = where(sample > smallest, where(sample < limits.max, sample, limits.max), smallest)
    return cast(sample, dtype)


def without_zeros(samples: Tensor) -> Tensor:
    """torch's own exponential samples, with a tiny number in place of each 0."""
    limits = torch.finfo(samples.dtype)
    # Hardware may flush a subnormal number, but computes float16 in float32, where it is normal.
    if samples.dtype != torch.float16:
        return samples.masked_fill_(samples == 0, limits.smallest_normal)
    # A compiler rounds to float16 only at the end, so there such a sample is not 0 yet.
    least = limits.smallest_normal * limits.eps
    return samples.masked_fill_(samples < least, least)


def gumbel_from_uniform(uniform: Tensor, dtype: torch.dtype) -> Tensor:
    """The standard Gumbel sample of `dtype` that a draw from [0, 1] stands for."""
    return cast(-log(exponential_from_uniform(uniform, 1.0, uniform.dtype)), dtype)


def _uniform_like(name: str, x: Tensor, generator: torch.Generator | None) -> Tensor:
    """Half types draw in float32: their own few values would cut off the tails."""
    require_tensor(name, x)
    require_dtype(name, x.dtype, FLOATS)
    return outputs.strided_like(prims.uniform(x, widened(x.dtype), generator), [x])


def exponential_like(
    x: Tensor, lambd: float = 1.0, *, generator: torch.Generator | None = None
) -> Tensor:
    """Exponential noise of rate `lambd`, shaped like `x`.

    A sample stops at the dtype's smallest and largest positive numbers, so its log is finite.
    The smallest is subnormal, so an extreme rate needs hardware that does not flush subnormals.
    """
    rate = as_real_number("exponential_like", lambd)
    require(rate > 0, "exponential_like(): the rate lambd must be positive")
    return exponential_from_uniform(_uniform_like("exponential_like", x, generator), rate, x.dtype)


def gumbel_like(x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    """Standard Gumbel noise, shaped like `x`. It is always finite."""
    return gumbel_from_uniform(_uniform_like("gumbel_like", x, generator), x.dtype)


def gumbel_softmax(
    logits: Tensor,
    tau: float | Tensor = 1,
    hard: bool = False,
    *,
    dim: int = -1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`softmax((logits + gumbel_like(logits)) / tau)`. A row that is all -inf gives zeros.

    With `hard`, the value is the exact one-hot of the winner and the gradient is the soft one.
    """
    require_tensor("gumbel_softmax", logits)
    logits = autocast(logits)
    temperature = _temperature(tau, logits)
    logits = torch.broadcast_tensors(logits, temperature)[0]
    dim = wrap_dim("gumbel_softmax", dim, logits.ndim)
    uniform = _uniform_like("gumbel_softmax", logits, generator)

    # Centring first keeps large logits from swallowing the noise, and a small tau from overflowing.
    noisy = _centred(cast(logits, uniform.dtype), dim) + gumbel_from_uniform(uniform, uniform.dtype)
    noisy = _centred(noisy, dim)
    # These weigh exactly 0, and their slope in tau could overflow.
    negligible = noisy <= temperature * -1000
    scaled = where(negligible, -math.inf, where(negligible, 0, noisy) / temperature)
    soft = softmax.kernel(scaled, dim)
    if hard:
        one_hot = _first_maximum(noisy, dim)
        soft = straight_through(where(isnan(soft), math.nan, cast(one_hot, soft.dtype)), soft)
    return cast(soft, logits.dtype)


def _temperature(tau: float | Tensor, logits: Tensor) -> Tensor:
    message = "gumbel_softmax(): tau must be positive"
    if isinstance(tau, Tensor):
        require_tensor("gumbel_softmax", tau)
        if tau.is_cpu:  # A failed assert on a GPU would end all later work there.
            require_all(tau > 0, message)
    else:
        require(as_real_number("gumbel_softmax", tau) > 0, message)
    dtype = widened(promotion.floating(logits.dtype))
    temperature = promotion.convert(as_operand("gumbel_softmax", tau), dtype, dtype, logits.device)
    smallest = torch.finfo(dtype).smallest_normal
    temperature = where(temperature < smallest, smallest, temperature)
    # Under vmap or on a GPU, nothing has raised for a tensor's value.
    return where(tau > 0, temperature, math.nan) if isinstance(tau, Tensor) else temperature


def _centred(x: Tensor, dim: int) -> Tensor:
    """`x` less its row's maximum. +inf becomes NaN, as it does in torch's softmax."""
    maximum = frozen(row_maximum(x, [dim]))
    return x - where(maximum == -math.inf, 0, maximum)


def _first_maximum(x: Tensor, dim: int) -> Tensor:
    """Marks one largest element of each row, and none of a row that is all -inf."""
    wins = all_of(x == row_maximum(x, [dim]), x > -math.inf)
    if x.ndim == 0 or x.shape[dim] == 0:
        return wins
    rank = -prims.positions(x, dim)
    return all_of(wins, rank == prims.amax(where(wins, rank, torch.iinfo(rank.dtype).min), [dim]))
