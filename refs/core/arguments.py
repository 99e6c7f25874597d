"""Checks on arguments. They raise the exception types that aten raises."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .promotion import Operand

_NUMBER_TYPES = (bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}(): expected a Tensor, not {type(value).__name__}")
    # Dynamo takes no sparse tensors, and forbids this question inside a custom backward.
    if value.is_nested or (
        not torch.compiler.is_dynamo_compiling() and value.layout != torch.strided
    ):
        layout = "nested" if value.is_nested else value.layout
        raise NotImplementedError(f"{name}(): takes dense tensors, not {layout} ones")
    if not torch.compiler.is_dynamo_compiling() and value.is_quantized:
        raise NotImplementedError(f"{name}(): takes no quantized tensors; call dequantize() first")


def require_dtype(name: str, dtype: torch.dtype, supported: Sequence[torch.dtype]) -> None:
    if dtype not in supported:
        raise NotImplementedError(f"{name}(): not implemented for {dtype}")


def as_operand(name: str, value: object) -> Operand:
    """A tensor or a Python number."""
    if isinstance(value, Tensor):
        require_tensor(name, value)
        return value
    value = _from_numpy(value)
    if isinstance(value, _NUMBER_TYPES):
        return value
    raise TypeError(f"{name}(): expected a Tensor or a number, not {type(value).__name__}")


def as_real_number(name: str, value: object) -> float:
    """A parameter that takes no part in promotion. It may be symbolic."""
    value = _from_numpy(value)
    if isinstance(value, _NUMBER_TYPES) and not isinstance(value, complex):
        return value  # type: ignore[return-value]
    raise TypeError(f"{name}(): expected a real number, not {type(value).__name__}")


def _from_numpy(value: Any) -> object:
    """NumPy's scalars become Python's, float64 too. Dynamo presents them as 0-d arrays."""
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def common_device(name: str, tensors: Sequence[Tensor]) -> torch.device:
    """The one device of the operands. A 0-d CPU tensor may stand beside any other."""
    placed = [x.device for x in tensors if x.ndim > 0 or x.device.type != "cpu"]
    for device in placed[1:]:
        if device != placed[0]:
            raise RuntimeError(
                f"{name}(): expected all tensors to be on the same device, "
                f"but found {placed[0]} and {device}"
            )
    return placed[0] if placed else tensors[0].device


class UnorderedDtypeError(NotImplementedError, TypeError):
    """torch raises a RuntimeError for this up to 2.14, and a TypeError in 2.16."""


class DimTypeError(TypeError, RuntimeError):
    """A torch with named tensors, such as 2.11, takes None for a name and raises a RuntimeError."""


def wrap_dim(name: str, dim: object, ndim: int) -> int:
    """`dim` counted from the front. A 0-d tensor takes 0 and -1."""
    dim = _from_numpy(dim)
    if isinstance(dim, bool) or not isinstance(dim, (int, torch.SymInt)):
        raise DimTypeError(f"{name}(): a dim must be an int, not {type(dim).__name__}")
    index, count = operator.index(dim), max(ndim, 1)
    if not -count <= index < count:
        raise IndexError(
            f"{name}(): dimension out of range "
            f"(expected to be in range of [{-count}, {count - 1}], but got {index})"
        )
    return index % count


def wrap_dims(name: str, dim: object, ndim: int) -> list[int]:
    dims = [wrap_dim(name, d, ndim) for d in (dim if isinstance(dim, Sequence) else [dim])]
    for d in dims:
        if dims.count(d) > 1:
            raise RuntimeError(f"{name}(): dim {d} appears multiple times in the list of dims")
    return sorted(dims)
