"""Exponential and Gumbel noise, and gumbel_softmax."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, inf, leaf, nan
from torch.fx.experimental.proxy_tensor import make_fx

from primrefs import decomps, refs
from primrefs.opinfos.samples.draws import FLOATS
from primrefs.refs.idioms.noise import exponential_from_uniform, gumbel_from_uniform

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def ends(dtype, convention):
    """The two extreme draws of a generator, in the dtype that it draws in."""
    wide = torch.promote_types(dtype, torch.float32)
    step = torch.finfo(wide).eps / 2
    return torch.tensor(
        {"[0, 1)": [0, 1 - step], "(0, 1]": [step / 512, 1]}[convention], dtype=wide
    )


@each_dtype
@pytest.mark.parametrize("convention", ["[0, 1)", "(0, 1]"])
class TestEnds:
    @pytest.mark.parametrize("rate", [1e-320, 1e-40, 1e-5, 1.0, 1e9, 1e300, inf])
    def test_are_positive_and_finite(self, dtype, convention, rate, device):
        sample = exponential_from_uniform(ends(dtype, convention).to(device), rate, dtype)
        assert sample.dtype == dtype
        assert ((sample > 0) & (sample < inf)).all()

    def test_give_gumbel_noise_of_a_plausible_size(self, dtype, convention, device):
        noise = gumbel_from_uniform(ends(dtype, convention).to(device), dtype)
        assert ((noise > -4) & (noise < 44)).all()

    def test_break_the_unguarded_formulas(self, dtype, convention):
        uniform = ends(dtype, convention)
        for exponential in (-torch.log1p(-uniform), -torch.log(uniform)):
            assert not exponential.to(dtype).log().isfinite().all()


@each_dtype
def test_extreme_rates_stop_at_the_dtypes_limits(dtype):
    limits, x = torch.finfo(dtype), torch.empty(3, dtype=dtype)
    assert_same(refs.exponential_like(x, inf), [limits.smallest_normal * limits.eps] * 3)
    assert_same(refs.exponential_like(x, 1e-320), [limits.max] * 3)


def kolmogorov_smirnov(sample, cdf):
    """The statistic, scaled so that 1.63 is its critical value at the 1% level."""
    quantiles, n = cdf(sample.double().sort().values).cpu(), len(sample)
    steps = torch.arange(n) / n
    return torch.maximum(quantiles - steps, steps + 1 / n - quantiles).max() * math.sqrt(n)


@each_dtype
def test_distributions(dtype, device):
    x, generator = torch.empty(20_000, dtype=dtype, device=device), torch.Generator(device)
    exponential = refs.exponential_like(x, 2.5, generator=generator.manual_seed(1))
    assert kolmogorov_smirnov(exponential, lambda t: 1 - (-2.5 * t).exp()) < 1.63
    assert kolmogorov_smirnov(exponential, lambda t: 1 - (-2.3 * t).exp()) > 1.63
    gumbel = refs.gumbel_like(x, generator=generator.manual_seed(2))
    assert kolmogorov_smirnov(gumbel, lambda t: (-(-t).exp()).exp()) < 1.63


def test_a_generator_repeats_and_leaves_the_global_stream_alone():
    x, state = torch.zeros(4, 5), torch.get_rng_state()
    for noise in (refs.exponential_like, refs.gumbel_like, refs.gumbel_softmax):
        assert_same(*(noise(x, generator=torch.Generator().manual_seed(3)) for _ in range(2)))
    assert torch.equal(torch.get_rng_state(), state)


def test_noise_is_laid_out_like_its_model():
    x = torch.empty(2, 3, 4).permute(2, 0, 1)
    assert refs.exponential_like(x).stride() == x.stride()


@each_dtype
@pytest.mark.parametrize("tau", [1, 1e-60, 1e4, inf])
def test_hard_is_an_exact_one_hot_with_the_soft_gradient(dtype, tau):
    logits = torch.randn(6, 50, dtype=dtype).index_fill(0, torch.tensor(1), -inf).requires_grad_()
    weights = torch.randn_like(logits)
    hard, soft = (
        refs.gumbel_softmax(logits, tau, flag, dim=0, generator=torch.Generator().manual_seed(0))
        for flag in (True, False)
    )
    assert_same(hard.detach(), F.one_hot(hard.argmax(0), 6).T)
    assert_same((hard * soft).sum(0).detach(), soft.amax(0).detach())
    assert not hard[1].any()
    gradients = [torch.autograd.grad(y, logits, weights)[0] for y in (hard, soft)]
    assert gradients[0].isfinite().all()
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_winners_follow_the_softmax_at_any_offset():
    logits = torch.tensor([0.0, 1, 2])
    for offset in (0, 2**23):
        shares = refs.gumbel_softmax((logits + offset).expand(40_000, 3), hard=True).mean(0)
        torch.testing.assert_close(shares, logits.softmax(0), rtol=0, atol=0.008)


def test_rows_that_are_not_finite():
    logits = torch.tensor([[-inf, -inf], [inf, 0], [nan, 0]])
    for hard in (False, True):
        assert_same(refs.gumbel_softmax(logits, hard=hard), [[0, 0], [nan, nan], [nan, nan]])
        overflowed = leaf([0, inf, inf])
        refs.gumbel_softmax(overflowed, hard=hard)[0].backward()
        assert overflowed.grad[1:].isnan().all()


@pytest.mark.parametrize("mask", [-inf, torch.finfo().min, -1e37])
def test_a_learnt_temperature_gets_a_finite_gradient(mask):
    tau = leaf([[0.5], [1e-20]])
    refs.gumbel_softmax(torch.tensor([0, 1, mask]), tau)[:, 0].sum().backward()
    assert 0 < tau.grad[0].abs() < inf
    assert tau.grad[1] == 0


def test_temperatures_broadcast_and_vmap():
    logits, taus = torch.zeros(3), torch.tensor([1.0, 2])
    torch.testing.assert_close(refs.gumbel_softmax(logits, taus[:, None]).sum(-1), torch.ones(2))
    mapped = torch.vmap(lambda tau: refs.gumbel_softmax(logits, tau).sum(), randomness="same")
    torch.testing.assert_close(mapped(taus - 1), torch.tensor([nan, 1]), equal_nan=True)


@pytest.mark.parametrize("bad", [0, -1.0, nan])
def test_rates_and_temperatures_must_be_positive(bad):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="lambd must be positive"):
        refs.exponential_like(x, bad)
    for tau in (bad, torch.tensor(bad)):
        with pytest.raises(RuntimeError, match="tau must be positive"):
            refs.gumbel_softmax(x, tau)


def test_noise_needs_a_float_dtype():
    with pytest.raises(NotImplementedError, match=r"not implemented for torch\.int64"):
        refs.gumbel_like(torch.ones(2, dtype=torch.int64))


class Noisy(torch.nn.Module):
    def forward(self, x):
        return refs.exponential_like(x, 2.0), refs.gumbel_like(x), refs.gumbel_softmax(x, 0.5, True)


@each_dtype
@pytest.mark.parametrize("tracer", ["make_fx", "compile", "export"])
def test_tracers_give_eagers_noise(dtype, tracer):
    x = torch.randn(4, 5, dtype=dtype)
    if tracer == "make_fx":
        traced = make_fx(Noisy(), tracing_mode="symbolic")(x)
    elif tracer == "compile":
        traced = torch.compile(Noisy(), fullgraph=True, backend="aot_eager")
    else:
        shapes = [{0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")}]
        traced = (
            torch.export.export(Noisy(), (x,), dynamic_shapes=shapes).run_decompositions().module()
        )
    results = []
    for run in (Noisy(), traced):
        torch.manual_seed(5)
        results.append(run(x))
    torch.testing.assert_close(*results)


@each_dtype
def test_the_table_makes_torchs_gumbel_softmax_safe(dtype):
    logits = torch.zeros(2, dtype=dtype)
    traced = make_fx(torch.func.functionalize(lambda x: F.gumbel_softmax(x)), decomps.table())(
        logits
    )
    (draw,) = [node for node in traced.graph.nodes if node.target == torch.ops.aten.rand.default]
    for convention in ("[0, 1)", "(0, 1]"):
        result = torch.fx.Interpreter(traced).run(
            logits, initial_env={draw: ends(dtype, convention)}
        )
        assert result.isfinite().all()
