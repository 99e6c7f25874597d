"""The checker catches faults, reproduces them, and raises no false alarm."""

import inspect

import pytest
import torch
from planted_faults import FAULTS
from support import has_entry
from torch.utils._pytree import tree_map

from dev.pages.scoreboard import reproduces
from primrefs import decomps, refs
from primrefs.opinfos.ops import SPECS
from primrefs.refs.ops import clamp as clamps
from primrefs.refs.ops import logsum as logsums
from primrefs.refs.ops import shifting
from primrefs.tools import check
from primrefs.tools.checking.op_check import OpCheck
from primrefs.tools.checking.reports.text import render

aten = torch.ops.aten


def each(specs):
    return pytest.mark.parametrize("spec", list(specs), ids=lambda spec: spec.name)


@pytest.fixture(scope="module", autouse=True)
def _samples_prepared_once():
    """Many targets here meet the same samples, whose exact answers are slow."""
    prepare, prepared = OpCheck.samples, {}

    def samples(self, dtype):
        key = self.spec, self.plan.device, self.plan.seed, tuple(self.plan.regions), dtype
        if key not in prepared:
            prepared[key] = prepare(self, dtype)
        return prepared[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpCheck, "samples", samples)
        yield


def assert_reproduces(finding, **names):
    assert reproduces(finding, names), finding.reproducer


def kernels(spec):
    packet = getattr(aten, spec.aten_name or spec.name)
    return {getattr(packet, name): getattr(packet, name) for name in packet.overloads()}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=list(FAULTS))
def test_a_fault_is_caught_and_reproduced(fault):
    report = check(fault.table(), ops=[fault.op], dtypes=[fault.dtype])
    findings = [finding for finding in report.failures if finding.kind == fault.kind]
    assert findings, render(report)
    for finding in findings:
        assert_reproduces(finding, table=fault.table())
        # The same lines pass once the fault is mended.
        if finding.judge == "aten":
            exec(finding.reproducer, {"table": {op: op for op in fault.table()}})


ONE_OF_EACH_SIGNATURE = (
    *("sigmoid", "pow", "clamp", "softmax", "logsumexp", "logcumsumexp", "vector_norm"),
    *("kl_div", "cross_entropy"),
)


UNSOUND_IN_FLOAT64 = {
    # Its gradient is `exp(-(result + x * x / 2))`, whose terms cancel beyond 1e8.
    "log_ndtr": {"near overflow", "whole range", "large offsets"},
    # It rounds `pi * x`, so at 1e17 the sign of its gradient is chance.
    "sinc": {"whole range"},
}
"""The regions in which aten's gradient is wrong in float64 too, and an alarm is due."""


def test_there_are_many():
    assert len(FAULTS) >= 30


@each(spec for spec in SPECS.values() if hasattr(aten, spec.aten_name or spec.name))
def test_sound_targets_raise_no_alarm(spec, shared_oracle):
    in_float64 = {
        overload: lambda *args, op=overload, **kwargs: (
            op(*args, **kwargs) if kwargs or _is_special(op, args) else _widened(op, args)
        )
        for overload in kernels(spec)
    }
    dtypes = ["int32", "bfloat16", "float32", "complex64"]
    targets = [kernels(spec), in_float64]
    # These two give the answers of the first, by machinery that depends on the signature alone.
    if spec.name in ONE_OF_EACH_SIGNATURE:
        targets += ["aten", lambda function, inputs: function]
    for target in targets:
        report = check(target, ops=[spec.name], dtypes=dtypes)
        if target is in_float64 and (regions := UNSOUND_IN_FLOAT64.get(spec.name)):
            found = {(finding.kind, finding.region) for finding in report.findings}
            assert found == {("gradient", region) for region in regions}, render(report)
        else:
            assert report.passed, render(report)


def _is_special(op, args):
    """Whether float64 would change more than the roundings: promotion, or the dtype's limits."""
    tensors = [x for x in args if torch.is_tensor(x)]
    plain = all(x.dtype == torch.float32 and x.is_contiguous() for x in tensors)
    if "logit" in str(op) and (args[0].reciprocal() == -torch.inf).any():
        return True  # The slope at -0 is -inf in aten's vector loop, whose length is the dtype's.
    return not plain or len(tensors) < len(args) or "nan_to_num" in str(op)


def _widened(op, args):
    return tree_map(torch.Tensor.float, op(*(x.double() for x in args)))


