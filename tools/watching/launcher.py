"""Runs a script or module in this process, as the `python` command would."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import UsageError

Ending = SystemExit | KeyboardInterrupt
"""What to raise for this process to end as the program would have."""

_HOOKS = ("primrefs.tools.", "primrefs.decomps.compat.dispatcher", "primrefs.decomps.eager.")


def run(program: str, arguments: Sequence[str], is_module: bool) -> Ending:
    """Returns once the program's threads have ended too, and its last words are on stderr."""
    start = _module(program) if is_module else _script(program)
    sys.argv = ["-m" if is_module else program, *arguments]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    ending: Ending = SystemExit(0)
    try:
        start(vars(main))
    except SystemExit as exit:
        ending = _after_exit(exit)
    except BaseException as error:
        _show(error)
        ending = KeyboardInterrupt() if isinstance(error, KeyboardInterrupt) else SystemExit(1)
    try:
        # Unlike a plain join, this first tells the idle threads of executors to leave.
        vars(threading)["_shutdown"]()
    except KeyboardInterrupt as error:
        _show(error)
    return ending


def _module(name: str) -> Callable[[dict[str, Any]], None]:
    _search_first(os.getcwd())
    return lambda namespace: vars(runpy)["_run_module_as_main"](name)


def _script(path: str) -> Callable[[dict[str, Any]], None]:
    file = os.path.join(os.getcwd(), path)
    if path and pkgutil.get_importer(file) is not None:  # a directory or a zip file
        _search_first(file, always=True)
        return lambda namespace: vars(runpy)["_run_module_as_main"]("__main__", alter_argv=False)
    try:
        with open(path, "rb") as stream:
            source = stream.read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    _search_first(os.path.dirname(os.path.realpath(file)))

    def start(namespace: dict[str, Any]) -> None:
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        namespace.update(__file__=file, __cached__=None, __loader__=loader)
        exec(compile(source, file, "exec", dont_inherit=True), namespace)

    return start


def _search_first(folder: str, always: bool = False) -> None:
    """Put `folder` where Python put that of the `primrefs` command, unless told not to."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _after_exit(exit: SystemExit) -> SystemExit:
    if isinstance(exit.__context__, vars(runpy)["_Error"]):
        raise UsageError(str(exit.__context__))
    if exit.code is None or isinstance(exit.code, int):
        return SystemExit(exit.code or 0)
    print(exit.code, file=sys.stderr)
    return SystemExit(1)


def _drop_hooks(trace: types.TracebackType | None) -> None:
    """Take out the frames by which our hooks passed a call on, and torch's that they called."""
    is_relayed = False
    while trace is not None and (inner := trace.tb_next) is not None:
        module = str(inner.tb_frame.f_globals.get("__name__"))
        is_relayed = module.startswith(_HOOKS) or (is_relayed and module == "torch._ops")
        if is_relayed:
            trace.tb_next = inner.tb_next
        else:
            trace = inner


def _show(error: BaseException) -> None:
    """Print the traceback that Python would, which has none of this file's frames."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    _drop_hooks(trace)
    sys.excepthook(type(error), error.with_traceback(trace), trace)
