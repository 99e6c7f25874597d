"""`torch.compile(model, backend="primrefs")`, which torch finds through an entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ...refs.semantics import PRESETS, Semantics
from ..catalog import select
from ..compat.compilers import inductor_option_names, run_inductor
from .plan import Plan
from .tuning import steps_for


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Inductor on our ops. `options["semantics"]` is ours, and all else is Inductor's."""
    options = dict(options or {})
    plan = Plan(_semantics(options.pop("semantics", "aten")), tuple(select()), steps_for(graph))
    known = inductor_option_names()
    for name in options:
        if str(name).replace("-", "_") not in known:
            raise ValueError(
                f"unknown option {name!r}; choose from semantics, or Inductor's {', '.join(known)}"
            )
    with plan.tracing(graph):
        return run_inductor(graph, inputs, plan.table(), plan.fingerprint, mode, options)


def _semantics(choice: object) -> Semantics:
    if isinstance(choice, Semantics):
        return choice
    if isinstance(choice, str) and choice in PRESETS:
        return PRESETS[choice]
    names = ", ".join(map(repr, PRESETS))
    raise ValueError(f"unknown semantics {choice!r}; choose from {names} or a refs.Semantics")
