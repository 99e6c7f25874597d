"""ONNX Runtime as an outside backend, by `torch.onnx.export`."""

import pytest
import torch
import torch.nn.functional as F
from edge_program import (
    DEFAULT_CASES,
    INF,
    NAN,
    Function,
    RefProgram,
    StockProgram,
    assert_same,
    make_inputs,
)

from primrefs import decomps, refs

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")


def with_the_table_alone(model, *inputs):
    program = torch.export.export(model.eval(), inputs).run_decompositions(decomps.table())
    return torch.onnx.export(program, verbose=False)(*inputs)


@pytest.fixture(scope="module", params=[torch.float32, torch.float64], ids=str)
def translated(request, example):
    """The results of the whole edge program by the example's route, and the refs' own."""
    inputs = make_inputs(DEFAULT_CASES, dtype=request.param)
    program = example("onnx_export.py")["to_onnx"](StockProgram().eval(), (inputs,), refs.STABLE)
    return dict(zip(DEFAULT_CASES, program(inputs), strict=True)), RefProgram(refs.STABLE)(inputs)


@pytest.mark.parametrize("name", DEFAULT_CASES)
def test_special_values(translated, name):
    results, expected = translated
    assert_same(results[name], expected[name], signed_zeros=False)  # see negative_zero below


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


# name: function, input, right answer
MENDED = {
    "infinite_input": (lambda x: x.clamp_min(0), torch.tensor([INF]), [INF]),
    "nan_bound": (lambda x: x.clamp(NAN, 5), torch.tensor([1.0]), [NAN]),
    "logsigmoid_tail": (F.logsigmoid, torch.tensor([-100.0]), [-100]),
    "integer_power": (lambda x: x**39, torch.tensor([3]), [3**39]),
    "float64_isinf": (lambda x: torch.logaddexp(x, x), double(-1e300), [-1e300]),
}
STILL_WRONG = {
    "negative_zero": (F.relu, torch.tensor([-0.0]), [-0.0]),
    "small_log1p": (F.logsigmoid, torch.tensor([20.0]), [-2.0611536e-9]),
    "float64_constant": (lambda x: x.clamp_max(0.1), double(1), [0.1]),
}
CAUSES = {
    "negative_zero": "ONNX Runtime's Where turns a -0 from its first branch into +0",
    "small_log1p": "ONNX has no log1p, and the exporter writes log(1 + x)",
    "float64_constant": "the exporter passes a Python number through float32",
}
SPOTS = MENDED | STILL_WRONG


@pytest.fixture(scope="module")
def spots():
    model = Function(lambda xs: [f(x) for (f, _, _), x in zip(SPOTS.values(), xs, strict=True)])
    results = with_the_table_alone(model, [x for _, x, _ in SPOTS.values()])
    return dict(zip(SPOTS, results, strict=True))


@pytest.mark.parametrize(
    "name",
    [
        *MENDED,
        *(
            pytest.param(name, marks=pytest.mark.xfail(reason=cause, raises=AssertionError))
            for name, cause in CAUSES.items()
        ),
    ],
)
def test_with_the_table_alone(spots, name):
    _, x, answer = SPOTS[name]
    expected = torch.tensor(answer, dtype=x.dtype)
    if x.is_floating_point():
        assert_same(spots[name], expected)
    else:
        assert torch.equal(spots[name], expected)


def test_the_script_runs(example, capsys):
    example("onnx_export.py", "__main__")
    assert "[-1.0000e+02, -6.9315e-01, -2.0612e-09]" in capsys.readouterr().out
