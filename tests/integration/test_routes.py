"""The samples of a few ops by each route to a compiler. `make check-routes` takes them all."""

import pytest
from support import ROOT

from primrefs.tools import check
from primrefs.tools.checking.reports.text import render

ROUTES = ROOT / "tests" / "routes"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "semantics", "ops"),
    [
        (f"{ROUTES / 'backend.py'}:aten", "aten", ["clamp_min", "softmax"]),
        (f"{ROUTES / 'backend.py'}:stable", "stable", ["clamp_min", "logsumexp"]),
        ("compile:primrefs", "stable", ["relu"]),
        ("export:primrefs", "stable", ["logsumexp", "xlogy"]),
        ("onnxruntime:primrefs", "stable", ["relu", "logsumexp"]),
    ],
    ids=["backend, aten", "backend, stable", "inductor", "export", "onnxruntime"],
)
def test_the_samples_pass(target, semantics, ops):
    known = None
    if target.startswith("onnx"):
        pytest.importorskip("onnxruntime")
        known = ROUTES / "onnxruntime.toml"
    require = ["coverage"] + ["gradients"] * (not target.startswith(("export", "onnx")))
    report = check(
        target, ops=ops, dtypes=["float32"], semantics=semantics, known=known, require=require
    )
    assert report.passed, render(report)
