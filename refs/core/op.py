"""`Op`: an op's aten names, signature and definition, and what may be attached to it."""

import functools
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

import torch
from torch import Tensor

from ..compat.engine import is_tracing
from ..compat.nodes import growth_of
from ..compat.tracing import constant_when_compiled, whole_for_our_backends
from ..semantics import STABLE, Semantics, require_semantics
from ..zeros import calls, passes
from ..zeros.hinges import may_be_hinge
from ..zeros.marks import Mask, ties_among
from . import outputs
from .arguments import as_operand, require_dtype, require_tensor
from .call import Call
from .evaluators import current_evaluator, shortcut
from .functions import public_function
from .promotion import FLOATS, Operand, autocast

TensorOrNumber = Annotated[Tensor, Operand]
"""An operand that the caller may give as a number. The definition gets a tensor all the same."""

Group = Literal["activations", "norms", "distances", "losses", "attention"]

_P = ParamSpec("_P")
_Result = TypeVar("_Result", bound=Tensor | None)
_Function = TypeVar("_Function", bound=Callable[..., Any])
Predicate = Callable[[Call], bool]


@dataclass(frozen=True, kw_only=True)
class Signature(ABC):
    """The decorator that makes an `Op`. It supplies all of the op but its mathematics.

    The definition's parameters become those of the public function. One that is annotated as a
    tensor is an operand, and takes part in promotion. A keyword `call` gets the `Call`.
    """

    aten: str | Sequence[str] = ()
    """The op's packets in `torch.ops.aten`."""
    part_of: str | None = None
    """Another op, whose name in `ops=` selects this one too."""
    built_on: str | None = None
    """Another op, which torch's function for this one calls. This one's name selects it too."""
    group: Group | None = None
    """A name in `ops=` that selects this op among others."""
    guards_kernel: bool = False
    """The definition calls aten's kernel for this very op, so a table can have no entry for it."""
    aten_suffices: bool = False
    """aten's value and gradient meet the spec, so `use()` leaves the op alone."""
    aten_within: tuple[float, float] | None = None
    """They do so between these ends. On CPU `use()` looks, and leaves such a call to aten."""
    only_complex: bool = False
    """They do so for real operands, whose calls nothing replaces."""
    aten_off_cpu: bool = False
    """Off CPU `use()` leaves the op to aten, since a cure would cost several launches."""
    left_to_aten: str | None = None
    """`use()` keeps aten's fused kernel, and this says for which calls, on CPU and off it."""
    exported: bool = True
    """False for a step that other ops share. It has a fast path, but no name in `refs`."""
    only_arranges: bool = False
    """Other ops do all of its work, so no evaluator sees it and no call of it is recorded."""
    takes_out: bool = True
    saves_result: bool = False
    """torch's backward keeps the result and not the input, which a program may then overwrite."""
    exact_out_dtype: bool = False
    """`out=` must have the dtype of the result."""
    dtypes: Sequence[torch.dtype] = FLOATS
    """The result dtypes that aten has a kernel for."""
    integers_to_float: bool = False
    autocasts: bool = False
    """A GPU's autocast runs the op in float32."""
    inplace: bool = False
    """There is also a function with a trailing underscore."""
    inplace_flag: bool = False
    """As in `torch.nn.functional`, the public function takes `inplace=` and no `out=`."""
    conventions: Sequence[str] = ()
    """The fields of `Semantics` that can make the gradient another than torch's formula gives."""

    steep: Callable[..., Mask] | None = None
    """From the arguments, by name, to where the value is finite and its slope in `input` is not."""
    drops: Callable[..., Mapping[str, Mask]] | None = None
    """From the same to the elements of each operand that a constant, such as a weight, drops.

    A selection needs it if it gives no gradient at a corner, which is no mask.
    """

    def __call__(self, definition: Callable[_P, Any]) -> "Op[_P]":
        return Op(self, definition)

    def parameters(self, own: list[Parameter]) -> list[Parameter]:
        """The public function's parameters, from the definition's."""
        return own

    def row_dims(self, arguments: Mapping[str, Any]) -> Sequence[int] | None:
        """Those whose elements it mixes, if any. An empty list mixes all of every operand."""
        return None

    def is_selection(self) -> bool:
        return False

    def has_corners(self) -> bool:
        return self.drops is not None and self.is_selection()

    def admit(self, call: Call) -> None:  # noqa: B027
        """Check and normalize the arguments that are not operands."""

    @abstractmethod
    def evaluate(self, call: Call, compute: Callable[[dict[str, Any]], Tensor]) -> Tensor:
        """Convert the arguments, `compute` on them, and give the result its dtype and strides."""


