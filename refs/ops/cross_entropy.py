"""cross_entropy, for class labels and for class probabilities."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .. import prims
from ..compat.dtensors import is_dtensor, picked_across_devices, replicated_beside
from ..compat.tensors import is_cheap_to_read
from ..compat.tracing import is_transformed, known, require_all
from ..core import Call, loss, quirk, variant
from ..core.arguments import as_real_number, require_dtype
from ..core.promotion import FLOATS, scalar_like
from ..prims import all_of, any_of, where
from ..zeros.marks import Mask, at, constant_zero, either
from .losses import require_constant, surprise
from .softmax import log_softmax


@loss(
    order="input target weight size_average ignore_index reduce reduction label_smoothing",
    over_classes=True,
    drops=lambda **arguments: _uncounted_rows(**arguments),
    mean_over=lambda **arguments: _shares_of_the_mean(**arguments),
    conventions=("masked_row", "overflow", "zero_weight", "empty_mean"),
)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    call: Call,
) -> Tensor:
    """`-weight[target] * log_softmax(input)[target]`, over dimension 1, or 0 without a batch.

    `target` holds labels, or a probability for each class. Under `STABLE` a class of weight 0 adds
    nothing even if its logit is -inf. The mean over no counted label is NaN, with no gradient.
    """
    dim, zero_wins = class_dim(input), call.semantics.zero_weight == "wins"
    counted, label, share = labelled(input, target, weight, ignore_index)
    log_p = log_softmax(where(counted, input, 0), dim, call=call)
    if not label_smoothing:
        return by_row(surprise(share, pick(log_p, label), zero_wins))

    # Smoothing takes a part of the label's probability, and spreads it over all classes.
    own = surprise(share * (1 - label_smoothing), pick(log_p, label), zero_wins)
    spread = weighted(evenly(label_smoothing, input), weight, input)
    return by_row(own + where(counted, prims.sum(surprise(spread, log_p, zero_wins), [dim]), 0))


def _uncounted_rows(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **others: object,
) -> dict[str, Mask]:
    if target.is_floating_point() or target.ndim != input.ndim - 1:
        return {}
    rows, weightless = at(target, ignore_index), not label_smoothing and constant_zero(weight)
    if isinstance(weightless, Tensor) and weightless.ndim == 1:
        label = where(all_of(target >= 0, target < len(weightless)), target, 0)
        rows = either(rows, weightless[label.long()])
    return {"input": rows if isinstance(rows, bool) else rows.unsqueeze(class_dim(input))}


def has_probabilities(call: Call) -> bool:
    return bool(call.arguments["target"].is_floating_point())


@variant(cross_entropy, when=has_probabilities)
def _of_probabilities(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int, smoothing: float, *, call: Call
) -> Tensor:
    """`-sum(weight * target * log_softmax(x))`."""
    dim, zero_wins = class_dim(x), call.semantics.zero_weight == "wins"
    shares = weighted(smoothed(target, smoothing), weight, x)
    return by_row(prims.sum(surprise(shares, log_softmax(x, dim, call=call), zero_wins), [dim]))


def class_dim(x: Tensor) -> int:
    return min(x.ndim - 1, 1)


def evenly(probability: float, x: Tensor) -> Tensor:
    """What each class of `x` gets of this probability."""
    return scalar_like(probability, x) / scalar_like(x.shape[class_dim(x)], x)


def smoothed(target: Tensor, smoothing: float) -> Tensor:
    return target * (1 - smoothing) + evenly(smoothing, target) if smoothing else target


def weighted(shares: Tensor, weight: Tensor | None, x: Tensor) -> Tensor:
    return shares if weight is None else shares * along_classes(weight, x)


def along_classes(weight: Tensor, x: Tensor) -> Tensor:
    return weight.view([weight.shape[0]] + [1] * (x.ndim - 1 - class_dim(x)))


class Labels(NamedTuple):
    """One element for each row, shaped to broadcast against the logits."""

    counted: Tensor
    label: Tensor
    share: Tensor
    """The label's weight. A row that does not count has the label 0 and the weight 0."""


