"""What the samples do not show of the losses: their stated rows, arguments and routes."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, inf, leaf, nan
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from primrefs import decomps, refs

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean'", "ignore:size_average")

BINARY = "binary_cross_entropy_with_logits"
LOSSES = ["kl_div", "cross_entropy", BINARY]
slow = partial(pytest.param, marks=pytest.mark.slow)


def compiled(function, semantics=refs.STABLE, compiler=lambda graph, inputs: graph, **choices):
    torch.compiler.reset()
    backend = decomps.backend(compiler, semantics=semantics, **choices)
    return torch.compile(function, backend=backend, fullgraph=True)


def by_route(route, program):
    """`program` takes the module that its losses come from, and then its tensors."""
    if route == "ref":
        return partial(program, refs)
    if route == "use":
        return decomps.use()(partial(program, F))
    if route == "backend":
        return compiled(lambda *tensors: program(F, *tensors))
    torch.compiler.reset()
    options = {"semantics": "stable"}
    return torch.compile(lambda *xs: program(F, *xs), backend="primrefs", options=options)


each_route = pytest.mark.parametrize("route", ["ref", "use", slow("backend"), slow("inductor")])

# The loss, its input, target and keywords, and then the value and the gradient of each float.
ROWS = [
    ("kl_div", [-inf, 0], [0.0, 1], {}, 0, [0, -0.5], [0, 0.5]),
    ("kl_div", [-inf, 0], [-inf, 0], {"log_target": True}, 0, [0, -0.5], [0, 0.5]),
    ("kl_div", [-1, -2], [0.0, 1], {"reduction": "sum"}, 2, [0, -1], [0, 3]),
    ("cross_entropy", [-inf, 1], [0.0, 1], {}, 0, [0, 0], [0, 0]),
    ("cross_entropy", [[1, 2]], [-100], {}, nan, [[0, 0]]),
    ("cross_entropy", [-inf, 1], 1, {"label_smoothing": 0.1}, inf, [-0.05, 0.05]),
    ("cross_entropy", [[inf, inf, 0]], [1], {}, nan, [[nan] * 3]),
    (BINARY, [-inf, inf], [0.0, 1], {}, 0, [0, 0], [0, 0]),
]


@each_route
def test_the_stated_rows(route):
    def program(module, *tensors):
        pairs = zip(ROWS, tensors[::2], tensors[1::2], strict=True)
        return [getattr(module, row[0])(x, target, **row[3]) for row, x, target in pairs]

    tensors = [x for row in ROWS for x in (leaf(row[1]), torch.tensor(row[2]))]
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    values = by_route(route, program)(*tensors)
    got = [*values, *torch.autograd.grad(values, leaves)]
    wanted = [row[4] for row in ROWS] + [gradient for row in ROWS for gradient in row[5:]]
    torch.testing.assert_close(got, [torch.tensor(x).float() for x in wanted], equal_nan=True)


def test_aten_keeps_torchs_nan_in_the_stated_rows():
    for name, x, target, keywords, *_ in ROWS:
        args = torch.tensor(x).float(), torch.tensor(target)
        got = getattr(refs, name)(*args, **keywords, semantics=refs.ATEN)
        torch.testing.assert_close(got, getattr(F, name)(*args, **keywords), equal_nan=True)


def test_use_reaches_the_modules_and_the_aten_ops():
    x, p, aten = torch.tensor([[-inf, 0]]), torch.tensor([[0.0, 1]]), torch.ops.aten
    sure = torch.tensor([[-inf, inf]])
    calls = [
        lambda: nn.KLDivLoss(reduction="batchmean")(x, p),
        lambda: nn.CrossEntropyLoss(torch.ones(2))(x, p),
        lambda: nn.BCEWithLogitsLoss(pos_weight=torch.ones(2))(sure, p),
        lambda: torch.kl_div(x, p, 2),
        lambda: aten.cross_entropy_loss(x, p, reduction=2),
        lambda: aten.binary_cross_entropy_with_logits(sure[0], p),
        lambda: aten.binary_cross_entropy_with_logits.out(sure, p, out=torch.empty(())),
    ]
    assert all(call().isnan() for call in calls)
    for mode in (torch.enable_grad, torch.inference_mode):
        with decomps.use(), mode():
            assert [call().item() for call in calls] == [0] * len(calls)
    with decomps.use(exclude=LOSSES):
        assert all(call().isnan() for call in calls)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size_average", [None, False, True])
@pytest.mark.parametrize("reduce", [None, False, True])
def test_the_legacy_arguments_overrule_the_reduction(name, size_average, reduce):
    args = torch.randn(3, 4), torch.rand(3, 4)
    keywords = {"size_average": size_average, "reduce": reduce}
    for reduction in ["sum", "batchmean"] if name == "kl_div" else ["sum"]:
        got, wanted = (getattr(m, name)(*args, **keywords, reduction=reduction) for m in (refs, F))
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("name", LOSSES)
def test_autocast_computes_in_float32(name):
    args = torch.randn(3, 4).bfloat16(), torch.rand(3, 4).half()
    with torch.autocast("cpu"):
        wanted = getattr(F, name)(*args)
        assert wanted.dtype == torch.float32
        torch.testing.assert_close(getattr(refs, name)(*args), wanted)
        with decomps.use():
            torch.testing.assert_close(getattr(F, name)(*args), wanted)


def test_a_gpus_autocast_takes_half_logits_beside_float32_weights():
    with FakeTensorMode():
        x, weight = torch.empty(3, 4, device="cuda").half(), torch.empty(4, device="cuda")
        label = torch.empty(3, dtype=torch.int64, device="cuda")
        # The context manager turns itself off where there is no GPU.
        torch.set_autocast_enabled("cuda", True)
        try:
            assert refs.cross_entropy(x, label, weight).dtype == torch.float32
        finally:
            torch.set_autocast_enabled("cuda", False)
        with pytest.raises(RuntimeError, match=r"but weight is torch\.float32"):
            refs.cross_entropy(x, label, weight)


@each_route
def test_a_label_out_of_range_is_an_error(route):
    """Even where smoothing leaves the label no weight."""
    loss = by_route(route, lambda m, x, y: m.cross_entropy(x, y, label_smoothing=1.0))
    assert loss(leaf([[0, 0]]), torch.tensor([1])).item() == pytest.approx(math.log(2))
    for label in (2, -1, -2, 2**40):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            loss(leaf([[0, 0]]), torch.tensor([label]))


def test_a_label_out_of_range_is_an_error_where_it_cannot_be_read():
    x, labels = torch.zeros(2, 3), torch.tensor([0, -1])
    for function in (torch.vmap(refs.cross_entropy), make_fx(lambda *xs: refs.cross_entropy(*xs))):
        with pytest.raises(RuntimeError, match="out of bounds"):
            function(x, labels)


def test_labels_may_be_bytes():
    x, labels = torch.randn(2, 200), torch.tensor([156, 3], dtype=torch.uint8)
    torch.testing.assert_close(refs.cross_entropy(x, labels), F.cross_entropy(x, labels))


def test_weights_that_torch_cannot_differentiate_are_refused():
    x, weight = torch.randn(2, 2), leaf([1, 2])
    for call in (
        partial(refs.cross_entropy, x, torch.tensor([0, 1]), weight),
        partial(refs.binary_cross_entropy_with_logits, x, x, weight),
        partial(refs.binary_cross_entropy_with_logits, x, x, pos_weight=weight),
    ):
        with pytest.raises(RuntimeError, match="not differentiable with respect to"):
            call()
        with torch.no_grad():
            assert call().isfinite()


@pytest.mark.parametrize("route", ["use", slow("backend")])
def test_a_zero_upstream_spares_its_own_row_alone(route):
    """There are as many rows as classes, so a mask of rows would fit the columns too."""
    x, labels = leaf([[nan, 0], [nan, 0]]), torch.tensor([0, 1])
    loss = by_route(route, lambda m, x: m.cross_entropy(x, labels, reduction="none")[1])(x)
    with decomps.use():
        assert_same(torch.autograd.grad(loss, x)[0] + 0, [[0, 0], [nan, nan]])


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_an_aten_backend_decomposes_a_loss_that_is_named(name):
    graphs = []
    args = torch.randn(3, 4, requires_grad=True), torch.rand(3, 4)
    args = (args[0], torch.tensor([0, 1, 3])) if name == "cross_entropy" else args
    record = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    loss = compiled(getattr(F, name), refs.ATEN, record, ops=name)
    torch.testing.assert_close(loss(*args), getattr(F, name)(*args))
    called = {getattr(node.target, "overloadpacket", None) for node in graphs[0].graph.nodes}
    assert called - {None} <= refs.PRIMITIVES


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_exports_with_a_dynamic_batch(name):
    class Loss(nn.Module):
        def forward(self, x, target):
            return getattr(F, name)(x, target)

    def operands(count):
        labels = name == "cross_entropy"
        return torch.randn(count, 4), torch.randint(4, (count,)) if labels else torch.rand(count, 4)

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(Loss(), operands(3), dynamic_shapes=(batch, batch))
    program = program.run_decompositions(decomps.table(name))
    called = {getattr(node.target, "overloadpacket", None) for node in program.graph.nodes}
    assert called - {None, torch.ops.aten.sym_size} <= refs.PRIMITIVES
    args = operands(5)
    torch.testing.assert_close(program.module()(*args), Loss()(*args))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_compiled_cross_entropy_saves_no_full_size_tensor_but_its_input(dtype):
    x, labels = torch.randn(4, 300, dtype=dtype, requires_grad=True), torch.tensor([0, 9, -100, 4])
    weight, p = torch.rand(300, dtype=dtype), torch.rand(4, 300, dtype=dtype)

    def losses(x):
        plain = F.cross_entropy(x, labels) + F.cross_entropy(x, labels, label_smoothing=0.1)
        return plain + F.cross_entropy(x, labels, weight, label_smoothing=0.1), F.cross_entropy(
            x, p
        )

    loss, _ = compiled(losses)(x)
    saved = loss.grad_fn.saved_tensors
    assert {y.data_ptr() for y in saved if y.numel() >= x.numel()} == {x.data_ptr(), p.data_ptr()}


@pytest.mark.slow
def test_one_graph_serves_every_batch_and_vocabulary():
    graphs = []
    torch.compiler.reset()
    backend = decomps.backend(
        lambda graph, inputs: graphs.append(graph) or graph, semantics="stable"
    )
    loss = torch.compile(nn.CrossEntropyLoss(label_smoothing=0.1), backend=backend, dynamic=True)
    for count, classes in ((3, 5), (6, 7)):
        x, labels = torch.randn(count, classes, requires_grad=True), torch.randint(5, (count,))
        results = [f(x, labels) for f in (loss, nn.CrossEntropyLoss(label_smoothing=0.1))]
        torch.testing.assert_close(*((y, *torch.autograd.grad(y, x)) for y in results))
    assert len(graphs) == 2
