"""Real functions for an op's public signatures, written out as `dataclasses` writes `__init__`.

One shared wrapper of `*args` would hide the signature from tracers, and all ops would use up one
recompile limit, since Dynamo keeps its cache on the code object.
"""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor

from ..semantics import STABLE, Semantics

_OUT = Parameter("out", Parameter.KEYWORD_ONLY, default=None, annotation=Tensor | None)
_SEMANTICS = Parameter("semantics", Parameter.KEYWORD_ONLY, default=STABLE, annotation=Semantics)

_SOURCE = """
def define(run):
    def {name}{signature}:
        return run("{name}", {{{arguments}}}, semantics, {out})
    return {name}
"""


def public_function(
    name: str, own: Sequence[Parameter], run: Callable[..., Tensor], doc: str | None, has_out: bool
) -> Callable[..., Tensor]:
    """A function of `own`, `out` and `semantics`, which calls `run` with its arguments by name."""
    parameters = [*own, _OUT, _SEMANTICS] if has_out else [*own, _SEMANTICS]
    source = _SOURCE.format(
        name=name,
        signature=Signature([Parameter(p.name, p.kind) for p in parameters]),
        arguments=", ".join(f'"{p.name}": {p.name}' for p in own),
        out="out" if has_out else None,
    )
    scope: dict[str, Any] = {}
    exec(compile(source, f"{__file__}:{name}", "exec"), globals(), scope)
    function: Callable[..., Tensor] = scope["define"](run)
    optional = [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in optional if p.kind != p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == p.KEYWORD_ONLY}
    function.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": Tensor}
    function.__module__, function.__qualname__, function.__doc__ = "primrefs.refs", name, doc
    return function
