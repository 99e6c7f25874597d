"""However a formula is spelled, float32 gives what float64 gives as written."""

import math

import pytest
import torch
import torch.nn.functional as F
from formula_support import assert_true, rewritten, stabilized, with_gradients
from support import inf
from torch import exp, log

pytestmark = pytest.mark.slow

X = torch.tensor([[120.0, 118.5, -3.0, 95.25], [-130.0, -128.25, -140.0, -127.0], [0.5, 2, -1, 3]])
SMALL = torch.tensor([[20.0, 18.5, -3.0, 0.0], [-30.0, -2.25, -110.0, 7.0], [0.5, 2, -1, 3]])


def keep(x):
    return torch.arange(x.shape[-1]) > 0


def segments(x):
    return torch.arange(x.shape[1]) // 2


def in_place(x):
    w = x.clone().exp_().clone()
    w /= w.sum(-1, keepdim=True)
    return w


def in_place_log(x):
    total = exp(x).sum(1).unsqueeze(1)
    total += exp(x[:, :1])
    total.mul_(2).log_()
    return total


def graph_attention(x):
    w = exp(x).T
    total = torch.zeros_like(w).index_add_(0, segments(x), w)
    return w / total[segments(x)]


def scattered(x):
    w, index = exp(x), segments(x).expand(x.shape)
    return w / x.new_zeros(x.shape).scatter_add(1, index, w).gather(1, index)


def renormalized(x):
    p = x.softmax(1)[:, 2:]
    return p / p.sum(1, keepdim=True)


def frozen_denominator(x):
    w = exp(x)
    with torch.no_grad():
        total = w.sum(1, keepdim=True)
    return w / total


def frozen_numerator(x):
    with torch.no_grad():
        w = exp(x)
    return w / exp(x).sum(1, keepdim=True)


def overwritten_operand(x):
    y = x.clone()
    w = exp(y)
    y[0] = 0
    return log(w.sum(1)) + y.sum(1)


def clipped_share(x):
    w = exp(x[:1])
    return w / w.sum(1, keepdim=True).clamp(min=1e-8)


def across_autocast(x):
    w = exp(x)
    with torch.autocast("cpu", enabled=False):
        return w.to(x.dtype)[:, :2].sum(1).log()


def chunks(x):
    first, second = exp(x).chunk(2, 1)
    return first / (first + second)


