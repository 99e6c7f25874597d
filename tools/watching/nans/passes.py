"""Each backward pass is a verdict: the faults in its loss or its gradients have mattered."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from ....refs.compat.engine import ThreadState
from ....refs.compat.nodes import Gradients
from ...compat import autograd, every_op
from .. import blame
from ..advice.cures import Cure, advise
from ..advice.recording import Op
from ..advice.replay import Replay, apart, backward_pass
from ..blame import Line, Site
from ..observer import Observer
from ..report import Reached
from .calls import Formula
from .faults import Fault, How
from .ranges import extremes, has_range, non_finite
from .tracer import SITE, Tracer

_MOST_CAUSES = 2
"""A pass that has failed is full of consequences. Only its first causes are worth reading."""


@dataclass
class Verdict:
    fault: Fault
    reached: Reached
    cure: Cure
    lines: set[Line]
    """Those of the step that failed."""
    passes: int = 0
    is_harmless: bool = False


class Judge:
    """The hook on backward passes."""

    def __init__(self, tracer: Tracer, observer: Observer) -> None:
        self._tracer, self._observer = tracer, observer
        self._process = os.getpid()
        self._verdicts: dict[Site, Verdict] = {}
        self._saw_clean_pass = False
        self._leaves = ThreadState(f"primrefs.watch.{id(self)}")

    def __call__(self, run: Callable[[], Any], backward: autograd.Pass) -> Any:
        roots, accumulates = backward.roots, backward.accumulates
        if os.getpid() != self._process:
            return run()
        # A reentrant checkpoint runs a pass within a pass. Its leaves are the outer one's.
        if (outer := self._leaves.get()) is not None:
            with self._following(roots, blame.NOWHERE) as leaves:
                outer += leaves if accumulates else []
                return run()
        site = blame.site_of(blame.caller())
        if site is None or site.is_ours:
            return run()

        earlier = self._tracer.marks.latest
        try:
            with self._following(roots, site) as leaves, self._leaves.holding(leaves):
                returned = run()
        except Exception:
            # Anomaly mode raises at the first NaN, before it can reach a leaf.
            self._tracer.guarded(self._judge, site, backward, [], earlier)
            raise
        gradients = [x.grad for x in leaves] if accumulates else returned
        self._tracer.guarded(self._judge, site, backward, gradients)
        if accumulates or not backward.creates_graph:
            self._tracer.step += 1
            self._tracer.is_between_steps = True
            self._tracer.recording.cut()
        return returned

    @contextlib.contextmanager
    def _following(
        self, roots: Sequence[Tensor | GradientEdge], site: Site
    ) -> Iterator[list[Tensor]]:
        """Have each node tell the tracer its upstream gradient. It yields the graph's leaves."""
        thread = self._tracer.thread

        def before(gradients: Gradients) -> None:
            node = autograd.running_node()
            assert node is not None
            thread.formula = Formula(node, next((x for x in gradients if x is not None), None))

        leaves, handles = [], []
        for node in autograd.nodes_behind(roots):
            if autograd.is_leaf(node):
                leaves.append(node.variable)
                continue
            found = self._tracer.site_of(node)
            node.metadata[SITE] = site if found is blame.NOWHERE else found
            handles.append(node.register_prehook(before))
            if node.name() in every_op.WHOLE_NODES:
                handles.append(node.register_prehook(_step_aside))
                handles.append(node.register_hook(self._follow_whole))
        try:
            yield leaves
        finally:
            thread.formula = None
            for handle in handles:
                handle.remove()

    def _follow_whole(self, gradients: Gradients, upstream: Gradients) -> None:
        node = autograd.running_node()
        assert node is not None
        operands = (*upstream, *autograd.saved_by(node).values())
        self._tracer.follow_whole(every_op.WHOLE_NODES[node.name()], operands, gradients)

    def _judge(
        self,
        site: Site,
        backward: autograd.Pass,
        gradients: Gradients,
        since: tuple[Fault, ...] | None = None,
    ) -> None:
        with self._tracer.lock:
            self._tracer.catch_up()
            reached: Reached = "loss"
            losses = [x for x in backward.roots if isinstance(x, Tensor)]
            faults = self._faults_in(losses, site, is_loss=True)
            in_gradients = self._faults_in(gradients, site)
            if since is not None and self._tracer.marks.latest is not since:
                in_gradients = list(self._tracer.marks.latest)
            if not faults:
                faults, reached = in_gradients, "gradient"
            last = None
            if faults or backward.creates_graph:
                args = (backward.roots, backward.seeds, backward.inputs)
                results = [] if backward.accumulates else gradients
                last = self._tracer.record(backward_pass, site, args, {}, results)
        self._blame(faults, reached, last)  # It waits for a thread, so it must not hold the lock.
        for fault in (*faults, *in_gradients):
            fault.origin.is_judged = True
        is_clean = not faults and since is None
        self._saw_clean_pass |= is_clean
        self._observer.end_pass(is_clean)

    def _faults_in(
        self, tensors: Iterable[Tensor | None], site: Site, is_loss: bool = False
    ) -> list[Fault]:
        readable = []
        for x in (x for x in tensors if x is not None):
            if (elements := every_op.elements_of(x)) is None:
                self._observer.note_gap(
                    f"gradients in a batched or wrapped {type(x).__name__}", site
                )
            elif has_range(elements):
                readable.append(elements)
                self._tracer.marks.take(elements)
        faults: list[Fault] = []
        step = self._tracer.step
        for x, values in zip(readable, non_finite([extremes(x) for x in readable]), strict=True):
            if values and not (is_loss and x.numel() > 1 and values == {-math.inf}):
                unseen = Fault(How.UNSEEN, min(values), site, "backward", step, "backward")
                faults += self._tracer.marks.faults_of(x) or [unseen]
        return faults

    def _blame(self, faults: Sequence[Fault], reached: Reached, last: Op | None) -> None:
        # What has spoilt the parameters spoils every later step, in ever new places.
        old = [f for f in faults if f.origin.is_judged and f.origin.how is How.MADE]
        causes = _causes([f for f in old if _key(f) in self._verdicts] or old or faults)
        # A failure replaces an overflow at its line, which a GradScaler may have dealt with.
        new = [
            fault
            for fault in causes
            if (known := self._verdicts.get(_key(fault))) is None
            or _is_overflow(known.fault, known.reached) > _is_overflow(fault, reached)
        ]
        self._verdicts.update(zip(map(_key, new), _verdicts(new, reached, last), strict=True))
        for fault in causes:
            self._verdicts[_key(fault)].passes += 1

    def verdicts(self) -> list[Verdict]:
        # Advice may have traced two faults back to one.
        verdicts = list({_key(v.fault): v for v in self._verdicts.values()}.values())
        is_scaled = self._tracer.saw_scaler and self._saw_clean_pass
        for verdict in verdicts:
            verdict.is_harmless = is_scaled and _is_overflow(verdict.fault, verdict.reached)
        harmful = [v for v in verdicts if not v.is_harmless]
        loose = {} if harmful else self._tracer.loose_ends()
        for fault in _causes(list(loose)):
            harmful += _verdicts([fault], "result", loose[fault])
        return harmful + [v for v in verdicts if v.is_harmless][:1]


