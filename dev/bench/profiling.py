"""All that the benchmark needs from torch's private APIs."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primrefs import decomps
from primrefs.refs.compat.missing_api import uses_private_api


@uses_private_api
def torch_decompositions_beyond_inductor(
    function: Callable[..., Tensor], operands: list[Tensor]
) -> dict[Any, Callable[..., Any]]:
    """The entries of torch's table for our ops in `function`, less those that Inductor has."""
    from torch._decomp import decomposition_table
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(function, tracing_mode="fake")(*(x.detach() for x in operands)).graph
    ours, inductors = decomps.table(), select_decomp_table()
    return {
        op: decomposition_table[op]
        for op in (node.target for node in graph.nodes)
        if op in ours and decomposition_table.get(op) not in (None, inductors.get(op))
    }


def torch_ref(name: str) -> Callable[..., Tensor] | None:
    """The counterpart in `torch._refs` of a function such as "torch.special.entr"."""
    module, _, function = name.replace("torch", "torch._refs", 1).rpartition(".")
    return getattr(importlib.import_module(module), function, None)


@uses_private_api
def empty_compile_caches() -> contextlib.AbstractContextManager[None]:
    from torch._inductor.utils import fresh_cache

    return fresh_cache()


@uses_private_api
def peak_bytes(run: Callable[[], object], device: str) -> int:
    """The most memory that tensors made by `run` hold at one time."""
    if torch.device(device).type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    assert profile.kineto_results is not None
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak
