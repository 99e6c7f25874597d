"""The fast paths of `use()`: each branch against the oracle, and what they save and read."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import first_call, has_fast_path, inf, of_tensors, wide
from torch._subclasses.fake_tensor import FakeTensorMode

from dev import fuzz
from primrefs import decomps, refs
from primrefs.decomps.eager import closed_forms
from primrefs.decomps.kernels import eager_math, reading
from primrefs.decomps.kernels.interface import path_of
from primrefs.opinfos.ops import SPECS
from primrefs.refs.compat.probe import angle_sees_sign_of_zero
from primrefs.refs.registry import OPS
from primrefs.tools import check
from primrefs.tools.checking.evaluation import Depth
from primrefs.tools.checking.reports.text import render
from primrefs.tools.checking.targets.eager import Use
from primrefs.tools.checking.targets.stacking import stacking_key

WITH_A_PATH = [spec for spec in SPECS.values() if has_fast_path(spec.name)]
each_with_a_path = pytest.mark.parametrize("spec", WITH_A_PATH, ids=lambda spec: spec.name)
each_torch_op = pytest.mark.parametrize(
    "spec", [s for s in WITH_A_PATH if s.torch_op], ids=lambda spec: spec.name
)


@pytest.fixture
def as_if_large(monkeypatch):
    """Samples take the branches of large tensors, in slabs of a few elements."""
    monkeypatch.setattr(reading, "SMALL", 0)
    monkeypatch.setattr(eager_math, "SHORT", 0)
    monkeypatch.setattr(eager_math, "SLAB", 8)


class OneByOne(Use):
    """Each element or row is a call of its own, so that no neighbour's edge picks its branch."""

    def function(self, spec, request, semantics):
        whole = super().function(spec, request, semantics)
        if stacking_key(spec, request) is None:
            return whole

        def one_by_one(*args):
            count = len(next(x for x in args if torch.is_tensor(x)))
            parts = [x.split(1) if torch.is_tensor(x) else [x] * count for x in args]
            return torch.cat([whole(*part) for part in zip(*parts, strict=True)])

        return one_by_one

    def depth(self, spec, request):
        return Depth.GRADIENT


def assert_passes(target, spec, **options):
    report = check(target, ops=[spec.name], **options)
    assert report.passed, render(report)


@each_with_a_path
def test_the_closed_forms_meet_the_oracle(spec, as_if_large):
    regions = ["ordinary", "ties", "edge examples"]
    assert_passes("use", spec, dtypes=["float32"], regions=regions, semantics="stable")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "size", "dtype"),
    [
        ("one by one", "large", "float32"),
        ("whole", "large", "float16"),
        wide("one by one", "small", "float32"),
        wide("one by one", "large", "bfloat16"),
        wide("whole", "large", "float64"),
    ],
)
@each_with_a_path
def test_every_branch_meets_the_oracle(spec, calls, size, dtype, request, shared_oracle):
    if size == "large":
        request.getfixturevalue("as_if_large")
    target = "use" if calls == "whole" else OneByOne()
    dtypes = [in_place_of(getattr(torch, dtype), spec)]
    assert_passes(target, spec, dtypes=dtypes, semantics="stable")


@pytest.mark.slow
def test_random_calls(capsys, as_if_large):
    assert fuzz.main(["--target", "use", "--cases", "700"]) == 0, capsys.readouterr().out


def test_the_paths_are_attached():
    assert {"clamp", "pow", "softmax", "cross_entropy"} <= {spec.name for spec in WITH_A_PATH}


def in_place_of(dtype, spec):
    """aten's log_ndtr has no half types."""
    return dtype if dtype in spec.dtypes else torch.float64


def tracked_call(spec, function, dtype=torch.float32):
    dtype = in_place_of(dtype, spec)
    args, kwargs = first_call(spec, dtype)
    call, tensors = of_tensors(function, args, **kwargs)
    leaves = [x.requires_grad_(x.is_floating_point()) for x in tensors]
    return call, [x.clone() for x in leaves], [x for x in leaves if x.requires_grad]


@each_with_a_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_backward_can_be_run_again_and_passes_a_nan_on(spec, dtype, as_if_large):
    """Strong zeros run a node several times, and follow a NaN to see which elements matter."""
    call, operands, leaves = tracked_call(spec, spec.op, dtype)
    with decomps.use(strong_zeros=False):
        result = call(*operands)
        upstream = torch.rand(result.shape, generator=seeded()).to(dtype) + 1
        given = upstream.clone()
        first, marked, again = (
            torch.autograd.grad(result, leaves, x, retain_graph=True)
            for x in (given, upstream * math.nan, given)
        )
    assert torch.equal(given, upstream)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    for gradient, mark in zip(first, marked, strict=True):
        assert mark[gradient != 0].isnan().all()
        if getattr(OPS[spec.name].signature, "selects", False):
            assert (mark[gradient == 0] == 0).all()


