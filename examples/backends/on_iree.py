"""IREE on CPU, as a target for `primrefs check` and `primrefs fit`."""

import ml_dtypes
import torch
from iree import runtime
from iree.turbine import aot

from primrefs import tools

# Left to itself, IREE computes float64 programs in float32.
FLAGS = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"]


def as_array(x):
    """NumPy has no bfloat16 of its own."""
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()


@tools.exported
def target(program):
    exported = aot.export(program)
    exported.session.set_flags(*FLAGS)
    binary = exported.compile(save_to=None, target_backends=["llvm-cpu"])
    module = runtime.load_vm_flatbuffer(bytes(binary.map_memory()), driver="local-sync")
    return lambda *tensors: module.main(*map(as_array, tensors))
