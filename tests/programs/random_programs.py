"""Seeded random programs of our ops, other ops and masks, and their true derivatives.

The truth comes from mpmath: each step has a second spelling over numbers of 400 digits, which
neither overflow nor underflow, and a derivative is a difference quotient from each side.
"""

import math
import random

import mpmath
import torch
import torch.nn.functional as F

from primrefs import decomps

mp = mpmath.mp.clone()
mp.dps = 400
inf, nan = math.inf, math.nan

EDGES = [0.0, 0.0, 0.0, 1.0, 1.0, -1.0, 0.5, 2.0, -2.0, 6.0, 100.0, -110.0]
KEEP = [True, False, True]
WEIGHTS = [1.0, 2.0, 3.0]


def real(function):
    """NaN outside the real domain, and an infinity at a pole or far beyond float64."""

    def call(*xs):
        if any(mp.isnan(x) for x in xs):
            return mp.nan
        try:
            y = function(*xs)
        except ZeroDivisionError:
            return mp.nan
        return mp.nan if isinstance(y, mp.mpc) else mp.mpf(y)

    return call


@real
def exp(x):
    return mp.exp(x) if abs(x) < 1e30 else mp.inf if x > 0 else 0


@real
def div(a, b):
    return a / b if b else mp.nan if not a else mp.inf * mp.sign(a)


@real
def power(a, b):
    if not a or not b or mp.isinf(a):
        return 1 if not b else mp.inf if (abs(a) > 1) == (b > 0) else 0
    return exp(b * mp.log(a)) if a > 0 else a**b if abs(b) < 1e30 else mp.nan


def bounded(function):
    return real(lambda x: function(x) if abs(x) < 1e300 else mp.nan)


log = real(mp.log)
sqrt = real(mp.sqrt)


def erfinv(x):
    """mpmath is slow to find so many digits. Newton's steps double those of a float."""
    if abs(x) > 1 - 1e-12:
        return mp.sign(x) * mp.inf if abs(x) == 1 else mp.nan
    y = mp.mpf(torch.tensor(float(x), dtype=torch.float64).erfinv().item())
    for _ in range(5):
        y -= (mp.erf(y) - x) * mp.sqrt(mp.pi) / 2 * mp.exp(y * y)
    return y


def total(xs):
    return sum(xs, mp.mpf(0))


def largest(xs):
    return mp.nan if any(map(mp.isnan, xs)) else max(xs)


def softplus(x):
    return logsumexp([x, mp.mpf(0)])


def xlogy(x, y):
    return x * log(y) if x else 0


def logsumexp(xs):
    top = largest(xs)
    return top if not mp.isfinite(top) else top + log(total(exp(x - top) for x in xs))


def each(function):
    """From a function of one or two numbers to one of two rows."""
    takes_two = function.__code__.co_argcount == 2
    safe = real(function)
    return lambda a, b: [safe(*pair[: 1 + takes_two]) for pair in zip(a, b, strict=True)]


def masked(value):
    return lambda a, b: [x if keep else mp.mpf(value) for x, keep in zip(a, KEEP, strict=True)]


def softmax(a, b):
    if all(x == -mp.inf for x in a):
        return [mp.nan] * 3
    return [exp(x - logsumexp(a)) for x in a]


def keep():
    return torch.tensor(KEEP)


