"""What will cure a birth. `use()` is named only where the run has shown that it would work."""

import math
import re
from typing import Literal, NamedTuple

import torch

from ..report import Finding
from .births import Birth, How, Zeros


class Cure(NamedTuple):
    text: str
    gradient: Literal["exact", "convention"] | None = None
    """What the gradient is under `use()`, if that is the cure."""


_USE = "run the forward and backward passes under decomps.use(), or with primrefs run."

_MASKED = Cure(f"{_USE} The element is masked out, so the gradient is then exact.", "exact")
_TIMES_ZERO = Cure(
    f"{_USE} A zero from upstream then stays zero. That is a convention, unless a mask made it.",
    "convention",
)

_MASK_FIRST = (
    "If these elements are to be left out, mask the operands before the op, as refs.apply_where "
    "does: a mask on the result, or a product with 0, comes too late."
)

_ROUNDED = {
    r"softmax \[log[= ]": (
        "take log(softmax(x)) with refs.log_softmax, and -p * log(p) with refs.entr."
    ),
    r"sigmoid (rsub |sub |neg )?\[log(1p)?[= ]": (
        "take log(sigmoid(x)) with refs.logsigmoid(x), and log(1 - sigmoid(x)) with "
        "refs.logsigmoid(-x)."
    ),
    r"exp (rsub|sub|neg) \[log(1p)?=-inf": "take log(1 - exp(x)) with refs.log1mexp.",
    r"exp (sum|mean) \[log=-inf|\[exp=inf\] (sum|mean) log\b": (
        "take log(sum(exp(x))) with refs.logsumexp."
    ),
    r"\[exp=inf\] (add log|log1p)\b": (
        "take log(1 + exp(x)) with refs.softplus, and log(exp(x) + exp(y)) with refs.logaddexp."
    ),
    r"\[exp=inf\] (sum (add )?)?-> div|exp sum \[div=nan": (
        "take exp(x) / sum(exp(x)) with refs.softmax."
    ),
    r"\[exp=inf\] add -> (exp|div)": ("take 1 / (1 + exp(-x)) with refs.sigmoid."),
    r"tanh pow rsub \[log=-inf": (
        "take log(1 - tanh(x) ** 2) as 2 * (log(2) - x - refs.softplus(-2 * x))."
    ),
}
"""Formulas that overflow or round to a pole on the way, by a pattern of `_story`."""

_UNDEFINED = {
    r"\[(var|std)(_mean)?=nan": (
        "the deviation of one sample is undefined. Skip such a batch, or pass correction=0."
    ),
    r"\[(mean|nanmean|nll_loss\w*|cross_entropy|\w+_loss)=nan\]": (
        "the mean of no elements is undefined. Skip such a batch, or divide the sum by a count "
        "that is at least 1."
    ),
    r"\[linalg_(eigh?|svd)=\S+ backward": (
        "the vectors of repeated eigenvalues or singular values have no gradient. Use eigvalsh or "
        "svdvals if the values are enough, or keep the values apart."
    ),
    r"\[(linalg_)?(s?logdet|det|inv|solve|lu|cholesky|qr)\w*=": (
        "the matrix is singular or not positive definite, so the value is undefined. Add a small "
        "multiple of the identity."
    ),
    r"\[(exp|exp2|expm1|cosh|sinh)=": "no dtype holds this. Bound the operand, as with refs.clamp.",
    r"\[ctc_loss=inf": "a target is too long for its input. Drop it, or pass zero_infinity=True.",
    r"\[addcdiv=": "the optimizer's eps is 0 in this dtype. Keep the parameters in float32.",
    r"\[(div|reciprocal|rsqrt|log(2|10)?)=-?inf\](?! backward)|\[div=nan": (
        "an operand is 0, or too close to it, so the value is undefined. Keep it away from 0, as "
        f"with refs.clamp_min and a bound that the dtype can hold. {_MASK_FIRST}"
    ),
}


