"""The guard around each call of a target, in whichever process the target lives."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....decomps import Profile
from ....opinfos.oracles.expected import VALUE
from ....opinfos.spec import OpSpec
from ....refs.compat.missing_api import MissingTorchAPI
from ...errors import one_line
from ..evaluation import Depth, Outcome, Request, whole_storage
from ..targets.base import Target
from .replies import Fault, Reply, portable
from .state import flushes_subnormals, standard_state


class Host:
    is_loaded = True

    def __init__(self, target: Target, uncaught: tuple[type[BaseException], ...]) -> None:
        self._target, self.traits = target, target.traits
        self._uncaught: tuple[type[BaseException], ...] = (MissingTorchAPI, *uncaught)
        # A target whose import turns flushing on computes that way for its users too.
        self._flushes = flushes_subnormals() and not self.traits.is_plain
        self._process = os.getpid()
        self._results: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, profile: Profile | None, method: str, *arguments: Any) -> Any:
        """One of the methods below, on a target that has this profile."""
        self._target.profile = profile
        return getattr(self, method)(*arguments)

    def attempt(
        self, spec: OpSpec, requests: Mapping[int, Request], semantics: str, gradients: bool
    ) -> list[Reply]:
        """One call of the target. The numbers are those by which `spoiled` names results."""
        target, batch = self._target, list(requests.values())
        gradients = gradients and (target.profile is None or target.profile.gradients)
        with standard_state(self._flushes) as left:
            most = Depth(spec.oracle.order if gradients else 0)
            depths = [min(target.depth(spec, r), most) for r in batch]
            try:
                outcomes = target.run(spec, batch, depths, semantics)
                replies = [self._reply(*pair) for pair in zip(requests, outcomes, strict=True)]
            except self._uncaught:
                raise
            except Exception as error:
                replies = [self._reply(number, Outcome(error)) for number in requests]
            except BaseException as error:
                replies = [Reply(faults=[Fault("crash", one_line(error))]) for _ in batch]
            finally:
                if os.getpid() != self._process:  # The target forked, and its child came back.
                    os._exit(0)
        if left:
            got = f"{' and '.join(left)} left changed"
            replies[0].faults.append(
                Fault("state", got, "no change", "global state", needs_replay=True)
            )
        for reply, depth in zip(replies, depths, strict=True):
            reply.differentiated, reply.alone = depth > Depth.VALUE, len(batch) == 1
        return replies

    def _reply(self, number: int, outcome: Outcome | None) -> Reply:
        if outcome is None:
            return Reply()
        if outcome.error is not None and not outcome.results:
            lacking = self._target.lacks(outcome.error)
            return Reply(replace(outcome, error=portable(outcome.error)), lacking=lacking)
        faults = [] if outcome.error is None else [Fault.of(outcome.error, "backward")]
        results = outcome.results
        if not self.traits.is_plain:
            results = {quantity: _copy(x) for quantity, x in results.items()}
            self._results[number] = outcome.results[VALUE], results[VALUE]
        return Reply(replace(outcome, error=None, results=results), faults)

    def spoiled(self) -> list[int]:
        """The results that have changed since they came back. All are then forgotten."""
        results, self._results = self._results, {}
        return [number for number, pair in results.items() if not _is_intact(*pair)]

    def lines(self, spec: OpSpec, method: str, *arguments: Any) -> Any:
        """The target's `source` or `batch_source`."""
        return getattr(self._target, method)(spec, *arguments)

    def perform(self, job: Callable[[Target], Any]) -> Any:
        with standard_state(self._flushes):
            try:
                return job(self._target)
            except self._uncaught:
                raise
            except Exception as error:
                return Fault.of(error)

    def close(self) -> None:
        self._results.clear()


def _copy(x: Tensor) -> Tensor:
    """A plain tensor with the same strides, which the target can no longer reach."""
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    whole_storage(copy).zero_()
    # An expanded dimension can be written only once.
    once = tuple(slice(None) if stride else slice(1) for stride in x.stride())
    copy[once].copy_(x.detach()[once])
    return copy


def _is_intact(result: Tensor, kept: Tensor) -> bool:
    try:
        return torch.equal(*(whole_storage(x).view(torch.uint8) for x in (_copy(result), kept)))
    except Exception:
        return False
