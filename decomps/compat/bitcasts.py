"""A free reinterpretation of a vector's bits, in Inductor's C++. Importing this loads Inductor."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
from torch._inductor.virtualized import V

from ...refs.compat.missing_api import uses_private_api

_by_lanes: Any = CppVecOverrides.to_dtype_bitcast


@uses_private_api
def to_dtype_bitcast(x: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> Any:
    """For an operand that is no vector, Inductor looks up the scalar form by this name."""
    if {dtype, src_dtype} != {torch.float32, torch.int32}:
        return _by_lanes(x, dtype, src_dtype)
    lane, count = DTYPE_TO_CPP[dtype], V.kernel._get_num_vectors(dtype)
    vector = f"Vectorized<{lane}>" if count == 1 else f"VectorizedN<{lane}, {count}>"
    # Before C++20, which torch 2.11 does not ask for, `c10::bit_cast` refuses a vector.
    return f"[&]{{ at::vec::{vector} to; std::memcpy((void*)&to, &{x}, sizeof to); return to; }}()"


def vector_bitcasts() -> AbstractContextManager[Any]:
    """Inductor casts bits in a loop over the lanes. With more than 8 of them, that goes through
    memory and costs more than our inline `exp` saves."""
    return mock.patch.object(CppVecOverrides, "to_dtype_bitcast", staticmethod(to_dtype_bitcast))
