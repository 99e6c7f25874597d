"""The hook on every op: it notes where the call was made, and tests the result.

On an accelerator, reading a result waits for the device. So results are read once for each backward
pass, 1,024 ops or 256 MB, and where a new NaN or infinity appears. Only the CPU has tested this.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ....decomps.compat.autograd import is_capturing
from ....decomps.compat.dispatcher import Kernel
from ....refs.compat.missing_api import MissingTorchAPI
from ....refs.compat.nodes import Node
from ...compat import autograd, every_op
from ...errors import one_line
from .. import blame
from ..blame import NodeSites, Site
from ..observer import Observer
from .births import Birth
from .calls import Call, Formula
from .marks import Marks
from .ranges import extremes, has_range, is_plainly_finite, is_read_at_once, non_finite

_BATCH_CALLS, _BATCH_BYTES = 1024, 1 << 28

SITE = "primrefs.site"
"""The key of a node's site in its metadata, once a backward pass has looked it up."""

_OPTIMIZERS = f"{autograd.TORCH}optim{os.sep}"


class _Thread(threading.local):
    formula: Formula | None = None
    sites: NodeSites | None = None


class Tracer:
    def __init__(self, observer: Observer) -> None:
        self.step = 1
        self.thread = _Thread()
        self.saw_scaler = False
        self.marks = Marks()
        self.lock = threading.RLock()
        self._observer = observer
        self._process = os.getpid()
        self._node_sites = deque[NodeSites](maxlen=8)
        self._waiting: list[tuple[Call, list[Tensor], list[Tensor]]] = []
        self._waiting_bytes = 0

    def __call__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if os.getpid() != self._process:
            return op(*args, **kwargs)
        call = self.guarded(self._prepare, op, args, kwargs)
        result = op(*args, **kwargs)
        if call is not None:
            self.guarded(self._follow, call, result)
        return result

    def run_whole(
        self, op: OpOverload, stock: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The hook on `WHOLE_OPS`. With a gradient to record, torch takes one way in any case."""
        if op not in every_op.WHOLE_OPS or autograd.is_tracked(args[0]) or every_op.is_tracing():
            return stock(*args, **kwargs)
        modes = every_op.step_aside()
        try:
            result = stock(*args, **kwargs)
        finally:
            every_op.step_back(modes)
        if modes:
            self.follow_whole(op, args, result)
        return result

    def follow_whole(self, op: OpOverload, args: tuple[Any, ...], result: Any) -> None:
        if call := self.guarded(self._prepare, op, args, {}):
            self.guarded(self._follow, call, result)

    def guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """Our own work, which the program must neither see nor suffer from."""
        try:
            return autograd.call_unobserved(work, *args)
        except MissingTorchAPI:
            raise
        except Exception as error:
            self._observer.note_gap(f"an op whose check failed with {one_line(error)}")
            return None

    def _prepare(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        schema, thread = every_op.schema(op), self.thread
        if thread.sites is None:
            thread.sites = NodeSites()
            self._node_sites.appendleft(thread.sites)
        if schema.is_view and not thread.sites.is_behind():
            return None
        frame, node = blame.caller(), autograd.running_node()
        site, forward = blame.site_of(frame, self._observer.op_under_way), None
        formula = thread.formula if thread.formula and thread.formula.node is node else None
        if node is not None:
            formula = formula or Formula(node, None, None)
            if site is None:
                site = self.site_of(node)
                if thread.sites.is_behind():
                    thread.sites.catch_up(blame.derived(site, autograd.op_of(node)))
            elif torch.is_grad_enabled():
                formula = None  # A checkpoint repeats its forward pass.
            else:
                forward = self.site_of(node)
        elif frame is None:
            site = blame.NOWHERE
        thread.sites.catch_up(site)
        self.saw_scaler |= op is every_op.SCALERS_CHECK
        if site is None or schema.is_view or every_op.may_be_in_flight(op, args, kwargs):
            return None

        read = [x for key, x in (*enumerate(args), *kwargs.items()) if key not in schema.ignores]
        operands = [x for x in every_op.tensors_in(read) if every_op.is_dense(x)]
        loss = self._observer.loss_under_way
        call = Call(op, args, kwargs, operands, operands, site, self.step, formula, forward, loss)
        written = call.written() if schema.writes else []
        if self._is_routine(call, written):
            return None
        if ids := set(map(id, written)):
            call.before = [_copy(x) if id(x) in ids else x for x in operands]
        return call

    def _is_routine(self, call: Call, written: list[Tensor]) -> bool:
        """An optimizer's work on its own state is half of a step, and ends up in the parameters."""
        library = call.site.library
        return (
            library is not None
            and library.file.startswith(_OPTIMIZERS)
            and not any(x.requires_grad for x in written)
            and not any(x.itemsize < 4 or x in self.marks for x in (*call.operands, *written))
        )

    def site_of(self, node: Node) -> Site:
        """Where the forward pass made `node`: most likely in this thread."""
        found = (sites.of(node) for sites in (self.thread.sites, *self._node_sites) if sites)
        return node.metadata.get(SITE) or next(filter(None, found), blame.NOWHERE)

    def _follow(self, call: Call, result: Any) -> None:
        results = list({id(x): x for x in every_op.tensors_in([result, call.written()])}.values())
        results = [x for x in results if has_range(x)]
        with self.lock:
            if every_op.schema(call.op).leaves_unset:
                for x in results:
                    self.marks.leave_unset(call, x)
            elif not self._waiting and all(map(is_plainly_finite, results)):
                self.marks.move(call, [(x, set()) for x in results])
            else:
                self._waiting.append((call, results, [extremes(x) for x in results]))
                self._waiting_bytes += sum(x.nbytes for x in (*results, *call.operands))
                is_alone = len(self._waiting) == 1
                if (
                    (is_alone and is_read_at_once(results[0]))
                    or len(self._waiting) >= _BATCH_CALLS
                    or self._waiting_bytes >= _BATCH_BYTES
                ):
                    self.catch_up()

    def catch_up(self) -> None:
        """Read what has waited, and move the marks along."""
        if is_capturing():
            return
        with self.lock:
            waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
            values = iter(non_finite([ends for *_, ranges in waiting for ends in ranges]))
            for call, results, _ in waiting:
                self.marks.move(call, [(x, next(values)) for x in results])

    def loose_ends(self) -> tuple[Birth, ...]:
        with self.lock:
            self.guarded(self.catch_up)
            return self.marks.loose_ends()


def _copy(x: Tensor) -> Tensor | None:
    """What an op is about to overwrite, if it is small, or in float16, which often overflows."""
    return x.clone() if x.numel() <= 1 << 20 or x.dtype is torch.float16 else None
