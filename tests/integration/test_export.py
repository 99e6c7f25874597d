"""`run_decompositions` with our table."""

import pytest
import torch
from edge_program import (
    INF,
    ON_2_11,
    POW_SPECIALIZES,
    TABLE_CASES,
    Function,
    RefProgram,
    StockProgram,
    assert_safe_noise,
    assert_same,
    make_inputs,
    making_arguments,
    ops_in,
    our_ops_in,
)
from support import ALL_PRIMITIVES
from torch.export import Dim, export

from primrefs import decomps, refs

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")


def merged_table(semantics):
    table = torch.export.default_decompositions()
    table.update(decomps.table("all", semantics=semantics))
    return table


def assert_matches_the_refs(program, inputs, semantics):
    results = program.module()(inputs)
    for name, expected in RefProgram(semantics)(inputs).items():
        assert_same(results[name], expected)


def test_our_table_alone_leaves_only_primitives():
    inputs = make_inputs(TABLE_CASES)
    program = export(StockProgram(), (inputs,)).run_decompositions(decomps.table("all"))
    assert ops_in(program.graph_module) - making_arguments() <= ALL_PRIMITIVES
    assert_matches_the_refs(program, inputs, refs.ATEN)


def test_merged_with_torchs_table_and_with_dynamic_shapes():
    inputs = make_inputs(TABLE_CASES)
    dim = Dim.DYNAMIC(max=2000)
    shapes = {name: [[dim] * x.ndim for x in operands] for name, operands in inputs.items()}
    shapes["cross_entropy"][0][0] = None  # Its labels fix the number of rows.
    # Many points would take matrix products, in which an infinite one is NaN.
    shapes |= {name: [[Dim.DYNAMIC(max=32)] * 2] for name in ("cdist", "pdist")}
    program = export(StockProgram(), (inputs,), dynamic_shapes=(shapes,))
    program = program.run_decompositions(merged_table(refs.STABLE))
    assert not our_ops_in(program.graph_module)
    resized = {name: [torch.cat([x, x], -1)[1:] for x in xs] for name, xs in inputs.items()}
    resized["cross_entropy"] = [torch.cat(inputs["cross_entropy"] * 2, -1)]
    for operands in (inputs, resized):
        assert_matches_the_refs(program, operands, refs.STABLE)


def exported(function):
    example = torch.tensor([1.0, -2, 3])
    program = export(Function(function), (example,), dynamic_shapes=([Dim.DYNAMIC],))
    program = program.run_decompositions(decomps.table())
    assert not our_ops_in(program.graph_module)
    return program.module()


def assert_follows_eager(program, function):
    for values in ([2.5, 7, -1, 0.5], [-1.0] * 5, [3.0, -1]):
        x = torch.tensor(values)
        torch.testing.assert_close(program(x), function(x), equal_nan=True)


def test_data_dependent_sizes_down_to_none():
    def function(x):
        kept = x[x > 0]
        return (
            refs.logsumexp(kept, 0),
            kept.softmax(0),
            refs.log_softmax(kept, 0),
            kept.clamp(1, 2) ** 1.3,
        )

    assert_follows_eager(exported(function), function)


@pytest.mark.xfail(ON_2_11, reason="torch's shape function asserts that the row is not empty.")
def test_torchs_log_softmax_at_a_data_dependent_size():
    def function(x):
        return x[x > 0].log_softmax(0)

    assert_follows_eager(exported(function), function)


def test_a_scan_of_data_dependent_length():
    def function(x):
        kept = x[x > 0]
        torch._check(kept.shape[0] <= 8)
        return kept.logcumsumexp(0)

    assert_follows_eager(exported(function), function)


def powers_of_the_size(x):
    size = x.shape[0]
    return x**size, x.abs() ** (1 / size), x.long() ** size


def powers_of_an_element(x):
    return x.abs() ** x[0].item(), x[0].item() ** x


def test_registering_replaces_torchs_shape_functions():
    def function(x):
        kept, powers = x[x > 0], (*powers_of_the_size(x), *powers_of_an_element(x))
        return kept.logsumexp(0), kept.log_softmax(0), *powers

    with decomps.register(["logsumexp", "log_softmax", "pow"]):
        program = exported(function)
    assert_follows_eager(program, function)


def test_symbolic_bounds():
    def function(x):
        return x.clamp(max=x.shape[0]), x.clamp(min=x[0].item())

    assert_follows_eager(exported(function), function)


@POW_SPECIALIZES
@pytest.mark.parametrize("function", [powers_of_the_size, powers_of_an_element])
def test_symbolic_bases_and_exponents(function):
    assert_follows_eager(exported(function), function)


def test_noise_is_ours():
    def draw(x):
        program = export(Function(lambda y: y.clone().exponential_(1e6)), (x,))
        return program.run_decompositions(decomps.table()).module()(x)

    assert_safe_noise(draw)


@pytest.mark.parametrize("strict", [False, True])
def test_a_ref_keeps_its_gradient_through_export(strict):
    x = torch.full((2,), -INF, requires_grad=True)
    program = export(Function(lambda y: refs.logsumexp(y, 0)), (x,), strict=strict)
    program.run_decompositions().module()(x).backward()
    assert x.grad.tolist() == [0, 0]
