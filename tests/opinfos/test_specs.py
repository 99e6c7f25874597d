"""What an op's spec must hold, and what its author is told."""

import dataclasses

import pytest
import torch

from dev.pages import accuracy
from primrefs.opinfos import Pointwise
from primrefs.opinfos.ops import SPECS
from primrefs.refs.registry import OPS
from primrefs.tools import check
from primrefs.tools.checking.reports.text import render

WITH_PARAMETERS = [s for s in SPECS.values() if getattr(s.oracle, "defaults", None)]


@pytest.mark.parametrize("spec", WITH_PARAMETERS, ids=lambda spec: spec.name)
def test_the_samples_vary_each_parameter(spec):
    calls = [call.args for _, call in spec.calls("cpu", torch.float32)]
    for place, default in enumerate(spec.oracle.defaults, len(spec.oracle.operand_names)):
        varies = any(args[place : place + 1] not in ((), (None,), (default,)) for args in calls)
        assert varies, f"no sample varies argument {place}: yield some from `more=`"


@pytest.mark.parametrize("spec", SPECS.values(), ids=lambda spec: spec.name)
def test_an_op_that_takes_integers_is_checked_on_them(spec):
    signature = OPS[spec.name].signature
    takes_integers = signature.integers_to_float or torch.int64 in signature.dtypes
    assert takes_integers == (torch.int64 in spec.dtypes), "the definition and `dtypes=` disagree"


def test_a_parameter_of_none_is_refused_by_name():
    with pytest.raises(TypeError, match="default of eps is None"):
        Pointwise(lambda x, eps=None: x)


@pytest.mark.parametrize(("change", "blamed"), [({"known": ()}, True), ({"op": torch.tanh}, False)])
def test_a_finding_says_when_aten_is_at_fault(change, blamed):
    spec = dataclasses.replace(SPECS["sigmoid"], **change)
    report = check(ops=[spec], dtypes="float32", regions="whole range", semantics="stable")
    assert not report.passed
    assert ("KnownDifference" in render(report)) == blamed


def test_the_accuracy_page_gets_each_ops_errors_and_shares():
    report = check(ops="relu", dtypes="float32", regions="ordinary", semantics="stable")
    assert "relu" not in accuracy.unheld(report)
    cell = dataclasses.replace(
        report.cells[0],
        worst_ulp={"value": 0.5, "gradient": 1, "tangent": 2, "second": 3},
        passes={
            "value: held to the exact answer": 3,
            "value: the oracle silent": 1,
            "value: a derivative at a NaN value": 6,
        },
    )
    report = dataclasses.replace(report, cells=[cell])
    assert "| 0.5 | 2 | 3 |" in accuracy.errors(report)
    assert "| 25.0% |" in accuracy.unheld(report)
