"""Device logic on fake CUDA tensors, which need no GPU, and the tests of it that do."""

import contextlib
import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import each_spec, first_call, has_entry, inf, nan, through_table
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from primrefs import decomps, refs
from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.oracles.cases import Arguments
from primrefs.refs.compat import probe
from primrefs.refs.core import elementwise, promotion
from primrefs.refs.registry import OPS
from primrefs.tools.checking.evaluation import Depth, Outcome, Request, evaluate
from primrefs.tools.checking.judging import Judge, Standard

aten = torch.ops.aten
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NoWaiting(TorchDispatchMode):
    """Refuses each op for which the host would wait for a real device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not READS_VALUES & set(op.tags), f"{op} waits for a value"
        result = op(*args, **kwargs)
        if op in (aten._to_copy.default, aten.copy_.default):
            source = args[0] if op is aten._to_copy.default else args[1]
            if source.device != result.device:
                is_async = kwargs.get("non_blocking") or any(args[2:])
                assert source.device.type == "cpu", f"{op} waits for a copy from the device"
                assert is_async, f"{op} waits for a copy to the device"
                assert source.is_complex(), f"a CUDA graph could not capture {op}"
        # torch.tensor(values, device=...) is a blocking copy too.
        assert op is not aten.lift_fresh.default, "torch.tensor waits for its copy"
        return result


class CopyByDispatcher(TorchFunctionMode):
    """The method `copy_` selects its device first, which a torch built without CUDA cannot."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        function = aten.copy_.default if function is torch.Tensor.copy_ else function
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def fake_devices():
    with FakeTensorMode(), NoWaiting(), CopyByDispatcher():
        yield


def placed(args, devices):
    """Fake twins of the tensors among `args`."""
    devices = iter(devices)
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=next(devices))
        if torch.is_tensor(x)
        else x
        for x in args
    ]


def on(device, args):
    return placed(args, itertools.repeat(device))


def forms(spec):
    """A sample of each kind of dtype, and for float32 one of each mix of numbers and ranks."""
    found = {}
    for dtype in {torch.int8, torch.float16, torch.float32, torch.complex64} & set(spec.dtypes):
        for _, (args, kwargs) in spec.calls("cpu", dtype):
            shape = [min(x.ndim, 1) if torch.is_tensor(x) else type(x) for x in args]
            # ATEN refuses this bound, which is beyond float32.
            if 1e39 not in [abs(x) for x in args if isinstance(x, float)]:
                found.setdefault(
                    (dtype, dtype == torch.float32 and repr([shape, *kwargs])), (args, kwargs)
                )
    return list(found.values())


def assert_like(got, wanted, device="cuda:1"):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        assert (str(ours.device), ours.shape, ours.dtype) == (device, theirs.shape, theirs.dtype)


