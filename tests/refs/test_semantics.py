"""The stated answers at the edges, as literal numbers."""

import math
from dataclasses import FrozenInstanceError, replace
from functools import partial

import pytest
import torch
from support import assert_same, gradients, inf, leaf, nan
from torch import tensor as t

from primrefs import refs
from primrefs.refs.compat import probe

LN2 = math.log(2)
near = partial(pytest.approx, rel=3e-7, abs=0)


def second(function, first_by, then_by, *operands):
    leaves = [leaf(values) for values in operands]
    (slope,) = torch.autograd.grad(function(*leaves).sum(), leaves[first_by], create_graph=True)
    return torch.autograd.grad(slope.sum(), leaves[then_by])[0].tolist()


class TestClamp:
    def test_a_tie_goes_to_the_input(self):
        assert gradients(lambda x: refs.clamp(x, 0, 1), [0, 0.5, 1]) == [[1, 1, 1]]
        assert gradients(refs.clamp_min, [1], [1]) == [[1], [0]]
        assert gradients(refs.clamp_max, [1], [1]) == [[1], [0]]

    def test_min_norm_gives_the_rule_of_torch_2_14(self):
        rule = replace(refs.STABLE, clamp_tie="min_norm")
        assert gradients(lambda x: refs.clamp(x, 0, 1, semantics=rule), [0, 0.5, 1]) == [[0, 1, 0]]
        ties = [1, 0, inf, -inf, 3e38, 1e-45]
        assert gradients(partial(refs.clamp_min, semantics=rule), ties, ties) == [[0.5] * 6] * 2
        assert_same(refs.clamp_min(t(ties), t(ties), semantics=rule), ties)
        for zero in (0.0, -0.0, t(0.0), t([-0.0])):
            assert_same(refs.clamp_min(t([-0.0, 0.0]), zero, semantics=rule), [-0.0, 0.0])

    @pytest.mark.parametrize("name", ["clamp_min", "clamp_max"])
    def test_aten_has_the_installed_gradient_everywhere(self, name):
        x, bound = [1, nan, 1, nan, inf, 0, 2], [1, 1, nan, nan, inf, 1, 1]
        ours, torchs = partial(getattr(refs, name), semantics=refs.ATEN), getattr(torch, name)
        assert gradients(ours, x, bound) == gradients(torchs, x, bound)
        assert gradients(lambda x: ours(x, 1), x) == gradients(lambda x: torchs(x, 1), x)

    def test_aten_differs_between_releases(self):
        at_bound = 1 if torch.__version__ < "2.14.0a0" else 0
        found = gradients(lambda x: refs.clamp(x, 0, 1, semantics=refs.ATEN), [0, 0.5, 1])
        assert found == [[at_bound, 1, at_bound]]

    @pytest.mark.parametrize(("at_bound", "at_nan"), [(1, 0), (1, 1), (0.5, 0), (0.5, 1)])
    def test_aten_follows_a_build_that_no_release_is_like(self, monkeypatch, at_bound, at_nan):
        monkeypatch.setattr(torch, "clamp_min", lambda x, bound: x * t([at_bound, at_nan]))
        monkeypatch.setattr(probe, "_clamp_gradients", probe._clamp_gradients.__wrapped__)
        found = gradients(partial(refs.clamp_min, semantics=refs.ATEN), [0, nan], [0, 0])
        assert found[0] == [at_bound, at_nan]

    def test_the_tie_rule_can_be_set_alone(self):
        rule = replace(refs.ATEN, clamp_tie="input")
        assert gradients(lambda x: refs.clamp(x, 0, 1, semantics=rule), [0, 1]) == [[1, 1]]
        assert refs.clamp(t([9], dtype=torch.uint8), t(-1), semantics=rule).item() == 255

    def test_nan_passes_no_gradient(self):
        assert gradients(lambda x: refs.clamp_min(x, 0), [nan]) == [[0]]
        assert gradients(refs.clamp_min, [nan], [1]) == [[0], [0]]

    def test_nan_propagates_from_either_side(self, semantics):
        assert_same(refs.clamp_min(t([1, nan]), t([nan, 0]), semantics=semantics), [nan, nan])

    def test_equal_bounds(self):
        assert gradients(refs.clamp, [0], [1], [1]) == [[0], [1], [0]]

    def test_max_wins_where_the_bounds_cross(self, semantics):
        assert_same(refs.clamp(t([0.0, 5]), 3, 1, semantics=semantics), [1, 1])

    def test_a_tie_returns_the_input(self, semantics):
        assert_same(refs.clamp_min(t([-0.0]), 0.0, semantics=semantics), [-0.0])

    @pytest.mark.parametrize("form", [lambda x: x, t], ids=["number", "tensor"])
    def test_bounds_saturate(self, form):
        assert_same(refs.clamp(t([0, 9, 200], dtype=torch.uint8), min=form(-1)), [0, 9, 200])
        assert_same(refs.clamp(t([-100, 7], dtype=torch.int8), form(-500), form(500)), [-100, 7])
        assert_same(refs.clamp(t([1, inf], dtype=torch.float16), max=form(1e5)), [1, inf])

    def test_bounds_beyond_64_bits_saturate(self):
        assert_same(refs.clamp(t([1, 3]), -(10**30), 10**30), [1, 3])
        assert_same(refs.clamp(t([1.0, inf]), max=10**400), [1, inf])

    def test_aten_wraps_or_refuses_them(self):
        clamp = partial(refs.clamp, semantics=refs.ATEN)
        unsigned, signed = t([0, 9, 200], dtype=torch.uint8), t([-100, 7], dtype=torch.int8)
        assert_same(clamp(unsigned, min=t(-1)), [255] * 3)
        if torch.__version__ < "2.16.0a0":
            assert_same(clamp(unsigned, min=-1), [255] * 3)
            with pytest.raises(RuntimeError, match="without overflow"):
                clamp(signed, -500, 500)
        else:
            assert_same(clamp(unsigned, min=-1), [0, 9, 200])
            assert_same(clamp(signed, -500, 500), [-100, 7])
        with pytest.raises(RuntimeError, match="without overflow"):
            clamp(signed, min=500)
        with pytest.raises(RuntimeError, match="without overflow"):
            clamp(t([1, inf], dtype=torch.float16), max=1e5)

    @pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
    def test_aten_treats_a_number_outside_the_range_as_the_installed_torch(self, dtype):
        def outcome(function, *bounds):
            try:
                return function(t([0, 9, 100], dtype=dtype), *bounds).tolist()
            except RuntimeError:
                return "refused"

        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        for bound in (low - 256, low - 1, low, high, high + 1):
            for bounds in ((bound, None), (None, bound), (bound, 50), (5, bound)):
                ours = outcome(partial(refs.clamp, semantics=refs.ATEN), *bounds)
                assert ours == outcome(torch.clamp, *bounds), bounds

    def test_a_float_bound_promotes(self, semantics):
        result = refs.clamp(t([1, 3]), min=1.5, semantics=semantics)
        assert (result.dtype, result.tolist()) == (torch.float32, [1.5, 3])

    def test_a_tensor_bound_beside_a_number(self):
        assert gradients(lambda x, low: refs.clamp(x, low, 2), [0, 3], [1, 1]) == [[0, 0], [1, 0]]
        args = t([1, 3]), 0, t(1.5, dtype=torch.float64)
        torch.testing.assert_close(refs.clamp(*args), torch.clamp(*args))


