"""Our changes to Inductor's C++ reach a program's own ops, so they must change no result."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch._inductor import config, metrics
from torch._inductor.cpu_vec_isa import valid_vec_isa_list
from torch._inductor.utils import run_and_get_code

SPECIAL = [0.0, -0.0, 1, -1, 1 + 2**-30, 1e-42, 1e-310, 3e38, 1e300, math.inf, -math.inf, math.nan]


@pytest.fixture(params=[256, 512])
def width(request):
    if not any(
        isa.bit_width() == request.param and "avx" in str(isa) for isa in valid_vec_isa_list()
    ):
        pytest.skip(f"no x86 registers of {request.param} bits")
    with config.patch({"cpp.simdlen": request.param, "force_disable_caches": True}):
        yield request.param


def compiled(function):
    return torch.compile(
        function, backend="primrefs", options={"semantics": "stable"}, fullgraph=True
    )


def program(a, b, wide, counts):
    tests = (a == b, a != b, a < b, a <= b, a > b, a >= b)
    return (
        *(torch.where(test, a, -b) for test in tests),
        (a < b) | (wide > 0),
        torch.where(counts > 70, a, b),
        torch.where(a < b, wide, -wide),
        torch.where(wide != wide, a, wide.float()),
        torch.where(a > b, counts, -counts),
        F.pad(torch.where(a > 0, -a, b), (1, 2)).double(),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_choices_and_conversions_are_eagers(dtype, width):
    special = torch.tensor(SPECIAL, dtype=torch.float64)
    a, wide = torch.cartesian_prod(special, special)[:-3].T.contiguous()
    operands = a.to(dtype), wide.to(dtype).clone(), wide, torch.arange(len(a))
    results, (code,) = run_and_get_code(compiled(program), *operands)
    assert f"__m{width}" in code
    for got, wanted in zip(results, program(*operands), strict=True):
        assert_same(got, wanted)


def test_a_bool_mask_is_loaded_and_stored_in_one_step(width):
    def masks(mask, x):
        return x.where(mask, -x), ~mask, x > 0, mask ^ (x.double() > 1), x.long() > 0, x.bool()

    mask, x = torch.rand(71) < 0.5, torch.randn(71) * 2
    results, (code,) = run_and_get_code(compiled(masks), mask, x)
    for got, wanted in zip(results, masks(mask, x), strict=True):
        assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
    assert f"_mm{width}_cvtepu8_epi32" in code
    assert f"_mm{width}_srli_epi32" in code


def test_a_float64_sum_takes_every_lane_once(width):
    powers = 2.0 ** torch.arange(50)
    total, (code,) = run_and_get_code(compiled(lambda x: x.double().sum()), powers)
    assert total.item() == 2**50 - 1
    assert f"__m{width}d r" in code


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [32, 71])
def test_a_maximum_is_found_in_every_lane(length, dtype, width):
    is_odd = torch.eye(length, dtype=torch.bool)
    pairs = [(2, 1), (-1, -math.inf), (math.inf, 1), (math.nan, 1), (math.nan, math.inf)]
    rows = torch.cat([torch.where(is_odd, *pair) for pair in pairs]).to(dtype)
    maxima, (code,) = run_and_get_code(compiled(lambda x: x.amax(1)), rows)
    assert_same(maxima, rows.amax(1))
    assert f"_mm{width}_max_ps" in code


def test_a_vectors_bits_are_cast_in_one_step(width):
    _, (code,) = run_and_get_code(compiled(torch.sigmoid), torch.randn(64))
    assert "std::memcpy((void*)&to" in code
    assert "tmpbuf" not in code


def test_a_rows_maximum_and_sum_share_a_loop(width):
    metrics.reset()
    compiled(lambda x: x.logsumexp(1))(torch.randn(64, 256))
    assert [loop.inner_kernel_number for loop in metrics.cpp_outer_loop_fused_inner_counts] == [2]