def labelled(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Labels:
    target = in_rows(target, x)
    counted, classes = target != ignore_index, x.shape[class_dim(x)]
    # Some backends would count a negative index from the end. All refuse one that is too large.
    label = where(counted, where(target < 0, scalar_like(classes, target), target), 0)
    if weight is None:
        return Labels(counted, label, prims.cast(counted, x.dtype))
    share = pick(along_classes(weight, x).expand(x.shape), label)
    return Labels(counted, label, where(counted, share, 0))


def pick(x: Tensor, label: Tensor) -> Tensor:
    """Each row's element of its own class. A label out of range is an error."""
    dim = class_dim(x)
    if is_dtensor(x):
        return picked_across_devices(x, dim, label, prims.positions(x, dim))
    return torch.gather(x, dim, label)


def in_rows(one_per_row: Tensor, x: Tensor) -> Tensor:
    dim = class_dim(x)
    return one_per_row.view([*x.shape[:dim], 1, *x.shape[dim + 1 :]])


def by_row(losses: Tensor) -> Tensor:
    # The copy is for a caller who changes the result in place, which a view would not allow.
    return losses.squeeze(class_dim(losses)).clone()


def _shares_of_the_mean(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, **others: object
) -> Tensor | None:
    """A mean over labels divides by their weights, and one over probabilities by the rows."""
    if target.is_floating_point():
        return None
    return labelled(input, target, None if _is_classless(input) else weight, ignore_index).share


# aten's rules for the arguments.


def _is_classless(x: Tensor) -> bool:
    return known(x.shape[class_dim(x)] == 0)


@variant(cross_entropy, when=lambda call: _is_classless(call.arguments["input"]))
def _of_no_classes(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> Tensor:
    require_all(target == ignore_index, "cross_entropy(): a label is out of bounds")
    return by_row(prims.sum(x, [class_dim(x)]))


@quirk(cross_entropy)
def _parameters_are_numbers(call: Call) -> None:
    name, given = call.name, call.arguments
    ignored = given["ignore_index"] = as_real_number(name, given["ignore_index"])
    if isinstance(ignored, bool) or not isinstance(ignored, (int, torch.SymInt)):
        raise TypeError(f"{name}(): ignore_index must be an int, not {type(ignored).__name__}")
    smoothing = as_real_number(name, given["label_smoothing"])
    if smoothing > 1:
        raise RuntimeError(f"{name}(): label_smoothing must be between 0 and 1, not {smoothing}")
    # aten takes a negative number or NaN for no smoothing.
    given["label_smoothing"] = smoothing if smoothing > 0 else 0.0


@quirk(cross_entropy)
def _the_targets_shape_decides_its_kind(call: Call) -> None:
    name, given = call.name, call.arguments
    x, target, weight = given["input"], given["target"], given["weight"]
    is_probabilities = x.ndim == target.ndim and x.shape == target.shape
    if is_probabilities and not target.is_floating_point():
        raise RuntimeError(
            f"{name}(): a target of the input's shape holds class probabilities, and must be "
            f"floating point, not {target.dtype}"
        )
    if is_probabilities and given["ignore_index"] >= 0:
        raise RuntimeError(f"{name}(): ignore_index is not supported for class probabilities")
    if x.ndim == 0:
        raise IndexError(f"{name}(): the input has no dimension for the classes")
    require_dtype(name, x.dtype, FLOATS)
    if not is_probabilities:
        _require_one_label_a_row(name, x, target)
    classes = x.shape[class_dim(x)]
    if weight is not None and (weight.ndim != 1 or weight.shape[0] != classes):
        raise RuntimeError(
            f"{name}(): expected a weight for each of {classes} classes, "
            f"but got the shape {list(weight.shape)}"
        )
    if is_probabilities:
        return
    if weight is not None:
        require_constant(call, "weight")
        if weight.dtype != x.dtype:
            raise RuntimeError(f"{name}(): the input is {x.dtype}, but weight is {weight.dtype}")
    _require_labels_in_range(name, x, target, given["ignore_index"])


@quirk(cross_entropy)
def _plain_tensors_are_the_same_in_every_process(call: Call) -> None:
    for name in call.operands[1:]:
        if not is_dtensor(plain := call.arguments[name]):
            call.arguments[name] = replicated_beside(plain, call.arguments["input"])


def _require_one_label_a_row(name: str, x: Tensor, target: Tensor) -> None:
    wanted = [*x.shape[:1], *x.shape[2:]] if x.ndim > 1 else []
    is_lone_label = x.ndim == target.ndim == 1 and target.shape[0] == 1
    if not is_lone_label and (target.ndim != len(wanted) or list(target.shape) != wanted):
        same_batch = target.ndim > 1 if x.ndim == 1 else target.shape[:1] == x.shape[:1]
        raise (RuntimeError if same_batch else ValueError)(
            f"{name}(): for an input of shape {list(x.shape)}, expected labels of shape {wanted} "
            f"or probabilities of the input's, but got {list(target.shape)}"
        )
    if target.dtype != torch.int64 and (target.dtype != torch.uint8 or x.ndim > 2):
        raise RuntimeError(f"{name}(): expected labels of torch.int64, not {target.dtype}")


def _require_labels_in_range(name: str, x: Tensor, target: Tensor, ignore_index: int) -> None:
    """aten's own error, wherever the code runs eagerly. In a graph `pick` fails on the label."""
    if torch.compiler.is_compiling():
        return
    classes = x.shape[class_dim(x)]
    if not is_cheap_to_read(target):
        if type(target) is Tensor and not (target.is_cpu or is_transformed() or get_proxy_mode()):
            # Reading would make the host wait. This kernel names the label from the device.
            F.nll_loss(x.detach(), target, ignore_index=ignore_index, reduction="none")
        return
    labels = prims.cast(target, torch.int64)
    wrong = all_of(labels != ignore_index, any_of(labels < 0, labels >= classes))
    if wrong.any():
        label = labels[wrong][0].item()
        raise IndexError(f"{name}(): target {label} is out of bounds for {classes} classes")
