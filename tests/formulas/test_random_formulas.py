"""Random formulas in float32, beside float64: the pass is never much worse than stock torch.

Stock's own error is luck: it may be 0 where the formula cancels. So "a few ULP" is measured by
running the formula in float64 with one float32 ULP of noise in each step, forward and backward.
"""

import math
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from primrefs.decomps.compiled.formulas.rewriting import rewrite_formulas

ROWS, LENGTH = 96, 4
EPS, TINY = torch.finfo(torch.float32).eps, torch.finfo(torch.float32).tiny
ULP = 8


def segment_sums(a, index):
    return torch.zeros_like(a).scatter_add(1, index, a).gather(1, index)


SOURCES = {
    "exp": torch.exp,
    "exp of minus": lambda x: torch.exp(-x),
    "sigmoid": torch.sigmoid,
    "1 - sigmoid": lambda x: 1 - x.sigmoid(),
    "softmax": lambda x: x.softmax(1),
}
# Even in float64, torch's own sigmoid has no gradient in its upper tail.
IN_STEPS = {
    "sigmoid": lambda x: ("1 /", ("1 +", ("exp of minus", x))),
    "1 - sigmoid": lambda x: ("1 /", ("1 +", ("exp", x))),
    "softmax": lambda x: ("share", ("exp", x)),
}
UNARY = {
    "sum": lambda a, data: a.sum(1, keepdim=True).expand(-1, LENGTH),
    "mean": lambda a, data: a.mean(-1)[:, None].expand(-1, LENGTH),
    "1 +": lambda a, data: 1 + a,
    "+ eps": lambda a, data: a + 2**-20,
    "* 3": lambda a, data: a * 3,
    "/ 7": lambda a, data: a / 7,
    "1 /": lambda a, data: 1 / a,
    "sqrt": lambda a, data: a.sqrt(),
    "** 2": lambda a, data: a**2,
    "** 1.5": lambda a, data: a**1.5,
    "flip": lambda a, data: a.flip(1),
    "gather": lambda a, data: a.gather(1, data["index"]),
    "segments": lambda a, data: segment_sums(a, data["index"]),
    "* mask": lambda a, data: a * data["mask"],
    "where": lambda a, data: torch.where(data["mask"], a, 0),
    "* weight": lambda a, data: a * data["weight"],
    "/ weight": lambda a, data: a / data["weight"],
    "+ weight": lambda a, data: a + data["weight"],
}
BINARY = {"+": torch.add, "*": torch.mul, "/": torch.div}
ENDS = {
    "log": lambda a, data: a.log(),
    "log1p": lambda a, data: a.log1p(),
    "share": None,
    "weight /": lambda a, data: data["weight"] / a,
    "weight * log": lambda a, data: data["weight"] * a.log(),
}


def random_tree(chance, depth):
    if depth == 0:
        return chance.choice([*SOURCES]), chance.choice("xy")
    if chance.random() < 0.35:
        left, right = (random_tree(chance, chance.randrange(depth)) for _ in range(2))
        return chance.choice([*BINARY]), left, right
    return chance.choice([*UNARY]), random_tree(chance, depth - 1)


def evaluate(tree, data, step):
    name, *branches = tree
    if name in IN_STEPS and data["x"].dtype == torch.float64:
        return evaluate(IN_STEPS[name](*branches), data, step)
    if name in SOURCES:
        return step(SOURCES[name](data[branches[0]]))
    a, *others = (evaluate(branch, data, step) for branch in branches)
    if name == "share":
        return step(step(a) / step(step(a).sum(1, keepdim=True)))
    return step(BINARY[name](a, *others) if others else (UNARY | ENDS)[name](a, data))


def random_data(seed):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape or (ROWS, LENGTH), generator=generator)

    def logits():
        spread = torch.tensor([1, 1, 5, 20]).repeat(ROWS // 4)[:, None]
        offset = torch.tensor([0, 15, 70]).repeat(ROWS // 3)[:, None] * normal(ROWS, 1)
        return (normal() * spread + offset).clamp(-130, 130)

    return {
        "x": logits(),
        "y": logits(),
        "weight": (normal() * normal(ROWS, 1) * 8).clamp(-60, 60).exp(),
        "mask": normal() < 0.8,
        "index": (normal() * 100).long() % LENGTH,
        "upstream": normal(),
    }


def results(function, data, dtype):
    """The value, and the gradients by x, y and the weight."""
    data = {key: x.to(dtype, copy=True) if x.is_floating_point() else x for key, x in data.items()}
    leaves = [data[key].requires_grad_() for key in ("x", "y", "weight")]
    value = function(data)
    gradients = torch.autograd.grad(value, leaves, data["upstream"], materialize_grads=True)
    return torch.stack([value.detach(), *gradients]).double()


def noisy(a):
    def noise(x):
        return 1 + EPS * torch.randn_like(x)

    a = a * noise(a)
    a.register_hook(lambda upstream: upstream * noise(upstream))
    return a


def judged(seed):
    """The formula, the errors of stock and the pass, and what a few ULP in each step come to."""
    chance, data = random.Random(seed), random_data(seed)
    tree = chance.choice([*ENDS]), random_tree(chance, chance.randrange(5))

    def formula(data, step=lambda a: a):
        return evaluate(tree, data, step)

    graph = make_fx(lambda data: formula(data), tracing_mode="fake")(data)
    rewrite_formulas(graph)
    exact = results(formula, data, torch.float64)
    trials = [results(lambda d: formula(d, noisy), data, torch.float64) for _ in range(6)]
    slack = (torch.stack(trials) - exact).abs().amax(0) + EPS * exact.abs()
    # A row's gradients share their terms.
    slack[1:3] = slack[1:3].amax((0, 2), keepdim=True)
    # A factor of up to exp(16) stays unshifted, so a gradient may underflow that much sooner.
    slack[1:] += TINY * math.exp(16) / ULP
    stock, ours = (results(f, data, torch.float32) for f in (formula, graph))
    return tree, exact, stock, ours, ULP * slack + TINY


@pytest.mark.parametrize("seed", range(25))
def test_never_worse(seed):
    tree, exact, stock, ours, slack = judged(seed)
    is_known = (exact + slack).float().isfinite()
    is_worse = ~((ours - exact).abs() <= (stock - exact).abs() + slack)
    assert not (is_worse & is_known & stock.isfinite()).any(), tree

    failed = is_known & ~stock.isfinite()
    is_true = (ours - exact).abs() <= 4 * slack
    assert (is_true | ~ours.isfinite())[failed].all(), tree
    assert is_true[failed].sum() >= 0.8 * failed.sum(), tree
