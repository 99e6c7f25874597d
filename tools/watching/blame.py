"""Which line of the user's code a call is charged to."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from ... import decomps, opinfos, refs, tools
from ...decomps.compat import dispatcher
from ...decomps.eager import blocks as eager
from ..compat.autograd import RELAYS, TORCH, is_torch_at_work

_OURS = tuple(os.path.dirname(p.__file__ or "") + os.sep for p in (refs, decomps, opinfos, tools))
_HERE = os.path.dirname(__file__)
_LAUNCHER = os.path.join(_HERE, "launcher.py")
_RELAYS = {*RELAYS, dispatcher.__file__, eager.__file__, os.path.join(_HERE, "observer.py")}
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_TORCH = (TORCH, "<eval_with_key>")


class Line(NamedTuple):
    file: str
    number: int


def caller() -> FrameType | None:
    """The Python frame that made the call now being observed."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename in _RELAYS:
        frame = frame.f_back
    return frame


def is_blameless(frame: FrameType) -> bool:
    """A call from inside a ref is cured already, and the user did not write one of torch's."""
    return frame.f_code.co_filename.startswith(_OURS) or is_torch_at_work(frame)


def users_line(frame: FrameType) -> Line:
    """The innermost line outside all libraries, or else the innermost one outside torch."""
    nearest = min(_outwards(frame), key=_distance, default=frame)
    return Line(nearest.f_code.co_filename, nearest.f_lineno)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame.f_code.co_filename != _LAUNCHER:
        yield frame
        if _distance(frame) == 0:
            return
        frame = frame.f_back


def _distance(frame: FrameType) -> int:
    file = frame.f_code.co_filename
    if file == "<string>" and frame.f_globals.get("__name__") != "__main__":
        return 2  # Generated code, whose lines nobody can look up.
    return _distance_of_file(file)


@functools.lru_cache(maxsize=4096)
def _distance_of_file(file: str) -> int:
    """0 for the user's code, 1 for a library, 2 for torch, and 3 for Python and primrefs."""
    if file.startswith(_OURS):
        return 3
    if file.startswith(_TORCH):
        return 2
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return 1
    return 3 if file.startswith(_PYTHON) else 0
