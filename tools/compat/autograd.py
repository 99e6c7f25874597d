"""All that watching needs from torch's private APIs, besides the hooks that `decomps` has."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad

from ...refs.compat.missing_api import private_api, uses_private_api

TORCH = os.path.dirname(torch.__file__) + os.sep

RELAYS = tuple(
    os.path.join(TORCH, *name.split("/"))
    for name in ("_tensor.py", "_ops.py", "overrides.py", "utils/_device.py")
)
"""Files that pass a call on to the dispatcher, and never make one of their own."""

with private_api():
    SAFE_SOFTMAX: OpOverload = torch.ops.aten._safe_softmax.default
    """Attention's softmax. It calls the plain one, and then mends the rows that are all -inf."""


@uses_private_api
def is_composite(op: OpOverload) -> bool:
    """Whether the op only calls others, which autograd then sees."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keeps our own arithmetic from the program's modes, tracers and transforms."""
    with (
        private_api(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
    ):
        yield


@uses_private_api
def is_tracked(x: Tensor) -> bool:
    """Whether a derivative by `x` is being recorded, in reverse or in forward mode."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


@uses_private_api
def is_transformed(x: Tensor) -> bool:
    """Whether `torch.func` has wrapped `x`. The call comes by again once it is unwrapped."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(x))


@uses_private_api
def has_own_kernels(x: Tensor) -> bool:
    """Whether `x` is of a subclass, such as DTensor, on which an op may do anything."""
    return bool(torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python))


@uses_private_api
def is_torch_at_work(caller: FrameType) -> bool:
    """Whether the call is from a backward formula, an optimizer or a checkpoint's second run."""
    code = caller.f_code
    if code.co_name == "_engine_run_backward" or code.co_filename.startswith(f"{TORCH}optim"):
        return True
    frame = caller if torch._C._current_graph_task_id() != -1 else None
    while frame is not None:
        if frame.f_code.co_name == "recompute_fn" and frame.f_code.co_filename.startswith(TORCH):
            return True
        frame = frame.f_back
    return False


@uses_private_api
def has_compiled() -> bool:
    """Whether Dynamo has captured a graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and bool(utils.counters.get("stats", {}).get("unique_graphs"))
