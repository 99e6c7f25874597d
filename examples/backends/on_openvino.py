"""OpenVINO on CPU, as a target: `primrefs fit --target examples/backends/on_openvino.py:target`."""

import openvino
import torch

from primrefs import tools

# Left to itself, OpenVINO computes in bfloat16 on a CPU that has it.
OPTIONS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


def as_input(x):
    """NumPy has no bfloat16, so OpenVINO takes and gives its bits as another type."""
    if x.dtype == torch.bfloat16:
        tensor = openvino.Tensor(openvino.Type.bf16, [*x.shape])
        tensor.data[...] = x.view(torch.float16).numpy()
        return tensor
    return x.numpy()


def as_result(port, array):
    is_bfloat16 = port.get_element_type() == openvino.Type.bf16
    return torch.from_numpy(array).view(torch.bfloat16) if is_bfloat16 else array


@tools.exported
def target(program):
    model = openvino.compile_model(openvino.convert_model(program), "CPU", OPTIONS)
    return lambda *tensors: [as_result(*pair) for pair in model([*map(as_input, tensors)]).items()]
