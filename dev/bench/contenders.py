"""The ways to run a task that are timed against each other."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from primrefs import decomps
from primrefs.decomps.compat.compilers import run_inductor, sound_caches
from primrefs.decomps.eager import blocks
from primrefs.opinfos.ops import SPECS

from .profiling import torch_decompositions_beyond_inductor, torch_ref
from .work import Task

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Contender:
    name: str
    function: Function
    ours: bool = False
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered outside of the timing, as a program enters it once."""

    @property
    def has_torchs_gradients(self) -> bool:
        return self.name == "aten"


def _compiled(function: Function, **settings: Any) -> Function:
    compiled: Function = torch.compile(function, fullgraph=True, dynamic=False, **settings)
    return compiled


def eager(function: Function) -> Contender:
    return Contender("eager", function)


@contextlib.contextmanager
def _block() -> Iterator[None]:
    try:
        with decomps.use():
            yield
    finally:
        # A block may leave its hooks in the dispatcher, where they would slow stock torch's turn.
        blocks.leave_no_trace()


def in_use(function: Function) -> Contender:
    return Contender("use()", function, ours=True, scope=_block)


def compilers(function: Function, presets: Sequence[str] = ("aten", "stable")) -> list[Contender]:
    """Stock Inductor, and our backend under each preset."""
    ours = functools.partial(_compiled, function, backend="primrefs")
    return [
        Contender("inductor", _compiled(function)),
        *(Contender(name, ours(options={"semantics": name}), True) for name in presets),
    ]


def on_torch_decompositions(function: Function, operands: list[Tensor]) -> list[Contender]:
    """Inductor on `torch._decomp`'s entries, if it does not use them anyway."""
    table = torch_decompositions_beyond_inductor(function, operands)
    fingerprint = f"torch._decomp: {sorted(map(str, table))}"

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        with sound_caches(graph, fingerprint):
            return run_inductor(graph, inputs, table, fingerprint, None, {})

    return [Contender("torch decomps", _compiled(function, backend=backend))] if table else []


def without_our_backend(task: Task, compiled: bool) -> list[Contender]:
    """What a model author pays for a ref or for `use()`, and for torch's own ref."""
    spec = SPECS[task.work.op]
    stock, ref = task.applied(), task.applied(spec.op)
    theirs = torch_ref(spec.aten) if spec.aten else None
    found = [
        eager(stock),
        *([Contender("torch._refs", task.applied(theirs))] if theirs else []),
        Contender("ref", ref, ours=True),
        in_use(stock),
    ]
    if compiled:
        found.append(Contender("inductor", _compiled(stock)))
        found.append(Contender("compiled ref", _compiled(ref), ours=True))
    return found
