"""OpInfos with samples at the edges, exact oracles and edge tables.

The first use of `op_db` loads torch's test machinery, which takes seconds and freezes the
`torch.backends` flags. Nothing else here does.
"""

from typing import TYPE_CHECKING, Any

from .differences import KnownDifference
from .edges import ANY, Edge
from .ops import SPECS
from .oracles import Pointwise, Rows, Rowwise, Scale, Situation
from .samples import Draws, ElementwiseSamples, RowSamples, Sample
from .spec import BadCall, Bounds, OpSpec

if TYPE_CHECKING:
    from .opinfo import ExactOpInfo

op_db: "list[ExactOpInfo]"

__all__ = [
    "ANY",
    "BadCall",
    "Bounds",
    "Draws",
    "Edge",
    "ElementwiseSamples",
    "KnownDifference",
    "OpSpec",
    "Pointwise",
    "RowSamples",
    "Rows",
    "Rowwise",
    "Sample",
    "Scale",
    "Situation",
    "op_db",
]


def __getattr__(name: str) -> Any:
    if name != "op_db":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault("op_db", [spec.opinfo() for spec in SPECS.values()])
