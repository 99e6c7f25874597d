"""What the examples and the reference say about a kernel: its domain, dtypes and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...opinfos.oracles.expected import identical, widest
from ...opinfos.samples.draws import BOOL, FLOATS, INTEGERS
from ..errors import UsageError, one_line
from .calls import Tensors, attempt, call, has_nan, named
from .reference import Reference
from .samples import UPSTREAMS, Sampler


class Problem:
    def __init__(self, kernel: Any, reference: Any, arguments: Sequence[Any]) -> None:
        self.kernel, self.arguments = kernel, arguments
        self.examples = named("input", list(arguments))
        if not self.examples:
            raise UsageError("give at least one example tensor, such as torch.empty(8, 37)")
        for name, x in self.examples.items():
            if x.dtype not in BOOL + INTEGERS + FLOATS or not x.numel() or x.is_meta:
                raise UsageError(
                    f"{name} must be a real, integer or bool tensor with elements, and is "
                    f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
                )
        floats = [x.dtype for x in self.examples.values() if x.is_floating_point()]
        working = torch.float64 if set(floats) == {torch.float64} else torch.float32
        self.reference = Reference(reference, arguments, working)
        self.sampler = Sampler(self.examples)
        self._find_domain()
        self.ordinary = self.sampler.inputs()
        try:
            self.usual = self.reference.values(self.ordinary)
        except Exception as error:
            raise UsageError(f"the reference fails in float64: {one_line(error)}") from error
        if not self.usual or any(x.is_complex() for x in self.usual.values()):
            raise UsageError("the reference must return real, integer or bool tensors")

        # A result has the dtype that the reference gives it, unless that insists on float64.
        plain = attempt(call, reference, arguments, self.on_device(self.ordinary))
        self.dtypes = {name: plain.get(name, x).dtype for name, x in self.usual.items()}
        if floats and torch.float64 not in floats:
            self.dtypes |= {n: floats[0] for n, d in self.dtypes.items() if d == torch.float64}
        floats += [dtype for dtype in self.dtypes.values() if dtype.is_floating_point]
        self.storage = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=working)
        self.is_elementwise = self._is_elementwise()
        self.parameters: Tensors = {}
        """The kernel's own, or those that it may share with the reference."""
        self.usual_gradients: Tensors = {}

    def on_device(self, inputs: Tensors) -> Tensors:
        return {name: x.to(self.examples[name].device, copy=True) for name, x in inputs.items()}

    def _find_domain(self) -> None:
        def answers(*change: Any) -> Tensors:
            return attempt(self.reference.values, self.sampler.inputs(*change))

        def gives_numbers(is_positive: bool) -> bool:
            self.sampler.is_positive = is_positive
            # One draw of a small example may happen to be positive.
            return all((found := answers()) and not has_nan(found) for _ in range(4))

        self.sampler.is_positive = not gives_numbers(False) and gives_numbers(True)
        # Labels and indices stay below the largest size that the reference takes as their limit.
        tensors = [*self.examples.values(), *parameters_of(self.reference.function).values()]
        sizes = sorted({2, *(size for x in tensors for size in x.shape)}, reverse=True)
        for name, x in self.examples.items():
            if x.dtype in INTEGERS:
                limits = (min(size, torch.iinfo(x.dtype).max + 1) for size in sizes)
                taken = (n for n in limits if answers([name], _filled_with(n - 1)))
                self.sampler.index_limits[name] = next(taken, 1)

    def _is_elementwise(self) -> bool:
        def last(x: Tensor) -> Tensor:
            return x[(slice(-1, None),) * x.ndim]

        alone = attempt(self.reference.values, {n: last(x) for n, x in self.ordinary.items()})
        return alone.keys() == self.usual.keys() and all(
            x.ndim and alone[name].numel() == 1 and torch.allclose(last(x), alone[name], 1e-12, 0)
            for name, x in self.usual.items()
        )

    def find_gradients(self) -> list[str]:
        """The inputs and parameters that the reference has gradients for."""
        theirs = {x: name for name, x in parameters_of(self.reference.function).items()}
        ours = parameters_of(self.kernel)
        for i, x in enumerate(self.reference.parameters_used(self.ordinary)):
            names = [name for name, y in ours.items() if y is x]
            names += [name for name, y in ours.items() if theirs.get(x) == name]
            names += [name for name, y in ours.items() if same(x, y)]
            free = (n for n in names if ours[n].shape == x.shape and n not in self.parameters)
            name = next(free, theirs.get(x, f"parameter {i}"))
            if x.requires_grad and (twin := ours.get(name, x)).requires_grad:
                self.parameters[name], self.reference.parameters[name] = twin, x
        marked = [name for name, x in self.examples.items() if x.requires_grad]
        upstreams = self.upstreams("random", self.usual)
        for wrt in (*([name] for name in marked or self.sampler.floats), [*self.parameters]):
            self.usual_gradients |= attempt(self.reference.gradients, self.ordinary, wrt, upstreams)
        return list(self.usual_gradients)

    def upstreams(self, kind: str, results: Tensors) -> Tensors:
        upstreams = {}
        for name, x in results.items():
            if x.is_floating_point() and x.numel():
                upstream = UPSTREAMS[kind](self.sampler.normal(x.shape), x).nan_to_num()
                # A program drops its masked results.
                upstreams[name] = upstream.where(x.isfinite(), 0).to(self.dtypes[name])
        return upstreams

    def longest_sum(self) -> int:
        tensors = [*self.examples.values(), *self.usual.values(), *self.usual_gradients.values()]
        counts = [x.numel() for x in tensors if x.numel()]
        sizes = [] if self.is_elementwise else [size for x in tensors for size in x.shape]
        return max([*sizes, max(counts) // min(counts)])


def parameters_of(function: Any) -> Tensors:
    return dict(function.named_parameters()) if isinstance(function, torch.nn.Module) else {}


def same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(identical(widest(a), widest(b), signed_zeros=False).all())


def _filled_with(value: int) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.full_like(x, value)
