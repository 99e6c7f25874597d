"""Inputs with the shapes and dtypes of the examples, and the values that kernels get wrong."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...opinfos.samples import draws
from ...opinfos.samples.draws import Draws, Layout
from .calls import Tensors

RANDOM = "random values"

UPSTREAMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "random": lambda random, result: random,
    "all ones": lambda random, result: torch.ones_like(random),
    "half zeros": lambda random, result: random * (random.abs() > 0.7),
    # A random one is nearly orthogonal to a long row, which hides a norm's second term.
    "proportional to the result": lambda random, result: result / result.abs().max(),
}


@dataclass(frozen=True)
class Sample:
    region: str
    kind: str
    inputs: Tensors
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    upstream: str = "random"
    """Empty where no gradient is owed."""
    upstream_layout: Layout = torch.clone
    is_tiny: bool = False

    def holds(self, test: Callable[[Tensor], Tensor]) -> bool:
        return any(test(x).any() for x in self.inputs.values())

    @property
    def is_extreme(self) -> bool:
        return self.region in ("whole range", "large offsets")


_LAYOUTS: dict[str, Layout] = {
    "transposed strides": draws.reversed_dims,
    "a stride of 2": draws.with_gaps,
    "rows cut from wider ones": lambda x: torch.cat([torch.ones_like(x), x], -1).chunk(2, -1)[1],
    "channels-last strides": lambda x: draws.channels_last(x) if x.ndim == 4 else x,
}


class Sampler:
    """Within a region the mildest samples come first, so that a failure is easy to read."""

    def __init__(self, examples: Tensors) -> None:
        self.examples = examples
        self.floats = [name for name, x in examples.items() if x.is_floating_point()]
        self.draws = Draws("assert_matches", torch.float64, seed=0)
        self.index_limits = {name: 1 for name in examples if name not in self.floats}
        self.is_positive = False
        """Whether ordinary values keep between 0 and 1, for a reference such as a logarithm."""

    def normal(self, shape: Sequence[int]) -> Tensor:
        return self.draws.uniform(shape, (-1 + 2e-5, 1 - 2e-5)).erfinv() * math.sqrt(2)

    def inputs(self, names: Sequence[str] = (), change: Layout = torch.clone) -> Tensors:
        """Ordinary values, of which those with these names are changed."""
        drawn = {name: self._ordinary(name, x) for name, x in self.examples.items()}
        drawn |= {name: change(drawn[name]) for name in names}
        return {name: x.to(self.examples[name].dtype) for name, x in drawn.items()}

    def _ordinary(self, name: str, example: Tensor) -> Tensor:
        if example.dtype == torch.bool:
            # No row is all of one value, since either value may be the one that masks.
            return ~self._third_of_each_row(example)
        if name in self.index_limits:
            return self.draws.uniform(example.shape, (0, self.index_limits[name])).floor()
        return self._unit(example) if self.is_positive else self.normal(example.shape)

    def _unit(self, x: Tensor) -> Tensor:
        return self.draws.uniform(x.shape, (0.02, 0.98))

    def _third_of_each_row(self, x: Tensor) -> Tensor:
        return self.draws.uniform(x.shape, (0, 1)).argsort(-1) % 3 == 1

    def _each(
        self, region: str, kind: str, change: Layout, names: Sequence[str], backward: bool = True
    ) -> Iterator[Sample]:
        groups = [[name] for name in names] + [list(names)] * (len(names) > 1)
        for group in groups:
            where, inputs = f"{kind} in {', '.join(group)}", self.inputs(group, change)
            yield Sample(region, where, inputs, upstream="random" if backward else "")

    def __iter__(self) -> Iterator[Sample]:
        floats, inputs = self.floats, self.inputs
        for upstream in UPSTREAMS:
            yield Sample("ordinary", RANDOM, inputs(), upstream=upstream)
        yield Sample("ordinary", "values from 0 to 1", inputs(floats, self._unit))
        yield Sample("ordinary", "negative values", inputs(floats, lambda x: -2 - self._unit(x)))
        yield from self._layouts()
        spiked = inputs(floats, lambda x: x.where(_place(x) < 1, 6))
        yield Sample("vector lengths", "a large value at the end of each row", spiked)
        for upstream in ("random", "all ones"):
            tied = inputs(floats, lambda x: (x * 2).round().clamp(-1, 2) / 2)
            yield Sample("ties", "a few values, repeated", tied, upstream=upstream)
            equal = inputs(floats, lambda x: torch.full_like(x, 0.75))
            yield Sample("ties", "equal values", equal, upstream=upstream)
        # Each has two bits, so that half precision holds it and long sums round without a bias.
        for offset in (96, -96, 768, -12288):
            shift = torch.tensor(offset, device="cpu").add
            # At the last, a backward that computes attention's scores again keeps no digit.
            backward = offset > -1000
            yield from self._each(
                "large offsets", f"an offset of {offset}", shift, floats, backward
            )
        for scale in (4, 32, 256):
            stretch = torch.tensor(scale, device="cpu").mul
            yield from self._each("whole range", f"tails, {scale} times wider", stretch, floats)
        for size in (1e-3, 1e-5):
            tiny = inputs(floats, torch.tensor(size, device="cpu").mul)
            yield Sample("whole range", f"values around {size}", tiny, is_tiny=True)
        yield from self._special_values()

    def _layouts(self) -> Iterator[Sample]:
        names = [name for name, x in self.examples.items() if x.ndim]
        for kind, layout in _LAYOUTS.items():
            for group in filter(None, [names[:1], names[1:], names] if names[1:] else [names]):
                where = f"{kind} in {', '.join(group)}"
                yield Sample("non-contiguous", where, self.inputs(), dict.fromkeys(group, layout))
            where = f"{kind} in the upstream gradient"
            yield Sample("non-contiguous", where, self.inputs(), upstream_layout=layout)
        for name in names:
            repeated = self.inputs([name], lambda x: draws.expanded(x).contiguous())
            yield Sample("broadcast", f"a stride of 0 in {name}", repeated, {name: draws.expanded})
        yield Sample(
            "broadcast",
            "a stride of 0 in the upstream gradient, as from a sum",
            self.inputs(),
            upstream="all ones",
            upstream_layout=lambda x: x.as_strided(x.shape, [0] * x.ndim),
        )

    def _special_values(self) -> Iterator[Sample]:
        scattered = self._third_of_each_row
        zeros = {"scattered values": scattered, "a row": _first_row}
        masks = {
            "a scattered mask": scattered,
            "rows that start with a mask": lambda x: _place(x) < 0.75,
            "rows that end with a mask": lambda x: _place(x) > 0.25,
            "a fully masked row": lambda x: scattered(x) | _first_row(x),
        }
        ends = {"a first value": _first, "a last value": lambda x: _first(x).flip([*range(x.ndim)])}
        bools = [name for name, x in self.examples.items() if x.dtype == torch.bool]
        # A kernel may fold a vector of weights into other factors, which an infinity would spoil.
        rank = min(2, max((self.examples[name].ndim for name in self.floats), default=0))
        data = [name for name in self.floats if self.examples[name].ndim >= rank]
        for value, names, places in (
            (0, self.floats, zeros),
            (False, bools, masks),
            (True, bools, masks),
            (-math.inf, data, masks),
            (math.inf, data, ends),
            (math.nan, self.floats, ends),
        ):
            for kind, place in places.items():
                fill = functools.partial(_filled, place, value)
                yield from self._each(
                    "special values", f"{kind} of {value}", fill, names, value < math.inf
                )


def _filled(place: Layout, value: float, x: Tensor) -> Tensor:
    return x.masked_fill(place(x), value)


def _first(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), device="cpu").view(x.shape) == 0


def _place(x: Tensor) -> Tensor:
    """How far along its row each element is, from 0 to 1."""
    length = x.shape[-1] if x.ndim else 1
    return torch.linspace(1, 0, length, device="cpu").flip(0).reshape(x.shape[-1:]).expand(x.shape)


def _first_row(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), device="cpu").view(x.shape) < (x.shape[-1] if x.ndim else 1)
