"""Specs for plain torch `OpInfo`s, which bring samples but no exact oracle."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .edges import Edge
from .oracles.cases import Arguments, Case
from .oracles.expected import VALUE, Expected, Quantity, widest
from .oracles.multiprecision import Rounded
from .samples.draws import Draws, is_inexact
from .samples.regions import REGIONS, Sample
from .spec import Bounds, OpSpec


@dataclass(frozen=True)
class Float64Reference:
    """The OpInfo's NumPy `ref`, run in float64. It judges values alone."""

    ref: Callable[..., Any]
    operand_names = ("input",)
    order = 2

    def describe(self) -> str:
        return "the OpInfo's own ref, in float64"

    def bind(self, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]) -> Case:
        return _ReferenceCase(self.ref, call, dtype)


class _ReferenceCase(Case):
    def __init__(self, ref: Callable[..., Any], call: Arguments, dtype: torch.dtype) -> None:
        super().__init__(call, dtype, (), order=2)
        self.operands = [widest(x) for x in call.args if isinstance(x, Tensor)]
        arrays = [widest(x).numpy() if isinstance(x, Tensor) else x for x in call.args]
        self._answer = widest(torch.tensor(ref(*arrays, **call.kwargs)))
        self.cotangent = torch.ones(self._answer.shape, dtype=torch.float64)

    def tangent(self, position: int) -> Tensor:
        return torch.ones(self.call.args[position].shape, dtype=torch.float64)

    def _solve(self) -> dict[Quantity, Expected]:
        if not is_inexact(self.dtype):
            return {VALUE: Expected.exactly(widest(self._answer.to(self.dtype)), self.dtype)}
        answer = self._answer.to(torch.complex128 if self.dtype.is_complex else torch.float64)
        near = Expected.near(Rounded(answer, self.cotangent * 0), self.dtype)
        return {VALUE: near.ruled(~answer.isfinite(), answer, exact=True)}


def _samples(info: Any, draw: Draws) -> Iterator[Sample]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(draw.seed)
        generate = info.reference_inputs_func or info.sample_inputs_func
        samples = list(generate(info, "cpu", draw.dtype, False))
    for sample in samples:
        region = sample.name if sample.name in REGIONS else "ordinary"
        yield Sample(region, (sample.input, *sample.args), kwargs=sample.kwargs)


def as_spec(op: Any) -> OpSpec:
    """The spec of an `OpSpec`, of an OpInfo made from one, or of any OpInfo that has a `ref`."""
    spec = getattr(op, "spec", op)
    if isinstance(spec, OpSpec):
        return spec
    if not hasattr(op, "sample_inputs_func"):
        raise ValueError(f"an op is a name, an OpSpec or an OpInfo, not {op!r}")
    if op.ref is None:
        raise ValueError(f"the OpInfo {op.name} has no `ref`, so nothing can judge its results")
    return OpSpec(
        name=op.name,
        op=op.op,
        dtypes=list(op.dtypes),
        oracle=Float64Reference(op.ref),
        samples=functools.partial(_samples, op),
        bounds=Bounds(value=4, gradient=4, second=4),
    )