class Slope(NamedTuple):
    gradients: Callable[..., Any]
    value: Callable[..., Tensor] | None
    ordinary: tuple[float, float] | None
    needs_float64: bool


class Op(Generic[_P]):
    """Calling one runs it as a part of another definition, on tensors as they are."""

    def __init__(self, signature: Signature, definition: Callable[_P, Tensor]) -> None:
        self.signature, self.definition = signature, definition
        self.name, doc = definition.__name__, definition.__doc__
        self.aten = (signature.aten,) if isinstance(signature.aten, str) else (*signature.aten,)
        self.quirks: list[Callable[[Call], None]] = []
        self.variants: list[tuple[Predicate, Callable[..., Tensor]]] = []
        self.slope: Slope | None = None
        self._is_named = _NAMED.setdefault(self.name, self) is self

        own = [p for p in inspect.signature(definition).parameters.values() if p.name != "call"]
        self._main, self.names = _with_call(definition), [p.name for p in own]
        self._operands = [
            (p.name, TensorOrNumber in kinds, NoneType in kinds)
            for p in own
            if (kinds := _alternatives(p.annotation)) and kinds[0] in (Tensor, TensorOrNumber)
        ]

        public = signature.parameters([p.replace(annotation=_public(p.annotation)) for p in own])
        self.public_names = [p.name for p in public]
        self._defaults = {p.name: _IN_A_PART.get(p.name, p.default) for p in public}
        self.kernel = public_function(self.name, public, self._run, doc, signature.takes_out)
        """Takes the arguments of the aten op, and `semantics=`."""
        self.kernel.__annotations__["return"] = definition.__annotations__.get("return", Tensor)
        self.functions = [self.kernel]
        """What `refs` exports."""
        if signature.inplace_flag:
            flag = Parameter("inplace", public[0].kind, default=False, annotation=bool)
            self.functions = [public_function(self.name, [*public, flag], self._run, doc, False)]
        if signature.inplace:
            public, doc = [public[0].replace(annotation=Tensor), *public[1:]], f"`{self.name}`"
            in_place = public_function(
                f"{self.name}_", public, self._run, f"{doc}, in place.", False
            )
            self.functions.append(in_place)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        outer: Any = kwargs.pop("call", None)
        call = self.bare_call(STABLE if outer is None else outer.semantics, args, kwargs)
        result = None if self.signature.only_arranges else shortcut(self, call)
        return self._compute(call, call.arguments) if result is None else result

    def bare_call(
        self, semantics: Semantics, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call:
        """A call with the definition's own arguments, which need no checks and no promotion."""
        given = {**self._defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        operands = [name for name, _, _ in self._operands if given[name] is not None]
        call = Call(self.name, semantics, given, None, False, FLOATS, False, operands, [])
        call.dtype = call.tensors()[0].dtype
        return call

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    def admit(self, semantics: Semantics, *args: Any) -> Call:
        """Check the arguments of the public function, and compute nothing."""
        given = {**self._defaults, **dict(zip(self.public_names, args, strict=False))}
        return self._admit(self.name, given, semantics, None)

    def _admit(
        self, name: str, arguments: dict[str, Any], semantics: Semantics, out: Tensor | None
    ) -> Call:
        require_semantics(semantics)
        signature, input = self.signature, arguments[self.names[0]]
        in_place = name != self.name or bool(arguments.get("inplace"))
        if in_place:
            name = f"{self.name}_"
            require_tensor(name, input)
        dtypes, to_float = signature.dtypes, signature.integers_to_float
        call = Call(name, semantics, dict(arguments), out, in_place, dtypes, to_float, [], [])
        call.exact_out_dtype = signature.exact_out_dtype
        self._admit_operands(call)
        signature.admit(call)
        call.promote()
        for quirk in self.quirks:
            quirk(call)
        require_dtype(name, call.dtype, call.dtypes)
        return call

    def _run(
        self, name: str, arguments: dict[str, Any], semantics: Semantics, out: Tensor | None
    ) -> Tensor:
        call = self._admit(name, arguments, semantics, out)
        name, in_place, input = call.name, call.in_place, arguments[self.names[0]]
        plain = out is None and not in_place and self._is_named
        if plain and torch.compiler.is_dynamo_compiling() and _stays_whole():
            return run_whole(name, [getattr(semantics, x) for x in _CONVENTIONS], **arguments)
        if self.signature.only_arranges:
            result: Tensor | None = self._evaluate(call, call.arguments)
        else:
            result = shortcut(self, call)
        if result is None:
            result = self.recorded(functools.partial(self._evaluate, call), call.arguments, True)
        if in_place:
            return outputs.write_in_place(name, result, input)
        return outputs.write_out(name, result, out, call.exact_out_dtype)

    def _evaluate(self, call: Call, arguments: dict[str, Any]) -> Tensor:
        call.arguments = arguments
        return self.signature.evaluate(call, lambda converted: self._compute(call, converted))

    def recorded(
        self, compute: Callable[[dict[str, Any]], _Result], arguments: dict[str, Any], always: bool
    ) -> _Result:
        """`compute(arguments)`, of which the backward pass is told what it cannot see for itself.

        A definition needs that `always`, and a single node only where it has an edge.
        """
        if not passes.wants_records():
            return compute(arguments)
        if self.signature.has_corners():
            # Its node takes each 0 for a corner, which costs no memory and loses few cures.
            is_needed = may_be_hinge(arguments["input"])
        else:
            tracked = sum(isinstance(x, Tensor) and x.requires_grad for x in arguments.values())
            is_needed = tracked > self.signature.is_selection()
        return self._record(compute, arguments, always) if is_needed else compute(arguments)

    def _record(
        self, compute: Callable[[dict[str, Any]], _Result], arguments: dict[str, Any], always: bool
    ) -> _Result:
        signature = self.signature
        if is_tracing():
            edges = calls.later(self._edges, arguments)
            if signature.steep is not None:
                passes.follow()
        else:
            found = self._edges(arguments)
            if found.steep is not False:
                passes.follow()
            elif found.are_none() and not always:
                return compute(arguments)
            edges = functools.partial(calls.Edges, *found)
        growth = None if signature.is_selection() else growth_of(self.name)
        result: _Result = calls.recorded(
            compute, arguments, calls.Record(growth, signature.row_dims(arguments), edges)
        )
        return result

    def _edges(self, arguments: dict[str, Any]) -> calls.Edges:
        steep, drops = self.signature.steep, self.signature.drops
        tracked = {name: x for name, x in arguments.items() if getattr(x, "requires_grad", False)}
        return calls.Edges(
            steep is not None and steep(**arguments),
            drops(**arguments) if drops else {},
            ties_among(tracked) if self.signature.is_selection() else {},
        )

    def _admit_operands(self, call: Call) -> None:
        # torch's autocast passes over a call that says where its result goes, or in what dtype.
        free = call.out is None and not call.in_place and call.arguments.get("dtype") is None
        for name, takes_number, optional in self._operands:
            operand = call.arguments[name]
            if operand is None and optional:
                continue
            if not takes_number:
                require_tensor(call.name, operand)
            operand = as_operand(call.name, operand) if takes_number else operand
            if not isinstance(operand, Tensor):
                call.numbers.append(name)
            elif call.in_place:
                (operand,) = outputs.kept_for_backward([operand])
            elif free and self.signature.autocasts:
                operand = autocast(operand)
            call.arguments[name] = operand
            call.operands.append(name)
        if call.numbers == call.operands:
            require_tensor(call.name, call.arguments[call.operands[-1]])

    def _compute(self, call: Call, converted: dict[str, Any]) -> Tensor:
        args = [converted[name] for name in self.names]
        if self.signature.only_arranges:
            return self.define(call, *args)
        return current_evaluator().run(self, call, *args)

    def define(self, call: Call, *args: Any) -> Tensor:
        """The first variant that applies to the call, or else the main definition."""
        if self.signature.has_corners() and args[0].requires_grad and passes.wants_records():
            named = dict(zip(self.names, args, strict=True))
            return self._record(lambda given: self._by_formula(call, *given.values()), named, True)
        return self._by_formula(call, *args)

    def _by_formula(self, call: Call, *args: Any) -> Tensor:
        for applies, formula in self.variants:
            if applies(call):
                return formula(call, *args)
        return self._main(call, *args)


_IN_A_PART = {"keepdim": True, "reduction": "none"}
_NAMED: dict[str, Op[...]] = {}
_CONVENTIONS = tuple(vars(Semantics()))


def run_whole(name: str, conventions: Sequence[Any], /, **arguments: Any) -> Tensor:
    """A ref as one node of Dynamo's graph, so that our backend can give it its fast path."""
    semantics = Semantics(**dict(zip(_CONVENTIONS, conventions, strict=True)))
    return _NAMED[name]._run(name, arguments, semantics, None)


@constant_when_compiled
def _stays_whole() -> bool:
    return whole_for_our_backends(run_whole)


def variant(*ops: Op[...], when: Predicate) -> Callable[[_Function], _Function]:
    """Use this formula in place of the main definition. The first variant that applies wins."""

    def attach(formula: _Function) -> _Function:
        for op in ops:
            op.variants.append((when, _with_call(formula)))
        return formula

    return attach


def quirk(*ops: Op[...]) -> Callable[[_Function], _Function]:
    """Show each call to this function first. It may refuse the call, or change it."""

    def attach(function: _Function) -> _Function:
        for op in ops:
            op.quirks.append(function)
        return function

    return attach


def slope(
    op: Op[...],
    *,
    value: Callable[..., Tensor] | None = None,
    ordinary: tuple[float, float] | None = None,
    needs_float64: bool = True,
) -> Callable[[_Function], _Function]:
    """State an elementwise op's gradients for real floats, from the upstream and its arguments.

    `use()` pairs them with aten's value, and our backends with the definition's. A `value` takes
    the place of both. Where all operands are `ordinary`, torch's op is accurate in float64.
    """

    def attach(gradients: _Function) -> _Function:
        op.slope = Slope(
            _with_call(gradients), value and _with_call(value), ordinary, needs_float64
        )
        return gradients

    return attach


def _with_call(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`formula` as a function of the call and then its own arguments."""
    own = inspect.signature(formula).parameters
    names = [name for name in own if name != "call"]
    if any(own[name].kind is Parameter.KEYWORD_ONLY for name in names):
        return lambda call, *args: formula(**dict(zip(names, args, strict=True)), call=call)
    if "call" in own:
        return lambda call, *args: formula(*args, call=call)
    return lambda call, *args: formula(*args)


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _public(annotation: Any) -> Any:
    """What the caller may pass, which an `Annotated` type gives after what the definition gets."""
    kinds = [get_args(x)[1] if get_origin(x) is Annotated else x for x in _alternatives(annotation)]
    return functools.reduce(operator.or_, kinds)
