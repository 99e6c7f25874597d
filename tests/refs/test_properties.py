"""Seeded properties that hold for any values."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, inf, leaf

from primrefs import refs
from primrefs.opinfos.samples.draws import COMPLEX, FLOATS, INTEGERS
from primrefs.refs.core.promotion import fit_number, result_dtype

# Stated in full, because importing torch's test machinery changes Hypothesis's defaults.
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
any_float = st.floats(width=32)
not_nan = st.floats(width=32, allow_nan=False)
rows = st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=9)


@seeded
@given(any_float, any_float, any_float)
def test_clamp_is_its_two_halves_and_idempotent(x, low, high):
    once = refs.clamp(torch.tensor([x]), low, high)
    assert_same(once, refs.clamp_max(refs.clamp_min(torch.tensor([x]), low), high))
    assert_same(refs.clamp(once, low, high).abs(), once.abs())


@seeded
@given(not_nan, not_nan, not_nan)
def test_clamps_gradient_goes_whole_to_the_operand_returned(x, low, high):
    operands = leaf([x, low, high])
    result = refs.clamp(*operands)
    (gradient,) = torch.autograd.grad(result, operands)
    assert sorted(gradient.tolist()) == [0, 0, 1]
    assert operands[gradient.argmax()] == result


@seeded
@given(any_float, st.one_of(any_float, st.integers(-4, 4).map(lambda n: n / 2)))
def test_pow_is_the_same_for_a_number_and_a_tensor(x, y):
    x, exponent = leaf([x]), torch.tensor([y])
    results = [refs.pow(x, y), refs.pow(x, exponent), refs.pow(x.item(), exponent)]
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=4e-7, atol=3e-45, equal_nan=True)
    if not results[0].isnan():
        slopes = [torch.autograd.grad(result, x)[0] for result in results[:2]]
        torch.testing.assert_close(*slopes, rtol=4e-7, atol=1e-44)


@seeded
@given(rows, st.integers(0, 40))
def test_log_zeros_change_nothing(row, padding):
    x = leaf(row + [-inf] * padding)
    result = refs.logsumexp(x, 0)
    torch.testing.assert_close(result, refs.logsumexp(torch.tensor(row), 0))
    (weights,) = torch.autograd.grad(result, x)
    assert not weights[len(row) :].any()
    torch.testing.assert_close(weights.sum(), torch.tensor(1.0))
    torch.testing.assert_close(weights, refs.softmax(x, 0))


@seeded
@given(st.lists(any_float, min_size=1, max_size=9))
def test_logcumsumexp_is_the_logsumexp_of_each_prefix(row):
    x = torch.tensor(row)
    wanted = torch.stack([refs.logsumexp(x[: n + 1], 0) for n in range(len(row))])
    torch.testing.assert_close(refs.logcumsumexp(x, 0), wanted, equal_nan=True)


@seeded
@given(st.floats(), st.sampled_from(FLOATS))
def test_a_number_rounds_as_a_tensor_does(number, dtype):
    cast = torch.tensor(number, dtype=torch.float64).to(dtype)
    assert_same(cast.double(), fit_number(number, dtype))


operands = st.one_of(
    st.sampled_from([True, 1, 1.0]),
    st.builds(
        lambda shape, dtype: torch.ones(shape, dtype=dtype),
        st.sampled_from([(), (1,)]),
        st.sampled_from([torch.bool, *INTEGERS, *FLOATS[2:], *COMPLEX]),
    ),
)


@seeded
@given(operands, operands)
def test_promotion_is_torchs(a, b):
    assert result_dtype([a, b], [not torch.is_tensor(x) for x in (a, b)]) == torch.result_type(a, b)
