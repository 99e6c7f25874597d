"""Where a target runs, and what it is shown of a request."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from ....decomps import Profile
from ....opinfos.oracles.cases import Arguments, Case
from ....opinfos.spec import OpSpec
from ...errors import UsageError
from ..evaluation import Request
from ..source import Snippet
from ..targets.base import Target, Traits
from ..targets.loading import PLAIN_TARGETS, load_target
from .host import Host
from .remote import RemoteHost
from .replies import Fault, Reply

DEFAULT_TIMEOUT = 300.0


class Runner:
    def __init__(self, target: Any, timeout: float | None, ops_are_named: bool = True) -> None:
        self.target, self.timeout = target, timeout
        self.is_portable = isinstance(target, str) and ops_are_named
        """Whether another process can do the same, given only names."""
        self.deaths = 0
        """How many samples in a row the target has died on."""
        self.refused_gradients = False
        """Whether it has raised for no other reason than that its inputs required gradients."""
        self.host: Host | RemoteHost = self._remote_host() or self._local_host()
        self.profile: Profile | None = None
        """The target is given it with each call, and is judged by it."""

    @property
    def traits(self) -> Traits:
        if self.profile and not self.profile.gradients:
            return replace(self.host.traits, promises_derivatives=False)
        return self.host.traits

    def perform(self, job: Callable[[Target], Any]) -> Any:
        """What a picklable job finds out about the target, or the `Fault` that ends it."""
        return self.host.call(self.profile, "perform", job)

    def spoiled(self) -> list[int]:
        answer = self.host.call(self.profile, "spoiled") if self.host.is_loaded else []
        return [] if isinstance(answer, Fault) else answer

    @contextlib.contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        """A shorter timeout. A target in this process has none."""
        if isinstance(self.host, Host):
            yield
            return
        usual, self.host.timeout = self.host.timeout, min(self.host.timeout, seconds)
        try:
            yield
        finally:
            self.host.timeout = usual

    def _remote_host(self) -> RemoteHost | None:
        if not self.is_portable or not hasattr(os, "fork"):
            return None
        if self.timeout is None and self.target in PLAIN_TARGETS:
            return None
        try:
            return RemoteHost(self.target, self.timeout or DEFAULT_TIMEOUT)
        except UsageError:
            # This program may itself have made the module, or registered the backend.
            place = self.target.rpartition(":")[0]
            if place != "compile" and place not in sys.modules:
                raise
            self.is_portable = False
            return None

    def _local_host(self) -> Host:
        host = Host(load_target(self.target), uncaught=(KeyboardInterrupt,))
        if self.timeout is not None and not hasattr(os, "fork"):
            raise UsageError("a timeout needs a worker process, which cannot be forked on Windows")
        if self.timeout is not None:
            raise UsageError("a timeout needs a target and ops that a worker can load by name")
        return host

    def attempt(
        self, spec: OpSpec, requests: Mapping[int, Request], semantics: str, gradients: bool
    ) -> list[Reply]:
        is_local = isinstance(self.host, Host)
        if not (is_local and self.traits.is_plain):
            requests = {number: _without_answers(request) for number, request in requests.items()}
        with _quiet() if is_local and self.traits.batches else contextlib.nullcontext() as stderr:
            answer = self.host.call(self.profile, "attempt", spec, requests, semantics, gradients)
        if isinstance(answer, Fault):
            alone = len(requests) == 1
            return [Reply(None, [answer], differentiated=gradients, alone=alone) for _ in requests]
        for reply in answer:
            if stderr and reply.died:
                reply.faults[0] = reply.faults[0].with_stderr(stderr.getvalue())
        return list(answer)

    def lines(self, spec: OpSpec, method: str, *arguments: Any) -> list[str]:
        """The target's `source` or `batch_source`. Empty if the target no longer loads."""
        answer = self.host.call(self.profile, "lines", spec, method, *arguments)
        return [] if isinstance(answer, Fault) else list(answer)

    def source(self, spec: OpSpec, call: Arguments, semantics: str, snippet: Snippet) -> list[str]:
        return self.lines(spec, "source", call, semantics, snippet)


@dataclass
class _Directions:
    """The part of a case that differentiating needs."""

    cotangent: Tensor
    tangents: dict[int, Tensor]

    def tangent(self, position: int) -> Tensor:
        return self.tangents[position]


def _without_answers(request: Request) -> Request:
    """It can be pickled, and a backward that writes to its upstream gradient spoils only a copy."""
    case = request.case
    if case is None:
        return request
    tangents = {position: case.tangent(position) for position in case.differentiable}
    return replace(request, case=cast(Case, _Directions(case.cotangent.clone(), tangents)))


@contextlib.contextmanager
def _quiet() -> Iterator[io.StringIO]:
    """Tracers log pages about each call that they refuse, and the finding says it in a line."""
    previous, stderr = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(stderr):
            yield stderr
    finally:
        logging.disable(previous)
