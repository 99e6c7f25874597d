"""What a function gives for the examples of an op's edge table."""

import torch

from ...opinfos.oracles.cases import Arguments
from ...opinfos.oracles.expected import VALUE
from ...opinfos.spec import OpSpec, build_args
from .evaluation import Depth, Outcome, Request, evaluate
from .source import show


def edge_requests(
    spec: OpSpec, device: str = "cpu", dtype: torch.dtype | None = None
) -> dict[str, Request]:
    """By the edge's name. Their gradients are those of the sum of the result."""
    requests = {}
    for edge in spec.edges:
        if dtype in (None, edge.dtype):
            call = Arguments(build_args(edge.example, edge.dtype, device), {})
            value, gradient = (
                evaluate(spec.torch_op or spec.op, Request("", call), depth).error is None
                for depth in (Depth.VALUE, Depth.GRADIENT)
            )
            requests[edge.name] = Request("edge examples", call, None, not value, gradient)
    return requests


def show_value(outcome: Outcome) -> str:
    return "an error" if outcome.error is not None else show(outcome.results[VALUE])


def show_gradients(outcome: Outcome) -> str | None:
    # Adding 0 drops the sign of a zero, which means nothing in a gradient.
    found = [show(x + 0) for quantity, x in outcome.results.items() if quantity.kind == "gradient"]
    return ", ".join(found) or None
