"""log1mexp."""

from torch import Tensor

from ...refs.ops.complement import log1mexp
from ...refs.semantics import Semantics
from .steps_eager import in_slabs, surely_between
from .untraced import Solved, eager


def _odds(x: Tensor) -> Tensor:
    """`exp(x) / (1 - exp(x))`."""
    return x.neg().expm1_().reciprocal_()


@eager(log1mexp)
def _log1mexp(semantics: Semantics, x: Tensor) -> Solved | None:
    # Outside of this range the odds may overflow or underflow.
    if not surely_between(x, -80, -1e-30):
        return None
    (value,) = in_slabs(lambda x: [_odds(x).log1p_().neg_()], x)
    return Solved(value, lambda *given: in_slabs(lambda g, x: [_odds(x).neg_().mul_(g)], *given))
