"""The operands that one of aten's nodes has saved, by their part in its op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .nodes import FACTORS, Gradients, Kind, Node, is_a, is_python, kind_of, op_of

_BOUNDS = ("min", "max", "min_val", "max_val", "threshold", "lambd")
_NARROWER = {torch.double: torch.float, torch.long: torch.int, torch.cdouble: torch.cfloat}


def bounds(node: Node) -> list[tuple[Tensor, Any]]:
    """The operand of aten's clamp or the like, with each of its bounds."""
    if is_python(node) or not hasattr(node, "_raw_saved_self"):
        return []
    found = [x for name in _BOUNDS if (x := getattr(node, f"_saved_{name}", None)) is not None]
    found += [3] if is_a(node, "hardsigmoid") else []
    found += [-x for x in found if is_a(node, "softshrink", "hardshrink", "hardsigmoid")]
    return [(node._saved_self, bound) for bound in found]


def rivals(node: Node) -> Sequence[Tensor]:
    """What a maximum, a minimum or a clamp chooses among, in the order of its edges."""
    if not is_a(node, "maximum", "minimum", "fmax", "fmin", "clamp", "clampmin", "clampmax"):
        return []
    if is_python(node):
        return node.saved_tensors  # type: ignore[no-any-return]
    names = (
        name for name in ("self", "other", "min", "max") if hasattr(node, f"_raw_saved_{name}")
    )
    return [getattr(node, f"_saved_{name}") for name in names]


def saves_operand(node: Node) -> bool:
    return hasattr(node.__class__, "_raw_saved_self")


def operand(node: Node) -> Tensor:
    x: Tensor = node._saved_self
    return x


def saved_result(node: Node) -> Tensor:
    y: Tensor = node._saved_result
    return y


def points(node: Node) -> list[Tensor]:
    """The operands of aten's `dist`, `cdist` or `pdist`."""
    names = (name for name in ("self", "other", "x1", "x2") if hasattr(node, f"_raw_saved_{name}"))
    return [getattr(node, f"_saved_{name}") for name in names]


def row_dims(node: Node, ndim: int) -> list[int]:
    dims = node.row_dims if hasattr(node, "row_dims") else getattr(node, "_saved_dim", None)
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    # torch hands a negative dim back as an unsigned number.
    return sorted((d - 2**64 if d >= 2**63 else d) % ndim for d in dims) if ndim else []


def factor(node: Node, right: bool) -> tuple[Tensor, complex]:
    """A factor of a matrix product, and the number that scales the other one's gradient."""
    name = FACTORS[op_of(node.__class__)][right]
    return getattr(node, f"_saved_{name}"), getattr(node, "_saved_alpha", 1).conjugate()


def _as_number(x: Tensor | None) -> Any:
    """torch wraps a Python number in such a tensor, also while it traces. Any other stays."""
    if x.__class__ is not Tensor or x.ndim or x.dtype not in _NARROWER:
        return x
    with torch._C._DisableTorchDispatch():
        # Only a number gives way to a narrower tensor.
        narrow = torch.empty((), dtype=_NARROWER[x.dtype], device="cpu")
        return x.item() if torch.result_type(x, narrow) == narrow.dtype else x


def constant_factor(node: Node, place: int, gradients: Gradients) -> Tensor | complex:
    """What multiplies the operand at `place`, if that has no gradient, and otherwise 1."""
    names = {"mul": ("other", "self"), "dot": ("tensor", "self"), "div": (None, "self")}
    name = names.get(op_of(node.__class__), (None, None))[place] if len(gradients) == 2 else None
    if name is None or is_python(node) or gradients[1 - place] is not None:
        return 1
    return _as_number(getattr(node, f"_saved_{name}"))  # type: ignore[no-any-return]


def trained_factors(node: Node) -> Sequence[Tensor]:
    """Those of aten's `mul`, if both have a gradient."""
    is_product = node.__class__.__name__ == "MulBackward0"
    has_both = is_product and all(child is not None for child, _ in node.next_functions)
    return (node._saved_self, node._saved_other) if has_both else ()


def scales_by_a_number(node: Node) -> bool:
    """Whether it multiplies or divides by an ordinary number, and so is no more than a sum."""
    name = node.__class__.__name__
    if name in ("MulBackward1", "DivBackward1"):
        factor = node._saved_other
    elif name in ("MulBackward0", "DivBackward0") and node.next_functions[1][0] is None:
        factor = _as_number(node._raw_saved_other.data)
    else:
        return False
    return isinstance(factor, (int, float)) and 1e-4 < abs(factor) < 1e4  # As float16 holds.


def exponentials_in(node: Node) -> list[Node]:
    """Their nodes, if its result is a constant plus some `exp`s, as in `1 + exp(x)`."""
    terms = [node]
    for _ in range(4):  # A long chain of sums is no such formula.
        sums = [x for x in terms if kind_of(x.__class__) is Kind.SUM or scales_by_a_number(x)]
        terms = [x for x in terms if x not in sums]
        terms += [child for x in sums for child, _ in x.next_functions if child is not None]
    return terms if all(is_a(x, "exp", "expm1") for x in terms) else []


def fraction(node: Node) -> tuple[Tensor | float, Tensor]:
    """The dividend and the divisor of aten's `div` or `reciprocal`."""
    if is_a(node, "div"):
        return node._saved_self, node._saved_other
    return 1, saved_result(node).reciprocal()
