"""What whole programs need around an op's kernel, whichever implementation that runs."""

from ....refs.semantics import Semantics
from ...compat.dispatcher import Kernel
from ...table.catalog import Overload
from .overflow import warning_of_overflow
from .ties import passing_finite_ties


def guarded(kernel: Kernel, overload: Overload, semantics: Semantics) -> Kernel:
    op = overload.entry.op
    if op is None:
        return kernel
    if "clamp_tie" in op.signature.conventions and semantics.clamp_tie == "input":
        kernel = passing_finite_ties(kernel)
    if "overflow" in op.signature.conventions and semantics.overflow == "limit":
        kernel = warning_of_overflow(op.name, kernel)
    return kernel
