"""scaled_dot_product_attention. A key that a query masks is not there for it, whatever it holds."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from .. import prims
from ..compat import probe
from ..compat.tracing import holds, known, larger, require
from ..core import Call, composed, quirk
from ..core.arguments import as_real_number
from ..core.outputs import contiguous, strided_like
from ..core.promotion import scalar_like, widened
from ..prims import all_of, any_of, cast, isfinite, matmul, none_of, positions, transposed, where
from ..semantics import STABLE, Semantics
from .overflow import magnified
from .softmax import softmax


def _any(mask: Tensor, dim: int) -> Tensor:
    return prims.sum(cast(mask, torch.float32), [mask.ndim + dim]) > 0


class Operands(NamedTuple):
    """Each method keeps the result of a call, apart from the edge that it names."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool

    def ungrouped(self) -> "Operands":
        """With a key and a value for each head of the query."""

        def repeated(x: Tensor) -> Tensor:
            (*batch, own, length, width), heads = x.shape, self.query.shape[-3]
            if known(own == heads):
                return x
            copies = contiguous(x).view([*batch, own, 1, length, width])
            copies = copies.expand([*batch, own, heads // own, length, width])
            return contiguous(copies).view([*batch, heads, length, width])

        return self._replace(key=repeated(self.key), value=repeated(self.value))

    def visible(self) -> Tensor | None:
        """The pairs that count, with a column for each key. None stands for all of them."""
        mask, pairs = self.mask, None
        if mask is not None:
            pairs = mask != -inf if mask.is_floating_point() else mask
            pairs = pairs.expand([*(pairs.shape[:-1] or [1]), self.key.shape[-2]])
        if not self.is_causal:
            return pairs
        earlier = transposed(_places(self.key)) <= _places(self.query)
        return earlier if pairs is None else all_of(pairs, earlier)

    def without_unseen(self) -> "Operands":
        """With zeros for each key and value that no query sees, and each query that sees none."""
        query, key, value, mask, is_causal = self
        if mask is not None and (pairs := self.visible()) is not None:
            query, seen = _kept(_any(pairs, -1), query), transposed(_any(pairs, -2))
        elif is_causal and not known(key.shape[-2] <= query.shape[-2]):
            seen = _places(key) < query.shape[-2]
        else:
            return self
        return Operands(query, _kept(seen, key), _kept(seen, value), mask, is_causal)

    def scores(self, scale: float | None) -> Tensor:
        query, key, _, mask, _ = self
        scores = matmul(query * factor(query, scale), transposed(key))
        return scores + mask if mask is not None and mask.is_floating_point() else scores

    def weights(self, scale: float | None, semantics: Semantics) -> Tensor:
        scores, pairs = self.scores(scale), self.visible()
        if pairs is not None:
            is_added = self.mask is not None and semantics.zero_weight != "wins"
            hidden: Tensor | float = scores - inf if is_added else -inf
            if self.mask is not None and self.mask.requires_grad and not is_added:
                # A trained bias may be the logarithm of 0, which is no mask to strong zeros.
                hidden = where(self.mask == -inf, self.mask, -inf)
            scores = where(pairs, scores, hidden)
        # torch's attention gives zeros for a fully masked row too.
        return softmax.kernel(scores, -1, semantics=STABLE)

    def widened(self) -> "Operands":
        dtype, mask = widened(self.query.dtype), self.mask
        mask = cast(mask, dtype) if mask is not None and mask.is_floating_point() else mask
        query, key, value = (cast(x, dtype) for x in (self.query, self.key, self.value))
        return Operands(query, key, value, mask, self.is_causal)

    def reach(self, marks: Tensor) -> Tensor:
        """For each query, the columns in which a value that it sees has a mark above 0."""
        pairs = self.visible()
        return _any(marks > 0, -2) if pairs is None else matmul(cast(pairs, marks.dtype), marks) > 0

    def guarded(
        self, attend: Callable[["Operands"], Tensor], reach: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`attend` on finite numbers, and then NaN in just the results that see another."""
        query, key, value, mask, is_causal = self.without_unseen()
        finite = [isfinite(x) for x in (query, key, value)]
        clean = [_kept(*pair) for pair in zip(finite, (query, key, value), strict=True)]
        result = attend(Operands(clean[0], clean[1], clean[2], mask, is_causal))
        marks = any_of(none_of(finite[2]), _any(none_of(finite[1]), -1))
        spoilt = reach(cast(marks, widened(result.dtype)))
        if not known(key.shape[-2] == 0):
            spoilt = any_of(spoilt, _any(none_of(finite[0]), -1))
        # An upstream of 0 stays 0 through these sums. Any other shows in every gradient.
        sources = prims.sum(query, [-1]) + prims.sum(key, [-2, -1]) + prims.sum(value, [-2])
        return strided_like(where(spoilt, magnified(result + sources) + nan, result), [result])


def _places(x: Tensor) -> Tensor:
    return positions(x, x.ndim - 2)


def _kept(mask: Tensor, x: Tensor) -> Tensor:
    return strided_like(where(mask, x, 0), [x])


def factor(query: Tensor, scale: float | None) -> Tensor:
    return scalar_like(larger(query.shape[-1], 1) ** -0.5 if scale is None else scale, query)


def attend(operands: Operands, dropout: float, scale: float | None, semantics: Semantics) -> Tensor:
    """In the dtype of the arithmetic, with no groups of heads."""

    def average(operands: Operands) -> Tensor:
        weights = operands.weights(scale, semantics)
        if not known(dropout == 0):
            dropped = prims.uniform(weights, weights.dtype, None) < scalar_like(dropout, weights)
            kept = 1 if known(dropout == 1) else 1 - dropout
            weights = where(dropped, 0, weights) / scalar_like(kept, weights)
        return matmul(weights, operands.value)

    if semantics.zero_weight != "wins":
        return average(operands)
    return operands.guarded(average, operands.reach)


@composed(
    aten="scaled_dot_product_attention",
    group="attention",
    unpromoted=("attn_mask",),
    conventions=("zero_weight",),
    left_to_aten="On CPU, it runs aten's kernel, on cleaned operands if they hold NaN or an "
    "infinity. Huge operands go to the definition, and so do scores beyond 1e6 that need a "
    "gradient, outside a checkpoint. Under `no_grad`, from 16 keys on, it looks only at the "
    "result, so an infinite key whose score is -inf counts as masked. The kernel has no forward "
    "mode and no second derivative. Off CPU, and for a DTensor, it leaves the op to aten. "
    "A backend with no ops named keeps the kernel too, except for a static number of keys under "
    "16 on CPU. It cleans the keys that every query masks, but a NaN that some query sees may "
    "reach the others.",
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    call: Call,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`. `scale` is `1 / sqrt(width)` if None.

    False or -inf in the mask hides a key from a query, and `is_causal` hides each key after the
    query's own position. Dropout draws from `torch.rand`.
    """
    given = Operands(query, key, value, attn_mask, is_causal)
    operands = given.widened().ungrouped() if enable_gqa else given.widened()
    result = cast(attend(operands, dropout_p, scale, call.semantics), call.dtype)
    if _is_fused(given, dropout_p, enable_gqa):
        return strided_like(result, [query])
    return contiguous(result)


def _is_fused(operands: Operands, dropout: float, is_grouped: bool) -> bool:
    """Whether aten's result has the strides of the query, on which a later `view` may count."""
    query, key, value, mask, _ = operands
    if query.ndim != 4 and not (query.ndim == 3 and probe.attention_fuses_three_dims()):
        return False
    is_simple = mask is None or (mask.ndim in (2, query.ndim) and not mask.requires_grad)
    if known(key.numel() == 0) or (query.device.type == "cpu" and (dropout != 0 or not is_simple)):
        return False
    alike = [*range(query.ndim - 2 - is_grouped), -1]
    return all(
        x.ndim == query.ndim
        and holds(x.stride(-1) == 1)
        and all(holds(x.shape[dim] == query.shape[dim]) for dim in alike)
        for x in (query, key, value)
    )


@quirk(scaled_dot_product_attention)
def _operands_share_a_dtype(call: Call) -> None:
    given, device = call.arguments, call.device().type
    if device != "meta" and torch.is_autocast_enabled(device):
        for name in ("query", "key", "value", "attn_mask"):
            x = given[name]
            if x is not None and x.is_floating_point() and x.dtype != torch.float64:
                given[name] = cast(x, torch.get_autocast_dtype(device))
        call.promote()
    dtypes, mask = [x.dtype for x in call.tensors()], given["attn_mask"]
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise RuntimeError(f"{call.name}(): query, key and value must share a dtype, not {dtypes}")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, call.dtype):
        raise RuntimeError(
            f"{call.name}(): attn_mask must be bool, float32 or {call.dtype}, not {mask.dtype}"
        )


@quirk(scaled_dot_product_attention)
def _shapes_fit(call: Call) -> None:
    given, (query, key, value) = call.arguments, call.tensors()
    check = partial(_check, call.name)
    dropout = given["dropout_p"] = as_real_number(call.name, given["dropout_p"])
    given["scale"] = None if given["scale"] is None else as_real_number(call.name, given["scale"])
    check((dropout >= 0) & (dropout <= 1), "dropout_p must be between 0 and 1")
    check(min(query.ndim, key.ndim, value.ndim) >= 2, "each operand needs 2 dimensions or more")
    check(query.shape[-1] == key.shape[-1], "query and key must have the same width")
    check(key.shape[-2] == value.shape[-2], "key and value must have the same length")
    if given["enable_gqa"]:
        if min(query.ndim, key.ndim, value.ndim) < 3:
            raise IndexError(f"{call.name}(): enable_gqa needs a dimension of heads")
        for x in (key, value):
            check(query.shape[-3] % x.shape[-3] == 0, "the heads of the query must form groups")
    if (mask := given["attn_mask"]) is not None:
        heads = [*key.shape[:-3], 1] if given["enable_gqa"] else key.shape[:-2]
        pairs = [*torch.broadcast_shapes(query.shape[:-2], heads), query.shape[-2], key.shape[-2]]
        message = "attn_mask must broadcast to the shape of query @ key.mT"
        check(mask.ndim <= len(pairs), message)
        for own, size in zip(reversed(mask.shape), reversed(pairs), strict=False):
            check((own == size) | (own == 1), message)


def _check(name: str, condition: bool | torch.SymBool, message: str) -> None:
    require(condition, f"{name}(): {message}")
