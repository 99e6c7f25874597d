"""Calling a kernel or a reference, whose tensors may be nested in tuples, lists and dicts."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.interception import leaves, map_tensors

Tensors = dict[str, Tensor]
"""Inputs, results or gradients, by the names that messages give them."""


def named(stem: str, nested: Any) -> Tensors:
    found = {f"{stem} {i}": x for i, x in enumerate(leaves(nested)) if isinstance(x, Tensor)}
    return {stem: nested} if isinstance(nested, Tensor) else found


def call(function: Callable[..., Any], arguments: Sequence[Any], inputs: Tensors) -> Tensors:
    """The function's results, with `inputs` in the places of the tensors among the arguments."""
    tensors = iter(inputs.values())
    return named("result", function(*(map_tensors(lambda _: next(tensors), x) for x in arguments)))


def gradients_of(results: Tensors, upstreams: Tensors, wrt: Tensors) -> Tensors:
    """Those that autograd reaches."""
    live = [name for name in upstreams if results[name].requires_grad]
    if not live or not wrt:
        return {}
    outputs, weights = [results[name] for name in live], [upstreams[name] for name in live]
    found = torch.autograd.grad(outputs, list(wrt.values()), weights, allow_unused=True)
    return {name: x for name, x in zip(wrt, found, strict=True) if x is not None}


def attempt(function: Callable[..., Tensors], *args: Any) -> Tensors:
    """Nothing, if the reference refuses these inputs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*args)
    except Exception:
        return {}


def has_nan(tensors: Tensors) -> bool:
    return any(x.isnan().any() for x in tensors.values())
