"""Backends with one fault each, of the kinds that real ones have.

`python tests/planted_faults.py` counts how many of them PyTorch's own sample inputs catch.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from primrefs.opinfos.ops import SPECS

aten, inf = torch.ops.aten, math.inf


class Fault(NamedTuple):
    op: str
    kind: str
    """The kind of finding that it must cause."""
    function: object
    dtype: torch.dtype = torch.float32

    def table(self):
        spec = SPECS[self.op]
        packet = getattr(aten, spec.aten_name or spec.name)
        return {getattr(packet, name): self.function for name in packet.overloads()}


def valued(value, sound):
    """`value`, with the gradient of the sound result, so that only the value is at fault."""
    result = sound.clone()
    result.data.copy_(value.detach())
    return result


def promoted(x, y):
    dtype = torch.result_type(x, y)
    return [torch.as_tensor(operand).to(dtype) for operand in (x, y)]


def flushed(x):
    return x * (x.abs() >= torch.finfo(x.dtype).tiny) if x.is_floating_point() else x


def missing_tail(op, width):
    """Elements after the last whole vector stay unwritten, once there is a whole vector."""

    def function(x, *args):
        result = op(x, *args)
        flat = result.detach().flatten().clone()
        if len(flat) > width:
            flat[len(flat) // width * width :] = 0
        return valued(flat.view(result.shape), result)

    return function


def nan_lost_in_tail(x, bound):
    result = torch.clamp_min(x, bound)
    flat = result.detach().flatten().clone()
    tail = flat[len(flat) // 16 * 16 :]
    tail.copy_(tail.nan_to_num(0, inf, -inf))
    return valued(flat.view(result.shape), result)


def sum_in_own_dtype(terms, dim):
    total = torch.zeros_like(terms.sum(dim, keepdim=True))
    for term in terms.split(1, dim) if terms.ndim and terms.shape[dim] else [terms]:
        total = total + term
    return total


def half_accumulating_softmax(x, dim, dtype=None):
    x = x.to(dtype or x.dtype)
    if not x.numel():
        return x.softmax(dim)
    terms = (x - x.amax(dim, keepdim=True)).exp()
    return (terms / sum_in_own_dtype(terms, dim)).contiguous()


def globally_shifted_scan(x, dim):
    if not x.numel():
        return x.clone()
    shift = x.amax(dim, keepdim=True).detach()
    return ((x - shift).exp().cumsum(dim).log() + shift).contiguous()


def unguarded_logsumexp(x, dim, keepdim=False):
    sound = torch.logsumexp(x, dim, keepdim)
    if not x.numel():
        return sound
    shift = x.amax(dim, keepdim=True)
    return valued(((x - shift).exp().sum(dim, keepdim=True).log() + shift).view(sound.shape), sound)


def wrong_tie(x, bound):
    """Whatever the installed torch gives an input on its bound, this gives it a quarter."""
    x, bound = promoted(x, bound)
    return torch.where(x == bound, valued(x, x * 0.25), torch.clamp_min(x, bound))


def overwriting_relu(x):
    result = torch.relu(x)
    x.data.copy_(result)
    return result


def ignores_strides(x):
    dense = x.as_strided(x.shape, x.contiguous().stride()) if 0 not in x.stride() else x
    return valued(torch.sigmoid(dense), torch.sigmoid(x))


class SigmoidIgnoringUpstream(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sigmoid()

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return x.sigmoid() * (-x).sigmoid()


def value_fault(name, kind, formula, dtype=torch.float32):
    """A fault in the value alone."""
    op = SPECS[name].torch_op

    def function(*args):
        sound = op(*args)
        return valued(formula(*args), sound)

    return Fault(name, kind, function, dtype)


def through(dtype, op):
    return lambda x, y: op(*(operand.to(dtype) for operand in promoted(x, y)))


FAULTS = {
    "clamp_min by fmax loses NaN": value_fault(
        "clamp_min", "nan-inf", lambda x, b: torch.fmax(*promoted(x, b))
    ),
    "clamp_max ignores a NaN bound": value_fault(
        "clamp_max", "nan-inf", lambda x, b: torch.where(x > b, promoted(x, b)[1], x)
    ),
    "clamp_min loses NaN in its scalar tail": Fault("clamp_min", "nan-inf", nan_lost_in_tail),
    "clamp_min caps at the largest float": value_fault(
        "clamp_min", "nan-inf", lambda x, b: torch.clamp_min(x, b).clamp_max(torch.finfo().max)
    ),
    "clamp lets min win where bounds cross": value_fault(
        "clamp",
        "value",
        lambda x, low=None, high=None: (
            torch.clamp(x, low, high)
            if low is None or high is None
            else x.clamp(max=high).clamp(low)
        ),
    ),
    "relu loses NaN": value_fault(
        "relu", "nan-inf", lambda x: torch.where(x > 0, x, x * 0).nan_to_num(0, inf)
    ),
    "relu by multiplying with a mask": value_fault("relu", "nan-inf", lambda x: x * (x > 0)),
    "maximum by one comparison": value_fault("maximum", "nan-inf", lambda a, b: a.where(a > b, b)),
    "hardtanh drops the sign of zero": value_fault(
        "hardtanh", "zero-sign", lambda x, *limits: F.hardtanh(x, *limits) + 0.0
    ),
    "nan_to_num leaves -inf": value_fault(
        "nan_to_num", "nan-inf", lambda x, *values: torch.where(x == -inf, x, x.nan_to_num(*values))
    ),
    "clamp_min has a wrong tie": Fault("clamp_min", "gradient", wrong_tie),
    "maximum gives a tie to one side": Fault(
        "maximum", "gradient", lambda a, b: valued(a.maximum(b), torch.where(a >= b, a, b))
    ),
    "relu passes the gradient at 0": Fault("relu", "gradient", lambda x: torch.where(x < 0, 0, x)),
    "hardtanh passes the gradient at its corners": Fault(
        "hardtanh",
        "gradient",
        lambda x, low=-1, high=1: torch.where(x < low, low, torch.where(x > high, high, x)),
    ),
    "sigmoid's backward ignores upstream": Fault(
        "sigmoid", "gradient", SigmoidIgnoringUpstream.apply
    ),
    "logsigmoid has no slope at 0": Fault(
        "logsigmoid", "gradient", lambda x: (-(-x).relu() - (-x.abs()).exp().log1p()).contiguous()
    ),
    "softplus has a NaN gradient past its threshold": Fault(
        "softplus",
        "gradient",
        lambda x, beta=1, limit=20: torch.where(
            x * beta > limit, x, (x * beta).exp().log1p() / beta
        ),
    ),
    "sigmoid misses the tail of 16 lanes": Fault(
        "sigmoid", "value", missing_tail(torch.sigmoid, 16)
    ),
    "pow misses the tail of 64 lanes": Fault("pow", "value", missing_tail(torch.pow, 64)),
    "logsumexp skips the tail of a row": value_fault(
        "logsumexp",
        "value",
        lambda x, dim, keepdim=False: torch.logsumexp(
            x[..., :-1] if x.ndim and x.shape[-1] % 16 == 1 < x.shape[-1] and dim == [-1] else x,
            dim,
            keepdim,
        ),
    ),
    "relu flushes subnormals": value_fault("relu", "value", lambda x: flushed(x.relu())),
    "pow flushes subnormal results": value_fault("pow", "value", lambda x, y: flushed(x**y)),
    "xlogy flushes subnormal inputs": value_fault(
        "xlogy", "nan-inf", lambda x, y: torch.xlogy(x, flushed(promoted(x, y)[1]))
    ),
    "softmax accumulates in float16": Fault(
        "softmax", "value", half_accumulating_softmax, torch.float16
    ),
    "softmax accumulates in bfloat16": Fault(
        "softmax", "value", half_accumulating_softmax, torch.bfloat16
    ),
    "float64 logaddexp computes in float32": value_fault(
        "logaddexp", "value", through(torch.float32, torch.logaddexp), torch.float64
    ),
    "sigmoid is good to 18 bits": value_fault(
        "sigmoid", "value", lambda x: x.sigmoid() * (1 + 2**-18)
    ),
    "logsumexp has an unshifted exp": value_fault(
        "logsumexp", "nan-inf", lambda x, dim, keepdim=False: x.exp().sum(dim, keepdim).log()
    ),
    "logsumexp shifts by -inf": Fault("logsumexp", "nan-inf", unguarded_logsumexp),
    "softmax has an unshifted exp": value_fault(
        "softmax", "nan-inf", lambda x, dim, dtype=None: x.exp() / x.exp().sum(dim, keepdim=True)
    ),
    "log_softmax is the log of softmax": value_fault(
        "log_softmax", "nan-inf", lambda x, dim, dtype=None: x.softmax(dim, dtype).log()
    ),
    "log_softmax subtracts logsumexp": value_fault(
        "log_softmax", "value", lambda x, dim, dtype=None: x - x.logsumexp(dim, keepdim=True)
    ),
    "logcumsumexp has one global shift": Fault("logcumsumexp", "nan-inf", globally_shifted_scan),
    "logsigmoid is the log of sigmoid": value_fault(
        "logsigmoid", "nan-inf", lambda x: x.sigmoid().log()
    ),
    "xlog1py adds 1 before the log": value_fault(
        "xlog1py", "value", lambda x, y: torch.xlogy(x, y + 1)
    ),
    "xlogy is a plain product": value_fault(
        "xlogy", "nan-inf", lambda x, y: x * promoted(x, y)[1].log()
    ),
    "pow is exp of y log x": value_fault(
        "pow", "nan-inf", lambda x, y: (y * promoted(x, y)[0].log()).exp()
    ),
    "int64 pow goes through float64": value_fault(
        "pow", "value", through(torch.float64, torch.pow), torch.int64
    ),
    "int32 maximum goes through float32": value_fault(
        "maximum", "value", through(torch.float32, torch.maximum), torch.int32
    ),
    "sigmoid reads as if contiguous": Fault("sigmoid", "value", ignores_strides),
    "relu returns contiguous strides": Fault("relu", "strides", lambda x: x.relu().contiguous()),
    "clamp_min keeps an integer dtype": Fault(
        "clamp_min", "dtype", lambda x, b: torch.clamp_min(x, b).to(x.dtype), torch.int32
    ),
    "logsumexp ignores keepdim": Fault(
        "logsumexp", "shape", lambda x, dim, keep=False: x.logsumexp(dim)
    ),
    "relu overwrites its input": Fault("relu", "mutation", overwriting_relu),
    "pow by 1 returns its input": Fault(
        "pow", "aliasing", lambda x, y: x if isinstance(y, int) and y == 1 else x**y
    ),
    "pow takes a negative integer power": Fault(
        "pow", "error", lambda x, y: torch.pow(*promoted(x, y)), torch.int64
    ),
}


def caught_by_upstream_samples(fault):
    """Whether values or gradients differ from aten's on `sample_inputs`, at default tolerances."""
    from test_upstream import upstream

    from primrefs.tools.compat.overloads import as_dispatched, find_overload

    spec = SPECS[fault.op]
    packet = getattr(aten, spec.aten_name or spec.name)
    for info in upstream(spec):
        for sample in info.sample_inputs("cpu", fault.dtype, fault.dtype.is_floating_point):
            args = (sample.input, *sample.args)
            overload = find_overload(packet, args)
            for formal in overload._schema.arguments[len(args) :] if sample.kwargs else ():
                args += (sample.kwargs.get(formal.name, formal.default_value),)
            results = []
            for function in (overload, fault.function):
                copies = [x.clone() if torch.is_tensor(x) else x for x in args]
                result = function(*as_dispatched(overload, copies))
                inputs = [x for x in copies if getattr(x, "requires_grad", False)]
                torch.manual_seed(0)
                seed = torch.randn(result.shape).to(result.dtype)
                results.append(
                    [result, *(torch.autograd.grad(result, inputs, seed) if inputs else ())]
                )
            try:
                torch.testing.assert_close(*results, equal_nan=True)
            except AssertionError:
                return True
    return False


if __name__ == "__main__":
    caught = [name for name, fault in FAULTS.items() if caught_by_upstream_samples(fault)]
    print(*caught, f"{len(caught)} of {len(FAULTS)} on torch {torch.__version__}", sep="\n")
