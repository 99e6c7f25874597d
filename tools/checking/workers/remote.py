"""A target's host in another process, with the methods of one in this process."""

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ....decomps import Profile
from ....opinfos.spec import OpSpec
from ...errors import UsageError
from ..evaluation import Request
from ..targets.base import Target, Traits
from .replies import Fault, Reply

_LEAST_SECONDS_TO_LOAD = 20

# multiprocessing's own spawn would run the user's main script again.
_START = f"""
import sys
descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from {__package__}.supervisor import main
main(int(descriptor))
"""


class RemoteHost:
    def __init__(self, target: str, timeout: float) -> None:
        self._target, self.timeout = target, timeout
        self._supervisor: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._is_loaded = False
        self._profile: Profile | None = None
        traits = self._load()
        if isinstance(traits, Fault):
            self.close()
            last_words = "".join(f" ({line})" for line in traits.detail.splitlines()[-1:])
            raise UsageError(f"the target {target} failed to import: {traits.got}{last_words}")
        self.traits: Traits = traits

    def attempt(
        self, spec: OpSpec, requests: Mapping[int, Request], semantics: str, gradients: bool
    ) -> list[Reply]:
        answer = self._call("attempt", spec.name, requests, semantics, gradients)
        if isinstance(answer, Fault):
            alone = len(requests) == 1
            return [Reply(None, [answer], differentiated=gradients, alone=alone) for _ in requests]
        return list(answer)

    def spoiled(self) -> list[int]:
        answer = self._call("spoiled") if self._is_loaded else []
        return [] if isinstance(answer, Fault) else answer

    def lines(self, spec: OpSpec, method: str, *arguments: Any) -> Sequence[str]:
        """Empty if the target no longer loads."""
        answer = self._call("lines", spec.name, method, *arguments)
        return [] if isinstance(answer, Fault) else list(answer)

    def follow(self, profile: Profile | None) -> None:
        if profile != self._profile:
            self._profile = profile
            self._call("follow", profile)

    def perform(self, job: Callable[[Target], Any]) -> Any:
        return self._call("perform", job)

    def close(self, at_once: bool = False) -> None:
        """A later call starts the processes anew."""
        if self._supervisor is not None:
            (process, connection), self._supervisor = self._supervisor, None
            self._is_loaded = False
            connection.close()
            if at_once:
                process.terminate()
            process.wait()

    def _call(self, method: str, *arguments: Any) -> Any:
        if not self._is_loaded:
            try:
                loaded = self._load()
            except UsageError as error:  # It did load once, so the run can go on.
                return Fault("crash", str(error))
            if isinstance(loaded, Fault):
                return loaded
        return self._exchange(self.timeout, method, arguments)

    def _load(self) -> Any:
        self._is_loaded = True
        seconds = max(self.timeout, _LEAST_SECONDS_TO_LOAD)
        return self._exchange(seconds, "load", [self._target, self._profile])

    def _exchange(self, seconds: float, method: str, arguments: Sequence[Any]) -> Any:
        self._supervisor = self._supervisor or _spawn()
        _, connection = self._supervisor
        try:
            with contextlib.suppress(EOFError, OSError):
                connection.send((seconds, pickle.dumps((method, arguments))))
                answer = connection.recv()
                if isinstance(answer, Fault):
                    self._is_loaded = False
                elif isinstance(answer := pickle.loads(answer), Exception):
                    raise answer
                return answer
        except BaseException:
            self.close(at_once=True)
            raise
        self.close(at_once=True)
        return Fault("crash", "the worker's parent process ended")


def _spawn() -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            # Ctrl-C and a kill of the checker's group must leave it alive to end the worker.
            start_new_session=True,
        )
    return process, ours
