import sys

import pytest
import torch

from primrefs import refs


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
