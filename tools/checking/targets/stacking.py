"""Joining samples end to end, so that a compiler builds one kernel for several."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ....opinfos.oracles.cases import Arguments
from ....opinfos.oracles.pointwise import Pointwise
from ....opinfos.oracles.rowwise import Rowwise
from ....opinfos.spec import OpSpec
from ..evaluation import Outcome, Request, cotangent


def stacking_key(spec: OpSpec, request: Request) -> Hashable | None:
    """Equal for requests that can be joined along their first dimension, and None for the rest."""
    args = request.call.args
    tensors = [x for x in args if isinstance(x, Tensor)]
    if request.may_raise or request.alone or request.call.kwargs:
        return None
    first = tensors[0]
    if isinstance(spec.oracle, Rowwise):
        stacks = spec.oracle.arrange is None and first.ndim == 2 and args[1] in (-1, 1)
    else:
        stacks = isinstance(spec.oracle, Pointwise) and first.ndim == 1
    if not stacks or not all(x.shape == first.shape and x.is_contiguous() for x in tensors):
        return None
    # Joined samples have one tail between them, so in one dtype each length keeps its own.
    if first.numel() == 0 or (request.region == "vector lengths" and first.dtype == torch.float32):
        return None
    form = repr([x.dtype if isinstance(x, Tensor) else x for x in args])
    return form, first.shape[1:], request.differentiable


def stack(requests: Sequence[Request]) -> Request:
    if len(requests) == 1:
        return requests[0]
    columns = zip(*(request.call.args for request in requests), strict=True)
    args = tuple(torch.cat(xs) if isinstance(xs[0], Tensor) else xs[0] for xs in columns)
    return replace(requests[0], call=Arguments(args, {}), case=None)


def _lengths(requests: Sequence[Request]) -> list[int]:
    return [len(next(x for x in r.call.args if isinstance(x, Tensor))) for r in requests]


def stacked_cotangent(requests: Sequence[Request], result: Tensor) -> Tensor:
    if len(requests) == 1:
        return cotangent(requests[0], result)
    parts = result.detach().split(_lengths(requests))
    return torch.cat([cotangent(*pair) for pair in zip(requests, parts, strict=True)])


def unstack(requests: Sequence[Request], outcome: Outcome) -> list[Outcome]:
    """Raises if a result has the wrong length, so that the requests are tried apart."""
    if len(requests) == 1:
        return [outcome]
    parts = {quantity: x.split(_lengths(requests)) for quantity, x in outcome.results.items()}
    return [
        replace(outcome, results={quantity: xs[n] for quantity, xs in parts.items()})
        for n in range(len(requests))
    ]
