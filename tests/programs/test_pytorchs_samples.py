"""PyTorch's own samples of its ops and modules give under `use()` what they give without it.

Every op and module runs a few samples. One that calls an op of ours runs many, and a few again
above 4,096 elements, where the eager fast paths begin.
"""

import copy
import dataclasses
import itertools
import warnings

import pytest
import torch
from support import wide
from torch.utils import _pytree as pytree

from primrefs import decomps, refs
from primrefs.decomps.eager.blocks import observing

pytestmark = pytest.mark.slow

LARGE, FEW = 4096, 3
UNINITIALIZED = ("empty", "new_empty", "resize")

SEMANTICS = {torch.corrcoef: dataclasses.replace(refs.STABLE, clamp_tie=refs.ATEN.clamp_tie)}
"""The correlations of two observations lie on the bounds of a clamp. Their gradient is 0, and by
rule 4 the rounding errors of torch's matrix product pass that clamp, as they do up to torch 2.13.
"""


def is_float(x):
    is_tensor = isinstance(x, torch.Tensor) and x.layout == torch.strided
    return is_tensor and (x.is_floating_point() or x.is_complex())


def differentiate(results, leaves):
    results = [y for y in results if is_float(y) and y.requires_grad]
    if not results or not leaves:
        return [None] * len(leaves)
    seeds = [(torch.arange(y.numel()).cos() + 1.5).view(y.shape).to(y.dtype) for y in results]
    return torch.autograd.grad(results, leaves, seeds, create_graph=True, allow_unused=True)


def orders(function, arguments, dtype=None):
    """The results, the gradients and the second derivatives, until one of them raises."""
    found, own = [], pytree.tree_map_only(torch.Tensor, lambda x: fresh(x, dtype), arguments)
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).to(dtype)
    leaves = [*pytree.tree_leaves(own), *getattr(function, "parameters", list)()]
    leaves = [x for x in leaves if is_float(x) and x.requires_grad]
    torch.default_generator.manual_seed(0)
    try:
        found.append(pytree.tree_leaves(function(*own[0], **own[1])))
        for _ in range(2):
            found.append(differentiate(found[-1], leaves))
    except Exception as error:
        return found, error
    return found, None


def fresh(x, dtype):
    return (
        x.detach()
        .to(dtype if x.dtype == torch.float32 else None, copy=True)
        .requires_grad_(x.requires_grad)
    )


def difference(ours, stock, order):
    if stock is None or ours is None:
        # An optimizer skips a gradient of None. Nothing tells such a second derivative from 0.
        other = stock if ours is None else ours
        is_same = other is None or (
            order == 2 and not other.nan_to_num(0, 0, 0).abs().gt(1e-4).any()
        )
        return (
            None
            if is_same
            else f"None on one side, and not on {'torch' if ours is None else 'ours'}"
        )
    if not is_float(stock):
        return None
    if (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
        return f"{ours.dtype} {ours.shape}, not {stock.dtype} {stock.shape}"
    ours, stock = (x.detach()[stock.isfinite()] for x in (ours, stock))
    largest = stock.abs().max().item() if stock.numel() else 0
    close = torch.isclose(ours, stock, rtol=1e-3, atol=(1e-4, 1e-4, 1e-3)[order] * max(largest, 1))
    return None if close.all() else f"{ours[~close][0]}, not {stock[~close][0]}"


def faults(function, arguments, taken):
    stock, _ = orders(function, arguments)
    block = decomps.use(semantics=SEMANTICS.get(function, refs.STABLE))
    with observing({}, None, lambda op, *call: taken.append(op)), block:
        ours, error = orders(function, arguments)
    if len(ours) < len(stock):
        yield f"order {len(ours)} raises {error!r:.200}"
    if len(stock) == 3 and any(is_float(x) and x.isnan().any() for x in stock[1]):
        del stock[2]  # A gradient of NaN has no derivative.
    for order, pair in enumerate(zip(ours, stock, strict=False)):
        for place, (got, wanted) in enumerate(zip(*pair, strict=True)):
            if found := difference(got, wanted, order):
                # torch's own float32 may be what is inexact.
                wide = orders(function, arguments, torch.float64)[0][order:]
                if not (wide and is_float(got) and is_float(wide[0][place])) or difference(
                    got, wide[0][place].to(got.dtype), order
                ):
                    yield f"order {order}: {found} for {arguments!s:.200}"


def enlarged(arguments):
    """The call with its batch repeated. If torch refuses that, there is nothing to compare."""
    tensors = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    if not tensors or not tensors[0].ndim or not 0 < tensors[0].numel() <= LARGE:
        return None
    first = tensors[0]

    def repeated(x):
        if x.layout != torch.strided or x.shape[:1] != first.shape[:1]:
            return x
        copies = [x.detach()] * (LARGE // first.numel() + 1)
        return torch.cat(copies).requires_grad_(x.requires_grad)

    return pytree.tree_map_only(torch.Tensor, repeated, arguments)


def check(calls, most):
    """Each call is a function and its arguments. Also whether an op of ours was called."""
    calls, taken = iter(calls), []
    done = [*itertools.islice(calls, FEW)]
    found = [fault for call in done for fault in faults(*call, taken)]
    if taken:
        # A layer with weights has many samples that differ in its options alone, and attention
        # over a long sequence is slow.
        has_weights = bool([*getattr(done[0][0], "parameters", list)()])
        done += (rest := [*itertools.islice(calls, 0, most, 10 if has_weights else 1)])
        large = [] if has_weights else [(f, x) for f, given in done if (x := enlarged(given))]
        large = large[:: len(large) // FEW + 1]
        found += [fault for call in rest for fault in faults(*call, taken)]
        found += [f"large, {fault}" for call in large for fault in faults(*call, taken)]
    return found, bool(taken)


def op_calls(op):
    tracked = op.supports_autograd
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=tracked, set_seed=False):
        yield op.op, ((sample.input, *sample.args), sample.kwargs)


def module_calls(info, training):
    for sample in info.module_inputs_func(info, "cpu", torch.float32, True, training):
        made, given = sample.constructor_input, sample.forward_input
        if given is not None and not info.is_lazy:
            module = info.module_cls(*made.args, **made.kwargs).train(training)
            yield module, (given.args, given.kwargs)


def ops():
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.supports_dtype(torch.float32, "cpu") and not op.name.startswith(UNINITIALIZED):
            yield op.full_name, op_calls(op)


def modules():
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            yield info.name, module_calls(info, training)


@pytest.mark.parametrize("most", [FEW, wide(None)], ids=["a few more", "all"])
@pytest.mark.parametrize(("source", "least"), [(ops, 60), (modules, 30)])
def test_use_changes_nothing_that_is_finite(source, least, most):
    failed, reached = {}, 0
    with warnings.catch_warnings(action="ignore"):
        for name, calls in source():
            torch.default_generator.manual_seed(1)
            found, is_ours = check(calls, most)
            reached += is_ours
            failed |= {name: found[:3]} if found else {}
    assert not failed, "\n".join(f"{name}: {found}" for name, found in failed.items())
    assert reached >= least
