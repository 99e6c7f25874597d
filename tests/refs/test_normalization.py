"""The variances and the norms: their hard rows, running statistics, modules and graphs."""

import copy
import functools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import inf, nan
from torch import nn
from torch._functorch.aot_autograd import aot_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import normalize as imported_early

from primrefs import decomps, refs
from primrefs.decomps.table.catalog import select
from primrefs.refs.registry import GROUPS

aten = torch.ops.aten
close = torch.testing.assert_close
TORCH = SimpleNamespace(
    **{n: getattr(F, n, None) or getattr(torch, n) for n in GROUPS["norms"] if n != "vector_norm"}
)
A, ROOT_2 = torch.tensor([[1e20, -1e20, 0, 0]]), math.sqrt(2)

NORMS = {
    "layer_norm": lambda ops, x: ops.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda ops, x: ops.rms_norm(x, x.shape[1:]),
    "group_norm": lambda ops, x: ops.group_norm(x, 1),
    "instance_norm": lambda ops, x: ops.instance_norm(x[None])[0],
    "batch_norm": lambda ops, x: ops.batch_norm(x.T.contiguous(), None, None, training=True).T,
}
CENTRED = [name for name in NORMS if name != "rms_norm"]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def portable(function):
    torch.compiler.reset()
    backend = decomps.backend(lambda graph, inputs: graph, semantics=refs.STABLE)
    return torch.compile(function, backend=backend, fullgraph=True)


def exported(module, *inputs, **options):
    program = torch.export.export(module, inputs, **options)
    return program.run_decompositions(decomps.table("all", semantics=refs.STABLE))


ROUTES = {
    "ref": lambda call, x: call(refs, x),
    "use": lambda call, x: decomps.use()(call)(TORCH, x),
    "table": lambda call, x: exported(Calling(functools.partial(call, TORCH)), x).module()(x),
}

