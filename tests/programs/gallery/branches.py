"""Branches that guard a formula."""

import math

import torch
import torch.nn.functional as F

from .common import at


@at([100.0, -1.0])
def softplus_by_hand(x):
    return (
        lambda: torch.where(x > 20, x, x.exp().log1p()).sum(),
        lambda: torch.logaddexp(x, x.new_zeros(())).sum(),
    )


@at([100.0, -1.0])
def elu_by_hand(x):
    return lambda: torch.where(x > 0, x, x.exp() - 1).sum(), lambda: F.elu(x).sum()


@at([0.0, 1.3])
def sinc_by_hand(x):
    return lambda: torch.where(x == 0, 1, x.sin() / x).sum(), lambda: (x / math.pi).sinc().sum()


@at([-0.01, 0.0, 0.5])
def srgb_curve(x):
    return (
        lambda: torch.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055).sum(),
        lambda: 12.92 * x[:2].sum() + 1.055 * (x[2].log() / 2.4).exp() - 0.055,
    )


@at([95.0, -0.5])
def clipped_importance_weights(x):
    return lambda: x.exp().clamp(max=1).sum(), lambda: 1 + x[1].exp()
