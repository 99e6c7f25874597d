"""Seeded random programs of our ops, other pointwise ops and masks."""

import collections
import math
import random

import pytest
import torch
import torch.nn.functional as F

from primrefs import decomps

inf = math.inf
EDGES = [0.0, 0.0, 0.0, 1.0, 1.0, -1.0, 0.5, 2.0, -2.0, 6.0, 100.0, -100.0]
MASK = torch.tensor([[True, False, True], [False, False, False]])

STEPS = {
    **{
        name: lambda a, b, name=name: getattr(torch, name)(a)
        for name in (
            *("sqrt", "acos", "asin", "acosh", "sigmoid", "relu", "square", "exp", "log", "log1p"),
            *("expm1", "rsqrt", "reciprocal", "abs", "neg", "tanh", "sin", "atanh", "erfinv"),
        )
    },
    **{
        name: getattr(torch, name)
        for name in (
            *("add", "sub", "mul", "div", "pow", "maximum", "minimum", "hypot", "atan2", "xlogy"),
            *("logaddexp", "logaddexp2", "clamp_min", "clamp_max"),
        )
    },
    "xlog1py": torch.special.xlog1py,
    "entr": lambda a, b: torch.special.entr(a),
    "softplus": lambda a, b: F.softplus(a),
    "logsigmoid": lambda a, b: F.logsigmoid(a),
    "hardtanh": lambda a, b: F.hardtanh(a),
    "clamp(0)": lambda a, b: a.clamp(min=0),
    "clamp(1)": lambda a, b: a.clamp(min=1),
    "clamp(-1, 1)": lambda a, b: a.clamp(-1, 1),
    "clamp_(0, 1)": lambda a, b: a.clone().clamp_(0, 1),
    "clamp(0).sqrt": lambda a, b: a.clamp(min=0).sqrt(),
    "clamp(0).log": lambda a, b: a.clamp(min=0).log(),
    "clamp(-1, 1).acos": lambda a, b: a.clamp(-1, 1).acos(),
    "pow(0.5)": lambda a, b: a**0.5,
    "pow(-1)": lambda a, b: a**-1,
    "1 - x": lambda a, b: 1 - a,
    "softmax": lambda a, b: a.softmax(1),
    "log_softmax": lambda a, b: a.log_softmax(1),
    "logcumsumexp": lambda a, b: a.logcumsumexp(1),
    "logsumexp": lambda a, b: a.logsumexp(1, keepdim=True).expand(2, 3),
    "norm": lambda a, b: a.norm(dim=1, keepdim=True).expand(2, 3),
    "mul by a column": lambda a, b: a * b[:, :1],
    "mse_loss": lambda a, b: F.mse_loss(a, b, reduction="none"),
    "kl_div": lambda a, b: F.kl_div(a, b, reduction="none"),
    "bce": lambda a, b: F.binary_cross_entropy_with_logits(a, b, reduction="none"),
    "where": lambda a, b: torch.where(b > 0, a, b),
    "mask with 0": lambda a, b: a.masked_fill(~MASK, 0),
    "mask with -inf": lambda a, b: a.masked_fill(~MASK, -inf),
    "keep finite": lambda a, b: torch.where(a.isfinite(), a, 0),
    "nan_to_num": lambda a, b: a.nan_to_num(0, 0, 0),
}


def draw(seed, at_edges):
    """The operands, and steps that each take the last value and any earlier one."""
    rng = random.Random(seed)
    values = [rng.choice(EDGES) if at_edges else rng.uniform(-1.5, 1.5) for _ in range(12)]
    steps = [(rng.choice(list(STEPS)), rng.randrange(2 + i)) for i in range(rng.randint(2, 5))]
    return values, [*steps, (rng.choice(["keep finite", "nan_to_num", "mask with 0", "neg"]), 0)]


def run(operands, steps, dtype):
    """The loss, its gradient, and every value on the way."""
    x = torch.tensor(operands, dtype=dtype).view(2, 2, 3).requires_grad_()
    values = list(x)
    for name, other in steps:
        values.append(STEPS[name](values[-1], values[other]))
    loss = (values[-1] * torch.arange(1.0, 7).view(2, 3)).sum()
    loss.backward()
    return loss.detach(), x.grad, torch.stack(values).detach()


def is_healthy(loss, gradient, values):
    return bool(loss.isfinite() and gradient.isfinite().all())


def only_overflows(program, values, settings):
    """The stated exception. At a subnormal, atan2's true slope is too large, and torch's is 0."""
    with decomps.use(**settings):
        is_healthy_with_room = is_healthy(*run(*program, torch.float64))
    has_subnormal = ((values != 0) & (values.abs() < torch.finfo().tiny)).any()
    return is_healthy_with_room and has_subnormal and "atan2" in dict(program[1])


def outcomes(seeds, **settings):
    counts, harmed = collections.Counter(), []
    for seed in seeds:
        program = draw(seed, at_edges=True)
        stock = run(*program, torch.float32)
        if not stock[0].isfinite():
            continue
        with decomps.use(**settings):
            ours = run(*program, torch.float32)
        if not is_healthy(*stock):
            counts["cured" if is_healthy(*ours) else "not cured"] += 1
        elif is_healthy(*ours):
            counts["healthy"] += 1
        elif only_overflows(program, ours[2], settings):
            counts["overflowed"] += 1
        else:
            harmed.append((seed, program[1]))
    return counts, harmed


SEEDS = [range(300), pytest.param(range(300, 3500), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_none_is_harmed_and_most_are_cured(seeds):
    counts, harmed = outcomes(seeds)
    assert harmed == []
    assert counts["healthy"] > len(seeds) / 5
    assert counts["cured"] > 30 * counts["not cured"]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_clamp_alone_harms_none(seeds):
    clamping = [s for s in seeds if any("clamp" in name for name, _ in draw(s, True)[1])]
    counts, harmed = outcomes(clamping, ops=["clamp"])
    assert harmed == []
    assert counts["healthy"] > len(clamping) / 5


def central_differences(operands, steps, step=1e-6):
    def loss(position, shift):
        moved = [x + shift * (i == position) for i, x in enumerate(operands)]
        return run(moved, steps, torch.float64)[0]

    return torch.stack([(loss(i, step) - loss(i, -step)) / (2 * step) for i in range(12)])


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1000), marks=pytest.mark.slow)], ids=str
)
def test_away_from_edges_the_gradients_agree(seeds):
    """With torch's. A step can make an edge of its own, and there the slope itself decides."""
    agreed = 0
    for seed in seeds:
        program = draw(seed, at_edges=False)
        stock = run(*program, torch.float64)
        if not is_healthy(*stock):
            continue
        with decomps.use():
            ours = run(*program, torch.float64)
        if torch.allclose(ours[1], stock[1], rtol=1e-7, atol=1e-9):
            agreed += 1
            continue
        with decomps.use():
            slopes = central_differences(*program).view_as(ours[1])
        assert torch.allclose(ours[1], slopes, rtol=1e-4, atol=1e-6), (seed, program[1])
    assert agreed > len(seeds) / 3
