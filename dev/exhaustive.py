"""The error of each unary op over all 65,536 values of a half type.

`python -m dev.exhaustive` prints them.
"""

import dataclasses

import torch

from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.oracles.cases import Arguments
from primrefs.opinfos.oracles.expected import VALUE
from primrefs.opinfos.oracles.pointwise import Pointwise
from primrefs.opinfos.samples.draws import HALVES
from primrefs.opinfos.spec import OpSpec
from primrefs.tools.checking.evaluation import Depth, Request, evaluate

UNARY = [
    spec
    for spec in SPECS.values()
    if isinstance(spec.oracle, Pointwise) and len(spec.oracle.operand_names) == 1
]


def worst_errors(spec: OpSpec, dtype: torch.dtype, device: str = "cpu") -> dict[str, float]:
    """In ULP, for the value and the gradient under `STABLE`."""
    assert isinstance(spec.oracle, Pointwise)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device)
    call = Arguments((patterns.view(dtype),), {})
    # Values and first derivatives need none of the extra bits, which are slow.
    oracle = dataclasses.replace(spec.oracle, cancels=False, order=1)
    case = oracle.bind(call, dtype, spec.edges)
    # These are the errors of the slope itself, with no rounded product on top.
    case.cotangent = torch.ones_like(case.cotangent)
    outcome = evaluate(spec.op, Request("whole range", call, case), Depth.GRADIENT)
    if outcome.error is not None:
        raise outcome.error
    errors = {}
    for quantity, got in outcome.results.items():
        expected = case.expected[quantity]
        judged = expected.stated | (quantity == VALUE)
        errors[str(quantity.kind)] = expected.error(got, quantity == VALUE)[judged].max().item()
    return errors


if __name__ == "__main__":
    for op in UNARY:
        for half in HALVES:
            print(op.name, half, *(f"{k} {e:.4f}" for k, e in worst_errors(op, half).items()))
