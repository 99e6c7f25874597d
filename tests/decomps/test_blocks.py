"""Where a block holds: tasks, generators, checkpoints, and what comes after it."""

import asyncio
import contextlib
import gc
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import gradients, inf, leaf
from torch.autograd import grad as grad_imported_earlier
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from primrefs import decomps, refs
from primrefs.decomps.eager import blocks


def is_stable():
    return torch.full((2,), -inf).softmax(0).tolist() == [0, 0]


def entropy(p):
    return torch.where(p > 0, p * p.log(), 0).sum()


def has_strong_zeros():
    return gradients(entropy, [0.0, 1.0]) == [[0, 1]]


@pytest.mark.parametrize(
    ("settings", "stable", "strong"),
    [
        ({}, True, True),
        ({"semantics": "stable"}, True, True),
        ({"semantics": "aten"}, False, False),
        ({"semantics": refs.ATEN, "strong_zeros": True}, False, True),
        ({"strong_zeros": False}, True, False),
        ({"ops": ["softmax"]}, True, False),
        ({"ops": [], "strong_zeros": True}, False, True),
        ({"exclude": ["softmax"]}, False, True),
        ({"exclude": torch.ops.aten.relu}, True, True),
    ],
    ids=str,
)
def test_arguments(settings, stable, strong):
    with decomps.use(**settings):
        assert (is_stable(), has_strong_zeros()) == (stable, strong)
    assert (is_stable(), has_strong_zeros()) == (False, False)


def test_bad_arguments():
    with pytest.raises(ValueError, match="'stabel'; choose from 'stable', 'aten'"):
        decomps.use("stabel")
    with pytest.raises(ValueError, match="'clump'; choose from"):
        decomps.use(exclude="clump")
    with pytest.raises(TypeError, match="True, False or None, not 'no'"):
        decomps.use(strong_zeros="no")


def test_an_inner_block_changes_only_what_it_names():
    with decomps.use():
        with decomps.use(ops="clamp"):
            assert has_strong_zeros()
        with decomps.use("aten"):
            assert not has_strong_zeros()
        with decomps.suspended():
            assert (is_stable(), has_strong_zeros()) == (False, False)
            with decomps.use(ops="clamp"):
                assert not is_stable()
        assert (is_stable(), has_strong_zeros()) == (True, True)


def test_each_asyncio_task_has_its_own_blocks():
    async def task(block, turns):
        with block:
            seen = [await asyncio.sleep(0) or is_stable() for _ in range(turns)]
        return [*seen, is_stable()]

    async def main():
        shared, stock = decomps.use(), contextlib.nullcontext()
        return await asyncio.gather(task(shared, 1), task(shared, 3), task(stock, 2))

    assert asyncio.run(main()) == [[True, False], [True, True, True, False], [False] * 3]
    assert not is_stable()


def test_a_task_that_outlives_the_block_it_started_in():
    async def child():
        return is_stable(), await asyncio.sleep(0) or is_stable()

    async def main():
        with decomps.use():
            task = asyncio.create_task(child())
            await asyncio.sleep(0)
        with decomps.use(ops="relu"):  # So that the hooks are still there.
            return await task

    with ThreadPoolExecutor(1) as other:
        assert other.submit(asyncio.run, main()).result() == (True, False)


def test_blocks_may_end_out_of_order_or_in_another_thread():
    first, second = decomps.use(ops="relu"), decomps.use()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_stable()
    with ThreadPoolExecutor(1) as other:
        other.submit(second.__exit__, None, None, None).result()
    assert not is_stable()


def test_a_block_can_be_entered_again_and_inside_itself():
    block = decomps.use()
    for _ in range(2):
        with block:
            with decomps.suspended(), block:
                assert is_stable()
            assert is_stable()
        assert not is_stable()


def test_a_block_in_a_loop_stops_installing_and_building(monkeypatch):
    for _ in range(3):
        with decomps.use(exclude=["relu"]):
            pass
    monkeypatch.setattr(blocks._hooks, "_install", None)
    monkeypatch.setattr(blocks, "eager_overrides", None)
    with decomps.use(exclude=["relu"]):
        assert is_stable()


def test_a_block_that_is_never_entered_says_so():
    with pytest.warns(UserWarning, match="never entered") as caught:
        decomps.use()
    assert caught[0].filename == __file__


def test_a_block_that_is_entered_and_dropped_holds():
    decomps.use().__enter__()
    gc.collect()
    try:
        assert is_stable()
    finally:
        blocks.close_scope(blocks.in_force.local.get()[0])


def test_decorated_generators():
    ends = []

    @decomps.use()
    def generator():
        try:
            sent = yield is_stable()
            with decomps.suspended():
                yield sent
                yield is_stable()
            yield is_stable()
        except KeyError:
            return is_stable()
        finally:
            ends.append(is_stable())

    steps = generator()
    assert [next(steps), is_stable(), steps.send(7), *steps] == [True, False, 7, False, True]
    closed, thrown = generator(), generator()
    assert [next(closed), next(thrown), closed.close()] == [True, True, None]
    with pytest.raises(StopIteration, match="True"):
        thrown.throw(KeyError())
    assert (ends, is_stable()) == ([True] * 3, False)


