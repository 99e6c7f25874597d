"""All that strong zeros need from torch's private APIs: what an autograd node is and does."""

import contextlib
import enum
import functools
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from .missing_api import uses_private_api

Node = Any
Gradients = Sequence[Tensor | None]


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    ROWWISE = enum.auto()
    PRODUCT = enum.auto()
    MATRIXWISE = enum.auto()
    """A factorization or the like, of each matrix in a batch."""
    IN_PLACE_ON_VIEW = enum.auto()
    CHECKPOINT = enum.auto()
    """A reentrant one. Its graph is built, and run, in the middle of the backward pass."""
    COMPILED = enum.auto()
    UNREGISTERED = enum.auto()
    """One of torch's that has no class of its own, such as TorchScript's."""


def _names(text: str) -> frozenset[str]:
    """Node classes and aten ops differ in their capitals and underscores."""
    return frozenset(text.replace("_", "").split())


# These pass the upstream gradient on, select from it or scale it by a constant.
_NEVER_NAN = _names(
    "add sub rsub where masked_fill clamp clamp_min clamp_max hardtanh relu threshold leaky_relu "
    "hardshrink softshrink max min maximum minimum fmax fmin nan_to_num native_dropout"
)
_ALSO_ELEMENTWISE = _names(
    "hardswish log_sigmoid prelu_kernel polar mse_loss smooth_l1_loss huber_loss soft_margin_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits dot vdot"
)
_ROW_OPS = _names(
    "softmax safe_softmax log_softmax logsumexp logcumsumexp amax amin aminmax norm "
    "linalg_vector_norm prod cumprod var std var_mean std_mean linalg_cross"
)
_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "addmv": ("mat", "vec"),
}
_SCALING = ("MulBackward0", "DivBackward0")
_WRAPPED = (torch.float64, torch.int64)
_PLAIN = (Tensor, torch.nn.Parameter)

with_strong_zeros: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes of compiled nodes whose backward graphs were traced with strong zeros."""


@contextlib.contextmanager
def noting_strong_zeros() -> Iterator[None]:
    """AOTAutograd makes a node class for each graph, also for one that it finds in its cache."""
    before = set(BackwardCFunction.__subclasses__())
    yield
    with_strong_zeros.update(set(BackwardCFunction.__subclasses__()) - before)


@functools.cache
def _aten_names() -> dict[str, str]:
    names = (re.split(r"::|\.", name) for name in torch._C._dispatch_get_all_op_names())
    # The shortest wins, which is the functional form.
    aten = sorted((parts[1] for parts in names if parts[0] == "aten"), key=len, reverse=True)
    return {name.replace("_", ""): name for name in aten}


def _is_pointwise(name: str) -> bool:
    if name not in _aten_names():
        return False
    packet = getattr(torch.ops.aten, _aten_names()[name])
    return any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())


def _op_of(node_class: type) -> str:
    return node_class.__name__.partition("Backward")[0].lower()


@functools.lru_cache(maxsize=2048)
@uses_private_api
def kind_of(node_class: type) -> Kind | None:
    """None for a node that makes no NaN from a zero, or that strong zeros do not cover.

    An `autograd.Function` joins with `elementwise = True`, or `rowwise = True` and `ctx.row_dims`.
    """
    if issubclass(node_class, BackwardCFunction):
        function = node_class._forward_cls  # type: ignore[attr-defined]
        if getattr(function, "elementwise", None) is True:
            return Kind.ELEMENTWISE
        if getattr(function, "rowwise", None) is True:
            return Kind.ROWWISE
        if function is checkpoint.CheckpointFunction:
            return Kind.CHECKPOINT
        return Kind.COMPILED if hasattr(function, "_aot_id") else None
    special = {"CopySlices": Kind.IN_PLACE_ON_VIEW, "CppFunction": Kind.UNREGISTERED}
    if node_class.__name__ in special:
        return special[node_class.__name__]
    name = _op_of(node_class)
    if name in _FACTORS:
        return Kind.PRODUCT
    if name in _ROW_OPS:
        return Kind.ROWWISE
    if name.startswith("linalg"):
        return Kind.MATRIXWISE
    saves = any(attribute.startswith("_saved_") for attribute in vars(node_class))
    if saves and name not in _NEVER_NAN and (name in _ALSO_ELEMENTWISE or _is_pointwise(name)):
        return Kind.ELEMENTWISE
    return None


def may_wrap_elementwise(node: Node) -> bool:
    """For an in-place op on a view. Up to torch 2.13 its node does not say which op it was."""
    inner = getattr(node, "_wrapped_node", None)
    return inner is None or kind_of(inner.__class__) is Kind.ELEMENTWISE


def row_dims(node: Node, ndim: int) -> list[int]:
    dims = node.row_dims if hasattr(node, "row_dims") else getattr(node, "_saved_dim", None)
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    # torch hands a negative dim back as an unsigned number.
    return sorted((d - 2**64 if d >= 2**63 else d) % ndim for d in dims) if ndim else []


def factor(node: Node, right: bool) -> tuple[Tensor, complex]:
    """A factor of a product, and the number that scales the other one's gradient."""
    name = _FACTORS[_op_of(type(node))][right]
    return getattr(node, f"_saved_{name}"), getattr(node, "_saved_alpha", 1).conjugate()


