"""What the samples do not show of the lean forwards and closed-form backwards."""

import dataclasses
import itertools
import math

import pytest
import torch
from edge_program import (
    CASES,
    Recorder,
    RefProgram,
    Saving,
    StockProgram,
    assert_same,
    assert_same_results,
    values_and_gradients,
)

from primrefs import decomps, refs
from primrefs.decomps.fast.inductor_kit import InductorKit, _EightLaneKit
from primrefs.opinfos.expected import ulp


def portable(function, semantics=refs.STABLE):
    backend = decomps.backend(Recorder(), semantics=semantics)
    return torch.compile(function, backend=backend, fullgraph=True)


def on_inductor(function):
    options = {"semantics": "stable"}
    return torch.compile(function, backend="primrefs", options=options, fullgraph=True)


def worst_ulp(got, exact, size=None):
    unit = ulp(exact if size is None else size, got.dtype)
    return ((got.double() - exact).abs() / unit).max().item()


def test_the_written_out_exponentials():
    x = torch.cat([torch.linspace(-112, 0, 400_000), -torch.logspace(-12, 0, 100_000)])
    x = torch.cat([x, torch.tensor([-math.inf, -1e30, 0, math.nan])])
    single, half = _EightLaneKit(torch.float32, x.device), InductorKit(torch.bfloat16, x.device)
    results = torch.compile(lambda x: (single.exp(x), half.exp(x), half.exp(x, False)))(x)
    for result in results:
        assert_same(result[-4:], torch.tensor([0, 0, 1, math.nan]))
    (fine, careful, rough), x = (result[:-4] for result in results), x[:-4]
    exact = x.double().exp()
    assert worst_ulp(fine, exact) <= 1.1
    # Half types are granted 16 float32 ULP where terms cancel, times 1 - x in the tail.
    assert worst_ulp(careful[x > -30], exact[x > -30], (exact * (1 - x))[x > -30]) <= 32
    for result, dtype in itertools.product((careful, rough), (torch.float16, torch.bfloat16)):
        assert worst_ulp(result.to(dtype), exact) <= 0.7


@pytest.mark.parametrize(
    ("shape", "dim"), [((64, 4001), 1), ((4000, 64), 0)], ids=["inner", "outer"]
)
def test_roundings_do_not_pile_up_along_a_long_row(shape, dim):
    """Equal terms round the same way at every step, which is a running sum's worst case."""
    x = -torch.rand(64).unsqueeze(dim).expand(shape).clone()
    x.select(dim, 0).fill_(0)
    x, wide = x.requires_grad_(), x.detach().double()
    total = on_inductor(lambda x: x.logsumexp(dim))(x)
    total.sum().backward()
    assert worst_ulp(total, wide.logsumexp(dim)) <= 3
    assert worst_ulp(x.grad, wide.softmax(dim)) <= 4


def test_a_half_type_saves_no_float32_intermediate():
    program = Saving(portable(StockProgram()))
    names = ["pow_tensor", "logsumexp", "softmax", "log_softmax", "logaddexp", "sigmoid", "xlogy"]
    values_and_gradients(program, names, torch.bfloat16)
    assert program.extra == []


@pytest.mark.parametrize("preset", [refs.STABLE, refs.ATEN], ids=repr)
@pytest.mark.parametrize("tie", ["input", "min_norm"])
def test_every_tie_rule(preset, tie):
    semantics = dataclasses.replace(preset, clamp_tie=tie)
    names = [name for name in CASES if name.startswith("cl")]
    got = values_and_gradients(portable(StockProgram(), semantics), names)
    for name, wanted in values_and_gradients(RefProgram(semantics), names).items():
        assert_same_results(got[name], wanted)


def test_an_operand_or_a_result_may_be_overwritten():
    def function(x):
        copy = x * 1
        weights, clamped = copy.softmax(0), x.clamp(max=1)
        copy.zero_()
        return weights[0] + clamped.mul_(3).sum()

    x = torch.tensor([0.5, 2.0], requires_grad=True)
    got, wanted = (torch.autograd.grad(f(x), x)[0] for f in (portable(function), function))
    assert_same(got, wanted)


@torch.compiler.allow_in_graph
def slopes(x, create_graph):
    return torch.autograd.grad(x.logsumexp(0), x, create_graph=create_graph)[0]


def test_a_model_may_take_a_gradient_and_differentiate_it():
    x = torch.tensor([0.5, -1.0, -math.inf], requires_grad=True)
    weights = refs.softmax(x, 0)
    assert_same(portable(lambda x: slopes(x, False) + x.relu())(x), weights + x.relu())
    curvature = torch.autograd.grad(portable(lambda x: slopes(x, True))(x)[0], x)[0]
    assert_same(curvature, torch.autograd.grad(weights[0], x)[0], signed_zeros=False)
