"""The things that can be checked, for those that run one call at a time."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .... import decomps
from ....opinfos.oracles.cases import Arguments
from ....opinfos.spec import OpSpec
from ....refs.compat.missing_api import uses_private_api
from ....refs.semantics import PRESETS
from ..evaluation import Depth, Outcome, Request, evaluate
from ..judging import Standard
from ..source import Snippet

Table = Mapping[Any, Callable[..., Any]]


class Target(ABC):
    name: str
    presets: Sequence[str] = ("aten",)
    """The semantics that it is checked under by default."""
    is_reentrant = True
    """Whether several processes may each load it and run at once."""
    has_strides = True
    """Whether its results have strides at all, to be held to aten's."""

    def standard(self, semantics: str) -> Standard:
        return Standard.EXACT if semantics == "stable" else Standard.BACKEND

    @abstractmethod
    def run(
        self, spec: OpSpec, requests: Sequence[Request], semantics: str
    ) -> list[Outcome | None]:
        """An outcome for each request, or None where the target lacks the op."""

    @abstractmethod
    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        """Lines that define `run`, which takes the call's tensors and does what the target does."""


def takes_semantics(spec: OpSpec) -> bool:
    return inspect.isfunction(spec.op) and "semantics" in inspect.signature(spec.op).parameters


def import_op(spec: OpSpec) -> tuple[str, str]:
    """An import line, and the name that it gives to the op under test."""
    module = getattr(spec.op, "__module__", None) or "torch"
    if module.startswith("primrefs.refs"):
        return "from primrefs import refs", f"refs.{spec.op.__name__}"
    name = getattr(spec.op, "__name__", spec.name)
    return f"from {module} import {name}", name


class Refs(Target):
    name, presets = "refs", ("stable", "aten")

    def standard(self, semantics: str) -> Standard:
        return Standard.REFERENCE

    def run(
        self, spec: OpSpec, requests: Sequence[Request], semantics: str
    ) -> list[Outcome | None]:
        keywords = {"semantics": PRESETS[semantics]} if takes_semantics(spec) else {}
        return [evaluate(functools.partial(spec.op, **keywords), r, Depth.ALL) for r in requests]

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        line, name = import_op(spec)
        keywords = [f"semantics=refs.{semantics.upper()}"] if takes_semantics(spec) else []
        return [line, snippet.function("run", name, *keywords)]


class Aten(Target):
    name = "aten"

    def standard(self, semantics: str) -> Standard:
        return Standard.EXACT if semantics == "stable" else Standard.KERNEL

    def run(
        self, spec: OpSpec, requests: Sequence[Request], semantics: str
    ) -> list[Outcome | None]:
        op = spec.torch_op
        return [None if op is None else evaluate(op, r, Depth(r.differentiable)) for r in requests]

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        return [snippet.function("run", str(spec.aten))]


@uses_private_api
def find_overload(packet: Any, args: Sequence[Any]) -> Any:
    """The functional overload that takes tensors and numbers where `args` has them, or None."""
    for name in packet.overloads():
        overload = getattr(packet, name)
        formal = overload._schema.arguments
        if not torch._C._dispatch_has_kernel(overload.name()) or any(a.is_out for a in formal):
            continue
        if len(args) <= len(formal) and all(
            _accepts(str(argument.type), x) for argument, x in zip(formal, args, strict=False)
        ):
            return overload
    return None


def _accepts(declared: str, x: Any) -> bool:
    if x is None:
        return declared.startswith("Optional")
    if isinstance(x, str) or "str" in declared:
        return isinstance(x, str) and "str" in declared
    return ("Tensor" in declared) == isinstance(x, Tensor)


