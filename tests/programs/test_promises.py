"""Rules 7 and 8 of docs/semantics.md, in eager and through both backends."""

import dataclasses
import functools
import math
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, gradients, inf, leaf, nan
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from primrefs import decomps, refs

T = torch.tensor
LOG_2 = math.log(2)


def in_place_on_a_view(x):
    y = x.clone()
    y[1:].mul_(x[:1])
    return y[2]


STRONG_ZEROS = {
    "xlogy": (lambda x: torch.xlogy(x, T([0.0, 2]))[1], [1, 1], [0, LOG_2]),
    "entropy": (lambda p: torch.where(p > 0, p * p.log(), 0), [0, 0.5], [0, 1 - LOG_2]),
    "softplus": (lambda x: torch.where(x > 20, x, x.exp().log1p()), [100], [1]),
    "div": (lambda x: (x / T([2, 0])).masked_fill(T([False, True]), 0), [1, 1], [0.5, 0]),
    "exp": (lambda x: x.exp().clamp(max=1), [95], [0]),
    "log": (lambda x: (-x.log()).nan_to_num(0, 0, 0), [0], [0]),
    "nansum": (lambda x: ((x - T([nan, 1])) ** 2).nansum(), [1, 2], [0, 2]),
    "mse_loss": (lambda x: F.mse_loss(x, T([3, nan]), reduction="none")[0], [1, 1], [-4, 0]),
    "pow": (lambda x: x.pow(-0.5).masked_fill(x == 0, 0), [0], [0]),
    "norm": (lambda x: (x * x).sum().sqrt(), [0, 0], [0, 0]),
    "rmse": (lambda x: F.mse_loss(x, x.detach()).sqrt(), [1, 2], [0, 0]),
    "product": (lambda w: (T([[nan, 1], [2, 3]]) @ w)[1], [1, 1], [2, 3]),
    "a real NaN": (lambda x: x * T([nan, 1]), [1, 1], [nan, 1]),
    "broadcast": (lambda w: (w * T([2, inf, 3]))[::2], [1], [5]),
    "in place": (in_place_on_a_view, [3, inf, 4], [4, 0, 3]),
    "logaddexp": (lambda x: torch.logaddexp(T([nan, 0]), x)[1], [0], [0.5]),
    **{
        f"{name} row": (
            lambda x, name=name: getattr(x, name)(1)[1].flatten()[-1],
            [[nan, 0], [0, 0]],
            [[0, 0], second],
        )
        for name, second in {
            "softmax": [-0.25, 0.25],
            "log_softmax": [-0.5, 0.5],
            "logsumexp": [0.5, 0.5],
            "logcumsumexp": [0.5, 0.5],
        }.items()
    },
}
TIES = {
    "sqrt": (lambda x: x.clamp(min=0).sqrt(), [0, 4], [0, 0.25]),
    "acos": (lambda x: x.clamp(-1, 1).acos(), [1, 0], [0, -1]),
    "finite": (lambda x: x.clamp(0, 1) * T([2, inf, nan, inf]), [0, 1, 0, 0.5], [2, 0, 0, inf]),
    "tensor": (lambda x: x.clamp_min(T([0.0, 1])) * T([-inf, 3]), [0, 1], [0, 3]),
    "overwritten": (lambda x: x.clone().clip_(max=1) * T([inf, inf]), [1, 0], [0, inf]),
    "rounded": (lambda x: x.bfloat16().clamp(max=0.9) * inf, [0.9], [0]),
}
ROWS = STRONG_ZEROS | TIES


def check(rows, compile=lambda program: program):
    """All rows in one program, so that they cost one compile."""
    leaves = [leaf(point) for _, point, _ in rows.values()]
    functions = [function for function, _, _ in rows.values()]
    results = compile(lambda xs: [f(x).sum() for f, x in zip(functions, xs, strict=True)])(leaves)
    torch.autograd.backward(results)
    found = {name: x.grad for name, x in zip(rows, leaves, strict=True)}
    wanted = {name: T(row[2], dtype=torch.float32) for name, row in rows.items()}
    wrong = {n: g for n, g in found.items() if not torch.allclose(g, wanted[n], equal_nan=True)}
    assert wrong == {}


def through(backend, **options):
    torch.compiler.reset()
    return lambda f: torch.compile(f, backend=backend, fullgraph=True, options=options or None)


def any_compiler(**settings):
    return through(decomps.backend(lambda graph, inputs: graph, **settings))


@pytest.mark.parametrize("name", ROWS)
def test_under_use(name):
    with decomps.use():
        check({name: ROWS[name]})


def test_a_zero_upstream_under_aten():
    with decomps.use("aten"):
        check({"xlogy": ROWS["xlogy"]})


def test_ties_with_clamp_alone_and_in_a_checkpoint():
    with decomps.use(ops=["clamp"]):
        check(TIES)
        check(TIES, lambda f: lambda xs: checkpoint(f, xs, use_reentrant=False))
        slopes = torch.func.vmap(torch.func.grad(TIES["sqrt"][0]))(T([0.0, 4]))
        result = TIES["sqrt"][0](x := leaf(0.0))
    assert slopes.tolist() == [0, 0.25]
    assert [torch.autograd.grad(result, x, retain_graph=keep)[0] for keep in (True, False)] == [
        0,
        0,
    ]


def test_no_cure_trips_anomaly_mode():
    free_of_nan = [n for n in ROWS if n not in ("a real NaN", "finite")]
    with decomps.use(), torch.autograd.set_detect_anomaly(True):
        check({name: ROWS[name] for name in free_of_nan})


