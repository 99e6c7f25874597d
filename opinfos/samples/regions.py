"""Samples in named regions, for elementwise ops and for ops over a dimension."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import draws
from .draws import LENGTHS, Draws, Layout, Span, is_inexact, special_values, twice

SMOOTH_REGIONS = ("ordinary", "broadcast", "non-contiguous", "empty")
"""The regions that finite differences can check, which make up `sample_inputs`."""

REGIONS = (
    *SMOOTH_REGIONS,
    *("special values", "ties", "subnormals", "near overflow", "large offsets", "whole range"),
    *("vector lengths", "mixed dtypes", "edge examples"),
)


class Sample(NamedTuple):
    """Arguments on the CPU. Layouts come after the move to a device, which could undo them."""

    region: str
    args: tuple[Any, ...]
    layouts: Sequence[Layout | None] = ()
    stays_on_cpu: int | None = None
    kwargs: dict[str, Any] | None = None


Sampler = Callable[[Draws], Iterator[Sample]]


def _nothing(draw: Draws) -> Iterator[Sample]:
    return iter(())


@dataclass(frozen=True)
class ElementwiseSamples:
    spans: Sequence[Span]
    """For each operand, the interval of its ordinary values."""
    more: Sampler = _nothing
    """The op's own samples: number operands, parameters and its delicate inputs."""

    def __call__(self, draw: Draws) -> Iterator[Sample]:
        yield Sample("ordinary", self._ordinary(draw, (48,)))
        yield Sample("ordinary", self._ordinary(draw, ()))
        yield from self._values(draw)
        yield from self._layouts(draw)
        if len(self.spans) > 1:
            yield from self._broadcasts(draw)
            yield from self._mixed_dtypes(draw)
        yield from self.more(draw)

    def _ordinary(self, draw: Draws, *shapes: Sequence[int]) -> tuple[Tensor, ...]:
        """One operand for each shape. The last shape serves for the rest."""
        return tuple(
            draw.ordinary(shapes[min(i, len(shapes) - 1)], span)
            for i, span in enumerate(self.spans)
        )

    def _values(self, draw: Draws) -> Iterator[Sample]:
        arity = len(self.spans)
        special = special_values(draw.dtype)[: 9 if arity > 2 else None]
        grid = draw.tensor(list(itertools.product(special, repeat=arity)))
        yield Sample("special values", tuple(twice(grid).T.contiguous()))
        for length in LENGTHS:
            picks = draw.among((length,), grid)
            yield Sample("vector lengths", tuple(picks.T.contiguous()))
        if arity > 1:
            few = draw.ordinary((3,), self.spans[-1])
            yield Sample("ties", tuple(draw.among((24,), few) for _ in self.spans))
        if not draw.dtype.is_floating_point:
            return

        for region, low, high in (
            ("subnormals", draw.least, draw.tiny * 2),
            ("near overflow", draw.max / 4, draw.max),
            ("whole range", draw.tiny, draw.max),
        ):
            # Each operand is extreme in half of the points, and ordinary in the rest.
            extreme = [draw.magnitudes((48,), low, high) for _ in self.spans]
            pairs = zip(extreme, self._ordinary(draw, (48,)), strict=True)
            yield Sample(
                region, tuple(x.where(draw.uniform((48,), (0, 1)) < 0.6, y) for x, y in pairs)
            )
        offset = draw.offsets((48,))
        yield Sample("large offsets", tuple(x + offset for x in self._ordinary(draw, (48,))))

    def _layouts(self, draw: Draws) -> Iterator[Sample]:
        mixes: list[Sequence[Layout | None]] = [[draws.reversed_dims] * 3, [draws.with_gaps] * 3]
        if len(self.spans) > 1:
            mixes += [[None, draws.reversed_dims], [draws.expanded, draws.reversed_dims]]
        for layouts in mixes:
            yield Sample("non-contiguous", self._ordinary(draw, (2, 3, 2)), layouts)
        yield Sample("non-contiguous", self._ordinary(draw, (2, 3, 2, 2)), [draws.channels_last])
        yield Sample("empty", self._ordinary(draw, (2, 0, 3)))

    def _broadcasts(self, draw: Draws) -> Iterator[Sample]:
        yield Sample("broadcast", self._ordinary(draw, (3, 1), (2, 1, 4), (4,)))
        yield Sample("broadcast", self._ordinary(draw, (), (5,)))
        yield Sample("broadcast", self._ordinary(draw, (5,), ()), stays_on_cpu=1)
        yield Sample("empty", self._ordinary(draw, (3, 1), (0,)))

    def _mixed_dtypes(self, draw: Draws) -> Iterator[Sample]:
        other_half = torch.bfloat16 if draw.dtype == torch.float16 else torch.float16
        partner = torch.int16 if is_inexact(draw.dtype) else torch.float32
        for dtype, shape in ((other_half, (6,)), (partner, (6,)), (torch.float64, ())):
            first, *_ = self._ordinary(draw, (6,))
            rest = [draw.ordinary(shape, span, dtype) for span in self.spans[1:]]
            yield Sample("mixed dtypes", (first, *rest))


