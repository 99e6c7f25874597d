"""A fit on ONNX Runtime, and the examples of the other backends where those are installed."""

import importlib.util

import pytest
from support import ROOT

from primrefs.decomps import Profile
from primrefs.tools import check
from primrefs.tools.cli import main


def test_a_fit_mends_onnx_runtimes_logsigmoid(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    path = str(tmp_path / "profile.toml")
    options = ["--target", "onnxruntime", "--ops", "logsigmoid"]
    assert main(["fit", *options, "--out", path, "--max-slowdown", "inf"]) == 0
    assert "and 0 with the profile" in capsys.readouterr().out
    profile = Profile.load(path)
    assert profile.ops == ("logsigmoid",)
    assert not profile.log1p
    assert profile.float64


@pytest.mark.parametrize("package", ["openvino", "executorch", "iree"])
def test_an_example_runs_the_ordinary_samples(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    target = f"{ROOT}/examples/backends/on_{package}.py:target"
    assert check(target, ops="relu", dtypes="float32", regions="ordinary").passed