class TestPow:
    @pytest.fixture
    def pow(self, semantics):
        return partial(refs.pow, semantics=semantics)

    def test_zeros_to_the_zero(self, pow):
        assert gradients(lambda x: pow(x, 0), [0, 0]) == [[0, 0]]
        assert gradients(pow, [0], [0]) == [[0], [0]]
        assert gradients(pow, [[0, 0, 0]] * 2, [0]) == [[[0, 0, 0]] * 2, [0]]
        assert second(pow, 0, 0, [0], [0]) == [0]

    def test_slopes_at_zero(self, pow):
        assert gradients(pow, [0], [2]) == [[0], [0]]
        for form in (lambda y: y, lambda y: t([y])):
            assert gradients(lambda x, form=form: pow(x, form(1.0)), [0]) == [[1]]
            assert second(lambda x, form=form: pow(x, form(2.0)), 0, 0, [0]) == [2]
            assert gradients(lambda x, form=form: pow(x, form(0.5)), [0]) == [[0]]

    @pytest.mark.parametrize("form", [lambda x: x, t], ids=["number", "tensor"])
    def test_half_powers_follow_c(self, pow, form):
        assert_same(pow(t([-0.0, -inf]), form(0.5)), [0, inf])
        assert_same(pow(t([-0.0, -inf]), form(-0.5)), [inf, 0])

    def test_negative_base(self, pow):
        assert_same(pow(t([-2.0]), t([3, 0.5])), [-8, nan])
        assert gradients(pow, [-2], [2]) == [[-4], [near(4 * LN2)]]

    def test_mixed_derivative_at_exponent_zero(self, pow):
        assert second(pow, 0, 1, [2], [0]) == second(pow, 1, 0, [2], [0]) == [0.5]
        x, y = (leaf(value, dtype=torch.complex64) for value in (2, 0))
        (slope,) = torch.autograd.grad(pow(x, y).real, x, create_graph=True)
        assert torch.autograd.grad(slope.real, y)[0] == 0.5

    def test_integers(self, pow):
        assert pow(t([3]), 39).item() == 4052555153018976267
        assert_same(pow(t([1, 2, -1]), t([-1])), [1, 0, -1])
        with pytest.raises(RuntimeError, match="negative integer powers"):
            pow(t([1, 2]), -1)

    def test_any_complex_base_to_the_zero(self, pow):
        bases = t([0j, complex(nan, 1), complex(inf, inf), 2j])
        assert_same(pow(bases, 0), [1] * 4)
        assert_same(pow(bases, torch.zeros_like(bases)), [1] * 4)


