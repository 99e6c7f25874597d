"""Targets that trace or compile a function. Samples go in batches, since each compile is slow."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .... import decomps
from ....opinfos.oracles.cases import Arguments
from ....opinfos.oracles.expected import Quantity
from ....opinfos.spec import OpSpec
from ....refs.semantics import PRESETS
from ..evaluation import Outcome, Request, fresh, gradients, observe, tracked
from ..source import Snippet
from .eager import Target, import_op
from .stacking import stack, stacked_cotangent, stacking_key, unstack

Function = Callable[..., Any]
Wrapper = Callable[[Function, Sequence[Tensor]], Function]
"""From a function and example inputs to the function as a backend runs it."""


class TracedTarget(Target):
    has_gradients: bool | None = None
    """None if only trying can tell."""

    def __init__(self, name: str, wrapper: Wrapper, loader: Sequence[str]) -> None:
        self.name, self._wrapper, self._loader = name, wrapper, loader

    def wrap(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Function:
        return self._wrapper(function, inputs)

    def wrapper_source(self, semantics: str) -> Sequence[str]:
        """Lines that define `run` from `f` and `inputs`."""
        return [*self._loader, "run = backend(f, inputs)"]

    def lacks(self, error: Exception) -> bool:
        """Whether this error says that the target has no such op or dtype."""
        return isinstance(error, NotImplementedError)

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        imports, name = ([], spec.aten) if spec.aten else ([import_op(spec)[0]], import_op(spec)[1])
        inputs = f"inputs = [{', '.join(snippet.names)}]"
        return [*imports, snippet.function("f", name), inputs, *self.wrapper_source(semantics)]

    def run(
        self, spec: OpSpec, requests: Sequence[Request], semantics: str
    ) -> list[Outcome | None]:
        # A batch fails as a whole, so bad calls go alone, and others that may raise go together.
        batches: dict[object, list[int]] = {}
        for number, request in enumerate(requests):
            key = number if request.region == "errors" else str(request.may_raise)
            batches.setdefault(key, []).append(number)
        outcomes: dict[int, Outcome | None] = {}
        for numbers in batches.values():
            found = self._bisect(spec, [requests[n] for n in numbers], semantics)
            outcomes.update(zip(numbers, found, strict=True))
        return [outcomes[number] for number in range(len(requests))]

    def _bisect(
        self, spec: OpSpec, requests: Sequence[Request], semantics: str
    ) -> list[Outcome | None]:
        """Split a failing batch until each error is pinned on its own request."""
        attempt = self._attempt(spec, requests, semantics)
        if not isinstance(attempt, Exception):
            return [*attempt]
        if len(requests) == 1:
            lacking = self.lacks(attempt) and not requests[0].may_raise
            with_gradients = bool(self.has_gradients) and requests[0].differentiable
            return [None if lacking else Outcome(attempt, with_gradients=with_gradients)]
        # If even the plainest call is lacking, so is the op in this dtype.
        is_whole = self.lacks(attempt) and requests[0].region == "ordinary"
        if is_whole and self._bisect(spec, requests[:1], semantics) == [None]:
            return [None] * len(requests)
        middle = len(requests) // 2
        halves = (requests[:middle], requests[middle:])
        return [outcome for half in halves for outcome in self._bisect(spec, half, semantics)]

    def _attempt(
        self, spec: OpSpec, requests: Sequence[Request], semantics: str
    ) -> list[Outcome] | Exception:
        failure = Exception()
        for requires_grad in [True, False] if self.has_gradients is None else [self.has_gradients]:
            try:
                with torch.set_grad_enabled(requires_grad), _quiet():
                    return self._run_batch(spec, requests, semantics, requires_grad)
            except Exception as error:
                failure = error
        return failure

    def _run_batch(
        self, spec: OpSpec, requests: Sequence[Request], semantics: str, requires_grad: bool
    ) -> list[Outcome]:
        groups: dict[object, list[int]] = {}
        for number, request in enumerate(requests):
            groups.setdefault(stacking_key(spec, request) or number, []).append(number)
        stacks = [[requests[number] for number in numbers] for numbers in groups.values()]
        outcomes: dict[int, Outcome] = {}
        found = self._run_stacks(spec, stacks, semantics, requires_grad)
        for numbers, members, outcome in zip(groups.values(), stacks, found, strict=True):
            outcomes.update(zip(numbers, unstack(members, outcome), strict=True))
        return [outcomes[number] for number in range(len(requests))]

    def _run_stacks(
        self, spec: OpSpec, stacks: Sequence[Sequence[Request]], semantics: str, requires_grad: bool
    ) -> list[Outcome]:
        requests = [stack(members) for members in stacks]
        calls = [
            r.call._replace(args=tuple(fresh(r.call.args, requires_grad and r.differentiable)))
            for r in requests
        ]
        inputs = [x for call in calls for x in call.args if isinstance(x, Tensor)]
        function = _batched(spec.torch_op or spec.op, calls)
        results = self.wrap(function, inputs, semantics)(*inputs)
        results = [results] if len(calls) == 1 else results
        outcomes = [
            observe(result, call.args, request)
            for result, call, request in zip(results, calls, requests, strict=True)
        ]

        live = [n for n, result in enumerate(results) if getattr(result, "requires_grad", False)]
        wanted = [(n, position, x) for n in live for position, x in tracked(calls[n].args).items()]
        if wanted:
            seeds = [stacked_cotangent(stacks[n], results[n]) for n in live]
            found = gradients([results[n] for n in live], [x for _, _, x in wanted], seeds)
            for (n, position, _), gradient in zip(wanted, found, strict=True):
                outcomes[n].results[Quantity("gradient", (position,))] = gradient
        return outcomes


def _batched(op: Function, calls: Sequence[Arguments]) -> Function:
    """One function of all the calls' tensors, generated so that numbers are literals in it."""
    names: list[str] = []
    lines: list[str] = []
    for call in calls:
        snippet = Snippet(call, prefix=f"x{len(lines)}_")
        names += snippet.names
        lines.append(snippet.call("op"))
    scope = {"op": op, "torch": torch, "inf": float("inf"), "nan": float("nan")}
    exec(f"def f({', '.join(names)}): return {', '.join(lines)}", scope)
    function: Function = scope["f"]  # type: ignore[assignment]
    return function