@pytest.fixture(autouse=True)
def _two_devices(monkeypatch):
    """Fake tensors start CUDA if there is any, and a machine with one GPU has no second."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    "waiting",
    [
        lambda x: x.sum().item(),
        lambda x: aten.nonzero(x),
        lambda x: x.cpu(),
        lambda x: torch.ones(()).to(x.device),
        lambda x: torch.tensor(1.0),
    ],
)
def test_waiting_is_noticed(waiting):
    with fake_devices(), pytest.raises(AssertionError, match="waits for"):
        waiting(torch.empty(2, device="cuda"))


@each_spec
def test_a_result_is_on_its_operands_device(spec, semantics):
    """The second GPU, so that a constant made on plain "cuda" would clash."""
    op = partial(spec.op, semantics=semantics)
    for args, kwargs in forms(spec):
        wanted = op(*args, **kwargs)
        with fake_devices():
            keywords = dict(zip(kwargs, on("cuda:1", kwargs.values()), strict=True))
            assert_like(op(*on("cuda:1", args), **keywords), wanted)


@each_spec
def test_out_in_place_and_table_forms_stay_on_the_device(spec):
    args, kwargs = first_call(spec)
    wanted = spec.op(*args, **kwargs)
    entry = through_table(spec) if has_entry(spec) else spec.op
    with fake_devices():
        *fakes, out = on("cuda:1", [*args, wanted])
        assert_like(entry(*fakes, **kwargs), wanted)
        if spec.inplace_variant:
            assert_like(spec.inplace_variant(*fakes), wanted)
        if spec.supports_out:
            assert spec.op(*fakes, out=out) is out
            with pytest.raises(RuntimeError, match="on cuda:1, but the output on cpu"):
                spec.op(*fakes, out=torch.empty(wanted.shape))


def _with_several_tensors():
    for spec in SPECS.values():
        count = sum(map(torch.is_tensor, first_call(spec)[0]))
        if count > 1 and isinstance(OPS[spec.name].signature, elementwise):
            yield pytest.param(spec.op, count, id=spec.name)
    yield pytest.param(refs.straight_through, 2, id="straight_through")


each_with_several_tensors = pytest.mark.parametrize(("op", "count"), list(_with_several_tensors()))


@each_with_several_tensors
def test_a_cpu_scalar_may_stand_beside_a_device_tensor(op, count):
    for position, shape in itertools.product(range(count), [(3,), ()]):
        args = [torch.ones(() if i == position else shape) for i in range(count)]
        wanted = op(*args)
        with fake_devices():
            devices = ["cpu" if i == position else "cuda:1" for i in range(count)]
            assert_like(op(*placed(args, devices)), wanted)


@each_with_several_tensors
@pytest.mark.parametrize(("stray", "shape"), [("cpu", (3,)), ("cuda:0", (3,)), ("cuda:0", ())])
def test_other_mixes_of_devices_are_refused(op, count, stray, shape):
    for position in range(count):
        args = [torch.ones(shape if i == position else (3,)) for i in range(count)]
        devices = [stray if i == position else "cuda:1" for i in range(count)]
        with fake_devices(), pytest.raises(RuntimeError, match=r"same device|different devices"):
            op(*placed(args, devices))


@pytest.mark.parametrize("value", [-0.0, 1e-40, -inf, nan, complex(inf, 1)])
def test_a_cpu_scalar_reaches_the_device_unchanged(value, device):
    scalar = torch.tensor(value)
    assert repr(promotion._moved(scalar, torch.device(device)).item()) == repr(scalar.item())


def test_a_cpu_scalar_may_be_mapped_over():
    x = torch.empty(3, device="meta")
    assert torch.vmap(partial(refs.clamp_min, x))(torch.ones(2)).is_meta


def test_logsigmoid_has_the_strides_of_its_devices_kernel():
    with fake_devices():
        for device, strides in (("cpu", (2, 1)), ("cuda", (1, 3))):
            x = torch.empty_strided((3, 2), (1, 3), device=device)
            assert refs.logsigmoid(x).stride() == strides


def test_half_to_float_takes_float16_alone():
    with fake_devices():
        for op in (aten._softmax.default, aten._log_softmax.default):
            entry, x = decomps.table()[op], torch.empty(3, dtype=torch.float16, device="cuda")
            assert entry(x, 0, True).dtype == torch.float32
            with pytest.raises(RuntimeError, match=r"takes float16, not torch\.bfloat16"):
                entry(torch.empty(3, dtype=torch.bfloat16, device="cuda"), 0, True)


def test_a_half_clamp_refuses_a_large_bound_only_on_a_device_whose_kernel_does(monkeypatch):
    assert not probe.clamp_widens_half_bound("meta")
    monkeypatch.setattr(probe, "clamp_widens_half_bound", lambda device: device == "cuda:1")
    with fake_devices():
        lenient, strict = (torch.empty(3, dtype=torch.half, device=d) for d in ("cuda:1", "cpu"))
        refs.clamp_max(lenient, 1e5, semantics=refs.ATEN)
        for x, bound in ((strict, 1e5), (lenient, 1e39)):
            with pytest.raises(RuntimeError, match="without overflow"):
                refs.clamp_max(x, bound, semantics=refs.ATEN)


def test_nothing_asserts_on_a_device():
    """A failed assert leaves the process unable to use the GPU."""

    class NoAsserts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert "assert" not in str(op)
            return op(*args, **kwargs or {})

    with fake_devices(), NoAsserts():
        refs.gumbel_softmax(torch.empty(3, device="cuda"), torch.empty((), device="cuda"))
    spec = SPECS["cross_entropy"]
    assert sum("out of bounds" in bad.message for bad in spec.bad_calls_on("cpu")) == 2
    assert not any("out of bounds" in bad.message for bad in spec.bad_calls_on("cuda"))


@pytest.mark.parametrize("name", ["clamp", "clamp_min", "clamp_max", "logaddexp", "logaddexp2"])
def test_the_checker_knows_that_cuda_refuses_a_cpu_scalar(name):
    spec, (args, _) = SPECS[name], first_call(SPECS[name])
    call = Arguments((args[0], args[1].flatten()[0]), {})
    request = Request("broadcast", call, spec.oracle.bind(call, torch.float32, spec.edges))
    mixed = replace(request, call=Arguments((call.args[0].to("meta"), call.args[1]), {}))
    refused = Outcome(RuntimeError("Expected all tensors to be on the same device"))
    taken = evaluate(spec.op, request, Depth.GRADIENT)
    ours, outside = (Judge(spec, s, True, True) for s in (Standard.REFERENCE, Standard.BACKEND))
    assert not ours(mixed, taken, refused).mismatches
    assert not outside(mixed, refused, refused).mismatches
    assert ours(mixed, refused, refused).mismatches
    assert ours(request, taken, refused).mismatches


@pytest.mark.parametrize(("name", "limits"), [("relu", ()), ("hardtanh", (0, 6))])
def test_the_checker_knows_that_cuda_drops_the_sign_of_a_zero(name, limits):
    spec, call = SPECS[name], Arguments((torch.tensor([-0.0, 1]), *limits), {})
    request = Request("special values", call, spec.oracle.bind(call, torch.float32, spec.edges))
    ours = evaluate(spec.op, request, Depth.VALUE)
    cudas = evaluate(lambda *args: spec.op(*args) + 0, request, Depth.VALUE)
    judge = Judge(spec, Standard.REFERENCE, True, True)
    assert judge(request, ours, cudas).mismatches
    request.case.call = Arguments((call.args[0].to("meta"), *limits), {})
    assert not judge(request, ours, cudas).mismatches
    assert judge(request, cudas, cudas).mismatches


WITHOUT_A_SPEC = {
    "apply_where": lambda x: refs.apply_where(x > 0, torch.mul, x, x.sum()),
    "clip_grad": lambda x: refs.clip_grad(x, -1, 1),
    "exponential_like": refs.exponential_like,
    "gumbel_like": refs.gumbel_like,
    "gumbel_softmax": lambda x: [
        refs.gumbel_softmax(x, tau, hard=True) for tau in (0.5, x.sum(), torch.full((), 0.5))
    ],
    "replace_grad": lambda x: refs.replace_grad(x, 0, 1, -1),
    "straight_through": lambda x: refs.straight_through(x.floor(), x),
    "strong_zeros": refs.strong_zeros,
    "zero_nan_grad": refs.zero_nan_grad,
}


def test_no_function_is_left_out():
    functions = {name.removesuffix("_") for name in refs.__all__ if name.islower()}
    assert functions == {*SPECS, *WITHOUT_A_SPEC}


@pytest.mark.parametrize("name", WITHOUT_A_SPEC)
def test_noise_and_gradient_idioms_stay_on_the_device(name):
    x = torch.ones(2, 3)
    wanted = WITHOUT_A_SPEC[name](x)
    with fake_devices():
        assert_like(WITHOUT_A_SPEC[name](*on("cuda:1", [x])), wanted)


def differentiate(spec, device, watching, op=None, dtype=torch.float32):
    args, kwargs = first_call(spec, dtype)
    args = [x.to(device) if torch.is_tensor(x) else x for x in args]
    leaves = [x.requires_grad_() for x in args if torch.is_tensor(x) and x.is_floating_point()]
    with watching:
        assert_like(
            torch.autograd.grad((op or spec.op)(*args, **kwargs).sum(), leaves), leaves, device
        )


@each_spec
def test_the_backward_pass_stays_on_the_device(spec):
    """On meta tensors, since autograd needs real streams for CUDA."""
    differentiate(spec, "meta", NoWaiting())


@each_spec
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_block_reads_no_value_off_cpu(spec, dtype):
    """A meta tensor takes the eager fast paths and strong zeros, and raises if it is read."""
    differentiate(spec, "meta", decomps.use(), spec.torch_op, dtype)


def test_a_block_takes_a_cpu_scalar_that_atens_clamp_refuses():
    x = torch.empty(3, dtype=torch.int32, device="meta")
    with decomps.use():
        assert torch.clamp_min(x, torch.tensor(1, dtype=torch.int32)).is_meta


@pytest.mark.cuda
@each_spec
def test_a_cuda_graph_captures_a_step_in_a_block(spec, monkeypatch):
    monkeypatch.undo()
    args, kwargs = first_call(spec)
    args = [x.cuda() if torch.is_tensor(x) else x for x in args]

    def step():
        x = args[0].detach().requires_grad_()
        result = (spec.torch_op or spec.op)(x, *args[1:], **kwargs)
        return result.detach(), *torch.autograd.grad(result.sum(), x)

    with decomps.use():
        wanted, graph = step(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = step()
    graph.replay()
    torch.testing.assert_close(got, wanted)


@pytest.mark.cuda
@each_spec
def test_cuda_itself_reports_no_waiting(spec, monkeypatch):
    @contextlib.contextmanager
    def waiting_raises():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.undo()
    differentiate(spec, "cuda:0", waiting_raises())
