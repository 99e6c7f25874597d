"""`decomps.backend` around a compiler that only records its graphs."""

import contextlib
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from edge_program import (
    CASES,
    DEFAULT_CASES,
    INF,
    LOOPBACK,
    POW_SPECIALIZES,
    Recorder,
    RefProgram,
    StockProgram,
    assert_safe_noise,
    assert_same,
    assert_same_results,
    gradient,
    making_arguments,
    ops_in,
    our_ops_in,
    values_and_gradients,
)
from support import ALL_PRIMITIVES
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.utils.checkpoint import checkpoint

from primrefs import decomps, refs
from primrefs.refs.registry import OPS

aten = torch.ops.aten
MIN_NORM = dataclasses.replace(refs.STABLE, clamp_tie="min_norm")


def compiled(function, semantics=refs.STABLE, compiler=None, **arguments):
    backend = decomps.backend(compiler or Recorder(), semantics=semantics, **arguments)
    return torch.compile(function, backend=backend, fullgraph=True)


def run_edges(semantics, names):
    recorder = Recorder()
    return values_and_gradients(
        compiled(StockProgram(), semantics, recorder), names
    ), recorder.graphs


@pytest.fixture(scope="module")
def stable():
    return run_edges(refs.STABLE, CASES)


@pytest.fixture(scope="module")
def default():
    return run_edges(refs.ATEN, DEFAULT_CASES)


@pytest.mark.parametrize("name", CASES)
def test_stable_gives_the_values_and_gradients_of_the_refs(stable, name):
    expected = values_and_gradients(RefProgram(refs.STABLE), [name])
    assert_same_results(stable[0][name], expected[name])


@pytest.mark.parametrize("name", DEFAULT_CASES)
def test_aten_gives_the_values_of_the_refs_and_the_formulas_of_torch(default, name):
    value, *gradients = default[0][name]
    assert_same(value, values_and_gradients(RefProgram(refs.ATEN), [name])[name][0])
    with contextlib.ExitStack() as backward_only:

        def stock_forward(inputs):
            results = StockProgram()(inputs)
            # torch's formula for pow calls pow, and the backend replaces that call too.
            backward_only.enter_context(decomps.use(refs.ATEN, ops="pow"))
            return results

        expected = values_and_gradients(stock_forward, [name])[name][1:]
    for got, wanted in zip(gradients, expected, strict=True):
        if name == "sigmoid":  # aten's sigmoid(-100) overflows to 0 on the way
            wanted[2] = refs.sigmoid(torch.tensor(-100.0)) * 3
        assert_same(got, wanted, signed_zeros=False)


def test_the_compiler_gets_both_graphs_without_our_ops(stable, default):
    for _, graphs in (stable, default):
        assert [our_ops_in(graph) for graph in graphs] == [set(), set()]
    guarded = {getattr(aten, op.name) for op in OPS.values() if op.signature.guards_kernel}
    guarded -= {aten.hypot, aten.angle}  # One is traced as a root, and a real angle is a selection.
    assert ops_in(stable[1][0]) - ALL_PRIMITIVES - making_arguments() == guarded - ALL_PRIMITIVES


def test_ops_limits_what_is_replaced():
    recorder = Recorder()
    function = compiled(lambda x: x.clamp(max=0).logsumexp(0), compiler=recorder, ops=["clamp"])
    assert gradient(function, 0.0, 0.0) == [0.5, 0.5]
    assert our_ops_in(recorder.graphs[0]) == {aten.logsumexp}


def test_stable_reaches_calls_inside_functional_and_composite_ops():
    def function(x):
        row = x[None, :2]
        entropy = F.cross_entropy(row, torch.tensor([0]))
        return entropy + F.softmin(-row, 1).sum() + torch.special.logsumexp(row, 1) + x[2].clip(0)

    assert torch.tensor(gradient(function, -INF, -INF, 0.0)[:2]).isnan().all()
    assert gradient(compiled(function), -INF, -INF, 0.0) == [0, 0, 1]


@pytest.mark.parametrize(("tie", "expected"), [("input", [1, 1, 1]), ("min_norm", [0, 1, 0])])
def test_a_tie_rule_alone_changes_only_the_clamp(tie, expected):
    semantics = dataclasses.replace(refs.ATEN, clamp_tie=tie)
    function = compiled(lambda x: x[:3].clone().clamp_(0, 1).sum() + x[3:].sqrt() ** 0.5, semantics)
    assert gradient(function, 0.0, 0.5, 1.0, 0.0) == [*expected, INF]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(0, 1)

    @staticmethod
    def backward(ctx, upstream):
        return upstream.clamp(max=3) * 2


