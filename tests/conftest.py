import functools
import gc
import os
import sys

import pytest
import torch

from primrefs import refs, tools

# These save time alone: no pool of compile workers, no trial build in each process that compiles,
# and fewer walks over torch's million objects.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCH_DYNAMO_RUN_GC_AFTER_COMPILE", "0")
gc.set_threshold(100_000)

SLOW = (
    # These compile, export or shard.
    "integration/",
    "decomps/test_tables.py::test_the_refs_compile_whole",
    "decomps/test_tables.py::test_every_ref_traces_under_dynamo",
    "refs/test_gradient_idioms.py::test_under_inductor",
    "refs/test_noise.py::test_tracers",
    "test_docs.py::test_the_code_runs",
    # These start processes.
    "decomps/test_registration.py::test_modules_first_imported",
    "decomps/test_use.py::test_in_a_fresh_process",
    "opinfos/test_third_party.py::test_op_db_runs",
    "test_docs.py::test_the_commands_run",
    "test_package.py::test_the_wheel",
    "tools/test_cli.py::test_bad_usage_gets_one_line_before_any_work[check --target",
    "tools/test_cli.py::test_the_same_seed",
    "tools/test_unruly_targets.py",
    "tools/test_watch_command.py",
    # These sweep all ops, dtypes or values. refs/test_float32.py is their quick share.
    "refs/test_forms.py::test_gradcheck",
    "refs/test_half_exhaustive.py::test_value_and_gradient",
    "refs/test_stress.py::test_a_thousand_rounds",
    "refs/test_stress.py::TestTwentyMillionElements",
    "refs/test_upstream.py::test_reference_inputs",
    "tools/test_check.py::test_agrees_with_the_cpu_kernel",
    "tools/test_check.py::test_passes",
    "tools/test_planted_faults.py",
)
"""A test whose name starts so is marked slow: `make test-slow` runs it, and not `make test`."""

LONG = ("integration", "test_check", "test_third_party", "test_stress", "test_watch_command")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker(pytest.mark.slow)
    if config.pluginmanager.hasplugin("xdist"):
        # Short tests come last, so that the workers end together.
        items.sort(key=lambda item: not any(name in item.nodeid for name in LONG))
        # With `--dist loadgroup`, one worker takes all the tests that share a module's fixtures,
        # or an op's oracle.
        for item in items:
            definitions = item._fixtureinfo.name2fixturedefs.values()
            if op := _swept_op(item):
                item.add_marker(pytest.mark.xdist_group(f"oracle-{op}"))
            elif any(found[-1].scope == "module" for found in definitions):
                item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=lambda item: (not _swept_op(item), _swept_op(item)))


def _swept_op(item):
    return item.callspec.params["spec"].name if "shared_oracle" in item.fixturenames else ""


@functools.lru_cache(maxsize=1)
def _prepared_samples_of(spec):
    return {}


@pytest.fixture
def shared_oracle(spec, monkeypatch):
    """An op's tests that take this run in a row, and its exact answers are worked out once."""
    from primrefs.tools.checking.op_check import OpCheck

    prepare, prepared = OpCheck.samples, _prepared_samples_of(spec)

    def samples(check, dtype):
        if check.spec is not spec:
            return prepare(check, dtype)
        key = dtype, check.plan.device, check.plan.seed, tuple(check.plan.regions)
        if key not in prepared:
            prepared[key] = prepare(check, dtype)
        return prepared[key]

    monkeypatch.setattr(OpCheck, "samples", samples)


@functools.lru_cache(maxsize=8)
def _report(target, name, device):
    return tools.check(target, ops=[name], device=device)


@pytest.fixture
def report_on(spec, shared_oracle):
    """The check of `spec` in every dtype and under both presets, by the name of a target."""
    return lambda target, device="cpu": _report(target, spec.name, device)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(params=[pytest.param(d, marks=getattr(pytest.mark, d)) for d in ("cpu", "cuda")])
def device(request):
    return request.param


@pytest.fixture(params=[refs.STABLE, refs.ATEN], ids=repr)
def semantics(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    """watch reports that earlier compiled code is out of its sight, also an earlier test's."""
    if "torch._dynamo.utils" in sys.modules:
        sys.modules["torch._dynamo.utils"].counters.clear()


@pytest.fixture(autouse=True)
def _stock_dispatcher():
    """`use` leaves its hooks in while other threads live, and they would slow every later test."""
    if "primrefs.decomps.eager.blocks" in sys.modules:
        blocks = sys.modules["primrefs.decomps.eager.blocks"]
        assert blocks._hooks._users == 0, "an earlier test left a block open"
        blocks.leave_no_trace()
