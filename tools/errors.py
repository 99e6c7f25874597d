"""The error that the command line reports in one line, with exit status 2."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Something that the user gave cannot be used."""


class Interrupted(Exception):
    """Ctrl-C ended a watched program, and its traceback has been shown."""


def unknown(what: str, given: object, choices: Iterable[str]) -> str:
    """A message that names the valid choices, and the nearest one."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(given).lower(), names, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return f"unknown {what} {given!r}{hint}; choose from {', '.join(names)}"


def one_line(error: BaseException) -> str:
    """An error's type and its cause's first line, with nothing that could steer a terminal."""
    root = error
    while root.__cause__ is not None:  # compilers wrap the cause in advice
        root = root.__cause__
    # A line that ends in a colon only announces the cause.
    first = str(root).strip().replace(":\n", ": ").partition("\n")[0][:300]
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in first)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