@uses_private_api
def running_node() -> Node:
    """A hook that held its own node would keep the graph alive in a reference cycle."""
    return torch._C._current_autograd_node()


def unsummed_gradients(node: Node, upstream: Gradients) -> Gradients:
    """Run `node` again. A hook sees its gradients only after the sum over broadcast dimensions."""
    is_python = isinstance(node, BackwardCFunction)
    found = node.apply(*upstream) if is_python else node(*upstream)
    found = found if isinstance(found, tuple) else (found,)
    if not is_python:
        return found
    # `apply` answers for every argument, and the graph has an edge for each tensor only.
    needed = (g for g, need in zip(found, node.needs_input_grad, strict=False) if need)
    return [None if child is None else next(needed) for child, _ in node.next_functions]


class _FirstClone(TorchDispatchMode):
    found: Tensor | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo here.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if self.found is None and op is torch.ops.aten.clone.default:
            self.found = result
        return result


def run_on_view(node: Node, upstream: Gradients) -> tuple[Gradients | None, Tensor | None]:
    """`unsummed_gradients`, and the view's part of the upstream gradient, which the node copies."""
    with _FirstClone() as mode:  # type: ignore[no-untyped-call]
        try:
            return unsummed_gradients(node, upstream), mode.found
        except checkpoint.CheckpointError:
            # Up to torch 2.13, `allow_second_run` cannot reach what this node has saved.
            return None, mode.found


class _KeptHandles(dict[Any, Any]):
    def __setitem__(self, key: Any, handle: Any) -> None:
        if handle is not None:
            self.clear()
            super().__setitem__(key, handle)


@functools.lru_cache(maxsize=2048)
def _saved_names(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def allow_second_run(node: Node) -> None:
    """A checkpoint drops each tensor that it has recomputed as soon as that is read once."""
    for name in _saved_names(node.__class__):
        try:
            found = getattr(node, name)
        except RuntimeError:
            return  # The graph has been freed, and the engine will say so.
        for saved in found if found.__class__ is tuple else (found,):
            if saved is not None and saved.unpack_hook is not None:
                holder = saved.data
                if isinstance(holder, checkpoint._Holder):
                    holder.handles = _KeptHandles(holder.handles)


def may_read_twice(node: Node) -> bool:
    """Not behind a program's own saved-tensor hooks, which may free what they hand out."""
    node = getattr(node, "_wrapped_node", node)
    for name in _saved_names(node.__class__):
        found = getattr(node, name)
        for saved in found if found.__class__ is tuple else (found,):
            hook = None if saved is None else saved.unpack_hook
            if hook is not None and not str(getattr(hook, "__module__", "")).startswith("torch."):
                return False
    return True


def scales_by_a_number(node: Node) -> bool:
    """Whether it multiplies or divides by an ordinary number, and so can make no NaN."""
    if node.__class__.__name__ not in _SCALING or node.next_functions[1][0] is not None:
        return False
    factor = node._raw_saved_other.data
    # torch wraps a Python number in such a tensor, also while it traces.
    if factor.__class__ is not Tensor or factor.ndim or factor.dtype not in _WRAPPED:
        return False
    with torch._C._DisableTorchDispatch():
        return is_cheap_to_read(factor) and 1e-4 < abs(factor.item()) < 1e4  # As float16 holds.


@uses_private_api
def is_cheap_to_read(x: Tensor) -> bool:
    """Whether Python may look at the values: no device would wait, and nothing traces or maps."""
    functorch = torch._C._functorch
    return (
        x.__class__ in _PLAIN
        and x.is_cpu
        and not torch._C._len_torch_dispatch_stack()
        and not functorch.is_functorch_wrapped_tensor(x)
        and not functorch.is_legacy_batchedtensor(x)
    )


@uses_private_api
def has_own_rules(x: Tensor) -> bool:
    """Whether `x` is of a subclass, such as `MaskedTensor`, that need not know our primitives.

    A subclass that compilers can flatten, such as `DTensor`, is made to run decomposed ops.
    """
    subclass = type(x)
    if subclass.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return not (
        hasattr(subclass, "__tensor_flatten__") or subclass.__module__.startswith("torch._subclass")
    )


def under_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