def _verdicts(faults: list[Fault], reached: Reached, last: Op | None) -> list[Verdict]:
    replay = (
        Replay(last) if last and faults and all(f.origin.is_replayable for f in faults) else None
    )
    lines = {op.site.line for op in replay.ops} if replay else set()
    advice = apart(lambda: advise(replay, faults)) if faults else []
    return [Verdict(fault, reached, cure, lines) for fault, cure in advice]


def _step_aside(upstream: Gradients) -> None:
    every_op.step_aside()


def _causes(faults: Sequence[Fault]) -> list[Fault]:
    """The first few, less the masks and a ref's own steps where anything else is to blame."""
    for is_minor in (
        lambda b: b.origin.how is How.UNSEEN,
        lambda b: b.origin.site.is_ours,
        lambda b: b.may_be_mask,
    ):
        faults = [b for b in faults if not is_minor(b)] or faults
    first: dict[Site, Fault] = {}
    for fault in sorted(faults, key=_rank):
        first.setdefault(_key(fault), fault)
    return list(first.values())[:_MOST_CAUSES]


def _rank(fault: Fault) -> tuple[int, ...]:
    """By origin. Of one origin's faults, the first use that made it NaN tells the most."""
    origin = fault.origin
    return origin.may_be_mask, origin.order, not fault.is_nan, fault is origin, fault.order


def _key(fault: Fault) -> Site:
    site = (fault if fault.origin.may_be_mask else fault.origin).site
    return Site(site.line, site.library)


def _is_overflow(fault: Fault, reached: Reached) -> bool:
    """Whether a smaller scale of the loss would have avoided it."""
    return reached == "gradient" and fault.origin.node is not None and fault.origin.fits is not None
