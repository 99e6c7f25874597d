"""Waits for the program itself to import torch.

A program may set variables such as OMP_NUM_THREADS first, and torch reads them as it loads.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class AfterTorch:
    """An import finder that calls `start` once, as soon as torch has loaded."""

    def __init__(self, start: Callable[[], None]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._loading = 0
        self._is_waiting = True
        sys.meta_path.insert(0, self)
        self._start_if_ready()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # If one of our own modules imports torch, `start` needs that one whole too.
        if not self._is_waiting or not (name == "torch" or name.startswith("primrefs.")):
            return None
        others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            with self._lock:
                self._loading += 1
            try:
                execute(module)
            finally:
                with self._lock:
                    self._loading -= 1
            self._start_if_ready()

        vars(spec.loader)["exec_module"] = exec_module
        return spec

    def _start_if_ready(self) -> None:
        if "torch" in sys.modules and not self._loading and self.cancel():
            self._start()

    def cancel(self) -> bool:
        """Stop waiting. False if it had stopped already."""
        with self._lock:
            was_waiting, self._is_waiting = self._is_waiting, False
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        return was_waiting
