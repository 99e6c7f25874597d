"""What each op does to a value whose logarithm is known. A rule has the signature of its op."""

import math
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, TypeGuard

import torch

from ....refs.compat.tracing import is_symbolic, known
from . import masking, scaled
from .nodes import Term, aten, emit, repeated, same_shape, where
from .scaled import Scaled
from .values import MASKS, Is, Operand, Site, Value, is_tensor, traits_of

RULES: dict[str, Callable[..., Value | None]] = {}

_RANGE = Is.EXPONENTIAL | Is.UNBOUNDED | Is.WEIGHTED
_GROWS = Is.EXPONENTIAL | Is.UNBOUNDED


def _rule(names: str) -> Callable[[Callable[..., Value | None]], Callable[..., Value | None]]:
    def register(rule: Callable[..., Value | None]) -> Callable[..., Value | None]:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _mixed(*operands: Operand) -> Is:
    """The traits of a sum of these, or of a choice among them."""
    traits = traits_of(*operands) & (_RANGE | Is.LOGARITHM)
    return traits | Is.WEIGHTED if any(map(_is_ordinary, operands)) else traits


def _is_ordinary(x: Operand) -> TypeGuard[Value]:
    return is_tensor(x) and Is.EXPONENTIAL not in traits_of(x)


# Where a logarithm becomes known, and where it is asked for.


@_rule("exp")
def _exp(at: Site, input: Value) -> Value:
    # `exp(x) / (1 + exp(x))` is a share of a sum only if both are seen to be the same.
    if (earlier := input.exp) and earlier.site and earlier.site.mode == at.mode:
        return at.value(_GROWS, lambda: at.form(earlier))
    input.exp = at.value(_GROWS, lambda: Scaled(None, at.tensor(input)))
    return input.exp


@_rule("exp2")
def _exp2(at: Site, input: Value) -> Value | None:
    return _pow(at, 2, input)


@_rule("sigmoid")
def _sigmoid(at: Site, input: Value) -> Value:
    return at.value(Is.EXPONENTIAL, lambda: scaled.sigmoid(at.tensor(input)))


@_rule("softmax softmin")
def _softmax(at: Site, input: Value, dim: int | None = None, *_: Any, **__: Any) -> Value | None:
    def form() -> Scaled:
        logits = -at.tensor(input) if at.call.name == "softmin" else at.tensor(input)
        # With no dim, torch.nn.functional still takes this one.
        along = int(at.fake.ndim not in (0, 1, 3)) if dim is None else dim
        return Scaled(None, logits.apply("log_softmax.int", along))

    return None if isinstance(dim, Value) else at.value(Is.EXPONENTIAL, form)


@_rule("log log2 log10 log1p")
def _log(at: Site, input: Value) -> Value:
    def log() -> Term:
        x = at.form(input)
        result = (scaled.add(at.form(1), x) if at.call.name == "log1p" else x).log()
        return (
            result / math.log(int(at.call.name[3:]))
            if at.call.name in ("log2", "log10")
            else result
        )

    return at.value(Is.LOGARITHM, rewrite=log if Is.EXPONENTIAL in input.traits else None)


@_rule("log_softmax log_sigmoid logsumexp logaddexp logcumsumexp")
def _stable_log(at: Site, *_: Any, **__: Any) -> Value:
    return at.value(Is.LOGARITHM)


# Arithmetic.


@_rule("neg")
def _neg(at: Site, input: Value) -> Value:
    traits = Is.SCALED_MASK if input.traits & MASKS else _mixed(input)
    return at.value(traits, lambda: -at.form(input))


@_rule("add sub rsub")
def _add(at: Site, input: Operand, other: Operand, alpha: Operand = 1) -> Value:
    input, other = (other, input) if at.call.name == "rsub" else (input, other)
    if at.call.name != "add" and (input, alpha) == (1, 1) and Is.MASK in traits_of(other):
        return at.value(Is.MASK)

    def form() -> Scaled:
        second = at.form(other) if alpha == 1 else at.form(other).times(at.tensor(alpha))
        return scaled.add(at.form(input), second if at.call.name == "add" else -second)

    traits = _mixed(input, other)
    # Beside an ordinary tensor, a probability has no range to lose. So a network's gates end here.
    ends = Is.UNBOUNDED not in traits and (_is_ordinary(input) or _is_ordinary(other))
    return at.value(traits & Is.LOGARITHM if ends else traits, form)


