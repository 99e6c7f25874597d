"""log1mexp."""

import math
from collections.abc import Iterator
from math import inf

from sympy import Piecewise, exp, log
from sympy.codegen.cfunctions import expm1, log1p

from ... import refs
from ..edges import at
from ..oracles import Pointwise
from ..samples import Draws, Sample
from .common import outside_domain, spec


def _both_ends(draw: Draws) -> Iterator[Sample]:
    """From the smallest number out to where `exp` underflows, and around the change of formula."""
    for low, high in ((draw.least, 1), (2**-12, 2), (1, 2 - math.log(draw.least))):
        yield Sample("whole range", (-draw.magnitudes((48,), low, high).abs(),))
    yield Sample("ties", (draw.ordinary((24,), (-0.72, -0.67)),))


OPS = [
    spec(
        refs.log1mexp,
        Pointwise(lambda x: Piecewise((log(-expm1(x)), x > -1), (log1p(-exp(x)), True))),
        ulp=(3, 4, 8),
        spans=[(-4, -0.1)],
        floats=_both_ends,
        edges=[
            at([0]).gives(-inf, -inf),
            outside_domain("positive", lambda x: x > 0, 1),
            at([-inf]).gives(-0.0, 0),
        ],
    )
]
