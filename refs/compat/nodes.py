"""All that strong zeros need from torch's private APIs: what an autograd node is and does."""

import contextlib
import enum
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from .missing_api import private_function, uses_private_api

Node = Any
Gradients = Sequence[Tensor | None]


class Kind(enum.Enum):
    SUM = enum.auto()
    """It passes each element on in its place, perhaps scaled by a number."""
    MOVE = enum.auto()
    """It moves elements about, and drops none."""
    SELECTION = enum.auto()
    ELEMENTWISE = enum.auto()
    ROWWISE = enum.auto()
    PRODUCT = enum.auto()
    MATRIXWISE = enum.auto()
    """A factorization or the like, of each matrix in a batch."""
    IN_PLACE_ON_VIEW = enum.auto()
    OTHER = enum.auto()
    """Any other of aten's that can safely be run again."""
    CHECKPOINT = enum.auto()
    """A reentrant one. Its graph is built, and run, in the middle of the backward pass."""
    COMPILED = enum.auto()
    OPAQUE = enum.auto()
    """A program's own `autograd.Function`, TorchScript's node, or the like."""
    LEAF = enum.auto()

    __hash__ = object.__hash__  # An enum's own is written in Python, and runs for every node.


class Growth(enum.Enum):
    """How an op behaves towards its singular points."""

    LINEAR = enum.auto()
    ROOT = enum.auto()
    """Its slope is infinite at a finite value."""
    POWER = enum.auto()
    EXPONENTIAL = enum.auto()
    """It has a tail in which it is flatter than any power."""
    OTHER = enum.auto()
    """It may be as slow as a logarithm."""


def _names(text: str) -> frozenset[str]:
    """Node classes and aten ops differ in their capitals and underscores."""
    return frozenset(text.replace("_", "").split())


_SUMS = _names("add sub rsub neg alias clone to_copy expand conj conj_physical deg2rad rad2deg")
_MOVES = _names(
    "view unsafe_view reshape_alias t transpose permute squeeze unsqueeze flip roll rot90 repeat "
    "cat stack split split_with_sizes unbind sum mean cumsum complex view_as_real view_as_complex "
    "index_add scatter_add diag_embed sort"
)
_SELECTIONS = _names(
    "where masked_fill masked_select masked_scatter select slice as_strided unfold diagonal trace "
    "index index_select index_put index_put_impl index_fill index_copy gather take put scatter "
    "select_scatter slice_scatter diagonal_scatter copy fill zero triu tril constant_pad_nd "
    "embedding nll_loss nll_loss2d native_dropout nansum nan_to_num topk kthvalue median "
    "nanmedian cummax cummin max_pool2d_with_indices relu threshold hardshrink softshrink "
    "max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d pack_padded_sequence "
    "hardsigmoid clamp clamp_min clamp_max hardtanh max min maximum minimum fmax fmin floor ceil "
    "round trunc sign"
)
_ALSO_ELEMENTWISE = _names(
    "hardswish log_sigmoid prelu_kernel polar mse_loss smooth_l1_loss huber_loss soft_margin_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits dot vdot leaky_relu"
)
_ROW_OPS = _names(
    "softmax safe_softmax log_softmax logsumexp logcumsumexp amax amin aminmax norm "
    "linalg_vector_norm prod cumprod var std var_mean std_mean linalg_cross"
)
FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "addmv": ("mat", "vec"),
}
_EXPONENTIALS = _names(
    "exp exp2 expm1 sigmoid tanh erf erfc softplus log_sigmoid elu celu silu gelu mish softmax "
    "safe_softmax log_softmax logsumexp logaddexp logcumsumexp cross_entropy "
    "binary_cross_entropy_with_logits ndtr selu scaled_elu"
    " soft_margin_loss multilabel_soft_margin_loss"
)
_GROWTHS = {
    **dict.fromkeys(_names("mul dot vdot leaky_relu"), Growth.LINEAR),
    **dict.fromkeys(_names("sqrt acos asin acosh"), Growth.ROOT),
    **dict.fromkeys(_names("div reciprocal rsqrt pow abs hypot atan atan2"), Growth.POWER),
    **dict.fromkeys(_EXPONENTIALS, Growth.EXPONENTIAL),
}
# Their slopes are finite if the squares of what they save are.
_SMOOTH = (_EXPONENTIALS | FACTORS.keys()) | _names(
    "mul dot vdot leaky_relu abs sin cos atan asinh lerp addcmul hardswish prelu_kernel mse_loss "
    "smooth_l1_loss huber_loss var var_mean vector_norm distances glu softsign"
)
MASKS = ("attn_bias", "attn_mask")
"""Saved tensors in which -inf is no accident."""

