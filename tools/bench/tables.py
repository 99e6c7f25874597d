"""The benchmark's rows as Markdown tables."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from ...opinfos.ops import SPECS
from ..pages.reference import markdown_table
from .parts import Row
from .work import TINY

PRESETS = ("stable", "aten")
_MIB = 2**20

_CLAMPS = ("clamp", "clamp_min", "clamp_max", "clamp_min, tensor bound")
_HALF_MULTIPLES = ("x ** 1.5", "x ** 2.5", "x ** 3.5", "x ** -1.5")
_BOTH = ("float32", "bfloat16")

_HEADLINES = {
    "`clamp`, `clamp_min`, `clamp_max`, forward and backward": (_CLAMPS, _BOTH, True),
    "tensor `pow`, float32, forward and backward": (("x ** y",), ("float32",), True),
    "tensor `pow`, bfloat16, forward": (("x ** y",), ("bfloat16",), False),
    "`x ** 1.5`, `2.5`, `3.5` and `-1.5`, forward": (_HALF_MULTIPLES, _BOTH, False),
    "`logsumexp`, forward and backward": (("logsumexp",), _BOTH, True),
}
"""The works, dtypes and passes whose rows make up each figure."""


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(markdown_table(header, lines)).rstrip()


def speed_up(row: Row, contender: str, over: Sequence[str] = ("inductor",)) -> float:
    figures = row["figures"]
    fastest = min(figures[name]["ms"] for name in over if "ms" in figures[name])
    return float(fastest / figures[contender]["ms"])


def _time(row: Row, contender: str) -> str:
    figures = row["figures"].get(contender, {})
    if "ms" not in figures:
        return "fails" if "fault" in figures else ""
    median = float(f"{figures['ms']:.3g}")
    return f"{median:g} ±{figures['spread_ms'] / figures['ms'] / 2:.0%}"


def _task(row: Row) -> list[str]:
    passes = "both" if row["backward"] else "forward"
    return [f"`{row['work']}`", row["shape"], row["dtype"], passes]


_TASK = ("Work", "Shape", "Dtype", "Passes")


def _saved(row: Row, *contenders: str) -> str:
    sizes = [row["figures"].get(name, {}).get("saved_bytes") for name in contenders]
    return " / ".join(f"{size / _MIB:.3g}" for size in sizes if size is not None)


def _eager_columns(rows: Sequence[Row]) -> dict[str, list[Row]]:
    columns: dict[str, list[Row]] = {}
    for row in rows:
        count = f"{row['elements']}" if row["elements"] == math.prod(TINY) else "2 million"
        columns.setdefault(f"{count} {row['dtype']}", []).append(row)
    return columns


def _cost(row: Row) -> float:
    return speed_up(row, "eager", over=["use()"])


def eager(rows: Sequence[Row]) -> str:
    columns = _eager_columns(rows)
    return _markdown(
        [
            "Work",
            *(f"{name}: {title}" for name in columns for title in ("stock", "`use()` / stock")),
        ],
        (
            [_task(line[0])[0], *(x for r in line for x in (_time(r, "eager"), f"{_cost(r):.2f}"))]
            for line in zip(*columns.values(), strict=True)
        ),
    )


def eager_summary(rows: Sequence[Row]) -> str:
    """Each op counts once, however many rows it has. One that torch lacks does not count."""
    lines = []
    rows = [row for row in rows if row["op"] not in SPECS or SPECS[row["op"]].aten]
    for name, column in _eager_columns(rows).items():
        mean = statistics.geometric_mean(
            statistics.geometric_mean(_cost(row) for row in column if row["op"] == op)
            for op in dict.fromkeys(row["op"] for row in column)
        )
        worst = max(column, key=_cost)
        lines.append([name, f"{mean:.2f}", f"{_cost(worst):.2f}, `{worst['work']}`"])
    return _markdown(["Elements", "`use()` / stock, geometric mean", "Worst"], lines)


def _peak(row: Row, contender: str) -> float:
    return float(row["figures"][contender]["peak_bytes"] / _MIB)


def steps(rows: Sequence[Row]) -> str:
    return _markdown(
        ["Step", "Stock, ms", "`use()` / stock", "Stock, MiB", "`use()` / stock"],
        (
            [
                *(row["work"], _time(row, "eager"), f"{_cost(row):.2f}"),
                *(f"{_peak(row, 'eager'):.3g}", f"{_peak(row, 'use()') / _peak(row, 'eager'):.2f}"),
            ]
            for row in rows
        ),
    )


def compiled_steps(rows: Sequence[Row]) -> str:
    names = ("eager", "inductor", "stable")
    times = ("Eager, ms", "Inductor, ms", "`STABLE`, ms")
    return _markdown(
        ["Step", *times, "Speed-up", "MiB: eager / Inductor / `STABLE`"],
        (
            [
                row["work"],
                *(_time(row, name) for name in names),
                f"{speed_up(row, 'stable', ('eager', 'inductor')):.2f}",
                " / ".join(f"{_peak(row, name):.3g}" for name in names),
            ]
            for row in rows
        ),
    )


def headlines(rows: Sequence[Row]) -> str:
    lines, means = [], []
    for name, (works, dtypes, backward) in _HEADLINES.items():
        found = [
            speed_up(row, "stable", ("eager", "inductor"))
            for row in rows
            if row["work"] in works and row["dtype"] in dtypes and row["backward"] == backward
        ]
        if found:
            means.append(statistics.geometric_mean(found))
            lines.append([name, f"{means[-1]:.2f}", f"{min(found):.2f} to {max(found):.2f}"])
    if len(means) == len(_HEADLINES):
        lines.append(["geometric mean", f"{statistics.geometric_mean(means):.2f}", ""])
    return _markdown(["Work", "Speed-up", "Range over its rows"], lines)


def losses(rows: Sequence[Row]) -> str:
    """The rows in which a preset takes over 10% longer than stock Inductor."""
    ratios = [(row, [1 / speed_up(row, preset) for preset in PRESETS]) for row in rows]
    lines = [
        [*_task(row), *(f"{ratio:.2f}" for ratio in found)]
        for row, found in ratios
        if max(found) > 1.1
    ]
    table = _markdown([*_TASK, "`STABLE` / Inductor", "`ATEN` / Inductor"], lines)
    count = f"{len(lines)} of {len(rows)} rows"
    return f"In {count} a preset takes over 10% longer than stock Inductor.\n\n{table}"


def backend(rows: Sequence[Row]) -> str:
    names = ("floor", "eager", "inductor", "torch decomps", "aten", "stable")
    header = ("Floor", "Eager", "Inductor", "On torch's decomps", "`ATEN`", "`STABLE`")
    return _markdown(
        [*_TASK, *header, "MiB saved: Inductor / `ATEN` / `STABLE`"],
        (
            [
                *_task(row),
                *(_time(row, n) for n in names),
                _saved(row, "inductor", "aten", "stable"),
            ]
            for row in rows
        ),
    )


def refs(rows: Sequence[Row]) -> str:
    names = ("eager", "torch._refs", "ref", "use()", "inductor", "compiled ref")
    header = ("aten", "`torch._refs`", "Ref", "`use()`", "Compiled aten", "Compiled ref")
    return _markdown(
        ["Work", "Elements", "Passes", *header],
        (
            [_task(row)[0], f"{row['elements']:,}", _task(row)[3], *(_time(row, n) for n in names)]
            for row in rows
        ),
    )


def compiling(rows: Sequence[Row]) -> str:
    return _markdown(
        ["Work", "Inductor, s", "`STABLE` / Inductor", "`ATEN` / Inductor"],
        (
            [
                _task(row)[0],
                f"{row['figures']['inductor']['ms'] / 1e3:.1f}",
                *(f"{1 / speed_up(row, preset):.2f}" for preset in PRESETS),
            ]
            for row in rows
        ),
    )


def scaling(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        figures, count = row["figures"], row["elements"]
        return [
            _task(row)[0],
            f"{count / 1e6:.0f}",
            *(f"{figures[n]['ms'] * 1e6 / count:.2f}" for n in ("floor", "inductor", "stable")),
            *(f"{figures[n]['peak_bytes'] / count:.1f}" for n in ("inductor", "stable")),
        ]

    times = ("Floor, ns", "Inductor, ns", "`STABLE`, ns")
    header = ["Work", "Million elements", *times, "Inductor, bytes", "`STABLE`, bytes"]
    return _markdown(header, map(line, rows))


def plain(rows: Sequence[Row]) -> str:
    return _markdown(
        ["Work", "By", "ms"],
        ([row["work"], name, _time(row, name)] for row in rows for name in row["figures"]),
    )


_TABLES: dict[str, dict[str, Callable[[Sequence[Row]], str]]] = {
    "eager": {"eager": eager, "eager_summary": eager_summary},
    "steps": {"steps": steps},
    "compiled-steps": {"compiled_steps": compiled_steps},
    "backend": {"backend": backend, "losses": losses, "headlines": headlines},
    "refs": {"refs": refs},
    "compile": {"compile": compiling},
    "scaling": {"scaling": scaling},
    "model": {"model": plain},
    "import": {"import": plain},
}


def tables(parts: Mapping[str, Sequence[Row]]) -> dict[str, str]:
    return {
        name: table(rows)
        for part, rows in parts.items()
        if rows
        for name, table in _TABLES[part].items()
    }
