"""Whether the cost of `use()` is linear in the length of a program.

Each work is a particle that slides down a learned potential, and is run at two lengths.
"""

import contextlib
import functools
import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from primrefs import decomps
from primrefs.decomps.eager.blocks import leave_no_trace

from .profiling import peak_bytes
from .timing import BUDGET, seconds
from .trial import WrongResult

LENGTHS = (100, 1000)

Scope = Callable[[], contextlib.AbstractContextManager[Any]]
Rollout = Callable[[Tensor, int, Scope], Tensor]


def _energy(x: Tensor, weight: Tensor) -> Tensor:
    return F.softplus(x * weight).clamp(max=10).logsumexp(0)


def _gradient(x: Tensor, weight: Tensor) -> Tensor:
    return torch.autograd.grad(x.square().sum(), weight)[0]


def steps(weight: Tensor, length: int, scope: Scope) -> Tensor:
    x = torch.ones_like(weight)
    with scope():
        for _ in range(length):
            x = x - _energy(x, weight) / length
        return _gradient(x, weight)


def blocks(weight: Tensor, length: int, scope: Scope) -> Tensor:
    x = torch.ones_like(weight)
    for _ in range(length):
        with scope():
            x = x - _energy(x, weight) / length
    return _gradient(x, weight)


def grad_calls(weight: Tensor, length: int, scope: Scope) -> Tensor:
    x = torch.ones_like(weight, requires_grad=True)
    with scope():
        for _ in range(length):
            (force,) = torch.autograd.grad(_energy(x, weight), x, create_graph=True)
            x = x - force / length
        return _gradient(x, weight)


ROLLOUTS: dict[str, Rollout] = {
    "steps in one block": steps,
    "blocks of one step": blocks,
    "steps that each call autograd.grad()": grad_calls,
}


def _python_bytes(run: Callable[[], object]) -> int:
    """The most that Python objects hold. Hooks and records of nodes show here, and in no tensor."""
    gc.collect()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _figures(run: Callable[[], object], device: str) -> dict[str, float]:
    leave_no_trace()  # Or the hooks of an earlier block would slow stock torch's turn.
    clock = time.process_time if device == "cpu" else time.perf_counter
    times = [seconds(run, device, clock=clock)]
    # A quadratic run takes minutes, and once is enough to show that.
    while len(times) < 5 and sum(times) < BUDGET:
        times.append(seconds(run, device, clock=clock))
    return {
        "ms": min(times) * 1e3,
        "spread_ms": (max(times) - min(times)) * 1e3,
        "peak_bytes": peak_bytes(run, device),
        "python_bytes": _python_bytes(run),
    }


def rows(device: str) -> Iterator[dict[str, Any]]:
    weight = torch.linspace(-1, 1, 64, device=device, requires_grad=True)
    scopes: dict[str, Scope] = {"eager": contextlib.nullcontext, "use()": decomps.use}
    for name, rollout in ROLLOUTS.items():
        stock, ours = (rollout(weight, LENGTHS[0], scope) for scope in scopes.values())
        if not (ours - stock).norm() <= 1e-3 * stock.norm():
            raise WrongResult(f"{name} has other gradients under use() than in stock torch")
        for length in LENGTHS:
            figures = {
                contender: _figures(functools.partial(rollout, weight, length, scope), device)
                for contender, scope in scopes.items()
            }
            yield {"work": name, "length": length, "figures": figures}
