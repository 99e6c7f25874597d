"""cross_entropy. The backward pass needs the logits and a few numbers a row, and nothing else."""

from math import inf, nan

from torch import Tensor

from ...refs import prims
from ...refs.compat.tracing import known
from ...refs.core import Call
from ...refs.ops.cross_entropy import (
    Labels,
    by_row,
    class_dim,
    cross_entropy,
    evenly,
    in_rows,
    labelled,
    pick,
    smoothed,
    weighted,
)
from ...refs.ops.losses import surprise
from ...refs.ops.softmax import log_softmax
from ...refs.prims import all_of, any_of, cast, isinf, log1p, where
from .losses import is_usual
from .rows import excess, gaps
from .steps import Steps
from .traced import Traced, compiled


def _accepts(call: Call) -> bool:
    x, weight = call.arguments["input"], call.arguments["weight"]
    constant = weight is None or not weight.requires_grad
    has_classes = known(x.shape[class_dim(x)] > 0)
    return is_usual(call) and call.semantics.masked_row == "zeros" and constant and has_classes


@compiled(cross_entropy, accepts=_accepts)
def _cross_entropy(
    steps: Steps,
    call: Call,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> Traced:
    if target.is_floating_point():
        value, backward = _of_probabilities(steps, call, x, target, weight, smoothing)
    elif smoothing and weight is not None:
        value, backward = _of_uneven_smoothing(
            steps, call, x, labelled(x, target, weight, ignore_index), weight, smoothing
        )
    else:
        labels = labelled(x, target, weight, ignore_index)
        value, backward = _of_labels(steps, call, x, labels, smoothing)

    def padded(upstream: Tensor, x: Tensor, target: Tensor, *more: Tensor) -> list[Tensor | None]:
        return [*backward(in_rows(upstream, x), x, target), *[None] * len(more)]

    return Traced(by_row(value), padded)


def _totals(steps: Steps, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's maximum, and the sum of its shifted exponentials less 1."""
    dims = [class_dim(x)]
    maximum = steps.amax(x, dims)
    return maximum, excess(steps, steps.exp(x - maximum), x == maximum, dims)


def _is_label(steps: Steps, x: Tensor, label: Tensor) -> Tensor:
    """Floats compare in fewer vectors than int64, where they can number the classes."""
    dtype = x.dtype if known(x.shape[class_dim(x)] <= 2**24) else label.dtype
    return cast(prims.positions(x, class_dim(x)), dtype) == steps.stored(cast(label, dtype))


def _of_labels(steps: Steps, call: Call, x: Tensor, labels: Labels, smoothing: float) -> Traced:
    """The label has the probability `1 - smoothing` and, as every class has, `even` on top."""
    (counted, label, share), even = labels, evenly(smoothing, x)
    overflowed = 0 if call.semantics.overflow == "limit" else nan
    maximum, rest = totals = _totals(steps, x)
    log_total = where(maximum == -inf, inf, log1p(rest))
    log_total = where(maximum == inf, log_total + overflowed, log_total)
    # If the backward pass picked it again, the gradient could not take the logits' memory.
    picked = steps.stored(pick(x, label))
    value = surprise(share * (1 - smoothing), gaps(picked, maximum) - log_total)
    if smoothing:
        value = value + log_total * smoothing - steps.sum(gaps(x, maximum) * even, [class_dim(x)])

    def backward(upstream: Tensor, x: Tensor, target: Tensor) -> list[Tensor | None]:
        maximum, rest = totals if steps.backward_reuses_forward else _totals(steps, x)
        chosen = picked if steps.backward_reuses_forward else pick(x, label)
        total, terms = rest + 1, steps.exp(x - maximum)
        # Each slope is a probability less its target, times the total. At the maximum the label's
        # would cancel, so that is formed from the other classes.
        term = steps.exp(chosen - maximum)
        own = where(chosen == maximum, -rest, term - total)
        if smoothing:
            own = own * (even + (1 - smoothing)) + term * (-even + smoothing)
            terms = terms - steps.stored(even * total)
        scale = where(maximum == -inf, 0, upstream * share / total)
        scale = where(maximum == inf, overflowed, scale)
        scale = steps.stored(where(any_of(upstream == 0, share == 0), 0, scale))
        slopes = where(_is_label(steps, x, label), steps.stored(own), terms)
        return [where(scale == 0, 0, slopes * scale), None]

    return Traced(where(counted, value, 0), backward)


def _log_softmax(steps: Steps, call: Call, x: Tensor) -> Traced:
    return Traced(*log_softmax.fast_paths["compiled"].function(steps, call, x, class_dim(x)))


def _of_uneven_smoothing(
    steps: Steps, call: Call, x: Tensor, labels: Labels, weight: Tensor, smoothing: float
) -> Traced:
    counted, label, share = labels
    own, spread = share * (1 - smoothing), weighted(evenly(smoothing, x), weight, x)
    log_p, pull = _log_softmax(steps, call, x)

    def backward(upstream: Tensor, x: Tensor, target: Tensor) -> list[Tensor | None]:
        upstream = steps.stored(where(counted, upstream, 0))
        shares = where(_is_label(steps, x, label), steps.stored(own) + spread, spread)
        (by_x,) = pull(-upstream * shares, x)
        assert by_x is not None
        return [where(upstream == 0, 0, by_x), None]

    value = surprise(own, pick(log_p, label)) + steps.sum(surprise(spread, log_p), [class_dim(x)])
    return Traced(where(counted, value, 0), backward)


def _of_probabilities(
    steps: Steps, call: Call, x: Tensor, target: Tensor, weight: Tensor | None, smoothing: float
) -> Traced:
    log_p, pull = _log_softmax(steps, call, x)

    def backward(upstream: Tensor, x: Tensor, target: Tensor) -> list[Tensor | None]:
        shares = weighted(smoothed(target, smoothing), weight, x)
        (by_x,) = pull(-upstream * shares, x)
        assert by_x is not None
        log_p = _log_softmax(steps, call, x).value
        by_target = weighted(-upstream * (1 - smoothing), weight, x) * log_p
        flat = any_of(upstream == 0, all_of(shares == 0, isinf(log_p)))
        return [where(upstream == 0, 0, by_x), where(flat, 0, by_target)]

    shares = weighted(smoothed(target, smoothing), weight, x)
    return Traced(steps.sum(surprise(shares, log_p), [class_dim(x)]), backward)