@_rule("mul")
def _mul(at: Site, input: Operand, other: Operand) -> Value | None:
    pairs = [(input, other), (other, input)]
    for a, b in pairs:
        if isinstance(a, Value) and b == 1:
            return _cast(at, a)
        if traits_of(a) & MASKS and not (is_tensor(b) or b in (inf, -inf)):
            return at.value(Is.SCALED_MASK)
        if traits_of(a) & MASKS and traits_of(b) & MASKS:
            return at.value(Is.MASK if Is.MASK in traits_of(a) & traits_of(b) else Is.SCALED_MASK)
    for a, b in pairs:
        if isinstance(a, Value) and a.traits & MASKS:
            return _masked(at, a, a, b)
    for a, b in pairs:
        if is_tensor(a) and _is_ordinary(b) and Is.LOGARITHM in b.traits:
            return _weighted_log(at, a, b)
        # In `mask * weights * loss`, the mask still selects.
        if is_tensor(a) and a.mask and _is_ordinary(b) and at.epochs[a.node] == at.epochs[at.node]:
            return _masked(at, a.mask, a, b)

    if input is other:
        return _pow(at, input, 2)
    traits = _mixed(input, other)
    if Is.EXPONENTIAL not in traits_of(input) & traits_of(other):
        a, b = pairs[Is.EXPONENTIAL in traits_of(other)]
        return at.value(traits, lambda: at.form(a).times(at.tensor(b)))
    # An overflow in one factor may be undone by the other.
    is_unsafe = Is.UNBOUNDED in traits and (
        Is.WEIGHTED not in traits or Is.INVERSE in traits_of(input, other)
    )
    return at.value(traits, lambda: scaled.product(at.form(input), at.form(other)), is_unsafe)


def _masked(at: Site, mask: Value, weight: Value, x: Operand) -> Value:
    """`weight * x`, where the weight is 0 wherever the mask is."""

    def is_dropped() -> Term:
        # Inductor would compare a bool with 0 in 64 bits.
        is_bool = mask.fake.dtype == torch.bool
        return mask.term.apply("logical_not") if is_bool else mask.term.equals(0)

    def form() -> Scaled:
        kept = scaled.select(is_dropped(), at.form(0), at.form(x))
        return kept if Is.MASK in weight.traits else kept.times(at.tensor(weight))

    def selection() -> Term:
        dropped = is_dropped()
        kept = where(dropped, 0, masking.without(at, dropped, x) if is_tensor(x) else at.tensor(x))
        return kept if Is.MASK in weight.traits else kept * at.tensor(weight)

    traits = Is.LOGARITHM if x == -inf else traits_of(x) & (_RANGE | Is.LOGARITHM)
    value = at.value(traits, form, rewrite=selection)
    value.mask = None if traits else mask
    return value


def _weighted_log(at: Site, weight: Value, log: Value) -> Value:
    def spared() -> Term:
        return masking.finite(at, at.tensor(weight).equals(0), log.node).to(at.dtype)

    def form() -> Scaled:
        return at.form(weight).times(spared())

    return at.value(_mixed(weight, log), form, rewrite=lambda: at.tensor(weight) * spared())


@_rule("div")
def _div(at: Site, input: Operand, other: Operand, rounding_mode: Any = None) -> Value | None:
    if rounding_mode is not None:
        return None
    if traits_of(input) & MASKS and Is.EXPONENTIAL not in traits_of(other):
        return at.value(Is.SCALED_MASK)
    traits = _mixed(input, other) & _RANGE
    if Is.EXPONENTIAL not in traits_of(other):
        traits |= traits_of(input) & Is.LOGARITHM
        return at.value(traits, lambda: scaled.product(at.form(input), at.form(other), -1))
    is_share = Is.EXPONENTIAL in traits_of(input)

    def form() -> Scaled:
        numerator = at.form(input) if is_share or input == 1 else at.tensor(input)
        return scaled.quotient(numerator, at.form(other))

    traits = traits & ~Is.UNBOUNDED if is_share else traits | _GROWS | Is.INVERSE
    return at.value(traits, form, is_unsafe=True)