@each_with_a_path
def test_a_ref_takes_the_path_inside_a_block_and_only_there(spec, as_if_large):
    call, operands, _ = tracked_call(spec, spec.op)
    with mock.patch.object(OPS[spec.name].signature.__class__, "evaluate") as definition:
        with decomps.use():
            call(*operands)
            assert not definition.called
            with decomps.suspended():
                call(*operands)
        call(*operands)
    assert definition.call_count == 2


@each_torch_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_torch_lets_a_program_overwrite_is_safe_to_overwrite(spec, dtype, as_if_large):
    def gradients(overwritten):
        call, operands, leaves = tracked_call(spec, spec.torch_op, dtype)
        result = call(*operands)
        if overwritten is not None:
            [*operands, result][overwritten].detach().zero_()
        return torch.autograd.grad(result, leaves, torch.rand(result.shape, generator=seeded()))

    for position in range(len(tracked_call(spec, spec.torch_op)[1]) + 1):
        try:
            gradients(position)
        except RuntimeError:
            continue
        with decomps.use():
            torch.testing.assert_close(gradients(position), gradients(None), rtol=0, atol=0)


@pytest.mark.parametrize("origin", ["overwritten", "inference"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: F.kl_div(x, y, reduction="sum", log_target=True),
        lambda x, y: F.kl_div(y, x, reduction="sum", log_target=True),
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
        torch.hypot,
        lambda x, y: torch.hypot(y, x),
    ],
    ids=["kl_div target", "kl_div input", "cross_entropy", "hypot second", "hypot first"],
)
def test_a_constant_that_torch_does_not_save(function, origin, as_if_large):
    found = []
    for scope in (decomps.use, decomps.suspended):
        x, y = torch.rand(2, 3, 4, generator=seeded())
        with torch.inference_mode(origin == "inference"):
            y = y.clone()
        with scope():
            loss = function(x.requires_grad_(), y).sum()
            if origin == "overwritten":
                y.zero_()
            found.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*found)


def test_a_hook_on_saved_tensors_sees_no_float64():
    x = torch.zeros(4, requires_grad=True)
    compressed = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float)
    with decomps.use(), compressed:
        x.softmax(0)[0].backward()
    assert (x.grad * 16).tolist() == [3, -1, -1, -1]


def test_kl_div_does_not_overflow_on_the_way_to_a_log_targets_gradient():
    x, target = torch.tensor([88.0]), torch.tensor([88.5], requires_grad=True)
    with decomps.use():
        F.kl_div(x, target, reduction="sum", log_target=True).backward(torch.tensor(0.25))
    assert target.grad.item() == pytest.approx(math.exp(88.5) * 1.5 * 0.25)


