"""Questions about tracers and transforms, which only torch's private APIs answer."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .missing_api import uses_private_api

_Function = TypeVar("_Function", bound=Callable[..., object])


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
@uses_private_api
def dynamo_reads_instance_dicts() -> bool:
    """Whether it takes `x.__dict__[name]` from the dict. Older releases ask a descriptor first."""
    from torch._dynamo.variables import dicts

    return hasattr(dicts, "DunderDictVariable")


def is_symbolic(number: object) -> bool:
    """Whether a tracer stands behind this number, so that reading it would specialize the graph."""
    if torch.compiler.is_dynamo_compiling() and isinstance(number, (int, float)):
        # Dynamo presents its symbols as plain numbers.
        return not _has_static_value(number)
    return isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool))


@uses_private_api
def _has_static_value(number: float) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


def larger(size: int, other: int) -> int:
    """Adds no guard. In torch 2.11 Dynamo refuses `sym_max` of two static sizes."""
    if torch.compiler.is_dynamo_compiling():
        return max(size, other)
    return cast(int, torch.sym_max(size, other))


def known(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for certain. Adds no guard to a traced graph."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    return _statically_true(condition)


@uses_private_api
def _statically_true(condition: bool | torch.SymBool) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


@uses_private_api
def require(condition: bool | torch.SymBool, message: str) -> None:
    """Raise a RuntimeError unless `condition` holds: at run time, if it depends on data."""
    # In torch 2.11 Dynamo refuses a closure here.
    torch._check(condition, lambda text=message: text)


def holds(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes is true. May add a guard, and is False if it depends on data."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    return _guard_or_false(condition)


@uses_private_api
def _guard_or_false(condition: bool | torch.SymBool) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


@uses_private_api
def is_transformed() -> bool:
    """Whether a `torch.func` transform is in progress."""
    return torch._C._are_functorch_transforms_active()


@uses_private_api
def require_all(condition: Tensor, message: str) -> None:
    """Raise a RuntimeError unless every element is true, without the host reading the tensor."""
    if not is_transformed():  # it has no batching rule
        torch._assert_async(condition.all(), message)


_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which Dynamo in torch 2.11 takes to be always true."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


@uses_private_api
def beyond_reverse_mode() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is in progress."""
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or torch._C._are_functorch_transforms_active()


@uses_private_api
def is_view(x: Tensor) -> bool:
    return x._base is not None


@uses_private_api
def backend_name() -> str:
    """That of the backend for which Dynamo is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return str(getattr(InstructionTranslator.current_tx().output.compiler_fn, "_compiler_name", ""))


def whole_for_our_backends(function: Callable[..., Tensor]) -> bool:
    """Whether Dynamo is tracing for a backend of ours. If so, it puts `function` in unopened."""
    is_ours = backend_name().startswith("primrefs")
    if is_ours:
        torch.compiler.allow_in_graph(function)
    return is_ours


@uses_private_api
def is_making_graph() -> bool:
    """Whether `make_fx` is tracing for a caller other than `torch.compile` or `torch.export`."""
    if torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None:
        return False
    key = torch._C._TorchDispatchModeKey.PROXY
    return bool(torch._C._get_dispatch_mode(key) or torch._ops._get_dispatch_mode_pre_dispatch(key))


def afresh(x: Any) -> Any:
    """A float tensor as a new node. AOTAutograd would merge a step that the backward pass repeats
    with the forward's, and save it."""
    return torch.neg(-x) if isinstance(x, Tensor) and x.ndim and x.is_floating_point() else x


_libraries: list[torch.library.Library] = []


def define_copy(name: str, schema: str, with_rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An op that copies its first argument. Above autograd it is `with_rule`."""
    _libraries.append(library := torch.library.Library("primrefs", "FRAGMENT"))
    library.define(name + schema)
    library.impl(name, lambda x, *others: x.clone(), "CompositeExplicitAutograd")
    library.impl(name, with_rule, "Autograd")
    op: Any = getattr(torch.ops.primrefs, name).default
    torch.library.register_vmap(
        op,
        lambda info, dims, *args: (copy_in_graph(op, *args), dims[0]),
        lib=library,
    )
    return cast(Callable[..., Tensor], op)


@uses_private_api
def copy_in_graph(op: Callable[..., Tensor], *args: object) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


@uses_private_api
def suggested_format(x: Tensor) -> torch.memory_format:
    """Channels-last if the strides of `x` are in that order, as aten's norms decide it."""
    return torch._prims_common.suggest_memory_format(x)
