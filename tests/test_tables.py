"""`decomps.table()`: what it covers, and what it leaves in a graph."""

import pytest
import torch
import torch.nn.functional as F
from support import each_spec, inf, nan, of_tensors
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

from primrefs import decomps, refs
from primrefs.tools.judging import significant_strides
from primrefs.tools.targets import as_dispatched, find_overload

aten = torch.ops.aten
SPECIAL = torch.tensor([nan, inf, -inf, 0.0, -0.0, 1, -1, 0.5, 2, -2, 1e-40, 3e38])


def packets(graph):
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    return {op.overloadpacket for op in targets if isinstance(op, torch._ops.OpOverload)}


def names(table):
    return {op.overloadpacket.__name__ for op in table}


def test_the_primitives_are_core_aten_and_none_of_our_ops():
    assert not refs.PRIMITIVES & {op.overloadpacket for op in decomps.table()}
    not_core = {
        packet.__name__
        for packet in refs.PRIMITIVES
        if not any(torch.Tag.core in getattr(packet, name).tags for name in packet.overloads())
    }
    assert not_core == {"detach", "view_as_complex", "view_as_real"}


@each_spec
def test_traced_graphs_hold_only_primitives(spec, semantics):
    table = decomps.table(semantics=semantics)
    packet = getattr(aten, spec.aten_name or spec.name)
    dtypes = {torch.bool, torch.int8, torch.float16, torch.float32, torch.float64, torch.complex64}
    for dtype in dtypes & set(spec.dtypes):
        forms = {}
        for region, (args, _) in spec.calls("cpu", dtype):
            numbers = repr([None if torch.is_tensor(x) else x for x in args])
            if dtype == torch.float32 or region == "ordinary":
                forms.setdefault((numbers, region in ("non-contiguous", "empty") and region), args)
        for args in forms.values():
            if 1e39 not in [abs(x) for x in args if isinstance(x, float)]:
                overload = find_overload(packet, args)
                function, tensors = of_tensors(table[overload], as_dispatched(overload, args))
                assert packets(make_fx(function)(*tensors).graph) <= refs.PRIMITIVES


def _other_overloads():
    """Aliases, kernels of composites and backward kernels, which no OpInfo calls."""
    x, g = torch.randn(2, 4, 3) * 3
    x, p = x.T.contiguous().T, x.softmax(1)
    masked = torch.tensor([[0, -inf], [-inf, -inf]])
    z = torch.randn(3, dtype=torch.complex64)
    return [
        (aten.clip.default, (x, -1, 1)),
        (aten.clip.Tensor, (x, g, None)),
        (aten.square.default, (x,)),
        (aten.special_logsumexp.default, (x, [1], True)),
        (aten.special_softmax.default, (x, 1)),
        (aten._softmax.default, (x, 1, False)),
        (aten._safe_softmax.default, (masked, -1, torch.float64)),
        (aten._softmax_backward_data.default, (g, p, 1, g.dtype)),
        (aten.special_log_softmax.default, (x, 1)),
        (aten._log_softmax.default, (x, 0, False)),
        (aten._log_softmax_backward_data.default, (g, p.log(), 1, g.dtype)),
        (aten._logcumsumexp.default, (x, 0)),
        (aten.log_sigmoid_forward.default, (x,)),
        (aten.log_sigmoid_backward.default, (g, x, aten.log_sigmoid_forward(x)[1])),
        (aten.special_expit.default, (x,)),
        (aten.sigmoid_backward.default, (g, p)),
        (aten.sigmoid_backward.default, (z, z.sigmoid())),
        (aten.softplus_backward.default, (g, x, 2, 3)),
        (aten.special_xlogy.default, (x, p)),
        (aten.special_xlogy.other_scalar, (x, 2)),
        (aten.special_xlogy.self_scalar, (2, p)),
        (aten.threshold_backward.default, (g, x.round(), 0)),
        (aten.relu6.default, (x * 3,)),
        (aten.hardtanh_backward.default, (g, x.round(), -1, 2)),
    ]


def test_the_other_overloads_match_their_kernels(semantics):
    table = decomps.table(semantics=semantics)
    for overload, args in _other_overloads():
        function, tensors = of_tensors(table[overload], args)
        graph = make_fx(function)(*tensors)
        assert packets(graph.graph) <= refs.PRIMITIVES, overload
        got, wanted = graph(*tensors), overload(*args)
        torch.testing.assert_close(got, wanted, msg=lambda text, op=overload: f"{op}: {text}")
        by_name = dict(zip((a.name for a in overload._schema.arguments), args, strict=False))
        torch.testing.assert_close(table[overload](**by_name), got)
        if torch.is_tensor(got):
            assert significant_strides(got) == significant_strides(wanted), overload


