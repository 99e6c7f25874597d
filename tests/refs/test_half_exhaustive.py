"""Each unary op on every float16 and bfloat16 value."""

import pytest

from dev.exhaustive import UNARY, worst_errors
from primrefs.opinfos.samples.draws import HALVES


@pytest.mark.parametrize("spec", UNARY, ids=lambda spec: spec.name)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_value_and_gradient_are_rounded_almost_perfectly(spec, dtype, device):
    errors = worst_errors(spec, dtype, device)
    assert len(errors) == 2
    assert max(errors.values()) <= min(spec.bounds.value, 0.51)


def test_the_unary_ops_are_all_there():
    names = {"hardtanh", "relu", "nan_to_num", "sigmoid", "logsigmoid", "softplus", "entr"}
    assert {spec.name for spec in UNARY} >= names
