"""Timing several things in turn, so that a slow moment of the machine hits them all."""

import contextlib
import ctypes
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 7, 61, 1.5


class Timed(NamedTuple):
    run: Callable[[], object]
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def keep_freed_memory() -> None:
    """Stop glibc from returning memory. Page faults would cost more than most of the kernels."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def seconds(run: Callable[[], object], device: str, calls: int = 1) -> float:
    def now() -> float:
        if torch.device(device).type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(calls):
        run()
    return (now() - start) / calls


def interleaved(entries: Mapping[str, Timed], device: str) -> dict[str, dict[str, float]]:
    """For each entry the median time in ms, and the distance between its quartiles."""
    order, shuffler = list(entries), random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in order}
    calls = dict.fromkeys(order, 1)
    deadline = time.perf_counter() + _SECONDS
    for rounds in range(_MOST_ROUNDS + 1):
        if rounds > _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        shuffler.shuffle(order)
        for name in order:
            with entries[name].scope():
                times[name].append(seconds(entries[name].run, device, calls[name]))
            # A sample lasts 2 ms or more, so that neither the clock nor a cold cache rules it.
            calls[name] = min(int(2e-3 / min(times[name])) + 1, 200)
    quartiles = {name: statistics.quantiles(found[1:], n=4) for name, found in times.items()}
    return {
        name: {"ms": median * 1e3, "spread_ms": (high - low) * 1e3}
        for name, (low, median, high) in quartiles.items()
    }