class TableTarget(Target):
    """A dict from aten overloads to functions. Each is called as a tracer would call it."""

    def __init__(self, name: str, table: Table, loader: Sequence[str]) -> None:
        self.name, self._table, self._loader = name, table, loader

    def table(self, semantics: str) -> Table:
        return self._table

    def loader(self, semantics: str) -> Sequence[str]:
        """Lines that define `table`."""
        return self._loader

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        return Depth.GRADIENT

    def _entry(self, spec: OpSpec, call: Arguments, semantics: str) -> tuple[Any, bool] | None:
        """The overload that the table has for this call, and whether it is a composite's kernel."""
        packet = getattr(torch.ops.aten, spec.aten_name or spec.name, None)
        overload = None if packet is None else find_overload(packet, call.args)
        if overload is None:
            return None
        if overload in self.table(semantics):
            return overload, False
        if spec.kernel is not None and (kernel := spec.kernel(*call.args)[0]) in self.table(
            semantics
        ):
            return kernel, True
        return None

    def run(
        self, spec: OpSpec, requests: Sequence[Request], semantics: str
    ) -> list[Outcome | None]:
        return [self._run_one(spec, request, semantics) for request in requests]

    def _run_one(self, spec: OpSpec, request: Request, semantics: str) -> Outcome | None:
        entry = self._entry(spec, request.call, semantics)
        if entry is None or (request.may_raise and _refused_before_dispatch(entry[0], request)):
            return None
        overload, is_kernel = entry
        decomposition = self.table(semantics)[overload]

        def function(*args: Any) -> Any:
            args = spec.kernel(*args)[1] if is_kernel and spec.kernel else args
            result = decomposition(*as_dispatched(overload, args))
            if result is NotImplemented:
                raise NotImplementedError("the decomposition declines this call")
            return result[0] if len(overload._schema.returns) > 1 else result

        outcome = evaluate(function, request, self.depth(spec, request))
        if outcome.error is not None and not self.is_ours:
            outcome = evaluate(function, request, Depth.VALUE)
        declined = isinstance(outcome.error, NotImplementedError) and not request.may_raise
        return None if declined and not self.is_ours else outcome

    is_ours = False
    """Someone else's entry may lack autograd, or decline a call as not implemented."""

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        entry = self._entry(spec, call, semantics)
        assert entry is not None
        overload, is_kernel = entry
        args = spec.kernel(*call.args)[1] if is_kernel and spec.kernel else call.args
        first = "[0]" if len(overload._schema.returns) > 1 else ""
        function = snippet.function(
            "run", f"table[torch.ops.{overload}]", args=as_dispatched(overload, args)
        )
        return [*self.loader(semantics), function + first]


def as_dispatched(overload: Any, args: Sequence[Any]) -> list[Any]:
    """The arguments as the dispatcher hands them on: a single dim has become a list."""
    return [
        [x] if isinstance(x, int) and str(argument.type) == "List[int]" else x
        for argument, x in zip(overload._schema.arguments, args, strict=False)
    ]


def _refused_before_dispatch(overload: Any, request: Request) -> bool:
    """Whether it is torch's Python layer that refuses this call, so that no entry ever sees it."""
    error = evaluate(overload, request, Depth.VALUE).error
    return error is None or "Expected a value of type" in str(error)


class Decomps(TableTarget):
    presets, is_ours = ("stable", "aten"), True

    def __init__(self) -> None:
        self.name = "decomps"
        self._tables = {name: decomps.table(semantics=preset) for name, preset in PRESETS.items()}

    def standard(self, semantics: str) -> Standard:
        return Standard.REFERENCE

    def table(self, semantics: str) -> Table:
        return self._tables[semantics]

    def loader(self, semantics: str) -> Sequence[str]:
        return [
            "from primrefs import decomps, refs",
            f"table = decomps.table(semantics=refs.{semantics.upper()})",
        ]

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        # The lowered pow promises its gradient at ordinary points only. Every other entry is its
        # ref, whose higher derivatives the target `refs` checks.
        lowered = spec.name == "pow" and request.region != "ordinary"
        return Depth.VALUE if lowered else Depth.GRADIENT
