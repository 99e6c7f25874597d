"""Strong zeros: where the upstream gradient is 0, an infinite or NaN slope still gives 0.

A hook on each autograd node repairs what the node has computed, so
the forward pass pays nothing, and the calls inside composite ops are covered too.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..compat import nodes
from ..compat.nodes import Gradients, Kind, Node
from ..compat.tracing import constant_when_compiled, is_exporting
from ..core.arguments import require_tensor
from . import repairs


def strong_zeros(loss: Tensor) -> Tensor:
    """`loss`, in whose backward pass a zero from upstream stays zero, whatever slope it meets.

    So an element that `where` has masked out cannot spread NaN. This changes the graph behind
    `loss`, for every pass through it, and replaces only what would have been NaN.
    """
    require_tensor("strong_zeros", loss)
    if is_exporting() and torch.is_grad_enabled() and loss.requires_grad:
        raise RuntimeError(
            "strong_zeros(): an exported program cannot carry this gradient rule. "
            "For inference, export under torch.no_grad()."
        )
    if torch.compiler.is_dynamo_compiling():
        _keep_whole()
    return _for_good(loss)


def _for_good(loss: Tensor) -> Tensor:
    if nodes.under_compiled_autograd():
        raise RuntimeError("strong_zeros(): compiled autograd cannot carry this gradient rule")
    _hook_for_good([loss])
    return loss


@constant_when_compiled
def _keep_whole() -> None:
    """Dynamo runs this as it traces, and then leaves `_for_good` for AOTAutograd to call."""
    torch.compiler.allow_in_graph(_for_good)


def _hook_for_good(results: Iterable[object]) -> None:
    roots = [x.grad_fn for x in results if isinstance(x, Tensor)]
    found = list(walk(roots, skip=lambda node: _HOOKED in node.metadata))
    for node, kind in found:
        if obstacle := why_not(node, kind):
            raise RuntimeError(f"strong_zeros(): {obstacle}")
    for node, kind in found:
        node.metadata[_HOOKED] = True
        if kind is Kind.CHECKPOINT:
            node.run_function = functools.partial(_recompute, node.run_function)
        elif hook(node, kind):
            node.register_hook(_hook_next_order)


_HOOKED = "primrefs.strong_zeros"


def _recompute(function: Callable[..., Any], *args: Any) -> Any:
    results = function(*args)
    _hook_for_good([results] if isinstance(results, Tensor) else results)
    return results


def _hook_next_order(gradients: Gradients, upstream: Gradients) -> None:
    if torch.is_grad_enabled():
        _hook_for_good(gradients)


def walk(
    roots: Iterable[Node], skip: Callable[[Node], bool] | None = None
) -> Iterator[tuple[Node, Kind]]:
    """Each node behind `roots` that concerns strong zeros, up to those to `skip`."""
    seen = {None, *roots}
    pending = [node for node in seen if node is not None]
    kind_of = nodes.kind_of
    while pending:
        node = pending.pop()
        kind = kind_of(node.__class__)
        if kind is not None:
            if skip is not None and skip(node):
                continue
            yield node, kind
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                pending.append(child)


def why_not(node: Node, kind: Kind) -> str | None:
    """What keeps strong zeros out of a node that runs a whole graph of its own."""
    if kind is Kind.COMPILED and type(node) not in nodes.with_strong_zeros:
        return (
            "a part of this graph was compiled without strong zeros. Compile it with "
            "backend='primrefs' and options={'semantics': 'stable'}."
        )
    if kind is Kind.UNREGISTERED and "DifferentiableGraph" in node.name():
        return "a part of this graph is TorchScript, which cannot carry strong zeros."
    return None


_EXEMPT = "primrefs.finite_slopes"


def exempt(node: Node) -> None:
    """Spare a node its hook. The caller has seen that all of its slopes are finite."""
    if node is not None:
        node.metadata[_EXEMPT] = True


def hook(node: Node, kind: Kind) -> Any:
    """Give `node` strong zeros, if it is of a kind that takes them. Returns the hook's handle."""
    if _EXEMPT in node.metadata:
        return None
    if kind is Kind.ROWWISE:
        return node.register_hook(repairs.of_rows)
    if kind is Kind.ELEMENTWISE:
        if len(node.next_functions) > 1:
            if nodes.scales_by_a_number(node):
                return None
            nodes.allow_second_run(node)
        return node.register_hook(repairs.of_elements)
    if kind is Kind.MATRIXWISE:
        return node.register_hook(repairs.of_matrices)
    if kind is Kind.PRODUCT:
        nodes.allow_second_run(node)
        return node.register_hook(repairs.of_product)
    if kind is Kind.IN_PLACE_ON_VIEW and nodes.may_wrap_elementwise(node):
        nodes.allow_second_run(getattr(node, "_wrapped_node", node))
        return node.register_hook(repairs.of_view)
    return None
