"""The edges that `tools.watch` reports, and ways to meet them."""

import pytest
import torch

from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.spec import build_args
from primrefs.tools import watch

CURED = [(spec, edge) for spec in SPECS.values() for edge in spec.edges if edge.cure]
each_cured_edge = pytest.mark.parametrize(
    ("spec", "edge"), CURED, ids=[f"{spec.name}: {edge.name}" for spec, edge in CURED]
)


def watched(function, *args):
    with watch() as report:
        function(*args)
    return report


def met(function, *args):
    report = watched(function, *args)
    assert report.not_watched == []
    return [(finding.op, finding.edge) for finding in report.findings]


def example(edge, tracked, device="cpu"):
    args = build_args(edge.example, edge.dtype, device)
    if edge.before_promotion:
        # As a number, torch 2.16 refuses the bound of clamp_max. As a tensor, it always wraps.
        args = tuple(map(torch.as_tensor, args))
    for position, x in enumerate(args):
        if position in tracked and torch.is_tensor(x) and x.is_floating_point():
            x.requires_grad_()
    return args