def test_decorated_functions_coroutines_and_async_generators():
    @decomps.use()
    async def coroutine():
        return await asyncio.sleep(0) or is_stable()

    @decomps.use()
    async def generator():
        for _ in range(2):
            yield await asyncio.sleep(0) or is_stable()

    async def main():
        return await coroutine(), [(x, is_stable()) async for x in generator()]

    assert asyncio.run(main()) == (True, [(True, False)] * 2)
    assert (decomps.use()(is_stable)(), is_stable()) == (True, False)


def test_every_way_to_start_a_backward_pass():
    p = leaf([0.0, 1.0])
    with decomps.use():
        assert grad_imported_earlier(entropy(p), p)[0].tolist() == [0, 1]
        edge = torch.autograd.graph.get_gradient_edge(entropy(p))
        assert torch.autograd.grad(edge, p, torch.ones(()))[0].tolist() == [0, 1]
        assert torch.func.vmap(torch.func.grad(entropy))(torch.eye(2)).equal(torch.eye(2))
        assert torch.func.jacrev(torch.func.jacrev(entropy))(p).tolist() == [[0, 0], [0, 1]]
        assert torch.autograd.functional.hessian(entropy, p).tolist() == [[0, 0], [0, 1]]


def test_backward_after_the_block_covers_what_was_made_in_it():
    p, q = leaf([0.0, 1.0]), leaf([0.0, 1.0])
    with decomps.use():
        inside = entropy(p)
    assert not has_strong_zeros()
    (inside / 2 + entropy(q)).backward(retain_graph=True)
    assert p.grad.tolist() == [0, 0.5]
    assert q.grad[0].isnan()
    with decomps.suspended():
        assert torch.autograd.grad(inside, p)[0][0].isnan()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward_inside", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_checkpoint_recomputes_as_it_computed(reentrant, forward_inside, backward_inside):
    def segment(x, w):
        return x.logsumexp(0) + torch.where(x > 0, x * w, 0).sum()

    x, w = leaf([-inf, -inf]), leaf([1.0])
    with decomps.use() if forward_inside else contextlib.nullcontext():
        result = checkpoint(segment, x, w, use_reentrant=reentrant)
    with decomps.use() if backward_inside else contextlib.nullcontext():
        result.backward()
    assert x.grad.tolist() == pytest.approx([0 if forward_inside else math.nan] * 2, nan_ok=True)
    assert (w.grad.item() == 0) == (forward_inside or backward_inside)


@pytest.mark.parametrize("counted", ["forward", "backward"])
@pytest.mark.parametrize("how", ["plain", "selective", "own block"])
def test_a_checkpoint_with_a_dispatch_mode_over_one_pass(counted, how):
    def segment(x):
        return (x**1.7 + 2**x).softmax(0)[0]

    def mode(name):
        return FlopCounterMode(display=False) if name == counted else contextlib.nullcontext()

    x, options = leaf([0.2, 0.5, 0.8]), {"use_reentrant": False}
    (wanted,) = torch.autograd.grad(segment(x), x)
    if how == "selective":
        options["context_fn"] = lambda: create_selective_checkpoint_contexts([])
    with decomps.use():
        pass  # The first block of a process starts to follow checkpoints.
    function = decomps.use()(segment) if how == "own block" else segment
    with contextlib.nullcontext() if how == "own block" else decomps.use():
        with mode("forward"):
            loss = checkpoint(function, x, **options)
        with mode("backward"):
            loss.backward()
    torch.testing.assert_close(x.grad, wanted)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_left_out_from_its_first_call():
    # torch 2.16 has no `torch.jit.script`.
    scripted = torch.jit.CompilationUnit("def f(x):\n    return (x * 2).softmax(0) * 3\n").f
    x = leaf([-inf, -inf])
    with decomps.use(), pytest.warns(UserWarning, match="does not reach TorchScript"):
        assert all(scripted(x).isnan().all() for _ in range(4))
    with warnings.catch_warnings(action="error"):
        scripted(x)


def test_compiled_autograd_warns_and_raises_only_if_asked_by_name():
    from torch._dynamo import compiled_autograd

    def backward(**settings):
        p = leaf([0.5, 1.0])
        loss = entropy(p)
        with decomps.use(**settings), compiled_autograd._enable(lambda graph: graph):
            loss.backward()
        return p.grad[1]

    with pytest.warns(UserWarning, match="compiled autograd cannot carry strong zeros"):
        assert backward() == 1
    with pytest.raises(RuntimeError, match="strong_zeros=True, but compiled autograd"):
        backward(strong_zeros=True)


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"find_unused_parameters": True}])
def test_distributed_data_parallel(options):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.p = torch.nn.Parameter(torch.tensor([0.0, 1.0]))

        def forward(self, scale):
            return entropy(self.p * scale)

    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(Model(), **options)
        with decomps.use():
            for _ in range(2):
                model(torch.ones(1)).backward()
    finally:
        distributed.destroy_process_group()
    assert model.module.p.grad.tolist() == [0, 2]
