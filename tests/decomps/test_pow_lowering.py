"""The lowered pow against mpmath, over the whole range of its results. `-rP` shows the errors."""

import math

import mpmath
import pytest
import torch
from support import assert_same

from primrefs import decomps
from primrefs.opinfos.oracles.expected import Expected
from primrefs.opinfos.oracles.multiprecision import Rounded, round_number
from primrefs.opinfos.samples.draws import INTEGERS, Draws

TABLE = decomps.table(["pow"])
tensor_power = TABLE[torch.ops.aten.pow.Tensor_Tensor]
number_power = TABLE[torch.ops.aten.pow.Tensor_Scalar]


def worst_error(got, x, y):
    with mpmath.workprec(160):
        points = zip(x.tolist(), y.expand(x.shape).tolist(), strict=True)
        exact = [round_number(mpmath.exp(b * mpmath.log(a)), x.dtype) for a, b in points]
    error = Expected.near(Rounded.stack(exact, x.shape, False), x.dtype).error(got).max()
    print(f"{x.dtype}: {error:.2f} ULP")
    return error


def bases(draw, count):
    limits = torch.finfo(draw.dtype)
    everywhere = draw.magnitudes((count,), limits.smallest_normal * limits.eps, limits.max).abs()
    near_one = 1 + draw.magnitudes((count,), limits.eps, 0.5)
    return torch.cat([everywhere, near_one, draw.ordinary((count,), (0.5, 2))])


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1), (torch.float64, 4)], ids=str)
@pytest.mark.parametrize("results", ["anywhere", "subnormal", "near overflow"])
def test_any_exponent(dtype, bound, results, device):
    assert worst_over(tensor_power, dtype, results, device) <= bound


@pytest.mark.parametrize("results", ["anywhere", "subnormal", "near overflow"])
def test_any_exponent_without_float64(results, device):
    table = decomps.table("pow", profile=decomps.Profile(float64=False))
    assert worst_over(table[torch.ops.aten.pow.Tensor_Tensor], torch.float32, results, device) <= 4


def worst_over(power, dtype, results, device):
    draw, limits = Draws(results, dtype, 0), torch.finfo(dtype)
    least, tiny = math.log(limits.smallest_normal * limits.eps), math.log(limits.smallest_normal)
    top = math.log(limits.max)
    spans = {
        "anywhere": (least, top),
        "subnormal": (least - 1, tiny),
        "near overflow": (top - 1, top + 0.1),
    }
    x = bases(draw, 2000)
    y = (draw.uniform(x.shape, spans[results]) / x.double().log()).to(dtype)
    return worst_error(power(x.to(device), y.to(device)), x, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("halves", range(-9, 10))
def test_small_multiples_of_a_half(dtype, halves, device):
    x = bases(Draws("halves", dtype, halves), 300)
    assert worst_error(number_power(x.to(device), halves / 2), x, torch.tensor(halves / 2)) <= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_powers_of_two_are_exact(dtype):
    limits = torch.finfo(dtype)
    exponents = range(
        int(math.log2(limits.smallest_normal * limits.eps)), math.frexp(limits.max)[1]
    )
    got = tensor_power(torch.tensor(2, dtype=dtype), torch.tensor(exponents, dtype=dtype))
    assert_same(got, [math.ldexp(1, n) for n in exponents])
    assert tensor_power(*torch.tensor([limits.max, 1], dtype=dtype)).isfinite()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_powers_wrap_as_atens(dtype):
    limits = torch.iinfo(dtype)
    x, y = torch.randint(limits.min, limits.max, (2, 2000), dtype=dtype)
    assert_same(tensor_power(x, y), x**y)
    assert_same(number_power(x, limits.max), x**limits.max)
