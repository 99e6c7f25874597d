"""`decomps.register()` changes torch's global table, and gives it back exactly."""

import pytest
import torch
from support import inf, run_python
from torch._decomp import decomposition_table, get_decompositions
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from primrefs import decomps

aten = torch.ops.aten


def is_ours(op):
    return op in decomposition_table and decomposition_table[op].__module__.startswith("primrefs")


@pytest.fixture(autouse=True)
def _torch_is_restored():
    decomps.register([]).remove()  # torch fills the table further as its modules load
    before = list(decomposition_table.items())
    yield
    assert list(decomposition_table.items()) == before


def test_consumers_see_it():
    with decomps.register():
        assert is_ours(aten.clip.default)
        assert get_decompositions([aten.pow])[aten.pow.Scalar].__module__.startswith("primrefs")
        table = torch.export.default_decompositions()
        assert table[aten.logsumexp.default] is decomposition_table[aten.logsumexp.default]
    assert not is_ours(aten.clip.default)


def test_it_nests_and_survives_an_exception():
    with decomps.register(["clamp"]):
        outer = decomposition_table[aten.clamp.default]
        with pytest.raises(ZeroDivisionError), decomps.register():
            _ = 1 / 0
        assert decomposition_table[aten.clamp.default] is outer
        assert not is_ours(aten.pow.Scalar)


def test_removal_in_any_order_and_twice():
    first, second = decomps.register(["pow", "clamp"]), decomps.register(["pow"])
    first.remove()
    first.remove()
    assert is_ours(aten.pow.Scalar)
    assert not is_ours(aten.clamp.default)
    second.remove()


def test_a_bad_name_registers_nothing():
    with pytest.raises(ValueError, match="choose from"):
        decomps.register(["pow", "nope"])
    assert not is_ours(aten.pow.Scalar)


def test_fake_tensors_forget_it():
    with decomps.register(), FakeTensorMode():
        torch.empty(3, 4).logsumexp(0)
        assert FakeTensorMode.cache_info().size > 0
    assert FakeTensorMode.cache_info().size == 0


def test_symbolic_shapes_keep_atens_strides():
    x, y = torch.rand(4, 3, 2).permute(2, 1, 0), torch.rand(2, 3, 4)

    def function(x, y):
        return (
            x.clamp(y, y),
            y**x,
            2**x,
            x.logsumexp(1),
            x.softmax(1),
            x.xlogy(y),
            x.logcumsumexp(0),
        )

    with decomps.register():
        graph = make_fx(function, tracing_mode="symbolic")(x, y).graph
    traced = [node.meta["val"] for node in graph.output_node().args[0]]
    assert [tuple(map(int, t.stride())) for t in traced] == [t.stride() for t in function(x, y)]


def test_it_lets_a_data_dependent_row_export():
    class Positive(torch.nn.Module):
        def forward(self, x):
            return x[x > 0].logsumexp(0)

    with decomps.register():
        program = torch.export.export(Positive(), (torch.randn(5),))
        module = program.run_decompositions(decomps.table()).module()
    assert module(-torch.ones(5)) == -inf
    torch.testing.assert_close(module(torch.ones(5)), torch.ones(5).logsumexp(0))


def test_modules_first_imported_meanwhile_keep_torchs_entries():
    script = """
from primrefs import decomps
with decomps.register():
    from torch._inductor.decomposition import select_decomp_table
    select_decomp_table()
kept = [op for op, f in select_decomp_table().items() if "primrefs" in getattr(f, "__module__", "")]
assert not kept, kept
"""
    finished = run_python("-c", script)
    assert finished.returncode == 0, finished.stderr
