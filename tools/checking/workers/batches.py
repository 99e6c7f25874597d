"""Getting a reply to every request in few calls, with each failure pinned on its own request."""

from collections.abc import Sequence
from dataclasses import replace

from ....opinfos.spec import OpSpec
from ...errors import gist
from ..evaluation import Request
from .replies import Fault, Reply
from .runner import Runner

_MOST_DEATHS = 3
"""After so many in a row, the rest of the requests are not run."""

_SPOILED = Fault(
    "aliasing", "changed by a later call", "unchanged", "the result", needs_replay=True
)


def replies_to(
    runner: Runner, spec: OpSpec, requests: Sequence[Request], semantics: str
) -> list[Reply]:
    return _Round(runner, spec, requests, semantics).run()


class _Round:
    def __init__(
        self, runner: Runner, spec: OpSpec, requests: Sequence[Request], semantics: str
    ) -> None:
        self.runner, self.spec, self.requests, self.semantics = runner, spec, requests, semantics
        self.replies: dict[int, Reply] = {}
        self.gradients: bool | None = True if runner.traits.promises_derivatives else None
        """Whether the target takes inputs that require gradients, once that is known."""
        self.plain_errors: set[str] = set()
        """The errors that have come without gradients too."""
        self.deadly_regions: set[str] = set()
        self.has_given_up = False

    def run(self) -> list[Reply]:
        # A batch fails as a whole, so bad calls go alone, and others that may raise go together.
        batches: dict[object, list[int]] = {}
        for number, request in enumerate(self.requests):
            is_alone = request.region == "errors" or not self.runner.traits.batches
            batches.setdefault(number if is_alone else str(request.may_raise), []).append(number)
        for numbers in batches.values():
            self._settle(numbers)
        for number in self.runner.spoiled():
            self.replies[number].faults.append(_SPOILED)
        return [self._final(self.replies[n], request) for n, request in enumerate(self.requests)]

    def _final(self, reply: Reply, request: Request) -> Reply:
        if reply.lacking and not request.may_raise:
            reply.outcome = None
        has_no_backward = request.may_raise or not request.differentiable
        if has_no_backward and not self.runner.traits.promises_derivatives:
            reply.faults = [fault for fault in reply.faults if fault.where != "backward"]
        return reply

    def _attempt(self, numbers: Sequence[int], gradients: bool) -> list[Reply]:
        requests = {number: self.requests[number] for number in numbers}
        return self.runner.attempt(self.spec, requests, self.semantics, gradients)

    def _settle(self, numbers: Sequence[int]) -> None:
        """Run a batch, and split it until each failure has its own request."""
        first = numbers[0]
        if len(numbers) == 1 or self.has_given_up:
            for number in numbers:
                self._settle_alone(number)
            return
        if self.gradients is None and self.runner.refused_gradients:
            self._settle_alone(first)
        with_gradients = self.gradients is not False
        replies = self._attempt(numbers, with_gradients)
        failed = next((reply for reply in replies if reply.failure), None)
        if failed is None:
            self.runner.deaths = 0
            self.replies.update(zip(numbers, replies, strict=True))
            return

        # The first request is the plainest, and shows whether gradients or the op are the cause.
        self._settle_alone(first)
        if with_gradients and self.gradients is False:
            self._settle(numbers[1:])
        elif failed.lacking and self.replies[first].lacking and self._is_ordinary(first):
            self.replies.update({number: Reply() for number in numbers[1:]})
        else:
            # Each death costs a restart or a wait, so such a batch is not halved.
            size = 1 if failed.died else len(numbers) // 2
            for start in range(1, len(numbers), size):
                self._settle(numbers[start : start + size])
            self._blame_the_batch(numbers, failed)

    def _is_ordinary(self, number: int) -> bool:
        return self.requests[number].region == "ordinary"

    def _blame_the_batch(self, numbers: Sequence[int], failed: Reply) -> None:
        """A failure that none of the batch's parts shows is a fault of its own."""
        parts = [self.replies[number] for number in numbers]
        if any(part.failure and (failed.lacking or not part.lacking) for part in parts):
            return
        assert failed.failure is not None
        fault = replace(
            failed.failure,
            where=f"{failed.failure.where}, only in a batch of {len(numbers)} samples",
            batch=[self.requests[number] for number in numbers],
        )
        parts[0].faults.append(fault)

    def _settle_alone(self, number: int) -> None:
        request = self.requests[number]
        if number in self.replies and self.replies[number].alone:
            return
        if self.has_given_up or request.region in self.deadly_regions:
            self.replies[number] = Reply(skipped=True)
            return
        promises = self.runner.traits.promises_derivatives
        gradients = promises or (self.gradients is not False and request.region != "errors")
        (reply,) = self._attempt([number], gradients)
        if reply.error is not None and reply.differentiated and not promises:
            reply = self._without_gradients(number, reply)
        elif reply.outcome and reply.outcome.with_gradients and self.runner.traits.batches:
            self.gradients = True
        self.replies[number] = reply

        if reply.died:
            self.runner.deaths += 1
            self.deadly_regions.add(request.region)
            self.has_given_up = self.runner.deaths >= _MOST_DEATHS
        elif reply.outcome is not None:
            self.runner.deaths = 0

    def _without_gradients(self, number: int, failed: Reply) -> Reply:
        """A target with no autograd still has values. A compile is repeated only to learn that."""
        cause, batches = gist(str(failed.error)), self.runner.traits.batches
        if batches and (self.gradients or cause in self.plain_errors):
            return failed
        (reply,) = self._attempt([number], gradients=False)
        if reply.error is not None:
            self.plain_errors.add(gist(str(reply.error)))
            return reply
        if batches and not reply.died and not self.requests[number].may_raise:
            self.gradients, self.runner.refused_gradients = False, True
        reply.differentiated = not batches
        return reply
