"""What a program of the gallery is, and the data that several share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

inf, nan = math.inf, math.nan


class Program(NamedTuple):
    point: list
    build: Callable
    """From the parameter to two functions of no arguments: as written, and independent."""
    convention: Callable | None
    """For a program that does not get the true gradient: from that to the one that it gets."""
    limit: str | None
    """For a program that is not cured: the stated limit that it meets."""


GALLERY = {}


def at(point, convention=None, limit=None):
    def add(build):
        GALLERY[build.__name__] = Program(point, build, convention, limit)

    return add


def zero_at(*index):
    def convention(true_gradient):
        true_gradient[index] = 0
        return true_gradient

    return convention


KEEP = torch.tensor([True, False, True, True])
LOGITS = [0.3, -1.0, 1.2, 0.5]
POINTS = [[0.0, 1.0], [2.0, -1.0], [0.5, 0.25]]
PAIRS = [(0, 1), (0, 2), (1, 2)]
