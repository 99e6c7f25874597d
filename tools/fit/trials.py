"""One op on one backend: its samples natively and through its entry, and the choice."""

import functools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...decomps import Profile
from ...opinfos.spec import OpSpec
from ..checking.evaluation import Request
from ..checking.findings import in_one_line
from ..checking.op_check import OpCheck, Plan, Prepared
from ..checking.reports.text import count
from ..checking.source import dtype_name
from ..checking.workers.batches import replies_to
from ..checking.workers.replies import Fault, Reply
from ..checking.workers.runner import Runner
from ..checking.workers.state import standard_state
from .timing import SETTINGS, slowdown

Faults = dict[str, str]
"""What is wrong with one sample: an example of each kind of finding."""

_LEAST_PATIENCE = 20
"""In seconds."""

_NO_RESULT = frozenset({"error", "crash", "timeout"})
_GRAVITY = (_NO_RESULT, {"nan-inf"})
"""Losing a fault of one of these kinds fixes a sample, and gaining one spoils it."""


@dataclass
class Trial:
    op: str
    native: list[Faults]
    has_kernel: bool = True
    fitted: list[Faults] | None = None
    """None if the entry was not tried."""
    costs: dict[str, float] = field(default_factory=dict)
    """The entry's slowdown, in each setting that runs natively."""
    untimed: str | None = None
    """Why the timing failed."""

    @property
    def fixed(self) -> list[Faults]:
        return [old for old, new in self._pairs() if _gravity(new) > _gravity(old)]

    @property
    def spoiled(self) -> list[Faults]:
        return [new for old, new in self._pairs() if _gravity(new) < _gravity(old)]

    def _pairs(self) -> list[tuple[Faults, Faults]]:
        return list(zip(self.native, self.fitted or (), strict=False))

    def is_too_slow(self, limit: float) -> bool:
        return (limit < float("inf") and bool(self.untimed)) or any(
            cost > limit for cost in self.costs.values()
        )

    def is_decomposed(self, limit: float) -> bool:
        harms = self.has_kernel and (self.spoiled or self.is_too_slow(limit))
        return bool(self.fixed) and not harms

    def outcome(self, limit: float) -> list[Faults]:
        return self.fitted if self.fitted and self.is_decomposed(limit) else self.native

    def reason(self, limit: float) -> str:
        if not any(self.native):
            return "every sample passes"
        if not self.has_kernel:
            entry = (
                ""
                if self.fixed
                else f"; nor does its decomposition run: {example(self.fitted or [])}"
            )
            return f"has no kernel: {example(self.native)}{entry}"
        if self.is_too_slow(limit):
            return f"its decomposition {self._cost()}, and --max-slowdown is {limit:g}"
        if self.spoiled:
            return f"decomposing it would spoil {_samples(self.spoiled)}: {example(self.spoiled)}"
        if not self.fixed:
            return f"decomposing it fixes nothing: {example(self.fitted or [])}"
        return f"fixes {_samples(self.fixed)} and {self._cost()}; natively {example(self.fixed)}"

    def _cost(self) -> str:
        if self.untimed:
            return f"could not be timed ({self.untimed})"
        if not self.costs:
            return "has no native time to beat"
        setting = max(self.costs, key=self.costs.__getitem__)
        return f"takes {self.costs[setting]:.1f} times as long as the kernel ({setting})"


def _samples(some: Sequence[Faults]) -> str:
    return count(len(some), "sample")


def _gravity(faults: Faults) -> int:
    """From 0 for no result, by way of a wrong NaN and any other fault, to 3 for a pass."""
    ranks = (rank for rank, kinds in enumerate(_GRAVITY) if faults.keys() & kinds)
    return next(ranks, len(_GRAVITY) + (not faults))


def example(samples: Sequence[Faults]) -> str:
    """The gravest fault, in its shortest instance."""
    faults = min((x for x in samples if x), key=lambda x: (_gravity(x), len(str(x))))
    return faults[_gravest(faults)]


def kinds(samples: Sequence[Faults]) -> Counter[str]:
    """Each sample counts once, by its gravest fault."""
    return Counter(map(_gravest, samples))


def _gravest(faults: Faults) -> str:
    return min(faults, key=lambda kind: _gravity({kind: ""}))


def try_op(
    runner: Runner, spec: OpSpec, dtypes: Sequence[torch.dtype], profile: Profile, limit: float
) -> Trial:
    """The cheap questions come first, since an entry's samples are slow to compile."""
    check = OpCheck(runner, spec, ["aten"], Plan(dtypes, [], "cpu", 0, []))
    with standard_state():
        # torch refuses a bad call during export, before any backend sees it.
        samples = {d: [s for s in check.samples(d) if not s.request.may_raise] for d in dtypes}
        runner.profile = replace(profile, ops=())
        native = {dtype: _faults(check, dtype, some) for dtype, some in samples.items()}
        trial = Trial(spec.name, [faults for some in native.values() for faults in some])
        if not any(trial.native):
            return trial
        trial.has_kernel = all(_runs(samples[dtype], native[dtype]) for dtype in dtypes)
        runner.profile = replace(profile, ops=[spec.name])
        for setting in SETTINGS if trial.has_kernel else ():
            cost = runner.perform(functools.partial(slowdown, spec.name, setting))
            if isinstance(cost, Fault):
                trial.untimed = cost.got
            elif cost is not None:
                trial.costs[setting] = cost
            if trial.is_too_slow(limit):
                return trial
        trial.fitted = [x for dtype, some in samples.items() for x in _faults(check, dtype, some)]
    return trial


def _runs(samples: Sequence[Prepared], found: Sequence[Faults]) -> bool:
    ordinary = [x for s, x in zip(samples, found, strict=True) if s.request.region == "ordinary"]
    return not ordinary or any(not faults.keys() & _NO_RESULT for faults in ordinary)


def _replies(check: OpCheck, requests: Sequence[Request]) -> list[Reply]:
    """A batch that dies is run sample by sample, so the likely causes come apart, and last."""
    replies: dict[int, Reply] = {}

    def run(numbers: Sequence[int]) -> None:
        check.runner.deaths = 0
        found = replies_to(check.runner, check.spec, [requests[n] for n in numbers], "aten")
        replies.update(zip(numbers, found, strict=True))

    firsts = [next(x for x in r.call.args if isinstance(x, Tensor)) for r in requests]
    start = time.monotonic()
    run([n for n, x in enumerate(firsts) if x.ndim and x.numel()])
    # These few cannot take much longer than all the others did, unless the compiler has stalled.
    with check.runner.waiting_at_most(_LEAST_PATIENCE + 2 * (time.monotonic() - start)):
        run([n for n, x in enumerate(firsts) if not x.numel()])
        for number in (n for n, x in enumerate(firsts) if not x.ndim):
            run([number])
    return [replies[number] for number in range(len(requests))]


def _faults(check: OpCheck, dtype: torch.dtype, samples: Sequence[Prepared]) -> list[Faults]:
    replies = _replies(check, [sample.request for sample in samples])
    found = []
    for sample, reply in zip(samples, replies, strict=True):
        _, failed = check.judge(sample, reply, dtype_name(dtype), "aten", has_gradients=False)
        faults = {failure.mismatch.kind: in_one_line(failure) for failure in failed}
        if reply.outcome is None and not faults:
            faults["error"] = "not run after a crash" if reply.skipped else "not implemented"
        found.append(faults)
    return found