class Compiled(TracedTarget):
    def __init__(self, backend: str) -> None:
        self.name, self._backend = f"compile:{backend}", backend
        if backend == "primrefs":
            self.presets, self.has_gradients = ("stable", "aten"), True
        elif backend == "inductor":
            self.has_gradients = True

    def _options(self, semantics: str) -> dict[str, Any]:
        options = {"options": {"semantics": semantics}} if self._backend == "primrefs" else {}
        return {"backend": self._backend, "fullgraph": True, "dynamic": False, **options}

    def wrap(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Function:
        torch.compiler.reset()
        compiled: Function = torch.compile(function, **self._options(semantics))
        return compiled

    def wrapper_source(self, semantics: str) -> Sequence[str]:
        options = ", ".join(f"{key}={value!r}" for key, value in self._options(semantics).items())
        return [f"run = torch.compile(f, {options})"]


class Exported(TracedTarget):
    """`torch.export`, decomposed by torch's default table or by ours."""

    has_gradients = False

    def __init__(self, name: str, ours: bool) -> None:
        self.name, self._ours = name, ours
        if ours:
            self.presets = ("stable", "aten")

    def _program(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Any:
        module = torch.nn.Module()
        module.forward = function
        program = torch.export.export(module, tuple(inputs))
        if self._ours:
            return program.run_decompositions(decomps.table(semantics=PRESETS[semantics]))
        return program

    def _program_source(self, semantics: str) -> list[str]:
        lines = [
            "module = torch.nn.Module()",
            "module.forward = f",
            "program = torch.export.export(module, tuple(inputs))",
        ]
        if self._ours:
            table = f"decomps.table(semantics=refs.{semantics.upper()})"
            lines += [
                "from primrefs import decomps, refs",
                f"program = program.run_decompositions({table})",
            ]
        return lines

    def wrap(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Function:
        program = self._program(function, inputs, semantics)
        module: Function = (program if self._ours else program.run_decompositions()).module()
        return module

    def wrapper_source(self, semantics: str) -> Sequence[str]:
        decompose = "" if self._ours else ".run_decompositions()"
        return [*self._program_source(semantics), f"run = program{decompose}.module()"]


class OnnxRuntime(Exported):
    has_strides = False

    def wrap(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Function:
        model = torch.onnx.export(self._program(function, inputs, semantics), verbose=False)
        assert model is not None

        def run(*tensors: Tensor) -> Any:
            results = model(*(x.contiguous() for x in tensors))
            return results[0] if len(results) == 1 else results

        return run

    def wrapper_source(self, semantics: str) -> Sequence[str]:
        return [
            *self._program_source(semantics),
            "model = torch.onnx.export(program, verbose=False)",
            "def run(*tensors): return model(*(x.contiguous() for x in tensors))[0]",
        ]

    def lacks(self, error: Exception) -> bool:
        signs = ("NOT_IMPLEMENTED", "No ONNX function found", "Type Error: Type")
        cause: BaseException | None = error
        while cause is not None and not any(sign in str(cause) for sign in signs):
            cause = cause.__cause__
        return cause is not None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Tracers log pages about each call that they refuse, and the finding says it in a line."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)
