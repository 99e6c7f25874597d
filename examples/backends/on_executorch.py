"""ExecuTorch with XNNPACK, as a target for `primrefs check` and `primrefs fit`."""

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

from primrefs import tools


@tools.exported
def target(program):
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    loaded = Runtime.get().load_program(edge.to_executorch().buffer)
    method = loaded.load_method("forward")
    # The method reads the loaded program's memory, so the function holds on to both.
    return lambda *tensors, loaded=loaded: method.execute(tensors)
