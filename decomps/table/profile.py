"""`Profile`: what a backend has, and which ops it wants decomposed."""

import re
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from torch._ops import OpOverload

from .catalog import select
from .lowering.stand_ins import MENDS

VERSION = 1
_MOST_KILOBYTES = 100
_MOST_NESTING = 32


class _BadField(ValueError):
    def __init__(self, message: str, key: str, name: str | None = None) -> None:
        super().__init__(message)
        self.key, self.name = key, name


@dataclass(frozen=True, kw_only=True)
class Profile:
    """`primrefs fit` measures one. The defaults are what a table assumes without a profile."""

    gradients: bool = True
    """Whether entries are differentiated. If not, they are the lean value alone."""
    strides: bool = True
    """Whether results have aten's strides. If not, the checker accepts contiguous ones."""
    float64: bool = True
    """Whether a float32 `pow` may compute in float64."""
    log1p: bool = True
    """Whether `log1p` is accurate near 0. If not, it is written in `log`."""
    subnormals: bool = True
    """Whether subnormal numbers survive. If not, the checker accepts zeros in their place."""
    reassociates: bool = False
    """Whether the optimizer folds `(x + 1) - 1` to `x`."""
    untrusted: Collection[str] = ()
    """The primitives that go wrong at NaN, infinities or zeros. `where` carries those instead."""
    ops: Collection[str] | None = None
    """The ops to decompose where a call names none. `clamp` here is that one op alone."""

    def __post_init__(self) -> None:
        for field in fields(self):
            key, value = field.name, getattr(self, field.name)
            if field.type is bool:
                if not isinstance(value, bool):
                    raise _BadField(f"{key} must be true or false, not {value!r:.100}", key)
            elif key == "untrusted":
                object.__setattr__(self, key, _names(key, "primitive", value, MENDS))
            elif value is not None:
                object.__setattr__(self, key, _names(key, "op", value, decomposable()))

    def overloads(self) -> list[OpOverload] | None:
        """What `ops` stands for."""
        if self.ops is None:
            return None
        return [op for name, found in decomposable().items() if name in self.ops for op in found]

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a TOML file. A `ValueError` names the line at fault, and the valid choices."""
        text = _read(path)
        try:
            document = tomllib.loads(text)
        except ValueError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from error
        try:
            version = document.pop("version", None)
            keys = ["version", *(field.name for field in fields(cls))]
            if version is not None and (type(version) is not int or version != VERSION):
                raise _BadField(f"this release reads profiles of version {VERSION}", "version")
            for key in document:
                if key not in keys:
                    raise _BadField(_unknown("key", key, keys), key)
            if version is None:
                raise _BadField(f"a profile starts with the line version = {VERSION}", "version")
            return cls(**document)
        except _BadField as error:
            raise ValueError(f"{path}:{_line_of(error, text)}: {error}") from None


def decomposable() -> dict[str, list[OpOverload]]:
    """Each op that a table can hold, with its overloads, aliases and backward kernels."""
    found: dict[str, list[OpOverload]] = {}
    for overload in select("all"):
        if (entry := overload.entry).decomposes:
            found.setdefault((entry.op or entry).name, []).append(overload.functional)
    return found


def require_profile(profile: object) -> None:
    if not (profile is None or isinstance(profile, Profile)):
        raise TypeError(
            f"profile must be a decomps.Profile, as from Profile.load(path), not {profile!r}"
        )


def _names(key: str, what: str, given: Any, choices: Collection[str]) -> tuple[str, ...]:
    """In the order of `choices`, so that equal profiles compare equal."""
    if not isinstance(given, (list, tuple, set, frozenset)):
        raise _BadField(f"{key} must be a list of names, not {given!r:.100}", key)
    for name in given:
        if not (isinstance(name, str) and name in choices):
            raise _BadField(_unknown(what, name, choices), key, str(name))
    return tuple(name for name in choices if name in given)


def _unknown(what: str, given: object, choices: Iterable[str]) -> str:
    return f"unknown {what} {given!r:.100}; choose from {', '.join(choices)}"


def _read(path: str | Path) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_KILOBYTES * 1000 + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text") from error
    if len(text) > _MOST_KILOBYTES * 1000:
        raise ValueError(f"{path} is larger than the limit of {_MOST_KILOBYTES} kB")
    # The parser overflows the stack on deep brackets, and takes minutes on a long dotted key.
    bare = re.sub(r"""("(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')|#.*""", lambda m: m[1] or "", text)
    if len(re.findall(r"[\[{.]", bare)) > _MOST_NESTING:
        raise ValueError(f"{path} has over {_MOST_NESTING} brackets and dots; a profile is flat")
    return text


def _line_of(error: _BadField, text: str) -> int:
    """tomllib keeps no positions, so look up the key, and then the name in its list."""
    lines = [line.partition("#")[0] for line in text.split("\n")]
    key = re.compile(rf"""[\s\[]*+["']?{re.escape(error.key[:100])}["']?\s*[=.\]]""")
    start = next((n for n, line in enumerate(lines) if key.match(line)), 0)
    quoted = () if error.name is None else (f'"{error.name}"', f"'{error.name}'")
    holding = (n for n in range(start, len(lines)) if any(x in lines[n] for x in quoted))
    return next(holding, start) + 1