@pytest.mark.parametrize("function", [torch.special.entr, lambda x: x**1.7], ids=["entr", "pow"])
def test_slabs_keep_the_inputs_strides(function, as_if_large):
    x = torch.ones(8, 2, dtype=torch.bfloat16).T
    with decomps.use():
        assert function(x).stride() == (1, 2)
    x = torch.ones(2, 2, 2, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    with decomps.use():
        assert function(x).stride() == x.stride()


def seeded():
    return torch.Generator().manual_seed(0)


@each_torch_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_more_is_saved_than_the_operands_and_the_result(spec, dtype, as_if_large):
    call, operands, _ = tracked_call(spec, spec.torch_op, dtype)
    saved = []
    with decomps.use(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        result = call(*operands)
    full = [x.nbytes for x in saved if x.numel() >= operands[0].numel()]
    assert sum(full) <= sum(x.nbytes for x in (*operands, result))


@each_with_a_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_off_cpu_no_value_is_read(spec, dtype):
    """Meta and fake tensors raise if asked for a value. A CPU build cannot fake every CUDA op."""
    call, operands, _ = tracked_call(spec, spec.op, dtype)
    with (
        mock.patch.object(closed_forms, "attempt", side_effect=closed_forms.attempt) as attempt,
        decomps.use(),
    ):
        leaves = [x.detach().to("meta").requires_grad_(x.requires_grad) for x in operands]
        result = call(*leaves)
        result.backward(torch.ones_like(result))
    assert leaves[0].grad.is_meta
    is_plain_angle = spec.name == "angle" and not angle_sees_sign_of_zero()
    if spec.name in ("abs", "hardsigmoid") or is_plain_angle:
        assert not attempt.called  # aten has these right.
        return
    op, semantics, args, _ = attempt.call_args_list[0].args
    device = "cuda" if torch.backends.cuda.is_built() else "meta"
    with FakeTensorMode(), torch.no_grad():
        args = [
            torch.empty(x.shape, dtype=x.dtype, device=device, requires_grad=x.requires_grad)
            if torch.is_tensor(x)
            else x
            for x in args
        ]
        result = path_of(op).eager(semantics, *args)
        declines = (
            "log1mexp",
            "kl_div",
            "binary_cross_entropy_with_logits",
            "glu",
            "lerp",
            "logit",
            "sinc",
        )
        if spec.name in declines or (spec.name, device) == ("logcumsumexp", "meta"):
            assert result is None
            return
        operands = [] if result.stand_in else [x for x in args if torch.is_tensor(x)]
        gradient = result.backward(result.value, *operands, *result.kept)[0]
    assert (gradient.device.type, gradient.shape) == (device, args[0].shape)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("top", [0.0, 3.0, 10.3, 25.0])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_the_roundings_of_a_long_row_of_equal_terms_do_not_pile_up(name, top, dim):
    x = torch.full((2, 30_000), -top).index_fill(1, torch.tensor([7]), 0).movedim(1, dim)
    found = []
    for dtype, scope in ((torch.float32, decomps.use), (torch.float64, decomps.suspended)):
        leaf = x.contiguous().to(dtype).requires_grad_()
        with scope():
            result = getattr(refs, name)(leaf, dim)
            (gradient,) = torch.autograd.grad(
                result.flatten()[7 if name != "logsumexp" else 0], leaf
            )
        found.append((result.double(), gradient.double()))
    bounds, eps = SPECS[name].bounds, torch.finfo(torch.float32).eps
    for got, exact, bound in zip(*found, (bounds.value, bounds.gradient), strict=True):
        tail = 1 - exact.abs().log().clamp(-100, 0)
        assert ((got - exact).abs() <= bound * eps * tail * exact.abs()).all()


def test_a_second_derivative_counts_an_operand_once(as_if_large):
    found = []
    for scope in (decomps.use, decomps.suspended):
        x = torch.tensor([0.5, 2.0], dtype=torch.float64, requires_grad=True)
        with scope():
            (first,) = torch.autograd.grad((x**x * x ** x.exp()).sum(), x, create_graph=True)
            found.append([first, *torch.autograd.grad(first.sum(), x)])
    torch.testing.assert_close(*found)


def test_a_batch_of_upstream_gradients(as_if_large):
    x = torch.tensor([[0, -inf, 1], [-inf, -inf, -inf]], requires_grad=True)
    wanted = torch.autograd.functional.jacobian(lambda x: refs.softmax(x, 1), x)
    with decomps.use():
        got = torch.autograd.functional.jacobian(lambda x: x.softmax(1), x, vectorize=True)
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("tie", ["input", "min_norm"])
@pytest.mark.parametrize("bounds", [(0, 1), (0, None), (torch.zeros(3), torch.ones(3))], ids=str)
def test_each_tie_rule(tie, bounds, as_if_large):
    semantics = dataclasses.replace(refs.STABLE, clamp_tie=tie)
    x = torch.tensor([0, 0.5, 1], requires_grad=True)
    wanted = torch.autograd.grad(refs.clamp(x, *bounds, semantics=semantics).sum(), x)
    with decomps.use(semantics):
        assert torch.equal(torch.autograd.grad(x.clamp(*bounds).sum(), x)[0], wanted[0])


def test_a_zero_keeps_its_sign_in_atens_vector_loops():
    zeros = torch.full((67,), -0.0)
    with decomps.use():
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            x = zeros.to(dtype)
            for result in (
                x.relu(),
                x.clamp(0, 1),
                x.clamp_min(0),
                F.hardtanh(x, 0, 1),
                F.relu6(x),
            ):
                assert result.signbit().all()
            assert not (-x).clamp_max(-0.0).signbit().any()


def test_a_call_that_aten_answers_is_passed_on_untouched():
    x, ids = torch.rand(5000), torch.arange(5000)
    no_call = mock.patch.object(closed_forms.Call, "promote", None)
    with no_call, mock.patch.object(closed_forms, "without_grad", None), decomps.use():
        assert math.isfinite(x.sqrt().pow_(2).clamp_(0, 1).nan_to_num().relu().sum())
        assert torch.maximum(ids.clamp(min=1) ** 2, ids).min() == 1


@pytest.mark.slow
@pytest.mark.parametrize("from_the_start", [False, True])
def test_compiled_autograd_takes_a_graph_of_closed_forms(from_the_start, as_if_large):
    x = torch.randn(3, 5, requires_grad=True)
    wanted = torch.autograd.grad((x.softmax(1) * x.sigmoid()).sum(), x)[0]
    torch.compiler.reset()
    compiler = torch.compile(backend="eager", fullgraph=from_the_start)
    with decomps.use(strong_zeros=False):
        loss = (x.softmax(1) * x.sigmoid()).sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            ((x.softmax(1) * x.sigmoid()).sum() if from_the_start else loss).backward()
    torch.testing.assert_close(x.grad, wanted)
