"""The warning for +inf in a softmax or log-sum row, which has a limit but is seldom meant."""

import atexit
import functools
import math
import threading
from typing import Any

import torch
from torch import Tensor

from ....refs.compat.nodes import is_cheap_to_read
from ...compat.autograd import is_capturing, readable_values
from ...compat.dispatcher import Kernel
from ...kernels.untraced import forget_peaks, peaks_or
from ...notices import Line, users_line, warn_once

CALLS_BETWEEN_READS = 256
"""Off CPU, reading a value makes the host wait for the device."""

_lock = threading.Lock()
_unread: dict[tuple[str, Line, torch.device], Tensor] = {}
"""For each line, whether it has met +inf since the last read."""
_calls = 0


def warning_of_overflow(name: str, limiting: Kernel) -> Kernel:
    @functools.wraps(limiting)
    def kernel(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        forget_peaks()
        result = limiting(input, *args, **kwargs)
        if result is not NotImplemented and input.is_floating_point():
            _look_at(name, peaks_or(input))
        return result

    return kernel


def _look_at(name: str, operand: Tensor) -> None:
    if is_cheap_to_read(operand):
        # The sum is the cheapest pass. It is -inf for a mask, and NaN if that meets +inf.
        x = operand.detach()
        if not x.sum().item() < math.inf and x.isposinf().any():
            _warn(name, users_line())
        return
    global _calls
    with readable_values(operand) as values:
        if values is None:
            return
        key, met = (name, users_line(), values.device), (values == math.inf).any()
        with _lock:
            _unread[key] = met | _unread[key] if key in _unread else met
            _calls += 1
    if _calls >= CALLS_BETWEEN_READS:
        read_devices()


@atexit.register
def read_devices() -> None:
    global _calls
    if _unread and not is_capturing():
        with _lock:
            found, _calls = dict(_unread), 0
            _unread.clear()
        for (name, line, _), flag in found.items():
            with readable_values(flag) as met:
                if met:
                    _warn(name, line)


def _warn(name: str, line: Line) -> None:
    message = (
        f"primrefs: {name} met +inf, which is nearly always an overflow further up. It has "
        "taken the limit, where torch has NaN. To get the NaN, use "
        'dataclasses.replace(refs.STABLE, overflow="nan").'
    )
    warn_once(message, RuntimeWarning, line)