with_strong_zeros: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
"""The classes of compiled nodes whose backward graphs were traced with strong zeros, and for each,
whether the signs of the zeros that it gives tell a mask's from arithmetic's."""


@contextlib.contextmanager
def noting_strong_zeros(signs_zeros: bool) -> Iterator[None]:
    """AOTAutograd makes a node class for each graph, also for one that it finds in its cache."""
    before = set(BackwardCFunction.__subclasses__())
    yield
    made = set(BackwardCFunction.__subclasses__()) - before
    with_strong_zeros.update(dict.fromkeys(made, signs_zeros))


@functools.cache
def _aten_names() -> dict[str, str]:
    names = (re.split(r"::|\.", name) for name in torch._C._dispatch_get_all_op_names())
    # The shortest wins, which is the functional form.
    aten = sorted((parts[1] for parts in names if parts[0] == "aten"), key=len, reverse=True)
    return {name.replace("_", ""): name for name in aten}


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, _aten_names()[name])
    return any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())


@functools.lru_cache(maxsize=2048)
def op_of(node_class: Any) -> str:
    """The base of a logarithm or an exponential makes no difference here."""
    name: str = node_class.__name__.partition("Backward")[0].lower()
    return name.removesuffix("2") if name.endswith("exp2") else name


@functools.lru_cache(maxsize=2048)
@uses_private_api
def kind_of(node_class: Any) -> Kind:
    """An `autograd.Function` has a kind if it sets `selects`, `elementwise` or `rowwise` to True.

    The last needs `ctx.row_dims` too. Its backward is then run several times.
    """
    if function := getattr(node_class, "_forward_cls", None):
        marks = dict(selects=Kind.SELECTION, elementwise=Kind.ELEMENTWISE, rowwise=Kind.ROWWISE)  # noqa: C408
        for mark, kind in marks.items():
            if getattr(function, mark, None) is True:
                return kind
        if function is checkpoint.CheckpointFunction:
            return Kind.CHECKPOINT
        return Kind.COMPILED if hasattr(function, "_aot_id") else Kind.OPAQUE
    special = {"CopySlices": Kind.IN_PLACE_ON_VIEW, "AccumulateGrad": Kind.LEAF}
    special["Error"] = Kind.LEAF  # AOTAutograd gives it to a graph's inputs.
    if node_class.__name__ in special:
        return special[node_class.__name__]
    name = op_of(node_class)
    listed = {
        Kind.SUM: _SUMS,
        Kind.MOVE: _MOVES,
        Kind.SELECTION: _SELECTIONS,
        Kind.PRODUCT: FACTORS.keys(),
        Kind.ROWWISE: _ROW_OPS,
        Kind.ELEMENTWISE: _ALSO_ELEMENTWISE,
    }
    for kind, names in listed.items():
        if name in names or name == "copybackwards":
            return kind
    if name.startswith("linalg"):
        return Kind.MATRIXWISE
    # A recurrent kernel's backward overwrites its workspace, which we can renew only on CPU.
    # A double backward has no op.
    if name not in _aten_names() or re.search("(?<!mkldnn)rnn|lstm|gru|foreach", name):
        return Kind.OPAQUE
    if node_class.__name__.count("Backward") > 1 and not _is_pointwise(name):
        return Kind.OPAQUE
    return Kind.ELEMENTWISE if _is_pointwise(name) else Kind.OTHER


