"""A target's host in another process, which may crash or hang."""

import contextlib
import pickle
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

from ....decomps import Profile
from ....opinfos.spec import OpSpec
from ...errors import UsageError
from ..targets.base import Traits
from .replies import Fault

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
        traits = self._load()
        if isinstance(traits, Fault):
            self.close()
            last_words = "".join(f" ({line})" for line in traits.detail.splitlines()[-1:])
            raise UsageError(f"the target {target} failed to import: {traits.got}{last_words}")
        self.traits: Traits = traits

    def call(self, profile: Profile | None, method: str, *arguments: Any) -> Any:
        """What `Host.call` returns, or the `Fault` that ended the worker."""
        if not self.is_loaded:
            try:
                loaded = self._load()
            except UsageError as error:  # It did load once, so the run can go on.
                return Fault("crash", str(error))
            if isinstance(loaded, Fault):
                return loaded
        named = [x.name if isinstance(x, OpSpec) else x for x in arguments]
        return self._exchange(self.timeout, (profile, method, named))

    def close(self, at_once: bool = False) -> None:
        """A later call starts the processes anew."""
        if self._supervisor is not None:
            (process, connection), self._supervisor = self._supervisor, None
            self.is_loaded = False
            connection.close()
            if at_once:
                process.terminate()
            process.wait()

    def _load(self) -> Any:
        self.is_loaded = True
        return self._exchange(max(self.timeout, _LEAST_SECONDS_TO_LOAD), self._target)

    def _exchange(self, seconds: float, message: object) -> Any:
        self._supervisor = self._supervisor or _spawn()
        _, connection = self._supervisor
        try:
            with contextlib.suppress(EOFError, OSError):
                connection.send((seconds, pickle.dumps(message)))
                answer = connection.recv()
                if isinstance(answer, Fault):
                    self.is_loaded = False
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
