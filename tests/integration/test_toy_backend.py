import pytest
import torch
from edge_program import RefProgram, StockProgram, assert_same_results, values_and_gradients
from support import ALL_PRIMITIVES

from primrefs import refs


@pytest.fixture(scope="module")
def toy(example):
    return example("toy_backend.py")


def test_it_knows_exactly_the_primitives(toy):
    assert set(toy["KERNELS"]) == ALL_PRIMITIVES


def test_it_trains_through_ops_that_it_has_no_kernel_for(toy):
    names = ["clamp", "pow_half", "logsumexp", "logcumsumexp", "log_softmax", "xlogy", "maximum"]
    program = torch.compile(StockProgram(), backend=toy["toy_backend"], fullgraph=True)
    results = values_and_gradients(program, names)
    for name, expected in values_and_gradients(RefProgram(refs.STABLE), names).items():
        assert_same_results(results[name], expected)


def test_it_trains_through_attention(toy):
    def attend(x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)

    x, upstream = torch.randn(2, 1, 2, 16, 4)
    mask, results = torch.rand(16, 16) < 0.5, []
    for run in (attend, torch.compile(attend, backend=toy["toy_backend"], fullgraph=True)):
        y = run(x.requires_grad_(), mask)
        results.append((y, *torch.autograd.grad(y, x, upstream)))
    torch.testing.assert_close(*results)


def test_it_refuses_any_other_op(toy):
    with pytest.raises(Exception, match=r"no kernel for aten\.sin"):
        torch.compile(lambda x: x.sin(), backend=toy["toy_backend"])(torch.ones(2))


def test_the_script_runs(example, capsys):
    example("toy_backend.py", "__main__")
    assert "[0.0000, 0.0000]" in capsys.readouterr().out
