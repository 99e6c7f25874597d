"""Where a result goes: its strides, `out=`, or back into the input."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.tracing import holds, is_view, known, larger
from .arguments import require_tensor
from .promotion import kind


def contiguous(result: Tensor) -> Tensor:
    return result if _is_row_major(result) else result.clone(memory_format=torch.contiguous_format)


def strided_like(result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """`result` with the strides that an elementwise aten kernel gives for these operands.

    A formula's last step follows its own operands, which are masks and partial results.
    """
    shaped = [x for x in operands if x.ndim > 0]
    if result.ndim < 2:
        return result
    if all(_is_row_major(x) and _has_shape(x, result.shape) for x in [*shaped, result]):
        return result
    order = _dim_order(result.shape, shaped)
    physical = result.permute(order)
    if _is_row_major(physical):
        return result
    restored = contiguous(physical).permute([order.index(dim) for dim in range(result.ndim)])
    return unviewed(restored)


def unviewed(view: Tensor) -> Tensor:
    """A copy with the same strides. autograd restricts in-place writes to a result that is a view.

    Below autograd, where a table's entries run, nothing counts as a view.
    """
    return view.clone() if torch.compiler.is_dynamo_compiling() or is_view(view) else view


def _has_shape(x: Tensor, shape: Sequence[int]) -> bool:
    return x.ndim == len(shape) and all(known(a == b) for a, b in zip(x.shape, shape, strict=True))


def _dim_order(shape: Sequence[int], operands: Sequence[Tensor]) -> list[int]:
    """The order of aten's kernels, outermost first.

    `expand` cannot stand for their broadcasting: it gives a stride to a new dimension of size 1,
    which then has a say in the order.
    """

    def varies(x: Tensor, dim: int) -> bool:
        if -dim > x.ndim or holds(x.stride(dim) == 0):
            return False
        return holds(shape[dim] == 1) or not holds(x.shape[dim] == 1)

    def is_outside(a: int, b: int) -> bool | None:
        """By the first operand that varies along both. Dimensions count from the end."""
        for x in operands:
            if varies(x, a) and varies(x, b):
                if holds(x.stride(a) < x.stride(b)):
                    return False
                if holds(x.stride(a) > x.stride(b)) or holds(shape[a] > shape[b]):
                    return True
        return None

    inner_first = [-1 - n for n in range(len(shape))]
    for start in range(1, len(shape)):
        moving = start
        for other in range(start - 1, -1, -1):
            swaps = is_outside(inner_first[other], inner_first[moving])
            if swaps:
                inner_first[other], inner_first[moving] = inner_first[moving], inner_first[other]
                moving = other
            elif swaps is not None:
                break
    return [len(shape) + dim for dim in reversed(inner_first)]


def _is_row_major(x: Tensor) -> bool:
    """`is_contiguous`, but False wherever deciding would put a guard on a symbolic size."""
    expected = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if not (known(size == 1) or known(stride == expected)):
            return False
        expected = expected * larger(size, 1) if not known(size >= 1) else expected * size
    return True


def write_out(name: str, result: Tensor, out: Tensor | None, exact_dtype: bool = False) -> Tensor:
    """Deliver `result` through `out=`, if one was given. Every check comes before the write."""
    if out is None:
        return result
    require_tensor(name, out)
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad"
        )
    if exact_dtype and out.dtype != result.dtype:
        raise RuntimeError(f"{name}(): out has dtype {out.dtype}, but expected {result.dtype}")
    _require_destination(name, result, out)
    if out.shape != result.shape:
        if out.numel() != 0:
            warnings.warn(
                f"{name}(): An output with one or more elements was resized since it had shape "
                f"{list(out.shape)}, which does not match the result's {list(result.shape)}",
                stacklevel=4,
            )
        out.resize_(result.shape)
        if out.stride() != result.stride():
            out.as_strided_(result.shape, result.stride())
    return out.copy_(result)


def kept_for_backward(operands: Sequence[Any]) -> Sequence[Any]:
    """Copies for an in-place op, whose write destroys values that the backward pass needs."""
    if not torch.is_grad_enabled():
        return operands
    return [x.clone() if isinstance(x, Tensor) else x for x in operands]


def write_in_place(name: str, result: Tensor, input: Tensor) -> Tensor:
    _require_destination(name, result, input)
    if input.shape != result.shape:
        raise RuntimeError(
            f"{name}(): output with shape {list(input.shape)} "
            f"doesn't match the broadcast shape {list(result.shape)}"
        )
    return input.copy_(result)


def _require_destination(name: str, result: Tensor, destination: Tensor) -> None:
    if kind(result.dtype) > kind(destination.dtype):
        raise RuntimeError(
            f"{name}(): result type {result.dtype} can't be cast to "
            f"the desired output type {destination.dtype}"
        )
    if destination.device != result.device:
        raise RuntimeError(
            f"{name}(): the result is on {result.device}, but the output on {destination.device}"
        )
