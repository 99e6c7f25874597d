"""The user's reference, run on the CPU in float64, with or without simulated rounding errors."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ...opinfos.oracles.expected import widest
from ...opinfos.samples.draws import HALVES, Draws
from ..compat.interception import Intercepted, map_tensors
from .calls import Tensors, call, gradients_of

_LAYERS = ("mm", "addmm", "mv", "addmv", "convolution")
_PRODUCTS = (*_LAYERS, "bmm", "baddbmm")
_SUMS = (*_PRODUCTS, "sum", "mean", "cumsum", "dot")
_FILLS = ("masked_fill", "masked_fill_", "where")


@dataclass
class Rounding:
    """Random errors, as large as a sound kernel may make. A result moves most where it cancels."""

    draws: Draws
    size: float
    """The relative error of an input, and of each op that does not compute exactly."""
    storage: torch.dtype
    """The dtype that a kernel keeps a product's factors in, and what it saves for backward."""
    is_backward: bool
    products: int = 0
    follows_a_layer: bool = False
    """From a linear layer on, the code is several kernels, and each stores its result."""

    def _noise(self, x: Tensor, size: float | Tensor) -> Tensor:
        return x * (1 + size * self.draws.uniform(x.shape, (-1, 1)))

    def of_input(self, x: Tensor) -> Tensor:
        if self.is_backward:
            # At a kink, such as relu's at 0, the slope of either side is right.
            x = x + self.draws.uniform(x.shape, (-1e-30, 1e-30))
        noisy = self._noise(x, self.size)
        return noisy if self.storage == torch.float64 else _shortened(noisy)

    def _stored(self, x: Tensor) -> Tensor:
        limits = torch.finfo(self.storage)
        error = (x.abs() + limits.smallest_normal) * limits.eps / 2
        noisy = x + error * self.draws.uniform(x.shape, (-1, 1))
        return noisy.where(x.abs() <= limits.max, x * math.inf)

    def _of_factor(self, x: Tensor) -> Tensor:
        is_input = (x.to(self.storage) - x).abs() <= x.abs() * self.size * 2
        return x.where(is_input, self._stored(x))

    def _of_result(self, x: Tensor, is_sum: bool) -> Tensor:
        # Where float64 itself underflows, the reference has no digits to offer.
        noisy = self._noise(x, torch.where(x.abs() < 1e-308, 0.5, self.size))
        if self.storage in HALVES and (self.is_backward or self.follows_a_layer):
            noisy = self._stored(noisy)
        # A maximum or a copy stays equal to its source, since that was shortened already.
        # A sum may be exact in one order and not in another.
        return _shortened(noisy if is_sum else x.where(_shortened(x) == x, noisy))

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if name == "_softmax_backward_data":
            # Fused attention computes this by another formula, which cancels at a weight of 1.
            args = _map_doubles(lambda x: self._stored(self._noise(x, self.size)), args)
        elif name in _PRODUCTS and self.storage in HALVES:
            args = _map_doubles(self._of_factor, args)
        result = op(*args, **kwargs)
        self.products += name in _PRODUCTS
        if self.storage == torch.float64:
            return result
        self.follows_a_layer |= name in _LAYERS
        rounded = _map_doubles(lambda x: self._of_result(x, name in _SUMS), result)
        is_in_place = args and result is args[0] and result is not rounded
        return result.copy_(rounded) if is_in_place else rounded


