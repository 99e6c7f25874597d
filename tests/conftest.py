import gc
import os
import sys

import pytest
import torch

from primrefs import refs

# These save time alone: no pool of compile workers, no trial build in each process that compiles,
# and fewer walks over torch's million objects.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCH_DYNAMO_RUN_GC_AFTER_COMPILE", "0")
gc.set_threshold(100_000)

LONG = ("integration", "test_third_party", "test_stress", "test_routes", "test_watch_command")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With `--dist loadgroup`, one worker takes all the tests that share a module's fixtures."""
    if config.pluginmanager.hasplugin("xdist"):
        # Short tests come last, so that the workers end together.
        items.sort(key=lambda item: not any(name in item.nodeid for name in LONG))
        for item in items:
            definitions = item._fixtureinfo.name2fixturedefs.values()
            if any(found[-1].scope == "module" for found in definitions):
                item.add_marker(pytest.mark.xdist_group(item.path.stem))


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
