"""Roots, angles, norms and log1mexp: the cases that they exist for, by every route."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, gradients, inf, leaf, nan

from primrefs import decomps, refs
from primrefs.opinfos.ops import SPECS


@pytest.fixture(
    params=[
        "ref",
        "use",
        pytest.param("backend", marks=pytest.mark.slow),
        pytest.param("inductor", marks=pytest.mark.slow),
    ]
)
def route(request):
    """From a function of a namespace of ops and of tensors, to a function of the tensors."""

    ops = SimpleNamespace(**{name: spec.torch_op or spec.op for name, spec in SPECS.items()})

    def take(program):
        if request.param == "ref":
            return lambda *xs: program(refs, *xs)
        if request.param == "use":
            return decomps.use()(lambda *xs: program(ops, *xs))
        torch.compiler.reset()
        how = {"backend": decomps.backend(lambda graph, inputs: graph, semantics=refs.STABLE)}
        if request.param == "inductor":
            how = {"backend": "primrefs", "options": {"semantics": "stable"}}
        return torch.compile(lambda *xs: program(ops, *xs), fullgraph=True, **how)

    return take


# Each has a call, its operands, its value, and the gradients of that value's sum.
CASES = [
    (lambda ops, x: ops.sqrt(x), [[0, 4]], [0, 2], [[0, 0.25]]),
    (lambda ops, x: ops.acos(x), [[-1, 0, 1]], [math.pi, math.pi / 2, 0], [[0, -1, 0]]),
    (lambda ops, x: ops.asin(x), [[-1, 0, 1]], [-math.pi / 2, 0, math.pi / 2], [[0, 1, 0]]),
    (lambda ops, x: ops.acosh(x), [[1, 1e30]], [0, math.log(2e30)], [[0, 1e-30]]),
    (lambda ops, x, y: ops.hypot(x, y), [[0, 3], [0, 4]], [0, 5], [[0, 0.6], [0, 0.8]]),
    (lambda ops, y, x: ops.atan2(y, x), [[1e-30], [1e-30]], [math.pi / 4], [[5e29], [-5e29]]),
    (
        lambda ops, x: ops.vector_norm(x, dim=1),
        [[[1e20, 1e20], [1e-30, 1e-30], [0, 0]]],
        [2**0.5 * 1e20, 2**0.5 * 1e-30, 0],
        [[[0.5**0.5] * 2, [0.5**0.5] * 2, [0, 0]]],
    ),
    (lambda ops, x: ops.log1mexp(x), [[-1e-30, -inf]], [math.log(1e-30), 0], [[-1e30, 0]]),
]


def test_the_stated_cases(route):
    """As one program, so that each backend compiles once."""

    def program(ops, operands, half):
        results = [case[0](ops, *xs) for case, xs in zip(CASES, operands, strict=True)]
        return results, ops.log1mexp(half)

    operands = [[leaf(values) for values in case[1]] for case in CASES]
    results, half = route(program)(operands, torch.tensor([-0.001], dtype=torch.bfloat16))
    torch.autograd.backward([result.sum() for result in results])
    for (_, _, value, slopes), result, xs in zip(CASES, results, operands, strict=True):
        for got, wanted in zip([result, *(x.grad for x in xs)], [value, *slopes], strict=True):
            torch.testing.assert_close(got, torch.tensor(wanted).float(), rtol=5e-7, atol=0)
    assert half.item() == -6.90625


@pytest.mark.parametrize("ord", [2, 1, 3, 0.5, inf])
@pytest.mark.parametrize("route", ["ref", "use"], indirect=True)
def test_the_second_derivative_of_a_norm_at_zeros(route, ord):
    norm = route(lambda ops, x: ops.vector_norm(x, ord))
    assert not torch.autograd.functional.hessian(norm, torch.zeros(3)).any()


NORMS = {
    "Tensor.norm": lambda x: x.norm(),
    "torch.norm": lambda x: torch.norm(x, 2, 1)[0],
    "linalg.norm": torch.linalg.norm,
    "the Frobenius norm": torch.linalg.matrix_norm,
    "normalize": lambda x: x[0, 0] / F.normalize(x)[0, 0],
    "pairwise_distance": lambda x: F.pairwise_distance(x, -x)[0] / 2,
    "cosine_similarity": lambda x: x[0, 0] / F.cosine_similarity(x, torch.eye(1, 2))[0],
}


@pytest.mark.parametrize(
    "route", ["use", pytest.param("backend", marks=pytest.mark.slow)], indirect=True
)
def test_every_spelling_of_a_norm_is_reached(route):
    x = torch.tensor([[3e20, 4e20]])
    assert [name for name, norm in NORMS.items() if norm(x) != inf] == []
    results = route(lambda ops, x: {name: norm(x) for name, norm in NORMS.items()})(x)
    torch.testing.assert_close(results, dict.fromkeys(NORMS, torch.tensor(5e20)))


def test_the_aliases_are_reached():
    with decomps.use(strong_zeros=False):
        for alias in (torch.arccos, torch.arcsin, torch.arccosh):
            assert gradients(alias, [1]) == [[0]]
        assert gradients(torch.arctan2, [1], [inf]) == [[0], [0]]


def test_a_small_upstream_survives_a_small_norm():
    x = leaf([3e-40, 4e-40])
    for length in (refs.vector_norm(x), refs.hypot(*x)):
        (gradient,) = torch.autograd.grad(length, x, torch.tensor(1e-30))
        torch.testing.assert_close(gradient, torch.tensor([6e-31, 8e-31]), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "name", ["acos", "asin", "acosh", "hypot", "atan2", "vector_norm", "log1mexp"]
)
def test_the_third_derivative(name):
    """The checker stops at the second, and these ops are differentiated in another form."""
    x = leaf([0.3, 0.8], dtype=torch.float64)
    args = {"acosh": [x + 1], "hypot": x, "atan2": x, "log1mexp": [-x]}.get(name, [x])

    def gradient(*args):
        return torch.autograd.grad(getattr(refs, name)(*args).sum(), args, create_graph=True)

    assert torch.autograd.gradgradcheck(gradient, [y.detach().requires_grad_() for y in args])


def test_a_nan_shows_where_aten_hides_it():
    x, y = torch.tensor([inf, nan]), torch.tensor([nan, -inf])
    assert_same(refs.hypot(x, y), [nan, nan])
    assert_same(refs.hypot(x, y, semantics=refs.ATEN), [inf, inf])
    assert_same(refs.vector_norm(x, 0), nan)
    assert_same(refs.vector_norm(x, 0, semantics=refs.ATEN), 2)


def test_the_dtype_of_a_norm():
    half = torch.full((4,), 6e4, dtype=torch.float16)
    assert_same(refs.vector_norm(half), inf)
    assert refs.vector_norm(half, dtype=torch.float32).item() == 1.2e5
    assert refs.vector_norm(half.cfloat(), dtype=torch.complex128).dtype == torch.float64
    for dtype in (torch.bfloat16, torch.int64, torch.complex64):
        with pytest.raises(RuntimeError, match=r"must be torch\.float16 or a wider one"):
            refs.vector_norm(half, dtype=dtype)
