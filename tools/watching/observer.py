"""The hook that sees each call of a watched op, and the counts that it keeps."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from ...decomps.compat.dispatcher import Kernel
from ...decomps.eager.overrides import refs_take
from ...opinfos.spec import OpSpec
from ..compat import autograd as internals
from ..compat.every_op import is_tracing
from ..errors import one_line
from . import blame, conditions
from .blame import Site
from .report import Gap

COMPILED = "compiled or exported code"


class Met(NamedTuple):
    site: Site
    spec: OpSpec
    edge: str


class Total(NamedTuple):
    met: Met
    calls: int
    elements: int
    is_cleared: bool
    """A backward pass ran through such a call, and its loss and gradients were finite."""


_Key = tuple[Met, torch.Stream | None]
"""Two streams could not add to one tensor without waiting for each other."""


class _Enclosing(threading.local):
    """What the calls that are under way on this thread leave for those nested in them."""

    is_judged = False
    op: str | None = None
    tracked: frozenset[int] | None = None
    """The operands whose gradients the enclosing `torch.func` transforms track."""


class Observer:
    """Counts stay on their devices until the end: three numbers for each line, op and edge."""

    def __init__(self, specs: Mapping[OpOverload, OpSpec]) -> None:
        self.calls = 0
        self.gaps: dict[Gap, None] = {}
        self.is_traced: Callable[[], bool] = lambda: True
        self._specs = specs
        self._process = os.getpid()
        self._enclosing = _Enclosing()
        self._lock = threading.Lock()
        self._counts: dict[_Key, Tensor] = {}
        self._ran_through: list[dict[_Key, Tensor]] = []

    @property
    def op_under_way(self) -> str | None:
        return self._enclosing.op

    def __call__(
        self, op: OpOverload, stock: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        enclosing = self._enclosing
        is_ours = op in self._specs or op is internals.SAFE_SOFTMAX
        if enclosing.is_judged or not is_ours or os.getpid() != self._process:
            return stock(*args, **kwargs)

        outer = enclosing.tracked
        enclosing.is_judged = True
        try:
            frame = blame.caller()
            if op not in self._specs or (frame is not None and blame.is_blameless(frame)):
                return stock(*args, **kwargs)
            if frame is None:
                if internals.running_node() is None:
                    self.note_gap("the edges of calls from no Python line, as in torch.jit.fork")
                return stock(*args, **kwargs)
            site = blame.site_of(frame, self._specs[op].name)
            if site is None:
                return stock(*args, **kwargs)
            if is_tracing():
                self.note_gap(COMPILED, site)
                return stock(*args, **kwargs)
            if not self.is_traced():
                self.note_gap("NaN in a thread that began before the watch")
            enclosing.op = site.op
            tensors = {i: x for i, x in enumerate(args) if isinstance(x, Tensor)}
            tracked = frozenset(i for i, x in tensors.items() if internals.is_tracked(x))
            tracked |= outer or frozenset()
            if any(map(internals.is_transformed, tensors.values())):
                enclosing.is_judged, enclosing.tracked = False, tracked
                return stock(*args, **kwargs)
            return self._judge(self._specs[op], tracked, site, stock, args, kwargs)
        finally:
            # Under a transform, whatever follows the unwrapped call is its derivative's formula.
            enclosing.is_judged, enclosing.tracked = outer is not None, outer
            enclosing.op = None

    def _judge(
        self,
        spec: OpSpec,
        tracked: frozenset[int],
        site: Site,
        stock: Kernel,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The operands are read before an in-place op destroys them, and count if it succeeds."""
        counts: dict[str, Tensor] = {}
        try:
            with internals.unobserved():
                edges = conditions.edges_that_matter(spec, args, tracked)
                obstacle = _obstacle(args) if edges else None
                if edges and obstacle is None:
                    counts = {e.name: n for e, n in conditions.count_elements(spec, args, edges)}
        except Exception as error:
            # If the arguments are at fault, the program gets torch's own error below.
            obstacle = f"whose check failed with {one_line(error)}"
        result = stock(*args, **kwargs)
        if obstacle is not None:
            self.note_gap(f"{spec.name} {obstacle}", site)
            return result
        met = {(Met(site, spec, edge), _stream(n.device)): n for edge, n in counts.items()}
        with self._lock, internals.unobserved():
            self.calls += 1
            for key, n in met.items():
                self._add(key, n.sign(), n, 0 * n)
            node = result.grad_fn if met and isinstance(result, Tensor) else None
        if node is not None:
            node.register_prehook(lambda gradients: self._ran_through.append(met))
        return result

    def _add(self, key: _Key, calls: Tensor, elements: Tensor, cleared: Tensor) -> None:
        counts = torch.stack([calls, elements, cleared])
        self._counts[key] = counts + self._counts[key] if key in self._counts else counts

    def end_pass(self, is_clean: bool) -> None:
        """A backward pass has ended. If all was finite, the edges on its way did no harm."""
        with self._lock:
            calls, self._ran_through = self._ran_through, []
            for met in calls if is_clean else ():
                for key, n in met.items():
                    self._add(key, 0 * n, 0 * n, n)

    def note_gap(self, what: str, site: Site | None = None) -> None:
        file, line = site.line if site else (None, None)
        self.gaps[Gap(what=what, file=file, line=line)] = None

    def totals(self) -> list[Total]:
        """One for each line, op and edge that was met. This waits for the devices."""
        totals: dict[object, Total] = {}
        with self._lock, internals.unobserved():
            for (met, stream), counts in self._counts.items():
                if stream is not None:
                    stream.synchronize()
                calls, elements, cleared = counts.tolist()
                if calls:
                    key = met.site.line, met.spec, met.edge
                    old = totals.get(key, Total(met, 0, 0, True))
                    is_cleared = old.is_cleared and cleared > 0
                    totals[key] = Total(
                        old.met, old.calls + calls, old.elements + elements, is_cleared
                    )
        return list(totals.values())


def _stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def _obstacle(args: Sequence[Any]) -> str | None:
    """Why the predicates cannot run on these operands."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    for x in tensors:
        if internals.has_own_kernels(x):
            return f"on a {type(x).__name__}"
        if x.is_meta:
            return "on the meta device"
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return "in a CUDA graph"
    return (
        None if refs_take(tensors) else "on a sparse, nested or quantized tensor, or a rare dtype"
    )
