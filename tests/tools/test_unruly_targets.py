"""Targets in the checker's own process that dodge the judge, or try to end or sway it."""

import dataclasses
import os
import sys

import mpmath
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dev.pages.scoreboard import reproduces
from primrefs.opinfos.ops import SPECS
from primrefs.tools import check
from primrefs.tools.checking.reports import html, junit
from primrefs.tools.checking.reports.text import by_cause, render
from primrefs.tools.checking.workers.state import flushes_subnormals

aten = torch.ops.aten


def as_table(relu):
    return {aten.relu.default: relu}


def as_callable(relu):
    """A backend that passes each result through `relu`, which changes no sound one."""

    def backend(function, inputs):
        def run(*tensors):
            results = function(*tensors)
            return relu(results) if torch.is_tensor(results) else [*map(relu, results)]

        return run

    return backend


both_forms = pytest.mark.parametrize("form", [as_table, as_callable])


def check_relu(target, **options):
    return check(target, **{"ops": ["relu"], "dtypes": ["float32"], **options})


def the_cause(report, target):
    """The one finding that is displayed. Its reproducer fails, and passes with a sound target."""
    assert not report.passed
    (finding,) = by_cause(report.failures)
    names = {"table": as_table(torch.relu), "backend": lambda f, inputs: f}
    exec(finding.reproducer, names)
    with pytest.raises(BaseException):  # noqa: B017, PT011
        exec(finding.reproducer, dict.fromkeys(names, target))
    return finding


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, upstream):
        raise NotImplementedError("no backward kernel")


class TestDerivatives:
    def test_a_ref_must_deliver_its_gradient(self):
        report = check_relu(
            "refs", ops=[dataclasses.replace(SPECS["relu"], op=lambda x: x.relu().detach())]
        )
        assert ("gradient", "no gradient") in {(f.kind, f.got) for f in report.failures}

    @both_forms
    def test_a_raising_backward_is_a_finding_and_its_values_are_still_judged(self, form):
        target = form(NoBackward.apply)
        report = check_relu(target)
        finding = the_cause(report, target)
        assert (finding.quantity, finding.got) == (
            "backward",
            "NotImplementedError: no backward kernel",
        )
        assert report.cells[0].judged["value"] > 10

    @both_forms
    @pytest.mark.parametrize(
        "relu",
        [lambda x: x.detach().relu(), lambda x: x.relu() if x.numpy() is not None else None],
        ids=["detaches", "raises"],
    )
    def test_no_gradient_at_all_is_said_and_can_be_required(self, form, relu):
        report = check_relu(form(relu))
        assert report.passed
        assert "no gradient at all" in render(report)
        assert not check_relu(form(relu), require=["gradients"]).passed

    @both_forms
    def test_a_gradient_that_goes_missing_at_the_edges_is_a_finding(self, form):
        target = form(lambda x: (x.detach() if x.isnan().any() else x).relu())
        assert the_cause(check_relu(target), target).got == "no gradient"

    def test_torchs_own_table_claims_no_gradient_through_its_prims(self):
        report = check_relu("torch-decomps", ops=["maximum"], regions=["ordinary"])
        assert report.passed, render(report)
        assert "no gradient at all" in render(report)

    def test_a_backward_cannot_rewrite_the_judges_cotangent(self):
        def relu(x):
            y = x.relu()
            if y.requires_grad:
                y.register_hook(lambda upstream: upstream.zero_())
            return y

        report = check_relu(as_table(relu), dtypes=["float64"])
        assert {finding.kind for finding in report.failures} == {"gradient"}


class TestBatches:
    @pytest.mark.parametrize("error", [RuntimeError, NotImplementedError, SystemExit])
    @pytest.mark.parametrize("most", [1, 4])
    def test_an_error_that_needs_several_samples(self, error, most):
        def backend(function, inputs):
            if len(inputs) > most:
                raise error("too many buffers")
            return function

        report = check_relu(backend)
        finding = the_cause(report, backend)
        assert "only in a batch" in finding.quantity
        assert "primrefs" not in finding.reproducer
        with pytest.raises(error, match="too many buffers"):
            exec(finding.reproducer, {"backend": backend})

    def test_a_wrong_value_that_needs_several_samples(self):
        def backend(function, inputs):
            if len(inputs) == 1:
                return function
            return lambda *tensors: [y * 2 for y in function(*tensors)]

        report = check_relu(backend, regions=["ordinary", "ties"])
        assert {finding.kind for finding in report.failures} == {"value", "gradient"}
        assert all(reproduces(finding, {"backend": backend}) for finding in report.failures)

    def test_one_result_may_come_back_in_a_tuple(self):
        def backend(function, inputs):
            return lambda *xs: (y,) if torch.is_tensor(y := function(*xs)) else y

        assert check_relu(backend, regions=["empty"], require=["gradients", "coverage"]).passed

    @pytest.mark.parametrize("fails", [lambda x: x.isnan().any(), lambda x: True])
    def test_no_failing_batch_is_compiled_twice(self, fails):
        compiled = []

        def backend(function, inputs):
            if any(map(fails, inputs)):
                compiled.append([str((x.tolist(), x.stride())) for x in inputs])
                raise RuntimeError("no kernel")
            return function

        check_relu(backend, regions=["ordinary", "special values", "vector lengths"])
        batches = [tuple(inputs) for inputs in compiled if len(inputs) > 1]
        assert len(batches) == len(set(batches)) > 0

    def test_one_cause_is_shown_once_with_its_whole_message(self):
        def backend(function, inputs):
            raise RuntimeError(f"cannot lower {[*inputs[0].shape]}\n\nWhy: no kernel for <relu>")

        report = check_relu(backend)
        assert len({finding.region for finding in report.failures}) > 5
        assert the_cause(report, backend).samples == report.cells[0].failed
        assert "1 finding" in render(report)
        for shown in (render(report), html.render(report), junit.render(report)):
            assert shown.count("Why: no kernel") == 1


