"""The soft margin losses, poisson_nll_loss and ctc_loss: aten's kernels, where they are right."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from ...refs.compat.tracing import is_transformed
from ...refs.ops.likelihoods import multilabel_soft_margin_loss
from ...refs.prims import positions, where
from .eager_math import widen
from .fused import Ways, fused, seen_between, through_float32
from .interface import FastPath, fast_path
from .reading import surely_above

_MARGIN = 40
"""aten's second derivative squares `exp(-target * input)`."""


def _in_float32(kernel: Callable[..., Tensor], x: Tensor, target: Tensor, *options: Any) -> Tensor:
    result: Tensor = through_float32(lambda wide: kernel(wide, widen(target), *options), x)
    return result


def _is_usual(x: Tensor, target: Tensor) -> bool:
    return target.numel() > 0 and (target.dtype == x.dtype or target.dtype == torch.int64)


@fused("soft_margin_loss.default")
def _soft_margin(by: Ways, x: Tensor, target: Tensor, *reduction: int) -> Any:
    if x.is_complex() or target.is_complex():
        return by.aten(x, target, *reduction)
    has_labels = _is_usual(x, target) and seen_between(target, -1.001, 1.001)
    if has_labels and seen_between(x, -_MARGIN, _MARGIN):
        return _in_float32(by.aten, x, target, *reduction)
    return by.definition(x, target, *reduction)


@fast_path(multilabel_soft_margin_loss)
class Multilabel(FastPath):
    is_rowwise = True


@fused("poisson_nll_loss.default")
def _poisson(by: Ways, x: Tensor, target: Tensor, log_input: bool, full: bool, *others: Any) -> Any:
    options = log_input, full, *others
    if x.is_complex() or target.is_complex():
        return by.aten(x, target, *options)
    # aten's Stirling term has the target's dtype, and a gradient of NaN at a count of 0.
    if _is_usual(x, target) and not (full and (target.requires_grad or target.dtype != x.dtype)):
        result = _in_float32(by.aten, x, target, *options)
        if seen_between(result, -inf, inf):
            return result
    return by.definition(x, target, *options)


@fused("ctc_loss.IntList", "ctc_loss.Tensor", off_cpu=True)
def _ctc(by: Ways, log_probs: Tensor, *args: Any) -> Any:
    is_tracked = log_probs.requires_grad and torch.is_grad_enabled()
    if not is_transformed() and (not is_tracked or surely_above(log_probs.detach(), -inf)):
        return by.aten(log_probs, *args)
    lengths = torch.as_tensor(args[1], device=log_probs.device)
    if log_probs.ndim == 3 and lengths.shape == log_probs.shape[1:2]:
        # Strong zeros must see that the frames past a sequence's end are dropped.
        log_probs = where(positions(log_probs, 0) < lengths[:, None], log_probs, 0)
    return by.definition(log_probs, *args)
