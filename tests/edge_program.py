"""Every op at special values as one program, so that a route compiles once for all of them."""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from primrefs import decomps, refs

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
INF, NAN = math.inf, math.nan
VALUES = [-INF, -1e30, -100, -3, -1, -0.5, -0.0, 0.0, 1e-30, 0.5, 1, 2, 20, 100, 1e30, INF, NAN]
ROWS = [
    [0.5, -1, 2],
    [-INF, -INF, -INF],
    [-INF, -INF, 1],
    [0, -INF, 0],
    [1, INF, INF],
    [-1e9, -1e9, -1e9],
    [0, -20, -30],
    [0, 200, 25],
    [1, NAN, 2],
    [NAN, -INF, -INF],
    [-INF, -INF, NAN],
    [NAN, 0, INF],
    [INF, 0, NAN],
]

ON_2_11 = torch.__version__.startswith("2.11.")
POW_SPECIALIZES = pytest.mark.xfail(
    ON_2_11, reason="Before any decomposition, torch's shape function compares pow's number."
)


class Case(NamedTuple):
    operands: str
    """"x" for one vector, "xy" for all pairs of values, "rows" for ROWS."""
    stock: Callable
    ref: Callable


def _case(operands, stock, ref, *args):
    return Case(
        operands,
        lambda *tensors: stock(*tensors, *args),
        lambda *tensors, semantics: ref(*tensors, *args, semantics=semantics),
    )


CASES = {
    "clamp": _case("x", torch.clamp, refs.clamp, -1, 0.5),
    "clip": _case("x", torch.clip, refs.clamp, 0.0, None),
    "clamp_min": _case("x", torch.clamp_min, refs.clamp_min, 0.0),
    "clamp_max": _case("x", torch.clamp_max, refs.clamp_max, 0.1),
    "clamp_min_tensor": _case("xy", torch.clamp_min, refs.clamp_min),
    "clamp_max_tensor": _case("xy", torch.clamp_max, refs.clamp_max),
    "pow_tensor": _case("xy", torch.pow, refs.pow),
    "pow_half": _case("x", torch.pow, refs.pow, 0.5),
    "pow_fraction": _case("x", torch.pow, refs.pow, 0.3),
    "pow_product": _case("x", torch.pow, refs.pow, -2.5),
    "pow_zero": _case("x", torch.pow, refs.pow, 0),
    "pow_number_base": Case("x", lambda x: 2**x, functools.partial(refs.pow, 2)),
    "square": Case("x", torch.square, lambda x, semantics: refs.pow(x, 2, semantics=semantics)),
    "logsumexp": _case("rows", torch.logsumexp, refs.logsumexp, 1),
    "logcumsumexp": _case("rows", torch.logcumsumexp, refs.logcumsumexp, 1),
    "softmax": _case("rows", F.softmax, refs.softmax, 1),
    "log_softmax": _case("rows", F.log_softmax, refs.log_softmax, 1),
    "logaddexp": _case("xy", torch.logaddexp, refs.logaddexp),
    "logaddexp2": _case("xy", torch.logaddexp2, refs.logaddexp2),
    "logsigmoid": _case("x", F.logsigmoid, refs.logsigmoid),
    "sigmoid": _case("x", torch.sigmoid, refs.sigmoid),
    "softplus": _case("x", F.softplus, refs.softplus, 0.3, 25),
    "xlogy": _case("xy", torch.xlogy, refs.xlogy),
    "xlogy_number": _case("x", torch.xlogy, refs.xlogy, 3),
    "xlog1py": _case("xy", torch.special.xlog1py, refs.xlog1py),
    "entr": _case("x", torch.special.entr, refs.entr),
    "maximum": _case("xy", torch.maximum, refs.maximum),
    "minimum": _case("xy", torch.minimum, refs.minimum),
    "relu": _case("x", F.relu, refs.relu),
    "hardtanh": _case("x", F.hardtanh, refs.hardtanh, -0.5, 2.0),
    "relu6": Case("x", F.relu6, lambda x, semantics: refs.hardtanh(x, 0, 6, semantics=semantics)),
    "nan_to_num": _case("x", torch.nan_to_num, refs.nan_to_num, 0.1),
}


