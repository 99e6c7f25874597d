"""Backwards that mistreat their upstream gradient are caught, and sound ones are not."""

import functools
import math
from fractions import Fraction

import pytest
import torch
from support import inf

from primrefs import refs
from primrefs.decomps.compiled.traced_paths import Compiled
from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.oracles.expected import VALUE, Expected
from primrefs.opinfos.oracles.multiprecision import Rounded
from primrefs.opinfos.spec import build_args
from primrefs.tools.checking.evaluation import Depth, Request, evaluate
from primrefs.tools.checking.judging import Judge, Standard


@functools.cache
def samples(name, dtype):
    """Each request that aten takes, with aten's outcome."""
    spec, found = SPECS[name], []
    for region, call in spec.calls("cpu", dtype):
        first = evaluate(spec.torch_op, Request(region, call), Depth.VALUE)
        if first.error is None:
            case = spec.oracle.bind(call, first.results[VALUE].dtype, spec.edges)
            request = Request(region, call, case)
            found.append((request, evaluate(spec.torch_op, request, Depth.GRADIENT)))
    return found


def kinds_found(name, function, dtype=torch.float32, standard=Standard.BACKEND, region=None):
    ours = standard is Standard.REFERENCE
    judge = Judge(SPECS[name], standard, stable=ours, strides=False)
    depth = Depth.ALL if ours else Depth.GRADIENT
    return {
        mismatch.kind
        for request, aten in samples(name, dtype)
        if region in (None, request.region)
        for mismatch in judge(request, evaluate(function, request, depth), aten).mismatches
    }


def treating(function, upstream=torch.clone, tangent=torch.clone):
    """`function`, with its directions passed through a treatment."""

    class Treat(torch.autograd.Function):
        forward = staticmethod(lambda ctx, result: result.clone())
        backward = staticmethod(lambda ctx, direction: upstream(direction))
        jvp = staticmethod(lambda ctx, direction: tangent(direction))

    return lambda *args: Treat.apply(function(*args))


def largest_of_each_row(g):
    return g * (g.abs() == g.abs().amax(-1, keepdim=True)) if g.numel() else g


TREATMENTS = {
    "takes its sign": torch.sign,
    "takes its size": torch.abs,
    "clips it at 1": lambda g: g.clamp(-1, 1),
    "clips it at the largest float16": lambda g: g.clamp(-65504, 65504),
    "flushes a small one": lambda g: g * (g.abs() > 1e-5),
    "reads a zero as 1": lambda g: g.where(g != 0, 1),
    "adds an epsilon to a zero": lambda g: g.where(g != 0, 1e-12),
    "makes NaN of a zero": lambda g: g * (g / g),
    "takes that of the row before": lambda g: g.roll(1, 0) if g.ndim else g,
    "takes that of three rows before": lambda g: g.roll(3, 0) if g.ndim else g,
    "scales it by a constant": lambda g: g * (1 + 2**-15),
    "rounds it to bfloat16": lambda g: g.bfloat16().to(g.dtype),
    "cubes it": lambda g: g**3,
}


@pytest.mark.parametrize("name", ["relu", "sigmoid", "logsumexp", "log_softmax"])
@pytest.mark.parametrize("treatment", TREATMENTS)
def test_a_backward_is_caught_that(treatment, name):
    assert kinds_found(name, treating(SPECS[name].torch_op, TREATMENTS[treatment])) == {"gradient"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["softmax", "logcumsumexp"])
def test_a_backward_is_caught_that_keeps_one_upstream_element_a_row(name, dtype):
    def function(x, dim, *rest):
        def keep(g):
            return largest_of_each_row(g.movedim(dim, -1)).movedim(-1, dim) if g.ndim else g

        return treating(SPECS[name].torch_op, keep)(x, dim, *rest)

    assert kinds_found(name, function, dtype) == {"gradient"}
    assert not kinds_found(name, treating(SPECS[name].torch_op), dtype)


