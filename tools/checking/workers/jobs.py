"""Sharing the ops among processes, and saying how far they have come."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import loky
import torch
from tqdm import tqdm

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 15


def usual_jobs() -> int:
    return min(int(loky.cpu_count()), 4)


def in_processes(function: Callable[[Any], T], tasks: Iterable[Any], jobs: int) -> Iterator[T]:
    # loky neither forks torch's thread pools, nor runs the user's main script again.
    lifeline, checkers_end = Pipe(duplex=False)
    pool = loky.ProcessPoolExecutor(jobs, initializer=_start_job, initargs=(lifeline,))
    with lifeline, checkers_end:
        try:
            yield from pool.map(function, tasks)
        except BaseException:
            checkers_end.close()
            raise
        finally:
            pool.shutdown()


def _start_job(lifeline: Connection) -> None:
    """The job ends when the checker lets go of the lifeline, as it does even if it is killed."""

    def end_with_the_checker() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_checker, daemon=True).start()
    torch.set_num_threads(1)
    gc.freeze()  # loky collects between tasks, and would walk over all of torch's objects.


def with_progress(results: Iterable[T], total: int, command: str = "check") -> Iterator[T]:
    """A bar on a terminal, and elsewhere a line now and then, so that a CI job is seen to live."""
    stderr = sys.stderr
    if stderr.isatty():
        yield from tqdm(results, total=total, unit="op", leave=False)
        return
    done, finished = 0, threading.Event()

    def write_lines() -> None:
        while not finished.wait(_SECONDS_BETWEEN_LINES):
            print(f"primrefs {command}: {done} of {total} ops done", file=stderr, flush=True)

    threading.Thread(target=write_lines, daemon=True).start()
    try:
        for result in results:
            done += 1
            yield result
    finally:
        finished.set()
