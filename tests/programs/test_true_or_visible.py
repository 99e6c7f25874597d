"""Where torch gives NaN, we give the derivative or stay NaN, and never another number."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from support import gradients, inf, leaf, nan, off_cpu
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from primrefs import decomps, refs

T = torch.tensor
LOG_2 = math.log(2)
BANDED = T([[True, True], [False, True]])


def share(x):
    w = x.exp()
    return w[0] / w.sum()


def chain(logits):
    """The probability 1 - p of being in the second state after one move, as a logarithm."""
    moves = logits.masked_fill(~BANDED, -inf).softmax(1).log()
    return (T([0.0, -inf])[:, None] + moves).logsumexp(0)[1] + moves[1].logsumexp(0)


def padded_rows(w):
    hidden = F.linear(T([[nan, 1.0], [2, 3]]), w.expand(5, 2)).tanh()
    return F.linear(hidden * 0.2, torch.ones(6, 5))[1].mean()


def ignored_label(w):
    return F.cross_entropy(T([[nan], [1.0]]) @ w[None], T([-100, 0]))


def entropy(logits):
    """The least float stands in for -inf, and overflows in the backward pass."""
    logits = logits.masked_fill(T([False, True, False]), -inf)
    return (logits.log_softmax(0).clamp(min=torch.finfo().min) * logits.softmax(0)).sum() * -4


def biased_attention(p):
    ones = p.new_ones(2, 1)
    return F.scaled_dot_product_attention(ones[:1], ones, p.new_tensor([[1], [0]]), p.log()[None])


VISIBLE = {
    "a mixture": (lambda p: (p.log() + T([0.9, 0.1]).log()).logsumexp(0), [0, 1], [nan, 1]),
    "sqrt squared": (lambda x: x.sqrt() ** 2, [0, 4], [nan, 1]),
    "a power squared": (lambda x: (x**0.5).square(), [0, 4], [nan, 1]),
    "acos squared": (lambda x: x.acos() ** 2, [1, 0], [nan, -math.pi]),
    "resistors": (lambda r: 1 / (1 / r).sum(), [0, 1], [nan, 0]),
    "by powers": (lambda r: (r**-1).sum() ** -1, [0, 1], [nan, 0]),
    "an overflow": (share, [88, 89], [0, nan]),
    "an overflowed power": (lambda x: (10**x).log().reciprocal(), [50], [nan]),
    "a rounded angle": (lambda x: x.acos().cos() + x.asin().sin(), [-1, 0], [nan, 2]),
    "relu at 0": (lambda x: x.sqrt().relu() ** 2 + x.log().exp().relu(), [0, 1], [nan, 2]),
    "a tie": (lambda x: torch.minimum(x.sqrt(), x), [0, 0.25], [nan, 1]),
    "a tie with itself": (lambda x: x.clamp_min(x).log().exp(), [0, 2], [nan, 1]),
    "a row of -inf": (lambda p: p.log().logsumexp(0).exp(), [0, 0], [nan, nan]),
    "softplus of -inf": (lambda x: F.softplus(x.log()), [0, 1], [nan, 0.5]),
    "xlogy": (lambda x: torch.xlogy(T(1.0), x).exp(), [0, 2], [nan, 1]),
    "cancelling": (lambda x: (y := x.log()).exp() + (y - y.detach())[1], [0, 1], [nan, 3]),
    "a factor with a gradient": (lambda x: x[0].sqrt() * x[1].sqrt(), [0, 0], [nan, nan]),
    "a bias of log(0)": (biased_attention, [0, 1], [nan, 0]),
    "a corner of hardsigmoid": (lambda x: F.hardsigmoid(x.sqrt() - 3) ** 2, [0], [nan]),
    "a corner of softshrink": (lambda x: F.softshrink(-x.sqrt() - 0.5) ** 2, [0, 4], [nan, 1]),
    "a corner of hardshrink": (lambda x: F.hardshrink(x.sqrt(), 0.0) ** 2, [0, 4], [nan, 1]),
    "a corner of relu6": (lambda x: F.relu6(x.sqrt()) ** 2, [0, 4], [nan, 1]),
    "a corner of hardtanh": (lambda x: (F.hardtanh(x.sqrt() - 1) + 1) ** 2, [0, 1], [nan, 1]),
    "a margin of 0": (lambda x: (x.sqrt() - 0).relu() ** 2, [0, 4], [nan, 1]),
    "a hinge on its corner": (lambda x: (x.sqrt().exp() - 1).relu_() ** 2, [0], [nan]),
    "a corner in a view": (lambda x: (x.sqrt() * 2).view(2, 1).relu_() ** 2, [0, 4], [nan, 4]),
    "a ref on its corner": (lambda x: refs.relu(x.sqrt()) ** 2, [0, 4], [nan, 1]),
    "a Hill curve": (lambda p: 1 / (1 + (-p.log()).exp()), [0, 1], [nan, 0.25]),
    "an overflow undone": (lambda x: (-(x.exp() ** 0.01)).exp(), [89], [nan]),
    "an underflow": (lambda x: x.exp().log().reciprocal(), [-110], [nan]),
}
EXACT = {
    "entropy": (lambda p: torch.where(p > 0, p * p.log(), 0), [0, 1], [0, 1]),
    "a clamp": (lambda x: x.exp().clamp(max=1), [95], [0]),
    "a relu": (
        lambda x: (x.log() + 1).relu() + (5 - (95 - 95 * x).exp()).relu()[0],
        [0, 1],
        [0, 1],
    ),
    "a hinge": (lambda x: (x.sqrt() - 1).relu() + (2 - x**-2).relu(), [0, 4], [0, 0.28125]),
    "a scaled hinge": (lambda x: (2 * (x.sqrt() - 1).view(2, 1)).relu_(), [0, 4], [0, 0.5]),
    "a hinge beside its corner": (lambda x: (x.sqrt() - 1).relu(), [0, 1, 4], [0, 0, 0.25]),
    "a hinge in a view": (lambda x: (x.sqrt() - 1).view(2, 1).relu_(), [0, 4], [0, 0.25]),
    "a ramp": (lambda x: F.relu6(x.sqrt() - 1), [0, 4], [0, 0.25]),
    "a dead zone": (lambda x: F.softshrink(x.sqrt()) + F.hardshrink(x.sqrt()), [0, 4], [0, 0.5]),
    "pooling": (lambda x: F.adaptive_max_pool1d(x.log()[None], 1), [0, 2], [0, 0.5]),
    "a constant factor": (lambda x: x.sqrt() * T([0, 1]), [0, 4], [0, 0.25]),
    "a constant factor before": (lambda x: (x * T([0, 1])).log().exp(), [3, 4], [0, 1]),
    "a squared length": (lambda x: (x * x).sum().sqrt() ** 2, [0, 0], [0, 0]),
    "a chain": (chain, [[0, 0], [0, 0]], [[-0.5, 0.5], [0, 0]]),
    "rule 3": (lambda x: x.sqrt(), [0, 4], [0, 0.25]),
    "a temperature": (lambda t: (T([0, 1, -inf]) * t).log_softmax(0)[1], [0.5], [0.37754]),
    "a Gaussian of no width": (lambda s: (-((1 / s) ** 2)).exp(), [0], [0]),
    "amax": (lambda x: x.log().amax(0), [0, 2], [0, 0.5]),
    "a weight of 0": (lambda p: F.kl_div(p.log(), T([0.0, 1]), reduction="sum"), [0, 1], [0, -1]),
    "padded rows": (padded_rows, [0, 0], [2, 3]),
    "an ignored label": (ignored_label, [0, 0], [-0.5, 0.5]),
}
ROWS = VISIBLE | EXACT


def assert_rows(rows, differentiate):
    found = {name: differentiate(f, leaf(x)) for name, (f, x, _) in rows.items()}
    wanted = {name: T(row[2], dtype=torch.float32) for name, row in rows.items()}
    assert {n: g for n, g in found.items() if not g.allclose(wanted[n], equal_nan=True)} == {}


def by_backward(function, x):
    function(x).sum().backward()
    return x.grad


def after_the_block(function, x):
    with decomps.use():
        loss = function(x).sum()
    return torch.autograd.grad(loss, x)[0]


def checkpointed(reentrant):
    return lambda function, x: by_backward(
        lambda x: checkpoint(function, x, use_reentrant=reentrant), x
    )


WAYS = {
    "backward": (contextlib.nullcontext, by_backward),
    "off CPU": (off_cpu, by_backward),
    "counting FLOPs": (lambda: FlopCounterMode(display=False), by_backward),
    "torch.func": (contextlib.nullcontext, lambda f, x: torch.func.grad(lambda x: f(x).sum())(x)),
    "a checkpoint": (contextlib.nullcontext, checkpointed(False)),
    "a reentrant one": (contextlib.nullcontext, checkpointed(True)),
    "offloading": (torch.autograd.graph.save_on_cpu, by_backward),
}


@pytest.mark.parametrize("way", WAYS)
def test_under_use(way):
    context, differentiate = WAYS[way]
    with decomps.use(), context():
        assert_rows(ROWS, differentiate)


def test_after_the_block_and_under_enable():
    assert_rows(ROWS, after_the_block)
    with decomps.enable():
        assert_rows(ROWS, by_backward)


def test_torch_fails_each_of_them():
    healthy = [n for n, (f, x, _) in ROWS.items() if by_backward(f, leaf(x)).isfinite().all()]
    assert healthy == []


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["primrefs", "any"])
def test_compiled(backend):
    """All rows in one graph. The pass over formulas may find what eager code cannot."""
    # The graph is the same for every compiler, and Inductor is slow.
    few = ("sqrt squared", "resistors", "entropy", "a squared length", "a chain", "padded rows")
    rows = {name: ROWS[name] for name in few} if backend == "primrefs" else ROWS
    if backend == "any":
        backend = decomps.backend(lambda graph, inputs: graph)
    functions, leaves = [f for f, _, _ in rows.values()], [leaf(x) for _, x, _ in rows.values()]
    torch.compiler.reset()
    program = torch.compile(
        lambda xs: sum(f(x).sum() for f, x in zip(functions, xs, strict=True)),
        backend=backend,
        fullgraph=True,
    )
    with decomps.use():
        program(leaves).backward()
    for (name, (function, point, wanted)), x in zip(rows.items(), leaves, strict=True):
        wanted, is_open = T(wanted, dtype=torch.float32), x.grad.isnan()
        if name in VISIBLE:
            # Just beside the edge, in float64, torch has the derivative.
            beside = leaf(point, dtype=torch.float64).detach()
            beside = (beside - beside.sign() * 1e-13 + (beside == 0) * 1e-13).requires_grad_()
            wanted = by_backward(function, beside).float().where(~is_open, nan)
        assert x.grad.allclose(wanted, rtol=1e-3, atol=1e-5, equal_nan=True), (name, x.grad)


@pytest.mark.slow
def test_the_edge_of_a_compiled_graph_tells_the_zeros_apart():
    torch.compiler.reset()
    backend = decomps.backend(lambda graph, inputs: graph, semantics="stable")
    both = torch.compile(lambda x: (x.sqrt(), x.log()), backend=backend)
    assert math.isnan(gradients(lambda x: both(x)[0] ** 2, [0.0, 4.0])[0][0])
    assert math.isnan(gradients(lambda x: both(x)[1].exp(), [0.0, 4.0])[0][0])
    assert gradients(lambda x: -both(x)[1][1], [0.0, 4.0]) == [[0, -0.25]]
    assert gradients(lambda x: both(x)[0], [0.0, 4.0]) == [[0, 0.25]]


@pytest.mark.slow
def test_a_mask_in_a_compiled_graph_reaches_the_code_before_it():
    torch.compiler.reset()
    last = torch.compile(lambda y: y[0].exp() + y[2], backend="primrefs")
    with decomps.use():
        (found,) = gradients(lambda x: last(x.log()), [0.0, 0.0, 4.0])
    assert found == pytest.approx([nan, 0, 0.25], nan_ok=True)


def test_a_pass_that_starts_from_another_passs_gradient():
    p = leaf([0.0, 1.0])
    with decomps.use():
        first = p.log()
        second = first.detach().requires_grad_()
        second.logsumexp(0).backward()
        assert torch.autograd.grad(first, p, second.grad, retain_graph=True)[0][0].isnan()
        assert torch.autograd.grad(first, p, T([0.0, 1.0]))[0].tolist() == [0, 1]


MIXERS = {
    "amax": lambda x: x.amax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "sqrt": lambda x: x.sqrt(),
    "a vector": lambda x: x @ x[0],
    "det": lambda x: x.det(),
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_vectorized_jacobian_through_a_checkpoint(name):
    def jacobian():
        function = lambda x: checkpoint(MIXERS[name], x, use_reentrant=False)  # noqa: E731
        return torch.autograd.functional.jacobian(function, T([[1.0, 2], [4, 3]]), vectorize=True)

    torch.testing.assert_close(decomps.use()(jacobian)(), jacobian())


def test_a_constant_zero_masks_the_second_derivative_too():
    with decomps.use():
        for masked in (lambda y: y * T([0.0, 1]), lambda y: T([[0.0, 1]]) @ y):
            found = torch.autograd.functional.hessian(
                lambda x, f=masked: f(x.sqrt()).sum(), T([0.0, 1])
            )
            assert found.tolist() == [[0, 0], [0, -0.25]]


def test_eager_code_cures_what_overflows_on_the_way_to_0():
    """A compiled graph would pay for these at every step."""
    slope = 1 / (2 + 2 * math.cosh(1))
    rows = {
        "a sigmoid": (lambda x: (1 / (1 + (-x).exp())) ** 2, [-120, 0], [0, 0.25]),
        "a swish": (lambda x: x / (1 + (-x).exp()), [-120, 0], [0, 0.5]),
        "two terms": (lambda x: 2 / (x.exp() + (-x).exp()), [100, -100, 0], [0, 0, 0]),
        "a huge dividend": (lambda x: x[0].exp() / (1 + x[1].exp()), [88, 89], [0, nan]),
        "float16": (lambda x: 6e4 / (1 + x.half().exp().float()), [11.2], [nan]),
        "a scaled entropy": (entropy, [1, 5, 0], [-4 * slope, 0, 4 * slope]),
    }
    with decomps.use():
        assert_rows(rows, by_backward)


@pytest.mark.parametrize("length", [1, 5000])
def test_the_corner_of_relu6_is_no_mask(length):
    with decomps.use():
        assert by_backward(lambda x: F.relu6(x.sqrt()) ** 2, leaf([0] * length)).isnan().all()
        upper = by_backward(lambda x: (F.relu6(6 - x.sqrt()) - 6) ** 2, leaf([0] * length))
        assert upper.isnan().all()
        assert not by_backward(lambda x: F.relu6(x.sqrt() - 1), leaf([0] * length)).any()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shrink", [F.softshrink, F.hardshrink])
def test_a_compiled_shrink_keeps_torchs_values_and_gradients(shrink, dtype):
    points = [-inf, -2, -0.3, -0.1, -0.0, 0, 0.1, 0.3, 2, inf, nan]
    found = []
    for backend in ("aot_eager", decomps.backend(lambda graph, inputs: graph, semantics="stable")):
        torch.compiler.reset()
        x = leaf(points, dtype=dtype)
        y = torch.compile(lambda x: shrink(x, 0.3), backend=backend)(x)
        y.sum().backward()
        found.append((y.detach(), y[:-1].signbit(), x.grad))
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


def test_both_parts_of_an_unknown_complex_gradient_are_nan():
    with decomps.use():
        found = by_backward(lambda x: (torch.view_as_complex(x).sqrt() ** 2).real, leaf([0, 0]))
    assert found.isnan().all()


def test_a_ref_by_itself():
    for root in (refs.sqrt, lambda x: refs.pow(x, 0.5), lambda x: refs.acos(1 - x)):
        assert math.isnan(gradients(lambda x, f=root: f(x) ** 2, [0.0])[0][0])
        assert gradients(root, [0.0]) == gradients(lambda x, f=root: f(x) * 0, [0.0]) == [[0]]
    with decomps.use(ops="sqrt"):
        assert math.isnan(gradients(lambda x: x.sqrt() ** 2, [0.0])[0][0])


def test_strong_zeros_by_themselves():
    rows = {n: ROWS[n] for n in ("a mixture", "sqrt squared", "entropy", "a squared length")}
    assert_rows(rows, lambda f, x: by_backward(lambda x: refs.strong_zeros(f(x)), x))


def test_a_gradient_scaler_skips_the_step_of_an_overflow():
    x = torch.nn.Parameter(T([12.0, 1.0]))
    optimizer, scaler = torch.optim.SGD([x], lr=1), torch.amp.GradScaler("cpu", init_scale=2)
    with decomps.use():
        scaler.scale((1 + x.half().exp()).log().sum()).backward()
    scaler.step(optimizer)
    assert x.tolist() == [12, 1]


def test_a_doubt_shows_on_the_way_and_in_the_second_derivative():
    x = leaf([0.0, 0.0])
    with decomps.use():
        squares = x * x
        squares.retain_grad()
        (squares.sum().sqrt() ** 2).backward()
        hessian = torch.autograd.functional.hessian(ROWS["a squared length"][0], x)
    assert (squares.grad.isnan().all(), x.grad.tolist()) == (True, [0, 0])
    assert hessian.diag().isnan().all()


def test_marks_pass_through_what_only_hands_a_gradient_on():
    module = torch.nn.Identity()
    module.register_full_backward_hook(lambda *gradients: None)
    middles = [module, refs.zero_nan_grad, lambda y: checkpoint(torch.neg, y, use_reentrant=True)]
    with decomps.use():
        for middle in middles:
            x = leaf([0.0, 2.0])
            middle(x.log())[1].abs().backward()
            assert x.grad.tolist() == [0, 0.5]


def test_a_gradient_that_a_hook_adds_to_a_dropped_row_counts():
    w = leaf([1.0])
    with decomps.use(), off_cpu():
        y = T([[2.0], [3.0], [nan]]) @ w
        y.register_hook(lambda gradient: gradient + T([0, 1, 0]))
        y[0].backward()
    assert w.grad.tolist() == [5]
