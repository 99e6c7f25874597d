"""From what the user typed after --target to a target."""

import importlib
import importlib.util
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...compat.overloads import is_overload
from ...errors import UsageError, one_line, unknown
from .base import Target, Traits
from .eager import Aten, Decomps, Refs, TableTarget, TorchDecomps, Use
from .programs import Exported, OnnxRuntime, UsersExported, exported
from .traced import Compiled, Wrapped

PLAIN_TARGETS: dict[str, Callable[[], Target]] = {
    "refs": Refs,
    "decomps": Decomps,
    "use": Use,
    "aten": Aten,
    "torch-decomps": TorchDecomps,
}
"""Eager code of torch's or ours, which the checker loads into its own process."""

TARGET_FORMS = (
    *PLAIN_TARGETS,
    *("compile:BACKEND", "export", "export:primrefs"),
    *("onnxruntime", "onnxruntime:primrefs", "FILE.py:NAME", "MODULE:NAME"),
)


def load_target(target: object) -> Target:
    """Takes a name as on the command line, or the dict or callable itself."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str):
        name = getattr(
            target.build if isinstance(target, exported) else target, "__name__", "table"
        )
        note = f"# Define `{variable_for(target)}` as the target that was checked."
        return _users_target(name, target, [note])

    kind, _, rest = target.rpartition(":")
    if target in PLAIN_TARGETS:
        return PLAIN_TARGETS[target]()
    if target in ("export", "export:primrefs"):
        return Exported(Traits(target, is_ours=bool(kind), batches=True))
    if target in ("onnxruntime", "onnxruntime:primrefs"):
        if not all(importlib.util.find_spec(name) for name in ("onnxruntime", "onnxscript")):
            raise UsageError(f"the target {target} needs the extra primrefs[onnx]")
        return OnnxRuntime(Traits(target, is_ours=bool(kind), batches=True, has_strides=False))
    if kind == "compile":
        if rest not in torch.compiler.list_backends(()):
            raise UsageError(unknown("compile backend", rest, torch.compiler.list_backends(())))
        is_ours, promises = rest == "primrefs", rest in ("primrefs", "inductor")
        traits = Traits(target, is_ours=is_ours, promises_derivatives=promises, batches=True)
        return Compiled(traits, rest, [f"backend = {rest!r}"])
    if not kind or not rest:
        raise UsageError(unknown("target", target, TARGET_FORMS))
    return _load_by_name(target, kind, rest)


def variable_for(thing: object) -> str:
    """What a reproducer calls a user's target."""
    return "table" if isinstance(thing, Mapping) else "backend"


def _load_by_name(target: str, place: str, name: str) -> Target:
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise UsageError(f"the target file {place} does not exist")
    # As under `python FILE` and `python -m MODULE`, the target can import its neighbours.
    folder = str(Path(place).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    except (Exception, SystemExit) as error:
        raise UsageError(f"the target {place} failed to import: {one_line(error)}") from error
    if name not in names:
        public = [key for key in names if not key.startswith("_")]
        raise UsageError(f"in {place}: " + unknown("name", name, public))

    defined = variable_for(names[name])
    if is_file:
        loader = [
            "import runpy, sys",
            f"sys.path.insert(0, {str(Path(place).parent)!r})",
            f"{defined} = runpy.run_path({place!r})[{name!r}]",
        ]
    else:
        loader = [f"from {place} import {name} as {defined}"]
    return _users_target(target, names[name], loader)


def _users_target(name: str, thing: Any, loader: Sequence[str]) -> Target:
    if isinstance(thing, Mapping):
        # torch.export's table is a dict whose own storage is empty.
        table = dict(thing.items())
        for key, value in table.items():
            if not is_overload(key) or not callable(value):
                raise UsageError(
                    f"{name} must map overloads such as torch.ops.aten.clamp.default to callables, "
                    f"but maps {key!r} to a {type(value).__name__}"
                )
        return TableTarget(Traits(name, is_reentrant=False), table, loader)
    traits = Traits(name, batches=True, is_reentrant=False)
    if isinstance(thing, exported):
        return UsersExported(replace(traits, has_strides=False), thing, loader)
    if callable(thing):
        return Wrapped(traits, thing, loader)
    raise UsageError(
        f"{name} is a {type(thing).__name__}; a target is a dict from aten overloads to "
        "callables, or a callable that takes a function and its example inputs"
    )
