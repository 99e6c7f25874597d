"""Each route to a compiler, on a share of the samples. `make check-routes` takes them all."""

import dataclasses
import functools

import pytest
from support import ROOT, each_spec, with_first_samples

from primrefs.refs.compat.probe import angle_sees_sign_of_zero
from primrefs.tools import check
from primrefs.tools.checking.reports.text import render

ROUTES = ROOT / "tests" / "routes"
FEW = ["ordinary", "ties", "special values"]

# The target, its preset, its known differences, and the regions that it gets a sample of.
BY_NAME = {
    "stable": (f"{ROUTES / 'backend.py'}:stable", "stable", None, FEW),
    "aten": (f"{ROUTES / 'backend.py'}:aten", "aten", None, ["special values"]),
    "export": ("export:primrefs", None, ROUTES / "export.toml", FEW),
    "onnxruntime": (
        "onnxruntime:primrefs",
        "stable",
        ROUTES / "onnxruntime.toml",
        ["special values"],
    ),
}

NOT_IN_ONNX = ("hypot",)
"""A graph keeps aten's kernel for these, and the exporter has no translation of it."""


@functools.cache
def _cached(method):
    return staticmethod(functools.cache(method))


@each_spec
@pytest.mark.parametrize("route", BY_NAME)
def test_an_op_passes(route, spec, monkeypatch):
    target, semantics, known, regions = BY_NAME[route]
    if route == "onnxruntime":
        pytest.importorskip("onnxruntime")
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        # Each export would parse all of torch's translations again.
        monkeypatch.setattr(ONNXRegistry, "from_torchlib", _cached(ONNXRegistry.from_torchlib))
    report = check(
        target,
        ops=[with_first_samples(spec)],
        dtypes=["float32"],
        regions=regions,
        semantics=semantics,
        known=known,
        require=[] if known else ["gradients"],
    )
    if route == "onnxruntime" and spec.name in NOT_IN_ONNX:
        assert [cell.status for cell in report.cells] == ["not covered"]
    elif route == "export" and spec.name == "angle" and angle_sees_sign_of_zero():
        # No table has an entry for it, so the program keeps aten's kernel, which gives pi.
        assert [finding.input for finding in report.findings] == ["angle(float32([-0.0]))"]
    else:
        # A known difference may seem stale for want of its sample.
        assert dataclasses.replace(report, stale=[]).passed, render(report)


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
