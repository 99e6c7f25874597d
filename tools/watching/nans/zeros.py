"""Whether strong zeros would cure a backward formula, from the zeros in its upstream gradient."""

import re
from typing import Literal

from torch import Tensor

from ....refs.compat.nodes import Kind, Node, kind_of, row_dims
from ...compat import autograd, every_op
from .births import Zeros
from .calls import Call, broadcasts

_SELECTS = re.compile(
    r"where|masked_\w+|index\w*|select|slice|gather|take|triu|tril|nan_to_num|nansum|nanmean"
    r"|clamp\w*|relu|hardtanh|threshold|max(imum)?|min(imum)?|amax|amin|topk|nll_loss\w*"
)
"""Ops whose result does not depend on the elements to which they give a gradient of 0."""


def passes_on(node: Node, selected: Tensor | None) -> Tensor | Literal["upstream"] | None:
    """Which gradient shows the nodes after this one where a mask has put zeros."""
    if _SELECTS.fullmatch(autograd.op_of(node)):
        return "upstream"
    return selected


def strong_zeros_on(call: Call, result: Tensor) -> Zeros | None:
    """What they would make of one step of a formula. None if it was NaN upstream already."""
    assert call.formula is not None
    node, upstream, selected = call.formula
    upstream, selected = (x if x is None else every_op.elements_of(x) for x in (upstream, selected))
    if upstream is None:
        return Zeros.NO_CURE
    # A NaN upstream has its own verdict. If that is a cure, it will be 0.
    idle = (upstream == 0) | upstream.isnan()
    kind, spoilt = kind_of(node.__class__), ~result.isfinite()
    if kind is Kind.PRODUCT and _meets_only_zeros(call, upstream):
        spoilt = idle
    elif kind not in (Kind.ELEMENTWISE, Kind.ROWWISE):
        return Zeros.NO_CURE

    def holds_there(flags: Tensor) -> bool:
        if kind is Kind.ROWWISE and 0 < flags.ndim < spoilt.ndim:
            for dim in row_dims(node, spoilt.ndim):
                flags = flags.unsqueeze(dim)
        fits = broadcasts(flags, spoilt) or broadcasts(spoilt, flags)
        return fits and bool((flags | ~spoilt).all())

    if holds_there(upstream.isnan()):
        return None
    if not holds_there(idle):
        return Zeros.NO_CURE
    return Zeros.EXACT if selected is not None and holds_there(selected == 0) else Zeros.CONVENTION


def _meets_only_zeros(call: Call, upstream: Tensor) -> bool:
    """Whether a matrix product multiplies what is not finite by idle gradients alone."""
    if every_op.schema(call.op).name not in ("mm", "bmm") or not upstream.is_cpu:
        return False
    is_seed = [x.untyped_storage() is upstream.untyped_storage() for x in call.operands]
    flags = [
        (x != 0) & ~x.isnan() if seed else ~x.isfinite()
        for x, seed in zip(call.operands, is_seed, strict=True)
    ]
    other_is_spoilt = sum(is_seed) == 1 and bool(flags[is_seed.index(False)].any())
    return other_is_spoilt and not (flags[0].float() @ flags[1].float()).any()
