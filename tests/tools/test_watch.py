"""What `tools.watch` reports, and what it leaves alone."""

import dataclasses
import inspect
import itertools
import json
import runpy
import threading

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, inf, leaf, nan
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from watch_support import each_cured_edge, example, met, watched

from primrefs import decomps, refs
from primrefs.opinfos.ops import SPECS
from primrefs.tools import watch

TIE, EMPTY = "the input is on its bound", "the row is all -inf"
ROOT_OF_ZERO = "the base is 0 and the exponent between 0 and 1"


@each_cured_edge
def test_an_edge_is_found_in_torch_and_not_in_its_cures(spec, edge, device):
    args = example(edge, range(3), device)
    assert met(spec.torch_op, *args) == [(spec.name, edge.name)]
    assert met(spec.op, *args) == []
    with decomps.use(ops=[spec.name]):
        assert met(spec.torch_op, *args) == []


@each_cured_edge
def test_a_gradient_edge_counts_only_where_that_gradient_is_tracked(spec, edge):
    for position, x in enumerate(edge.example):
        if isinstance(x, list):
            harmed = edge.harms == "value" or position in edge.harms
            assert bool(met(spec.torch_op, *example(edge, [position]))) == harmed
    for mode in (torch.no_grad, torch.inference_mode):
        args = example(edge, range(3))
        assert bool(met(mode()(spec.torch_op), *args)) == (edge.harms == "value")


@pytest.mark.parametrize("name", [name for name, spec in SPECS.items() if spec.harmless])
def test_a_call_that_is_called_harmless_meets_no_edge(name):
    spec = SPECS[name]
    values = [-inf, -2, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 2, 3, inf, nan]
    x = torch.tensor(values)
    harmless = [y for y in values if spec.harmless(x, y)]
    assert harmless
    for y, edge in itertools.product(harmless, spec.edges):
        if edge.cure and (edge.harms == "value" or 0 in edge.harms):
            assert not edge.applies(x, torch.tensor(float(y))).any(), (y, edge.name)


def test_a_new_cure_in_the_edge_data_is_watched_for(monkeypatch):
    corner = leaf([0.5, 2.0, 3.0])
    assert met(F.hardtanh, corner, -1, 2) == []
    spec = SPECS["hardtanh"]
    edges = [spec.edges[0], dataclasses.replace(spec.edges[1], cure="move it", harms=(0,))]
    monkeypatch.setitem(SPECS, "hardtanh", dataclasses.replace(spec, edges=edges))
    (finding,) = watched(F.hardtanh, corner, -1, 2).findings
    assert (finding.op, finding.elements, finding.cure) == ("hardtanh", 1, "move it")


def blocked(x):
    return x - inf


SPELLINGS = [
    ("clamp", TIE, lambda x: x.clamp(min=0)),
    ("clamp", TIE, lambda x: torch.clip(x, max=torch.zeros(()))),
    ("clamp", TIE, lambda x: (x + 0.1).clamp_(0.1, 5)),
    ("clamp", TIE, lambda x: (x.half() + 0.1).clamp(0.1, 5)),
    ("clamp_min", TIE, lambda x: F.margin_ranking_loss(x, x.detach(), torch.ones_like(x))),
    ("clamp_max", TIE, lambda x: torch.ops.aten.clamp_max(x, 0)),
    ("pow", ROOT_OF_ZERO, lambda x: x**0.5),
    ("pow", ROOT_OF_ZERO, lambda x: x.clone().pow_(torch.tensor(0.3))),
    ("pow", ROOT_OF_ZERO, lambda x: torch.float_power(x, 0.5)),
    ("pow", ROOT_OF_ZERO, lambda x: nn.LPPool1d(2, 2)(x)),
    ("pow", "the base is negative and the exponent whole", lambda x: (-2) ** x),
    ("xlogy", "x is 0 and y is 0", lambda x: torch.special.xlogy(0, x)),
    ("xlogy", "x is 0 and y is 0", lambda x: F.kl_div(x + 1, x, reduction="sum")),
    ("logsumexp", EMPTY, lambda x: torch.special.logsumexp(blocked(x), (0, 1))),
    ("logsumexp", EMPTY, lambda x: blocked(x)[0, 0].logsumexp(0)),
    ("logcumsumexp", EMPTY, lambda x: F.pad(x, (1, 0), value=-inf).logcumsumexp(1)),
    ("softmax", EMPTY, lambda x: nn.Softmax(0)(blocked(x))),
    ("softmax", EMPTY, lambda x: F.softmin(x + inf, -1, dtype=torch.float64)),
    ("softmax", EMPTY, lambda x: torch.softmax(blocked(x).detach(), 1, out=torch.empty(2, 2))),
    ("log_softmax", EMPTY, lambda x: F.cross_entropy(blocked(x), torch.tensor([0, 1]))),
    ("log_softmax", "the row holds +inf", lambda x: nn.LogSoftmax(1)((x + 1e5).half())),
    ("softmax", EMPTY, lambda x: nn.MultiheadAttention(2, 1)(x, x, x, attn_mask=x == 0)),
    ("clamp", TIE, lambda x: torch.func.grad(lambda y: y.clamp(0, 1).sum())(x.detach())),
    ("clamp", TIE, lambda x: torch.vmap(torch.func.grad(lambda y: y.clamp(0, 1)))(x.detach()[0])),
    ("pow", ROOT_OF_ZERO, lambda x: torch.func.hessian(torch.pow)(x[0, 0].detach(), 0.5)),
    ("pow", ROOT_OF_ZERO, lambda x: torch.func.jvp(lambda y: y**0.5, (x,), (x + 1,))),
    ("pow", ROOT_OF_ZERO, lambda x: eval("x ** 0.5", {"x": x})),
    ("softmax", EMPTY, lambda x: torch.vmap(lambda y: y.softmax(0))(blocked(x))),
]


