"""The target `use`: torch's own functions inside `decomps.use()`, and so the eager fast paths."""

import functools
import warnings
from collections.abc import Callable, Sequence

from torch import Tensor

from .... import decomps
from ....opinfos.oracles.cases import Arguments
from ....opinfos.oracles.expected import VALUE, identical
from ....opinfos.spec import OpSpec
from ....refs.semantics import PRESETS
from ..evaluation import Depth, Outcome, Request, evaluate
from ..judging import Standard
from ..source import Snippet
from .base import Target, Traits, import_op


class Use(Target):
    traits = Traits(
        "use", is_ours=True, standard=Standard.REFERENCE, promises_derivatives=True, is_plain=True
    )

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        return Depth.ALL

    def run(
        self, spec: OpSpec, requests: Sequence[Request], depths: Sequence[Depth], semantics: str
    ) -> Sequence[Outcome | None]:
        return [self.run_one(spec, *pair, semantics) for pair in zip(requests, depths, strict=True)]

    def function(self, spec: OpSpec, request: Request, semantics: str) -> Callable[..., Tensor]:
        return spec.torch_op or functools.partial(spec.op, semantics=PRESETS[semantics])

    def run_one(self, spec: OpSpec, request: Request, depth: Depth, semantics: str) -> Outcome:
        """Each depth runs other code: aten's kernel, the closed form, and the definition."""
        op = self.function(spec, request, semantics)
        # Strong zeros would cover up a NaN that a path should not have made.
        with decomps.use(semantics, ops="all", strong_zeros=False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"primrefs: \w+ met \+inf")
            outcomes = [evaluate(op, request, each) for each in Depth if each <= depth]
        if failed := [outcome for outcome in outcomes if outcome.error is not None]:
            return failed[-1]
        untracked, outcome = outcomes[0], outcomes[min(depth, Depth.GRADIENT)]
        if not identical(untracked.results[VALUE], outcome.results[VALUE], True).all():
            return Outcome(RuntimeError("the value depends on whether a gradient is needed"))
        outcome.results = outcomes[-1].results | outcome.results
        return outcome

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        lines = [
            "from primrefs import decomps",
            f'decomps.enable("{semantics}", ops="all", strong_zeros=False)',
        ]
        if spec.aten is not None:
            return [*lines, snippet.function("run", spec.aten)]
        line, name = import_op(spec)
        return [line, *lines, snippet.function("run", name, f"semantics=refs.{semantics.upper()}")]
