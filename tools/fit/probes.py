"""What a backend's primitives and its optimizer do with special numbers."""

import functools
import operator
from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...decomps.table.lowering.stand_ins import STAND_INS
from ..checking.targets.base import Target
from ..checking.targets.programs import Exported
from ..checking.workers.replies import Fault
from ..checking.workers.runner import Runner
from ..errors import UsageError


class Probe(NamedTuple):
    subject: str
    """A field of `Profile`, or a primitive that one may list as untrusted."""
    formula: str
    """With a place for each operand."""
    function: Callable[..., Tensor]
    points: Sequence[Sequence[float]]
    alone: bool = False
    """It is likely not to compile, and would take the others with it."""


_SPECIAL = (nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 3e38, -3e38)
_SINGLES = [(x,) for x in _SPECIAL]
_PAIRS = [(a, b) for a in _SPECIAL[:4] for b in _SPECIAL[:4]]


def _compare(name: str, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(getattr(operator, name)(a, b), torch.full((), 1.0), torch.full((), 0.0))


def _select(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 1, a, b)


def _amax(repeats: int, a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b] * repeats, 1).amax(1)


def _padded(x: Tensor) -> Tensor:
    return torch.constant_pad_nd(x, [1, 0], -inf)[:1]


def _in_float64(x: Tensor, y: Tensor) -> Tensor:
    return ((x.double() + y.double()).abs() - x.double()).float()


PROBES = (
    Probe("float64", "abs({0} + {1}) - {0} in float64", _in_float64, [(1, 2**-40)], alone=True),
    Probe("log1p", "log1p({})", torch.log1p, [(1e-8,), (1e-3,), (-1,), (inf,), (nan,)]),
    Probe("subnormals", "{} * {}", operator.mul, [(2**-130, 1), (2**-100, 2**-30)]),
    Probe("subnormals", "exp({})", torch.exp, [(-88,)]),
    Probe("reassociates", "{0} - (({0} + 1) - 1)", lambda x: x - ((x + 1) - 1), [(1e-8,)]),
    Probe("where", "where(true, {}, {})", _select, [(-0.0, 1), (nan, 1), (inf, 1)]),
    *(
        Probe(name, f"{{}} {sign} {{}}", functools.partial(_compare, name), _PAIRS)
        for name, sign in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="))
    ),
    *(
        Probe(name, f"{name}({{}})", getattr(torch, name), _SINGLES)
        for name in ("neg", "exp", "log", "sqrt")
    ),
    # A long row meets vectorized code.
    *(Probe("amax", "amax([{}, {}])", functools.partial(_amax, n), _PAIRS) for n in (1, 10)),
    Probe("constant_pad_nd", "a pad of [{}] with -inf", _padded, [(1,)], alone=True),
)
_PLAINEST = Probe("", "{} + {}", operator.add, [(1, 2)])


def probe(runner: Runner) -> dict[str, str]:
    """For each subject that departs from IEEE arithmetic, the first sign of that."""
    if not runner.perform(_takes_programs):
        raise UsageError(
            f"fit cannot give {runner.traits.name} an exported program to compile; "
            "choose onnxruntime, or make a target with primrefs.tools.exported"
        )
    together = [n for n, each in enumerate(PROBES) if not each.alone]
    found = runner.perform(functools.partial(_run, together))
    results = {} if isinstance(found, Fault) else dict(zip(together, found, strict=True))
    if not results and isinstance(fault := runner.perform(_add), Fault):
        raise UsageError(f"the target {runner.traits.name} cannot add two tensors: {fault.got}")
    faults: dict[str, str] = {}
    for number, each in enumerate(PROBES):
        if number not in results:
            found = runner.perform(functools.partial(_run, [number]))
            results[number] = found if isinstance(found, Fault) else found[0]
        if sign := _first_fault(each, results[number]):
            faults.setdefault(each.subject, sign)
    return faults


def fields_for(faults: dict[str, str]) -> dict[str, Any]:
    """The arguments of the `Profile`. An exported program has no gradients and no strides."""
    return {
        "gradients": False,
        "strides": False,
        **{name: name not in faults for name in ("float64", "log1p", "subnormals")},
        "reassociates": "reassociates" in faults,
        "untrusted": [name for name in STAND_INS if name in faults],
    }


def _first_fault(probe: Probe, got: list[float] | Fault) -> str | None:
    if isinstance(got, Fault):
        return f"{_shown(probe, probe.points[0])} fails: {got.got}"
    wanted = probe.function(*_operands(probe)).tolist()
    for point, a, b in zip(probe.points, got, wanted, strict=False):
        # Equal texts tell NaN and the two zeros apart as `==` does not.
        if str(a) != str(b) and not abs(a - b) < abs(b) * 1e-6:
            return f"{_shown(probe, point)} is {a:.7g}, not {b:.7g}"
    return None


def _shown(probe: Probe, point: Sequence[float]) -> str:
    return probe.formula.format(*(f"{x:.3g}" for x in point))


def _operands(probe: Probe) -> list[Tensor]:
    return [torch.tensor(xs, dtype=torch.float32) for xs in zip(*probe.points, strict=True)]


# These run where the target lives.


def _takes_programs(target: Target) -> bool:
    return isinstance(target, Exported) and not target.traits.is_ours


def _run(numbers: Sequence[int], target: Target) -> list[list[float]]:
    return _results([PROBES[number] for number in numbers], target)


def _add(target: Target) -> list[list[float]]:
    return _results([_PLAINEST], target)


def _results(probes: Sequence[Probe], target: Target) -> list[list[float]]:
    assert isinstance(target, Exported)
    operands = [_operands(probe) for probe in probes]

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        return tuple(p.function(*(next(given) for _ in p.points[0])) for p in probes)

    inputs = [x for some in operands for x in some]
    results = target.wrap(function, inputs, "aten")(*inputs)
    results = [results] if isinstance(results, Tensor) else results
    return [y.float().flatten().tolist() for _, y in zip(probes, results, strict=True)]
