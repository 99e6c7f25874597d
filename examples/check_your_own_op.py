"""State an op of your own, and let the checker find where an implementation misses it."""

import math

import sympy
import torch

from primrefs.opinfos import ANY, Bounds, Edge, ElementwiseSamples, OpSpec, Pointwise
from primrefs.tools import check


def naive_expm1(x):
    return x.exp() - 1


def opinfo(implementation):
    return OpSpec(
        name="expm1",
        op=implementation,
        dtypes=[torch.bfloat16, torch.float32],
        oracle=Pointwise(lambda x: sympy.exp(x) - 1, cancels=True),
        samples=ElementwiseSamples([(-3, 3)]),
        bounds=Bounds(value=2, gradient=2, second=2),
        edges=[
            Edge(
                "the input is NaN", torch.isnan, ([math.nan],), "So is the value.", math.nan, (ANY,)
            ),
        ],
    ).opinfo()


def careful_expm1(x):
    # torch.expm1 takes its gradient from the result plus 1, which cancels far below 0.
    wide = x.float()
    near_zero = wide.abs() < 1
    return torch.where(near_zero, wide.where(near_zero, 0).expm1(), wide.exp() - 1).to(x.dtype)


if __name__ == "__main__":
    for implementation in (naive_expm1, torch.expm1, careful_expm1):
        report = check(ops=[opinfo(implementation)])
        print(f"{implementation.__name__}: {len(report.failures)} findings")
        for finding in report.failures[:1]:
            print(f"  {finding.title}: {finding.input} gives {finding.got}, not {finding.wanted}")
