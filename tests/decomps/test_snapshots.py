"""Traced graphs and error messages. `EXPECTTEST_ACCEPT=1 pytest` rewrites the snapshots."""

from dataclasses import replace

import expecttest
import pytest
from support import ROOT, each_spec

from primrefs import refs
from primrefs.decomps.table.catalog import DEFAULT_OPS
from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.spec import build_args
from primrefs.tools.explaining.page import traced_graph


def assert_snapshot(name, text):
    path = ROOT / "tests" / "snapshots" / f"{name}.txt"
    if expecttest.ACCEPT:
        path.write_text(text + "\n")
    expecttest.assert_expected_inline(text + "\n", path.read_text())


@each_spec
def test_graph(spec):
    assert_snapshot(spec.name, traced_graph(spec))


def test_graph_of_a_shared_tie():
    expecttest.assert_expected_inline(
        traced_graph(SPECS["clamp_min"], replace(refs.STABLE, clamp_tie="min_norm")),
        """\
t0 = lt(x, bound)
t1 = where(t0, bound, x)
t2 = eq(x, bound)
t3 = abs(x)
t4 = eq(t3, inf)
t5 = add(x, bound)
t6 = mul(t5, 0.5)
t7 = add(x, 1)
t8 = add(bound, 1)
t9 = sub(t7, t8)
t10 = mul(t9, 0.5)
t11 = sub(x, t10)
t12 = where(t4, t6, t11)
t13 = where(t2, t12, t1)
t14 = ne(x, x)
t15 = ne(bound, bound)
t16 = bitwise_or(t14, t15)
t17 = where(t16, nan, t13)
return t17""",
    )


@pytest.mark.parametrize("snapshot", ["errors", "errors_of_other_ops"])
def test_error_messages(snapshot):
    lines = []
    for spec in SPECS.values():
        for bad in spec.bad_calls if (spec.name in DEFAULT_OPS) == (snapshot == "errors") else ():
            with pytest.raises(bad.error) as caught:
                spec.op(*build_args(bad.args, bad.dtype))
            lines.append(f"{spec.name}{bad.args}: {caught.type.__name__}: {caught.value}")
    assert_snapshot(snapshot, "\n".join(lines))
