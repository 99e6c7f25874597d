"""From a traced graph of elementwise ops to SMT floating point. One term stands for a tensor."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import torch
from bitwuzla import Kind, RoundingMode, Term, TermManager
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from .axioms import AXIOMS

_SHAPE = (2,)
# The bits of the exponent and of the significand, and the integer type of the same size.
_FORMATS = {
    torch.float16: (5, 11, torch.int16),
    torch.float32: (8, 24, torch.int32),
    torch.float64: (11, 53, torch.int64),
}

_ROUNDED = {"add": Kind.FP_ADD, "sub": Kind.FP_SUB, "mul": Kind.FP_MUL, "div": Kind.FP_DIV}
_COMPARISONS = {
    "eq": Kind.FP_EQUAL,
    "lt": Kind.FP_LT,
    "le": Kind.FP_LEQ,
    "gt": Kind.FP_GT,
    "ge": Kind.FP_GEQ,
    "isnan": Kind.FP_IS_NAN,
    "isinf": Kind.FP_IS_INF,
}
_SIGNS = {"neg": Kind.FP_NEG, "abs": Kind.FP_ABS}
_LOGIC = {"eq": Kind.EQUAL, "mul": Kind.AND} | {
    f"{family}_{name}": Kind[name.upper()]
    for family in ("bitwise", "logical")
    for name in ("and", "or", "not")
}
_COPIES = ("alias", "clone", "detach", "expand", "lift_fresh_copy", "broadcast_in_dim")
_CASTS = ("_to_copy", "convert_element_type")
_FILLS: dict[str, Callable[..., Any]] = {
    "full": lambda shape, number: number,
    "full_like": lambda like, number: number,
    "new_zeros": lambda like, shape: 0,
    "scalar_tensor": lambda number: number,
    "ones_like": lambda like: 1,
    "zeros_like": lambda like: 0,
}
_PLACEMENT = {"dtype", "device", "layout", "memory_format", "pin_memory"}


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else torch.maximum(x, torch.as_tensor(low, dtype=x.dtype))
    return x if high is None else torch.minimum(x, torch.as_tensor(high, dtype=x.dtype))


_aten = torch.ops.aten
# These ops are traced as simpler ones with the same result.
_SPELLINGS: dict[Any, Callable[..., Tensor]] = {
    _aten.reciprocal.default: lambda x: torch.ones_like(x) / x,
    _aten.sgn.default: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    _aten.masked_fill.Scalar: lambda x, mask, number: torch.where(mask, number, x),
    _aten.isposinf.default: lambda x: x == inf,
    _aten.isneginf.default: lambda x: x == -inf,
    _aten.rsub.Scalar: lambda x, number: torch.full_like(x, number) - x,
    _aten.clamp.default: _clamp,
    _aten.clamp.Tensor: _clamp,
    _aten.clamp_min.default: _clamp,
    _aten.clamp_max.default: lambda x, high: _clamp(x, None, high),
}


class Untranslatable(Exception):
    """The graph holds something that has no exact counterpart here."""


def trace(function: Callable[..., Any], count: int, dtype: torch.dtype) -> fx.GraphModule:
    """The graph of `function` on `count` tensors. Reading a tensor's value is an error."""
    examples = [torch.ones(_SHAPE, dtype=dtype) for _ in range(count)]
    return make_fx(lambda *xs: function(*xs), decomposition_table=_SPELLINGS)(*examples)


@functools.cache
def _axioms_of(kernel: str) -> fx.GraphModule:
    def hold(*tensors: Tensor) -> list[Tensor]:
        return [axiom.holds(*tensors) for axiom in AXIOMS[kernel]]

    return trace(hold, len(inspect.signature(AXIOMS[kernel][0].holds).parameters), torch.float32)


def number_of(value: Term, dtype: torch.dtype) -> float:
    """The float that the solver's value stands for."""
    bits = value.value(2, fp_as_tuple=False)
    signed = int(bits, 2) - (int(bits[0]) << len(bits))
    return float(torch.tensor(signed, dtype=_FORMATS[dtype][2]).view(dtype))


def _held_as(dtype: torch.dtype) -> torch.dtype:
    """An integer is only ever a converted mask, which a float holds exactly."""
    if dtype in (torch.int32, torch.int64):
        return torch.float32
    if dtype != torch.bool and dtype not in _FORMATS:
        raise Untranslatable(f"{dtype} has no translation")
    return dtype


def _example(x: Any) -> Any:
    return x.meta["val"] if isinstance(x, fx.Node) else x


def _has_side_effect(node: fx.Node) -> bool:
    """A write is no ancestor of the nodes that see it, unless it is to a mask of its own."""
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
        return False
    written: Any = node.args[0]
    is_new = isinstance(written.target, torch._ops.OpOverload) and not written.target.is_view
    is_private = is_new and len(written.users) == 1 and not node.kwargs
    return not (is_private and _example(written).dtype == torch.bool)


