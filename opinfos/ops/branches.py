"""Table entries for the inverse functions, whose real domain ends at a branch point."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..edges import ANY, Edge, Rule
from .common import inf, nan, use_the_ref


def _is_among(points: Sequence[int]) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.stack([x == point for point in points]).any(0)


def infinite_slope(name: str, points: Sequence[int], value: Rule = None) -> Edge:
    return Edge(
        f"the input is {' or '.join(map(str, points))}",
        _is_among(points),
        (list(points),),
        "The slope is infinite, so the gradient is 0.",
        value=value,
        gradient=(0,),
        cure=use_the_ref(name),
        harms=(0,),
    )


def outside_domain(where: str, applies: Callable[[Tensor], Tensor], example: float) -> Edge:
    return Edge(f"the input is {where}", applies, ([example],), "The value is NaN.", nan, (ANY,))


def complex_edges(
    points: Sequence[int], on_cut: Callable[[Tensor], Tensor], example: float
) -> list[Edge]:
    """`on_cut` takes the real part of a number on the real axis."""
    dtype = torch.complex64
    return [
        Edge(
            "a complex input is NaN",
            torch.isnan,
            ([complex(nan, inf)],),
            "The value is NaN.",
            value=nan,
            gradient=(ANY,),
            convention="value",
            dtype=dtype,
        ),
        Edge(
            f"a complex input is {', '.join(map(str, points))} or infinite",
            lambda z: _is_among(points)(z) | z.isinf(),
            (list(points),),
            "The value is torch's, with no gradient.",
            value=ANY,
            gradient=(0,),
            dtype=dtype,
        ),
        Edge(
            "a complex input is on the branch cut",
            lambda z: (z.imag == 0) & on_cut(z.real),
            ([example],),
            "Value and gradient are torch's. The sign of the zero chooses the side.",
            value=ANY,
            gradient=(ANY,),
            dtype=dtype,
        ),
    ]
