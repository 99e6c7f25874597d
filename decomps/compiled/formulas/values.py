"""What the pass knows of each value. Nothing is written into the graph until a rewrite needs it."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from . import scaled
from .nodes import Call, Term, example, tensor_of, term_of
from .scaled import Scaled


class Is(Flag):
    EXPONENTIAL = auto()
    """Made from an `exp`, a `sigmoid` or a `softmax`, and so to be had as a `Scaled`."""
    UNBOUNDED = auto()
    """It may overflow, as a probability may not."""
    WEIGHTED = auto()
    """An ordinary tensor is among its terms or factors."""
    INVERSE = auto()
    LOGARITHM = auto()
    MASK = auto()
    """A bool tensor, or a cast of one."""
    SCALED_MASK = auto()


RANGE = Is.EXPONENTIAL | Is.UNBOUNDED | Is.WEIGHTED | Is.INVERSE
MASKS = Is.MASK | Is.SCALED_MASK


@dataclass(eq=False)
class Value:
    node: Node
    traits: Is
    site: "Site | None" = None
    write_form: Callable[[], Scaled] | None = None
    rewrite: Callable[[], Term] | None = None
    """What is to take the place of the node."""
    form: Scaled | None = None
    number: float | None = None
    """That of all its elements, as in `ones_like`."""
    exp: "Value | None" = None
    """Its exponential, if the graph has taken that."""
    mask: "Value | None" = None
    """The mask that it is a product with."""

    @property
    def fake(self) -> Any:
        return tensor_of(self.node)

    @property
    def term(self) -> Term:
        return term_of(self.node)

    def scaled(self) -> Scaled:
        """Operands come first, by a loop, since an unrolled recurrence may be thousands deep."""
        pending = [self]
        while pending:
            value = pending[-1]
            assert value.site
            assert value.write_form
            if missing := [x for x in value.site.operands if x.form is None]:
                pending += missing
            elif pending.pop().form is None:
                with value.site.writing():
                    value.form = value.write_form()
        assert self.form
        return self.form


Operand = Value | float


def is_tensor(x: object) -> TypeGuard[Value]:
    return isinstance(x, Value) and isinstance(example(x.node), Tensor)


def traits_of(*operands: object) -> Is:
    return functools.reduce(
        operator.or_, (x.traits for x in operands if isinstance(x, Value)), Is(0)
    )


@dataclass(eq=False)
class Site:
    """A call. All that stands for it is written just before it, in the same grad mode."""

    node: Node
    call: Call
    operands: list[Value]
    """The exponential ones."""
    mode: int
    """Equal for calls in the same grad mode."""
    epochs: dict[Node, int]
    """Between two nodes of one epoch, no tensor is overwritten and no mode is switched."""

    def __post_init__(self) -> None:
        fake: Any = tensor_of(self.node)
        self.fake: Tensor = fake
        self.is_exported = "val" in self.node.meta
        dtypes = [self.fake.dtype, *(x.site.dtype for x in self.operands if x.site)]
        self.dtype: torch.dtype = torch.float64 if torch.float64 in dtypes else torch.float32

    def value(
        self,
        traits: Is,
        form: Callable[[], Scaled] | None = None,
        is_unsafe: bool = False,
        rewrite: Callable[[], Term] | None = None,
    ) -> Value:
        if not self.fake.is_floating_point():
            return Value(self.node, traits & MASKS)
        if Is.EXPONENTIAL not in traits:
            return Value(self.node, traits & ~RANGE, self, rewrite=rewrite)
        value = Value(self.node, traits, self, form, rewrite)
        if is_unsafe:
            value.rewrite = lambda: value.scaled().shifted()
        return value

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        before = self.node.prev
        with self.node.graph.inserting_before(self.node):
            yield
        while (before := before.next) is not self.node:
            self.epochs[before] = self.epochs[self.node]
            for key in ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom"):
                if key in self.node.meta:
                    before.meta[key] = self.node.meta[key]

    def tensor(self, x: Operand) -> Term:
        """A copy, in case the program overwrites `x` later."""
        if is_tensor(x) and x.fake.device != self.fake.device:  # a 0-d tensor on the CPU
            return x.term.apply("_to_copy", dtype=self.dtype, device=self.fake.device)
        if is_tensor(x):
            return x.term.apply("clone") if x.fake.dtype == self.dtype else x.term.to(self.dtype)
        like = Term(self.node, self.fake.new_empty((), dtype=self.dtype))
        return like.constant(1) * x.term if isinstance(x, Value) else like.constant(x)

    def form(self, x: Operand) -> Scaled:
        if not isinstance(x, Value):
            return scaled.number(x, self.tensor(x))
        if Is.EXPONENTIAL not in x.traits:
            return scaled.plain(self.tensor(x))
        assert x.site
        if x.site.dtype != self.dtype:
            return x.scaled().map(lambda part: part.to(self.dtype))
        # Under `no_grad`, the copy is what stops the gradient.
        return (
            x.scaled() if x.site.mode == self.mode else x.scaled().map(lambda p: p.apply("clone"))
        )