def make_inputs(names=CASES, dtype=torch.float32, requires_grad=False):
    """Fresh operands for each case, so that no two gradients mix."""
    values = torch.tensor([*VALUES, torch.finfo(dtype).max / 4], dtype=dtype)
    operands = {
        "x": [values],
        "xy": torch.cartesian_prod(values, values).unbind(1),
        "rows": [torch.tensor(ROWS, dtype=dtype)],
    }
    return {
        name: [
            x.clone(memory_format=torch.contiguous_format).requires_grad_(requires_grad)
            for x in operands[CASES[name].operands]
        ]
        for name in names
    }


class StockProgram(torch.nn.Module):
    def forward(self, inputs):
        return {name: CASES[name].stock(*operands) for name, operands in inputs.items()}


class RefProgram(torch.nn.Module):
    def __init__(self, semantics):
        super().__init__()
        self.semantics = semantics

    def forward(self, inputs):
        return {name: CASES[name].ref(*xs, semantics=self.semantics) for name, xs in inputs.items()}


def values_and_gradients(program, names=CASES, dtype=torch.float32):
    """For each case: its result, then a gradient for each operand."""
    inputs = make_inputs(names, dtype, requires_grad=True)
    results = program(inputs)
    outputs = list(results.values())
    # Unequal weights, because a softmax has no gradient under equal ones.
    weights = [(torch.arange(y.numel()) % 3 + 1).view_as(y).to(y.dtype) for y in outputs]
    torch.autograd.backward(outputs, weights)
    return {name: [results[name].detach(), *(x.grad for x in inputs[name])] for name in inputs}


class Saving:
    """Runs a program, and finds what it saves at full size besides its operands and results."""

    def __init__(self, program):
        self.program, self.extra = program, None

    def __call__(self, inputs):
        saved = []

        def keep(x):
            saved.append(x.detach())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            results = self.program(inputs)
        given = {x.data_ptr() for x in (*results.values(), *itertools.chain(*inputs.values()))}
        assert given & {x.data_ptr() for x in saved}
        self.extra = [x for x in saved if x.numel() > len(ROWS) and x.data_ptr() not in given]
        return results


def assert_same(actual, expected, signed_zeros=True):
    """Special values exactly, and the rest to a few roundings, however small they are."""
    limits = torch.finfo(expected.dtype)
    torch.testing.assert_close(
        actual, expected, rtol=8 * limits.eps, atol=8 * limits.eps * limits.tiny, equal_nan=True
    )
    if signed_zeros:
        zero = (expected == 0) & (actual == 0)
        assert actual[zero].signbit().tolist() == expected[zero].signbit().tolist()


def our_ops_in(graph):
    """The nodes of a graph module, or of its subgraphs, that we should have replaced."""
    return ops_in(graph) & {op.overloadpacket for op in decomps.table()}


def ops_in(graph):
    return {
        node.target.overloadpacket
        for module in graph.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
        if hasattr(node.target, "overloadpacket")
    }


class Recorder:
    """A graph compiler that keeps each graph, and runs it as it is."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, example_inputs):
        self.graphs.append(graph)
        return graph


def assert_same_results(actual, expected):
    """For a result and its gradients. The sign of a zero gradient is not promised."""
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_same(got, wanted, signed_zeros=position == 0)


def gradient(function, *values):
    """The gradient of the sum of `function(tensor(values))`, as a list."""
    x = torch.tensor(values, requires_grad=True)
    function(x).sum().backward()
    return x.grad.tolist()


def assert_safe_noise(draw):
    """`draw(x)` must be our exponential of rate 1e6 in float16, where aten's rounds to 0 often."""
    x = torch.empty(4096, dtype=torch.float16)
    assert (x.clone().exponential_(1e6) == 0).any()
    sample = draw(x).double()
    assert (sample > 0).all()
    assert abs(sample.mean() * 1e6 - 1) < 0.15  # ten standard errors


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
