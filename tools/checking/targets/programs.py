"""Targets that take an `ExportedProgram`. Only these can be fitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.export import ExportedProgram

from ....opinfos.spec import OpSpec
from ...errors import causes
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
        target = UsersExported(Traits("exported"), self)
        return target.wrap(function, [x.detach() for x in inputs], "aten")

    def of_program(self, program: ExportedProgram) -> Function:
        built = self.build(program)

        def run(*tensors: Tensor) -> Any:
            returned = built(*(x.detach().contiguous() for x in tensors))
            results = returned if isinstance(returned, (tuple, list)) else [returned]
            tensors = tuple(map(_as_tensor, results))
            return tensors[0] if len(tensors) == 1 else tensors

        return run


def _as_tensor(result: Any) -> Tensor:
    if isinstance(result, Tensor):
        return result
    array = numpy.asarray(result).copy()
    # NumPy has bfloat16 only from the package ml_dtypes, whose arrays torch does not read.
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(numpy.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class Exported(TracedTarget):
    """`torch.export`, decomposed by torch's default table or by ours."""

    def depth(self, spec: OpSpec, request: Request) -> Depth:
        return Depth.VALUE

    def _program(self, semantics: str, inputs: str = "inputs") -> list[str]:
        lines = [
            "if not isinstance(module := f, torch.nn.Module):",
            "    module = torch.nn.Module()",
            "    module.forward = f",
            f"program = torch.export.export(module, tuple({inputs}))",
        ]
        if self.traits.is_ours or (self.profile and self.profile.ops):
            lines += [
                "from primrefs import decomps, refs",
                f"program = program.run_decompositions({self.our_table_source(semantics)})",
            ]
        return lines

    def recipe(self, semantics: str) -> Sequence[str]:
        decompose = "" if self.traits.is_ours else ".run_decompositions()"
        return [*self._program(semantics), f"run = program{decompose}.module()"]


class UsersExported(Exported):
    def recipe(self, semantics: str) -> Sequence[str]:
        lines = self._program(semantics, "x.contiguous() for x in inputs")
        return [*lines, "run = backend.of_program(program)"]


class OnnxRuntime(Exported):
    def recipe(self, semantics: str) -> Sequence[str]:
        # Left to choose, torch takes the CUDA provider wherever it is installed.
        return [
            *self._program(semantics),
            "import onnxruntime",
            "model = torch.onnx.export(program, verbose=False)",
            "def session(onnx):",
            "    return onnxruntime.InferenceSession(onnx, providers=['CPUExecutionProvider'])",
            "model.initialize_inference_session(session)",
            "def run(*tensors):",
            "    results = model(*(x.contiguous() for x in tensors))",
            "    return results[0] if len(results) == 1 else results",
        ]

    def lacks(self, error: BaseException) -> bool:
        signs = ("NOT_IMPLEMENTED", "No ONNX function found", "Type Error: Type")
        return any(sign in str(cause) for cause in causes(error) for sign in signs)
