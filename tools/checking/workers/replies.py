"""What comes back from a target for one request. All of it can cross between processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ...errors import explanation, one_line, printable
from ..evaluation import Outcome, Request

FAULT_KINDS = ("crash", "timeout", "state")
"""The kinds of finding that there are beside the judge's."""

_LONGEST_DETAIL = 3000
_BASES = (NotImplementedError, IndexError, TypeError, ValueError, RuntimeError, Exception)


@dataclass(frozen=True)
class Fault:
    """Something that went wrong around a result, and that the judge cannot see in it."""

    kind: str
    got: str
    wanted: str = "a result"
    where: str = "outcome"
    detail: str = ""
    batch: Sequence[Request] = ()
    """The requests that must run together for it to show."""
    needs_replay: bool = False
    """Whether only the checker can see it, so that no plain lines reproduce it."""

    @classmethod
    def of(cls, error: BaseException, where: str = "outcome") -> Self:
        message = printable(explanation(error)[:_LONGEST_DETAIL])
        line = one_line(error)
        return cls("error", line, where=where, detail="" if message in line else message)

    def with_stderr(self, stderr: str) -> Self:
        return replace(self, detail=printable(stderr[-_LONGEST_DETAIL:].strip()))


@dataclass
class Reply:
    outcome: Outcome | None = None
    """None if the target lacks the op, died, or was not run."""
    faults: list[Fault] = field(default_factory=list)
    lacking: bool = False
    """Whether the outcome's error says that the target has no such op or dtype."""
    differentiated: bool = False
    """Whether the target was asked for derivatives."""
    alone: bool = False
    skipped: bool = False

    @property
    def died(self) -> bool:
        return any(fault.kind in ("crash", "timeout") for fault in self.faults)

    @property
    def error(self) -> Exception | None:
        return self.outcome.error if self.outcome else None

    @property
    def failure(self) -> Fault | None:
        """Why the call or its backward did not finish."""
        if self.error is not None:
            return Fault.of(self.error)
        return next((f for f in self.faults if f.kind in ("error", "crash", "timeout")), None)


def portable(error: Exception) -> Exception:
    """An error of the same name, message and built-in bases, with none of the target's objects."""
    bases = tuple(base for base in _BASES if isinstance(error, base))
    return _stand_in(type(error).__name__, bases, explanation(error)[:_LONGEST_DETAIL])


def _stand_in(name: str, bases: tuple[type[Exception], ...], message: str) -> Exception:
    def reduce(self: Exception) -> tuple[Any, ...]:
        return _stand_in, (name, bases, message)

    error: Exception = type(name, bases, {"__reduce__": reduce})(message)
    return error
