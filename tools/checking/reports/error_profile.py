"""An op's error along the number line, in few enough points for a report to plot."""

import numpy as np
from torch import Tensor

_MOST_BANDS = 32
"""On each side of 1. Bands widen with the exponent, and float64's range ends in the 30th."""


class ErrorProfile:
    """The worst error for each sign and order of magnitude of the input."""

    def __init__(self) -> None:
        self._worst: dict[int, tuple[float, float]] = {}

    def add(self, inputs: Tensor, errors: Tensor) -> None:
        """In NumPy, since one of torch's own samples may have a million elements."""
        x, error = (t.double().flatten().numpy(force=True) for t in (inputs, errors))
        plotted = np.isfinite(x) & (x != 0) & ~np.isnan(error)
        x, error = x[plotted], error[plotted]
        exponent = np.log2(np.abs(x))
        band = np.rint(np.copysign(np.log2(1 + np.abs(exponent)) * 3, exponent)).astype(int)
        slot = 2 * (band + _MOST_BANDS) + (x < 0)

        worst, where = np.full((2, 4 * _MOST_BANDS), -np.inf)
        np.maximum.at(worst, slot, error)
        is_worst = error == worst[slot]
        np.maximum.at(where, slot[is_worst], x[is_worst])
        for filled in np.flatnonzero(worst >= 0).tolist():
            found = (worst[filled].item(), where[filled].item())
            self._worst[filled] = max(self._worst.get(filled, found), found)

    def points(self) -> list[tuple[float, float]]:
        """Each band's input and error, from left to right."""
        return sorted((x, error) for error, x in self._worst.values())