def test_a_joint_graph_holds_none_of_our_ops():
    def loss(x):
        activations = [
            F.logsigmoid,
            F.softplus,
            F.relu,
            F.hardtanh,
            torch.sigmoid,
            F.gumbel_softmax,
        ]
        return sum(f(x).log_softmax(0).softmax(1).logsumexp(0).sum() for f in activations)

    table = decomps.table()
    graph = make_fx(torch.func.functionalize(torch.func.grad(loss)), table)(torch.randn(3, 4)).graph
    assert not packets(graph) & {op.overloadpacket for op in table}


def test_choosing_ops():
    assert names(decomps.table(["clamp"])) == {"clamp", "clip", "clamp_min", "clamp_max"}
    assert (
        names(decomps.table("clip"))
        == names(decomps.table(["clamp_"]))
        == names(decomps.table(["clamp"]))
    )
    assert names(decomps.table(["pow"])) == {"pow", "square"}
    assert names(decomps.table(["clamp"], exclude=["clamp_min", aten.clip])) == {
        "clamp",
        "clamp_max",
    }
    assert set(decomps.table([aten.pow.Scalar])) == {aten.pow.Scalar}
    assert set(decomps.table([aten.pow_.Scalar])) == {aten.pow.Tensor_Scalar}
    assert len(decomps.table([aten.pow])) == 3
    assert decomps.table([]) == {}
    assert decomps.table() is not decomps.table()


def test_bad_choices_list_the_valid_ones():
    for bad in ("clmap", aten.add, aten.clamp.out):
        with pytest.raises(ValueError, match=r"choose from .*clamp.*pow"):
            decomps.table(exclude=[bad])
    with pytest.raises(TypeError, match=r"torch\.ops\.aten"):
        decomps.table([torch.clamp])


class AllFive(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, x, y):
        clamped = self.ops.clamp_max(self.ops.clamp_min(x, y), 1e30)
        power = self.ops.pow(x, y)
        return clamped, self.ops.clamp(x, -1, 2), power, self.ops.logsumexp(clamped, 1)


def special_pairs():
    return [x.contiguous() for x in torch.meshgrid(SPECIAL, SPECIAL, indexing="ij")]


def test_a_model_exports_with_dynamic_shapes():
    shape = {0: Dim("rows"), 1: Dim("columns")}
    program = export(
        AllFive(torch), (torch.rand(3, 4), torch.rand(3, 4)), dynamic_shapes=[shape] * 2
    )
    program = program.run_decompositions(decomps.table())
    assert packets(program.graph) <= refs.PRIMITIVES
    x, y = special_pairs()
    for rows in (slice(None), slice(1, 6)):
        inputs = x[rows, 1:], y[rows, 1:]
        torch.testing.assert_close(
            program.module()(*inputs), AllFive(torch)(*inputs), equal_nan=True
        )


def test_the_refs_compile_whole(device):
    model = AllFive(refs)
    results = []
    for run in (model, torch.compile(model, fullgraph=True)):
        inputs = [x.to(device)[:, 1:].requires_grad_() for x in special_pairs()]
        outputs = run(*inputs)
        results.append([outputs, torch.autograd.grad(sum(y.sum() for y in outputs), inputs)])
    torch.testing.assert_close(*results, equal_nan=True)


@each_spec
def test_every_ref_traces_under_dynamo_with_dynamic_shapes(spec):
    torch.compiler.reset()
    args = next(
        call.args for region, call in spec.calls("cpu", torch.float32) if region == "non-contiguous"
    )
    function, tensors = of_tensors(spec.op, args, semantics=refs.ATEN)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    torch.testing.assert_close(compiled(*tensors), function(*tensors), check_stride=True)


def test_logcumsumexp_is_not_quadratic():
    def elements_computed(length):
        graph = make_fx(lambda x: refs.logcumsumexp(x, 0), tracing_mode="fake")(torch.empty(length))
        return sum(n.meta["val"].numel() for n in graph.graph.nodes if n.op == "call_function")

    assert elements_computed(2**16) < 2.1 * 2**8 * elements_computed(2**8)
