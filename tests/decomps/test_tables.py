"""`decomps.table()`: what it covers, and what it leaves in a graph."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import (
    ALL_PRIMITIVES,
    ROOT,
    each_spec,
    first_call,
    has_entry,
    inf,
    nan,
    of_tensors,
    through_table,
)
from torch._dynamo.testing import CompileCounter
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx

from dev.pages import primitives as primitives_page
from primrefs import decomps, refs
from primrefs.decomps.table.catalog import select
from primrefs.opinfos.ops import SPECS
from primrefs.tools.checking.judging import significant_strides

aten = torch.ops.aten
SPECIAL = torch.tensor([nan, inf, -inf, 0.0, -0.0, 1, -1, 0.5, 2, -2, 1e-40, 3e38])


def packets(graph):
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    return {op.overloadpacket for op in targets if isinstance(op, torch._ops.OpOverload)}


def names(table):
    return {op.overloadpacket.__name__ for op in table}


def test_the_primitives_are_core_aten_and_none_of_our_ops():
    assert not ALL_PRIMITIVES & {op.overloadpacket for op in decomps.table("all")}
    not_core = {
        packet.__name__
        for packet in ALL_PRIMITIVES
        if not any(torch.Tag.core in getattr(packet, name).tags for name in packet.overloads())
    }
    assert not_core == {"detach", "view_as_complex", "view_as_real"}


def test_every_entry_holds_only_the_primitives_that_the_manual_lists():
    traces = primitives_page.trace()
    assert {overload.entry for overload in select(traces.entries)} == {o.entry for o in select()}
    assert {op.overloadpacket for op, _ in traces.everything} <= refs.PRIMITIVES
    assert {op.overloadpacket for op, _ in traces.others} <= ALL_PRIMITIVES
    page = (ROOT / "docs" / "primitives.md").read_text()
    assert page == primitives_page.render(traces), "run `make docs`"


@pytest.mark.parametrize("spec", [*filter(has_entry, SPECS.values())], ids=lambda spec: spec.name)
def test_a_traced_graph_holds_what_the_recorder_sees(spec):
    args, kwargs = first_call(spec)
    function, tensors = of_tensors(through_table(spec), args, **kwargs)
    with primitives_page.Recorder() as recorder:
        function(*tensors)
    recorded = {op.overloadpacket for op, _ in recorder.seen}
    assert packets(make_fx(function)(*tensors).graph) - {aten.alias} <= recorded


def test_the_other_overloads_match_their_kernels(semantics):
    table = decomps.table(semantics=semantics)
    for overload, args in primitives_page.other_overloads():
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


def test_an_op_beyond_the_default_ones_joins_when_it_is_named():
    assert names(decomps.table("vector_norm")) == {"linalg_vector_norm", "norm"}
    assert names(decomps.table("all")) > names(decomps.table()) | {"linalg_vector_norm"}
    assert "linalg_vector_norm" not in names(decomps.table())


def test_an_op_that_guards_atens_kernel_has_no_entry():
    assert not names(decomps.table("all")) & {"sqrt", "acos", "arccos"}
    assert set(decomps.table("all", exclude="acos")) == set(decomps.table("all"))
    for choice in ("acos", ["pow", "arccos"], aten.acos.default):
        for function in (decomps.table, decomps.register):
            with pytest.raises(ValueError, match=r"no table has an entry for acos: .*use\(\)"):
                function(choice)


def test_an_op_that_torch_lacks_cannot_be_replaced():
    for function in (decomps.table, lambda name: decomps.use(ops=name)):
        with pytest.raises(ValueError, match=r"torch has no log1mexp .* call refs\.log1mexp"):
            function("log1mexp")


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
    # On a GPU, Inductor would flush subnormal numbers to 0.
    options = {"eager_numerics.disable_ftz": True, "eager_numerics.division_rounding": True}
    for run in (model, torch.compile(model, fullgraph=True, options=options)):
        inputs = [x.to(device)[:, 1:].requires_grad_() for x in special_pairs()]
        outputs = run(*inputs)
        results.append([outputs, torch.autograd.grad(sum(y.sum() for y in outputs), inputs)])
    torch.testing.assert_close(*results, equal_nan=True)


@each_spec
def test_every_ref_traces_under_dynamo_with_dynamic_shapes(spec):
    torch.compiler.reset()
    args, kwargs = next(
        call for region, call in spec.calls("cpu", torch.float32) if region == "non-contiguous"
    )
    function, tensors = of_tensors(spec.op, args, **kwargs, semantics=refs.ATEN)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    torch.testing.assert_close(compiled(*tensors), function(*tensors), check_stride=True)


def test_compiled_hardtanh_refuses_limits_that_come_to_cross():
    counter = CompileCounter()
    compiled = torch.compile(lambda x, low: refs.hardtanh(x, low, 4.0), backend=counter)
    for low in (0.5, 1.5, 2.5, 3.5):
        assert compiled(torch.zeros(1), low).item() == low
    assert counter.frame_count == 2
    with pytest.raises(ValueError, match="min_val cannot be greater"):
        compiled(torch.zeros(1), 4.5)


def test_the_order_of_dimensions_is_that_of_the_kernels():
    shape, orders = (2, 3, 4), list(itertools.permutations(range(3)))
    dense = [torch.empty_permuted(shape, order) for order in orders]
    expanded = [x.narrow(dim, 0, 1).expand(shape) for x in dense for dim in range(3)]
    for x, y in itertools.product(dense + expanded, repeat=2):
        assert refs.maximum(x, y).dim_order() == torch.maximum(x, y).dim_order()


def test_logcumsumexp_is_not_quadratic():
    def elements_computed(length):
        graph = make_fx(lambda x: refs.logcumsumexp(x, 0), tracing_mode="fake")(torch.empty(length))
        return sum(n.meta["val"].numel() for n in graph.graph.nodes if n.op == "call_function")

    assert elements_computed(2**16) < 2.1 * 2**8 * elements_computed(2**8)
