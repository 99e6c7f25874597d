"""Programs that run long, use threads or are interrupted, under `use()`."""

import contextvars
import itertools
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import gradients, inf, leaf

from primrefs import decomps, refs
from primrefs.refs.compat import nodes


def entropy(p):
    return torch.where(p > 0, p * p.log(), 0).sum()


def is_cured():
    is_stable = torch.full((2,), -inf).softmax(0).tolist() == [0, 0]
    return is_stable and gradients(entropy, [0.0, 1.0]) == [[0, 1]]


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_no_count_of_blocks_or_passes_makes_a_graph_lose_its_cure():
    p = leaf([0.0, 1.0])
    with decomps.use():
        loss = entropy(p)
    for _ in range(200):
        with decomps.use():
            p * 2
        assert math.isnan(gradients(entropy, [0.0, 1.0])[0][0])
    loss.backward()
    assert p.grad.tolist() == [0, 1]


def test_a_graph_has_the_cure_of_the_thread_that_made_it():
    p, q = leaf([0.0, 1.0]), leaf([0.0, 1.0])
    stock = in_a_new_thread(lambda: entropy(q))

    def cure_and_differentiate_both():
        with decomps.use():
            loss = entropy(p)
        assert stock.grad_fn._sequence_nr() <= loss.grad_fn._sequence_nr()
        return loss, torch.autograd.grad(stock, q)[0]

    loss, of_stock = in_a_new_thread(cure_and_differentiate_both)
    assert of_stock[0].isnan()
    assert torch.autograd.grad(loss, p)[0].tolist() == [0, 1]


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_penalty_whose_nodes_were_made_outside_the_block(accumulates):
    """As a device's own thread makes them."""
    p = leaf([0.0, 0.5])
    with decomps.use():
        loss = entropy(p)

    def slope():
        if not accumulates:
            return torch.autograd.grad(loss, p, create_graph=True)[0]
        loss.backward(create_graph=True)
        return p.grad

    assert torch.autograd.grad(in_a_new_thread(slope).sum(), p)[0].tolist() == [0, 2]


def test_a_block_in_a_hook_on_a_devices_thread_keeps_the_outer_one():
    """Such a thread has torch's thread state, and none of Python's."""
    seen = []

    @decomps.use(ops="clamp")
    def look():
        seen.append(torch.full((2,), -inf).softmax(0).tolist())

    with decomps.use():
        y = leaf(1.0) * 2
        y.register_hook(lambda gradient: contextvars.Context().run(look))
        y.backward()
    assert seen == [[0, 0]]


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_rollout_looks_at_each_step_alone_and_leaves_no_hook(monkeypatch, create_graph):
    visits, kind_of = [], nodes.kind_of
    monkeypatch.setattr(nodes, "kind_of", lambda c: visits.append(c) or kind_of(c))
    x, v, counts = leaf([0.0, 1.0]), leaf([0.0, 0.1]), []
    with decomps.use():
        for _ in range(30):
            x = x + v * 0.01
            energy = entropy(x) + (v * v).sum()
            v = v - 0.01 * torch.autograd.grad(energy, x, None, True, create_graph)[0]
            counts.append(len(visits))
    assert counts[-1] - counts[-2] == counts[4] - counts[3]
    assert v.isfinite().all()
    assert torch.autograd.grad(entropy(q := leaf([0.0])), q)[0].isnan()


def test_a_pass_that_fails_leaves_no_hook():
    p = leaf([0.0, 1.0])
    loss = entropy(p)
    handle = p.register_hook(lambda gradient: 1 / 0)
    with decomps.use(), pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    handle.remove()
    assert torch.autograd.grad(loss, p)[0][0].isnan()


def interrupted_at(count, program):
    """Whether a `KeyboardInterrupt` came, at this line among those that our code runs."""
    lines = itertools.count()

    def trace(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("primrefs")
        if is_ours and event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        program()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_an_interrupt_at_any_line_leaves_enable_on():
    def step():
        x = leaf([0.0, 1.0], dtype=torch.float64)
        (x.sqrt() + torch.logaddexp(x, x.float()))[1].backward()

    with decomps.enable():
        step()
        for count in itertools.count(step=11):
            if not interrupted_at(count, step):
                break
            assert torch.is_grad_enabled(), count
            assert is_cured(), count
    assert count > 500
    assert not is_cured()


RENAMES = {
    "_execution_engine": """
import types
engine = types.SimpleNamespace(_execution_engine=torch.autograd.Variable._execution_engine)
torch.autograd.graph.Variable = engine
""",
    "run_function": """
from torch.utils.checkpoint import CheckpointFunction as function
code = function.backward.__code__
names = tuple(name.replace("run_function", "segment") for name in code.co_names)
function.backward.__code__ = code.replace(co_names=names)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RENAMES)
def test_a_torch_that_has_renamed_what_we_hook_is_refused(name):
    program = f"import torch\n{RENAMES[name]}\nfrom primrefs import decomps\ndecomps.enable()"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f".{name}, which this part of primrefs needs" in run.stderr.splitlines()[-1]


def test_a_ref_that_meets_no_edge_costs_later_passes_nothing(monkeypatch):
    monkeypatch.setattr("primrefs.refs.zeros.passes.may_meet_us", False)
    monkeypatch.setattr(nodes, "kind_of", None)
    assert gradients(refs.sqrt, [4.0]) == [[0.25]]
