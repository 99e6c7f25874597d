"""Steering the partitioner and Inductor from inside a trace."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, traceback
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from ...refs.compat.missing_api import private_api, uses_private_api
from ...refs.prims import constant


@contextlib.contextmanager
def in_backward_graph() -> Iterator[None]:
    """Keep the nodes traced here out of the forward graph.

    The partitioner would rather save a bool mask than the floats that it comes from, and on CPU
    Inductor takes several times as long to store a mask as to compute it again.
    """
    with private_api():
        meta = traceback.current_meta
    # Without this tag, the model itself is taking a gradient, as a part of its forward.
    if meta.get("partitioner_tag") != "is_backward":
        yield
        return
    meta["partitioner_tag"] = "must_be_in_backward"
    try:
        yield
    finally:
        traceback.current_meta["partitioner_tag"] = "is_backward"


@uses_private_api
def is_tracing_backward() -> bool:
    return traceback.current_meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def keep_in_backward_graph(result: object) -> None:
    """`in_backward_graph` for torch's own gradient formula of the op that gave `result`."""
    first = result[0] if isinstance(result, tuple) else result
    node: Any = first.grad_fn if isinstance(first, Tensor) else None
    # A composite op and the kernel that it ends in share a node.
    if node is None or "primrefs" in node.metadata:
        return
    node.metadata["primrefs"] = scope = contextlib.ExitStack()
    node.register_prehook(lambda upstream: scope.enter_context(in_backward_graph()))
    node.register_hook(lambda gradients, upstream: scope.close())


_COPY, _aten = "primrefs_copy", torch.ops.aten


def spare_copy(x: Tensor) -> Tensor:
    """A copy for the backward pass to read, since a program may overwrite the graph's inputs."""
    with traceback.annotate({_COPY: True}):
        return torch.neg(-x)  # Compilers drop a `clone`.


def pin_copies_of_inputs(joint: GraphModule) -> None:
    """Save each `spare_copy` that the partitioner would rather compute again from an input."""
    from_inputs = set(joint.graph.find_nodes(op="placeholder"))
    for node in joint.graph.nodes:
        op = node.target
        is_cheap = isinstance(op, OpOverload) and (op.is_view or torch.Tag.pointwise in op.tags)
        if (is_cheap or op is _aten._to_copy.default) and from_inputs & {*node.all_input_nodes}:
            from_inputs.add(node)
            is_copy = op is _aten.neg.default and _COPY in node.meta.get("custom", ())
            if is_copy and "backward" not in node.meta.get("partitioner_tag", ""):
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


@uses_private_api
def is_wrapper_subclass(x: Tensor) -> bool:
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    return is_traceable_wrapper_subclass(x)


@uses_private_api
def fma(a: Tensor, b: Tensor | float, c: Tensor | float) -> Tensor:
    """`a * b + c` with one rounding. Only Inductor takes it."""
    from torch._inductor import inductor_prims

    def own(number: float) -> Tensor:
        # A constant that both passes share would be saved, and loaded again for each vector.
        return -constant(-number, a) if is_tracing_backward() else constant(number, a)

    b, c = (x if isinstance(x, Tensor) else own(x) for x in (b, c))
    result: Tensor = inductor_prims.fma(a, b, c)
    return result


@uses_private_api
def realized(x: Tensor) -> Tensor:
    """`x`, which Inductor now computes once rather than in each loop that reads it."""
    from torch._inductor import inductor_prims

    result: Tensor = inductor_prims.force_stride_order(x, x.stride())
    return result


def fake_of(node: Node) -> Any:
    """Its result, as Dynamo or `torch.export` noted it."""
    return node.meta.get("example_value", node.meta.get("val"))


@uses_private_api
def plain_fake(x: Tensor) -> Tensor | None:
    """A fake tensor like `x`, outside any `torch.func` transform. None unless `x` is dense."""
    inner = torch.func.debug_unwrap(x)
    if not isinstance(inner, torch._subclasses.FakeTensor) or x.layout != torch.strided:
        return None
    return x if inner is x else inner.new_empty_strided(x.shape, x.stride())


@uses_private_api
def may_alias(node: Node, operand: Node) -> bool:
    """Whether the result of `node` may share memory with `operand`."""

    def storages(of: Node) -> set[int]:
        fakes = tree_leaves(fake_of(of))
        fakes = [torch.func.debug_unwrap(x) for x in fakes if isinstance(x, Tensor)]
        return {x.untyped_storage()._cdata for x in fakes if plain_fake(x) is not None}

    # A program that was saved and loaded has forgotten its storages.
    is_view = isinstance(node.target, OpOverload) and any(
        x.alias_info for x in node.target._schema.returns
    )
    is_item = node.target is operator.getitem and isinstance(fake_of(operand), (list, tuple))
    return ((is_view or is_item) and operand is node.args[0]) or bool(
        storages(node) & storages(operand)
    )


@contextlib.contextmanager
def faking(like: Any) -> Iterator[None]:
    """Ops in here give fake tensors. Without the Python dispatcher, some would fix their sizes."""
    with private_api():
        from torch._dispatch.python import enable_python_dispatcher

    with like.fake_mode, enable_python_dispatcher(), torch.no_grad():
        yield
