"""A fit on ONNX Runtime, and the examples of the other backends where those are installed."""

import importlib.util
import itertools
from unittest.mock import ANY, Mock

import pytest
import torch
from support import ROOT

from primrefs.decomps import Profile
from primrefs.tools import check
from primrefs.tools.checking.targets.loading import load_target
from primrefs.tools.cli import main


def test_a_fit_fixes_onnx_runtimes_logsigmoid(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    path = str(tmp_path / "profile.toml")
    options = ["--target", "onnxruntime", "--ops", "logsigmoid"]
    assert main(["fit", *options, "--out", path, "--max-slowdown", "inf"]) == 0
    assert "and 0 with the profile" in capsys.readouterr().out
    profile = Profile.load(path)
    assert profile.ops == ("logsigmoid",)
    assert not profile.log1p
    assert profile.float64


def test_onnx_runtime_runs_on_the_cpu_whatever_else_it_has(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    session = Mock(wraps=onnxruntime.InferenceSession)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    x = torch.tensor([-1.0, 2.0])
    assert load_target("onnxruntime").wrap(lambda x: x.relu(), [x], "aten")(x).tolist() == [0, 2]
    session.assert_called_once_with(ANY, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("package", "dtype"),
    [
        *itertools.product(["openvino", "executorch", "iree"], ["float32", "bfloat16"]),
        ("iree", "float64"),
    ],
)
def test_an_example_runs_the_ordinary_samples(package, dtype):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    target = f"{ROOT}/examples/backends/on_{package}.py:target"
    report = check(target, ops="relu", dtypes=dtype, regions="ordinary")
    assert report.passed, str(report)
