"""Attention's edges, on each way to run it. Most calls come from public reports of NaN."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from support import ALL_PRIMITIVES, inf, nan, off_cpu
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from primrefs import decomps, refs

aten = torch.ops.aten
stock = F.scaled_dot_product_attention


def in_table(*args, **kwargs):
    table = decomps.table("attention", semantics=refs.STABLE)
    return table[aten.scaled_dot_product_attention.default](*args, **kwargs)


def under_use(*args, **kwargs):
    with decomps.use():
        return stock(*args, **kwargs)


def exact(*args, **kwargs):
    wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    with sdpa_kernel(SDPBackend.MATH):
        return stock(*wide, **kwargs).to(args[0].dtype)


each_way = pytest.mark.parametrize(
    "attend", [refs.scaled_dot_product_attention, in_table, under_use], ids=["ref", "table", "use"]
)


def operands(queries=5, keys=5, heads=(2, 2), dtype=torch.float32):
    return [torch.randn(*heads, n, 4, dtype=dtype) for n in (queries, keys, keys)]


def step(attend, tensors, *args, rows=slice(None), **kwargs):
    """The value and the gradients, for a loss that takes only these rows."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    result = attend(*leaves, *args, **kwargs)[..., rows, :]
    upstream = torch.arange(result.numel()).cos().view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, [x for x in leaves if x.requires_grad], upstream)


def filled(x, rows, value):
    x = x.clone()
    x[..., rows, :] = value
    return x


CALLS = {
    "plain": lambda: (operands(), {}),
    "causal, more keys": lambda: (operands(3, 6), {"is_causal": True}),
    "causal, more queries": lambda: (operands(6, 3), {"is_causal": True}),
    "causal, negative scale": lambda: (operands(), {"is_causal": True, "scale": -0.7}),
    "causal, scale 0": lambda: (operands(), {"is_causal": True, "scale": 0.0}),
    "no batch": lambda: (operands(heads=()), {"scale": 2.0}),
    "three batch dims": lambda: ([*operands(heads=(2, 1, 3)), torch.rand(3, 1, 5) < 0.7], {}),
    "a bias with a gradient": lambda: ([*operands(), torch.randn(2, 1, 5)], {}),
    "a mask of heads": lambda: ([*operands(), torch.rand(2, 5, 5) < 0.7], {}),
    "a mask of queries": lambda: ([*operands(), torch.rand(5, 1) < 0.5], {}),
    "grouped": lambda: (
        [operands(heads=(2, 6))[0], *operands()[1:], torch.rand(1, 6, 5, 5) < 0.7],
        {"enable_gqa": True},
    ),
    "no keys": lambda: (operands(keys=0), {}),
}


@each_way
@pytest.mark.parametrize("name", CALLS)
def test_ordinary_calls(attend, name):
    tensors, options = CALLS[name]()
    assert_close(step(attend, tensors, **options), step(exact, tensors, **options))


@each_way
@pytest.mark.parametrize("keys", [1, 3, 7, 8, 15, 16, 17, 40])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_nan_query_gives_nan_at_every_length(attend, keys, is_causal):
    query, key, value = operands(3, keys)
    wanted = filled(stock(query, key, value, is_causal=is_causal), 0, nan)
    query[..., 0, 1] = nan
    result, *gradients = step(attend, (query, key, value), is_causal=is_causal)
    assert_close(result, wanted, equal_nan=True)
    assert not any(x.isfinite().all() for x in gradients)


@each_way
def test_operands_that_are_all_nan_show_in_each_gradient(attend):
    results = step(attend, [x * nan for x in operands()])
    assert not any(x.isfinite().any() for x in results)


@each_way
@pytest.mark.parametrize("filler", [nan, inf, 3e38])
@pytest.mark.parametrize("form", ["bool", "float", "causal"])
def test_a_key_and_value_that_every_query_masks_are_not_there(attend, filler, form):
    query, key, value = operands(18, 20)
    kept = (torch.arange(20) < 18).view(1, 20)
    options = {
        "bool": {"attn_mask": kept},
        "float": {"attn_mask": torch.where(kept, torch.randn(18, 20), -inf)},
        "causal": {"is_causal": True},
    }[form]
    padded = [filled(x, slice(18, None), filler) for x in (key, value)]
    got = step(attend, (query, *padded), **options)
    assert_close(got, step(exact, (query, key, value), **options))


