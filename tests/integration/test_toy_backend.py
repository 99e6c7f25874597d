import pytest
import torch
from edge_program import RefProgram, StockProgram, assert_same_results, values_and_gradients

from primrefs import refs


@pytest.fixture(scope="module")
def toy(example):
    return example("toy_backend.py")


def test_it_knows_exactly_the_primitives(toy):
    assert set(toy["KERNELS"]) == refs.PRIMITIVES


def test_it_trains_through_ops_that_it_has_no_kernel_for(toy):
    names = ["clamp", "pow_half", "logsumexp", "logcumsumexp", "log_softmax", "xlogy", "maximum"]
    program = torch.compile(StockProgram(), backend=toy["toy_backend"], fullgraph=True)
    results = values_and_gradients(program, names)
    for name, expected in values_and_gradients(RefProgram(refs.STABLE), names).items():
        assert_same_results(results[name], expected)


def test_it_refuses_any_other_op(toy):
    with pytest.raises(Exception, match=r"no kernel for aten\.sin"):
        torch.compile(lambda x: x.sin(), backend=toy["toy_backend"])(torch.ones(2))


def test_the_script_runs(example, capsys):
    example("toy_backend.py", "__main__")
    assert "[0.0000, 0.0000]" in capsys.readouterr().out
