"""Sharing the ops among processes, and saying how far they have come."""

import concurrent.futures
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from tqdm import tqdm

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 15


def usual_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, 4)


def in_processes(function: Callable[[Any], T], tasks: Iterable[Any], jobs: int) -> Iterator[T]:
    # A fork would inherit torch's thread pools in an unusable state.
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    pool = concurrent.futures.ProcessPoolExecutor(jobs, context, _start_job, (lifeline,))
    with lifeline, held, pool:
        try:
            futures = [pool.submit(function, task) for task in tasks]
            for future in futures:
                yield future.result()
        except BaseException:
            held.close()
            raise


def _start_job(lifeline: Connection) -> None:
    """The job ends when the checker lets go of the lifeline, as it does even if it is killed."""

    def end_with_the_checker() -> None:
        lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_checker, daemon=True).start()
    torch.set_num_threads(1)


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