class Translation:
    """The terms of one problem, and the axioms of the kernels that they call."""

    def __init__(self) -> None:
        self.terms = TermManager()
        self.axioms: list[Term] = []
        self._nearest = self.terms.mk_rm_value(RoundingMode.RNE)
        self._results: dict[tuple[Any, ...], Term] = {}

    def make(self, kind: Kind, *operands: Term) -> Term:
        return self.terms.mk_term(kind, list(operands))

    def unknown(self, dtype: torch.dtype) -> Term:
        return self.terms.mk_const(self.terms.mk_fp_sort(*_FORMATS[dtype][:2]))

    def constant(self, number: float, dtype: torch.dtype) -> Term:
        if dtype == torch.bool:
            return self.terms.mk_true() if number else self.terms.mk_false()
        *sizes, integer = _FORMATS[dtype]
        bits = int(torch.tensor(number, dtype=torch.float64).to(dtype).view(integer))
        sort = self.terms.mk_bv_sort(sum(sizes))
        word = self.terms.mk_bv_value(sort, str(bits % 2 ** sum(sizes)), 10)
        return self.terms.mk_term(Kind.FP_TO_FP_FROM_BV, [word], sizes)

    def apply(
        self, module: fx.GraphModule, inputs: Sequence[Callable[[], Term]]
    ) -> list[Callable[[], Term]]:
        """The graph's outputs. They are lazy, so that a claim pays only for what it reads."""
        given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if _has_side_effect(node):
                raise Untranslatable(f"{node.target} writes in place")

        @functools.cache
        def term_of(node: fx.Node) -> Term:
            if node in given:
                return given[node]()
            if node.op == "get_attr":
                stored = operator.attrgetter(str(node.target))(module)
                if stored.ndim:
                    raise Untranslatable("a constant has several elements")
                return self.constant(stored.item(), _held_as(stored.dtype))
            return self._call(node, term_of)

        (output,) = module.graph.find_nodes(op="output")
        return [functools.partial(term_of, node) for node in output.args[0]]

    def _cast(self, x: Term, dtype: torch.dtype) -> Term:
        if x.sort().is_bool():
            one, zero = self.constant(1, dtype), self.constant(0, dtype)
            return x if dtype == torch.bool else self.make(Kind.ITE, x, one, zero)
        if dtype == torch.bool:
            return self.make(Kind.NOT, self.make(Kind.FP_IS_ZERO, x))
        sizes = list(_FORMATS[dtype][:2])
        if x.sort() == self.terms.mk_fp_sort(*sizes):
            return x
        return self.terms.mk_term(Kind.FP_TO_FP_FROM_FP, [self._nearest, x], sizes)

    def _call(self, node: fx.Node, term_of: Callable[[fx.Node], Term]) -> Term:
        refusal = Untranslatable(f"{node.target} has no translation")
        result, args = node.meta.get("val"), node.args
        if not isinstance(node.target, torch._ops.OpOverload) or not isinstance(result, Tensor):
            raise refusal
        name, dtype = node.target.overloadpacket.__name__.rstrip("_"), _held_as(result.dtype)
        if result.shape not in ((), _SHAPE) or node.kwargs.keys() - _PLACEMENT:
            raise refusal
        if dtype != result.dtype and (name not in _CASTS or _example(args[0]).dtype != torch.bool):
            raise refusal

        def read(x: Any, dtype: torch.dtype) -> Term:
            if isinstance(x, fx.Node):
                return self._cast(term_of(x), dtype)
            if not isinstance(x, int | float):
                raise refusal
            # Half arithmetic may use a number before it is rounded.
            if dtype == torch.float16 and name in _ROUNDED and torch.tensor(x).half().item() != x:
                raise refusal
            return self.constant(x, dtype)

        if name in _FILLS:
            return read(_FILLS[name](*args), dtype)
        if name in _COPIES + _CASTS or node.target is _aten.view.default:
            return read(args[0], dtype)
        if name == "where":
            return self.make(
                Kind.ITE, read(args[0], torch.bool), *(read(x, dtype) for x in args[1:])
            )
        if len(args) > 2:
            raise refusal
        if name.startswith("logical_"):
            dtype = torch.bool
        elif dtype == torch.bool:
            dtype = _held_as(torch.result_type(_example(args[0]), _example(args[-1])))
        term = self._operation(name, [read(x, dtype) for x in args], dtype)
        if term is None:
            raise refusal
        return term

    def _operation(self, name: str, xs: list[Term], dtype: torch.dtype) -> Term | None:
        if name == "ne":
            return self.make(Kind.NOT, self._operation("eq", xs, dtype))
        if dtype == torch.bool:
            return self.make(_LOGIC[name], *xs) if name in _LOGIC else None
        if name in _ROUNDED:
            return self.make(_ROUNDED[name], self._nearest, *xs)
        if name in _COMPARISONS | _SIGNS:
            return self.make((_COMPARISONS | _SIGNS)[name], *xs)
        if name == "floor":
            return self.make(Kind.FP_RTI, self.terms.mk_rm_value(RoundingMode.RTN), *xs)
        if name == "signbit":
            # SMT has one NaN, and torch's has either sign.
            either = self.terms.mk_const(self.terms.mk_bool_sort())
            is_nan, is_negative = self.make(Kind.FP_IS_NAN, *xs), self.make(Kind.FP_IS_NEG, *xs)
            return self.make(Kind.ITE, is_nan, either, is_negative)
        return self._kernel(name, xs) if name in AXIOMS and dtype == torch.float32 else None

    def _kernel(self, name: str, xs: list[Term]) -> Term:
        """Any float that the axioms allow."""
        if (name, *xs) not in self._results:
            result = self._results[name, *xs] = self.unknown(torch.float32)
            axioms = self.apply(_axioms_of(name), [known(x) for x in (result, *xs)])
            self.axioms += [axiom() for axiom in axioms]
        return self._results[name, *xs]


def known(term: Term) -> Callable[[], Term]:
    """An input for `Translation.apply`."""
    return lambda: term
