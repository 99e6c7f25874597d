"""`torch.compile`, with a backend that is known by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
