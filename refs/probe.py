"""Asks the installed torch for the conventions that differ between its releases."""

import functools
import math
import threading

import torch

from .internals import constant_when_compiled


@constant_when_compiled
def clamp_tie_goes_to_input() -> bool:
    """Whether an input on a clamp bound keeps its whole gradient."""
    return _clamp_gradients()[0] == 1


@constant_when_compiled
def clamp_passes_gradient_at_nan() -> bool:
    """Whether the input and a tensor bound both get the gradient where one of them is NaN."""
    return _clamp_gradients()[1] == 1


@functools.cache
def _clamp_gradients() -> list[float]:
    gradients: list[float] = []

    def measure() -> None:
        x = torch.tensor([0.0, math.nan], dtype=torch.float32, device="cpu", requires_grad=True)
        torch.clamp_min(x, torch.zeros_like(x)).sum().backward()
        assert x.grad is not None
        gradients.extend(x.grad.tolist())

    # The first use may come inside a tracer, a torch.func transform or inference mode.
    # All of these are thread-local, so a new thread sees plain eager torch.
    thread = threading.Thread(target=measure, name="primrefs-probe")
    thread.start()
    thread.join()
    if not gradients:
        raise RuntimeError(f"could not measure the clamp gradient of torch {torch.__version__}")
    return gradients