def prescribe(birth: Birth, is_gradient: bool, edges: list[Finding]) -> Cure:
    origin, story = birth.origin, _story(birth)
    if is_gradient and birth.zeros is Zeros.EXACT:
        return _MASKED
    if text := _match(_ROUNDED, story):
        return Cure(text)
    if is_gradient and birth.zeros is Zeros.CONVENTION:
        return _TIMES_ZERO
    if origin.fits is torch.float64 and origin.step > 1:
        return Cure(
            "this overflows float32 after steps that did not, so training has most likely "
            "diverged. Lower the learning rate, or clip the gradients."
        )
    if origin.fits is not None:
        wider = str(origin.fits).removeprefix("torch.")
        return Cure(f"this overflows. Compute it in {wider}, where it is finite, or scale it down.")
    # A mask or the log of 0 is meant. To take a limit at any other infinity would hide an accident.
    is_meant = origin.may_be_mask or (origin.value == -math.inf and "log" in origin.op)
    culprit = birth if is_meant and origin.node is None else origin
    for edge in edges:
        if is_at(edge, culprit) and _is_cured_by_use(edge, culprit, is_gradient):
            return Cure(f"{_USE} The gradient is then a convention. {edge.says}", "convention")
    if culprit.is_loss_cured:
        says = "What has no weight then adds nothing, and by convention gets no gradient."
        return Cure(f"{_USE} {says}", "convention")
    if birth.op == "mul" and origin.value == -math.inf and not birth.leaves_infinity:
        return Cure(
            "0 * -inf is NaN. Take -p * log(p) with refs.entr, q * log(p) with refs.xlogy, and any "
            "other product with refs.apply_where(q != 0, torch.mul, q, x)."
        )
    return Cure(_by_origin(origin, story))


def _by_origin(origin: Birth, story: str) -> str:
    if origin.how is How.UNSEEN:
        return "not known. Look in the code that was not watched, and in hooks that change .grad."
    if origin.how is How.UNSET:
        return "fill the tensor before it is read, as with torch.zeros or torch.nn.init."
    if origin.how is How.DATA or (origin.is_nan and origin.how is How.WRITTEN):
        return (
            "drop these elements before they are used, or replace them, as with torch.nan_to_num. "
            "A mask on the result comes too late."
        )
    if origin.how is How.WRITTEN:
        if origin.op == "mul":
            return "0 * inf is NaN. Build the mask with masked_fill or where, not with a product."
        return (
            "the mask's infinity is used as a number. Leave these elements out before the op, by "
            "indexing or with refs.apply_where, or mask with a finite number."
        )
    if text := _match(_UNDEFINED, story):
        return text
    if origin.node is not None:
        return (
            f"the slope is infinite or undefined here. Keep the operand away from it. {_MASK_FIRST}"
        )
    if origin.is_nan:
        return f"the value is undefined. Keep the operands inside the op's domain. {_MASK_FIRST}"
    return f"the value is infinite. Keep the operands away from this point. {_MASK_FIRST}"


def _story(birth: Birth) -> str:
    """Such as `sigmoid [log=-inf] neg -> mul`: the ops before, at and after the origin."""
    origin = birth.origin
    words = [*origin.before, f"[{origin.op}={origin.value}]"]
    words += ["backward"] if origin.node else origin.after
    return " ".join(words + ["->", birth.op] * (birth is not origin))


def _match(cures: dict[str, str], story: str) -> str | None:
    return next((text for pattern, text in cures.items() if re.search(pattern, story)), None)


def is_at(edge: Finding, birth: Birth) -> bool:
    return (edge.file, edge.line, edge.op) == (*birth.site.line, birth.op)


def _is_cured_by_use(edge: Finding, birth: Birth, is_gradient: bool) -> bool:
    """Whether the edge spoils in torch what this birth spoilt, and not under `STABLE`."""
    spoilt = edge.torch.gradient if birth.node else edge.torch.value
    needed = [edge.stable.gradient] + [edge.stable.value] * (not is_gradient)
    return is_not_finite(spoilt) and not any(map(is_not_finite, needed))


def is_not_finite(shown: str | None) -> bool:
    return re.search("nan|inf", shown or "") is not None
