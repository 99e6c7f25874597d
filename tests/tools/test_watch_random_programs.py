"""Seeded random programs at edge values: watch's verdict and its promises are held to the facts."""

import random

import pytest
import torch
from support import inf, leaf

from primrefs import decomps
from primrefs.tools.watching.session import watch_silently

COUNT = 120
VALUES = [0, 0, 1, -1, 0.5, 2, 100]
STEPS = [
    *(f"a.{op}()" for op in ["sqrt", "log", "exp", "acos", "relu", "sigmoid", "square", "abs"]),
    *(f"a {op} b" for op in "+-*/@@"),
    "a ** 0.5",
    "a.clamp(min=0)",
    "a.softmax(-1)",
    "a.log_softmax(-1)",
    "a.logsumexp(-1, True) + b",
    "a.norm(dim=-1, keepdim=True) * b",
    "a.cumsum(0)",
    "a.T",
    "a.masked_fill(mask, -inf)",
    "a.masked_fill(mask, 0)",
    "torch.where(mask, a, b)",
    "torch.where(a > 0, b, 0)",
    "a.nan_to_num(0, 0, 0)",
]


def draw(seed):
    """A few lines. Each takes the last result as `a`, and an earlier one as `b`."""
    rng = random.Random(seed)
    lines = [
        f"x = a = leaf({[rng.choices(VALUES, k=2) for _ in range(2)]}); seen = [x]",
        f"mask = torch.tensor({[rng.choices([True, False], k=2) for _ in range(2)]})",
    ]
    for n in range(rng.randint(1, 5)):
        lines.append(f"b = seen[{rng.randint(0, n)}]; a = {rng.choice(STEPS)}; seen.append(a)")
    return "\n".join(
        [*lines, f"loss = a{rng.choice(['', '[0]', '[mask]'])}.sum(); loss.backward()"]
    )


def is_finite(source):
    names = {"torch": torch, "leaf": leaf, "inf": inf}
    exec(compile(source, "<a program>", "exec"), names)
    return bool(names["loss"].isfinite() and names["x"].grad.isfinite().all())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:primrefs")
def test_a_run_has_a_birth_if_it_fails_and_use_cures_it_where_that_is_promised():
    broken, promised = [], 0
    for source in map(draw, range(COUNT)):
        with watch_silently() as report:
            healthy = is_finite(source)
        births = [birth for birth in report.births if birth.reached != "result"]
        assert bool(births) != healthy, source
        assert report.not_watched == [], source
        assert all("not explained" not in birth.what for birth in births), source
        if births and all(birth.gradient for birth in births):
            promised += 1
            with decomps.use():
                broken += [source] * (not is_finite(source))
    assert promised > COUNT / 20
    assert broken == []
