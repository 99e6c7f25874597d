"""Run primrefs' OpInfos with torch's own test decorators: `pytest opinfos_in_your_tests.py`.

Put your backend where `run_on_backend` stands.
"""

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests, ops
from torch.testing._internal.common_utils import TestCase, run_tests

from primrefs.opinfos import op_db


def run_on_backend(function, *args):
    return torch.func.functionalize(function)(*args)


class TestBackend(TestCase):
    @ops(op_db, allowed_dtypes=[torch.float32])
    def test_matches_eager(self, device, dtype, op):
        for sample in op.reference_inputs(device, dtype):
            args = (sample.input, *sample.args)
            # op is the ref, op.spec.torch_op the torch function, and sample.name the region.
            torch.testing.assert_close(run_on_backend(op, *args), op(*args), equal_nan=True)


instantiate_device_type_tests(TestBackend, globals(), only_for=("cpu", "cuda"))

if __name__ == "__main__":
    run_tests()
