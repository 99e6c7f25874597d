"""One row of an op that is a function of a sum of terms, worked out in mpmath.

sympy differentiates the term and the formula. Only the chain rule through the sum is ours.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mpmath
import sympy
import torch

from .expected import VALUE, Quantity
from .multiprecision import NO_ANSWER, in_mpmath, round_number, working_precision

GRADIENT = Quantity("gradient", (0,))
TANGENT = Quantity("tangent", (0,))
SECOND = Quantity("second", (0, 0))

_Numbers = Sequence[Any]


class SolvedRow(NamedTuple):
    answers: dict[Quantity, list[tuple[complex, float]]]
    sizes: dict[Quantity, list[float]]
    """For a dense row: each derivative with all of its terms taken as positive."""


@functools.cache
def _compiled(term: Callable[..., Any], formula: Callable[..., Any]) -> tuple[Any, Any, Any]:
    x, s = sympy.symbols("x s")
    h, g = term(x), formula(x, s)
    return (
        in_mpmath([x], [h, h.diff(x), h.diff(x, 2)], cse=True),
        in_mpmath([x, s], [g, g.diff(x), g.diff(s)], cse=True),
        in_mpmath([x, s], [g.diff(x, 2), g.diff(x, s), g.diff(s, 2)], cse=True),
    )


@functools.lru_cache(maxsize=1 << 10)
def solve_row(
    term: Callable[..., Any],
    formula: Callable[..., Any],
    outputs: str,
    dtype: torch.dtype,
    row: tuple[complex, ...],
    cotangent: tuple[float, ...],
    tangent: tuple[float, ...],
    dense: bool,
) -> SolvedRow:
    """The results, and their derivatives in the given directions."""
    if not row:
        nothing = [NO_ANSWER] * len(cotangent)
        return SolvedRow({VALUE: nothing, TANGENT: nothing, GRADIENT: [], SECOND: []}, {})
    of_term, first, second = _compiled(term, formula)
    ends = range(len(row)) if outputs == "prefix" else [len(row) - 1] * len(cotangent)
    with mpmath.workprec(working_precision(row, dtype, cancels=True)):
        x = [mpmath.mpmathify(element) for element in row]
        terms = {element: of_term(element) for element in set(x) if element == element}
        h, *inner = zip(*(terms.get(element, [mpmath.nan] * 3) for element in x), strict=True)
        totals = list(itertools.accumulate(h))
        values, outer, before = [], [], mpmath.ninf
        for out, (end, weight) in enumerate(zip(ends, cotangent, strict=True)):
            if totals[end] == 0 or not mpmath.isfinite(totals[end]):
                # In a dense row this is a masked prefix, which passes no gradient.
                values.append(mpmath.nan)
                outer.append([0 if dense else mpmath.nan] * 5)
                continue
            g, *slopes = first(x[out], totals[end])
            if outputs == "prefix" and dtype.is_complex:
                g = before = _on_branch_of(x[out] if x[out].real >= before.real else before, g)
            values.append(g)
            outer.append([*slopes, *(second(x[out], totals[end]) if weight else (0, 0, 0))])
        exact = {VALUE: values, **_chain_rule(ends, inner, outer, cotangent, tangent)}
        answers = {q: [round_number(number, dtype) for number in exact[q]] for q in exact}
    if not dense:
        return SolvedRow(answers, {})
    directions = _sizes([cotangent, tangent])
    return SolvedRow(answers, _chain_rule(ends, _sizes(inner), _sizes(outer), *directions))


def _sizes(lists: Sequence[_Numbers]) -> list[list[float]]:
    return [[abs(complex(number)) for number in numbers] for numbers in lists]


def _chain_rule(
    ends: Sequence[int],
    inner: Sequence[_Numbers],
    outer: Sequence[_Numbers],
    cotangent: _Numbers,
    tangent: _Numbers,
) -> dict[Quantity, list[Any]]:
    """Result `i` is `g(x[i], s)`, where `s` sums `h(x)` up to `ends[i]`.

    `inner` holds the two derivatives of `h`, and `outer` the five of `g` for each result.
    """
    dh, ddh = inner
    # A direction of 0 is left out, since its product with a NaN would spoil the rest.
    moved = list(
        itertools.accumulate(t and t * slope for t, slope in zip(tangent, dh, strict=True))
    )
    forward: list[Any] = []
    gradient, second, by_sum, by_sum_moved = ([0] * len(dh) for _ in range(4))
    for i, (end, (g_x, g_s, g_xx, g_xs, g_ss)) in enumerate(zip(ends, outer, strict=True)):
        t, weight = tangent[i], cotangent[i]
        forward.append(g_s * moved[end] + (t and g_x * t))
        if weight:
            gradient[i], second[i] = weight * g_x, weight * (g_xs * moved[end] + g_xx * t)
            by_sum[end] += weight * g_s
            by_sum_moved[end] += weight * (g_ss * moved[end] + g_xs * t)
    later = later_moved = 0
    for k in reversed(range(len(dh))):
        if by_sum[k] or by_sum_moved[k]:
            later, later_moved = later + by_sum[k], later_moved + by_sum_moved[k]
        if later or later_moved:
            gradient[k] += later * dh[k]
            second[k] += later_moved * dh[k] + (tangent[k] and later * ddh[k] * tangent[k])
    return {TANGENT: forward, GRADIENT: gradient, SECOND: second}


def _on_branch_of(larger: Any, logarithm: Any) -> Any:
    """A running logarithm stays nearest to the angle of the larger of its two addends."""
    turn = 2 * mpmath.pi
    return logarithm + 1j * turn * mpmath.nint((larger.imag - logarithm.imag) / turn)
