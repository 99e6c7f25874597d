"""Targets that run one call at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ....decomps.table.lowering import LOWERINGS
from ....opinfos.oracles.cases import Arguments
from ....opinfos.spec import OpSpec
from ....refs import prims
from ....refs.semantics import PRESETS
from ...compat.overloads import (
    TORCH_TABLE_SOURCE,
    as_dispatched,
    find_overload,
    returns_several,
    torch_table,
)
from ..evaluation import Depth, Outcome, Request, evaluate
from ..judging import Standard
from ..source import Snippet
from .base import Target, Traits, import_op, takes_semantics

Table = Mapping[Any, Callable[..., Any]]


def _own(name: str) -> Traits:
    return Traits(
        name, is_ours=True, standard=Standard.REFERENCE, promises_derivatives=True, is_plain=True
    )


class Refs(Target):
    traits = _own("refs")

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        return Depth.ALL

    def run(
        self, spec: OpSpec, requests: Sequence[Request], depths: Sequence[Depth], semantics: str
    ) -> Sequence[Outcome | None]:
        keywords = {"semantics": PRESETS[semantics]} if takes_semantics(spec) else {}
        op = functools.partial(spec.op, **keywords)
        return [evaluate(op, *pair) for pair in zip(requests, depths, strict=True)]

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        line, name = import_op(spec)
        keywords = [f"semantics=refs.{semantics.upper()}"] if takes_semantics(spec) else []
        return [line, snippet.function("run", name, *keywords)]


class Aten(Target):
    traits = Traits("aten", standard=Standard.KERNEL, promises_derivatives=True, is_plain=True)

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        return Depth(request.differentiable)

    def lacks(self, error: BaseException) -> bool:
        return False

    def run(
        self, spec: OpSpec, requests: Sequence[Request], depths: Sequence[Depth], semantics: str
    ) -> Sequence[Outcome | None]:
        op = spec.torch_op
        return [op and evaluate(op, *pair) for pair in zip(requests, depths, strict=True)]

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        return [snippet.function("run", str(spec.aten))]


class TableTarget(Target):
    """A dict from aten overloads to functions. Each is called as a tracer would call it."""

    def __init__(self, traits: Traits, table: Table, loader: Sequence[str]) -> None:
        self.traits, self._table, self._loader = traits, table, loader

    def table(self, semantics: str) -> Table:
        return self._table

    def loader(self, semantics: str) -> Sequence[str]:
        """Lines that define `table`."""
        return self._loader

    def _entry(self, spec: OpSpec, call: Arguments, semantics: str) -> tuple[Any, bool] | None:
        """The overload that the table has for this call, and whether it is a composite's kernel."""
        packet = getattr(torch.ops.aten, spec.aten_name or spec.name, None)
        overload = (
            None if packet is None else find_overload(packet, () if spec.through else call.args)
        )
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
        self, spec: OpSpec, requests: Sequence[Request], depths: Sequence[Depth], semantics: str
    ) -> Sequence[Outcome | None]:
        pairs = zip(requests, depths, strict=True)
        return [self._run_one(spec, request, depth, semantics) for request, depth in pairs]

    def _run_one(
        self, spec: OpSpec, request: Request, depth: Depth, semantics: str
    ) -> Outcome | None:
        entry = self._entry(spec, request.call, semantics)
        if entry is None or (
            request.may_raise and _refused_before_dispatch(spec, entry[0], request)
        ):
            return None
        overload, is_kernel = entry
        decomposition = self.table(semantics)[overload]

        def function(*args: Any, **kwargs: Any) -> Any:
            args = spec.kernel(*args)[1] if is_kernel and spec.kernel else args
            result = decomposition(*as_dispatched(overload, args), **kwargs)
            if result is NotImplemented:
                raise NotImplementedError("the decomposition declines this call")
            return result[0] if returns_several(overload) else result

        return evaluate(_called_as_torch(spec, function), request, depth)

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        entry = self._entry(spec, call, semantics)
        assert entry is not None
        overload, is_kernel = entry
        if spec.through is not None:
            callee = f"partial(SPECS[{spec.name!r}].through, table[torch.ops.{overload}])"
            imports = ["from functools import partial", "from primrefs.opinfos.ops import SPECS"]
            return [*imports, *self.loader(semantics), snippet.function("run", callee)]
        args = spec.kernel(*call.args)[1] if is_kernel and spec.kernel else call.args
        first = "[0]" if returns_several(overload) else ""
        function = snippet.function(
            "run", f"table[torch.ops.{overload}]", args=as_dispatched(overload, args)
        )
        return [*self.loader(semantics), function + first]


def _called_as_torch(spec: OpSpec, kernel: Callable[..., Any]) -> Callable[..., Any]:
    return kernel if spec.through is None else functools.partial(spec.through, kernel)


def _refused_before_dispatch(spec: OpSpec, overload: Any, request: Request) -> bool:
    """Whether it is torch's Python layer that refuses this call, so that no entry ever sees it."""
    error = evaluate(_called_as_torch(spec, overload), request, Depth.VALUE).error
    return error is None or "Expected a value of type" in str(error)


class TorchDecomps(TableTarget):
    def __init__(self) -> None:
        traits = Traits("torch-decomps", is_plain=True)
        super().__init__(traits, torch_table(), [TORCH_TABLE_SOURCE])

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        # An entry that is written in torch's prims claims no gradient, as they have no autograd.
        tried = self._run_one(spec, request, Depth.GRADIENT, "aten")
        return Depth(tried is None or "backward through prims." not in str(tried.error))


def _needs_a_lowering(spec: OpSpec, request: Request) -> bool:
    met = []

    def note(x: Any, *rest: object) -> Any:
        met.append(x)
        return x

    with prims.lowered(dict.fromkeys(LOWERINGS, note)):
        evaluate(spec.op, request, Depth.VALUE)
    return bool(met)


class Decomps(TableTarget):
    def __init__(self) -> None:
        self.traits = _own("decomps")
        self._tables: dict[object, Table] = {}

    def table(self, semantics: str) -> Table:
        key = semantics, self.profile
        if key not in self._tables:
            self._tables[key] = self.our_table(semantics)
        return self._tables[key]

    def loader(self, semantics: str) -> Sequence[str]:
        return ["from primrefs import decomps, refs", f"table = {self.our_table_source(semantics)}"]

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        # A lowering promises its gradient at ordinary points only. Without one, an entry is its
        # ref, whose higher derivatives the target `refs` checks.
        lowered = request.region != "ordinary" and _needs_a_lowering(spec, request)
        return Depth.VALUE if lowered else Depth.GRADIENT
