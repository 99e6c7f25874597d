"""The checker on each ref in one dtype. The slow tests take every dtype and target."""

from support import each_spec

from primrefs.tools import check
from primrefs.tools.reports.text import render


@each_spec
def test_the_ref_meets_its_oracle(spec):
    report = check("refs", ops=[spec.name], dtypes=["float32"])
    assert report.passed, render(report)