@_rule("reciprocal")
def _reciprocal(at: Site, input: Value) -> Value | None:
    return _div(at, 1, input)


_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}


@_rule("pow sqrt rsqrt square")
def _pow(at: Site, input: Operand, exponent: Any = None) -> Value | None:
    exponent = _ROOTS.get(at.call.name, exponent)
    if not isinstance(input, Value):
        if not (0 < input < inf and input != 1 and is_tensor(exponent)):
            return None
        return at.value(_GROWS, lambda: scaled.exp_of_product(at.tensor(exponent), math.log(input)))
    traits, is_number = input.traits & _RANGE, not isinstance(exponent, Value)
    if is_number and exponent == -1:
        return _div(at, 1, input)
    # The square of a gated activation is a norm's first step.
    is_norm = exponent == 2 and traits == Is.EXPONENTIAL | Is.WEIGHTED
    if is_norm or (is_number and not 0 < abs(exponent) < inf):
        return None

    def form() -> Scaled:
        return scaled.power(at.form(input), exponent if is_number else at.tensor(exponent))

    # Above 1, a power leaves the range whenever its base does.
    is_unsafe = exponent < 1 if is_number else Is.UNBOUNDED in traits
    if is_number and exponent < 0:
        traits |= Is.UNBOUNDED | Is.INVERSE
    return at.value(traits, form, is_unsafe)


# Sums.