@each_way
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_grouped_heads_over_an_uninitialized_cache(attend, dtype):
    query, (_, key, value) = operands(1, heads=(2, 4), dtype=dtype)[0], operands(1, 9, dtype=dtype)
    options = {"attn_mask": (torch.arange(9) < 6).view(1, 9), "enable_gqa": True}
    cache = [filled(x, slice(6, None), nan) for x in (key, value)]
    got, wanted = (
        step(attend, (query, *cache), **options),
        step(exact, (query, key, value), **options),
    )
    assert_close(got, wanted, rtol=0, atol=16 * torch.finfo(dtype).eps)


@each_way
@pytest.mark.parametrize("as_mask", [False, True])
def test_a_nan_in_the_future_reaches_only_the_queries_that_see_it(attend, as_mask):
    tensors, past = operands(20, 20), slice(12)
    options = {"attn_mask": torch.ones(20, 20).tril().bool()} if as_mask else {"is_causal": True}
    padded = [filled(x, slice(12, None), nan) for x in tensors]
    got = step(attend, padded, rows=past, **options)
    assert_close(got, step(exact, tensors, rows=past, **options))

    wanted = exact(*tensors, **options)
    wanted[..., 12:, 1] = tensors[2][..., 12, 1] = nan
    assert_close(attend(*tensors, **options), wanted, equal_nan=True)


@each_way
def test_a_fully_masked_row_is_zero_whatever_its_query(attend):
    tensors, mask = operands(), filled(torch.rand(5, 5) < 0.8, 2, False)
    got = step(attend, (filled(tensors[0], 2, nan), *tensors[1:], mask))
    assert_close(got, step(exact, (*tensors, mask)))
    assert not got[0][..., 2, :].any()


@each_way
@pytest.mark.parametrize(("lowest", "size"), [(torch.finfo().min, 1), (-1e9, 1), (-1e9, 9)])
@pytest.mark.parametrize("heads", [(2, 2), (2,)])
def test_left_padding_under_a_finite_mask_has_the_gradient_of_its_value(
    attend, lowest, size, heads
):
    """The fused backward gives each key of such a row the whole row's weight."""
    mask = torch.where(torch.ones(5, 5).tril().bool() & (torch.arange(5) > 1), 0, lowest)
    query, key, value = operands(heads=heads)

    def by_hand(query, key, value, attn_mask):
        return (query / 2 @ key.mT + attn_mask).softmax(-1) @ value

    got, wanted = (step(f, (query * size, key * size, value), mask) for f in (attend, by_hand))
    assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@each_way
def test_huge_equal_scores_share_the_gradient_of_the_values(attend):
    tensors = [torch.full((1, 1, 20, 4), 1e4)] * 2 + [torch.randn(1, 1, 20, 4)]
    assert_close(step(attend, tensors)[-1], step(exact, tensors)[-1])


def test_a_checkpoint_recomputes_a_cured_call():
    mask = torch.tensor([[0, 0, 0, 0, -inf], [torch.finfo().min] * 4 + [-inf]])
    tensors = operands(2, 5)
    padded = tensors[0], *(filled(x, 4, nan) for x in tensors[1:])
    again = partial(torch.utils.checkpoint.checkpoint, under_use, use_reentrant=False)
    assert_close(step(again, padded, mask), step(exact, tensors, mask))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("filler", [nan, inf, 3e38])
def test_decoding_ignores_the_unused_end_of_a_cache(mode, filler):
    (query, key, value), mask = operands(1, 32), (torch.arange(32) < 20).view(1, 32)
    with mode():
        got = under_use(query, *(filled(x, slice(20, None), filler) for x in (key, value)), mask)
    assert_close(got, exact(query, key, value, mask))


@each_way
def test_a_finite_mask_hides_no_nan(attend):
    query, key, value = operands()
    mask = torch.tensor([[0, 0, 0, 0, torch.finfo().min]])
    assert attend(query, filled(key, 4, nan), value, mask).isnan().all()