UNARY = {
    "sqrt": lambda x: sqrt(x),
    "acos": lambda x: mp.acos(x),
    "asin": lambda x: mp.asin(x),
    "acosh": lambda x: mp.acosh(x),
    "sigmoid": lambda x: div(1, 1 + exp(-x)),
    "relu": lambda x: max(x, 0),
    "square": lambda x: x * x,
    "exp": lambda x: exp(x),
    "log": lambda x: log(x),
    "log1p": lambda x: log(1 + x),
    "expm1": lambda x: exp(x) - 1,
    "rsqrt": lambda x: div(1, sqrt(x)),
    "reciprocal": lambda x: div(1, x),
    "abs": lambda x: abs(x),
    "neg": lambda x: -x,
    "tanh": lambda x: 2 * div(1, 1 + exp(-2 * x)) - 1,
    "sin": lambda x: bounded(mp.sin)(x),
    "cos": lambda x: bounded(mp.cos)(x),
    "atan": lambda x: mp.atan(x),
    "atanh": lambda x: (log(1 + x) - log(1 - x)) / 2,
}
BINARY = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: div(x, y),
    "maximum": lambda x, y: max(x, y),
    "clamp_max": lambda x, y: min(x, y),
    "hypot": lambda x, y: sqrt(x * x + y * y),
    "logaddexp": lambda x, y: logsumexp([x, y]),
    "xlogy": xlogy,
    "minimum": lambda x, y: min(x, y),
    "clamp_min": lambda x, y: max(x, y),
    "pow": lambda x, y: power(x, y),
    "atan2": lambda x, y: mp.atan2(x, y),
    "logaddexp2": lambda x, y: logsumexp([x * mp.ln2, y * mp.ln2]) / mp.ln2,
}
STEPS = {
    **{n: (lambda a, b, n=n: getattr(torch, n)(a), each(f)) for n, f in UNARY.items()},
    **{n: (getattr(torch, n), each(f)) for n, f in BINARY.items()},
    "softplus": (lambda a, b: F.softplus(a), each(softplus)),
    "logsigmoid": (lambda a, b: F.logsigmoid(a), each(lambda x: -softplus(-x))),
    "entr": (
        lambda a, b: torch.special.entr(a),
        each(lambda x: -x * log(x) if x else 0),
    ),
    "clamp(0)": (lambda a, b: a.clamp(min=0), each(lambda x: max(x, 0))),
    "clamp(-3, 3)": (lambda a, b: a.clamp(-3, 3), each(lambda x: min(max(x, -3), 3))),
    "clamp(1)": (lambda a, b: a.clamp(min=1), each(lambda x: max(x, 1))),
    "hardtanh": (lambda a, b: F.hardtanh(a), each(lambda x: min(max(x, -1), 1))),
    "clamp_(0, 1)": (lambda a, b: a.clone().clamp_(0, 1), each(lambda x: min(max(x, 0), 1))),
    "clamp(0).sqrt": (lambda a, b: a.clamp(min=0).sqrt(), each(lambda x: sqrt(max(x, 0)))),
    "clamp(0).log": (lambda a, b: a.clamp(min=0).log(), each(lambda x: log(max(x, 0)))),
    "clamp(-1, 1).acos": (
        lambda a, b: a.clamp(-1, 1).acos(),
        each(lambda x: mp.acos(min(max(x, -1), 1))),
    ),
    "erfinv": (lambda a, b: a.erfinv(), each(erfinv)),
    "xlog1py": (torch.special.xlog1py, each(lambda x, y: xlogy(x, 1 + y))),
    "mse_loss": (lambda a, b: F.mse_loss(a, b, reduction="none"), each(lambda x, y: (x - y) ** 2)),
    "kl_div": (
        lambda a, b: F.kl_div(a, b, reduction="none"),
        each(lambda x, y: xlogy(y, y) - (y and y * x)),
    ),
    "bce": (
        lambda a, b: F.binary_cross_entropy_with_logits(a, b, reduction="none"),
        each(lambda x, y: (y and y * softplus(-x)) + ((1 - y) and (1 - y) * softplus(x))),
    ),
    "where": (lambda a, b: torch.where(b > 0, a, b), lambda a, b: b),
    "keep finite": (lambda a, b: torch.where(a.isfinite(), a, 0), lambda a, b: [mp.mpf(0)] * 3),
    "nan_to_num": (lambda a, b: a.nan_to_num(0, 0, 0), lambda a, b: [mp.mpf(0)] * 3),
    "** 0.5": (lambda a, b: a**0.5, each(lambda x: power(x, 0.5))),
    "** 1.5": (lambda a, b: a**1.5, each(lambda x: power(x, 1.5))),
    "** 2": (lambda a, b: a**2, each(lambda x: x * x)),
    "** -1": (lambda a, b: a**-1, each(lambda x: div(1, x))),
    "1 - x": (lambda a, b: 1 - a, each(lambda x: 1 - x)),
    "2 * x": (lambda a, b: 2 * a, each(lambda x: 2 * x)),
    "softmax": (lambda a, b: a.softmax(0), softmax),
    "log_softmax": (lambda a, b: a.log_softmax(0), lambda a, b: [x - logsumexp(a) for x in a]),
    "logsumexp": (lambda a, b: a.logsumexp(0).expand(3), lambda a, b: [logsumexp(a)] * 3),
    "logcumsumexp": (
        lambda a, b: a.logcumsumexp(0),
        lambda a, b: [logsumexp(a[: i + 1]) for i in range(3)],
    ),
    "sum": (lambda a, b: a.sum().expand(3), lambda a, b: [total(a)] * 3),
    "amax": (lambda a, b: a.amax(0).expand(3), lambda a, b: [largest(a)] * 3),
    "norm": (lambda a, b: a.norm().expand(3), lambda a, b: [sqrt(total(x * x for x in a))] * 3),
    "mul by the first": (lambda a, b: a * b[:1], lambda a, b: [x * b[0] for x in a]),
    "outer product": (
        lambda a, b: (a[:, None] @ b[None]).sum(1),
        lambda a, b: [total(x * y for y in b) for x in a],
    ),
    "roll": (lambda a, b: a.roll(1), lambda a, b: a[-1:] + a[:-1]),
    "times a mask": (
        lambda a, b: a * keep(),
        lambda a, b: [x * k for x, k in zip(a, KEEP, strict=True)],
    ),
    "mask with 0": (lambda a, b: a.masked_fill(~keep(), 0), masked(0)),
    "mask with 1": (lambda a, b: torch.where(keep(), a, 1), masked(1)),
    "mask with -inf": (lambda a, b: a.masked_fill(~keep(), -inf), masked(-inf)),
}
FLOAT_MASKS = {"where": lambda a, b: b > 0, "keep finite": lambda a, b: a.isfinite()}
FLOAT_MASKS["nan_to_num"] = FLOAT_MASKS["keep finite"]
"""These choose by the float32 values, and the derivative is that of the branch that they took."""

