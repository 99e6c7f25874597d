"""The row oracle on ops of other shapes than ours, against torch's autograd in float64."""

import math

import numpy as np
import pytest
import torch

from primrefs.opinfos import Bounds, OpSpec, Rows, Rowwise, Sample
from primrefs.opinfos.oracles.cases import Arguments
from primrefs.opinfos.oracles.expected import VALUE
from primrefs.tools import check


def variance(x):
    return ((x - x.mean()) ** 2).sum() / (len(x) - 1)


def layer_norm(x, weight, bias, eps=0):
    centred = x - x.mean()
    return centred / np.sqrt((centred**2).mean() + eps) * weight + bias


def norm_rows(x, weight, bias):
    rows = x.flatten(0, -2)
    return Rows([rows, weight.expand(rows.shape), bias.expand(rows.shape)], [1e-5])


def attention(query, keys, values):
    weights = np.exp(keys @ query / math.sqrt(len(query)))
    return weights @ values / weights.sum()


def attention_rows(queries, keys, values):
    shared = [x.expand(len(queries), *x.shape) for x in (keys, values)]
    return Rows([queries, *shared], shape=(len(queries), values.shape[1]))


def pairs_of_rows(x):
    pairs = x[torch.combinations(torch.arange(len(x)))]
    return Rows([pairs], shape=[len(pairs)])


OPS = {
    "var": (lambda x, dim: x.var(dim), Rowwise(variance, "one"), [(5, 3, 2), 0]),
    "layer_norm": (
        lambda x, weight, bias: (
            (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt() * weight + bias
        ),
        Rowwise(layer_norm, arrange=norm_rows),
        [(2, 3, 5), (5,), (5,)],
    ),
    "attention": (
        lambda q, k, v: (q @ k.T / 2).softmax(-1) @ v,
        Rowwise(attention, arrange=attention_rows),
        [(3, 4), (5, 4), (5, 2)],
    ),
    "pdist": (
        lambda x: (x[torch.combinations(torch.arange(len(x)))].diff(dim=1) ** 2).sum((1, 2)).sqrt(),
        Rowwise(lambda pair: np.sqrt(((pair[0] - pair[1]) ** 2).sum()), arrange=pairs_of_rows),
        [(4, 3)],
    ),
}


def kinds_found(name, spoil):
    function, oracle, arguments = OPS[name]

    def op(*args):
        return spoil(function(*(x.double() if torch.is_tensor(x) else x for x in args))).float()

    def samples(draw):
        args = (x if isinstance(x, int) else draw.ordinary(x, (-1, 1)) for x in arguments)
        yield Sample("ordinary", tuple(args))

    bounds = Bounds(value=1, gradient=1, second=1)
    spec = OpSpec(
        name=name, op=op, dtypes=[torch.float32], oracle=oracle, samples=samples, bounds=bounds
    )
    report = check(ops=[spec])
    assert all(way.endswith("held to the exact answer") for way in report.cells[0].passes)
    return {finding.kind for finding in report.failures}


@pytest.mark.parametrize("name", OPS)
def test_every_quantity_is_right_and_a_small_error_in_it_is_caught(name):
    assert not kinds_found(name, lambda y: y)
    assert kinds_found(name, lambda y: y * 1.001) == {
        "value",
        "gradient",
        "forward-mode",
        "second-order",
    }


def test_a_result_is_exact_where_float64_cancels():
    x = torch.tensor([2.0**53, 2.0**53 + 2, 2.0**53 + 2], dtype=torch.float64)
    case = Rowwise(variance, "one").bind(Arguments((x, 0), {}), torch.float64, [])
    assert case.expected[VALUE].value.item() == 4 / 3


def test_a_formula_with_too_few_results_is_told_so():
    call = Arguments((torch.ones(2, 3), 1), {})
    with pytest.raises(ValueError, match="a row has 3 results, but its formula 2"):
        Rowwise(lambda x: x[:2]).bind(call, torch.float32, []).expected  # noqa: B018