ROWS = {
    "var of a constant": (lambda ops, x: ops.var(x), torch.full((3,), 1e6 + 0.1), 0),
    **{
        f"{name} of {value:g}": (NORMS[name], torch.full((1, count), value), 0)
        for name in ("layer_norm", "group_norm")
        for value, count in ((1e6 + 0.1, 3), (1e20, 4))
    },
    "batch_norm of 768 x 8": (NORMS["batch_norm"], torch.full((8, 768), 100.1), 0),
    **{f"{name} of A": (call, A, [[ROOT_2, -ROOT_2, 0, 0]]) for name, call in NORMS.items()},
    "normalize of A": (lambda ops, x: ops.normalize(x), A, [[1 / ROOT_2, -1 / ROOT_2, 0, 0]]),
    "renorm of A": (lambda ops, x: ops.renorm(x, 2, 0, 2), A, [[ROOT_2, -ROOT_2, 0, 0]]),
    "std of A": (lambda ops, x: ops.std(x, correction=2), A, 1e20),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("row", ROWS)
def test_a_row_that_torch_gets_wrong(row, route):
    call, x, wanted = ROWS[row]
    got = ROUTES[route](call, x)
    close(got, torch.tensor(wanted).float().expand_as(got), rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    "normalize",
    [
        refs.normalize,
        decomps.use()(F.normalize),
        decomps.use(ops="normalize")(imported_early),
        lambda x: portable(lambda x: F.normalize(x))(x),
    ],
    ids=["ref", "use", "imported", "compiled"],
)
def test_normalize_in_float16_keeps_its_eps_and_a_large_norm(normalize):
    x = torch.tensor([[0, 0], [6e4, 6e4]], dtype=torch.float16)
    close(normalize(x), torch.tensor([[0, 0], [0.707, 0.707]], dtype=torch.float16))


def scripted_normalize(x):
    return F.normalize(x, dim=1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_outside_a_block_normalize_is_torchs():
    zeros = torch.zeros(1, 2, dtype=torch.float16)
    with decomps.use():
        assert F.normalize(zeros, out=torch.empty_like(zeros)).tolist() == [[0, 0]]
        with decomps.suspended():
            assert F.normalize(zeros).isnan().all()
    traced = torch.fx.symbolic_trace(scripted_normalize)
    for function in (F.normalize, torch.jit._script.script(scripted_normalize), traced):
        assert function(zeros).isnan().all()


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    result = function(x)
    weights = torch.arange(result.numel()).cos().view(result.shape).to(result.dtype)
    return result.detach().double(), torch.autograd.grad(result, x, weights)[0].double()


@pytest.mark.parametrize("route", ["ref", "use"])
@pytest.mark.parametrize("name", CENTRED)
@pytest.mark.parametrize(("offset", "outlier"), [(1e4, 0), (0, 1e4), (3, 0)])
def test_long_rows(name, route, offset, outlier):
    x = torch.randn(2, 2**17) + offset
    x[:, 0] += outlier
    wanted = with_gradient(functools.partial(NORMS[name], TORCH), x.double())
    got = with_gradient(functools.partial(ROUTES[route], NORMS[name]), x)
    room = 4e-6 if route == "ref" else 1e-4 if name == "batch_norm" else 2e-5
    for ours, exact in zip(got, wanted, strict=True):
        unit = exact.square().mean().sqrt()
        close(ours / unit, exact / unit, rtol=room, atol=room)


def test_a_long_channels_last_batch_of_repeated_values():
    x = ((torch.rand(64, 4, 64, 64) > 0.1) * 0.1).contiguous(memory_format=torch.channels_last)
    module = nn.BatchNorm2d(4)
    wanted = step(copy.deepcopy(module).double(), x.double())
    assert (step(module, x)[0] - wanted[0]).abs().max() > 1e-3
    with decomps.use():
        got = step(module, x)
    assert got[0].stride() == x.stride()
    # The gradients of the parameters cancel to nearly 0.
    assert_steps_agree(got[:3] + got[5:], wanted[:3] + wanted[5:], 1e-5)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("route", ["ref", "use"])
def test_a_correction_that_leaves_no_freedom(route):
    x = torch.tensor([[1.0, 2], [3, 3]], requires_grad=True)
    for op, correction in (("var", 2), ("std", 5)):
        got = ROUTES[route](
            lambda ops, x, op=op, n=correction: getattr(ops, op)(x, 1, correction=n), x
        )
        close(got, torch.tensor([inf, nan]), equal_nan=True)
        assert not torch.autograd.grad(got.sum(), x)[0].any()


@pytest.mark.parametrize("route", ["ref", "use"])
@pytest.mark.parametrize("name", ["var_mean", "std_mean"])
def test_a_complex_spread_is_real_and_its_mean_complex(name, route):
    z = torch.randn(3, 5, dtype=torch.complex64) + (1e4 - 1e4j)
    got = ROUTES[route](lambda ops, z: getattr(ops, name)(z, 1), z)
    spread, mean = getattr(torch, name)(z.to(torch.complex128), 1)
    close(got, (spread.float(), mean.to(torch.complex64)), rtol=1e-6, atol=0)


MODULES = {
    "LayerNorm": lambda: nn.LayerNorm((3, 5)),
    "RMSNorm": lambda: nn.RMSNorm(5, eps=1e-6),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "InstanceNorm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "BatchNorm": lambda: nn.BatchNorm2d(4, momentum=0.3),
}


def module_and_input(name, training, offset=0.0):
    module = MODULES[name]().train(training)
    for parameter in (*module.parameters(), *module.buffers()):
        if parameter.is_floating_point():
            parameter.data.uniform_(0.5, 2)
    getattr(module, "running_mean", torch.zeros(())).add_(offset)
    return module, (torch.randn(2, 4, 3, 5) + offset).contiguous(memory_format=torch.channels_last)


def step(module, x, wrap=lambda module: module, order=1):
    """The results of two calls, the derivatives and the buffers, on a copy of the module."""
    module, x = copy.deepcopy(module), x.detach().requires_grad_()
    run, leaves = wrap(module), [x, *module.parameters()]
    found = [run(x), run(x * 2)]
    loss = sum((y * torch.arange(y.numel()).cos().view(y.shape).to(y.dtype)).sum() for y in found)
    for left in reversed(range(order)):
        gradients = torch.autograd.grad(loss, leaves, create_graph=left > 0, materialize_grads=True)
        found, loss = [*found, *gradients], gradients[0].square().sum()
    return [*found, *module.buffers()]


def assert_steps_agree(got, wanted, tolerance=1e-4):
    for ours, exact in zip(got, wanted, strict=True):
        room = tolerance * exact.abs().max().item()
        close(ours, exact, rtol=0, atol=room, check_dtype=False)


each_module = pytest.mark.parametrize(
    ("name", "training"),
    [(name, True) for name in MODULES] + [("InstanceNorm", False), ("BatchNorm", False)],
)


@each_module
@pytest.mark.parametrize(("offset", "size"), [(0, 1), (1e4, 1), (0, 1e10)])
def test_a_module_under_use(name, training, offset, size):
    """By aten's kernel, by that on shifted rows, and by the definition."""
    module, x = module_and_input(name, training, offset)
    order = 2 if size == 1 and (name, offset) != ("RMSNorm", 1e4) else 1
    wanted = step(copy.deepcopy(module).double(), (x * size).double(), order=order)
    with decomps.use():
        got = step(module, x * size, order=order)
    assert_steps_agree(got, wanted)
    assert got[0].stride() == wanted[0].stride()


@each_module
@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_module_on_a_half_type(name, training, parameters):
    module, x = module_and_input(name, training, offset=20.0)
    module, x = module.to(parameters), x.bfloat16()
    with decomps.use():
        got = step(module, x)
    assert [y.dtype for y in got] == [y.dtype for y in step(module, x)]
    assert_steps_agree(got, step(module.double(), x.double()), 0.03)


def joint(graphs):
    def compiler(graph, inputs):
        graphs.append(graph)
        return graph

    return lambda module: aot_module(module, compiler, decompositions=decomps.table("all"))


def norms_in(graph):
    packets = {getattr(node.target, "overloadpacket", None) for node in graph.graph.nodes}
    return {
        packet for packet in packets if packet and ("norm" in str(packet) or "var" in str(packet))
    }


@each_module
@pytest.mark.filterwarnings("ignore:.*boxed arguments")
def test_a_table_leaves_no_norm_in_a_joint_graph(name, training):
    (module, x), graphs = module_and_input(name, training), []
    assert_steps_agree(step(module, x, joint(graphs)), step(module, x))
    assert [norms_in(graph) for graph in graphs] == [set(), set()]


@each_module
def test_a_module_in_a_backend(name, training):
    module, x = module_and_input(name, training, offset=1e4)
    assert_steps_agree(step(module, x, portable), step(module.double(), x.double()))


@pytest.mark.parametrize("name", ["InstanceNorm", "BatchNorm"])
def test_running_statistics_survive_export_with_a_dynamic_batch(name):
    module, x = module_and_input(name, training=True)
    program = exported(copy.deepcopy(module), x, dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert not norms_in(program)
    run, x = program.module(), torch.cat([x, x[:1] + 1])
    close((run(x), dict(run.named_buffers())), (module(x), dict(module.named_buffers())))


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("wrap", [lambda f: f, torch.func.functionalize, portable])
def test_a_ref_updates_the_running_statistics_once(name, wrap):
    x, start, found = torch.randn(3, 2, 4, requires_grad=True), torch.rand(2, 2), []
    for op in (wrap(getattr(refs, name)), getattr(F, name)):
        mean, variance = (y.clone() for y in start)
        op(x, mean, variance, None, None, True, 0.25)[0, 0, 0].backward()
        found.append((mean, variance))
    close(*found)


def kernel_calls():
    x, g = torch.randn(2, 3, 4, 2, 2)
    weight, bias, mean, variance = torch.rand(4, 4) + 0.5
    given, (_, *saved) = (x, weight, bias), aten.native_batch_norm(x, *[None] * 4, True, 0, 1e-5)
    running, mask, reserve = (mean, variance), [True] * 3, torch.empty(0, dtype=torch.uint8)
    yield aten._native_batch_norm_legit.no_stats, (*given, True, 0.1, 1e-5)
    for training in (True, False):
        for packet in ("native_batch_norm", "_native_batch_norm_legit"):
            yield getattr(aten, packet).default, (*given, *running, training, 0.1, 1e-5)
        yield (
            aten._native_batch_norm_legit_functional.default,
            (*given, *running, training, 0.1, 1e-5),
        )
        rest = (g, x, weight, *running, *saved, training, 1e-5, mask)
        yield aten.native_batch_norm_backward.default, rest
        yield aten.batch_norm_backward.default, (*rest, reserve)
    for packet in ("_batch_norm_with_update", "_batch_norm_with_update_functional"):
        yield getattr(aten, packet).default, (*given, *running, 0.1, 1e-5)
    for packet in ("_batch_norm_no_update", "_native_batch_norm_legit_no_training"):
        yield getattr(aten, packet).default, (*given, *running, 0.1, 1e-5)
    yield aten.native_group_norm.default, (*given, 3, 4, 4, 2, 1e-5)
    _, *saved = aten.native_group_norm(*given, 3, 4, 4, 2, 1e-5)
    yield aten.native_group_norm_backward.default, (g, x, *saved, weight, 3, 4, 4, 2, mask)
    weight, bias = weight.view(2, 2), bias.view(2, 2)
    yield aten._fused_rms_norm.default, (x, [2, 2], weight, None)
    yield aten.native_layer_norm.default, (x, [2, 2], weight, bias, 1e-5)
    _, *saved = aten.native_layer_norm(x, [2, 2], weight, bias, 1e-5)
    yield aten.native_layer_norm_backward.default, (g, x, [2, 2], *saved, weight, bias, mask)


def test_each_kernels_entry_gives_and_overwrites_what_the_kernel_does():
    table = decomps.table("norms")
    for overload, args in kernel_calls():
        ours, atens = copy.deepcopy(args), copy.deepcopy(args)
        close((table[overload](*ours), ours), (overload(*atens), atens), msg=str(overload))
        graph = make_fx(functools.partial(table[overload], *ours))().graph
        used = {getattr(node.target, "overloadpacket", aten.copy_) for node in graph.nodes}
        assert used - {aten.copy_} <= refs.PRIMITIVES, overload


def test_the_entries_of_kernels_that_only_a_gpu_has():
    table, (x, g), weight = decomps.table("norms"), torch.randn(2, 6, 4), torch.rand(4)
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    y, inverse = table[aten._fused_rms_norm.default](x, [4], weight, None)
    got = table[aten._fused_rms_norm_backward.default](g, x, [4], inverse, weight, [True] * 2)
    close(got, torch.autograd.grad(y, leaves, g))
    y, *saved, reserve = table[aten.cudnn_batch_norm.default](x, weight, *[None] * 3, True, 0, 1e-5)
    got = table[aten.cudnn_batch_norm_backward.default](
        x, g, weight, None, None, *saved, 1e-5, reserve
    )
    close(got[:2], torch.autograd.grad(y, leaves, g))


@pytest.mark.parametrize("name", NORMS)
def test_use_keeps_atens_node_for_ordinary_rows_and_beside_padding(name):
    x = torch.randn(3, 8).index_fill(0, torch.tensor([2]), 0).requires_grad_()
    got, stock = ROUTES["use"](NORMS[name], x), NORMS[name](TORCH, x)
    assert torch.equal(got, stock)
    assert type(got.grad_fn) is type(stock.grad_fn)


@pytest.mark.parametrize("name", NORMS)
def test_per_sample_gradients_see_a_hard_row(name):
    batch = torch.stack([A, torch.randn(1, 4) + 1e4, torch.randn(1, 4)])
    gradient = torch.func.grad(lambda x: NORMS[name](TORCH, x)[0, 2])
    with decomps.use():
        got = torch.vmap(gradient)(batch)
    assert_steps_agree(got, torch.vmap(gradient)(batch.double()))


@pytest.mark.parametrize("route", ["ref", "use", "compiled"])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm"])
def test_a_dropped_row_adds_nothing(name, route):
    def loss(ops, x):
        return (NORMS[name](ops, x.log())[:2] * torch.arange(4)).sum()

    x = torch.tensor([[1.0, 2, 3, 5], [2, 1, 7, 3], [0, 1, -1, 2]], requires_grad=True)
    run = functools.partial(loss, refs if route == "ref" else TORCH)
    with decomps.use():
        (got,) = torch.autograd.grad((portable(run) if route == "compiled" else run)(x), x)
    close(got, torch.autograd.grad(loss(TORCH, x[:2]), x)[0])


def test_a_name_selects_the_op_that_torch_builds_on():
    assert set(select("instance_norm")) > set(select("batch_norm"))
    assert select("normalize") == select("vector_norm")


@pytest.mark.parametrize("semantics", [refs.STABLE, refs.ATEN], ids=["STABLE", "ATEN"])
def test_an_empty_group_is_refused_if_torch_refuses_it(semantics):
    def outcome(function):
        try:
            return function(torch.ones(2, 2, 0), 2).shape
        except RuntimeError:
            return "refused"

    assert outcome(functools.partial(refs.group_norm, semantics=semantics)) == outcome(F.group_norm)
