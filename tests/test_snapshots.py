"""Traced graphs and error messages. `EXPECTTEST_ACCEPT=1 pytest` rewrites the snapshots."""

from dataclasses import replace

import expecttest
import pytest
from support import ROOT, each_spec

from primrefs import refs
from primrefs.opinfos.ops import SPECS
from primrefs.opinfos.spec import build_args
from primrefs.tools.explain import traced_graph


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
t3 = isinf(x)
t4 = add(x, bound)
t5 = mul(t4, 0.5)
t6 = add(x, 1)
t7 = add(bound, 1)
t8 = sub(t6, t7)
t9 = mul(t8, 0.5)
t10 = sub(x, t9)
t11 = where(t3, t5, t10)
t12 = where(t2, t11, t1)
t13 = isnan(x)
t14 = isnan(bound)
t15 = bitwise_or(t13, t14)
t16 = where(t15, nan, t12)
return t16""",
    )


def test_error_messages():
    lines = []
    for spec in SPECS.values():
        for bad in spec.bad_calls:
            with pytest.raises(bad.error) as caught:
                spec.op(*build_args(bad.args, bad.dtype))
            lines.append(f"{spec.name}{bad.args}: {caught.type.__name__}: {caught.value}")
    assert_snapshot("errors", "\n".join(lines))
