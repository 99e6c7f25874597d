"""Backward passes: their strong zeros, and the blocks that hold on autograd's threads."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...refs.compat import nodes
from ...refs.compat.nodes import Kind, Node
from ...refs.idioms import zeros
from ..compat.autograd import next_node_number, node_number, wrap_backward_passes
from ..compat.dispatcher import ThreadState, on_fake_tensors, tracing_context
from ..notices import warn_once
from .scopes import in_force


class _EndedBlocks(threading.local):
    """The nodes that this thread made under strong zeros, for a `backward()` after the block."""

    PATIENCE = 8
    """Looking for them costs a walk of the graph, so it stops after so many passes in vain."""

    def __init__(self) -> None:
        self.spans: collections.deque[range] = collections.deque(maxlen=64)
        self._in_vain = 0

    def remember(self, first_node: int) -> None:
        if span := range(first_node, next_node_number()):
            self.spans.appendleft(span)
            self._in_vain = 0

    def their_nodes(self, roots: Sequence[Node]) -> list[tuple[Node, Kind]]:
        found = [
            (node, kind)
            for node, kind in zeros.walk(roots)
            if any(node_number(node) in span for span in self.spans)
        ]
        self._in_vain = 0 if found else self._in_vain + 1
        if self._in_vain == self.PATIENCE:
            self.spans.clear()
        return found


ended_blocks = _EndedBlocks()

_traced_graph = ThreadState("primrefs.strong_zeros")


@functools.cache
def follow_backward_passes() -> None:
    wrap_backward_passes(_backward)


@contextlib.contextmanager
def traced_with_strong_zeros() -> Iterator[None]:
    """The backward graph that AOTAutograd traces in here gets strong zeros."""
    follow_backward_passes()
    with _traced_graph.holding([tracing_context()]), nodes.noting_strong_zeros():
        yield


def _backward(roots: Sequence[Node], keeps_graph: bool, run: Callable[[], Any]) -> Any:
    handles = [zeros.hook(node, kind) for node, kind in _nodes_to_hook(roots)]
    blocks, outer = in_force.local.get(), in_force.inherited.get()
    if blocks:
        in_force.inherited.set(blocks)
    try:
        return run()
    finally:
        if blocks:
            in_force.inherited.set(outer)
        for handle in filter(None, handles) if keeps_graph else ():
            handle.remove()


def _nodes_to_hook(roots: Sequence[Node]) -> list[tuple[Node, Kind]]:
    context = tracing_context()
    if context is not None or on_fake_tensors():
        # Inductor traces its patterns in mid-compile, and keeps them for stock compiles too.
        is_ours = _traced_graph.get() in ([None], [context])
        return list(zeros.walk(roots)) if is_ours else []

    settings = in_force.on_strong_zeros()
    if settings is None:
        found = ended_blocks.their_nodes(roots) if ended_blocks.spans else []
    else:
        found = list(zeros.walk(roots)) if settings.strong_zeros else []
    by_name = settings is not None and settings.by_name
    if found and nodes.under_compiled_autograd():
        _complain("compiled autograd cannot carry strong zeros.", by_name)
        return []
    for node, kind in found:
        if obstacle := zeros.why_not(node, kind):
            _complain(obstacle, by_name)
    return found


def _complain(obstacle: str, by_name: bool) -> None:
    if by_name:
        raise RuntimeError(f"strong_zeros=True, but {obstacle}")
    warn_once(f"primrefs: {obstacle}")
