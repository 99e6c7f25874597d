"""A target given by name runs in a worker, whose death is a finding and which never lingers."""

import os
import pickle
import signal
import subprocess
import sys
import time

import pytest
import torch
from support import run_python

from primrefs.tools import check
from primrefs.tools.checking.reports.text import by_cause, render
from primrefs.tools.checking.workers import remote, replies

UNRULY = """
import ctypes, os, signal, sys, threading, time, torch
aten = torch.ops.aten

def at_nan(op, act):
    def entry(*args):
        if args[0].isnan().any():
            print("last words", file=sys.stderr)
            act()
        return op(*args)
    return entry

def abort_beside_a_child():
    if os.fork() == 0:
        time.sleep(600)
    os.abort()

def noisy():
    print("out" * 10**5)
    print("err" * 10**5, file=sys.stderr)
    assert sys.stdin.read() == ""
    os.fork()

def unpicklable():
    class Local(Exception):
        pass
    error = Local("it holds a lock")
    error.lock = threading.Lock()
    raise error

def interrupt():
    raise KeyboardInterrupt

def subclassed(*args):
    return aten.xlogy(*args).as_subclass(type("Local", (torch.Tensor,), {}))

table = {
    aten.relu.default: at_nan(aten.relu, lambda: ctypes.string_at(0)),
    aten.sigmoid.default: at_nan(aten.sigmoid, abort_beside_a_child),
    aten.hardtanh.default: at_nan(aten.hardtanh, lambda: os._exit(0)),
    aten.nan_to_num.default: at_nan(aten.nan_to_num, interrupt),
    aten.softplus.default: at_nan(aten.softplus, unpicklable),
    aten.minimum.default: at_nan(aten.minimum, noisy),
    aten.maximum.default: lambda x, y: (n for n in ()),
    aten.xlogy.Tensor: subclassed,
}

def spin():
    open(f"{os.getpid()}.pid", "w").close()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(600)  # It keeps the interpreter's lock.

hanging = {op: at_nan(op, spin) for op in (aten.relu.default, aten.sigmoid.default)}

def backend(function, inputs):
    if any(x.isnan().any() for x in inputs):
        sys.exit("last words")
    return function
"""
PRIMREFS = "import sys; from primrefs.tools.cli import main; sys.exit(main())"
NARROW = {"dtypes": ["float32"], "regions": ["ordinary", "special values"]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "unruly.py").write_text(UNRULY)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hung_workers(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def is_gone(process):
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


def test_each_death_is_a_finding_and_the_run_goes_on(capfd):
    wanted = {
        "relu": ("crash", "killed by a signal: Segmentation fault"),
        "sigmoid": ("crash", "killed by a signal: Abort"),
        "hardtanh": ("crash", "an exit with status 0"),
        "nan_to_num": ("crash", "KeyboardInterrupt"),
        "softplus": ("error", "Local: it holds a lock"),
        "maximum": ("error", "TypeError: the result is a generator"),
    }
    report = check("unruly.py:table", ops=[*wanted, "minimum", "xlogy"], **NARROW)
    found = {finding.op: finding for finding in by_cause(report.failures)}
    assert found.keys() == wanted.keys(), render(report)
    for op, (kind, got) in wanted.items():
        assert (found[op].kind, found[op].got[: len(got)]) == (kind, got)
    assert found["relu"].detail == found["hardtanh"].detail == "last words"
    assert all(cell.judged["gradient"] for cell in report.cells if cell.op != "maximum")
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_crash_is_reproduced():
    (finding,) = check("unruly.py:table", ops=["relu"], **NARROW).failures
    assert run_python("-c", finding.reproducer).returncode == -signal.SIGSEGV


@pytest.mark.slow
def test_a_batchs_death_is_pinned_on_its_sample():
    (finding,) = check("unruly.py:backend", ops=["relu"], **NARROW).failures
    assert (finding.kind, finding.region) == ("crash", "special values")
    assert finding.got == "SystemExit: last words"


@pytest.mark.slow
def test_a_hang_is_a_finding(folder):
    report = check("unruly.py:hanging", ops=["relu"], timeout=3, **NARROW)
    (finding,) = report.failures
    assert (finding.kind, finding.got, finding.detail) == (
        "timeout",
        "no answer in 3 s",
        "last words",
    )
    assert [*map(is_gone, hung_workers(folder))] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import os; os.write(2, b'no driver'); os.abort()", r"Abort.*\(no driver\)"),
        ("import time; time.sleep(600)", "no answer in 1 s"),
    ],
    ids=["crash", "hang"],
)
def test_a_death_at_import_is_bad_usage(folder, monkeypatch, source, message):
    monkeypatch.setattr(remote, "_LEAST_SECONDS_TO_LOAD", 0)
    (folder / "dying.py").write_text(source)
    with pytest.raises(ValueError, match=f"failed to import: .*{message}"):
        check("dying.py:table", timeout=1 if "sleep" in source else None)


@pytest.mark.slow
def test_a_module_that_only_this_program_has_is_checked_here(monkeypatch):
    module = type(sys)("made_here")
    module.table = {torch.ops.aten.relu.default: torch.relu}
    monkeypatch.setitem(sys.modules, "made_here", module)
    assert check("made_here:table", ops=["relu"], **NARROW).passed


@pytest.mark.slow
@pytest.mark.parametrize(("number", "jobs"), [(signal.SIGINT, 1), (signal.SIGKILL, 2)])
def test_stopping_the_checker_leaves_no_worker(folder, number, jobs):
    arguments = f"check --target unruly.py:hanging --ops relu --dtypes float32 --jobs {jobs}"
    # A shell's background job inherits an ignored Ctrl-C.
    hear = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    with subprocess.Popen([sys.executable, "-c", hear + PRIMREFS, *arguments.split()]) as checker:
        try:
            wait_until(lambda: hung_workers(folder))
        finally:
            checker.send_signal(number)
    assert checker.returncode == (130 if number == signal.SIGINT else -number)
    wait_until(lambda: all(map(is_gone, hung_workers(folder))))


def test_an_error_keeps_each_of_its_built_in_bases_on_the_way_back():
    class Both(TypeError, NotImplementedError):
        pass

    error = pickle.loads(pickle.dumps(replies.portable(Both("no"))))
    assert all(isinstance(error, base) for base in (TypeError, NotImplementedError, RuntimeError))
    assert not isinstance(error, ValueError)


AS_ON_WINDOWS = """
import os, signal, sys, torch, torch._dynamo

for name in ("fork", "register_at_fork", "setpgid", "killpg", "WNOHANG"):
    delattr(os, name)
del signal.SIGKILL
sys.modules.update(resource=None, fcntl=None)
from primrefs.tools.cli import main

open("empty.py", "w").close()
check = "check --target unruly.py:table --ops relu --dtypes float32 --regions ordinary"
assert main(check.split()) == 0
for command in ("watch", "run"):
    try:
        main([command, "empty.py"])
    except SystemExit as ending:
        assert not ending.code
sys.exit(main([*check.split(), "--timeout", "5"]))
"""


@pytest.mark.slow
def test_without_fork_the_commands_run_and_a_timeout_is_refused():
    done = run_python("-c", AS_ON_WINDOWS)
    assert (done.returncode, "PASSED" in done.stdout) == (2, True), done.stderr
    assert "primrefs watch: " in done.stderr
    assert done.stderr.endswith("needs a worker process, which cannot be forked on Windows\n")