def _map_doubles(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    return map_tensors(lambda x: function(x) if x.dtype == torch.float64 else x, nested)


def _shortened(x: Tensor) -> Tensor:
    """With the 24 bits of a float32, and still the range of a float64."""
    return (x.view(torch.int64) & -(2**29)).view(torch.float64)


class _Widened(TorchFunctionMode):
    """Brings each tensor to one dtype on the CPU, also parameters and what the code casts."""

    def __init__(self, dtype: torch.dtype, working: torch.dtype, rounding: Rounding | None) -> None:
        super().__init__()
        self.dtype, self.working, self.rounding = dtype, working, rounding
        self.parameters: dict[Tensor, Tensor] = {}

    def _wide(self, x: Tensor) -> Tensor:
        return x.to("cpu", self.dtype if x.is_floating_point() else x.dtype)

    def leaf(self, x: Tensor, requires_grad: bool) -> Tensor:
        x = self._wide(x.detach()).clone()
        if self.rounding and x.is_floating_point():
            x = self.rounding.of_input(x)
        return x.requires_grad_(requires_grad)

    def _operand(self, x: Tensor) -> Tensor:
        is_learned = x.is_leaf and x.requires_grad and x.dtype != self.dtype
        if not is_learned and not isinstance(x, torch.nn.Parameter):
            return self._wide(x)
        if x not in self.parameters:
            self.parameters[x] = self.leaf(x, x.requires_grad)
        return self.parameters[x]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            return self.dtype if x is torch.float32 else map_tensors(self._operand, x)

        args, kwargs = [*map(widened, args)], {k: widened(x) for k, x in (kwargs or {}).items()}
        name = getattr(func, "__name__", "")
        if func is Tensor.float:
            return args[0].to(self.dtype)
        if name == "rms_norm" and (args[3] if args[3:] else kwargs.get("eps")) is None:
            # The default depends on the dtype, so float64 would compute another function.
            args, kwargs = args[:3], kwargs | {"eps": torch.finfo(self.working).eps}
        result = func(*args, **kwargs)
        if name in _FILLS and self.dtype == torch.float32:
            # Many kernels mask a score by adding -inf, which does not hide a NaN or +inf.
            for x in args[1:] if name == "where" else args[:1]:
                if isinstance(x, Tensor) and x.ndim:
                    result.masked_fill_((result <= -1e4) & ~(x < math.inf), math.nan)
        return map_tensors(self._wide, result)


class Reference:
    def __init__(self, function: Any, arguments: Sequence[Any], working: torch.dtype) -> None:
        self.function, self.arguments = function, arguments
        self.working = working
        """The dtype that a sound kernel computes in."""
        self.parameters: Tensors = {}
        """The reference's own parameters, by the names of the kernel's."""

    def values(
        self, inputs: Tensors, rounding: Rounding | None = None, dtype: torch.dtype = torch.float64
    ) -> Tensors:
        results, _ = self._run(_Widened(dtype, self.working, rounding), inputs)
        return {name: widest(x) for name, x in results.items()}

    def gradients(
        self,
        inputs: Tensors,
        wrt: Sequence[str],
        upstreams: Tensors,
        rounding: Rounding | None = None,
    ) -> Tensors:
        mode = _Widened(torch.float64, self.working, rounding)
        results, wide = self._run(mode, inputs, wrt)
        wide |= {n: mode.parameters[x] for n, x in self.parameters.items() if x in mode.parameters}
        upstreams = {name: mode.leaf(x, False) for name, x in upstreams.items()}
        with _rounded_by(rounding):
            return gradients_of(results, upstreams, {n: wide[n] for n in wrt if n in wide})

    def parameters_used(self, inputs: Tensors) -> list[Tensor]:
        self._run(mode := _Widened(torch.float64, self.working, None), inputs)
        return list(mode.parameters)

    def _run(
        self, mode: _Widened, inputs: Tensors, wrt: Sequence[str] = ()
    ) -> tuple[Tensors, Tensors]:
        wide = {name: mode.leaf(x, name in wrt) for name, x in inputs.items()}
        # The copies let the reference work in place.
        copies = {name: x.clone() for name, x in wide.items()}
        # The fused attention can drop a NaN, and it hides its products from the rounding.
        with sdpa_kernel(SDPBackend.MATH), _rounded_by(mode.rounding), mode:
            return call(self.function, self.arguments, copies), wide


def _rounded_by(rounding: Rounding | None) -> contextlib.AbstractContextManager[Any]:
    return Intercepted(rounding.run) if rounding else contextlib.nullcontext()