@pytest.mark.parametrize(("op", "edge", "call"), SPELLINGS)
def test_every_spelling_is_charged_once_to_the_users_line(op, edge, call):
    report = watched(call, torch.zeros(2, 2, requires_grad=True))
    assert report.not_watched == []
    assert [(f.op, f.edge, f.file, f.line, f.calls) for f in report.findings] == [
        (op, edge, __file__, call.__code__.co_firstlineno, 1)
    ]


def test_forward_mode_tracks_a_gradient_too():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.zeros(2), torch.ones(2))
        assert met(torch.clamp, dual, 0, 1) == [("clamp", TIE)]
        assert met(torch.clamp, torch.zeros(2), 0, 1) == []


def test_calls_and_elements_are_counted_where_the_edge_was_met():
    x = leaf([[0, 0.5, 1], [0.2, 0.5, 1]])
    rows = torch.tensor([[-inf, 0, -inf], [-inf, -inf, -inf]])
    with watch() as report:
        for shift in (0, 0.01, 0):
            (x + shift).clamp(0, 1)
        rows.softmax(0)
        x[0, :1].clamp_min(torch.zeros(4, 5))
    assert [(f.op, f.calls, f.elements) for f in report.findings] == [
        ("clamp", 2, 6),
        ("softmax", 1, 4),
        ("clamp_min", 1, 20),
    ]
    assert report.calls == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_offset_is_reported_where_torchs_gradient_is_wrong(dtype):
    lowest = torch.finfo(dtype).min
    for row in [[lowest, lowest], [1e17] * 3, [1e17, 0], [lowest], [lowest, 1, 2], [900, 900]]:
        x = leaf(row, dtype=dtype)
        (gradient,) = torch.autograd.grad(x.logsumexp(0), x)
        assert bool(met(x.logsumexp, 0)) == (abs(gradient.sum().item() - 1) > 0.01), row


@pytest.mark.parametrize(
    ("x", "bounds", "wraps"),
    [
        (torch.tensor([0, 9], dtype=torch.uint8), (-1, None), True),
        (torch.tensor(9, dtype=torch.uint8), (-1, None), True),
        (torch.tensor([0, 9], dtype=torch.int8), (None, torch.tensor(200)), True),
        (torch.tensor([0, 9], dtype=torch.uint8), (0, 255), False),
        (torch.tensor([0, 9], dtype=torch.uint8), (-1, 20.5), False),
        (torch.tensor(9, dtype=torch.uint8), (torch.tensor(-1), None), False),
        (torch.tensor([0, 9], dtype=torch.uint8), (torch.tensor([-1]), None), False),
    ],
)
def test_an_integer_bound_is_reported_where_it_wraps(x, bounds, wraps):
    # torch 2.16 ignores a number that limits nothing. The line still depends on the release.
    ignored = bounds == (-1, None) and torch.__version__ >= "2.16.0a0"
    assert torch.equal(x.clamp(*bounds), refs.clamp(x, *bounds)) == (ignored or not wraps)
    assert bool(met(x.clamp, *bounds)) == wraps


def test_empty_and_complex_operands_meet_nothing():
    assert met(torch.zeros(3, 0, requires_grad=True).logsumexp, 1) == []
    assert met(torch.zeros(0, 3, requires_grad=True).logcumsumexp, 1) == []
    assert met(torch.zeros(0, requires_grad=True).clamp, torch.zeros(()), None) == []
    assert met(torch.ones(2, dtype=torch.complex64, requires_grad=True).pow, 0.5) == []


def test_torchs_own_formulas_are_not_blamed():
    x = leaf([0, 1])
    # The backward formula takes x ** 0.5 and then x ** -0.5, with x tracked.
    with watch() as report:
        (slope,) = torch.autograd.grad((x**1.5).sum(), x, create_graph=True)
        torch.autograd.grad(slope.sum(), x, create_graph=True)
    assert (report.findings, report.calls) == ([], 1)


