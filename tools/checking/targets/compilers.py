"""The compilers and exporters that are known by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .... import decomps
from ....opinfos.spec import OpSpec
from ....refs.semantics import PRESETS
from ..evaluation import Depth, Request
from .base import Traits
from .traced import Function, TracedTarget


class Compiled(TracedTarget):
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self.traits = Traits(
            f"compile:{backend}",
            is_ours=backend == "primrefs",
            promises_derivatives=backend in ("primrefs", "inductor"),
            batches=True,
        )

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

    has_strides = True

    def __init__(self, name: str, ours: bool) -> None:
        self._ours = ours
        self.traits = Traits(name, is_ours=ours, batches=True, has_strides=self.has_strides)

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        return Depth.VALUE

    def _program(self, function: Function, inputs: Sequence[Tensor], semantics: str) -> Any:
        module = torch.nn.Module()
        module.forward = function
        program = torch.export.export(module, tuple(inputs))
        if self._ours:
            return program.run_decompositions(decomps.table("all", semantics=PRESETS[semantics]))
        return program

    def _program_source(self, semantics: str) -> list[str]:
        lines = [
            "module = torch.nn.Module()",
            "module.forward = f",
            "program = torch.export.export(module, tuple(inputs))",
        ]
        if self._ours:
            table = f'decomps.table("all", semantics=refs.{semantics.upper()})'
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
