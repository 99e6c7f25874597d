"""Rules 9 to 11: an overflow and a mean over nothing stay visible, and a seed keeps its samples."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, inf, leaf, nan

from primrefs import decomps, refs

T = torch.tensor
LIMIT = dataclasses.replace(refs.STABLE, overflow="limit")
ROUTES = ["ref", "use", "backend", pytest.param("inductor", marks=pytest.mark.slow)]


class Torch:
    """torch's functions, called as the refs are."""

    def __getattr__(self, name):
        return next(getattr(m, name) for m in (F, torch, torch.linalg) if hasattr(m, name))


def by_route(route, program, semantics=refs.STABLE):
    """`program` takes the module that its ops come from, and then its tensors."""
    if route == "ref":

        class Refs:
            def __getattr__(self, name):
                return lambda *args: getattr(refs, name)(*args, semantics=semantics)

        return lambda *tensors: program(Refs(), *tensors)
    ops = type("Ops", (), {name: getattr(Torch(), name) for name in NAMES})
    if route == "use":
        return decomps.use(semantics)(lambda *tensors: program(ops, *tensors))
    torch.compiler.reset()
    settings = {"backend": "primrefs", "options": {"semantics": semantics}}
    if route == "backend":
        settings = {"backend": decomps.backend(lambda graph, inputs: graph, semantics=semantics)}
    return torch.compile(lambda *tensors: program(ops, *tensors), fullgraph=True, **settings)


LABEL, HALF = T(1), -math.log(2)
# A call on [inf, inf, 0], with its value and gradient, and then both in the limit.
OVERFLOWS = [
    (lambda m, x: m.softmax(x, 0)[0], nan, [nan] * 3, 0.5, [0, 0, 0]),
    (lambda m, x: m.log_softmax(x, 0)[0], nan, [nan] * 3, HALF, [0, 0, 0]),
    (lambda m, x: m.cross_entropy(x, LABEL), nan, [nan] * 3, -HALF, [0, 0, 0]),
    (lambda m, x: m.logsumexp(x, 0), inf, [nan, nan, 0], inf, [0.5, 0.5, 0]),
    (lambda m, x: m.logcumsumexp(x, 0)[2], inf, [nan, nan, 0], inf, [0.5, 0.5, 0]),
    (lambda m, x: m.logcumsumexp(x.flip(0), 0)[0], 0, [0, 0, 1], 0, [0, 0, 1]),
    (lambda m, x: m.logaddexp(x[0], x[1]), inf, [nan, nan, 0], inf, [0.5, 0.5, 0]),
    (lambda m, x: m.logaddexp2(x[0], x[1]), inf, [nan, nan, 0], inf, [0.5, 0.5, 0]),
    (lambda m, x: m.logaddexp(x[1], x[2]), inf, [0, 1, 0], inf, [0, 1, 0]),
    (lambda m, x: m.hypot(-x[1], x[2]), inf, [0, nan, 0], inf, [0, 1, 0]),
    (lambda m, x: m.vector_norm(x), inf, [nan, nan, 0], inf, [0.5, 0.5, 0]),
    (lambda m, x: m.vector_norm(-x, 3), inf, [nan, nan, 0], inf, [0.5, 0.5, 0]),
]
NAMES = "softmax log_softmax cross_entropy logsumexp logcumsumexp logaddexp logaddexp2 hypot"
NAMES = [*NAMES.split(), "vector_norm", "kl_div", "binary_cross_entropy_with_logits"]


@pytest.mark.parametrize("semantics", [refs.STABLE, LIMIT], ids=["default", "limit"])
@pytest.mark.parametrize("route", ROUTES)
def test_an_overflow_is_nan_unless_the_limit_is_asked_for(route, semantics):
    def program(module, *rows):
        return [case[0](module, x) for case, x in zip(OVERFLOWS, rows, strict=True)]

    rows = [leaf([inf, inf, 0]) for _ in OVERFLOWS]
    values = by_route(route, program, semantics)(*rows)
    got = zip(values, torch.autograd.grad(values, rows), strict=True)
    wanted = [case[3:] if semantics is LIMIT else case[1:3] for case in OVERFLOWS]
    wanted = [tuple(T(x).float() for x in pair) for pair in wanted]
    torch.testing.assert_close(list(got), wanted, equal_nan=True)