CHOICES = ("maximum", "minimum", "clamp_min", "clamp_max")
SINGULAR = ["sqrt", "log", "log", "exp", "reciprocal", "acos", "div", "** 0.5", "rsqrt"]


def draw(seed, at_edges=True, hard=False):
    """Two rows of operands, and steps that each take the last row and any earlier one.

    A `hard` program has a singular op for certain, and less often ends in a mask.
    """
    rng = random.Random(seed)
    operands = [rng.choice(EDGES) if at_edges else rng.uniform(-1.5, 1.5) for _ in range(6)]
    names = [rng.choice(list(STEPS)) for _ in range(rng.randint(2, 5))]
    endings = ["keep finite", "nan_to_num", "mask with 0", "neg"]
    if hard:
        operands = [x if rng.random() < 0.6 else rng.uniform(0.1, 0.9) for x in operands]
        names = [*names[:1], rng.choice(SINGULAR), *names[2:4]][rng.randrange(2) :]
        endings = ["mask with 0", "keep finite", "square", "exp", "neg"]
    steps = [(name, rng.randrange(2 + i)) for i, name in enumerate([*names, rng.choice(endings)])]
    return torch.tensor(operands).tolist(), steps


def rows_of(steps, x):
    rows = list(x.view(2, 3))
    for name, other in steps:
        rows.append(STEPS[name][0](rows[-1], rows[other]))
    return rows


def loss_of(steps, x):
    return (rows_of(steps, x)[-1] * torch.tensor(WEIGHTS)).sum()


def run(operands, steps, dtype=torch.float32, loss_of=loss_of):
    """The loss and its gradient."""
    x = torch.tensor(operands, dtype=dtype, requires_grad=True)
    loss = loss_of(steps, x)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


def true_derivatives(operands, steps, places):
    """For each place, the partial derivative or None.

    At the end of a domain one side will do, unless two operands tie there, which makes a kink.
    """
    with decomps.use():
        floats = rows_of(steps, torch.tensor(operands))
    chosen = [
        name in FLOAT_MASKS and FLOAT_MASKS[name](floats[i + 1], floats[other]).tolist()
        for i, (name, other) in enumerate(steps)
    ]

    ties = []

    def loss(place=None, step=0):
        point = [mp.mpf(x) + step * (i == place) for i, x in enumerate(operands)]
        rows = [point[:3], point[3:]]
        for (name, other), mask in zip(steps, chosen, strict=True):
            row = STEPS[name][1](rows[-1], rows[other])
            if place is None and name in CHOICES and rows[other] is not rows[-1]:
                ties.extend(a == b for a, b in zip(rows[-1], rows[other], strict=True))
            if mask:
                row = [a if m else b for m, a, b in zip(mask, rows[-1], row, strict=True)]
            rows.append(row)
        return total(x * w for x, w in zip(rows[-1], WEIGHTS, strict=True))

    def derivative(place):
        steps = [side * mp.mpf(size) for side in (1, -1) for size in ("1e-90", "1e-150")]
        found = [q for h in steps if not mp.isnan(q := (loss(place, h) - middle) / h)]
        agree = all(abs(q - found[-1]) <= 1e-9 * (1 + abs(found[-1])) for q in found)
        return (
            float(found[-1])
            if len(found) > 1 + 2 * any(ties) and agree and abs(found[-1]) < 1e30
            else None
        )

    middle = loss()
    return {place: derivative(place) if mp.isfinite(middle) else None for place in places}
