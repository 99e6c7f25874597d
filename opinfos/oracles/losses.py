"""The exact oracle of a loss: the answers for its terms, and then their reduction.

A sample passes the weights that torch cannot differentiate by keyword, where nothing tracks them.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..edges import Edge
from .cases import Arguments
from .directions import fractions, signs
from .expected import Expected, Quantity, widest
from .pointwise import Pointwise, PointwiseCase

Named = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Loss:
    """What the oracles of losses share. An edge takes a mean's divisor after the operands."""

    like: Callable[..., Tensor]
    """The function of `torch.nn.functional` whose arguments the samples have."""

    def named(self, call: Arguments) -> Named:
        """Every argument, with the `reduction` that the legacy ones stand for."""
        bound = inspect.signature(self.like).bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        named = dict(bound.arguments)
        named["per_batch"] = named["reduction"] == "batchmean" and named["input"].ndim > 0
        if named["reduce"] is False:
            named["reduction"] = "none"
        elif named["reduce"] is not None or named["size_average"] is not None:
            named["reduction"] = "sum" if named["size_average"] is False else "mean"
        return named


def working_dtype(named: Named) -> torch.dtype:
    """Half types compute in float32, and a 0-d tensor has no say beside one with dimensions."""
    floats = [x for x in named.values() if isinstance(x, Tensor) and x.is_floating_point()]
    dtypes = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats]
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


@dataclass(frozen=True)
class Reduction:
    """From terms of the shape `terms` to the result."""

    terms: torch.Size
    sums: bool
    divisor: Tensor

    @classmethod
    def of(cls, named: Named, terms: torch.Size, count: Tensor | int) -> "Reduction":
        divisor = count if named["reduction"] in ("mean", "elementwise_mean") else 1
        divisor = divisor * (len(named["input"]) if named["per_batch"] else 1)
        return cls(terms, named["reduction"] != "none", torch.as_tensor(divisor).double())

    @property
    def _factor(self) -> Tensor:
        return self.divisor.reciprocal().where(self.divisor != 0, 0)

    def cotangent(self, of_terms: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
        return signs(()) * fractions((), dtypes) if self.sums else of_terms

    def upstream(self, cotangent: Tensor) -> Tensor:
        """What reaches each term."""
        return (cotangent * self._factor).expand(self.terms)

    def __call__(self, terms: Expected, is_value: bool) -> Expected:
        """The value, or a tangent. Each term adds its own ULP."""
        total = terms
        if self.sums:
            wide = torch.promote_types(terms.dtype, torch.float32)
            terms = replace(terms, dtype=wide).overflowed()
            total = replace(terms.summed_to(torch.Size()), dtype=total.dtype)
            special = terms.stated.all() & ~terms.value.isfinite().all()
            total = total.ruled(special, total.value, exact=True)
        if not self.sums and self.divisor == 1:
            return total
        mean = total.times(self._factor).ruled(
            total.stated & total.value.isnan(), total.value, True
        )
        nothing = (self.divisor == 0).expand(mean.value.shape)
        if is_value:
            mean = mean.ruled(nothing, torch.tensor(torch.nan).double(), exact=True)
        return mean.by_convention(nothing)

    def by_term(self, result: Tensor) -> Tensor:
        return result.expand(self.terms)

    def touched(self, terms: Tensor) -> Tensor:
        return terms.any() if self.sums else terms


@dataclass(frozen=True, eq=False)
class ElementwiseLoss(Loss):
    term: Pointwise
    """Of the input and the target. Its parameters are the loss's of the same names, and may be
    tensors."""

    @property
    def operand_names(self) -> list[str]:
        return self.term.operand_names

    def describe(self) -> str:
        return f"{self.term.describe()}, for each element before the reduction"

    def bind(
        self, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]
    ) -> "ElementwiseLossCase":
        return ElementwiseLossCase(self, call, dtype, edges)

    def operands(self, named: Named) -> list[Tensor]:
        """The arguments of the term, broadcast, in the dtype that arithmetic runs in."""
        parameters = list(inspect.signature(self.term.formula).parameters.values())[2:]
        given = [named["input"], named["target"]]
        given += [p.default if named[p.name] is None else named[p.name] for p in parameters]
        dtype, device = working_dtype(named), named["input"].device
        return list(
            torch.broadcast_tensors(*(torch.as_tensor(x).detach().to(device, dtype) for x in given))
        )


class ElementwiseLossCase(PointwiseCase):
    def __init__(
        self, oracle: ElementwiseLoss, call: Arguments, dtype: torch.dtype, edges: Sequence[Edge]
    ) -> None:
        named = oracle.named(call)
        super().__init__(oracle.term, Arguments(call.args[:2], {}), dtype, edges)
        self.call, self.named, self.parameters = call, named, []
        self._given = [x.cpu() for x in oracle.operands(named)]
        self.operands = [widest(x) for x in self._given]
        del self._extreme
        self.reduction = Reduction.of(named, self.shape, self.shape.numel())
        self.cotangent = self.reduction.cotangent(self._cotangent(), self.gradient_dtypes)

    @property
    def differentiable(self) -> list[int]:
        return [0, 1]

    def _solve(self) -> dict[Quantity, Expected]:
        answers = self._solve_for(self.reduction.upstream(self.cotangent))
        return {
            quantity: self.reduction(x, quantity.kind == "value")
            if quantity.kind in ("value", "tangent")
            else x
            for quantity, x in answers.items()
        }

    def _arguments(self) -> list[Tensor]:
        return [*self._given, self.reduction.divisor]

    def touched(self, points: Tensor | bool, quantity: Quantity) -> Tensor:
        touched = super().touched(points, quantity)
        is_result = quantity.kind in ("value", "tangent")
        return self.reduction.touched(touched) if is_result else touched

    def by_point(self, result: Tensor) -> Tensor:
        return self.reduction.by_term(result)

    def excerpts(self, quantity: Quantity, index: tuple[int, ...]) -> list[Arguments]:
        # An excerpt would leave a weight that came by keyword at its full size.
        weighted = any(isinstance(x, Tensor) for x in self.call.kwargs.values())
        return [] if self.reduction.sums or weighted else super().excerpts(quantity, index)

    def abscissa(self) -> Tensor:
        x = self.operands[0]
        return x.mean() if self.reduction.sums else x
