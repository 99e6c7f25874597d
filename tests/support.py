"""Helpers that several test modules share."""

import dataclasses
import functools
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from dev.entries import dispatched
from dev.entries import has_entry as has_entry
from primrefs import decomps, refs
from primrefs.decomps.kernels.interface import FastPath, path_of
from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.spec import stacking
from primrefs.refs.registry import OPS

ROOT = Path(__file__).parent.parent
inf, nan = math.inf, math.nan

ALL_PRIMITIVES = refs.PRIMITIVES | {torch.ops.aten.bmm}
"""With those that only an op which is named brings into a table."""

each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=list(SPECS))


def wide(*values, **options):
    """A case that `make test-wide` runs."""
    return pytest.param(*values, **options, marks=pytest.mark.wide)


def assert_same(got, wanted):
    """Equal in every element, NaN and the sign of zero included."""
    wanted = torch.as_tensor(wanted, dtype=got.dtype, device=got.device)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    if got.is_floating_point():
        assert torch.equal(got.signbit() & (got == 0), wanted.signbit() & (wanted == 0))


def leaf(values, **options):
    return torch.tensor(values, **{"dtype": torch.float32, **options}).requires_grad_()


def gradients(function, *operands):
    """Of the sum of the result, as lists. The operands are lists too."""
    leaves = [leaf(values) for values in operands]
    return [g.tolist() for g in torch.autograd.grad(function(*leaves).sum(), leaves)]


@functools.cache
def _first_call(spec, dtype):
    return next(spec.calls("cpu", dtype))[1]


def first_call(spec, dtype=torch.float32):
    """The arguments and keywords of an op's plainest sample, with fresh tensors."""
    args, kwargs = _first_call(spec, dtype)
    return [x.clone() if torch.is_tensor(x) else x for x in args], dict(kwargs)


def through_table(spec):
    """The op's torch function, by way of its entry."""
    table = decomps.table(spec.name)

    def function(*args, **kwargs):
        overload, args, kwargs = dispatched(spec, args, kwargs)
        return (stacking(table[overload]) if spec.several else table[overload])(*args, **kwargs)

    return function


def of_tensors(function, args, **keywords):
    """The call as a function of its tensors alone, and those tensors."""

    def call(*tensors):
        rest = iter(tensors)
        return function(*(next(rest) if torch.is_tensor(x) else x for x in args), **keywords)

    return call, tuple(x for x in args if torch.is_tensor(x))


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def has_fast_path(name):
    """A stated slope or a hand-written kernel, which eager code runs."""
    if OPS[name].signature.left_to_aten:
        return False
    return OPS[name].slope is not None or type(path_of(OPS[name])) is not FastPath


def has_traced_kernel(name):
    """A hand-written kernel, which compiled code runs."""
    return type(path_of(OPS[name])).traced is not FastPath.traced


def with_first_samples(spec):
    """The op with one sample in each region, since a tracer pays for each."""

    def samples(draw):
        first = {}
        for sample in spec.samples(draw):
            first.setdefault(sample.region, sample)
        return first.values()

    return dataclasses.replace(spec, samples=samples)


def off_cpu():
    """Our code takes its branches for other devices. torch's wrapped numbers stay on the CPU."""
    is_number = lambda x: x.ndim == 0 and x.dtype in (torch.float64, torch.int64) and not x.grad_fn  # noqa: E731
    return mock.patch.object(torch.Tensor, "is_cpu", property(is_number))
