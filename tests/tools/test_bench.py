"""The benchmark's plumbing, on small tensors. No test here depends on a time."""

import json

import pytest
import torch

from primrefs.tools.bench import __main__ as command
from primrefs.tools.bench import contenders, page, parts, tables, timing, work
from primrefs.tools.bench.contenders import Contender
from primrefs.tools.bench.trial import Trial, WrongResult
from primrefs.tools.bench.work import WORKS, Task
from primrefs.tools.compat.profiling import peak_bytes

BY_NAME = {each.name: each for each in WORKS}


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_FEWEST_ROUNDS", 2)
    monkeypatch.setattr(command, "keep_freed_memory", lambda: None)
    monkeypatch.setitem(work.SHAPES, "long rows", ((8, 32), 1))


@pytest.mark.parametrize("name", BY_NAME)
def test_every_work_is_right_as_a_ref(name):
    task = Task(BY_NAME[name], dtype=torch.bfloat16)
    figures = Trial(task, "cpu").measure(contenders.without_our_backend(task, compiled=False))
    assert all("ms" in figures[contender] for contender in ("floor", "eager", "ref", "use()"))


def test_every_op_has_a_work():
    assert {each.op for each in WORKS} == set(work.SPECS)


@pytest.mark.parametrize(
    "wrong", [lambda x: x.sigmoid() + 1, lambda x: x.sigmoid() + (x - x.detach())]
)
def test_a_wrong_value_or_gradient_is_not_timed(wrong):
    trial = Trial(Task(BY_NAME["sigmoid"]), "cpu")
    assert list(trial.measure([Contender("theirs", wrong)])["theirs"]) == ["fault"]
    with pytest.raises(WrongResult, match="sigmoid by ours is off by"):
        trial.measure([Contender("ours", wrong, ours=True)])


def test_saved_bytes_tell_an_intermediate_from_an_operand():
    trial = Trial(Task(BY_NAME["relu"]), "cpu")
    masking = Contender("mask", lambda x: torch.where(x > 0, x, 0))
    figures = trial.measure([contenders.eager(torch.relu), masking])
    assert [figures["eager"][key] for key in ("saved_bytes", "extra_bytes")] == [1024, 0]
    assert [figures["mask"][key] for key in ("saved_bytes", "extra_bytes")] == [256, 256]


def test_peak_bytes_counts_what_is_held_at_one_time():
    assert peak_bytes(lambda: torch.empty(1000).neg().neg().neg(), "cpu") == 8000


def test_the_command_reports_every_contender(tmp_path, capsys, device):
    path = tmp_path / "bench.json"
    assert command.main(["--quick", "--ops", "relu", "--device", device, "--json", str(path)]) == 0
    report = json.loads(path.read_text())
    assert (report["format"], report["version"], report["device"]) == ("primrefs-bench", 1, device)
    (row,) = report["parts"]["backend"]
    assert list(row["figures"]) == ["floor", "eager", "inductor", "aten", "stable", "torch decomps"]
    assert all("ms" in figures for figures in row["figures"].values())
    assert "| `relu` | long rows | float32 | both |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ops", "clump"], "unknown op 'clump' (did you mean 'clamp'?)"),
        (["--parts", ","], f"choose from {', '.join(parts.PARTS)}"),
        (["--device", "gpu"], "unknown device 'gpu'"),
        (["--json", "."], "names a directory"),
    ],
)
def test_bad_usage_is_named_before_any_work(arguments, message, capsys):
    assert command.main(arguments) == 2
    assert message in capsys.readouterr().err


def row(name, **times):
    figures = {contender: {"ms": ms, "spread_ms": 0} for contender, ms in times.items()}
    task = {"work": name, "shape": "long rows", "dtype": "float32", "backward": True}
    return {**task, "figures": figures}


def test_headlines_count_from_the_faster_of_eager_and_inductor_and_losses_from_inductor():
    rows = [
        row("clamp", eager=4, inductor=20, aten=1, stable=2),
        row("clamp_min", eager=20, inductor=8, aten=1, stable=1),
        row("relu", eager=1, inductor=10, aten=12, stable=10.5),
    ]
    assert "| 4.00 | 2.00 to 8.00 |" in tables.headlines(rows)
    assert "In 1 of 3 rows" in tables.losses(rows)
    assert "| `relu` | long rows | float32 | both | 1.05 | 1.20 |" in tables.losses(rows)


def test_the_page_keeps_its_prose_and_the_tables_that_a_report_lacks():
    before = "a\n<!-- model -->\nold\n<!-- end -->\nb\n<!-- refs -->\nkept\n<!-- end -->\n"
    after = before.replace("old", "\n\\1 new\n")
    assert page.with_tables(before, {"model": "\\1 new"}) == after
