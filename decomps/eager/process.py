"""`enable`: a whole process on the refs, with its compiled regions and its workers."""

import dataclasses
import multiprocessing
import threading
from typing import Any, Self

from ...refs.semantics import STABLE, Semantics
from ..choices import Choice, choose
from ..compat.compilers import replace_inductor
from ..table.catalog import Ops, select
from .blocks import close_scope, open_scope, settings_for
from .scopes import in_force

_lock = threading.Lock()
_enabled: list["Enabled"] = []


def enable(
    semantics: Semantics | str = STABLE,
    *,
    ops: Ops | None = None,
    exclude: Ops = (),
    strong_zeros: bool | None = None,
) -> "Enabled":
    """`use`, for every thread, until `.remove()` is called on the result.

    It also reaches the workers that `multiprocessing` starts from here on, and
    `torch.compile` with its default backend. A block wins over it.
    """
    return Enabled(choose(semantics, ops, exclude, strong_zeros))


class Enabled:
    """Dropping this changes nothing. It is a context manager too."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._scope = open_scope(settings_for(choice))
        with _lock:
            _enabled.insert(0, self)
            _publish()

    def remove(self) -> None:
        with _lock:
            if self not in _enabled:
                return
            _enabled.remove(self)
            _publish()
        close_scope(self._scope)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def _publish() -> None:
    in_force.everywhere = tuple(entry._scope for entry in _enabled)
    replace_inductor(bool(_enabled))
    # Each new `Process` copies these settings, and a spawned one is sent them in a pickle.
    inherited = vars(multiprocessing.current_process())["_config"]
    inherited.pop("primrefs", None)
    if _enabled:
        inherited["primrefs"] = _ForWorkers()


class _ForWorkers:
    def __reduce__(self) -> tuple[Any, ...]:
        choices = [entry._choice for entry in reversed(_enabled)]
        return _enable_in_worker, ([_portable(choice) for choice in choices],)


def _portable(choice: Choice) -> tuple[Choice, list[str]]:
    """torch's overloads do not pickle."""
    names = [overload.functional.name() for overload in choice.overloads]
    return dataclasses.replace(choice, overloads=()), names


def _enable_in_worker(choices: list[tuple[Choice, list[str]]]) -> _ForWorkers:
    known = {overload.functional.name(): overload for overload in select("all")}
    for choice, names in choices:
        Enabled(dataclasses.replace(choice, overloads=tuple(known[name] for name in names)))
    return _ForWorkers()
