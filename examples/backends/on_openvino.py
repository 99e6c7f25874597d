"""OpenVINO on CPU, as a target: `primrefs fit --target examples/backends/on_openvino.py:target`."""

import openvino

from primrefs import tools

# Left to itself, OpenVINO computes in bfloat16 on a CPU that has it.
OPTIONS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


@tools.exported
def target(program):
    model = openvino.compile_model(openvino.convert_model(program), "CPU", OPTIONS)
    return lambda *tensors: model([x.numpy() for x in tensors]).to_tuple()
