"""`torch.compile(model, backend="primrefs")`, which torch finds through an entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from ..choices import Choice, choose, semantics_named
from ..compat.compilers import inductor_option_names, run_inductor
from .plan import Plan
from .scan_kernels import define_kernels
from .tuning import InductorSteps


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Inductor on our ops. Four options are the arguments of `use`, and all else is Inductor's."""
    options = dict(options or {})
    choice = choose(
        semantics_named(options.pop("semantics", "aten")),
        options.pop("ops", None),
        options.pop("exclude", ()),
        options.pop("strong_zeros", None),
    )
    known = inductor_option_names()
    for name in options:
        if str(name).replace("-", "_") not in known:
            raise ValueError(
                f"unknown option {name!r}; choose from semantics, ops, exclude, strong_zeros, "
                f"or Inductor's {', '.join(known)}"
            )
    return compile_chosen(choice, graph, inputs, mode, options)


def compile_chosen(
    choice: Choice,
    graph: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: dict[str, Any],
) -> Any:
    define_kernels()
    plan = Plan.of(choice, InductorSteps)
    with plan.tracing(graph):
        return run_inductor(graph, inputs, plan.table(), plan.fingerprint, mode, options)
