"""Other people's use of the OpInfos and the checker."""

import runpy

import numpy as np
import pytest
import torch
from support import ROOT, run_python
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import UnaryUfuncInfo

from primrefs import opinfos
from primrefs.tools import check


def test_op_db_runs_under_torchs_decorators():
    example = ROOT / "examples" / "opinfos_in_your_tests.py"
    finished = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", example, "-k", "cpu")
    assert f"{len(opinfos.op_db)} passed" in finished.stdout, finished.stdout


def test_an_op_of_ones_own(capsys):
    runpy.run_path(str(ROOT / "examples" / "check_your_own_op.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "expm1: value in" in printed
    assert "expm1: gradient in" in printed
    assert "careful_expm1: 0 findings" in printed


def plain_opinfo(op, ref=np.tanh):
    return UnaryUfuncInfo("tanh", op=op, ref=ref, dtypes=floating_types())


def test_a_plain_opinfo_is_judged_by_its_ref():
    def overflowing(x):
        return x.sinh() / x.cosh()

    assert check(ops=[plain_opinfo(torch.tanh)]).passed
    assert "nan-inf" in {
        finding.kind for finding in check(ops=[plain_opinfo(overflowing)]).failures
    }
    with pytest.raises(ValueError, match="has no `ref`"):
        check(ops=[plain_opinfo(torch.tanh, ref=None)])


def test_our_own_opinfos_can_be_passed_too():
    assert check(ops=opinfos.op_db[:1], dtypes=[torch.int8]).passed
