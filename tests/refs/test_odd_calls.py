"""Calls that are too rare for a share of the fuzzer's cases to meet."""

import math

import pytest
import torch
from support import gradients, inf

from dev import fuzz
from primrefs import refs
from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.oracles.cases import Arguments
from primrefs.tools.checking.evaluation import Depth


def strided(shape, strides):
    return torch.arange(1.0, 41).as_strided(shape, strides)


CALLS = {
    "strides of size 1": ("xlog1py", strided((3, 1), (1, 1)), strided((3, 1, 1), (1, 3, 3))),
    "new dim of size 1": (
        "logaddexp",
        strided((1, 2, 3, 1, 3), (1, 6, 0, 0, 2)),
        torch.ones(2, 3, 1, 1),
    ),
    "empty integers": ("softmax", torch.empty(0, 3, dtype=torch.int8), 1),
    "empty bools": ("log_softmax", torch.empty(2, 0), 0, torch.bool),
    "complex replacement": ("nan_to_num", torch.tensor([1]), 1j),
    "real complex bound": ("clamp", torch.tensor([0.0, 2]), 1 + 0j),
    "number input": ("clamp", 3, None, None),
    "0-d input out of range": ("maximum", torch.tensor(2**31 - 2), torch.tensor([0]).short()),
    "complex beta": ("softplus", torch.ones(1), 1j),
    "real complex beta": ("softplus", torch.ones(1), 2 + 0j),
    "complex bfloat16": ("pow", torch.ones(1).bfloat16(), 1.5j),
    "beside complex inf": ("logsumexp", torch.tensor([1e17 - 1j, inf]), 0),
    "angles that overflow": ("logaddexp", torch.tensor([1 - 3e38j]), torch.tensor([3 + 3e38j])),
    "running angles that overflow": (
        "logcumsumexp",
        torch.tensor([1 - 1.7e308j, 3 + 1.7e308j], dtype=torch.complex128),
        0,
    ),
    "uint8 default limits": ("hardtanh", torch.tensor([3], dtype=torch.uint8)),
    "limit beyond int64": ("hardtanh", torch.tensor([3], dtype=torch.int8), -1e30),
    "branch at a tie": ("logcumsumexp", torch.tensor([3e-23 + 38.885662j, -2e-22 - 35j]), 0),
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # of casts from complex numbers
@pytest.mark.parametrize("preset", ["stable", "aten"])
@pytest.mark.parametrize("title", CALLS)
def test_has_no_unexplained_difference(title, preset):
    name, *args = CALLS[title]
    _, verdict = fuzz.run(
        fuzz.Trial(SPECS[name], Arguments(tuple(args), {}), preset, Depth.GRADIENT)
    )
    assert verdict is None or not verdict.mismatches


@pytest.mark.parametrize(
    ("beta", "slopes"),
    [
        (1e-170, [0.5, 0.5]),
        (-1e-45, [0.5, 0.5]),
        (2.0**-128, [0.5, 1 / (1 + math.exp(-0.5))]),
        (inf, [0, 1]),
        (-inf, [1, 0]),
    ],
)
def test_softplus_has_a_gradient_at_an_extreme_beta(beta, slopes):
    (got,) = gradients(lambda x: refs.softplus(x, beta), [-1.5, 2.0**127])
    assert got == pytest.approx(slopes)


@pytest.mark.parametrize("power", [130, -140])
def test_a_rate_that_float32_cannot_hold_scales_the_noise(power):
    def noise(rate):
        generator = torch.Generator().manual_seed(0)
        return refs.exponential_like(torch.empty(100_000), rate, generator=generator)

    wanted = (noise(1.3).double() / 2.0**power).clamp(2.0**-149, torch.finfo().max)
    torch.testing.assert_close(noise(1.3 * 2.0**power), wanted.float(), rtol=0, atol=2.0**-149)