@pytest.mark.parametrize("route", ROUTES[:3])
def test_a_nan_in_a_scan_shows_in_the_gradient_unless_it_is_dropped(route):
    x = leaf([[1, nan, 2]] * 2)
    result = by_route(route, lambda module, x: module.logcumsumexp(x, 1))(x)
    result.backward(T([[1.0, 0, 1], [1, 0, 0]]))
    assert not x.grad[0].isfinite().all()
    assert x.grad[1].tolist() == [1, 0, 0]


@pytest.mark.parametrize("upstream", [1e-45, -1e-45, 1, 3e38])
def test_no_upstream_is_too_small_to_show_an_overflow(semantics, upstream):
    x = leaf([inf, 0])
    refs.logsumexp(x, 0, semantics=semantics).backward(T(upstream))
    assert_same(x.grad + 0, [nan, 0])


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: F.cross_entropy(x.exp(), LABEL),
        lambda x: x.exp().softmax(0)[0],
        lambda x: (x * 6000).log_softmax(0)[0],
        lambda x: (x * 6000).logsumexp(0),
        lambda x: (x * 6000).logcumsumexp(0)[1],
        lambda x: (x * 6000).norm(),
        lambda x: F.gumbel_softmax(x * 6000)[0],
    ],
)
def test_a_gradient_scaler_skips_the_step(loss):
    weight = leaf([12.0, 12.5])
    optimizer, scaler = torch.optim.SGD([weight], 1), torch.amp.GradScaler("cpu", init_scale=2)
    with decomps.use():
        scaler.scale(loss(weight.half()).float()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([12, 12.5], 1)


@pytest.mark.parametrize(("choice", "mean"), [("nan", nan), ("zero", 0)])
@pytest.mark.parametrize("route", ROUTES[:3])
def test_a_mean_over_nothing_has_no_gradient(route, choice, mean):
    def program(module, x, ignored, empty):
        return [
            module.cross_entropy(x, ignored),
            module.cross_entropy(x, ignored * 0, T([0.0, 1])),
            module.cross_entropy(empty, ignored[:0]),
            module.binary_cross_entropy_with_logits(empty, empty.detach()),
        ]

    x, semantics = leaf([[1, 2]]), dataclasses.replace(refs.STABLE, empty_mean=choice)
    losses = torch.stack(by_route(route, program, semantics)(x, T([-100]), torch.ones(0, 2)))
    assert_same(losses, [mean] * 4)
    assert torch.autograd.grad(losses.sum(), x)[0].tolist() == [[0, 0]]


def test_the_defaults():
    assert (refs.STABLE.overflow, refs.STABLE.empty_mean) == ("nan", "nan")


def noise(dtype):
    """At this rate, many float16 samples round to 0. The last draw shows the generator's state."""
    return [
        torch.empty(64, 32, dtype=dtype).t().exponential_(1e6),
        torch.ops.aten.exponential(torch.empty(2048, dtype=dtype), 1e6),
        torch.distributions.Exponential(torch.ones(9, dtype=dtype)).sample(),
        torch.rand(3),
    ]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("block", [decomps.use, decomps.enable])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_seed_gives_torchs_samples_but_no_zero(dtype, block, mode):
    stock = noise(dtype)
    assert (stock[0] == 0).any() == (dtype == torch.float16)
    torch.manual_seed(0)
    with block(), mode():
        ours = noise(dtype)
    for got, wanted in zip(ours, stock, strict=True):
        assert torch.equal(got, wanted.masked_fill(wanted == 0, 2**-24))


def test_a_generator_and_gumbel_softmax_keep_their_samples():
    def draw():
        torch.manual_seed(0)
        own = torch.empty(5).exponential_(generator=torch.Generator().manual_seed(1))
        return own, F.gumbel_softmax(torch.zeros(50, 8), hard=True).argmax(1)

    torch.testing.assert_close(decomps.use()(draw)(), draw(), rtol=0, atol=0)


def test_a_backend_keeps_torchs_samples(semantics):
    def draw(x):
        return x.clone().exponential_(1e6)

    x = torch.empty(2048, dtype=torch.float16)
    stock = draw(x)
    torch.manual_seed(0)
    backend = decomps.backend(lambda graph, inputs: graph, semantics=semantics)
    ours = torch.compile(draw, backend=backend, fullgraph=True)(x)
    assert torch.equal(ours, stock.masked_fill(stock == 0, 2**-24))