def test_a_softmax_backward_is_caught_whose_sum_skips_the_tail_of_a_row():
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, dim, dtype=None):
            ctx.dim, ctx.weights = dim, x.softmax(dim, dtype)
            return ctx.weights.clone()

        @staticmethod
        def backward(ctx, upstream):
            terms = summed = upstream * ctx.weights
            if terms.ndim and terms.shape[-1] == 31:
                summed = torch.cat([terms[..., :16], terms[..., -1:]], -1)
            return terms - ctx.weights * summed.sum(ctx.dim, keepdim=True), None, None

    assert kinds_found("softmax", lambda x, dim, dtype=None: Softmax.apply(x, dim, dtype)) == {
        "gradient"
    }


@pytest.mark.parametrize("name", ["sigmoid", "softmax"])
def test_a_tangent_that_is_clipped_or_rounded_is_caught(name):
    for treatment in (lambda t: t.clamp(-0.1, 0.1), lambda t: t.half().to(t.dtype)):
        function = treating(SPECS[name].op, tangent=treatment)
        assert kinds_found(name, function, standard=Standard.REFERENCE) == {"forward-mode"}


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_gradient_that_cancels_at_a_weight_near_1_is_no_reference(name):
    def in_float64(x, dim):
        """Its only fault is that `1 - p` is 0 where the other weights are below 1e-16."""
        return SPECS[name].torch_op(x.double(), dim).float()

    kinds = functools.partial(kinds_found, name, in_float64, standard=Standard.REFERENCE)
    assert "gradient" in kinds(region="whole range")
    assert not kinds(region="non-contiguous")


@pytest.mark.parametrize("name", ["xlogy", "xlog1py"])
def test_a_zero_upstream_at_an_infinite_logarithm_gives_no_nan(name):
    assert not kinds_found(name, SPECS[name].op, standard=Standard.REFERENCE)
    assert not kinds_found(name, SPECS[name].op)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "logsumexp"])
def test_a_zero_upstream_hides_no_point(name):
    shown, hidden = set(), set()
    for request, _ in samples(name, torch.float32):
        case = request.case
        points = getattr(case, "rows", case.operands[0].flatten())
        for point, upstream in zip(points.tolist(), case.cotangent.flatten(), strict=True):
            (shown if upstream else hidden).add(repr(point))
    assert len(hidden) > 10
    assert hidden <= shown


def test_a_float64_answer_is_scaled_without_a_rounding():
    slopes = torch.tensor([1 / 3, -1e100 / 7, 1e-200 / 11], dtype=torch.float64)
    factors = torch.tensor([0.7, -1.9, 3e4]).double()
    answer = Expected.near(Rounded(slopes, slopes * 0), torch.float64).times(factors)
    for slope, factor, value, remainder in zip(
        *(x.tolist() for x in (slopes, factors, answer.value, answer.remainder)), strict=True
    ):
        lost = (Fraction(slope) * Fraction(factor) - Fraction(value)) / Fraction(math.ulp(value))
        assert remainder == pytest.approx(float(lost), abs=1e-9) != 0


@pytest.mark.parametrize("preset", [refs.STABLE, refs.ATEN], ids=repr)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("xlogy", ([1, inf, 1], [0, 2, inf])),
        ("xlog1py", ([1, inf, 1], [-1, 2, inf])),
        ("entr", ([inf],)),
        ("pow", ([0, inf, 2, -2], [-1, 2, inf, 0.5])),
        ("pow", ([0], -0.5)),
        ("pow", ([inf], 2.5)),
        ("pow", (2, [inf])),
    ],
    ids=repr,
)
def test_a_closed_form_leaves_a_zero_upstream_at_an_infinite_slope_to_strong_zeros(
    name, args, dtype, preset
):
    args = build_args(args, dtype)
    operands = [x.requires_grad_() for x in args if torch.is_tensor(x)]
    with Compiled().active():
        result = getattr(refs, name)(*args, semantics=preset)
    unsettled = torch.autograd.grad(result, operands, torch.zeros_like(result), retain_graph=True)
    assert any(gradient.isnan().any() for gradient in unsettled)
    masked = result.where(torch.tensor(False), 0).sum()
    for gradient in torch.autograd.grad(refs.strong_zeros(masked), operands):
        assert gradient.tolist() == [0] * len(result)
