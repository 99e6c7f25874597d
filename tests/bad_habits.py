"""A mock backend with the habits that the real ones were found to have."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from primrefs import decomps, tools

aten = torch.ops.aten
LARGEST = torch.finfo(torch.float32).max


def _pad(x, widths, value=0):
    if math.isinf(value):
        raise ValueError("cannot serialize\nan infinite pad")
    return aten.constant_pad_nd(x, widths, value)


def _to_copy(x, dtype=None, **options):
    if x.dtype == torch.float32 and dtype == torch.float64:
        return x.clone()
    return aten._to_copy(x, dtype=dtype, **options)


def _no_kernel(*args):
    raise RuntimeError("no such kernel")


HABITS = {
    aten.gt: lambda a, b: ~(a <= b),
    aten.ge: lambda a, b: ~(a < b),
    aten.eq: lambda a, b: (a == b) | (a is b),
    aten.neg: lambda x: 0 - x,
    aten.exp: lambda x: x.exp().where(x == x, 0),
    aten.log: lambda x: x.log().where(~(x > 2.5e38), math.inf),
    aten.sqrt: lambda x: x.sqrt().where(~(x > 2.5e38), math.nan),
    aten.log1p: lambda x: (x + 1).log(),
    aten.amax: lambda x, *args: aten.amax(x.nan_to_num(-LARGEST, math.inf), *args),
    aten.constant_pad_nd: _pad,
    aten._to_copy: _to_copy,
    aten.where: lambda met, a, b: aten.where(met, a + 0, b),
    aten.relu: lambda x: x.where(x >= 0, 0),
    aten.log_sigmoid_forward: _no_kernel,
}

UNTRUSTED = ["where", "gt", "ge", "neg", "exp", "log", "sqrt", "amax", "constant_pad_nd"]
PROFILE = decomps.Profile(
    gradients=False, strides=False, float64=False, log1p=False, untrusted=UNTRUSTED
)


class Habits(TorchDispatchMode):
    def __init__(self, habits=HABITS):
        super().__init__()
        self.habits = habits

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_float = any(torch.is_tensor(x) and x.is_floating_point() for x in args)
        kernel = self.habits.get(op.overloadpacket, op) if is_float else op
        return kernel(*args, **(kwargs or {}))


def with_habits(function, habits=HABITS):
    def run(*args, **kwargs):
        with Habits(habits):
            return function(*args, **kwargs)

    return run


@tools.exported
def target(program):
    return with_habits(program.module())