class Unprintable(Exception):
    def __str__(self):
        raise TypeError


class TestExits:
    @both_forms
    @pytest.mark.parametrize("error", [SystemExit(0), GeneratorExit(), BaseException("stop")])
    def test_an_exit_is_a_finding_and_the_run_goes_on(self, form, error):
        def relu(x):
            if x.isnan().any():
                raise error
            return x.relu()

        report = check_relu(form(relu))
        finding = the_cause(report, form(relu))
        assert (finding.kind, finding.got.startswith(type(error).__name__)) == ("crash", True)
        assert report.cells[0].judged["gradient"] > 5

    def test_an_exit_is_no_refusal_of_a_bad_call(self):
        report = check_relu(as_table(lambda x: sys.exit(0)), regions=["errors"])
        assert {finding.kind for finding in report.failures} == {"crash"}

    def test_a_target_that_always_exits_is_given_up(self):
        report = check_relu(as_table(lambda x: sys.exit(0)))
        assert report.cells[0].failed == 3 < report.cells[0].not_run
        assert "Not run after a crash" in render(report)

    def test_an_op_that_torch_lacks_may_exit_too(self):
        spec = dataclasses.replace(SPECS["relu"], aten=None, op=lambda x: sys.exit(0))
        assert {finding.kind for finding in check_relu("refs", ops=[spec]).failures} == {"crash"}

    def test_an_error_that_cannot_be_printed(self):
        def relu(x):
            raise Unprintable

        assert "Unprintable" in render(check_relu(as_table(relu)))

    def test_ctrl_c_stops_the_check(self):
        def relu(x):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            check_relu(as_table(relu))

    def test_an_object_cannot_be_timed(self):
        with pytest.raises(ValueError, match="load by name"):
            check_relu(as_table(torch.relu), timeout=5)


class Zeroing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result * 0 if op is aten.sub.Tensor else result


def state():
    return (
        flushes_subnormals(),
        torch.ones(1).dtype,
        torch.ones(1).device,
        torch.is_autocast_enabled("cpu"),
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
        mpmath.mp.prec,
        os.getcwd(),
        (torch.ones(1) - 3).item(),
    )


LEAKS = {
    "flush-denormal": lambda: torch.set_flush_denormal(True),
    "the default dtype": lambda: torch.set_default_dtype(torch.float64),
    "the default device": lambda: torch.set_default_device("meta"),
    "autocast": lambda: torch.set_autocast_enabled("cpu", True),
}
HARMLESS_LEAKS = {
    "threads": lambda: torch.set_num_threads(torch.get_num_threads() + 1),
    "determinism": lambda: torch.use_deterministic_algorithms(True),
    "precision": lambda: setattr(mpmath.mp, "prec", 5),
    "directory": lambda: os.chdir(".."),
    "grad mode": lambda: torch.set_grad_enabled(False),
    "a mode": lambda: Zeroing().__enter__(),
}


def leaking(leak):
    return as_table(lambda x: (x.relu(), leak())[0])


class TestState:
    @pytest.mark.parametrize("name", LEAKS)
    def test_a_setting_that_changes_results_is_a_finding_and_is_put_back(self, name):
        before, target = state(), leaking(LEAKS[name])
        finding = the_cause(check_relu(target, regions=["ordinary"]), target)
        assert (finding.kind, finding.got) == ("state", f"{name} left changed")
        assert state() == before

    @pytest.mark.parametrize("name", HARMLESS_LEAKS)
    def test_any_other_is_only_put_back(self, name):
        before = state()
        assert check_relu(leaking(HARMLESS_LEAKS[name]), regions=["subnormals"]).passed
        assert state() == before

    @pytest.mark.parametrize("at_import", [False, True])
    def test_flushing_does_not_reach_the_judge(self, at_import):
        def logaddexp(x, y):
            torch.set_flush_denormal(True)
            return torch.logaddexp(x, y)

        torch.set_flush_denormal(at_import)
        try:
            report = check(
                {aten.logaddexp.default: logaddexp},
                ops=["logaddexp"],
                dtypes=["float32"],
                regions=["subnormals"],
            )
            assert flushes_subnormals() == at_import
        finally:
            torch.set_flush_denormal(False)
        assert "value" in {finding.kind for finding in report.failures}

    def test_the_callers_modes_do_not_hide_gradients(self):
        with torch.inference_mode():
            report = check_relu(as_table(torch.relu), require=["gradients"])
            assert torch.is_inference_mode_enabled()
        assert report.passed

    def test_a_result_that_a_later_call_overwrites(self):
        arena = torch.empty(10**5)

        def relu(x):
            y = x.detach().relu()
            return arena.as_strided(y.shape, y.stride()).copy_(y) if y.dtype == arena.dtype else y

        finding = the_cause(check_relu(as_table(relu)), as_table(relu))
        assert (finding.kind, finding.got) == ("aliasing", "changed by a later call")