class TestLogSums:
    @pytest.fixture
    def lse(self, semantics):
        return partial(refs.logsumexp, dim=0, semantics=semantics)

    def test_a_masked_complex_term_beside_infinity_gets_no_gradient(self, lse):
        x = leaf([complex(inf, -3), -inf, 1], dtype=torch.complex64)
        assert torch.autograd.grad(lse(x).real, x)[0][1:].tolist() == [0, 0]

    def test_infinite_rows(self, lse):
        assert lse(t([-inf, -inf])) == -inf
        assert gradients(lse, [-inf, -inf]) == [[0, 0]]
        assert lse(t([1, inf])) == inf
        assert_same(t(gradients(lse, [inf, 1, inf])) + 0, [[nan, 0, nan]])

    def test_empty_row(self, lse):
        assert lse(t([])) == -inf

    @pytest.mark.parametrize("offset", [-1e9, torch.finfo(torch.float32).min, 0.3])
    def test_ties_at_any_offset(self, lse, offset):
        assert gradients(lse, [offset, offset]) == [[0.5, 0.5]]

    def test_tail(self, lse):
        assert lse(t([0.0, -20])).item() == near(2.0611537e-09)

    def test_hessian_at_a_tie_and_in_the_tail(self, lse):
        for row, entry in (([7.0, 7], 0.25), ([0.0, -20], 2.0611537e-09)):
            found = torch.func.hessian(lse)(t(row)).flatten().tolist()
            assert found == near([entry, -entry, -entry, entry])

    def test_the_largest_of_many_keeps_an_accurate_gradient(self, lse):
        x = torch.rand(50_000).requires_grad_()
        (found,) = torch.autograd.grad(lse(x), x)
        torch.testing.assert_close(found.double(), x.double().softmax(0), rtol=5e-7, atol=0)

    def test_logaddexp_of_log_zeros(self):
        nested = lambda a, b, c: refs.logaddexp(refs.logaddexp(a, b), c)  # noqa: E731
        assert gradients(nested, [-inf], [-inf], [1]) == [[0], [0], [1]]

    @pytest.mark.parametrize("name", ["logaddexp", "logaddexp2"])
    def test_a_tie_splits_exactly(self, name):
        assert gradients(getattr(refs, name), [0.3, -1e9], [0.3, -1e9]) == [[0.5, 0.5]] * 2

    def test_logcumsumexp(self):
        assert gradients(lambda x: refs.logcumsumexp(x, 0)[-1], [-inf, -inf, 1]) == [[0, 0, 1]]
        assert_same(refs.logcumsumexp(t([0.0, 200]), 0), [0, 200])


