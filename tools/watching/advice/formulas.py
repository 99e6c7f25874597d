"""Hand-written formulas whose intermediates leave a dtype's range, and their safe spellings."""

import ast
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .... import refs
from .recording import Op, Operand
from .replay import Run, flattened, window

SAFE = {
    "log(exp(x) / sum(exp(x)))": "refs.log_softmax(x, dim)",
    "log(exp(x) / sum(exp(y)))": "x - refs.logsumexp(y, dim)",
    "exp(x) / sum(exp(x))": "refs.softmax(x, dim)",
    "exp(x) / exp(y)": "torch.exp(x - y)",
    "log(softmax(x))": "refs.log_softmax(x, dim)",
    "log(sum(exp(x)))": "refs.logsumexp(x, dim)",
    "log(mean(exp(x)))": "refs.logsumexp(x, dim) - math.log(x.size(dim))",
    "log(sum(exp(x) * mask))": "refs.logsumexp(x + mask.log(), dim)",
    "log(exp(x) + exp(y))": "refs.logaddexp(x, y)",
    "log(1 + exp(x))": "refs.softplus(x)",
    "log1p(exp(x))": "refs.softplus(x)",
    "log(1 - exp(x))": "refs.log1mexp(x)",
    "log(exp(x))": "x",
    "log(sigmoid(x))": "refs.logsigmoid(x)",
    "log(1 - sigmoid(x))": "refs.logsigmoid(-x)",
    "log1p(-sigmoid(x))": "refs.logsigmoid(-x)",
    "log(1 / (1 + exp(x)))": "refs.logsigmoid(-x)",
    "log(1 - 1 / (1 + exp(x)))": "refs.logsigmoid(x)",
    "log(1 - tanh(x) ** 2)": "2 * (math.log(2) - x - refs.softplus(-2 * x))",
    "1 - sigmoid(x)": "refs.sigmoid(-x)",
    "1 / (1 + exp(x))": "refs.sigmoid(-x)",
    "exp(x) / (1 + exp(x))": "refs.sigmoid(x)",
    "y / (1 + exp(x))": "y * refs.sigmoid(-x)",
    "x * log(x)": "-refs.entr(x)",
    "-x * log(x)": "refs.entr(x)",
    "y * log(x)": "refs.xlogy(y, x)",
    "exp(x) * x": "-refs.entr(x.exp())",
    "x * mask": "torch.where(mask != 0, x * mask, 0)",
}
"""Each pair is one real function. `mask` stands for a tensor that has no gradient."""

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_PICKS = ("clone", "to_copy", "index", "index_select", "gather")
"""These may come between the ops of a formula, as views may."""


def evaluated(spelling: str, **names: Any) -> Any:
    """What a report prints is what a replay runs."""
    return eval(spelling, {"torch": torch, "refs": refs, "math": math}, names)


@functools.cache
def _tree(written: str) -> ast.expr:
    return ast.parse(written, mode="eval").body


def matches(op: Op) -> Iterator["Match"]:
    """The formulas whose last op this is. The factors of a product may come in either order."""
    for written in SAFE:
        for is_swapped in (False, True):
            if (match := Match(written, op, is_swapped)).fits(_tree(written), op, []):
                yield match


class Match:
    def __init__(self, written: str, last: Op, is_swapped: bool) -> None:
        self.written, self.last, self._is_swapped = written, last, is_swapped
        self.ops: list[Op] = []
        self._names: dict[str, Any] = {}
        self._dim: Any = None
        self._way: list[Operand] | None = None
        """From the first variable's op to the last one."""

    @property
    def is_known_to_backend(self) -> bool:
        """Whether the compile backend makes this formula safe by itself."""
        if self.written == "x * mask":
            return self._names["mask"].layout.dtype is torch.bool
        return self.written not in ("log(1 - exp(x))", "log(1 - tanh(x) ** 2)")

    def fits(self, tree: ast.expr, op: Op, way: list[Operand]) -> bool:
        args = list(op.args)
        if isinstance(tree, ast.BinOp):
            name, parts = _OPERATORS[type(tree.op)], [tree.left, tree.right]
        elif isinstance(tree, ast.UnaryOp):
            name, parts = "neg", [tree.operand]
        else:
            assert isinstance(tree, ast.Call)
            name, parts = ast.unparse(tree.func), tree.args
        called, args = {"rsub": ("sub", args[1::-1]), "reciprocal": ("div", [1, *args])}.get(
            op.name, (op.name, args)
        )
        if called != name or op.kwargs.keys() - {"dtype"}:
            return False
        is_number = len(parts) > 1 and isinstance(parts[0], ast.Constant)
        if (name == "add" and is_number) or (name == "mul" and self._is_swapped):
            args.reverse()
        if name in ("sum", "mean", "softmax"):
            self._dim = args[1] if len(args) > 1 else None
            if name != "softmax" and args[0].layout != args[0].memory.layout:
                return False
        self.ops.append(op)
        return all(self._binds(part, x, way) for part, x in zip(parts, args, strict=False))

    def _binds(self, tree: ast.expr, x: Any, way: list[Operand]) -> bool:
        if isinstance(tree, ast.Constant):
            return bool(x == tree.value)
        if isinstance(tree, ast.Name):
            self._way = way if self._way is None else self._way
            is_mask = isinstance(x, Operand) and not x.is_tracked
            return (tree.id != "mask" or is_mask) and bool(self._names.setdefault(tree.id, x) == x)
        if not isinstance(x, Operand) or (op := x.memory.op) is None:
            return False
        if _only_picks(op):
            return self._binds(tree, op.args[0], [x, *way])
        return self.fits(tree, op, [x, *way])

    def safe_value(self, run: Run) -> Tensor:
        names, dim = {name: run.read(x) for name, x in self._names.items()}, self._dim
        if dim is None and "dim" in SAFE[self.written]:
            names, dim = {name: x.flatten() for name, x in names.items()}, 0
        (dim,) = dim if isinstance(dim, list) else [dim]
        value: Tensor = evaluated(SAFE[self.written], dim=dim, **names)
        for x in self._way or ():
            if (op := x.memory.op) and _only_picks(op):
                value = run.call_with(op, 0, value)[0]
            if value.numel() == x.memory.layout.shape.numel():
                value = window(flattened(value, x.memory.layout), x.layout)
        return value


def _only_picks(op: Op) -> bool:
    """torch computes `1 / x` as `x.reciprocal() * 1`."""
    return op.name in _PICKS or (op.name == "mul" and op.args[1:] == (1,))
