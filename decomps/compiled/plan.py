"""What a compile replaces, above autograd and below it. Every backend of ours traces by a plan."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch._ops import OpOverload
from torch.fx import GraphModule

from ...refs.compat.tracing import is_symbolic
from ...refs.semantics import Semantics
from ..catalog import Overload, select
from ..compat.compilers import sound_caches
from ..compat.dispatcher import Kernel, ThreadState, hooked_while_tracing, tracing_context
from ..compat.graphs import keep_in_backward_graph
from ..eager import blocks as eager
from ..fast import FORMS
from ..fast.form import with_forms
from ..fast.kit import Kit
from ..fast.native_calls import is_native_call
from ..overrides import overrides, refs_take
from ..tables import table_of
from .fingerprint import fingerprint

_in_force = ThreadState("primrefs.plan")


@dataclass(frozen=True)
class Plan:
    semantics: Semantics
    overloads: tuple[Overload, ...]
    kit: type[Kit] = Kit

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.semantics, [str(o.functional) for o in self.overloads])

    def _fast(self, differentiable: bool) -> Semantics:
        return with_forms(self.semantics, forms=FORMS, kit=self.kit, differentiable=differentiable)

    def table(self) -> dict[OpOverload, Kernel]:
        return table_of(self.overloads, self._fast(differentiable=False))

    def _with_own_gradient(self) -> list[Overload]:
        """The overloads whose gradient, under these semantics, is not torch's own formula."""
        if self.semantics._stable:
            return list(self.overloads)
        clamps = [] if self.semantics.clamp_tie == "aten" else select("clamp")
        return [overload for overload in self.overloads if overload in clamps]

    @contextlib.contextmanager
    def tracing(self, graph: GraphModule) -> Iterator[None]:
        """The context for AOTAutograd to trace `graph` in."""
        kernels = overrides(self.overloads, self._fast(differentiable=True))
        own, powers = self._with_own_gradient(), select("pow")
        always = {op for o in own for op in o.variants}
        # torch's formulas for pow raise on a symbolic base or exponent.
        if_symbolic = {op for o in powers for op in o.variants}
        context = tracing_context()

        def hook(
            op: OpOverload, stock: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> Any:
            # Inductor traces its patterns in mid-compile, outside the graph's context, and keeps
            # them for later compiles, stock ones included.
            in_graph = context is None or tracing_context() is context
            if _in_force.get() is not self or not in_graph or is_native_call():
                return stock(*args, **kwargs)
            wanted = op in always or (op in if_symbolic and any(map(is_symbolic, args)))
            if not (wanted and refs_take(args)):
                result = stock(*args, **kwargs)
                keep_in_backward_graph(result)
                return result
            with _in_force.holding(None):
                return kernels[op](*args, **kwargs)

        with (
            sound_caches(graph, self.fingerprint),
            eager.in_force.holding(None),
            _in_force.holding(self),
            hooked_while_tracing(kernels, hook),
        ):
            yield