@pytest.mark.slow
def test_through_any_compiler():
    check(ROWS, any_compiler(semantics=refs.STABLE))
    check(TIES, any_compiler(semantics="stable", ops=["clamp"]))


@pytest.mark.slow
def test_through_inductor():
    check(ROWS, through("primrefs", semantics="stable"))
    check({"sqrt": TIES["sqrt"]}, through("primrefs", semantics="stable", ops=["clamp"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "stable", "strong"),
    [
        ({"semantics": "stable", "exclude": "softmax"}, False, True),
        ({"semantics": "stable", "strong_zeros": False}, True, False),
        ({"semantics": "stable", "ops": "softmax"}, True, False),
        ({"strong_zeros": True}, False, True),
        ({}, False, False),
    ],
    ids=str,
)
def test_the_arguments_of_a_backend(settings, stable, strong):
    function, point, _ = ROWS["log"]
    program = any_compiler(**settings)(lambda p: (function(p), (p - inf).softmax(0).detach()))
    logarithm, weights = program(p := leaf(point))
    assert weights.isfinite().all() == stable
    assert torch.autograd.grad(logarithm.sum(), p)[0].isfinite().all() == strong


@pytest.mark.slow
def test_a_graph_of_ours_joins_the_eager_strong_zeros_around_it():
    program = any_compiler(semantics="stable")(lambda p: p * p.log())
    p = leaf([0.0, 1.0])
    refs.strong_zeros(torch.where(p > 0, program(p) / p, 0).sum()).backward()
    assert p.grad.tolist() == [0, 1]


@pytest.mark.slow
def test_sizes_that_depend_on_data():
    def program(p):
        return ROWS["entropy"][0](p[p < 1].clamp(min=0) * p[1]) + p[p < 1].softmax(0).detach()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        (found,) = gradients(any_compiler(semantics="stable")(program), [0.0, 1.0, 0.5])
    assert found == pytest.approx([0, (1 - LOG_2) / 2, 1 - LOG_2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [torch.sin, lambda y: torch.maximum(y * 1.5, y + 0.6)], ids=["strong zero", "fast path"]
)
def test_inductor_compiles_a_long_chain_of_guards(step):
    """Were they left in one expression, this would not end."""

    def chain(x):
        return functools.reduce(lambda y, _: step(y), range(20), x)

    def program(x, scalar):
        return chain(x).sum() + chain(scalar)

    compiled = through("primrefs", semantics="stable")(program)
    torch.testing.assert_close(*(gradients(f, [1.0, 2.0], 1.0) for f in (compiled, program)))


def triplet_training(steps=20):
    torch.manual_seed(0)
    embed, inputs = torch.nn.Linear(8, 4), torch.randn(12, 8)
    same = torch.arange(12)[:, None] % 3 == torch.arange(12) % 3
    optimizer, losses = torch.optim.SGD(embed.parameters(), lr=0.1), []
    for _ in range(steps):
        products = embed(inputs) @ embed(inputs).T
        squares = products.diag()[:, None] - 2 * products + products.diag()
        distances = squares.clamp(min=0).sqrt()
        farthest, nearest = (distances * same).amax(1), distances.masked_fill(same, inf).amin(1)
        loss = (farthest - nearest + 0.2).relu().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("ops", [None, ["clamp"]], ids=str)
def test_a_triplet_loss_trains(ops):
    with decomps.use(ops=ops):
        losses = triplet_training()
    assert losses[-1] < losses[0] / 2


def test_quantization_aware_training_learns_on_every_release():
    train = runpy.run_path(str(ROOT / "examples" / "quantization_aware_training.py"))["train"]
    with decomps.use(ops="clamp"):
        ours = train(steps=100)
    passes_ties = gradients(lambda x: x.clamp(0, 1), [0.0]) == [[1]]
    assert ours < 0.8
    assert train(steps=100) == pytest.approx(ours) if passes_ties else train(steps=100) > 1.5 * ours


def test_the_two_exceptions_to_no_harm():
    def counts_on_nan(x):
        return (x + -inf).detach().softmax(0).nan_to_num(0.5).log() + x

    def overflows_further_on(x):
        return (x.half() * 1000).clamp(min=0) * 1000

    assert counts_on_nan(torch.zeros(2)).isfinite().all()
    with decomps.use(dataclasses.replace(refs.STABLE, clamp_tie="min_norm")):
        assert gradients(overflows_further_on, [0.0]) == [[0]]  # As from torch 2.14.
    with decomps.use():
        assert counts_on_nan(torch.zeros(2)).tolist() == [-inf, -inf]
        assert gradients(overflows_further_on, [0.0]) == [[inf]]


def test_logcumsumexp_passes_on_a_nan_that_torch_drops():
    def program(x):
        return x.logcumsumexp(0) * nan

    assert gradients(program, [0.0]) == [[0]]
    with decomps.use():
        assert math.isnan(gradients(program, [0.0])[0][0])


class LikeADevice(TorchDispatchMode):
    """Under any mode, values count as costly to read."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags, op
        return op(*args, **kwargs or {})


def test_off_cpu_no_value_is_read():
    with decomps.use(), LikeADevice():
        weights, x = T([inf, 0]).softmax(0), leaf(0.0)
        TIES["sqrt"][0](x).backward()
    assert weights.isnan().all()
    assert x.grad == 0