@pytest.mark.parametrize("semantics", [refs.ATEN, refs.STABLE], ids=repr)
def test_a_users_function_keeps_its_own_backward(semantics):
    recorder = Recorder()
    function = compiled(lambda x: Doubled.apply(x) * 5, semantics, recorder)
    assert gradient(function, -1.0, 0.5) == [6, 6]
    assert [our_ops_in(graph) for graph in recorder.graphs] == [set(), set()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_stable_gradient(reentrant):
    def function(x):
        return checkpoint(lambda y: y.view(2, 2).logsumexp(1), x, use_reentrant=reentrant)

    recorder = Recorder()
    assert gradient(compiled(function, compiler=recorder), -INF, -INF, 1, 1) == [0, 0, 0.5, 0.5]
    assert aten.amax in ops_in(recorder.graphs[1])


def test_stable_holds_inside_function_transforms():
    slopes = compiled(torch.func.vmap(torch.func.grad(lambda x: x.logsumexp(0))))
    assert slopes(torch.tensor([[-INF, -INF], [1, 1]])).tolist() == [[0, 0], [0.5, 0.5]]


def test_a_power_is_guarded_once_and_forward_mode_takes_its_own():
    x, recorder = torch.tensor([4.0, 0]), Recorder()
    compiled(lambda y: y**0.5, compiler=recorder)(x)
    assert aten.sqrt in ops_in(recorder.graphs[0])
    assert aten.exp not in ops_in(recorder.graphs[0])
    value, slope = compiled(lambda y: torch.func.jvp(lambda z: z**0.5, (y,), (y + 1,)))(x)
    assert (value.tolist(), slope.tolist()) == ([2, 0], [1.25, 0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_stable_holds_without_autograd(mode):
    with mode():
        assert compiled(lambda x: F.softmax(x, 0))(torch.full((2,), -INF)).tolist() == [0, 0]


def test_dynamic_shapes_compile_once():
    recorder = Recorder()
    backend = decomps.backend(recorder, semantics=refs.STABLE)
    function = torch.compile(lambda x: x.logsumexp(0), backend=backend, dynamic=True)
    for length in (2, 4, 8):
        assert gradient(function, *[1.0] * length) == [1 / length] * length
    assert len(recorder.graphs) == 2


@pytest.mark.parametrize("semantics", [refs.ATEN, refs.STABLE], ids=repr)
def test_noise_is_torchs_with_no_zero(semantics):
    assert_safe_noise(compiled(lambda x: x.exponential_(1e6), semantics))
    recorder = Recorder()
    sample = compiled(lambda x: F.gumbel_softmax(x, hard=True), semantics, recorder)(torch.ones(4))
    assert sorted(sample.round().tolist()) == [0, 0, 0, 1]
    assert our_ops_in(recorder.graphs[0]) == {aten.exponential}


@pytest.mark.parametrize("semantics", [refs.ATEN, refs.STABLE], ids=repr)
@pytest.mark.parametrize("numbers", [(1.5, 2.5, 0.5, 2.0), (4, 2, 3, 5)], ids=["float", "int"])
@pytest.mark.parametrize("uses", ["bounds", "powers"])
def test_a_changing_number_is_never_stale_and_recompiles_once(semantics, numbers, uses, request):
    def function(x, number):
        if uses == "bounds":
            return x.clamp(min=number), refs.clamp_max(x, number)
        return x**number, number**x

    recorder = Recorder()
    traced = compiled(function, semantics, recorder)
    x = torch.tensor([0.25, 1.25, 2.75, 6.0], requires_grad=True)
    for number in numbers:
        got, wanted = (torch.stack(f(x, number)) for f in (traced, function))
        assert_same(got, wanted)
        assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, wanted)))
    if uses == "powers":
        request.applymarker(POW_SPECIALIZES)
    assert len(recorder.graphs) == 4


def test_the_refs_compile_on_dtensor(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = init_device_mesh("cpu", (1,))
        x = distribute_tensor(torch.full((2, 2), -INF), mesh, [Shard(1)]).requires_grad_()
        both = compiled(lambda y: y.logsumexp(1) + refs.logsumexp(y, 1))
        both(x).full_tensor().sum().backward()
        assert x.grad.full_tensor().tolist() == [[0, 0], [0, 0]]
    finally:
        torch.distributed.destroy_process_group()


def test_only_an_equal_backend_reuses_a_compile():
    def function(x):
        return x.clamp(0, 1)

    recorder = Recorder()
    for semantics, slope in [(refs.STABLE, 1), (MIN_NORM, 0), (refs.STABLE, 1), (MIN_NORM, 0)]:
        assert gradient(compiled(function, semantics, recorder), 0.0) == [slope]
    assert len(recorder.graphs) == 4


def test_a_failed_compile_leaves_no_hook_behind():
    def failing(graph, inputs):
        raise ZeroDivisionError("no kernels today")

    before = dict(aten.logsumexp.default.py_kernels)
    with pytest.raises(Exception, match="no kernels today"):
        gradient(compiled(lambda x: x.logsumexp(0), compiler=failing), -INF)
    assert aten.logsumexp.default.py_kernels == before
    stock = torch.compile(lambda x: x.logsumexp(0), backend="aot_eager")
    assert torch.tensor(gradient(stock, -INF)).isnan().all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"'clump'; choose from .*clamp, .*softmax"):
        decomps.backend(Recorder(), ops=["clump"])
    with pytest.raises(TypeError, match=r"refs\.STABLE, refs\.ATEN"):
        decomps.backend(Recorder(), semantics=True)
    with pytest.raises(TypeError, match="compiler must be a function"):
        decomps.backend("inductor")
    with pytest.raises(Exception, match="must return a callable, not NoneType"):
        compiled(lambda x: x + 1, compiler=lambda graph, inputs: None)(torch.ones(1))
    backend = decomps.backend(Recorder())
    with pytest.raises(Exception, match=r"takes no options.*compiler, semantics, ops"):
        torch.compile(lambda x: x + 1, backend=backend, options={"a": 1})(torch.ones(1))


@pytest.mark.parametrize("function", [torch.tanh, torch.expm1], ids=["tanh", "expm1"])
def test_under_aten_a_gradient_does_not_magnify_the_roundings_of_our_value(function):
    torch.compiler.reset()
    backend = decomps.backend(lambda graph, inputs: graph, ops="all", semantics=refs.ATEN)
    x = torch.linspace(-6, 6, 101, requires_grad=True)
    (got,) = torch.autograd.grad(torch.compile(function, backend=backend)(x).sum(), x)
    (exact,) = torch.autograd.grad(function(x.double()).sum(), x)
    torch.testing.assert_close(got, exact, rtol=1e-6, atol=0)
