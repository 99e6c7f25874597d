"""The benchmark's command line. It exits 1 if one of our results is wrong, and 2 for bad usage."""

import argparse
import importlib.metadata
import itertools
import json
import platform
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from primrefs.opinfos.ops import SPECS
from primrefs.tools.checking.checker import require_device
from primrefs.tools.errors import UsageError, unknown
from primrefs.tools.files import require_writable, write_whole

from .page import blocks
from .parts import PARTS, backend_row
from .timing import keep_freed_memory
from .trial import WrongResult
from .work import Task, works_of


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dev.bench",
        description="Time use(), our backend and the refs beside eager torch and stock Inductor.",
        allow_abbrev=False,
    )
    parser.add_argument("--ops", metavar="A,B", help="all by default")
    parser.add_argument("--call", metavar="NAME", help="only this row's call, such as 'x ** 1.5'")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--parts", metavar="A,B", help=f"of {', '.join(PARTS)}; all by default")
    extent.add_argument(
        "--quick",
        action="store_true",
        help="one backend row for each of the ops, by default clamp, pow and logsumexp",
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--json", metavar="FILE", help="write the figures, after each part")
    return parser


def _chosen(what: str, text: str | None, choices: Iterable[str]) -> list[str]:
    valid = list(dict.fromkeys(choices))
    names = valid if text is None else text.replace(",", " ").split() or [text]
    for name in names:
        if name not in valid:
            raise UsageError(unknown(what, name, valid))
    return list(dict.fromkeys(names))


def _machine(device: str) -> dict[str, Any]:
    on_gpu = torch.device(device).type == "cuda"
    # Not every torch release can name the processor.
    processor: Any = getattr(torch.cpu, "get_capabilities", dict)()
    name = processor.get("cpu_name") or platform.machine()
    cpu = f"{name}, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": device,
        "hardware": torch.cuda.get_device_name(device) if on_gpu else cpu,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "primrefs": importlib.metadata.version("primrefs"),
    }


def _run(options: argparse.Namespace) -> None:
    listed = "clamp,pow,logsumexp" if options.quick and options.ops is None else options.ops
    ops = _chosen("op", listed, SPECS)
    parts = ["backend"] if options.quick else _chosen("part", options.parts, PARTS)
    require_device(options.device)
    if options.json is not None:
        require_writable(options.json)

    works = [work for op in ops for work in works_of(op)]
    if options.call is not None:
        if options.call not in (names := [work.name for work in works]):
            raise UsageError(unknown("call", options.call, names))
        works = [works[names.index(options.call)]]

    keep_freed_memory()
    machine, found = _machine(options.device), {}
    # Stock Inductor's cache would serve code for another vector width.
    torch.compiler.config.cache_key_tag = machine["hardware"]
    print(", ".join(f"{key}: {value}" for key, value in machine.items()))
    print("Times are median ms, with half of the distance between the quartiles.")
    for part in parts:
        if options.quick:
            firsts = (next(each) for _, each in itertools.groupby(works, lambda work: work.op))
            rows: Iterable[Any] = (backend_row(Task(work), options.device) for work in firsts)
        else:
            rows = PARTS[part](works, options.device)
        found[part] = list(tqdm(rows, desc=part, unit=" rows", leave=False, disable=None))
        if options.json is not None:
            report = {"format": "primrefs-bench", "version": 1, **machine, "parts": found}
            write_whole(options.json, json.dumps(report, indent=1) + "\n")
        for name, table in blocks({part: found[part]}).items():
            print(f"\n## {name}\n\n{table}", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _run(_parser().parse_args(arguments))
    except (UsageError, WrongResult) as error:
        print(f"primrefs: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
