"""The edges that a process has absorbed, by op."""

import collections
import multiprocessing.process
import os
import re
import sys
import threading
import traceback
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ...decomps.catalog import select
from ...decomps.compat.autograd import readable_values
from ...decomps.eager.blocks import observing
from ...decomps.guards.overflow import read_devices
from ...opinfos.ops import SPECS
from ...refs.idioms import repairs
from ..compat import autograd as internals
from ..watching import conditions

STRONG_ZERO = "a zero gradient at a slope that is not finite"


class Tally:
    """Counts from its creation to the end of the process. They stay on their devices till then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[tuple[str, str, torch.device], Tensor] = {}
        self._uncounted: dict[str, None] = {}
        self._started_python = False
        self._specs = {
            op: SPECS[overload.entry.name]
            for overload in select("all")
            if overload.entry.name in SPECS
            for op in overload.variants
        }
        self._listening = observing({}, None, self._count_call)
        self._listening.__enter__()
        repairs.listeners.append(self._count_strong_zeros)
        sys.addaudithook(self._note_program)

    def _count_call(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        spec = self._specs.get(op)
        if spec is None:
            return
        tensors = {i: x for i, x in enumerate(args) if isinstance(x, Tensor)}
        tracked = [i for i, x in tensors.items() if internals.is_tracked(x)]
        try:
            with internals.unobserved():
                edges = conditions.edges_that_matter(spec, args, tracked)
                if edges and any(map(_is_out_of_reach, tensors.values())):
                    self._uncounted["calls under torch.func, or on tensor subclasses"] = None
                elif edges:
                    for edge, elements in conditions.count_elements(spec, args, edges):
                        self._add(spec.name, edge.name, elements)
        except Exception:
            # If the arguments are at fault, the program is about to get the op's own error.
            self._uncounted[f"some calls of {spec.name}"] = None

    def _count_strong_zeros(self, node: str, elements: Tensor) -> None:
        op = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", node.rpartition(":")[2].partition("Backward")[0])
        self._add(op.lower().strip("_"), STRONG_ZERO, elements)

    def _add(self, op: str, edge: str, elements: Tensor) -> None:
        with readable_values(elements) as found, self._lock:
            if found is not None:
                key = op, edge, found.device
                self._counts[key] = found.sum() + self._counts.get(key, 0)

    def _note_program(self, event: str, details: tuple[Any, ...]) -> None:
        starts = event in ("subprocess.Popen", "os.system")
        if starts and re.search("python|torchrun", str(details[:2])):
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
            self._started_python |= not any(f"{os.sep}_inductor{os.sep}" in f for f in files)

    def report(self) -> str:
        read_devices()
        totals: collections.Counter[tuple[str, str]] = collections.Counter()
        with self._lock:
            for (op, edge, _), count in self._counts.items():
                totals[op, edge] += int(count)
        rows = sorted((+totals).items())
        lines = ["primrefs run: " + ("elements absorbed at an edge" if rows else "no edge was met")]
        width = max((len(op) for (op, _), _ in rows), default=0)
        lines += [f"  {op:{width}} {count:>12,}  {edge}" for (op, edge), count in rows]

        uncounted = [*self._uncounted]
        uncounted += ["compiled code"] * internals.has_compiled()
        uncounted += ["worker processes"] * _has_had_workers()
        if uncounted:
            lines.append(f"Not counted: {'; '.join(uncounted)}.")
        if self._started_python:
            lines.append(
                "Not reached: the Python programs that this one started as commands. "
                "Start them with primrefs run too."
            )
        return "\n".join(lines)


def _is_out_of_reach(x: Tensor) -> bool:
    return internals.is_transformed(x) or internals.has_own_kernels(x)


def _has_had_workers() -> bool:
    return repr(vars(multiprocessing.process).get("_process_counter")) != "count(1)"