def test_an_optimizer_is_not_blamed_but_its_closure_is():
    def step():
        y = leaf([0, 1])
        y.grad = torch.ones(2)
        torch.optim.Adafactor([y]).step()  # It clamps and squares.
        torch.optim.SGD([y], lr=1).step(lambda: (y * 0).clamp(0, 1))

    report = watched(step)
    assert [(f.op, "lambda" in f.source) for f in report.findings] == [("clamp", True)]
    assert report.calls == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_call_counts_once(reentrant):
    def block(x):
        return x.clamp(0, 1).sin()

    with watch() as report:
        checkpoint(block, leaf([0, 2]), use_reentrant=reentrant).sum().backward()
    assert [(f.source, f.calls) for f in report.findings] == [("return x.clamp(0, 1).sin()", 1)]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_fused_attention_is_not_blamed_for_a_row_that_it_mends(mode):
    x, mask = torch.ones(2, 3), torch.tensor([[True, True], [False, False]])
    with mode(), watch() as report:
        result = F.scaled_dot_product_attention(x, x, x, mask)
    assert result.tolist() == [[1, 1, 1], [0, 0, 0]]
    assert report.findings == []


def test_use_cures_only_its_own_ops_and_only_within_its_block():
    x = leaf([0, 1])
    with watch() as report:
        with decomps.use(ops=["clamp"]):
            (gradient,) = torch.autograd.grad(x.clamp(0, 1).sum(), x)
            x**0.5
        x.clamp_max(1)
    assert gradient.tolist() == [1, 1]
    assert [f.op for f in report.findings] == ["pow", "clamp_max"]


def test_threads_are_watched_and_lose_no_count():
    def work():
        for _ in range(50):
            leaf([0, 2]).clamp(0, 1)

    with watch() as report:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [(f.calls, f.elements) for f in report.findings] == [(200, 200)]


def test_watches_nest_and_end_with_their_blocks():
    x = leaf([0])
    with watch() as outer:
        with watch() as inner:
            x.clamp_min(0)
        x.clamp_max(0)
    x.clamp(0, 1)
    assert [f.op for f in inner.findings] == ["clamp_min"]
    assert [f.op for f in outer.findings] == ["clamp_min", "clamp_max"]


def test_the_report_comes_after_an_exception_with_live_answers(capsys):
    line = inspect.currentframe().f_lineno + 3

    def crash():
        leaf([-inf]).logsumexp(0)
        raise KeyboardInterrupt

    # None of these modes may reach the examples that the report runs.
    with torch.autograd.set_detect_anomaly(True), decomps.use(ops=["pow"]):
        with pytest.raises(KeyboardInterrupt), watch() as report:
            crash()
        assert torch.is_anomaly_enabled()
    out, err = capsys.readouterr()
    assert out == ""
    assert f"{__file__}:{line}: logsumexp: {EMPTY}\n    leaf([-inf]).logsumexp(0)\n" in err
    assert "1 element in 1 call" in err
    assert "call refs.logsumexp" in err
    (finding,) = json.loads(report.to_json())["findings"]
    assert finding["torch"] == {"value": "-inf", "gradient": "[nan, nan]"}
    assert finding["stable"] == {"value": "-inf", "gradient": "[0.0, 0.0]"}


@pytest.mark.parametrize(
    ("name", "guilty", "cured"),
    [
        (
            "ctc_log_space.py",
            ["alpha = logsumexp(arrivals, 0) + emission"],
            lambda e: e["ctc_loss"](leaf([[0, 1, 2]] * 5), torch.tensor([1, 2]), refs.logsumexp),
        ),
        ("clamped_states.py", ["activity = clamp(states, 0, 1)"], lambda e: e["relax"](refs.clamp)),
        (
            "masked_rows.py",
            ["weights = softmax(query * tokens + padding, -1)", "total = entr(policy).sum()"],
            lambda e: (e["attention"](refs.softmax), e["entropy"](refs.entr)),
        ),
    ],
)
def test_an_example_is_guilty_until_it_is_cured(name, guilty, cured):
    path = str(ROOT / "examples" / name)
    program = runpy.run_path(path)
    findings = watched(program["main"]).findings
    assert [(f.file, f.source) for f in findings] == [(path, source) for source in guilty]
    assert met(cured, program) == []
    with decomps.use(ops=[f.op for f in findings]):
        assert met(program["main"]) == []


def test_a_subclass_with_its_own_kernels_is_named_as_not_watched():
    x = TwoTensor(torch.zeros(2), torch.zeros(2)).requires_grad_()
    report = watched(torch.clamp, x, 0, 1)
    assert [gap.what for gap in report.not_watched] == ["clamp on a TwoTensor"]


@pytest.fixture
def dynamo():
    from torch._dynamo.utils import counters

    counters.clear()
    yield
    counters.clear()
    torch.compiler.reset()


@pytest.mark.usefixtures("dynamo")
def test_a_compiled_region_runs_and_is_named_as_not_watched():
    compiled = torch.compile(lambda x: x.clamp(0, 1) * 2, backend="aot_eager", fullgraph=True)
    x = leaf([0, 0.5])
    with watch() as report:
        y = compiled(x)
        x**0.5
    assert y.tolist() == [0, 1]
    assert "Compiled" in y.grad_fn.name()
    assert [f.op for f in report.findings] == ["pow"]
    assert [(gap.what, gap.file) for gap in report.not_watched] == [
        ("compiled or exported code", __file__)
    ]
    assert "not watched: code that was compiled before" in str(watched(compiled, x))
