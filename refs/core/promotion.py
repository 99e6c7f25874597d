"""Which dtype a result has, and how an operand gets there."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import prims
from ..compat.tracing import is_symbolic, is_transformed, require

Number = bool | int | float | complex | torch.SymBool | torch.SymInt | torch.SymFloat
Operand = Tensor | Number

BOOL = (torch.bool,)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)

# Asked of torch, because bfloat16 has a complex type of its own from 2.14 on.
_COMPLEX_OF = {dtype: dtype.to_complex() for dtype in FLOATS}


def result_dtype(operands: Sequence[Operand], is_number: Sequence[bool]) -> torch.dtype:
    """`torch.result_type` for any number of operands.

    Tensors with dimensions outrank 0-d tensors, which outrank numbers. A lower rank counts only
    if it is of a higher kind: bool, integer, float, complex.
    """
    pairs = list(zip(operands, is_number, strict=True))
    tensors = [x for x, number in pairs if isinstance(x, Tensor) and not number]
    ranks = (
        [_number_dtype(x) for x, number in pairs if number],
        [x.dtype for x in tensors if x.ndim == 0],
        [x.dtype for x in tensors if x.ndim > 0],
    )
    result = torch.bool
    for dtypes in ranks:
        if dtypes:
            joined = dtypes[0]
            for dtype in dtypes[1:]:
                joined = torch.promote_types(joined, dtype)
            result = _outrank(joined, result)
    return result


def _outrank(higher: torch.dtype, lower: torch.dtype) -> torch.dtype:
    if kind(higher) >= kind(lower):
        return higher
    return _complex_of(higher) if higher.is_floating_point else lower


def _complex_of(dtype: torch.dtype) -> torch.dtype:
    return _COMPLEX_OF.get(dtype, torch.complex64)


def kind(dtype: torch.dtype) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _number_dtype(number: Operand) -> torch.dtype:
    if isinstance(number, Tensor):
        rank = kind(number.dtype)
    elif isinstance(number, (bool, torch.SymBool)):
        rank = 0
    elif isinstance(number, (int, torch.SymInt)):
        rank = 1
    else:
        rank = 3 if isinstance(number, complex) else 2
    default = torch.get_default_dtype()
    return (torch.bool, torch.int64, default, _complex_of(default))[rank]


def floating(dtype: torch.dtype) -> torch.dtype:
    """The result dtype of an op that turns integers into floats."""
    return dtype if kind(dtype) >= 2 else torch.get_default_dtype()


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic runs in."""
    return torch.float32 if dtype in HALVES else dtype


def require_fit(number: Number, dtype: torch.dtype) -> None:
    """Refuse a number that aten would not convert to `dtype`."""
    if isinstance(number, (complex, torch.SymBool)) or dtype not in INTEGERS + FLOATS:
        return
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        # aten lets a negative number wrap into an unsigned dtype.
        fits = (number >= (limits.min or -limits.max)) & (number <= limits.max)
    elif is_symbolic(number) and dtype != torch.float16:
        return  # Only a number above 1e38 would fail, which is not worth a guard.
    else:
        size = abs(number)  # type: ignore[arg-type]
        fits = (size <= torch.finfo(dtype).max) | (size == math.inf) | (size != size)
    shown = "a symbolic value" if is_symbolic(number) else f"value {number}"
    require(fits, f"{shown} cannot be converted to type {dtype} without overflow")


def convert(
    operand: Operand,
    dtype: torch.dtype,
    via: torch.dtype,
    device: torch.device,
    saturate: bool = False,
) -> Tensor:
    """`operand` as a tensor of `dtype` on `device`, after rounding it to the dtype `via`.

    An integer outside the range of `via` wraps, or with `saturate` stops at the nearest end.
    """
    if not isinstance(operand, Tensor):
        if not is_symbolic(operand):
            assert isinstance(operand, (int, float, complex))
            number = fit_number(operand, via, saturate)
            if not (saturate or via.is_floating_point):
                _require_64_bits(operand)
            return torch.full((), number, dtype=dtype, device=device)
        if isinstance(operand, (float, torch.SymFloat)):
            # torch.compile keeps a float symbolic in a product, but recompiles for each fill value.
            operand = torch.full((), 1, dtype=torch.float64, device=device) * operand  # type: ignore[operator]
        else:
            operand = torch.full((), operand, dtype=torch.int64, device=device)  # type: ignore[arg-type]
    if saturate and via in INTEGERS and torch.promote_types(operand.dtype, via) != via:
        limits, wide = torch.iinfo(via), prims.cast(operand, torch.int64)
        wide = prims.where(wide < limits.min, limits.min, wide)
        operand = prims.where(wide > limits.max, limits.max, wide)
    operand = prims.cast(prims.cast(operand, via), dtype)
    return operand if operand.device == device else _moved(operand, device)


def _moved(x: Tensor, device: torch.device) -> Tensor:
    """A CPU scalar goes as a kernel's argument, since a CUDA graph cannot capture its copy."""
    # Under vmap it may stand for many, and a complex product would make NaN of an infinity.
    if x.is_cpu and x.ndim == 0 and not (is_transformed() or x.is_complex()):
        return torch.full((), 1, dtype=x.dtype, device=device) * x
    # A blocking copy would make the host wait for the device.
    return x.to(device, non_blocking=x.is_cpu)


def scalar_like(number: Number, x: Tensor) -> Tensor:
    """A number, which may be symbolic, as a 0-d tensor with the dtype and device of `x`."""
    return convert(number, x.dtype, x.dtype, x.device)


def autocast(x: Tensor, devices: Sequence[str] = ("cuda", "xpu")) -> Tensor:
    """`x` as autocast hands it to an op that it runs in float32 on these devices."""
    eligible = x.dtype in HALVES and x.device.type in devices
    enabled = eligible and torch.is_autocast_enabled(x.device.type)
    return prims.cast(x, torch.float32) if enabled else x


def _require_64_bits(number: complex) -> None:
    if isinstance(number, int) and not -(2**63) <= number < 2**64:
        raise OverflowError("int too big to convert: torch takes integers of at most 64 bits")


def fit_number(number: complex, dtype: torch.dtype, saturate: bool = False) -> complex:
    """The value that a cast to `dtype` gives.

    This is done in Python because compilers drop the rounding from a cast to a half type.
    """
    if dtype.is_complex:
        part = torch.float32 if dtype == torch.complex64 else torch.float64
        return complex(_round(number.real, part), _round(number.imag, part))
    assert not isinstance(number, complex)
    if dtype.is_floating_point:
        return _round(_round(number, widened(dtype)), dtype)
    if dtype == torch.bool:
        return bool(number)
    limits = torch.iinfo(dtype)
    if saturate:
        return min(max(int(number), limits.min), limits.max)
    return (int(number) - limits.min) % (limits.max - limits.min + 1) + limits.min


def _round(number: float, dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    if number != number or number == 0:
        return float(number)
    infinity = math.inf if number > 0 else -math.inf
    if abs(number) > torch.finfo(torch.float64).max:
        return infinity
    binade = math.ldexp(0.5, math.frexp(number)[1])
    spacing = max(binade, limits.smallest_normal) * limits.eps
    rounded = math.copysign(round(number / spacing) * spacing, infinity)
    return infinity if abs(rounded) > limits.max else rounded
