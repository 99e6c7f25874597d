"""Specs that a user writes with the public names: custom ops, and ops with fewer derivatives."""

import pytest
import torch

from primrefs.opinfos import Bounds, ElementwiseSamples, OpSpec, Pointwise, RowSamples, Rowwise
from primrefs.tools import check


@torch.library.custom_op("own_specs::forward_only", mutates_args=())
def forward_only(x: torch.Tensor) -> torch.Tensor:
    return x * x


@torch.library.custom_op("own_specs::first_order", mutates_args=())
def first_order(x: torch.Tensor, slope: float = 2.0) -> torch.Tensor:
    return x * x


first_order.register_autograd(
    lambda ctx, upstream: (upstream * ctx.saved_tensors[0].detach() * ctx.slope, None),
    setup_context=lambda ctx, inputs, output: (
        ctx.save_for_backward(inputs[0]),
        setattr(ctx, "slope", inputs[1]),
    ),
)

BOUNDS = Bounds(value=2, gradient=2, second=2)


def squaring(op, order, formula=lambda x: x * x):
    return OpSpec(
        name="square",
        op=op,
        dtypes=[torch.float32],
        oracle=Pointwise(formula, order=order),
        samples=ElementwiseSamples([(-3, 3)]),
        bounds=BOUNDS,
    )


def checked(spec):
    return check(ops=[spec], regions=["ordinary", "non-contiguous"])


@pytest.mark.parametrize(
    ("op", "order", "judged"),
    [(forward_only, 0, {"value"}), (first_order, 1, {"value", "gradient"})],
    ids=["forward only", "first order"],
)
def test_an_op_is_asked_for_the_derivatives_of_its_order(op, order, judged):
    report = checked(squaring(op, order))
    assert report.passed
    assert set(report.cells[0].judged) == judged
    assert not checked(squaring(op, order + 1)).passed


def test_a_first_order_op_with_a_wrong_backward_fails():
    report = checked(squaring(lambda x: first_order(x, 3.0), order=1))
    assert {finding.kind for finding in report.failures} == {"gradient"}


@pytest.mark.parametrize("op", [forward_only, torch.ops.own_specs.forward_only.default], ids=str)
def test_a_wrong_custom_op_has_a_reproducer_that_runs(op):
    finding = checked(squaring(op, order=0, formula=lambda x: x * x + 1)).failures[0]
    with pytest.raises(AssertionError):
        exec(finding.reproducer, {})


def test_a_custom_op_has_an_opinfo():
    info = squaring(first_order, order=1).opinfo()
    assert info.op is first_order
    assert info.supports_autograd
    assert not info.supports_forward_ad
    assert checked(info).passed


def test_an_op_over_rows_may_be_forward_only():
    spec = OpSpec(
        name="total",
        op=lambda x, dim: x.detach().double().sum(dim).float(),
        dtypes=[torch.float32],
        oracle=Rowwise(lambda x: x.sum(), "one", order=0),
        samples=RowSamples(),
        bounds=BOUNDS,
    )
    report = checked(spec)
    assert report.passed
    assert set(report.cells[0].judged) == {"value"}


def test_an_order_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="order of square is 3, not 0, 1 or 2"):
        squaring(forward_only, order=3)