@each(filter(has_entry, SPECS.values()))
def test_our_aten_table_passes_as_an_outside_target(spec, shared_oracle):
    # The lowered pow promises its gradient at ordinary points only.
    target = (
        decomps.table([spec.name])
        if spec.name != "pow"
        else dict.fromkeys(kernels(spec), lambda x, y: refs.pow(x, y, semantics=refs.ATEN))
    )
    report = check(target, ops=[spec.name], dtypes=["float16", "float32"])
    assert not report.failures, render(report)
    assert report.checked


def mutate(monkeypatch, module, function, old, new):
    """Replace a piece of a ref's source, as a careless edit would."""
    source = inspect.getsource(function)
    assert old in source
    source = source[source.index("def ") :].replace(old, new)
    scope = {}
    exec(source, vars(module), scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


@pytest.mark.parametrize("kept", ["isnan(input)", "isnan(min)"])
def test_removing_a_nan_test_from_the_clamps_fails_the_check(monkeypatch, kept):
    mutate(
        monkeypatch, clamps, clamps.clamp_min.definition, "any_of(isnan(input), isnan(min))", kept
    )
    report = check(ops=["clamp_min"], dtypes=["float32"])
    assert {finding.kind for finding in report.failures} & {"nan-inf", "gradient"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("where(maximum == -inf, -inf, maximum)", "maximum"),
        ("isfinite(maximum)", "maximum < inf"),
    ],
)
def test_removing_a_guard_from_logsumexp_fails_the_check(monkeypatch, old, new):
    mutate(monkeypatch, logsums, logsums.logsumexp.definition, old, new)
    report = check(ops=["logsumexp"], dtypes=["float32"])
    assert "special values" in {finding.region for finding in report.failures}
    for finding in report.failures:
        assert_reproduces(finding)


def test_derivatives_that_cancel_in_the_tails_fail_the_check(monkeypatch):
    mutate(monkeypatch, shifting, shifting.shift_by_maximum, "< 1.5", "< 0")
    report = check(ops=["softmax"], dtypes=["float32"], semantics="stable")
    assert {"forward-mode", "second-order"} <= {finding.kind for finding in report.failures}
    for finding in report.failures:
        assert_reproduces(finding)


def test_a_finding_is_shrunk_to_its_one_point():
    fault = FAULTS["relu flushes subnormals"]
    report = check(fault.table(), ops=["relu"], dtypes=["float32", "float64"])
    (finding,) = (f for f in report.findings if f.region == "subnormals")
    assert (finding.dtypes, finding.samples) == (["float32", "float64"], 2)
    assert finding.input.count(",") == 0


def test_a_backend_that_raises_on_one_sample_is_checked_on_the_rest():
    def backend(function, inputs):
        if any(x.numel() == 0 for x in inputs):
            raise ValueError("no empty tensors")
        return function

    report = check(backend, ops=["relu"], dtypes=["float32"])
    (finding,), (cell,) = report.findings, report.cells
    assert (finding.kind, finding.region, finding.got) == (
        "error",
        "empty",
        "ValueError: no empty tensors",
    )
    assert cell.failed == 1 < cell.checked
    assert "gradient" in cell.worst_ulp
    assert_reproduces(finding, backend=backend)


def test_a_backend_gets_its_samples_in_batches():
    calls = []
    report = check(lambda f, inputs: calls.append(inputs) or f, ops=["sigmoid"], dtypes=["float32"])
    assert report.passed
    assert len(calls) == 1


def test_a_backend_without_autograd_is_checked_for_values():
    table = {
        aten.relu.default: lambda x: torch.empty_like(x).copy_(torch.as_tensor(x.numpy())).relu()
    }
    (cell,) = check(table, ops=["relu"], dtypes=["float32"]).cells
    assert (cell.status, list(cell.worst_ulp)) == ("passed", ["value"])
    assert cell.no_gradient == cell.judged["value"]


def test_what_a_target_lacks_is_not_covered():
    def lacking(*args):
        raise NotImplementedError

    report = check({aten.relu.default: aten.relu}, ops=["relu", "pow"], dtypes=["float32"])
    assert [cell.status for cell in report.cells] == ["passed", "not covered"]
    for target in (
        {},
        lacking,
        {aten.relu.default: lacking},
        {aten.relu.default: lambda x: NotImplemented},
    ):
        report = check(target, ops=["relu"], dtypes=["float32"])
        assert (report.checked, report.passed) == (0, False)
