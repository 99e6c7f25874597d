"""`Profile`: what a backend has, and which ops it wants decomposed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from torch._ops import OpOverload

from .catalog import select
from .lowering.stand_ins import STAND_INS
from .toml_files import TomlFile

VERSION = 1
_MOST_KILOBYTES = 100


class _BadField(ValueError):
    def __init__(self, message: str, key: str, name: str | None = None) -> None:
        super().__init__(message)
        self.key, self.name = key, name


@dataclass(frozen=True, kw_only=True)
class Profile:
    """`primrefs fit` measures one. The defaults are what a table assumes without a profile."""

    gradients: bool = True
    """Whether the checker asks for gradients, and a `backend` uses ours and not torch's."""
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
                object.__setattr__(self, key, _names(key, "primitive", value, STAND_INS))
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
        file = TomlFile(path, VERSION, _MOST_KILOBYTES)
        keys = ["version", *(field.name for field in fields(cls))]
        for key in file.keys:
            if key not in keys:
                raise file.error(_unknown("key", key, keys), key)
        if file.keys.pop("version", None) is None:
            raise file.error(f"a profile starts with the line version = {VERSION}", "version")
        try:
            return cls(**file.keys)
        except _BadField as error:
            raise file.error(str(error), error.key, error.name) from None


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
