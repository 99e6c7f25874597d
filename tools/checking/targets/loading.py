"""From what the user typed after --target to a target."""

import importlib
import importlib.util
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ....refs.compat.missing_api import uses_private_api
from ...errors import UsageError, one_line, unknown
from .eager import Aten, Decomps, Refs, TableTarget, Target
from .traced import Compiled, Exported, OnnxRuntime, TracedTarget

TARGET_FORMS = (
    *("refs", "decomps", "aten", "torch-decomps", "compile:BACKEND", "export", "export:primrefs"),
    *("onnxruntime", "onnxruntime:primrefs", "FILE.py:NAME", "MODULE:NAME"),
)


@uses_private_api
def load_target(target: object) -> Target:
    """Takes a name as on the command line, or the dict or callable itself."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str):
        name = getattr(target, "__name__", "table")
        defined = "table" if isinstance(target, Mapping) else "backend"
        return _users_target(
            name, target, [f"# Define `{defined}` as the target that was checked."]
        )

    simple: dict[str, Callable[[], Target]] = {"refs": Refs, "decomps": Decomps, "aten": Aten}
    kind, _, rest = target.rpartition(":")
    if target in simple:
        return simple[target]()
    if target == "torch-decomps":
        table = importlib.import_module("torch._decomp").decomposition_table
        return TableTarget(
            target, table, ["from torch._decomp import decomposition_table as table"]
        )
    if target in ("export", "export:primrefs"):
        return Exported(target, ours=bool(kind))
    if target in ("onnxruntime", "onnxruntime:primrefs"):
        if not all(importlib.util.find_spec(name) for name in ("onnxruntime", "onnxscript")):
            raise UsageError(f"the target {target} needs the extra primrefs[onnx]")
        return OnnxRuntime(target, ours=bool(kind))
    if kind == "compile":
        if rest not in torch.compiler.list_backends(()):
            raise UsageError(unknown("compile backend", rest, torch.compiler.list_backends(())))
        return Compiled(rest)
    if not kind or not rest:
        raise UsageError(unknown("target", target, TARGET_FORMS))
    return _load_by_name(target, kind, rest)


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

    defined = "table" if isinstance(names[name], Mapping) else "backend"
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
    target: Target
    if isinstance(thing, Mapping):
        # torch.export's table is a dict whose own storage is empty.
        table = dict(thing.items())
        for key, value in table.items():
            if not isinstance(key, torch._ops.OperatorBase) or not callable(value):
                raise UsageError(
                    f"{name} must map overloads such as torch.ops.aten.clamp.default to callables, "
                    f"but maps {key!r} to a {type(value).__name__}"
                )
        target = TableTarget(name, table, loader)
    elif callable(thing):
        target = TracedTarget(name, thing, loader)
    else:
        raise UsageError(
            f"{name} is a {type(thing).__name__}; a target is a dict from aten overloads to "
            "callables, or a callable that takes a function and its example inputs"
        )
    target.is_reentrant = False
    return target
