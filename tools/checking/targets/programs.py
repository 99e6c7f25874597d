"""Targets that take an `ExportedProgram`. Only these can be fitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from ....opinfos.spec import OpSpec
from ..evaluation import Depth, Request
from .base import Traits
from .traced import Function, TracedTarget


@dataclass(frozen=True)
class exported:
    """A target for `check` and `fit`, from a function that compiles an `ExportedProgram`.

    `build(program)` returns a function of contiguous tensors. That returns a tensor or an array,
    or a sequence of them.
    """

    build: Callable[[ExportedProgram], Function]

    def __post_init__(self) -> None:
        if not callable(self.build):
            raise TypeError(f"build must be a function of an ExportedProgram, not {self.build!r}")

    def __call__(self, function: Function, inputs: Sequence[Tensor]) -> Function:
        return self.of_program(_export(function, [x.detach().contiguous() for x in inputs]))

    def of_program(self, program: ExportedProgram) -> Function:
        built = self.build(program)

        def run(*tensors: Tensor) -> Any:
            returned = built(*(x.detach().contiguous() for x in tensors))
            results = returned if isinstance(returned, (tuple, list)) else [returned]
            tensors = tuple(map(_as_tensor, results))
            return tensors[0] if len(tensors) == 1 else tensors

        return run


def _as_tensor(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else torch.from_numpy(numpy.asarray(result).copy())


def _export(function: Function, inputs: Sequence[Tensor]) -> ExportedProgram:
    if isinstance(function, torch.nn.Module):
        return torch.export.export(function, tuple(inputs))
    module = torch.nn.Module()
    module.forward = function
    return torch.export.export(module, tuple(inputs))


class Exported(TracedTarget):
    """`torch.export`, decomposed by torch's default table or by ours."""

    has_strides = True

    def __init__(self, name: str, ours: bool) -> None:
        self._ours = ours
        self.traits = Traits(name, is_ours=ours, batches=True, has_strides=self.has_strides)

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        return Depth.VALUE

    @property
    def _decomposes(self) -> bool:
        return self._ours or bool(self.profile and self.profile.ops)

    def _program(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Any:
        program = _export(function, inputs)
        return (
            program.run_decompositions(self.our_table(semantics)) if self._decomposes else program
        )

    def _program_source(self, semantics: str) -> list[str]:
        lines = [
            "module = torch.nn.Module()",
            "module.forward = f",
            "program = torch.export.export(module, tuple(inputs))",
        ]
        if self._decomposes:
            lines += [
                "from primrefs import decomps, refs",
                f"program = program.run_decompositions({self.our_table_source(semantics)})",
            ]
        return lines

    def wrap(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Function:
        program = self._program(function, inputs, semantics)
        module: Function = (program if self._ours else program.run_decompositions()).module()
        return module

    def wrapper_source(self, semantics: str) -> Sequence[str]:
        decompose = "" if self._ours else ".run_decompositions()"
        return [*self._program_source(semantics), f"run = program{decompose}.module()"]


class UsersExported(Exported):
    def __init__(self, name: str, backend: exported, loader: Sequence[str]) -> None:
        self._ours, self._backend, self._loader = False, backend, loader
        self.traits = Traits(name, batches=True, is_reentrant=False, has_strides=False)

    def wrap(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Function:
        inputs = [x.contiguous() for x in inputs]
        return self._backend.of_program(self._program(function, inputs, semantics))

    def wrapper_source(self, semantics: str) -> Sequence[str]:
        return [
            *self._loader,
            "examples, inputs = inputs, [x.contiguous() for x in inputs]",
            *self._program_source(semantics),
            "run, inputs = backend.of_program(program), examples",
        ]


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
            "def run(*tensors):",
            "    results = model(*(x.contiguous() for x in tensors))",
            "    return results[0] if len(results) == 1 else results",
        ]

    def lacks(self, error: BaseException) -> bool:
        signs = ("NOT_IMPLEMENTED", "No ONNX function found", "Type Error: Type")
        cause: BaseException | None = error
        while cause is not None and not any(sign in str(cause) for sign in signs):
            cause = cause.__cause__
        return cause is not None