SPELLINGS = {
    "softplus": lambda x: log(1 + exp(x[::2])),
    "softplus by methods": lambda x: x[::2].exp().add(1.0).log(),
    "softplus by log1p": lambda x: torch.log1p(exp(-x * 0.5 * 1.5)),
    "softplus with beta": lambda x: log(torch.ones_like(x[::2]) + exp(2 * x[::2])) / 2,
    "constant": lambda x: log(3 + 0.5 * exp(x)),
    "two terms": lambda x: log(exp(x) + exp(x.flip(1))),
    "difference": lambda x: log(exp(x) - exp(x - 1)),
    "alpha": lambda x: torch.add(exp(x), exp(x + 1), alpha=3).log(),
    "log sigmoid": lambda x: F.sigmoid(x[1]).log(),
    "expit": lambda x: torch.special.expit(x[1]).log2(),
    "sigmoid by hand": lambda x: log(1 / (1 + exp(-x[1]))),
    "sigmoid as a share": lambda x: exp(x) / (1 + exp(x)),
    "sigmoid by a power": lambda x: (1 + exp(-x)) ** -1,
    "swish": lambda x: x / (1 + exp(-x)),
    "swish by reciprocal": lambda x: x * (1 + exp(-x)).reciprocal(),
    "tanh": lambda x: (exp(x) - exp(-x)) / (exp(x) + exp(-x)),
    "log softmax": lambda x: F.softmax(x, dim=0).log()[1:] - 1,
    "log softmin": lambda x: F.softmin(x, 0).log10() - 1,
    "log softmax, gathered": lambda x: log(x.softmax(-2).gather(0, keep(x).long()[None] + 1)),
    "log softmax, indexed": lambda x: log(torch.softmax(x, 0)[1, segments(x)]),
    "log softmax, viewed": lambda x: x.softmax(0).t().reshape(-1).view(2, -1).log() - 1,
    "share": lambda x: exp(x) / exp(x).sum(1, keepdim=True),
    "share by axis": lambda x: torch.div(exp(x), torch.sum(exp(x), axis=-1, keepdims=True)),
    "share without keepdim": lambda x: exp(x).true_divide(exp(x).sum(-1)[..., None]),
    "share of all": lambda x: exp(x) / exp(x).sum(),
    "share by reciprocal": lambda x: exp(x) * (1.0 / exp(x).sum((1,)).unsqueeze(1)),
    "share with eps": lambda x: exp(x) / (exp(x).sum(1, True) + 1e-8),
    "share with a floor": clipped_share,
    "share in place": in_place,
    "temperature": lambda x: (exp(x / 0.5) / exp(x / 0.5).sum(1, True)).log() - 1,
    "log in place": in_place_log,
    "mean": lambda x: exp(x).mean(1).log(),
    "mean by length": lambda x: log(exp(x).sum(1) / x.shape[1]),
    "weighted mean": lambda x: (exp(x) * (x / 128)).sum(1) / exp(x).sum(1),
    "product": lambda x: exp(x) * exp(-x.flip(1)),
    "prod": lambda x: x.sigmoid().prod(0).log(),
    "mixture": lambda x: (x.softmax(0) * x.flip(0).sigmoid()).sum(0).log() - 1,
    "root": lambda x: exp(x).sqrt().log(),
    "rsqrt": lambda x: exp(x) * exp(2 * x).sum(1, True).rsqrt(),
    "power": lambda x: exp(x) ** 1.5 / (exp(x) ** 1.5).sum(1, True),
    "tensor power": lambda x: exp(x[:2]).pow(x[2] / 8).log(),
    "base 2": lambda x: (2 ** (2 * x)).sum(1).log2(),
    "base e": lambda x: math.e**x / (math.e**x).sum(1, True),
    "bool mask": lambda x: (exp(x) * keep(x)).sum(1).log(),
    "cast mask": lambda x: ((1 - (~keep(x)).to(x.dtype)) * exp(x)).sum(1).log(),
    "float mask": lambda x: (exp(x) * (1 - torch.eye(3, 4))).sum(1).log(),
    "where": lambda x: torch.where(keep(x), exp(x), 0).sum(1).log(),
    "where by method": lambda x: exp(x).where(keep(x), torch.zeros_like(x)).sum(1).log(),
    "masked_fill": lambda x: exp(x).masked_fill(~keep(x), 0).sum(1).log(),
    "masked logits": lambda x: exp(x.masked_fill(~keep(x), -inf)).sum(1).log(),
    "tril": lambda x: exp(x).tril() / exp(x).tril().sum(1, True),
    "diag": lambda x: -log(exp(x[:, :3]).diag() / exp(x).sum(1)) + 1,
    "cat": lambda x: torch.cat([exp(x), exp(x[:, :1] + 1)], dim=1).sum(1).log(),
    "stack": lambda x: torch.stack([exp(x), exp(x - 1)]).sum(0).log(),
    "chunks": chunks,
    "index_add": graph_attention,
    "scatter_add": scattered,
    "renormalized": lambda x: renormalized(torch.cat([x[:, :2] + 110, x[:, :2]], 1)),
    "across autocast": across_autocast,
    "detach": lambda x: exp(x) / exp(x).sum(1, True).detach(),
    "cast": lambda x: exp(x).double().sum(1).log().to(x.dtype),
    "layout": lambda x: log(exp(x.T) + exp(x.T - 1)).T.view(-1),
    "overwritten operand": overwritten_operand,
    "frozen denominator": frozen_denominator,
    "frozen numerator": frozen_numerator,
}

COMPLEMENTS = {
    "operator": lambda x: log(1 - x.sigmoid()),
    "log1p": lambda x: torch.log1p(-x.sigmoid()),
    "reversed": lambda x: (-x.sigmoid() + 1.0).log(),
    "rsub": lambda x: torch.rsub(x.sigmoid(), 1).log(),
    "ones": lambda x: log(torch.ones_like(x) - x.sigmoid()),
    "viewed": lambda x: log(1 - x.sigmoid().view(-1)).view(x.shape),
    "by hand": lambda x: log(1 - 1 / (1 + exp(-x))),
    "as a share": lambda x: log(1 - exp(x) / (1 + exp(x))),
}

# An exported graph has aten's names for these, or other ops.
IN_ATEN = (
    *("softplus with beta", "log softmin", "log softmax, indexed", "share in place", "base 2"),
    *("share by reciprocal", "cast mask", "where by method", "chunks", "index_add", "layout"),
)


def check(function, route, x=X):
    assert_true(with_gradients(route(function, x), x), with_gradients(function, x.double()), ulp=16)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    check(SPELLINGS[name], rewritten)


@pytest.mark.parametrize("name", IN_ATEN)
def test_exported_spelling(name):
    check(SPELLINGS[name], stabilized)


@pytest.mark.xfail(reason="torch.export makes the block a graph of its own", raises=AssertionError)
def test_exported_across_autocast():
    check(across_autocast, stabilized)


@pytest.mark.parametrize("name", COMPLEMENTS)
def test_one_less_a_sigmoid(name):
    got = with_gradients(rewritten(COMPLEMENTS[name]), SMALL)
    exact = with_gradients(lambda x: F.logsigmoid(-x) - 1, SMALL.double())
    assert_true([got[0] - 1, got[1]], exact)
