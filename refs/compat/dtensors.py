"""The few steps that a DTensor takes differently. Any other tensor passes through.

Over a sharded dimension, logsumexp and the softmaxes make three all-reduces of one number per row
in the forward pass, or four if a gradient is needed, and at most three in the backward pass.
`apply_where` gathers one element of each shard. Noise is drawn at the full size and scattered from
the first process, so shards are independent and replicas agree, whatever the seeds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .tracing import beyond_reverse_mode, require_all


def is_dtensor(x: Tensor) -> bool:
    # The class is slow to import, and absent from builds without torch.distributed.
    return hasattr(x, "placements")


def on_whole_rows(function: Callable[[Tensor, int], Tensor], x: Tensor, dim: int) -> Tensor:
    """`function(x, dim)`, of the same shape. A DTensor is gathered along `dim`, and run locally."""
    if not is_dtensor(x):
        return function(x, dim)
    from torch.distributed.tensor import DTensor, Replicate

    assert isinstance(x, DTensor)
    kept = [p if p.is_shard() and not p.is_shard(dim) else Replicate() for p in x.placements]
    whole = x.redistribute(placements=kept).contiguous()
    assert isinstance(whole, DTensor)
    local = function(whole.to_local(), dim).contiguous()
    return DTensor.from_local(local, x.device_mesh, kept, shape=x.shape, stride=whole.stride())


def maximum_across_devices(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The maximum over `dims`, which are kept with length 1."""
    if is_dtensor(x):
        x = _without_empty_shards(x, dims)
        if x.requires_grad and torch.is_grad_enabled() and not beyond_reverse_mode():
            maximum: Tensor = _SharedMaximum.apply(x, list(dims))  # type: ignore[no-untyped-call]
            return maximum
    return across_devices(torch.amax(x, list(dims), keepdim=True))


class _SharedMaximum(torch.autograd.Function):
    """`amax`, with its ties counted in the forward pass.

    torch counts them in the backward, by a collective that a compiler is free to move. Processes
    with uneven shards then put it in different passes, and wait for each other forever.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int]) -> Tensor:
        maximum = across_devices(torch.amax(x, dims, keepdim=True))
        is_maximum = x == maximum
        ties = across_devices(torch.sum(is_maximum, dims, keepdim=True))
        ctx.save_for_backward(is_maximum, ties)
        # No count is negative, but a result that needs the count holds it in this pass.
        return torch.where(ties < 0, 0, maximum)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        is_maximum, ties = ctx.saved_tensors
        return torch.where(is_maximum, across_devices(gradient) / ties, 0), None


def _without_empty_shards(x: Tensor, dims: Sequence[int]) -> Tensor:
    """`x`, gathered along any of `dims` that leaves a process nothing, as 5 over 4 processes does.

    That process would raise for the maximum of no elements, and the others would wait for it.
    """
    from torch.distributed.tensor import DTensor, Replicate

    assert isinstance(x, DTensor)
    placements = list(x.placements)
    for dim in dims:
        lengths = [x.shape[dim]]
        for axis, placement in enumerate(x.placements):
            if placement.is_shard(dim):
                count = x.device_mesh.size(axis)
                lengths = [part for length in lengths for part in _first_and_last(length, count)]
        if any(length <= 0 for length in lengths):
            placements = [Replicate() if p.is_shard(dim) else p for p in placements]
    return x if tuple(placements) == x.placements else x.redistribute(placements=placements)


def _first_and_last(length: int, count: int) -> tuple[int, int]:
    """The lengths of a full shard, and of what the others leave for the last one."""
    full = (length + count - 1) // count
    return full, length - full * (count - 1)


def across_devices(reduced: Tensor) -> Tensor:
    """Finish a DTensor's reduction now. Left pending, it costs a collective at every use."""
    if not is_dtensor(reduced):
        return reduced
    from torch.distributed.tensor import DTensor, Replicate

    assert isinstance(reduced, DTensor)
    finished = tuple(Replicate() if p.is_partial() else p for p in reduced.placements)
    return reduced if finished == reduced.placements else reduced.redistribute(placements=finished)


def picked_across_devices(x: Tensor, dim: int, index: Tensor, positions: Tensor) -> Tensor:
    """`gather` of one element a row, for a DTensor. Each process offers what its shard holds."""
    from torch.distributed.tensor import DTensor

    in_range = torch.bitwise_and(index >= 0, index < x.shape[dim])
    assert isinstance(in_range, DTensor)
    require_all(in_range.to_local(), "an index is out of bounds")
    return across_devices(torch.sum(torch.where(positions == index, x, 0), [dim], keepdim=True))


def replicated_beside(plain: Tensor, x: Tensor) -> Tensor:
    """A tensor that is the same in every process, made fit to meet `x`."""
    if not is_dtensor(x):
        return plain
    from torch.distributed.tensor import DTensor

    assert isinstance(x, DTensor)
    return DTensor.from_local(plain, x.device_mesh)


def scattered_like(plain: Tensor, x: Tensor) -> Tensor:
    """The first process's `plain`, placed as `x` is.

    Noise drawn shard by shard would repeat under equal seeds, and replicas would differ otherwise.
    """
    if not is_dtensor(x):
        return plain
    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    assert isinstance(x, DTensor)
    placements = [Replicate() if p.is_partial() else p for p in x.placements]
    return distribute_tensor(plain, x.device_mesh, placements)


def pick_by_shard(pick: Callable[[Tensor, Tensor], Tensor], x: Tensor, eligible: Tensor) -> Tensor:
    """`pick(x, eligible)`, one eligible element. Each process offers one of its own shard."""
    if not is_dtensor(eligible):
        return pick(x, eligible)
    from torch.distributed.tensor import DTensor, Shard

    eligible = across_devices(eligible)
    x = x if is_dtensor(x) else replicated_beside(x, eligible)
    assert isinstance(x, DTensor)
    assert isinstance(eligible, DTensor)
    mesh, here = eligible.device_mesh, eligible.to_local()
    offer = pick(x.redistribute(placements=eligible.placements).to_local(), here)
    offers, valid = (
        DTensor.from_local(one.view(1), mesh, [Shard(0)] * mesh.ndim).full_tensor()
        for one in (offer, here.any())
    )
    return replicated_beside(pick(offers, valid), eligible)


def is_partial(x: Tensor) -> bool:
    """Whether each process holds a term of `x`, so that looking at it would cost an all-reduce."""
    return any(placement.is_partial() for placement in getattr(x, "placements", ()))
