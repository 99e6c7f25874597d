"""Reading the calls of a graph from Dynamo or `torch.export`, and writing aten ops into it."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from ....refs.compat.tracing import known
from ...compat.graphs import fake_of, faking, plain_fake

aten = torch.ops.aten

_MODULES = {"_operator", "torch", "torch.functional", "torch.nn.functional", "torch._tensor"}
_MODULES |= {"torch._C._nn", "torch._C._special", "torch._C._linalg", "math"}
_NAMES = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul"}
_NAMES |= {"subtract": "sub", "negative": "neg", "expit": "sigmoid", "clip": "clamp"}
_NAMES |= {"logsigmoid": "log_sigmoid", "concat": "cat", "concatenate": "cat", "numpy_T": "T"}
_RESHAPED = "primrefs.reshaped"
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_ASSIGNMENTS = {f"i{name}" for name in vars(operator)} & set(vars(operator)) | {"setitem"}


class Call(NamedTuple):
    """One spelling for a function, its method, its operator, its aten op and its in-place form."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    writes: bool


def call_of(node: Node) -> Call | None:
    """None for what is not one of torch's ops, and so may do anything."""
    target: Any = node.target
    args, kwargs = node.args, {_KEYWORDS.get(key, key): x for key, x in node.kwargs.items()}
    if node.op == "call_method":
        name = target
        args = (args[1], args[0], *args[2:]) if name == "where" and len(args) > 1 else args
    elif target is getattr:
        name, args = str(args[1]), args[:1]
    elif isinstance(target, (OpOverload, OpOverloadPacket)) and str(target).startswith("aten."):
        name = str(target).split(".")[1]
    elif node.op == "call_function" and getattr(target, "__module__", None) in _MODULES:
        name = target.__name__
    else:
        return None
    writes = name.endswith("_") or name in _ASSIGNMENTS or "out" in kwargs
    if (
        inspect.isfunction(target)
        and "inplace" in (signature := inspect.signature(target)).parameters
    ):
        writes = bool(signature.bind(*args, **node.kwargs).arguments.get("inplace"))
    name = name.removeprefix("i") if name in _ASSIGNMENTS else name
    name = name.strip("_").removeprefix("special_")
    return Call(_NAMES.get(name, name), args, kwargs, writes)


def example(node: Node) -> Any:
    """The fake result of `node`, with None for a tensor that is not dense and plain."""
    return None if node.meta.get(_RESHAPED) else tree_map_only(Tensor, plain_fake, fake_of(node))


def forget_reshaped(graph: Graph) -> None:
    """An op such as `unsqueeze_` has also changed Dynamo's fake for the tensor as it was before."""
    reshaping = [
        x
        for x in graph.nodes
        if (call := call_of(x)) and call.writes and has_tag(call.name + "_", torch.Tag.inplace_view)
    ]
    changed = {id(x.meta["example_value"]) for x in reshaping if "example_value" in x.meta}
    for node in graph.nodes if changed else ():
        node.meta[_RESHAPED] = id(node.meta.get("example_value")) in changed


def has_tag(name: str, tag: torch.Tag) -> bool:
    packet: Any = getattr(aten, name, None)
    is_op = isinstance(packet, OpOverloadPacket)
    return is_op and any(tag in getattr(packet, x).tags for x in packet.overloads())


def tensor_of(node: Node) -> Tensor | None:
    """The fake result of `node`, or the first of several."""
    return next((x for x in tree_leaves(example(node)) if isinstance(x, Tensor)), None)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(known(m == n) for m, n in zip(a, b, strict=True))


def _binary(of_tensors: Any, with_number: Any = None) -> "Callable[[Term, Term | float], Term]":
    def method(self: "Term", other: "Term | float") -> "Term":
        is_number = with_number is not None and not isinstance(other, Term)
        return emit(with_number if is_number else of_tensors, self, other)

    return method


@dataclass(eq=False)
class Term:
    """A tensor of the graph. Arithmetic on it adds nodes at the graph's insertion point."""

    node: Node
    fake: Any

    __add__, __sub__ = _binary(aten.add.Tensor), _binary(aten.sub.Tensor)
    __mul__, __truediv__ = _binary(aten.mul.Tensor), _binary(aten.div.Tensor)
    __lt__, __gt__ = (
        _binary(aten.lt.Tensor, aten.lt.Scalar),
        _binary(aten.gt.Tensor, aten.gt.Scalar),
    )
    __and__, __or__ = _binary(aten.logical_and.default), _binary(aten.logical_or.default)
    equals = _binary(aten.eq.Tensor, aten.eq.Scalar)

    def __neg__(self) -> "Term":
        return self.apply("neg")

    def apply(self, name: str, *args: Any, **kwargs: Any) -> "Term":
        """`name` is an aten op, with its overload unless that is the default."""
        packet, _, overload = name.partition(".")
        return emit(getattr(getattr(aten, packet), overload or "default"), self, *args, **kwargs)

    def to(self, dtype: torch.dtype) -> "Term":
        return self if self.fake.dtype == dtype else self.apply("_to_copy", dtype=dtype)

    def length(self, dim: int) -> Any:
        length = self.fake.shape[dim]
        return length if isinstance(length, int) else self.apply("sym_size.int", dim)

    def constant(self, number: float) -> "Term":
        settings = {"dtype": self.fake.dtype, "device": self.fake.device}
        return emit(aten.scalar_tensor.default, number, beside=self, **settings)


def emit(target: Any, *args: Any, beside: Term | None = None, **kwargs: Any) -> Term:
    """Add a call of a function, or of a method if `target` is its name."""

    def arguments(part: str) -> Any:
        return map_aggregate(
            (args, kwargs), lambda x: getattr(x, part) if isinstance(x, Term) else x
        )

    first: Any = beside or tree_leaves(args)[0]
    is_method, (fake_args, fake_kwargs) = isinstance(target, str), arguments("fake")
    with faking(tree_leaves(first.fake)[0]):
        fake = (getattr(Tensor, target) if is_method else target)(*fake_args, **fake_kwargs)
    kind = "call_method" if is_method else "call_function"
    node = first.node.graph.create_node(kind, target, *arguments("node"))
    node.meta["example_value" if "example_value" in first.node.meta else "val"] = fake
    return Term(node, fake)


def term_of(node: Node) -> Term:
    return Term(node, example(node))


def repeated(node: Node, changes: dict[Node, Term]) -> Term:
    """The call of `node` once more, with some of its operands changed."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: changes.get(x) or term_of(x))  # type: ignore[arg-type, return-value]
    return emit(node.target, *args, beside=term_of(node), **kwargs)


def where(condition: Term, a: Term | float, b: Term | float) -> Term:
    like = a if isinstance(a, Term) else b
    assert isinstance(like, Term)
    return condition.apply(
        "where.self", *(x if isinstance(x, Term) else like.constant(x) for x in (a, b))
    )


def broadcast(*terms: Term) -> list[Term]:
    first = terms[0].fake
    if not isinstance(first, Tensor) or all(same_shape(first.shape, x.fake.shape) for x in terms):
        return list(terms)
    together = emit(aten.broadcast_tensors.default, list(terms))
    return [emit(operator.getitem, together, i) for i in range(len(terms))]