class TestSoftmax:
    def test_masked_row(self):
        assert_same(refs.softmax(t([-inf, -inf]), 0), [0, 0])
        assert_same(refs.log_softmax(t([-inf, -inf]), 0), [-inf, -inf])
        for op in (refs.softmax, refs.log_softmax):
            assert gradients(partial(op, dim=0), [-inf, -inf]) == [[0, 0]]
            assert op(t([-inf, -inf]), 0, semantics=refs.ATEN).isnan().all()

    def test_a_masked_row_spoils_no_other(self):
        found = gradients(lambda x: refs.softmax(x, 1)[0, 0], [[0, 0], [-inf, -inf]])
        assert found == [[[0.25, -0.25], [0, 0]]]

    def test_masked_element(self, semantics):
        assert gradients(partial(refs.log_softmax, dim=0, semantics=semantics), [0, -inf]) == [
            [-1, 1]
        ]

    def test_an_overflow_spoils_its_row(self):
        assert_same(refs.softmax(t([1, inf, inf]), 0), [nan] * 3)

    def test_offset_and_tail(self, semantics):
        log_softmax = partial(refs.log_softmax, dim=0, semantics=semantics)
        assert log_softmax(t([1e8, 1e8])).tolist() == near([-LN2, -LN2])
        assert log_softmax(t([25.0, 0])).tolist() == near([-1.3887944e-11, -25])


def test_logsigmoid(semantics):
    logsigmoid = partial(refs.logsigmoid, semantics=semantics)
    assert logsigmoid(t([-inf, -100, 0])).tolist() == near([-inf, -100, -LN2])
    assert gradients(logsigmoid, [-inf, -100, 0]) == [[1, 1, 0.5]]


def test_a_complex_sigmoid_hides_no_nan():
    assert refs.sigmoid(t([complex(inf, nan), complex(-inf, nan)])).isnan().all()


def test_xlogy_at_zero(semantics):
    xlogy = partial(refs.xlogy, semantics=semantics)
    assert gradients(xlogy, [0], [3]) == [[near(math.log(3))], [0]]
    assert gradients(lambda p: xlogy(p, p), [0]) == [[0]]


def test_tie_rules_of_clamps_relatives():
    assert gradients(refs.maximum, [1], [1]) == gradients(refs.minimum, [1], [1]) == [[0.5], [0.5]]
    assert gradients(refs.relu, [0]) == [[0]]
    assert gradients(refs.hardtanh, [-1, 0, 1]) == [[0, 1, 0]]


@pytest.mark.parametrize("length", [1, 40])
def test_the_sign_of_a_tied_zero_is_the_same_at_any_length(length, semantics):
    zeros = torch.zeros(length)
    for a, b in ((zeros, -zeros), (-zeros, zeros)):
        assert_same(refs.maximum(a, b, semantics=semantics), zeros)
        assert_same(refs.minimum(a, b, semantics=semantics), -zeros)


def test_hardtanh_limits_saturate_under_stable_and_under_aten_from_2_16():
    x = t([0, 9, 200], dtype=torch.uint8)
    assert_same(refs.hardtanh(x, -1, inf), x)
    for limits in ((-1, 5), (0, 500), (0, inf)):
        if torch.__version__ >= "2.16.0a0" and inf not in limits:
            assert_same(refs.hardtanh(x, *limits, semantics=refs.ATEN), x.clamp(*limits))
        else:
            with pytest.raises(RuntimeError):
                refs.hardtanh(x, *limits, semantics=refs.ATEN)


def test_unusual_parameters():
    assert_same(refs.nan_to_num(t([inf]), posinf=10**30), [1e30])
    assert_same(refs.softplus(t([1.0]), beta=-0.0), [-inf])


def test_semantics_is_frozen_and_checked():
    with pytest.raises(FrozenInstanceError):
        refs.STABLE.clamp_tie = "aten"
    with pytest.raises(TypeError):
        refs.Semantics("input")
    with pytest.raises(ValueError, match="'input', 'min_norm', 'aten'"):
        refs.Semantics(clamp_tie="half")
    with pytest.raises(TypeError, match=r"refs\.STABLE"):
        refs.pow(t([1.0]), 2, semantics="stable")


@pytest.mark.parametrize(("name", "pole"), [("xlogy", 0), ("xlog1py", -1)])
def test_a_zero_upstream_beats_a_logarithm_that_is_not_finite(name, pole, semantics):
    pairs = torch.cartesian_prod(t([-3e38, -1, 0, 1e-45, 2]), t([pole, inf, -2, -inf, nan, 3]))
    result = getattr(refs, name)(*pairs.requires_grad_().unbind(1), semantics=semantics)
    (gradient,) = torch.autograd.grad(result, pairs, torch.zeros_like(result))
    assert (gradient[:, 0] == 0).all()
    # This is y less the pole, so a 0 for its derivative would be false.
    y = t([float(pole)]).requires_grad_()
    power = getattr(refs, name)(1, y, semantics=semantics).exp()
    assert torch.autograd.grad(power, y)[0].isnan()
