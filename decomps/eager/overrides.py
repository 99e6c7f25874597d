"""The refs as aten kernels, functional, in place and with `out=`."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ...refs import prims
from ...refs.compat.engine import is_tracing
from ...refs.compat.tracing import beyond_reverse_mode
from ...refs.core import Op, outputs
from ...refs.core.evaluators import Evaluator
from ...refs.core.promotion import BOOL, COMPLEX, FLOATS, INTEGERS
from ...refs.idioms.noise import without_zeros
from ...refs.semantics import Semantics
from ..compat.dispatcher import Kernel, redefines_ops
from ..compat.operators import arguments
from ..kernels import reading
from ..kernels.fused import FUSED, Ways
from ..kernels.interface import FastPath, path_of
from ..table.catalog import Overload
from ..table.tables import bind
from .closed_forms import (
    EAGER,
    attempt,
    by_aten,
    is_atens,
    is_small_and_ordinary,
    is_tracked,
    taking_sparse_gradients,
)
from .ranges import in_range_first
from .ties import passing_finite_ties

Overrides = dict[OpOverload, Kernel]

_DTYPES = frozenset(BOOL + INTEGERS + FLOATS + COMPLEX)


def overrides(
    overloads: Iterable[Overload], semantics: Semantics, evaluator: Evaluator
) -> Overrides:
    """A kernel for each variant of these overloads. Autograd through it gives the gradient.

    One that returns `NotImplemented` leaves the call to torch.
    """
    kernels = {}
    for overload in overloads:
        if not overload.entry.is_backward:
            kernels.update(_variants(bind(overload, semantics, evaluator), overload, semantics))
    return kernels


def eager_overrides(overloads: Iterable[Overload], semantics: Semantics) -> Overrides:
    """`overrides` by the eager fast paths. They are tried before any argument is processed.

    A kernel may also return a `partial`, which makes the result from torch's own kernel.
    """
    kernels = {}
    for overload in overloads:
        entry, op = overload.entry, overload.entry.op
        if entry.is_backward or (op is not None and op.signature.aten_suffices):
            continue
        if op is not None and op.signature.left_to_aten:
            kernels.update(_keeping_fused(overload, semantics))
            continue
        kernel = bind(overload, semantics, EAGER)
        if op is None:
            kernels.update(_variants(kernel, overload, semantics))
            continue
        is_own = entry.ref is op.kernel
        variants = _variants(
            _fast_first(op, kernel, semantics) if is_own else kernel, overload, semantics
        )
        if is_own or not op.aten:
            variants[overload.functional] = _small_first(path_of(op), variants[overload.functional])
        if is_own:
            variants = {key: _aten_first(path_of(op), x, semantics) for key, x in variants.items()}
        if is_own and op.signature.aten_within is not None:
            variants = {
                key: in_range_first(path_of(op), x, semantics, key is overload.in_place)
                for key, x in variants.items()
            }
        kernels.update({key: x for key, x in variants.items() if key not in path_of(op).spared})
    return kernels


def _variants(functional: Kernel, overload: Overload, semantics: Semantics) -> Overrides:
    if overload.entry.name == "exponential":
        return {op: functools.partial(_torchs_samples, op) for op in overload.variants}
    kernel, op = functional, overload.entry.op
    if op and "clamp_tie" in op.signature.conventions and semantics.clamp_tie == "input":
        kernel = passing_finite_ties(kernel)
    if op and op.signature.only_complex:
        kernel = _if_complex(kernel)
    kernels = {overload.functional: kernel}
    if overload.in_place is not None:
        kernels[overload.in_place] = _in_place(kernel)
    if overload.out is not None:
        kernels[overload.out] = _with_out(kernel, arguments(overload.out)[-1].name)
    return kernels


def _keeping_fused(overload: Overload, semantics: Semantics) -> Overrides:
    way = FUSED.get(overload.functional.__name__)
    if way is None:
        return {}
    definition = bind(overload, semantics, EAGER)

    def run(args: Sequence[Any], kwargs: dict[str, Any], aten: Kernel) -> Any:
        if is_tracing():
            return definition(*args, **kwargs)
        return way.run(Ways(aten, definition, semantics), *args, **kwargs)

    def functional(*args: Any, **kwargs: Any) -> Any:
        return functools.partial(run, args, kwargs) if way.takes(args[0]) else NotImplemented

    @functools.wraps(definition)
    def for_a_twin(*args: Any, **kwargs: Any) -> Any:
        return run(args, kwargs, overload.functional) if way.takes(args[0]) else NotImplemented

    return _variants(for_a_twin, overload, semantics) | {overload.functional: functional}


def _if_complex(ours: Kernel) -> Kernel:
    return functools.wraps(ours)(lambda x: ours(x) if x.is_complex() else NotImplemented)


def _torchs_samples(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """A seed gives the samples that it gives on torch. A table alone has to draw its own."""
    return without_zeros(prims.stock(functools.partial(op, *args, **kwargs)))


def _fast_first(op: Op[...], general: Kernel, semantics: Semantics) -> Kernel:
    @functools.wraps(general)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = attempt(op, semantics, args, kwargs)
        return taking_sparse_gradients(general(*args, **kwargs)) if result is None else result

    return kernel


def _small_first(path: FastPath, ours: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not is_small_and_ordinary(path, args):
            return ours(*args, **kwargs)
        return functools.partial(by_aten, path, args)

    return kernel


def _aten_first(path: FastPath, ours: Kernel, semantics: Semantics) -> Kernel:
    is_cpu_only = path.op.signature.aten_off_cpu

    def leaves(args: Sequence[Any]) -> bool:
        return (is_cpu_only and not reading.may_read(args[0])) or is_atens(path, semantics, args)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return NotImplemented if leaves(args) else ours(*args, **kwargs)

    kernel.leaves = leaves  # type: ignore[attr-defined]
    return kernel


def _in_place(functional: Kernel) -> Kernel:
    def kernel(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        operands: Sequence[Any] = [input, *args]
        if is_tracked(operands) or beyond_reverse_mode():
            operands = outputs.kept_for_backward(operands)
        result = functional(*operands, **kwargs)
        if result is NotImplemented:
            return NotImplemented
        return outputs.write_in_place(functional.__name__ + "_", result, input)

    return kernel


def _with_out(functional: Kernel, keyword: str) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop(keyword)
        result = functional(*args, **kwargs)
        if result is NotImplemented:
            return NotImplemented
        return outputs.write_out(functional.__name__, result, out)

    return kernel


def refs_take(args: Iterable[object]) -> bool:
    """Sparse, nested, quantized and masked tensors, and rare dtypes, stay with torch's kernels."""
    for x in args:
        if isinstance(x, Tensor):
            if x.layout != torch.strided or x.is_nested or x.dtype not in _DTYPES:
                return False
            if type(x) is not Tensor and redefines_ops(x):
                return False
    return True
