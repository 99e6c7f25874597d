"""`refs.strong_zeros`, by itself."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import gradients, inf, leaf, nan, off_cpu
from torch.utils.checkpoint import checkpoint

from primrefs import refs
from primrefs.refs.zeros import passes

T = torch.tensor
EDGES = [0.0, 1.0, -1.0, inf, -inf, nan, 1e38]


def strong(function, *operands):
    return gradients(lambda *xs: refs.strong_zeros(function(*xs)), *operands)


def entropy(p):
    return torch.where(p > 0, p * p.log(), 0)


def test_the_value_is_the_same_and_a_real_nan_stays():
    loss = leaf([1.0]) * 2
    assert refs.strong_zeros(loss) is loss
    assert refs.strong_zeros(T(3)) == 3
    assert strong(entropy, [0.0, 1.0]) == [[0, 1]]
    assert math.isnan(strong(lambda x: x * T([nan, 1]), [1.0, 1.0])[0][0])
    assert strong(lambda x: x.log(), [0.0]) == [[inf]]
    with pytest.raises(TypeError, match="strong_zeros"):
        refs.strong_zeros(1.0)


def pointwise_calls():
    """Every tagged op that takes tensors alone, and what torch leaves untagged."""
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if space == "aten" and not packet.endswith("_") and "backward" not in packet:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            required = [a for a in op._schema.arguments if not a.has_default_value()]
            if torch.Tag.pointwise in op.tags and not op._schema.is_mutable:
                types = [str(a.type) for a in required]
                if "Tensor" in types and set(types) <= {"Tensor", "number"}:
                    yield name, with_numbers(op, types), types.count("Tensor")
    for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss):
        yield loss.__name__, elementwise(loss), 2
    for loss in (F.binary_cross_entropy_with_logits, F.kl_div, F.poisson_nll_loss):
        yield loss.__name__, elementwise(loss), 2
    for function in (F.hardswish, F.logsigmoid, F.softsign, F.tanhshrink, F.rrelu, F.selu):
        yield function.__name__, function, 1
    yield "prelu", lambda x, w: F.prelu(x, w.flatten()[:1]), 2
    yield "polar", lambda r, angle: torch.polar(r, angle).real, 2


def with_numbers(op, types):
    def call(*tensors):
        rest = iter(tensors)
        return op(*(next(rest) if t == "Tensor" else 0.5 for t in types))

    return call


def elementwise(loss):
    return lambda *xs: loss(*torch.broadcast_tensors(*xs), reduction="none")


def test_every_pointwise_op_gives_zero_for_a_zero_upstream():
    tried, nan_on_stock = 0, 0
    for name, function, count in pointwise_calls():
        # Each operand has a dimension of its own, so all are broadcast.
        operands = [leaf(EDGES).view(-1, *[1] * i) for i in range(count)]
        try:
            result = function(*operands)
            zero = torch.zeros_like(result)
            stock = torch.autograd.grad(result, operands, zero, True, materialize_grads=True)
        except (RuntimeError, TypeError):
            continue  # torch has no such call on floats, or no derivative for it.
        tried, nan_on_stock = tried + 1, nan_on_stock + any(g.isnan().any() for g in stock)
        found = torch.autograd.grad(
            refs.strong_zeros(result), operands, zero, materialize_grads=True
        )
        assert not any(g.any() for g in found), name
    assert tried > 130
    assert nan_on_stock > 70


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_a_broadcast_operand_keeps_the_terms_that_are_used(size, dtype):
    data = torch.zeros(size, dtype=dtype)
    data[:3] = T([2, inf, 3])
    assert strong(lambda w: (w * data)[data.isfinite()].real, [1.0]) == [[5]]


ROW_OPS = {
    "softmax": lambda m, x, d: m.softmax(x, d),
    "log_softmax": lambda m, x, d: m.log_softmax(x, d),
    "logsumexp": lambda m, x, d: m.logsumexp(x, d),
    "keepdim": lambda m, x, d: m.logsumexp(x, d, True),
    "logcumsumexp": lambda m, x, d: m.logcumsumexp(x, d),
    "norm": lambda m, x, d: x.norm(dim=d),
    "var": lambda m, x, d: x.var(d),
    "std_mean": lambda m, x, d: sum(torch.std_mean(x, d)),
    "prod": lambda m, x, d: x.prod(d),
    "amax": lambda m, x, d: x.amax(d),
}


@pytest.mark.parametrize("name", ROW_OPS)
def test_a_row_whose_upstream_is_all_zero(name):
    for module, bad in itertools.product((torch, refs), ([nan, 1], [inf, 1], [-inf, -inf])):

        def second_row(x, module=module):
            return (ROW_OPS[name](module, x, -1) * 2)[1].square()

        expected = gradients(second_row, [[1.0, 3.0], [1.0, 2.0]])
        assert strong(second_row, [bad, [1.0, 2.0]]) == expected


def test_a_row_that_is_partly_used_keeps_its_nan():
    assert all(map(math.isnan, strong(lambda x: x.softmax(0)[1], [nan, 1.0])[0]))


PRODUCTS = {
    "mm": lambda x, w: x @ w,
    "transposed": lambda x, w: (w.mT @ x.mT).mT,
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "addmm": lambda x, w: torch.addmm(w[0], x, w, beta=2, alpha=3),
    "bmm": lambda x, w: torch.bmm(x[None], w[None])[0],
    "baddbmm": lambda x, w: torch.baddbmm(w[0], x[None], w[None], alpha=3)[0],
    "mv": lambda x, w: x @ w[0],
    "addmv": lambda x, w: torch.addmv(w[0, 0], x, w[0], alpha=3),
    "dot": lambda x, w: torch.stack([row @ w[0] for row in x]),
    "cross": lambda x, w: torch.linalg.cross(x, w[: len(x)]),
    "checkpoint": lambda x, w: checkpoint(torch.mm, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, off_cpu])
def test_products_leave_out_the_unused_rows_of_a_factor(name, mode):
    def second_row(x, w):
        return PRODUCTS[name](x, w)[1].sin()

    w = [[1.0, 2, 3], [4, 5, 7], [0, 1, -1]]
    expected = gradients(second_row, [[0.0, 0, 0], [1, 2, -1]], w)
    with mode():
        leaves = leaf([[nan, inf, 0], [1, 2, -1]]), leaf(w)
        found = torch.autograd.grad(refs.strong_zeros(second_row(*leaves).sum()), leaves)
    torch.testing.assert_close([g.tolist() for g in found], expected)


def test_a_product_keeps_a_real_nan_on_any_device():
    data = torch.ones(8, 8)
    data[0, 0], w = nan, leaf([[1.0] * 8] * 8)

    def nans(select):
        return torch.autograd.grad(refs.strong_zeros(select(data @ w).sum()), w)[0].isnan()

    assert nans(lambda y: y[:, :3]).nonzero().tolist() == [[0, 0], [0, 1], [0, 2]]
    assert not nans(lambda y: y[1:]).any()
    with off_cpu():
        assert not nans(lambda y: y[1:]).any()
    assert math.isnan(strong(lambda w: torch.eye(1).to_sparse().mm(w) * nan, [[1.0]])[0][0][0])


FACTORIZATIONS = {
    "svd": lambda a: torch.linalg.svd(a).U,
    "eigh": lambda a: torch.linalg.eigh(a).eigenvectors,
    "cholesky": lambda a: torch.linalg.cholesky_ex(a).L,
    "inv": lambda a: torch.linalg.inv_ex(a).inverse,
    "solve": lambda a: torch.linalg.solve_ex(a, a[:, 0]).result,
    "slogdet": lambda a: torch.linalg.slogdet(a).logabsdet,
}


@pytest.mark.parametrize("name", FACTORIZATIONS)
def test_an_unused_matrix_of_a_batch(name):
    def second(a):
        return FACTORIZATIONS[name](a)[1]

    good, singular = [[2.0, 1], [1, 3]], [[0.0, 0], [0, 0]]
    assert T(gradients(second, [singular, good])).isnan().any()
    assert strong(second, [singular, good]) == gradients(second, [good, good])


def divided_in_place(x, w):
    y = x.clone()
    y[1:].div_(w * T([0.0, 2.0]))
    y[:1].log_()
    return y[2]


def scaled_in_place(x, w):
    y = x.clone()
    y[1:].mul_(w)
    return y[2]


def test_in_place_ops_on_views():
    assert strong(divided_in_place, [0.0, 1.0, 4.0], [1.0]) == [[0, 0, 0.5], [-2]]
    assert strong(scaled_in_place, [0.0, inf, 4.0], [3.0]) == [[0, 0, 3], [4]]


def test_an_in_place_op_on_a_view_in_a_checkpoint():
    def program(x, w):
        return checkpoint(scaled_in_place, x, w, use_reentrant=False)

    assert strong(program, [0.0, inf, 4.0], [3.0, 3.0]) == [[0, 0, 3], [0, 4]]


def test_gradients_that_we_cannot_look_into_pass_untouched():
    def in_float8(x):
        y = x.to(torch.float8_e4m3fn)
        y[:1] = 0
        return y.float()

    assert strong(in_float8, [1.0, 2.0]) == [[0, 1]]
    assert strong(lambda x: x.to_sparse().square().to_dense(), [0.0, 2.0]) == [[0, 4]]


def test_off_cpu_a_pass_waits_once():
    def program(x, w):
        return entropy(x * w).sum() + (x.log() * w)[2] + divided_in_place(x, w) + x.norm(dim=0)

    operands = [0.0, 1.0, 4.0], [1.0]
    with off_cpu(), torch.profiler.profile() as run:
        leaves = [leaf(values) for values in operands]
        found = torch.autograd.grad(refs.strong_zeros(program(*leaves)), leaves)
    reads = [event for event in run.events() if event.name == "aten::item"]
    assert len([x for x in reads if not x.cpu_parent.name.startswith("aten::")]) <= 1
    assert [g.tolist() for g in found] == strong(program, *operands)
    assert all(g.isfinite().all() for g in found)
    x = torch.empty(3, device="meta", requires_grad=True)
    refs.strong_zeros(entropy(x * x[:1]).sum()).backward()
    assert x.grad.shape == (3,)


def test_higher_derivatives():
    p = leaf([0.0, 0.5])
    derivative = refs.strong_zeros(entropy(p))
    for expected in ([0, 1 + math.log(0.5)], [0, 2], [0, -4]):
        (derivative,) = torch.autograd.grad(derivative.sum(), p, create_graph=True)
        assert derivative.tolist() == pytest.approx(expected)


def test_a_zero_upstream_keeps_its_second_derivative():
    def function(x):
        return refs.strong_zeros((x.exp() - 1).square().sum() + entropy(x).sum())

    assert torch.autograd.functional.hessian(function, T([0.0])).item() == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    def segment(x, w):
        return (x.log() * w).exp() + (w / x)

    x, w = leaf([0.0, 1.0]), leaf([2.0])
    loss = refs.strong_zeros(checkpoint(segment, x, w, use_reentrant=reentrant)[1])
    loss.backward(retain_graph=True)
    loss.backward()
    assert (x.grad.tolist(), w.grad.tolist()) == ([0, 0], [2])


def test_transforms_and_batched_gradients():
    def function(p):
        return refs.strong_zeros(entropy(p).sum())

    p = T([[0.0, 1.0], [1.0, 0.0]])
    assert torch.func.vmap(torch.func.grad(function))(p).tolist() == p.tolist()
    assert torch.autograd.functional.jacobian(function, p, vectorize=True).tolist() == p.tolist()


def test_anomaly_mode_sees_the_repaired_gradient():
    with torch.autograd.set_detect_anomaly(True):
        assert strong(entropy, [0.0, 1.0]) == [[0, 1]]


def test_a_function_of_ours_joins_by_saying_what_it_is():
    class Scale(torch.autograd.Function):
        elementwise = True

        @staticmethod
        def forward(ctx, factor, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, upstream):
            x, w = ctx.saved_tensors
            return None, upstream * w, upstream * x

    def program(w):
        return checkpoint(Scale.apply, 1, T([inf, 2]), w, use_reentrant=False)[1]

    assert strong(program, [1.0]) == [[2]]


@pytest.mark.slow
def test_compiled_code_carries_it_or_says_why_not():
    def cured(p):
        return refs.strong_zeros(entropy(p).sum())

    assert gradients(torch.compile(cured, backend="aot_eager", fullgraph=True), [0, 1]) == [[0, 1]]
    with pytest.raises(RuntimeError, match="compiled without strong zeros"):
        strong(torch.compile(entropy, backend="aot_eager"), [0.0, 1.0])

    class Model(torch.nn.Module):
        def forward(self, p):
            return cured(p)

    with pytest.raises(RuntimeError, match="exported program cannot carry"):
        torch.export.export(Model(), (leaf([0.0, 1.0]),))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, off_cpu])
def test_a_healthy_graph_is_left_to_torch(monkeypatch, mode):
    monkeypatch.setattr(passes, "Carrier", None)
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU(), torch.nn.Softmax(1))
    with mode():
        y = net(torch.ones(2, 3))
        refs.strong_zeros((y.log() / y.sqrt()).relu()[0].sum()).backward()
    assert net[0].weight.grad.isfinite().all()


def in_place_product(data, x):
    y = x.expand(2, 2).clone()
    y[:].mul_(data)
    return y


@pytest.mark.parametrize("product", [torch.mul, torch.matmul, in_place_product])
def test_a_programs_own_saved_tensor_hooks_unpack_once(product):
    def gradient(hooks):
        x, data = torch.ones(2, requires_grad=True), torch.tensor([[1, 1], [torch.nan] * 2])
        with hooks:
            loss = product(data, x)[0].sum()
        return torch.autograd.grad(refs.strong_zeros(loss), x)[0].tolist()

    assert gradient(torch.autograd.graph.save_on_cpu()) == [1, 1]
    stack = []
    popping = torch.autograd.graph.saved_tensors_hooks(stack.append, lambda _: stack.pop())
    assert (gradient(popping), stack) == ([1, 1], [])


def test_hooks_that_we_cannot_wrap_keep_their_nan_and_we_say_so():
    x, stack = leaf([1.0, 1.0]), []
    y = T([[1, 1], [nan, nan]]) @ x
    y.grad_fn._raw_saved_self.register_hooks(stack.append, lambda _: stack.pop())
    with pytest.warns(UserWarning, match="saved-tensor hooks hide") as caught:
        refs.strong_zeros(y[0]).backward()
    assert (x.grad.isnan().all(), len(caught)) == (True, 1)
