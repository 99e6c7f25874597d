"""How far from the reference a sound kernel may be. docs/kernel-authors.md states the rule."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...opinfos.oracles.expected import identical, ulp, widest
from ...opinfos.samples.draws import HALVES, Draws
from .calls import Tensors, attempt, has_nan
from .problem import Problem
from .reference import Rounding
from .samples import RANDOM, Sample

_HALF_ULP = 2
_FULL_ULP = 8
_NOISY_RUNS = 16
_TOTAL = "all elements together"


class Miss(NamedTuple):
    """The worst element of a result or a gradient."""

    name: str
    shape: torch.Size
    wrong: int
    at: tuple[int, ...]
    got: float
    wanted: float
    error: float
    allowed: float


class Judge:
    def __init__(self, problem: Problem, ulp: float | None) -> None:
        self.problem, self.reference, self.ulp = problem, problem.reference, ulp
        self.working = torch.promote_types(problem.storage, torch.float32)
        self.length = problem.longest_sum()
        # The errors of a sum grow as the root of its length, if they have no bias.
        self.summing = _FULL_ULP * min(64, max(1, math.sqrt(self.length) / 4))
        self.draws = Draws("rounding", torch.float64, seed=0)
        self.has_judged = False
        attempt(self.reference.values, problem.ordinary, probe := self._rounding(False))
        self.may_be_attention = probe.products > 1

    def _rounding(self, is_backward: bool) -> Rounding:
        size = self.summing / 2 * torch.finfo(self.working).eps
        return Rounding(self.draws, size, self.problem.storage, is_backward)

    def _default(self, sample: Sample, dtype: torch.dtype) -> float:
        if dtype in HALVES:
            return _HALF_ULP
        # Equal terms, and those that a large one absorbs, all round the same way.
        return self.summing if sample.region == "ordinary" else max(self.summing, self.length / 4)

    def values(self, sample: Sample, got: Tensors, wanted: Tensors) -> Miss | None:
        def noisy() -> Tensors:
            return attempt(self.reference.values, sample.inputs, self._rounding(is_backward=False))

        got = {name: x.detach().cpu() for name, x in got.items()}
        excused = self._excused(sample, got, wanted)
        for name, x in wanted.items():
            dtype = self.problem.dtypes[name]
            # A formula such as 1 + erf(x) loses the last digits of its usual size, at any x.
            size = max(_largest(x), 0 if sample.is_tiny else _largest(self.problem.usual[name]))
            if dtype in HALVES:
                size *= self._default(sample, self.working) * torch.finfo(self.working).eps
                size = max(size / (_HALF_ULP * torch.finfo(dtype).eps), _upper_quartile(x) / 2)
            unit = ulp(_magnitudes(x).clamp(min=size), dtype) if x.is_floating_point() else None
            bound = self._default(sample, dtype)
            spreads = _spreads(x, name, noisy)
            if miss := self._compare(name, got[name], x, excused[name], unit, bound, spreads):
                return miss
        return None

    def _excused(self, sample: Sample, got: Tensors, wanted: Tensors) -> Tensors:
        """Where the reference has no answer that a kernel owes."""
        excused = {name: x.isnan() for name, x in wanted.items()}
        if sample.holds(torch.isnan):
            # A NaN is owed by just the results that depend on that input.
            low, high = (
                attempt(self.reference.values, _with_nan_as(number, sample.inputs))
                for number in (-100, 100)
            )
            for name, x in excused.items():
                x &= identical(low[name], high[name], False) if low and high else False
        if sample.holds(lambda x: ~x.isfinite()) and has_nan(got):
            # So is no better answer to an infinity or a NaN than the reference has in float32.
            for name, x in attempt(
                self.reference.values, sample.inputs, None, self.working
            ).items():
                excused[name] |= x.isnan() & got[name].isnan()
        for name, x in wanted.items():
            if sample.is_extreme:
                excused[name] |= x.isinf()  # float64 has overflowed, as in log(exp(1000)).
            if sample.holds(lambda x: (x == -math.inf).all(-1)):
                excused[name] |= (x == math.inf) & got[name].isnan()  # A loss with no class left.
            if sample.region == "special values" and not x.is_floating_point():
                excused[name] |= True  # No rule says which of two zeros or NaNs is the larger.
        return excused

    def gradients(
        self, sample: Sample, got: Tensors, wanted: Tensors, results: Tensors, upstreams: Tensors
    ) -> Miss | None:
        def with_total(found: Tensors) -> Tensors:
            # Tied elements may share a gradient in any way, but not change its total.
            if not found or sample.region != "ties":
                return found
            return found | {_TOTAL: torch.stack([widest(x).sum() for x in found.values()]).sum()}

        def noisy() -> Tensors:
            arguments = sample.inputs, [*wanted], upstreams, self._rounding(is_backward=True)
            return with_total(attempt(self.reference.gradients, *arguments))

        got, sizes = with_total(got), {}
        scales = {name: _enlargement(x) for name, x in sample.inputs.items()}
        for name, x in wanted.items():
            # A gradient that vanishes is often the difference of terms that the others scale.
            others = math.prod(scale for other, scale in scales.items() if other != name)
            if self.may_be_attention and sample.is_extreme:
                # A fused backward computes the scores again, and they round in another way.
                others = math.prod(scales.values()) * max(scales.values())
            usual = 0 if sample.is_tiny else _largest(self.problem.usual_gradients[name]) * others
            sizes[name] = torch.full_like(x, max(_largest(x), usual))
            for result, upstream in upstreams.items():
                if upstream.shape == x.shape:
                    # A backward such as y * (1 - y) starts from a result that was rounded.
                    saved = _magnitudes(results[result]).clamp(max=1) * widest(upstream).abs()
                    sizes[name] = sizes[name].maximum(saved)
        sizes, bound = with_total(sizes), 2 * self._default(sample, self.problem.storage)
        for name, x in with_total(wanted).items():
            unit, spreads = ulp(sizes[name], self.problem.storage), _spreads(x, name, noisy)
            if sample.kind != RANDOM:
                # A few runs would not try every winner of a tie.
                spreads = (spread.clamp(min=_largest(spread)) for spread in spreads)
            if miss := self._compare(name, got[name], x, ~x.isfinite(), unit, bound, spreads):
                return miss
        return None

    def _compare(
        self,
        name: str,
        got: Tensor,
        wanted: Tensor,
        excused: Tensor,
        unit: Tensor | None,
        default: float,
        spreads: Iterator[Tensor],
    ) -> Miss | None:
        """With no unit, an integer must be exact unless rounding can change it."""
        self.has_judged |= not excused.all()
        allowed = 0 if unit is None else default if self.ulp is None else self.ulp
        dtype, got = got.dtype, widest(got)
        agrees = excused | identical(got, widest(wanted.to(dtype)), signed_zeros=False)
        for spread in spreads:
            if unit is None:
                error = (got - wanted).abs().double().masked_fill(spread > 0, 0)
            else:
                error = _error(got, wanted, unit + spread * 2 / default, allowed, dtype)
            error = error.masked_fill(agrees, 0)
            if not (wrong := int((error > allowed).sum())):
                return None
        index = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
        numbers = got[index].item(), wanted[index].item(), error[index].item()
        return Miss(name, error.shape, wrong, index, *numbers, allowed)


def _spreads(exact: Tensor, name: str, noisy: Callable[[], Tensors]) -> Iterator[Tensor]:
    """How far rounding has moved each element, as runs are added. Most samples need none."""
    spread = torch.zeros_like(exact, dtype=torch.float64)
    yield spread
    for _ in range(_NOISY_RUNS):
        moved = noisy().get(name)
        if moved is None or moved.shape != exact.shape:
            # The sample lies on the very edge of the reference's domain.
            moved = torch.full_like(spread, math.nan)
        distance = (moved - exact).abs().double().nan_to_num(math.inf, math.inf)
        spread = spread.maximum(distance.masked_fill(identical(moved, exact, False), 0))
        yield spread


def _error(got: Tensor, wanted: Tensor, unit: Tensor, allowed: float, dtype: torch.dtype) -> Tensor:
    error = ((got - wanted).abs() / unit).nan_to_num(math.inf, math.inf)
    may_overflow = wanted.isfinite() & (wanted.abs() + unit * allowed > torch.finfo(dtype).max)
    has_overflowed = may_overflow & ~got.isfinite() & ~(got * wanted < 0)
    return error.masked_fill(has_overflowed | unit.isinf(), 0)


def _with_nan_as(number: float, inputs: Tensors) -> Tensors:
    return {name: x.masked_fill(x.isnan(), number) for name, x in inputs.items()}


def _magnitudes(x: Tensor) -> Tensor:
    return x.double().abs().nan_to_num(0, 0, 0)


def _largest(x: Tensor) -> float:
    return _magnitudes(x).max().item() if x.numel() else 0


def _upper_quartile(x: Tensor) -> float:
    sizes = _magnitudes(x).flatten()
    return sizes.kthvalue(len(sizes) * 3 // 4 + 1).values.item() if len(sizes) else 0


def _enlargement(x: Tensor) -> float:
    """The size of an input that is larger than an ordinary one, or else 1."""
    return _largest(x) if x.is_floating_point() and _magnitudes(x).mean() > 1 else 1
