"""Our backend's GPU kernels, compiled for sm_90 by Inductor and Triton. Nothing runs them.

Inductor writes Triton for CPU tensors if it is asked to, so this needs no GPU.
"""

import re

import pytest
import torch
from support import each_spec, first_call, of_tensors

from primrefs.decomps.compiled.inductor_tuning import InductorTuning

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="no CUDA build of torch")


@pytest.fixture
def kernels(monkeypatch):
    """Each kernel that a compiled function launches, as Triton has compiled it."""
    from torch._inductor.runtime import hints, triton_helpers, triton_heuristics

    launched, h100 = [], hints.DeviceProperties("cuda", 0, 132, 90, 9, 2**16, 2048, 1024, 32)

    def compile_instead(kernel, *args, **kwargs):
        launched.append(kernel._precompile_config(kernel.configs[0]).kernel)

    # The backend has to take its branches for a GPU.
    monkeypatch.setattr(InductorTuning, "on_cpu", False)
    monkeypatch.setattr(hints.DeviceProperties, "create", lambda device: h100)
    monkeypatch.setattr(triton_heuristics.CachingAutotuner, "precompile", lambda *a, **k: None)
    monkeypatch.setattr(triton_heuristics.CachingAutotuner, "run", compile_instead)
    # These would look for a driver.
    for kind in ("cpu", "gpu"):
        monkeypatch.setattr(triton_helpers, f"set_driver_to_{kind}", lambda: None)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "sm_90")
    with (
        torch._inductor.config.patch(
            cpu_backend="triton",
            compile_threads=1,
            fx_graph_cache=False,
            autotune_local_cache=False,
            use_static_cuda_launcher=False,
        ),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield launched


def compiled(function, **options):
    options = {"semantics": "stable", **options}
    return torch.compile(function, backend="primrefs", fullgraph=True, options=options)


def is_ieee(kernel):
    """It has no approximate division, and libdevice was told to keep subnormal numbers."""
    return "div.full" not in kernel.asm["ptx"] and not kernel.metadata.enable_reflect_ftz


@each_spec
def test_forward_and_backward_compile(spec, kernels):
    args, kwargs = first_call(spec)
    function, tensors = of_tensors(spec.torch_op or spec.op, args, **kwargs)
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    result = compiled(function)(*tensors)
    forward = len(kernels)
    torch.autograd.grad(result, leaves, torch.ones_like(result))
    assert 0 < forward < len(kernels)
    for kernel in kernels:
        assert ".target sm_90" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert is_ieee(kernel)


def test_an_option_brings_back_inductors_own_division(kernels):
    compiled(torch.div, **{"eager_numerics.division_rounding": False})(*torch.ones(2, 4))
    assert [is_ieee(kernel) for kernel in kernels] == [False]


def test_a_negative_zero_keeps_its_sign(kernels):
    compiled(lambda x: -x)(torch.ones(4))
    compiled(lambda x: x.clamp_min(-0.0))(torch.ones(4))
    negation, bound = (kernel.asm["llir"] for kernel in kernels)
    assert "fneg" in negation
    assert re.search(r"-0\.0+e\+00|-2147483648", bound)