def is_python(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def is_torchscript(node: Node) -> bool:
    return "DifferentiableGraph" in node.name()


def growth_of(name: str) -> Growth:
    """For the name of an op, ours or aten's."""
    name = name.replace("_", "")
    return _GROWTHS.get(name.removesuffix("2") if name.endswith("exp2") else name, Growth.OTHER)


def growth(node: Node) -> Growth:
    if op_of(node.__class__) == "pow" and not is_python(node):
        exponent = None if hasattr(node, "_raw_saved_exponent") else node._saved_exponent
        if not isinstance(exponent, (int, float)) or 0 < exponent < 1:
            return Growth.ROOT
    return growth_of(op_of(node.__class__))


def is_smooth(node: Node) -> bool:
    """Whether its slopes are finite if the squares of what it has saved are."""
    name = op_of(node.__class__)
    if node.__class__.__name__ == "PowBackward0":
        return node._saved_exponent in (1, 2, 3)
    return name in _SMOOTH


@functools.lru_cache(maxsize=2048)
def need_no_look(node_class: type) -> tuple[str, ...]:
    """The saved tensors whose NaN or inf either does no harm, or shows in a smaller one."""
    name = op_of(node_class)
    if re.search("pool|pad|fft|leakyrelu", name):
        return ("self",)
    if re.search("(layer|group|rms)norm", name):
        return ("input", "bias")
    return ("log_probs", "result1") if "ctcloss" in name else MASKS


def is_a(node: Node, *names: str) -> bool:
    """Whether it is the node of one of these ops."""
    return op_of(node.__class__) in names


def is_input(node: Node) -> bool:
    """Whether it is that of a constant or of a leaf, perhaps transposed or cast."""
    while node is not None and len(node.next_functions) == 1:
        if kind_of(node.__class__) not in (Kind.SUM, Kind.MOVE):
            return False
        node = node.next_functions[0][0]
    return node is None or not node.next_functions


def upstream_of(node: Node, value: float) -> list[Tensor]:
    """An upstream gradient for `node` that is `value` throughout."""
    return [
        torch.full((), value, dtype=like.dtype, device=like.device).expand(like.shape)
        for like in node._input_metadata
    ]


running_node: Callable[[], Node] = private_function("_C._current_autograd_node")
"""A hook that held its own node would keep the graph alive in a reference cycle."""


def unsummed_gradients(node: Node, upstream: Gradients) -> Gradients:
    """Run `node` again. A hook sees its gradients only after the sum over broadcast dimensions."""
    found = node.apply(*upstream) if is_python(node) else node(*upstream)
    found = found if isinstance(found, tuple) else (found,)
    if not is_python(node):
        return found
    # `apply` answers for every argument, and the graph has an edge for each tensor only.
    needed = (g for g, need in zip(found, node.needs_input_grad, strict=False) if need)
    return [None if child is None else next(needed) for child, _ in node.next_functions]


class QuietMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo here.


_WITH_CORNERS = {f"{name}_backward" for name in ("threshold", "hardtanh", "hardsigmoid")}


class _OnView(QuietMode):
    first_clone: Tensor | None = None
    has_corners = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if self.first_clone is None and op is torch.ops.aten.clone.default:
            self.first_clone = result
        self.has_corners |= op.overloadpacket.__name__ in _WITH_CORNERS
        return result


def run_on_view(node: Node, upstream: Gradients) -> tuple[Gradients | None, Tensor | None, bool]:
    """`unsummed_gradients`, the view's part of the upstream, and whether it is a `relu` or such."""
    with _OnView() as mode:  # type: ignore[no-untyped-call]
        try:
            return unsummed_gradients(node, upstream), mode.first_clone, mode.has_corners
        except checkpoint.CheckpointError:
            # Up to torch 2.13, what this node has saved is out of reach, and is freed once read.
            return None, mode.first_clone, mode.has_corners
