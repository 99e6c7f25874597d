"""Negative zeros and exact reciprocals in Inductor's Triton kernels. Importing this loads Inductor.

Triton 3.6 compiles `-x` as `0 - x`, and the constant -0 as +0. A product with -1 keeps the sign.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.virtualized import ops

_neg: Any = TritonOverrides.neg
_constant: Any = TritonOverrides._shaped_constant


def neg(x: Any) -> Any:
    is_float = getattr(getattr(x, "dtype", None), "is_floating_point", False)
    return f"{x} * -1.0" if is_float else _neg(x)


def _shaped_constant(value: Any, dtype: torch.dtype, shape: Any) -> Any:
    if dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0:
        return f"({_constant(0.0, dtype, shape)} * -1.0)"
    return _constant(value, dtype, shape)


def reciprocal(x: Any) -> Any:
    """torch 2.11 divides an integer 1, and then ignores `division_rounding`."""
    return ops.truediv(ops.constant(1.0, torch.float32), x)


@contextlib.contextmanager
def exact_triton() -> Iterator[None]:
    patches: Any = {f.__name__: staticmethod(f) for f in (neg, _shaped_constant, reciprocal)}
    with mock.patch.multiple(TritonOverrides, **patches):
        yield
