"""Each backward pass is a verdict: the births that its loss or its leaves bear have mattered."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.autograd.graph import GradientEdge

from ....decomps.compat.dispatcher import ThreadState
from ....refs.compat.nodes import Gradients, Node
from ...compat import autograd, every_op
from .. import blame
from ..blame import Site
from ..observer import Observer
from ..report import Reached
from . import zeros
from .births import Birth, How
from .calls import Formula
from .ranges import extremes, has_range, non_finite
from .tracer import SITE, Tracer

_MOST_CAUSES = 2
"""A pass that has failed is full of consequences. Only its first causes are worth reading."""


@dataclass
class Verdict:
    birth: Birth
    reached: Reached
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

    def __call__(
        self,
        run: Callable[[], Any],
        roots: Sequence[Tensor | GradientEdge],
        accumulates: bool,
        creates_graph: bool,
    ) -> Any:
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

        losses = [x for x in roots if isinstance(x, Tensor)]
        earlier = self._tracer.marks.latest
        try:
            with self._following(roots, site) as leaves, self._leaves.holding(leaves):
                returned = run()
        except Exception:
            # Anomaly mode raises at the first NaN, before it can reach a leaf.
            self._tracer.guarded(self._judge, site, losses, [], earlier)
            raise
        gradients = [x.grad for x in leaves] if accumulates else returned
        self._tracer.guarded(self._judge, site, losses, gradients)
        self._tracer.step += accumulates or not creates_graph
        return returned

    @contextlib.contextmanager
    def _following(
        self, roots: Sequence[Tensor | GradientEdge], site: Site
    ) -> Iterator[list[Tensor]]:
        """Have each node tell the tracer its upstream gradient. It yields the graph's leaves."""
        thread = self._tracer.thread
        inherited: dict[Node, Tensor | Literal["upstream"]] = {}

        def before(gradients: Gradients) -> None:
            node = autograd.running_node()
            assert node is not None
            upstream = next((x for x in gradients if x is not None), None)
            selected = inherited.pop(node, None)
            selected = upstream if isinstance(selected, str) else selected
            thread.formula = Formula(node, upstream, selected)
            # A mask in one of torch's formulas is itself a convention.
            passed = None if node.metadata[SITE].is_derived else zeros.passes_on(node, selected)
            if passed is not None:
                inherited.update({child: passed for child, _ in node.next_functions})

        leaves, handles = [], []
        for node in _graph(roots):
            if hasattr(node, "variable") and not node.next_functions:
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
        losses: Sequence[Tensor],
        gradients: Gradients,
        since: tuple[Birth, ...] | None = None,
    ) -> None:
        with self._tracer.lock:
            self._tracer.catch_up()
            reached: Reached = "loss"
            births = self._borne_by(losses, site, is_loss=True)
            in_gradients = self._borne_by(gradients, site)
            if since is not None and self._tracer.marks.latest is not since:
                in_gradients = list(self._tracer.marks.latest)
            if not births:
                births, reached = in_gradients, "gradient"
            self._blame(births, reached)
            for birth in (*births, *in_gradients):
                birth.origin.is_judged = True
            is_clean = not births and since is None
            self._saw_clean_pass |= is_clean
            self._observer.end_pass(is_clean)

    def _borne_by(
        self, tensors: Iterable[Tensor | None], site: Site, is_loss: bool = False
    ) -> list[Birth]:
        readable = []
        for x in (x for x in tensors if x is not None):
            if (elements := every_op.elements_of(x)) is None:
                self._observer.note_gap(
                    f"gradients in a batched or wrapped {type(x).__name__}", site
                )
            elif has_range(elements):
                readable.append(elements)
                self._tracer.marks.take(elements)
        births: list[Birth] = []
        for x, values in zip(readable, non_finite([extremes(x) for x in readable]), strict=True):
            if values and not (is_loss and x.numel() > 1 and values == {-math.inf}):
                unseen = Birth(How.UNSEEN, min(values), site, "backward", self._tracer.step)
                births += self._tracer.marks.births_of(x) or [unseen]
        return births

    def _blame(self, births: Sequence[Birth], reached: Reached) -> None:
        # What has spoilt the parameters spoils every later step, in ever new places.
        causes = _causes(
            [b for b in births if b.origin.is_judged and b.origin.how is How.MADE] or births
        )
        for birth in causes:
            verdict = self._verdicts.setdefault(_key(birth), Verdict(birth, reached))
            if _is_overflow(verdict) and not _is_overflow(Verdict(birth, reached)):
                verdict.birth, verdict.reached = birth, reached
            verdict.passes += 1

    def verdicts(self) -> list[Verdict]:
        loose = _causes(self._tracer.loose_ends())
        verdicts = list(self._verdicts.values())
        is_scaled = self._tracer.saw_scaler and self._saw_clean_pass
        skipped = [v for v in verdicts if is_scaled and _is_overflow(v)]
        harmful = [v for v in verdicts if v not in skipped]
        for verdict in skipped:
            verdict.is_harmless = True
        return (harmful or [Verdict(birth, "result") for birth in loose]) + skipped[:1]


def _step_aside(upstream: Gradients) -> None:
    every_op.step_aside()


def _causes(births: Sequence[Birth]) -> list[Birth]:
    """The first few, less the masks and a ref's own steps where anything else is to blame."""
    for is_minor in (
        lambda b: b.origin.how is How.UNSEEN,
        lambda b: b.origin.site.is_ours,
        lambda b: b.may_be_mask,
    ):
        births = [b for b in births if not is_minor(b)] or births
    first: dict[Site, Birth] = {}
    for birth in sorted(births, key=_rank):
        first.setdefault(_key(birth), birth)
    return list(first.values())[:_MOST_CAUSES]


def _rank(birth: Birth) -> tuple[int, ...]:
    """By origin. Of one origin's births, the first use that made it NaN tells the most."""
    origin = birth.origin
    return origin.may_be_mask, origin.order, not birth.is_nan, birth is origin, birth.order


def _key(birth: Birth) -> Site:
    site = (birth if birth.origin.may_be_mask else birth.origin).site
    return Site(site.line, site.library)


def _is_overflow(verdict: Verdict) -> bool:
    """Whether a smaller scale of the loss would have avoided it."""
    origin = verdict.birth.origin
    return verdict.reached == "gradient" and origin.node is not None and origin.fits is not None


def _graph(roots: Sequence[Tensor | GradientEdge]) -> Iterator[Node]:
    edges = [x.grad_fn if isinstance(x, Tensor) else x.node for x in roots]
    pending = [node for node in set(edges) if node is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
