"""The branches that the eager fast paths take on a GPU, run on CPU tensors and checked."""

import sys

import pytest
from support import each_spec

from primrefs.tools import check
from primrefs.tools.checking.reports.text import render

pytestmark = pytest.mark.slow

OFF_CPU = {"may_read": lambda x: False, "ZERO_KEEPS_ITS_SIGN": False, "SMALL": 0}


@each_spec
def test_a_path_that_may_read_no_value_meets_the_bounds(spec, monkeypatch, shared_oracle):
    modules = [m for name, m in sys.modules.items() if name.startswith("primrefs.decomps.kernels.")]
    for name, value in OFF_CPU.items():
        users = [module for module in modules if hasattr(module, name)]
        assert users
        for module in users:
            monkeypatch.setattr(module, name, value)
    report = check("use", ops=[spec], dtypes=["float32"], semantics="stable")
    assert report.passed, render(report)