@each_way
def test_a_float32_mask_beside_float64(attend):
    tensors, mask = operands(40, 40, dtype=torch.float64), torch.randn(40, 40)
    assert_close(step(attend, tensors, mask), step(exact, tensors, mask))


@each_way
def test_half_scores_do_not_overflow(attend):
    query, key, value = operands(dtype=torch.float16)
    assert_close(attend(query * 300, key * 300, value), exact(query * 300, key * 300, value))


@each_way
def test_autocast_chooses_the_dtype_as_in_torch(attend):
    query, key, value = operands()
    with torch.autocast("cpu"):
        result = attend(query, key, value.bfloat16(), torch.zeros(5, 5))
    wanted = exact(query.bfloat16(), key.bfloat16(), value.bfloat16())
    assert_close(result, wanted, rtol=0, atol=0.02)


@pytest.mark.parametrize("rate", [0.25, 1])
def test_dropout_zeroes_weights_and_scales_the_rest(rate):
    zeros = torch.zeros(64, 64)
    weights = refs.scaled_dot_product_attention(zeros, zeros, torch.eye(64), dropout_p=rate)
    assert abs((weights == 0).float().mean() - rate) < 0.03
    assert_close(weights[weights != 0] * (1 - rate), torch.full_like(weights, 1 / 64)[weights != 0])


@pytest.mark.parametrize("filler", [0, nan])
def test_a_seed_gives_torchs_dropout_under_use(filler):
    (query, key, value), mask = operands(), (torch.arange(5) < 4).view(1, 5)
    results = []
    for attend, x in ((stock, 0), (under_use, filler)):
        torch.manual_seed(1)
        tensors = query, filled(key, 4, x), filled(value, 4, x), mask
        results.append((*step(attend, tensors, 0.5), torch.rand(())))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("filler", [0, nan])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.ones(1, 256) > 0}])
def test_use_keeps_the_memory_linear(filler, options):
    tensors = [filled(x, -1, filler) for x in operands(256, 256, heads=(1, 1))]
    with torch.profiler.profile(record_shapes=True) as run:
        step(under_use, tensors, **options)
    shapes = [shape for event in run.events() for shape in event.input_shapes]
    assert [1, 1, 256, 4] in shapes
    assert not [shape for shape in shapes if shape[-2:] == [256, 256]]


def test_off_cpu_use_adds_nothing():
    def calls(block):
        with torch.profiler.profile() as run, block:
            stock(*tensors, mask)
        return {event.name for event in run.events()}

    tensors, mask = operands(), torch.rand(5, 5) < 0.5
    with off_cpu():
        assert calls(decomps.use()) == calls(contextlib.nullcontext())


@pytest.mark.parametrize("name", ["causal, more keys", "grouped", "a mask of queries"])
def test_the_fused_kernels_have_entries(name, semantics):
    tensors, options = CALLS[name]()
    tensors[0] = tensors[0].transpose(1, 2).contiguous().transpose(1, 2)
    traced = make_fx(lambda *xs: step(stock, xs, **options))(*tensors)
    flash = [node for node in traced.graph.nodes if "flash_attention" in str(node.target)]
    assert len(flash) == 2

    class Comparing(torch.fx.Interpreter):
        def call_function(self, op, args, kwargs):
            wanted = op(*args, **kwargs)
            if op in table:
                entry = partial(table[op], **kwargs)
                graph = make_fx(lambda *xs: entry(*xs))(*args)
                assert_close(graph(*args), wanted, check_stride=True)
                used = {getattr(node.target, "overloadpacket", None) for node in graph.graph.nodes}
                assert aten.bmm in used
                assert used - {None} <= ALL_PRIMITIVES
            return wanted

    table = decomps.table("attention", semantics=semantics)
    assert {node.target for node in flash} <= table.keys()
    with torch.no_grad():
        Comparing(traced).run(*tensors)


@pytest.mark.parametrize("name", CALLS)
def test_the_strides_are_torchs(name):
    tensors, options = CALLS[name]()
    tensors[0] = tensors[0].transpose(0, -2).contiguous().transpose(0, -2)
    tensors = [x.requires_grad_(x.is_floating_point()) for x in tensors]
    got, wanted = (f(*tensors, **options) for f in (refs.scaled_dot_product_attention, stock))
    assert got.stride() == wanted.stride()
