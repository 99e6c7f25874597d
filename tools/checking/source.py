"""Calls and values as Python source, for people to read and for reproducers to run."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...opinfos.oracles.cases import Arguments
from .evaluation import whole_storage


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def literal(x: Any, dtype: torch.dtype = torch.float64) -> str:
    """Source for a number or nested list, as short as still reads back exactly in `dtype`."""
    if isinstance(x, list):
        return f"[{', '.join(literal(item, dtype) for item in x)}]"
    if isinstance(x, complex):
        return f"complex({literal(x.real, dtype.to_real())}, {literal(x.imag, dtype.to_real())})"
    if isinstance(x, float) and math.isfinite(x) and dtype != torch.float64:
        for digits in range(1, 10):
            short = float(f"{x:.{digits}g}")
            if torch.tensor(short, dtype=dtype).item() == x:
                return repr(short)
    return repr(x)


def tensor_source(x: Tensor, requires_grad: bool = False) -> str:
    options = f"dtype={x.dtype}" + ("" if x.device.type == "cpu" else f", device={str(x.device)!r}")
    if x.numel() == 0:
        source = f"torch.empty({tuple(x.shape)}, {options})"
    elif x.is_contiguous():
        source = f"torch.tensor({literal(x.tolist(), x.dtype)}, {options})"
    else:
        storage = f"torch.tensor({literal(whole_storage(x).tolist(), x.dtype)}, {options})"
        source = f"{storage}.as_strided({tuple(x.shape)}, {x.stride()}, {x.storage_offset()})"
    return source + (".requires_grad_()" if requires_grad else "")


def show(x: Any, most: int = 8) -> str:
    """A short form for people: a tensor's values if they are few, and its shape if not."""
    if not isinstance(x, Tensor):
        return literal(x)
    if 0 < x.numel() <= most:
        return literal(x.tolist(), x.dtype)
    return f"<shape {tuple(x.shape)}" + (">" if x.is_contiguous() else f", strides {x.stride()}>")


def show_call(name: str, call: Arguments, usual: torch.dtype | None = None) -> str:
    """A tensor carries its dtype, unless that is the usual one and it has dimensions."""

    def argument(x: Any) -> str:
        plain = not isinstance(x, Tensor) or (x.dtype == usual and x.ndim > 0)
        return show(x) if plain else f"{dtype_name(x.dtype)}({show(x)})"

    keywords = [f"{key}={argument(x)}" for key, x in call.kwargs.items()]
    return f"{name}({', '.join([*map(argument, call.args), *keywords])})"


class Snippet:
    """One call, with a variable for each of its tensors."""

    def __init__(self, call: Arguments, prefix: str = "x") -> None:
        self._call = call
        self.variables = {
            i: f"{prefix}{i}" for i, x in enumerate(call.args) if isinstance(x, Tensor)
        }
        self.names = list(self.variables.values())

    def call(self, callee: str, *keywords: str, args: Sequence[Any] | None = None) -> str:
        """`args` may differ from the call's own, but for casts its tensors are the same."""
        parts = []
        for position, x in enumerate(self._call.args if args is None else args):
            if not isinstance(x, Tensor):
                parts.append(literal(x))
            else:
                is_cast = x.dtype != self._call.args[position].dtype
                parts.append(self.variables[position] + (f".to({x.dtype})" if is_cast else ""))
        own = [
            f"{key}={tensor_source(x) if isinstance(x, Tensor) else literal(x)}"
            for key, x in self._call.kwargs.items()
        ]
        return f"{callee}({', '.join([*parts, *own, *keywords])})"

    def function(
        self, name: str, callee: str, *keywords: str, args: Sequence[Any] | None = None
    ) -> str:
        return (
            f"def {name}({', '.join(self.names)}): return {self.call(callee, *keywords, args=args)}"
        )
