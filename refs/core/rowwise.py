"""The signature of an op over dimensions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any

import torch
from torch import Tensor

from .. import prims
from . import outputs, promotion
from .arguments import require_dtype, wrap_dim, wrap_dims
from .call import Call
from .op import Signature

Dims = Annotated[list[int], int | Sequence[int]]
"""One dimension or several. The definition gets them sorted."""

_KIND = Parameter.POSITIONAL_OR_KEYWORD
_KEEPDIM = Parameter("keepdim", _KIND, default=False, annotation=bool)
_DTYPE = Parameter("dtype", _KIND, default=None, annotation=torch.dtype | None)
_REAL = {dtype: dtype.to_real() for dtype in promotion.COMPLEX}


@dataclass(frozen=True, kw_only=True)
class rowwise(Signature):
    """The definition gets `input` in the dtype that arithmetic runs in, and a non-negative `dim`.

    It keeps every dimension.
    """

    reduces: bool = False
    """`dim` is `Dims`, and the public function takes `keepdim`."""
    takes_dtype: bool = False
    """The public function takes a `dtype` to cast `input` to."""

    def parameters(self, own: list[Parameter]) -> list[Parameter]:
        return own + [_KEEPDIM] * self.reduces + [_DTYPE] * self.takes_dtype

    def row_dims(self, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        dims: Sequence[int] = arguments["dim"] if self.reduces else [arguments["dim"]]
        return dims

    def admit(self, call: Call) -> None:
        name, given = call.name, call.arguments
        input, keepdim, dtype = given["input"], given.get("keepdim", True), given.get("dtype")
        if dtype is not None:
            if not isinstance(dtype, torch.dtype):
                raise TypeError(
                    f"{name}(): dtype must be a torch.dtype, not {type(dtype).__name__}"
                )
            given["input"] = prims.cast(input, dtype)
        if not isinstance(keepdim, bool):
            raise TypeError(f"{name}(): keepdim must be a bool, not {type(keepdim).__name__}")
        if not self.reduces:
            given["dim"] = wrap_dim(name, given["dim"], input.ndim)
            return
        dims = wrap_dims(name, given["dim"], input.ndim)
        if not dims and not keepdim and input.ndim > 0 and input.numel() > 0:
            raise RuntimeError(f"{name}(): an empty list of dims needs keepdim=True")
        given["dim"] = dims or list(range(input.ndim))

    def evaluate(self, call: Call, compute: Callable[[dict[str, Any]], Tensor]) -> Tensor:
        given = call.arguments
        input = prims.cast(given["input"], promotion.widened(call.dtype))
        result = compute({**given, "input": input})
        if not given.get("keepdim", True) and input.ndim > 0:
            # One at a time, since a DTensor of torch 2.11 takes no list.
            for dim in reversed(given["dim"]):
                result = result.squeeze(dim)
            result = outputs.unviewed(result)
        return outputs.contiguous(prims.cast(result, self.result_dtype(call)))

    def result_dtype(self, call: Call) -> torch.dtype:
        return call.dtype


@dataclass(frozen=True, kw_only=True)
class vectorwise(rowwise):
    """A reduction of `torch.linalg`. No `dim` means every one, and the result is real."""

    reduces: bool = True

    def parameters(self, own: list[Parameter]) -> list[Parameter]:
        return [*own, _KEEPDIM, _DTYPE.replace(kind=Parameter.KEYWORD_ONLY)]

    def admit(self, call: Call) -> None:
        given = call.arguments
        own, dim, dtype = given["input"].dtype, given["dim"], given["dtype"]
        require_dtype(call.name, own, call.dtypes)
        if dim is None or (isinstance(dim, Sequence) and len(dim) == 0):
            given["dim"] = list(range(given["input"].ndim))
        if isinstance(dtype, torch.dtype) and (
            promotion.kind(dtype) != promotion.kind(own) or torch.promote_types(own, dtype) != dtype
        ):
            raise RuntimeError(f"{call.name}(): dtype must be {own} or a wider one, not {dtype}")
        super().admit(call)
        call.exact_out_dtype = True

    def result_dtype(self, call: Call) -> torch.dtype:
        return _REAL.get(call.dtype, call.dtype)
