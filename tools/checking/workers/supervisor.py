"""The spawned process that keeps a target apart from the checker.

It never loads the target. It forks a worker that does, relays each message, and replaces a worker
that died without importing torch again. Since it runs none of the target's code, it always notices
when the checker is gone, and then ends the worker and all that the worker started.

A library's process pool does not serve here. pebble misses an exit with status 0, loky misses a
death while the target's own children live, and neither ends a hung worker if the checker is killed.
"""

import atexit
import contextlib
import gc
import os
import pickle
import signal
import sys
import time
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from ....opinfos.ops import SPECS
from ....refs.compat.missing_api import MissingTorchAPI
from ...errors import UsageError
from ..targets.loading import load_target
from .host import Host
from .replies import Fault

_STDERR_BYTES = 2000
_POLL_SECONDS = 0.02
_SECONDS_TO_CLEAN_UP = 2


def main(descriptor: int) -> NoReturn:
    checker, worker, supervisor = Connection(descriptor), None, os.getpid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    gc.freeze()  # Or each worker would walk over torch's objects, and so copy them.
    try:
        while True:
            seconds, message = checker.recv()
            worker = worker or _Worker(checker)
            answer = worker.ask(message, seconds)
            if isinstance(answer, Fault):
                worker = None
            checker.send(answer)
    except (EOFError, OSError):
        if worker is not None:
            worker.dismiss()
    finally:
        if os.getpid() == supervisor:
            if worker is not None:
                worker.kill()
            os._exit(0)
    sys.exit()


class _Worker:
    def __init__(self, checker: Connection) -> None:
        self._checker, self._tail, self._is_busy = checker, b"", False
        self._status: int | None = None
        self._connection, theirs = Pipe()
        self._stderr, stderr = os.pipe()
        self._process = os.fork()
        if self._process == 0:
            os.setpgid(0, 0)
            os.dup2(stderr, 2)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            checker.close()
            self._connection.close()
            _serve(theirs)
        os.setpgid(self._process, self._process)
        theirs.close()
        os.close(stderr)
        os.set_blocking(self._stderr, False)

    def ask(self, message: bytes, seconds: float) -> bytes | Fault:
        self._read_stderr()
        self._tail, self._is_busy = b"", True
        with contextlib.suppress(OSError):
            self._connection.send_bytes(message)
        deadline = time.monotonic() + seconds
        # The end of a pipe proves nothing, as the target's own children may hold it open.
        while not self._has_ended() and time.monotonic() < deadline:
            ready = wait([self._checker, self._connection, self._stderr], _POLL_SECONDS)
            self._read_stderr()
            if self._checker in ready:
                raise EOFError
            if self._connection in ready:
                with contextlib.suppress(EOFError, OSError):
                    answer, self._is_busy = self._connection.recv_bytes(), False
                    return answer
                time.sleep(_POLL_SECONDS)
        return self._death(seconds)

    def _death(self, seconds: float) -> Fault:
        if self._status is None:
            kind, got = "timeout", f"no answer in {seconds:g} s"
        elif self._status < 0:
            kind, got = "crash", f"killed by a signal: {signal.strsignal(-self._status)}"
        else:
            kind, got = "crash", f"an exit with status {self._status}"
        self.kill()
        self._read_stderr()
        self._connection.close()
        os.close(self._stderr)
        return Fault(kind, got).with_stderr(self._tail.decode(errors="replace"))

    def _read_stderr(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._tail = (self._tail + os.read(self._stderr, 1 << 20))[-_STDERR_BYTES:]

    def _has_ended(self, options: int = os.WNOHANG) -> bool:
        if self._status is None:
            ended, status = os.waitpid(self._process, options)
            self._status = os.waitstatus_to_exitcode(status) if ended else None
        return self._status is not None

    def dismiss(self) -> None:
        """Give an idle worker a moment to run the target's exit handlers."""
        self._connection.close()
        deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
        while not self._is_busy and not self._has_ended() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process, signal.SIGKILL)
        if self._status is None:  # It may have left its group.
            os.kill(self._process, signal.SIGKILL)
            self._has_ended(0)


def _serve(connection: Connection) -> NoReturn:
    """Load the target that the first message names, and call its host as the others say."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # This runs after the target's exit handlers, and saves the slow teardown of torch.
    atexit.register(os._exit, 0)
    worker, host = os.getpid(), None
    while True:
        try:
            message = pickle.loads(connection.recv_bytes())
        except EOFError:
            sys.exit()
        answer: Any
        try:
            if host is None:
                host = Host(load_target(message), uncaught=())
                answer = host.traits
            else:
                profile, method, arguments = message
                first = [SPECS[x] if isinstance(x, str) else x for x in arguments[:1]]
                answer = host.call(profile, method, *first, *arguments[1:])
        except (UsageError, MissingTorchAPI) as error:
            answer = error
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        if os.getpid() != worker:  # The target forked as it was imported.
            os._exit(0)
        # Connection.send would put tensors in shared memory, which outlives a crash.
        connection.send_bytes(pickle.dumps(answer))
