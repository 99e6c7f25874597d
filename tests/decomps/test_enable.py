"""`decomps.enable`: every thread, compiled regions and workers."""

import os
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import gradients, inf, run_python

from primrefs import decomps, refs
from primrefs.refs.compat import probe


def entropy(p):
    return torch.where(p > 0, p * p.log(), 0)


def what_holds():
    stable = torch.full((2,), -inf).softmax(0).tolist() == [0, 0]
    return stable, gradients(entropy, [0.0, 1.0]) == [[0, 1]]


def test_it_holds_for_every_thread_until_it_is_removed():
    with ThreadPoolExecutor(1) as older:
        assert older.submit(what_holds).result() == (False, False)
        handle = decomps.enable()
        try:
            assert older.submit(what_holds).result() == what_holds() == (True, True)
            with decomps.suspended():
                assert what_holds() == (False, False)
                assert older.submit(what_holds).result() == (True, True)
            with decomps.use("aten"):
                assert what_holds() == (False, False)
        finally:
            handle.remove()
        handle.remove()
        assert older.submit(what_holds).result() == what_holds() == (False, False)


def test_several_may_end_in_any_order():
    with decomps.enable(ops="softmax") as first, decomps.enable(ops=[], strong_zeros=True):
        assert what_holds() == (True, True)
        first.remove()
        assert what_holds() == (False, True)


def test_the_probes_of_torchs_conventions_step_out_of_it():
    def slope(clamp):
        return gradients(lambda x: clamp(x, torch.zeros(1)), [0.0])

    stock = slope(torch.clamp_min)
    probe._clamp_gradients.cache_clear()
    with decomps.enable(refs.Semantics(clamp_tie="min_norm" if stock == [[1]] else "input")):
        assert slope(torch.clamp_min) != stock
        assert slope(lambda *xs: refs.clamp_min(*xs, semantics=refs.ATEN)) == stock


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_it_reaches_workers(method):
    # The process is new, as torch 2.11 refuses a backward pass in a fork of one that has run one.
    script = f"""
        import multiprocessing
        from primrefs import decomps
        from test_enable import what_holds

        context = multiprocessing.get_context({method!r})
        with decomps.enable(exclude="softmax"), context.Pool(1) as pool:
            print(*pool.apply_async(what_holds).get(120))
        print("primrefs" in multiprocessing.current_process()._config)
    """
    paths = os.pathsep.join(sys.path)
    done = run_python("-c", textwrap.dedent(script), env={**os.environ, "PYTHONPATH": paths})
    assert done.stdout.split() == ["False", "True", "False"], done.stderr


@pytest.mark.slow
def test_it_reaches_inductor_and_says_what_it_does_not():
    torch.compiler.reset()
    program = torch.compile(lambda p: entropy(p) + (p.detach() - inf).softmax(0))
    p = torch.tensor([0.0, 1.0], requires_grad=True)
    assert program(p).isnan().all()
    with decomps.enable():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(primrefs|decomps)")
            assert program(p).tolist() == [0, 0]
            assert gradients(program, [0.0, 1.0]) == [[0, 1]]
        with decomps.suspended():
            assert program(p).isnan().all()
        with pytest.warns(UserWarning, match="reaches Inductor alone"):
            torch.compile(lambda x: x.softmax(0), backend="aot_eager")(p)
    assert program(p).isnan().all()
