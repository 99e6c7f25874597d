"""A backend for which no semantics are named follows the blocks in force at each call."""

import dataclasses
from unittest import mock

import pytest
import torch
from support import inf, leaf

from primrefs import decomps, refs

MIN_NORM = dataclasses.replace(refs.STABLE, clamp_tie="min_norm")


def program(masked, p, tie):
    return masked.softmax(0), torch.where(p > 0, p.log(), 0) + tie.clamp(0, 1)


def cures(function):
    """Whether a masked row is zeros, whether zeros are strong, and the slope at a tie."""
    p, tie = leaf([0.0, 1]), leaf([0.0, 0])
    weights, total = function(torch.full((2,), -inf), p, tie)
    total.sum().backward()
    return weights.tolist() == [0, 0], p.grad.tolist() == [0, 1], tie.grad[0].item()


class Compiler:
    def __init__(self):
        self.graphs, self.reset = 0, mock.Mock()

    def __call__(self, graph, inputs):
        self.graphs += 1
        # A block would reach the ops that this graph calls, unlike those of a real backend.
        return decomps.suspended()(graph.forward)


def compiled(compiler=None, **choices):
    torch.compiler.reset()
    backend = decomps.backend(compiler or Compiler(), **choices)
    return torch.compile(program, backend=backend, fullgraph=True)


def test_each_call_gets_the_code_for_its_blocks():
    function, stock = compiled(compiler := Compiler()), cures(program)
    for _ in range(2):
        with decomps.use():
            assert cures(function) == (True, True, 1)
            with decomps.use():
                assert cures(function) == (True, True, 1)
            with decomps.suspended():
                assert cures(function) == stock
        assert cures(function) == stock
    assert compiler.graphs == 4  # A forward and a backward graph, inside and outside.
    with decomps.enable():
        assert cures(function) == (True, True, 1)
    assert cures(function) == stock


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ({"ops": "softmax"}, {"semantics": MIN_NORM, "ops": "clamp"}),
        ({}, {"semantics": "aten", "ops": "softmax"}),
        ({"exclude": "softmax"}, {"ops": "pow", "strong_zeros": False}),
    ],
)
def test_nested_blocks_hold_as_in_eager_code(outer, inner):
    function = compiled()
    assert cures(function) == cures(program)
    with decomps.use(**outer), decomps.use(**inner):
        assert cures(function) == cures(program)


@pytest.mark.parametrize(
    ("named", "wanted"),
    [
        ({"semantics": "aten"}, (False, False)),
        ({"strong_zeros": False}, (True, False)),
        ({"exclude": "softmax"}, (False, True)),
        ({"ops": "clamp"}, (False, True)),
    ],
)
def test_what_the_backend_names_wins(named, wanted):
    with decomps.use():
        assert cures(compiled(**named))[:2] == wanted


@pytest.mark.slow
def test_the_primrefs_backend_follows_too():
    torch.compiler.reset()
    function = torch.compile(program, backend="primrefs", fullgraph=True)
    assert cures(function) == cures(program)
    with decomps.use():
        assert cures(function) == (True, True, 1)
    trees = "torch._inductor.cudagraph_trees.reset_cudagraph_trees"
    with mock.patch(trees) as reset:
        torch.compiler.reset()
    assert reset.called


def test_a_reset_reaches_the_compiler():
    cures(compiled(compiler := Compiler()))
    torch.compiler.reset()
    assert compiler.reset.called
