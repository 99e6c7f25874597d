"""The released commands and flags still run, and the files that the release wrote still open."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dev.bench import page as speed_page
from primrefs import decomps, tools

STORED = Path(__file__).with_name("stored")
(SCRIPT,) = importlib.metadata.entry_points(group="console_scripts", name="primrefs")
RELU = "--ops relu --dtypes float32"


@pytest.fixture(autouse=True)
def _among_the_stored_files(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def primrefs(arguments):
    return SCRIPT.load()(arguments.split())


def read(name):
    return json.loads(Path(name).read_text())


def checked(flags, status=0):
    assert primrefs(f"check {flags} --json new.json") == status
    return tools.Report.load("new.json")


def column(report, name):
    return {getattr(cell, name) for cell in report.cells}


def assert_holds(new, old):
    """`new` has all of `old`, and maybe more fields."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_check_defaults_to_the_refs_under_both_presets_in_every_dtype():
    report = checked("--ops relu")
    assert (report.target, report.device, report.seed) == ("refs", "cpu", 0)
    assert column(report, "semantics") == {"stable", "aten"}
    assert column(report, "dtype") >= {"int64", "float16", "bfloat16", "float32", "float64"}


def test_check_defaults_to_every_op_that_has_the_dtype():
    report = checked("--target aten --dtypes bool --jobs 1")
    assert column(report, "op") >= {"maximum", "minimum", "nan_to_num", "sigmoid", "xlogy"}
    assert column(report, "semantics") == {"aten"}


def test_check_takes_every_flag():
    report = checked(
        "--target decomps --ops relu,maximum minimum --ops clamp_min --dtypes int8,uint8 "
        "--device cpu --semantics stable --seed 3 --jobs 1 --junit new.xml --html new.html "
        "--regions ordinary,ties --require coverage"
    )
    assert (report.target, report.seed) == ("decomps", 3)
    assert read("new.json")["regions"] == ["ordinary", "ties"]
    assert read("new.json")["required"] == ["coverage"]
    assert column(report, "op") == {"relu", "maximum", "minimum", "clamp_min"}
    assert column(report, "dtype") == {"int8", "uint8"}
    assert column(report, "semantics") == {"stable"}
    assert "<testsuite" in Path("new.xml").read_text()
    assert "<html" in Path("new.html").read_text()


def test_a_mismatch_exits_1_until_it_is_known():
    Path("faulty.py").write_text(
        "import torch\ntable = {torch.ops.aten.relu.default: lambda x: x.where(x > 0, 0)}\n"
    )
    assert checked(f"--target faulty.py:table {RELU} --write-known new.toml", status=1).failures
    assert checked(f"--target faulty.py:table {RELU} --known new.toml").passed


def test_explain_and_bad_usage(capsys):
    assert primrefs("explain relu") == 0
    assert "relu" in capsys.readouterr().out
    assert primrefs("explain nothing") == primrefs("check --ops nothing") == 2


def test_a_stored_check_report_opens_whole():
    report, stored = tools.Report.load("check.json"), read("check.json")
    assert_holds(json.loads(report.to_json()), stored)
    assert (report.checked, len(report.failures), report.passed) == (35, 3, False)
    for part in ("cells", "findings", "edges"):
        for name, value in stored[part][0].items():
            assert getattr(getattr(report, part)[0], name) == value
    assert report.cells[0].status == "failed"
    assert report.findings[0].title == "logaddexp: gradient in special values"


def test_diff_reads_a_stored_report():
    assert primrefs("diff check.json check.json") == 0
    Path("fixed.json").write_text(json.dumps({**read("check.json"), "findings": []}))
    assert primrefs("diff check.json fixed.json") == 1


def test_stored_known_differences_are_accepted():
    primrefs(
        "check --target aten --semantics stable --ops logaddexp --dtypes float32 "
        "--known known.toml --json new.json"
    )
    reasons = {finding.region: finding.reason for finding in tools.Report.load("new.json").findings}
    assert f'reason = "{reasons["edge examples"]}"' in Path("known.toml").read_text()


def test_a_stored_profile_opens_whole_and_guides_a_check():
    settings = {"gradients": False, "strides": False, "log1p": False}
    stored = decomps.Profile(**settings, untrusted=["where", "amax"], ops=["logsigmoid"])
    assert decomps.Profile.load("profile.toml") == stored
    flags = "--target decomps --ops logsigmoid,relu --dtypes float32 --regions ordinary"
    report = checked(f"{flags} --profile profile.toml")
    assert {cell.op for cell in report.cells if cell.checked} == {"logsigmoid"}


def assert_like_the_stored_watch_report(new):
    stored = read("watch.json")
    (finding,), (old,) = new["findings"], stored["findings"]
    assert new.keys() >= stored.keys()
    assert finding.keys() >= old.keys()
    for name in ("format", "version", "calls", "not_watched"):
        assert new[name] == stored[name]
    for name in ("line", "source", "op", "calls", "elements", "stable"):
        assert_holds(finding[name], old[name])


@pytest.mark.parametrize(("flags", "status"), [("program.py", 0), ("--fail -m program", 1)])
def test_the_watch_command_writes_the_stored_format(flags, status):
    main = f"import sys, {SCRIPT.module} as cli; sys.exit(cli.{SCRIPT.attr}())"
    command = [sys.executable, "-c", main, "watch", "--json", "new.json", *flags.split(), "--own"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == status, finished.stderr
    assert_like_the_stored_watch_report(read("new.json"))


def test_the_watch_block_yields_its_report():
    x = torch.zeros(2, requires_grad=True)
    with tools.watch() as report:
        x.pow(0.5)
    (finding,) = report.findings
    assert (finding.op, finding.elements, finding.file) == ("pow", 2, __file__)
    assert all(hasattr(finding, name) for name in read("watch.json")["findings"][0])
    assert json.loads(report.to_json())["calls"] == report.calls == 1
    assert isinstance(report.not_watched, list)


@pytest.mark.parametrize(
    ("part", "block"),
    [
        ("backend", "backend"),
        ("backend", "losses"),
        ("refs", "refs"),
        ("compile", "compile"),
        ("import", "import"),
    ],
)
def test_a_stored_benchmark_report_fills_a_page(part, block):
    if part == "backend":
        pytest.importorskip("matplotlib")
    report = read("bench.json")
    Path("part.json").write_text(json.dumps({**report, "parts": {part: report["parts"][part]}}))
    Path("page.md").write_text(f"<!-- {block} -->\n<!-- end -->\n")
    speed_page.main("page.md", "part.json")
    page = Path("page.md").read_text()
    if block == "losses":
        assert f"of {len(report['parts'][part])} rows" in page
    else:
        assert page.count(report["parts"][part][0]["work"]) >= len(report["parts"][part])
