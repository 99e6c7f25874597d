"""Running the rows of `cuda.py` until a deadline, and saving each as it ends."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cuda_rows import RESULT, STEPS, CannotStart, Row

_VERSION = 1


class Progress:
    """One file holds all that has been done, so it alone need go to another machine."""

    def __init__(self, folder: Path, fingerprint: str, request: str) -> None:
        self.path, self._fingerprint, self._request = folder / "progress.json", fingerprint, request
        self._rows: dict[str, dict[str, Any]] = {step: {} for step in STEPS}
        self._unfinished = {request}
        try:
            saved = json.loads(self.path.read_bytes()) if self.path.exists() else None
            if saved is not None and saved["version"] != _VERSION:
                raise ValueError(f"this release reads version {_VERSION}")
            if saved is not None and saved["fingerprint"] == fingerprint and saved["unfinished"]:
                self._rows = {step: dict(saved["rows"][step]) for step in STEPS}
                self._unfinished.update(saved["unfinished"])
        except (ValueError, LookupError, TypeError) as error:
            raise CannotStart(f"cannot go on from {self.path}: {error!r}") from error
        self._save()
        # A run that is killed must not seem to have made an older report.
        for step, suffixes in {"summary": ("txt",), **STEPS}.items():
            for suffix in suffixes:
                (folder / f"{step}.{suffix}").unlink(missing_ok=True)

    def has(self, row: Row) -> bool:
        return row.name in self._rows[row.step]

    def add(self, row: Row, status: int, log: str, result: str | None) -> None:
        self._rows[row.step][row.name] = {"status": status, "log": log, "result": result}
        self._save()

    def finish(self) -> None:
        """When no run is left unfinished, the next one starts afresh."""
        self._unfinished.remove(self._request)
        self._save()

    def verdict(self, step: str, rows: Sequence[Row]) -> str:
        statuses = [self._rows[step][row.name]["status"] for row in rows if self.has(row)]
        failed, left = sum(map(bool, statuses)), len(rows) - len(statuses)
        words = [f"FAILED in {failed} of {len(rows)} rows, see {step}.txt"] if failed else []
        words += [f"{left} of {len(rows)} rows are left"] if left else []
        return "; ".join(words) or "passed"

    def _save(self) -> None:
        heading = {"version": _VERSION, "fingerprint": self._fingerprint}
        saved = {**heading, "unfinished": sorted(self._unfinished), "rows": self._rows}
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(saved))
        draft.replace(self.path)


class Runner:
    """Leaving its block waits for the rows under way, and at the deadline kills them."""

    def __init__(self, progress: Progress, scratch: Path, deadline: float) -> None:
        self._progress, self._scratch, self._deadline = progress, scratch, deadline
        self._running: dict[subprocess.Popen[bytes], tuple[Row, Path]] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: object, *details: object) -> None:
        try:
            if error is None:
                self._wait(fewer_than=1)
        finally:
            for process in self._running:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def stop(self) -> None:
        self._deadline = time.monotonic()

    def run(self, rows: Sequence[Row], jobs: int) -> None:
        """Returns when the last row has started, so that the next step can fill the idle cores."""
        for row in rows:
            if not self._progress.has(row) and self._wait(fewer_than=jobs):
                self._start(row, is_alone=jobs == 1)

    def _start(self, row: Row, is_alone: bool) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        threads = ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *row.arguments],
                cwd=folder,
                env=dict.fromkeys(() if is_alone else threads, "1") | dict(os.environ),
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._running[process] = row, folder

    def _wait(self, fewer_than: int) -> bool:
        """False if the time ran out first."""
        while True:
            for process in [each for each in self._running if each.poll() is not None]:
                self._save(process.returncode, *self._running.pop(process))
            is_in_time = time.monotonic() < self._deadline
            if len(self._running) < fewer_than or not is_in_time:
                return is_in_time
            time.sleep(0.1)

    def _save(self, status: int, row: Row, folder: Path) -> None:
        result = (folder / RESULT).read_text("utf-8") if (folder / RESULT).exists() else None
        self._progress.add(row, status, (folder / "log").read_text("utf-8", "replace"), result)
        print(f"{row.step} {row.name}: {'FAILED' if status else 'passed'}", file=sys.stderr)
