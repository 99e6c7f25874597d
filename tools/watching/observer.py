"""The hook that sees each call of a watched op, and the counts that it keeps."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from ...decomps.compat.dispatcher import Kernel, on_fake_tensors, tracing_context
from ...decomps.overrides import refs_take
from ...opinfos.spec import OpSpec
from ..compat import autograd as internals
from ..errors import one_line
from . import blame, conditions
from .blame import Line
from .report import Gap


class Site(NamedTuple):
    line: Line
    spec: OpSpec
    edge: str


class _Enclosing(threading.local):
    """What the calls that are under way on this thread leave for those nested in them."""

    is_judged = False
    tracked: frozenset[int] | None = None
    """The operands whose gradients the enclosing `torch.func` transforms track."""


class Observer:
    """Counts stay on their devices until the end: two numbers for each line, op and edge."""

    def __init__(self, specs: Mapping[OpOverload, OpSpec]) -> None:
        self.calls = 0
        self.gaps: dict[Gap, None] = {}
        self._specs = specs
        self._process = os.getpid()
        self._enclosing = _Enclosing()
        self._lock = threading.Lock()
        self._counts: dict[tuple[Site, torch.Stream | None], Tensor] = {}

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
            if op not in self._specs or frame is None or blame.is_blameless(frame):
                return stock(*args, **kwargs)
            if on_fake_tensors() or tracing_context() is not None:
                self._note_gap("compiled or exported code", frame)
                return stock(*args, **kwargs)
            tensors = {i: x for i, x in enumerate(args) if isinstance(x, Tensor)}
            tracked = frozenset(i for i, x in tensors.items() if internals.is_tracked(x))
            tracked |= outer or frozenset()
            if any(map(internals.is_transformed, tensors.values())):
                enclosing.is_judged, enclosing.tracked = False, tracked
                return stock(*args, **kwargs)
            return self._judge(self._specs[op], tracked, frame, stock, args, kwargs)
        finally:
            # Under a transform, whatever follows the unwrapped call is its derivative's formula.
            enclosing.is_judged, enclosing.tracked = outer is not None, outer

    def _judge(
        self,
        spec: OpSpec,
        tracked: frozenset[int],
        frame: FrameType,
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
            self._note_gap(f"{spec.name} {obstacle}", frame)
            return result
        line = blame.users_line(frame)
        with self._lock, internals.unobserved():
            self.calls += 1
            for edge, elements in counts.items():
                # Two streams could not add to one tensor without waiting for each other.
                key = Site(line, spec, edge), _stream(elements.device)
                new = torch.stack([elements.sign(), elements])
                self._counts[key] = new + self._counts[key] if key in self._counts else new
        return result

    def _note_gap(self, what: str, frame: FrameType) -> None:
        line = blame.users_line(frame)
        self.gaps[Gap(what=what, file=line.file, line=line.number)] = None

    def totals(self) -> Iterator[tuple[Site, int, int]]:
        """Each edge that was met, with its calls and elements. This waits for the devices."""
        totals: dict[Site, tuple[int, int]] = {}
        with self._lock, internals.unobserved():
            for (site, stream), counts in self._counts.items():
                if stream is not None:
                    stream.synchronize()
                calls, elements = counts.tolist()
                before = totals.get(site, (0, 0))
                totals[site] = before[0] + calls, before[1] + elements
        return ((site, calls, elements) for site, (calls, elements) in totals.items() if calls)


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
