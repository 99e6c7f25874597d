"""IREE on CPU, as a target for `primrefs check` and `primrefs fit`."""

from iree import runtime
from iree.turbine import aot

from primrefs import tools


@tools.exported
def target(program):
    exported = aot.export(program)
    exported.session.set_flags("--iree-llvmcpu-target-cpu=host")
    binary = exported.compile(save_to=None, target_backends=["llvm-cpu"])
    module = runtime.load_vm_flatbuffer(bytes(binary.map_memory()), driver="local-sync")
    return lambda *tensors: module.main(*(x.numpy() for x in tensors))