@_rule("sum mean prod")
def _reduce(
    at: Site, input: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value | None:
    listed = [dim] if isinstance(dim, int) else dim or range(input.fake.ndim)
    if isinstance(listed, Value) or not all(isinstance(d, int) for d in listed):
        return None
    if not input.fake.ndim:
        return _cast(at, input)
    dims = [d % input.fake.ndim for d in listed]

    def form() -> Scaled:
        x = at.form(input)
        if at.call.name == "prod" and x.factor:  # It may hold zeros and signs.
            return scaled.plain(repeated(at.node, {input.node: x.shifted()}).to(at.dtype))
        if at.call.name == "prod":
            return Scaled(None, x.exponent.apply("sum.dim_IntList", dims, keepdim))
        # Dynamo compiles again for a length of 0, but an exported program must take it.
        lengths = [input.fake.shape[d] for d in dims]
        may_be_empty = any(not known(n > 0) or (at.is_exported and is_symbolic(n)) for n in lengths)
        name = "sum.dim_IntList" if at.call.name == "sum" else "mean.dim"
        return scaled.reduced(x, name, dims, keepdim, may_be_empty)

    return at.value(input.traits & _RANGE, form)


@_rule("scatter_add scatter_reduce")
def _scatter_add(
    at: Site,
    input: Value,
    dim: int,
    index: Value,
    src: Value,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Value | None:
    is_sum = reduce == "sum" and (include_self or input.number == 0)
    if not (is_sum and isinstance(dim, int) and 0 < index.fake.ndim == src.fake.ndim):
        return None
    return _segment_sums(at, input, dim, lambda: index.term, src)


@_rule("index_add")
def _index_add(at: Site, input: Value, dim: int, index: Value, source: Value) -> Value | None:
    if isinstance(dim, Value) or not source.fake.ndim:
        return None
    dim %= source.fake.ndim

    def spread() -> Term:
        # `index_put` counts a negative index from the end.
        places = index.term.to(torch.int64)
        places = where(places < 0, places + input.term.length(dim), places)
        places = places.apply("reshape", [-1 if d == dim else 1 for d in range(source.fake.ndim)])
        return places.apply("expand", [source.term.length(d) for d in range(source.fake.ndim)])

    return _segment_sums(at, input, dim, spread, source)


@_rule("index_put")
def _index_put(
    at: Site, input: Value, indices: Sequence[Any], values: Value, accumulate: bool = False
) -> Value | None:
    """`index_add` as the core aten ops have it."""
    *skipped, index = indices
    if not (accumulate and is_tensor(index) and not any(skipped) and index.fake.ndim == 1):
        return None
    shape = [*at.fake.shape]
    shape[len(skipped)] = index.fake.shape[0]
    fits = index.fake.dtype in (torch.int64, torch.int32) and same_shape(values.fake.shape, shape)
    return _index_add(at, input, len(skipped), index, values) if fits else None


def _segment_sums(at: Site, start: Value, dim: int, index: Callable[[], Term], x: Value) -> Value:
    def form() -> Scaled:
        return scaled.segment_sums(at.form(start), dim, index(), at.form(x))

    return at.value((_mixed(x) if start.number == 0 else _mixed(start, x)) & _RANGE, form)


# Choices, views and casts.


@_rule("where")
def _where(at: Site, condition: Value, input: Operand, other: Operand) -> Value:
    if {input, other} == {0, 1}:
        return at.value(Is.MASK)
    traits = _mixed(input, other) | (Is.LOGARITHM if -inf in (input, other) else Is(0))
    return at.value(traits, lambda: scaled.select(condition.term, at.form(input), at.form(other)))


@_rule("masked_fill")
def _masked_fill(at: Site, input: Value, mask: Value, value: Operand) -> Value | None:
    return _where(at, mask, value, input)


@_rule("clamp clamp_min")
def _clamp(at: Site, input: Value, min: Operand | None = None, max: Any = None) -> Value | None:
    """The floor that guards a sum of exponentials against 0 leaves it free to overflow."""
    if Is.UNBOUNDED not in input.traits or min is None or is_tensor(min) or max is not None:
        return None

    def form() -> Scaled:
        x = at.form(input)
        return scaled.select(x.shifted() < at.tensor(min), at.form(min), x)

    return at.value(input.traits & _RANGE, form)


@_rule("cat stack")
def _cat(at: Site, tensors: Sequence[Value], dim: int = 0) -> Value | None:
    def join(pieces: Sequence[Term]) -> Term:
        return emit(getattr(aten, at.call.name).default, list(pieces), dim)

    if isinstance(tensors, Value) or isinstance(dim, Value):
        return None
    traits = _mixed(*tensors)
    if Is.WEIGHTED in traits and Is.UNBOUNDED not in traits:
        return None
    return at.value(traits, lambda: scaled.joined(join, [*map(at.form, tensors)]))


@_rule("to to_copy type type_as float double half bfloat16 long int clone contiguous alias")
def _cast(at: Site, input: Value, *_: Any, **__: Any) -> Value:
    moved = input.fake.device != at.fake.device
    return at.value(input.traits & ~_RANGE if moved else input.traits, lambda: at.form(input))


@_rule(
    "view unsafe_view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze expand "
    "expand_as broadcast_to permute transpose t T mT movedim swapaxes select slice narrow getitem "
    "index index_select gather take take_along_dim diagonal flip roll repeat tile detach "
    "repeat_interleave split split_with_sizes chunk unbind diag tril triu"
)
def _view(at: Site, input: Value, *rest: Any, **settings: Any) -> Value | None:
    def view(x: Term) -> Term:
        if "view" in at.call.name:
            x = x.apply("clone", memory_format=torch.contiguous_format)
        return repeated(at.node, {input.node: x})

    def form() -> Scaled:
        x = at.form(input)
        # The zeros that these fill in must land in a factor.
        fills = at.call.name in ("tril", "triu") or (
            at.call.name == "diag" and input.fake.ndim == 1
        )
        return (Scaled(*x.parts()) if fills else x).map(view)

    if not isinstance(input, Value) or input.fake.dtype != at.fake.dtype or at.call.writes:
        return None
    return at.value(input.traits, form)
