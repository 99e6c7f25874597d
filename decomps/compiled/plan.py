"""What a compile replaces, above autograd and below it. Every backend of ours traces by a plan."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch._ops import OpOverload
from torch.fx import GraphModule

from ...refs import prims
from ...refs.compat.engine import ThreadState
from ...refs.compat.tracing import is_symbolic
from ...refs.core import loss, mixing
from ...refs.core.evaluators import Evaluator
from ...refs.core.rowwise import vectorwise
from ...refs.ops.exponentials import expm1, tanh
from ...refs.semantics import Semantics
from ..choices import Choice
from ..compat.compilers import allowing_retained_graphs, inputs_with_history, sound_caches
from ..compat.dispatcher import Kernel, hooked_while_tracing, tracing_context
from ..compat.graphs import keep_in_backward_graph
from ..eager import functions
from ..eager.layers import ATTENTION, LAYERS, UNFUSED
from ..eager.overrides import overrides, refs_take
from ..eager.passes import traced_for_us
from ..eager.scopes import in_force as blocks
from ..kernels.attention import around_fused
from ..kernels.tuning import Tuning
from ..table.catalog import Overload, select
from ..table.lowering import LOWERINGS
from ..table.lowering.fitted import Fitted
from ..table.profile import Profile
from ..table.tables import table_of
from .fingerprint import fingerprint
from .formulas.rewriting import rewrite_formulas
from .shrinks import SHRINKS
from .traced_paths import Compiled

_in_force = ThreadState("primrefs.plan")


def _is_noise(overload: Overload) -> bool:
    return overload.entry.name == "exponential"


@dataclass(frozen=True)
class Plan:
    choice: Choice
    tuning: type[Tuning] = Tuning
    profile: Profile | None = None

    def _semantics_of(self, overload: Overload) -> Semantics:
        return next((x for o, x in self.choice.exceptions if o is overload), self.choice.semantics)

    @property
    def fingerprint(self) -> str:
        overloads = [(str(o.functional), self._semantics_of(o)) for o in self.choice.overloads]
        settings = self.choice.strong_zeros, self.choice.keeps_attention, self.profile
        return fingerprint(self.choice.semantics, overloads, *settings)

    def _replaced(self) -> list[Overload]:
        kept = select("attention") if self.choice.keeps_attention else []
        return [o for o in self.choice.overloads if o not in kept]

    def _around_attention(self) -> dict[OpOverload, Kernel]:
        """Each takes torch's kernel first."""
        if ATTENTION not in (o.functional for o in self.choice.overloads):
            return {}
        if not self.choice.keeps_attention:
            return {op: lambda _, *args, f=f: f(*args) for op, (f, _) in UNFUSED.items()}
        is_stable = self._semantics_of(select(ATTENTION)[0]).zero_weight == "wins"
        return {ATTENTION: around_fused, **LAYERS} if is_stable else {}

    def table(self) -> dict[OpOverload, Kernel]:
        usual = Compiled(LOWERINGS, tuning=self.tuning, differentiable=False)
        evaluator = Fitted.to(self.profile, below_autograd=True) if self.profile else usual
        # Only a profile says that the compiler may lack torch's own kernel for noise.
        overloads = [o for o in self._replaced() if self.profile or not _is_noise(o)]
        return {
            op: entry
            for o in overloads
            for op, entry in table_of([o], self._semantics_of(o), evaluator).items()
        }

    def _has_own_gradient(self, overload: Overload) -> bool:
        """Whether its gradient, under these semantics, is not torch's own formula."""
        if self.profile and not self.profile.gradients:
            return False
        op = overload.entry.op
        if _is_noise(overload):
            return not self.profile
        if op in (expm1, tanh):
            return True  # torch's formula cancels the result with 1, and magnifies our roundings.
        if op is not None and isinstance(op.signature, vectorwise):
            return True  # torch's formula is 0 / 0 at a tiny norm that aten would round to 0.
        if op is not None and isinstance(op.signature, (loss, mixing)):
            return True  # Autograd would take a composite apart before the table could see it.
        conventions = ("edge_gradients", *(() if op is None else op.signature.conventions))
        return any(getattr(self._semantics_of(overload), name) != "aten" for name in conventions)

    @contextlib.contextmanager
    def tracing(self, graph: GraphModule) -> Iterator[None]:
        """The context for AOTAutograd to trace `graph` in."""
        if self.choice.formulas:
            with blocks.holding(None):
                rewrite_formulas(graph)
        # Autograd must see a primitive whole. The table lowers it afterwards.
        evaluator: Evaluator = Compiled(self.tuning.under_autograd, tuning=self.tuning)
        of_hooks = evaluator
        if self.profile:
            # A closed form's backward runs after its call, where no stand-in is in force.
            differentiable = Fitted.to(self.profile)
            evaluator, of_hooks = Evaluator(), replace(differentiable, lowerings={})
        kernels: dict[OpOverload, Kernel] = {}
        for o in self._replaced():
            kernels |= overrides([o], self._semantics_of(o), of_hooks)
        around = self._around_attention()
        if self.choice.strong_zeros:
            around |= {op: kernel for op, kernel in SHRINKS.items() if op not in kernels}
        always = {op for o in self._replaced() if self._has_own_gradient(o) for op in o.variants}
        # torch's formulas for pow raise on a symbolic base or exponent.
        if_symbolic = {op for o in select("pow") for op in o.variants}
        context = tracing_context()
        bases = always & {functions.VECTOR_NORM, functions.LOGSIGMOID, functions.ABS}
        by_base = {
            o.functional: self._semantics_of(o)
            for o in self.choice.overloads
            if o.functional in bases
        }
        if by_base:
            functions.follow_functions()

        def hook(
            op: OpOverload, stock: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> Any:
            # Inductor traces its patterns in mid-compile, outside the graph's context, and keeps
            # them for later compiles, stock ones included.
            in_graph = context is None or tracing_context() is context
            if _in_force.get() is not self or not in_graph or prims.stock_call() is not None:
                return stock(*args, **kwargs)
            if op in around and refs_take(args):
                return around[op](stock, *args, **kwargs)
            wanted = op in always or (op in if_symbolic and any(map(is_symbolic, args)))
            if not (wanted and refs_take(args)):
                result = stock(*args, **kwargs)
                keep_in_backward_graph(result)
                return result
            result = kernels[op](*args, **kwargs)
            return stock(*args, **kwargs) if result is NotImplemented else result

        joined = inputs_with_history(graph) if self.choice.strong_zeros else []
        with (
            sound_caches(graph, f"{self.fingerprint} {len(joined)}"),
            allowing_retained_graphs(),
            blocks.holding(None),
            _in_force.holding(self),
            functions.traced.holding(by_base),
            evaluator.active(),
            hooked_while_tracing(kernels | around, hook),
            traced_for_us(bool(self.choice.strong_zeros), joined),
        ):
            yield
