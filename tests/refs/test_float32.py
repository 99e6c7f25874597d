"""The checker on a few samples of each ref. The slow tests take every sample, dtype and target."""

from support import each_spec

from primrefs.tools import check
from primrefs.tools.checking.reports.text import render


@each_spec
def test_the_ref_meets_its_oracle(spec):
    regions = ["ordinary", "ties", "edge examples"]
    report = check("refs", ops=[spec.name], dtypes=["float32"], regions=regions)
    assert report.passed, render(report)
