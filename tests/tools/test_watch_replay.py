"""The replay behind watch's advice: it is faithful, leaves no trace, and spells truly."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import leaf
from torch import nn
from watch_support import watched

from primrefs import decomps, refs
from primrefs.tools import watch
from primrefs.tools.watching.advice import recording, replay
from primrefs.tools.watching.advice.formulas import SAFE
from primrefs.tools.watching.nans import passes

WRITTEN = {"softmax": lambda x: x.softmax(0), "sum": torch.sum, "mean": torch.mean}
WRITTEN |= {name: getattr(torch, name) for name in ("log", "log1p", "exp", "sigmoid", "tanh")}

FAILS_AT = {
    "log(softmax(x))": [0, -200],
    "log(1 - exp(x))": [-1e-9, -1],
    "log(sigmoid(x))": [-200, 1],
    "x * log(x)": [0, 0.5],
    "-x * log(x)": [0, 0.5],
    "y * log(x)": [0, 0.5],
    "exp(x) * x": [-math.inf, -1],
    "x * mask": [math.nan, 1],
    "log(1 - 1 / (1 + exp(x)))": [-30, 1],
    "1 - sigmoid(x)": [30, 1],
}


def program(formula):
    names = WRITTEN | {"torch": torch, "refs": refs, "math": math, "dim": 0}
    return eval(compile(f"lambda x, y, mask: {formula}", __file__, "eval"), names)


def failing(written, mask=torch.bool):
    """A function that computes the formula, and operands at which it is not finite."""
    x = leaf(FAILS_AT.get(written, [200, 199]))
    y = torch.tensor([0.0, 2.0] if "log(x)" in written else [200.0, 201.0])
    formula = f"1 / ({written})" if written == "1 - sigmoid(x)" else written
    return program(formula), (x, y, torch.tensor([0, 1], dtype=mask))


def advice(function, operands):
    return watched(lambda: function(*operands).sum().backward()).births[0]


@pytest.mark.parametrize("written", SAFE)
def test_a_safe_spelling_is_the_same_function_and_is_named_where_the_other_fails(written):
    x = leaf([-0.7, -0.2] if "1 - exp" in written else [0.7, 0.2], dtype=torch.float64)
    operands = x, x.new_tensor([0.4, 2]), x.new_tensor([0, 1])
    one, other = (program(formula)(*operands) for formula in (written, SAFE[written]))
    torch.testing.assert_close(one, other)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (one, other)))

    cause = advice(*failing(written))
    assert cause.replayed
    assert ("torch.compile" in cause.cure) == ("1 - exp" not in written and "tanh" not in written)
    assert f"write {written} as {SAFE[written]}. " in cause.cure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "mask"), [*((written, torch.bool) for written in SAFE), ("x * mask", torch.float32)]
)
def test_the_backend_is_mentioned_where_it_is_a_cure(written, mask):
    function, operands = failing(written, mask)
    torch.compiler.reset()
    backend = decomps.backend(lambda graph, inputs: graph, semantics=refs.STABLE)
    result = torch.compile(function, backend=backend, fullgraph=True)(*operands)
    (gradient,) = torch.autograd.grad(result.sum(), operands[0])
    is_cured = result.isfinite().all() and gradient.isfinite().all()
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()  # Later watches would note the compiled code.
    assert is_cured or "torch.compile" not in advice(function, operands).cure


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.exp() / x.flip(0).exp().sum(),
        lambda x: (2 + x.exp()).log(),
        lambda x: torch.add(torch.ones(()), x.exp(), alpha=2).log(),
        lambda x: x.exp() / x.exp()[:1].sum(),
    ],
)
def test_a_formula_that_only_looks_alike_is_not_rewritten(function):
    assert "same function" not in advice(function, [leaf([200, 199])]).cure


def in_place_on_views(x):
    y = torch.zeros(4, 3)
    y[1:3] = x[:2].T.T * 2
    y.T[0].mul_(x[2, 0])
    with torch.no_grad():
        y[0] += 1
    return y.flatten()[2:].unfold(0, 3, 2) * x.detach()[0]


def spectrum(x):
    z = torch.fft.rfft(x.T).conj() * torch.view_as_complex(x[:, :2].contiguous())[:, None]
    return z.real + z.imag.square()


def gradient_penalty(x):
    (slope,) = torch.autograd.grad((x.T @ x).sin().sum(), x, create_graph=True)
    return slope.square()


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.cross_entropy(F.linear(x, x), torch.tensor([0, 1, 2]))


@pytest.mark.parametrize(
    "function",
    [
        in_place_on_views,
        spectrum,
        gradient_penalty,
        under_autocast,
        lambda x: F.dropout(x) + torch.randn(3),
        lambda x: nn.GRU(3, 3)(x)[0] + nn.LSTM(3, 3)(x)[0],
        lambda x: nn.BatchNorm1d(3)(x).relu_() * x[x > 0].sum(),
        lambda x: nn.TransformerEncoderLayer(3, 1, 4)(x[None])[..., 0],
        lambda x: nn.Conv2d(3, 2, 1)(x.expand(2, 2, 3, 3).permute(0, 3, 1, 2)),
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
        lambda x: torch.utils.checkpoint.checkpoint(lambda y: y.sin() * y, x, use_reentrant=True),
    ],
)
def test_an_unchanged_replay_gives_the_programs_loss_and_gradient(function, monkeypatch):
    steps = []

    def advise(step, faults):
        steps.append(step)
        return [(fault, passes.Cure("")) for fault in faults]

    monkeypatch.setattr(passes, "advise", advise)
    x, spoiler = torch.randn(3, 3, requires_grad=True), leaf(0)
    with watch():
        loss = function(x).float().square().sum() + spoiler.sqrt()
        loss.backward()
    run = steps[0].run(replay.Change())
    torch.testing.assert_close(run.values, [loss])
    found = [g.view(3, 3) for g in run.gradients if g.numel() == 9]
    assert any(torch.allclose(g, x.grad, 1e-4, 1e-5) for g in found)


def test_replays_leave_the_programs_state_and_hooks_alone():
    def train():
        torch.manual_seed(0)
        net, calls = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.RReLU()), []
        data = torch.randn(4, 2)
        y = net(data.mul_(2))
        y.register_hook(calls.append)
        y.log().sum().backward()
        gradients = [p.grad for p in net.parameters()]
        return data, net.state_dict(), gradients, calls, torch.get_rng_state()

    plain = train()
    with watch() as report:
        seen = train()
    assert report.births[0].replayed
    torch.testing.assert_close(seen, plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("trains", [False, True])
def test_old_batches_are_let_go_though_the_program_keeps_a_total(trains, monkeypatch):
    monkeypatch.setattr(recording, "_BUDGET", 1 << 16)
    x, total, batches = leaf([1, 2]), torch.zeros(()), []
    with watch():
        for _ in range(40):
            batch = torch.randn(2)
            batches.append(weakref.ref(batch.untyped_storage()))
            loss = (x * batch).sum()
            if trains:
                loss.backward()
            total += loss.detach()
        gc.collect()
        assert not any(batch() for batch in batches[:25])


def test_a_step_too_large_to_replay_gets_a_hint_and_no_promise(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_HOST_BYTES", 4)
    report = watched(lambda: leaf([0, 1]).sqrt()[1].backward())
    assert [(cause.replayed, cause.gradient) for cause in report.births] == [(False, None)]
    assert "\n  hint " in str(report)
