"""What an op's spec must hold, and what its author is told."""

import dataclasses

import pytest
import torch
from support import inf, nan

from dev.pages import accuracy
from primrefs.opinfos import Pointwise
from primrefs.opinfos.edges import at
from primrefs.opinfos.ops import SPECS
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
def test_an_op_is_checked_on_each_kind_of_dtype_or_on_its_refusal(spec):
    covered = {*spec.dtypes, *(bad.dtype for bad in spec.bad_calls)}
    assert torch.int64 in covered or spec.through is not None


def test_a_row_of_an_edge_table_says_its_answers():
    edge = at([-inf, 0]).gives(0, 1, "So it is.", harms=(0,))
    assert edge.name == "the input is -inf or 0"
    assert edge.says == "The value is 0, and the gradient 1. So it is."
    assert edge.applies(torch.tensor([-inf, -0.0, 1, inf, nan])).tolist() == [1, 1, 0, 0, 0]
    (cure,) = {edge.cure for edge in SPECS["clamp_min"].edges if edge.harms != "value"}
    assert cure == 'call refs.clamp_min, or run the code under decomps.use(ops=["clamp"])'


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
