"""The replay behind watch's advice: it is faithful, leaves no trace, and its spellings are right."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import leaf
from torch import nn
from watch_support import watched

from primrefs import refs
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
}


def value_of(formula, x):
    y = x.new_tensor([0, 2]) if formula in ("y * log(x)", "refs.xlogy(y, x)") else x.flip(0) + 1
    names = {"x": x, "y": y, "mask": x.new_tensor([0, 1]), "dim": 0, "math": math}
    return eval(
        compile(formula, __file__, "eval"), names | WRITTEN | {"torch": torch, "refs": refs}
    )


@pytest.mark.parametrize("written", SAFE)
def test_a_safe_spelling_is_the_same_function_and_is_named_where_the_other_fails(written):
    x = leaf([-0.7, -0.2] if "1 - exp" in written else [0.7, 0.2], dtype=torch.float64)
    one, other = (value_of(formula, x) for formula in (written, SAFE[written]))
    torch.testing.assert_close(one, other)
    torch.testing.assert_close(*(torch.autograd.grad(y[None].sum(), x) for y in (one, other)))

    x = leaf(FAILS_AT.get(written, [200, 199]))
    use_of = torch.reciprocal if written == "1 - sigmoid(x)" else lambda y: y
    if written == "1 - sigmoid(x)":
        x = leaf([30, 1])
    cause = watched(lambda: use_of(value_of(written, x)).sum().backward()).births[0]
    assert cause.replayed
    assert f"write {written} " in cause.cure
    assert f" as {SAFE[written]}. " in cause.cure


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
    report = watched(lambda: function(leaf([200, 199])).sum().backward())
    assert "same function" not in report.births[0].cure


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
    runs = []

    def advise(step, faults):
        runs.append(step.run(replay.Change()))
        return [(fault, passes.Cure("")) for fault in faults]

    monkeypatch.setattr(passes, "advise", advise)
    x, spoiler = torch.randn(3, 3, requires_grad=True), leaf(0)
    with watch():
        loss = function(x).float().square().sum() + spoiler.sqrt()
        loss.backward()
    (run,) = runs
    torch.testing.assert_close(run.values, [loss])
    assert any(
        g.numel() == 9 and torch.allclose(g, x.grad.flatten(), 1e-4, 1e-5) for g in run.gradients
    )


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