@dataclass(frozen=True)
class RowSamples:
    """For an op that is called as `op(x, dim)`."""

    reduces: bool = False
    """The op takes several dims and `keepdim`."""
    longest: int = 1500
    more: Sampler = _nothing
    """The op's own samples."""

    def __call__(self, draw: Draws) -> Iterator[Sample]:
        def ordinary(*shape: int) -> Tensor:
            return draw.ordinary(shape)

        yield Sample("ordinary", (ordinary(8, 4), -1))
        yield Sample("ordinary", (ordinary(3, 4, 2), 1))
        yield Sample("ordinary", (ordinary(), 0))
        yield Sample("ordinary", (ordinary(3, 1), 1))
        yield Sample("non-contiguous", (ordinary(2, 3, 4), 0), [draws.reversed_dims])
        yield Sample("non-contiguous", (ordinary(3, 5), 1), [draws.with_gaps])
        yield Sample("broadcast", (ordinary(3, 4), 0), [draws.expanded])
        yield Sample("empty", (ordinary(2, 0), 1))
        yield Sample("empty", (ordinary(0, 3), 1))
        if self.reduces:
            yield Sample("ordinary", (ordinary(2, 3, 4), [0, -1], True))
            yield Sample("ordinary", (ordinary(2, 3), [], True))
            yield Sample("non-contiguous", (ordinary(2, 3, 2, 2), [3, 0]), [draws.channels_last])
        yield from self._values(draw)
        yield from self.more(draw)

    def _values(self, draw: Draws) -> Iterator[Sample]:
        special = special_values(draw.dtype)
        yield Sample("special values", (draw.tensor(list(itertools.product(special, repeat=2))), 1))
        yield Sample("ties", (draw.among((12, 4), draw.ordinary((2,))), -1))
        if not draw.dtype.is_floating_point:
            return

        few = [math.nan, math.inf, -math.inf, 1.0]
        triples = twice(draw.tensor(list(itertools.product(few, repeat=3))))
        yield Sample("special values", (triples.T, 0))
        yield Sample("subnormals", (draw.magnitudes((8, 4), draw.least, draw.tiny * 2), -1))
        yield Sample("near overflow", (draw.magnitudes((8, 4), draw.max / 4, draw.max), -1))
        offsets = draw.offsets((16, 1))
        yield Sample("large offsets", (draw.ordinary((16, 4)) + offsets, -1))
        yield Sample("whole range", (draw.gaps(24, 4, [0, 0, 0.3, -0.3, 1e-5]), -1))

        for length in LENGTHS:
            # The last element, which a kernel's tail handles, decides each result.
            rows = draw.among((4, length), draw.ordinary((8,)))
            rows[:, -1] = draw.tensor([9.0, math.nan, math.inf, 0.5])
            rows[3, :-1] = -math.inf
            # The added row is moderate, so that it gets a dense cotangent.
            yield Sample("vector lengths", (torch.cat([rows, rows[:1].clamp(max=3)]), -1))
        yield Sample("vector lengths", (draw.ordinary((1, self.longest), (-1, 0.5)), -1))
