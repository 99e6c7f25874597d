"""`Op`: the functions that it makes, what attaches to it, and the primitives beneath it."""

import ast
from unittest import mock

import pytest
import torch
from support import ROOT, assert_same, leaf
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from dev.pages import stub
from primrefs import decomps, refs
from primrefs.decomps.compiled.traced_paths import Compiled
from primrefs.decomps.eager.closed_forms import EAGER
from primrefs.decomps.eager.overrides import eager_overrides
from primrefs.decomps.kernels.interface import FastPath, Result, fast_path
from primrefs.decomps.table.catalog import Overload
from primrefs.decomps.table.entries import Entry
from primrefs.decomps.table.tables import table_of
from primrefs.refs import prims
from primrefs.refs.core import Dims, Op, elementwise, quirk, rowwise, variant
from primrefs.refs.core.evaluators import Evaluator
from primrefs.refs.registry import FUNCTIONS, OPS

aten = torch.ops.aten


def test_the_stub_is_current():
    def definitions(text):
        module = ast.parse(text)
        names = [ast.literal_eval(n.value) for n in module.body if isinstance(n, ast.Assign)]
        return names, [ast.dump(n) for n in module.body if isinstance(n, ast.FunctionDef)]

    stored = (ROOT / "refs" / "__init__.pyi").read_text()
    assert definitions(stored) == definitions(stub.render()), "run `make docs`"


def test_no_two_functions_share_a_recompile_limit():
    assert len({function.__code__ for function in FUNCTIONS.values()}) == len(FUNCTIONS)


def test_a_wrong_argument_is_pythons_own_error():
    with pytest.raises(TypeError, match=r"clamp_min\(\) missing 1 required .* 'min'"):
        refs.clamp_min(torch.ones(1))


def test_a_quirk_a_variant_and_a_fast_path_each_take_their_calls():
    @elementwise(inplace=True)
    def scaled(input: Tensor, factor: float = 2.0) -> Tensor:
        return input * factor

    @variant(scaled, when=lambda call: call.dtype == torch.float64)
    def negated(input, factor):
        return -input

    @quirk(scaled)
    def whole_factors(call):
        call.arguments["factor"] = round(call.arguments["factor"])

    @fast_path(scaled)
    class Marked(FastPath):
        def traced(self, tuning, call, x, factor):
            return Result(x + 100, lambda upstream, x: [upstream * 7]) if factor == 3 else None

    function, in_place = scaled.functions
    x = leaf([1.0])
    assert [function(x, 3.2).item(), function(x.double()).item()] == [3, -1]
    assert in_place(torch.ones(1)).item() == 2
    with Compiled().active():
        assert [function(x, 3).item(), function(x, 4).item()] == [101, 4]
        assert torch.autograd.grad(function(x, 3), x)[0].item() == 7
    assert "scaled" not in OPS


@pytest.mark.parametrize("evaluator", [EAGER, Compiled()], ids=["eager", "compiled"])
def test_a_composed_op_inherits_the_fast_paths_of_its_parts(evaluator):
    @rowwise(reduces=True)
    def composed(input: Tensor, dim: Dims) -> Tensor:
        return OPS["logsumexp"](OPS["softplus"](input), dim)

    x, found = (torch.randn(3, 2000) * 9).requires_grad_(), []
    for block in (Evaluator().active(), evaluator.active()):
        with block, mock.patch.object(Op, "define", autospec=True, side_effect=Op.define) as define:
            result = composed.kernel(x, 1)
            found.append((result, *torch.autograd.grad(result.sum(), x)))
    torch.testing.assert_close(*found)
    # In a graph, softplus takes its value from its definition, and its gradient from its slope.
    parts = {call.args[0].name for call in define.call_args_list} - {"composed"}
    assert parts == (set() if evaluator is EAGER else {"softplus", "sigmoid"})


@pytest.mark.parametrize("suffices", [False, True])
def test_use_has_no_override_for_an_op_that_aten_gets_right(suffices):
    @elementwise(aten="abs", aten_suffices=suffices)
    def size(input: Tensor) -> Tensor:
        return prims.abs(input)

    overload = Overload(
        aten.abs.default, None, None, Entry("abs", size.aten, size.kernel, size, None)
    )
    assert bool(eager_overrides([overload], refs.STABLE)) != suffices


def test_an_entry_may_call_the_primitive_that_it_replaces():
    @elementwise()
    def guarded(input: Tensor) -> Tensor:
        return prims.sqrt(prims.where(input < 0, 0, input))

    entry = Entry("sqrt", ("sqrt",), guarded.kernel, guarded, None)
    table = table_of([Overload(aten.sqrt.default, None, None, entry)], refs.ATEN, Evaluator())
    graph = make_fx(lambda x: x.sqrt(), table)(torch.ones(2))
    assert [node.target for node in graph.graph.nodes].count(aten.sqrt.default) == 1
    assert_same(graph(torch.tensor([-1.0, 4.0])), [0, 2])


def test_a_table_lowers_the_primitive_beneath_a_ref():
    graph = make_fx(lambda x: refs.pow(x, x), decomps.table())(torch.ones(2))
    assert aten.pow.Tensor_Tensor not in [node.target for node in graph.graph.nodes]


def test_a_ref_inside_use_runs_once(monkeypatch):
    calls, run = [], OPS["pow"]._compute
    monkeypatch.setattr(OPS["pow"], "_compute", lambda *args: calls.append(1) or run(*args))
    with decomps.use():
        refs.pow(leaf([2.0]), leaf([0.3]))
    assert len(calls) <= 1
