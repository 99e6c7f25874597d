"""The losses. torch builds them from smaller ops, so their NaN are found as births."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from ...decomps.table.catalog import select
from ...decomps.table.tables import table
from ...opinfos.ops import SPECS
from ...opinfos.oracles.losses import Loss
from ...opinfos.spec import OpSpec
from ...refs.semantics import STABLE

NO_LABEL = "the mean is over no counted label"
"""It means a fault in the data, so it is reported in any block."""

NO_LABEL_CURE = "find out why no label counts, and skip such a batch: it teaches nothing."

_MEAN, _IGNORED = 1, -100


def loss_ops() -> dict[OpOverload, OpSpec]:
    specs = [spec for spec in SPECS.values() if isinstance(spec.oracle, Loss)]
    return {overload.functional: spec for spec in specs for overload in select([spec.name])}


class LossCall(NamedTuple):
    name: str
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def is_finite_under_use(self) -> bool:
        ref = table([self.op], semantics=STABLE)[self.op]
        with torch.no_grad():
            return bool(ref(*self.args, **self.kwargs).isfinite().all())


def labels_if_none_counts(spec: OpSpec, args: tuple[Any, ...]) -> Tensor | None:
    """How many labels a mean has, if it ignores them all, and else 0. None for another loss."""
    if all(edge.name != NO_LABEL for edge in spec.edges) or args[1].is_floating_point():
        return None
    # The dispatcher leaves out the last arguments while they have their defaults.
    labels: Tensor = args[1]
    reduction = args[3] if len(args) > 3 else _MEAN
    ignored: int = args[4] if len(args) > 4 else _IGNORED
    return (labels == ignored).all() * max(labels.numel(), 1) if reduction == _MEAN else None
