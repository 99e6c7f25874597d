"""The command line, its reports and its files."""

import json
import re
import time
from xml.etree import ElementTree

import pytest
import torch
from markupsafe import escape
from support import ROOT, each_spec, run_python

from primrefs.tools import Report, check
from primrefs.tools.checking import checker
from primrefs.tools.checking.workers import jobs
from primrefs.tools.checking.workers.runner import Runner
from primrefs.tools.cli import main

DATA = ROOT / "tests" / "data"
QUICK = ["check", "--ops", "relu", "--dtypes", "float32"]
BACKENDS = """
import torch
aten = torch.ops.aten
lossy = {aten.relu.default: lambda x: torch.where(x.isnan(), 0, x.relu())}
sound = {aten.relu.default: aten.relu}
packets = {aten.relu: aten.relu}
number = 3
wild = {aten.relu.default: lambda x: x.relu().where(x != 0.5, 1.797e308 * 2.0**-53)}
def rude(function, inputs):
    raise ValueError("<script>alert(1)</script> & \\x1b[31m \\"quoted\\" \\x7f \\U0001f600")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(BACKENDS)
    (tmp_path / "broken.py").write_text("import no_such_module")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # Each worker would import torch anew. test_worker.py has the tests that start one.
    monkeypatch.setattr(Runner, "_remote_host", lambda self: None)
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return run


def test_a_pass_prints_a_table_by_op(run):
    status, text = run("check", "--ops", "relu,", "entr", "--dtypes", "half")
    assert status == 0
    assert re.search(r"^relu +\d+ +0 +0 +0 +0 +passed\nentr ", text, re.MULTILINE)


@pytest.mark.parametrize("target", ["mine.py:lossy", "mine:lossy"])
def test_a_failure_shows_input_results_and_region(run, target):
    status, text = run(*QUICK, "--target", target, "--json", "r.json")
    assert status == 1
    assert "relu: nan-inf in special values" in text
    assert re.search(r"input +relu\(float32\(\[nan\]\)\)\n.*\n +got +0.0\n +exact +nan", text)
    with pytest.raises(AssertionError):
        exec(Report.load("r.json").findings[0].reproducer, {})


def test_a_report_prints_as_the_commands_summary(run):
    _, text = run(*QUICK, "--target", "mine.py:lossy", "--json", "r.json")
    report = Report.load("r.json")
    assert f"{report}\n" == text
    assert re.fullmatch(r"<Report of mine.py:lossy on cpu, .*: FAILED: .{,60}>", repr(report))


def test_a_run_that_checked_nothing_fails(run):
    status, text = run("check", "--target", "mine.py:sound", "--ops", "entr", "--junit", "r.xml")
    assert (status, "nothing was checked" in text, "not covered" in text) == (1, True, True)
    assert ElementTree.parse("r.xml").find("testsuite").get("failures") == "1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("check --nope", "unrecognized"),
        ("check --ops clmap", "did you mean 'clamp'.*logsumexp"),
        ("check --ops ,", "unknown op"),
        ("check --dtypes float8", "choose from.*bfloat16"),
        ("check --semantics fast", "choose from stable, aten"),
        ("check --device tpu9", "unknown device"),
        ("check --device meta", "cannot run samples"),
        ("check --jobs 0", "at least 1"),
        ("check --timeout 0", "more than 0 seconds"),
        ("check --timeout nan", "more than 0 seconds"),
        ("check --regions ties,speshial", "unknown region 'speshial'.*special values"),
        ("check --regions ,", "unknown region"),
        ("check --require gradient", "did you mean 'gradients'"),
        ("check --target inductor", "compile:BACKEND"),
        ("check --target compile:nope", "choose from.*inductor"),
        ("check --target absent.py:x", "does not exist"),
        ("check --target absent:x", "failed to import"),
        ("check --target broken.py:x", "No module named 'no_such_module'"),
        ("check --target mine.py:losy", "did you mean 'lossy'"),
        ("check --target mine.py:number", "is a int"),
        ("check --target mine.py:packets", "must map overloads"),
        ("check --json absent/r.json", "cannot write"),
        ("check --html .", "names a directory"),
        ("check --json r --junit r", "named twice"),
        ("check --target mine.py:sound --json mine.py", "named twice"),
        ("check --write-known mine.py", "would be lost"),
        ("check --known absent.toml", "cannot read"),
        ("explain clmap", "choose from"),
        ("diff absent.json absent.json", "cannot read"),
        ("diff mine.py mine.py", "is not JSON"),
    ],
)
def test_bad_usage_gets_one_line_before_any_work(run, monkeypatch, arguments, message):
    monkeypatch.delattr(checker.OpCheck, "run")
    status, text = run(*arguments.split())
    assert status == 2
    assert re.fullmatch(f"primrefs: .*{message}.*\n", text)


def test_cuda_without_a_gpu_is_said_plainly(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, text = run("check", "--device", "cuda")
    assert (status, "no CUDA GPU" in text) == (2, True)


@pytest.mark.slow
def test_the_same_seed_gives_the_same_report_in_any_number_of_processes(run, folder):
    arguments = ["check", "--target", "aten", "--semantics", "stable", "--ops", "entr,logsumexp"]
    arguments += ["--dtypes", "float32"]
    run(*arguments, "--json", "a.json")
    run(*arguments, "--json", "c.json", "--seed", "1")
    # The script has no guard for `__main__`, so no job may run it again.
    script = "import sys; from primrefs.tools.cli import main; sys.exit(main())"
    (folder / "run.py").write_text(script)
    assert run_python("run.py", *arguments, "--json", "b.json", "--jobs", "2").returncode == 1
    assert (folder / "a.json").read_text() == (folder / "b.json").read_text()
    assert Report.load("a.json").cells != Report.load("c.json").cells


def test_an_enormous_error_still_makes_a_report(run):
    run(
        "check",
        "--target",
        "mine.py:wild",
        "--ops",
        "relu",
        "--dtypes",
        "float64",
        "--json",
        "r.json",
    )
    assert Report.load("r.json").cells[0].worst_ulp["value"] == 1e18


def test_a_failed_write_keeps_the_old_report(run, folder, monkeypatch):
    def full_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (folder / "r.json").write_text("old")
    before = set(folder.iterdir())
    monkeypatch.setattr(type(folder), "write_bytes", full_disk)
    status, text = run(*QUICK, "--json", "r.json")
    assert (status, "No space left" in text, "PASSED" in text) == (2, True, True)
    assert (folder / "r.json").read_text() == "old"
    assert set(folder.iterdir()) == before


def test_a_targets_words_stay_text_in_every_report(run, folder):
    outputs = ["--html", "r.html", "--junit", "r.xml", "--write-known", "k.toml"]
    status, text = run(*QUICK, "--target", "mine.py:rude", *outputs)
    assert (status, "\x1b" in text) == (1, False)
    page = (folder / "r.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<link|src=|https?:", page)
    assert "<script>alert(1)</script> &" in ElementTree.parse("r.xml").find(".//failure").text
    assert run(*QUICK, "--target", "mine.py:rude", "--known", "k.toml")[0] == 0


def test_the_page_has_a_grid_findings_and_a_plot(run, folder):
    run(*QUICK, "--target", "mine.py:lossy", "--html", "r.html")
    page = (folder / "r.html").read_text()
    assert re.search(r'<td class="failed"><a href="#op-relu">\d+ of \d+ failed', page)
    assert 'id="op-relu"' in page
    assert page.count("<circle") > 10


@pytest.mark.parametrize(
    "regions", [["special values,ties"], ["special-values", "ties"], ["special", "values,", "ties"]]
)
def test_a_run_keeps_to_its_regions(run, regions):
    run(*QUICK, "--target", "mine.py:lossy", "--json", "all.json", "--write-known", "k.toml")
    arguments = [*QUICK, "--target", "mine.py:lossy", "--known", "k.toml", "--json", "some.json"]
    assert run(*arguments, "--regions", *regions)[0] == 0
    some, whole = Report.load("some.json"), Report.load("all.json")
    assert some.regions == ["special values", "ties"]
    assert 0 < some.checked < whole.checked
    assert {finding.region for finding in some.findings} == {"special values"}
    assert "finding" not in run("diff", "all.json", "some.json")[1]


def test_an_unmet_requirement_fails_every_report(run, folder):
    arguments = [*QUICK, "--ops", "entr", "--target", "mine.py:sound"]
    assert run(*arguments, "--require", "gradients")[0] == 0
    outputs = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html"]
    status, text = run(*arguments, "--require", "gradients,coverage", *outputs)
    assert (status, Report.load("r.json").passed) == (1, False)
    for shown in (text, (folder / "r.xml").read_text(), (folder / "r.html").read_text()):
        assert "the run requires coverage, with gaps in entr" in shown


def test_every_way_to_pass_is_shown_with_its_count(run, folder):
    arguments = ["--ops", "entr", "--dtypes", "float32", "--json", "r.json", "--html", "r.html"]
    text = run("check", "--semantics", "aten", *arguments)[1]
    (cell,) = Report.load("r.json").cells
    assert list(cell.judged) == ["value", "gradient", "tangent", "second"]
    assert len(cell.passes) > 4
    for name, elements in cell.passes.items():
        row = [*name.split(": ", 1), f"{elements:,}"]
        assert re.search(" +".join(map(re.escape, row)), text)
        assert "</td><td>".join(map(escape, row)) in (folder / "r.html").read_text()


def test_our_own_targets_take_every_op_and_others_the_default_ones(monkeypatch):
    monkeypatch.setattr(checker, "DEFAULT_OPS", ("maximum",))

    def ops_of(target, **options):
        report = check(target, dtypes=["bool"], regions=["empty"], **options)
        return {cell.op for cell in report.cells}

    assert {"maximum"} == ops_of("aten") < ops_of("aten", ops="all") == ops_of("refs")


def test_progress_is_a_line_now_and_then_where_there_is_no_terminal(monkeypatch, capsys):
    def results():
        yield 1
        while "primrefs check: 1 of 2 ops done\n" not in capsys.readouterr().err:
            assert time.monotonic() < deadline
        yield 2

    monkeypatch.setattr(jobs, "_SECONDS_BETWEEN_LINES", 0.01)
    deadline = time.monotonic() + 20
    assert list(jobs.with_progress(results(), 2)) == [1, 2]


class TestKnown:
    ENTRY = '[[known]]\nop = "relu"\nreason = "max instruction"\n'

    def check(self, run, folder, text, target="lossy", *more, encoding="utf-8"):
        (folder / "k.toml").write_text(text, encoding=encoding)
        return run(
            "check", "--ops", "relu", "--target", f"mine.py:{target}", "--known", "k.toml", *more
        )

    def test_a_first_version_accepts_the_run_and_is_strict(self, run):
        assert run(*QUICK, "--target", "mine.py:lossy", "--write-known", "k.toml")[0] == 1
        assert run(*QUICK, "--target", "mine.py:lossy", "--known", "k.toml")[0] == 0
        status, text = run(*QUICK, "--target", "mine.py:sound", "--known", "k.toml")
        assert status == 1
        assert "k.toml:3: this entry for relu matches no failure in float32" in text

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_a_broad_entry_in_any_usual_encoding(self, run, folder, encoding):
        status, text = self.check(run, folder, self.ENTRY.replace("\n", "\r\n"), encoding=encoding)
        assert (status, "known" in text) == (0, True)

    @pytest.mark.parametrize(
        "more", ['kind = "strides"', 'dtypes = ["float32", "int8"]', 'dtypes = "complex64"']
    )
    def test_an_entry_that_is_partly_or_wholly_idle_fails(self, run, folder, more):
        status, text = self.check(run, folder, self.ENTRY + self.ENTRY + more)
        assert (status, "k.toml:4: this entry" in text) == (1, True)

    def test_a_narrow_entry_hides_nothing_else(self, run, folder):
        status, text = self.check(run, folder, self.ENTRY + 'region = "special values"')
        assert (status, "in special values" in text, "in vector lengths" in text) == (
            1,
            False,
            True,
        )

    def test_entries_outside_the_run_are_left_alone(self, run, folder):
        other = (
            self.ENTRY.replace("relu", "pow") + self.ENTRY + 'dtypes = ["float64"]\n' + self.ENTRY
        )
        assert self.check(run, folder, other, "lossy", "--dtypes", "float32")[0] == 0

    @pytest.mark.parametrize(
        ("more", "message"),
        [
            ('knid = "value"', r"k.toml:4: unknown key 'knid' \(did you mean 'kind'\?\)"),
            ('kind = "nan"', "k.toml:4: unknown kind 'nan'.*zero-sign"),
            ('\n# note\ndtypes = ["float32",\n "flaot16"]', "k.toml:7: unknown dtype 'flaot16'"),
            ('[[known]]\nop = "rleu"', "k.toml:5: unknown op 'rleu'.*logsumexp"),
            ('[[known]]\nop = "pow"', "k.toml:4: this entry needs its reason"),
            ("region = 3", "k.toml:4: region must be one string"),
            ("[[knwon]]", "k.toml:4: unknown key 'knwon'"),
            ("kind = value", "not valid TOML.*line 4"),
        ],
    )
    def test_a_typo_gets_its_line_and_the_choices(self, run, folder, more, message):
        status, text = self.check(run, folder, self.ENTRY + more)
        assert status == 2
        assert re.search(message, text)

    def test_a_later_version_is_refused(self, run, folder):
        status, text = self.check(run, folder, "version = 2\n")
        assert (status, "format version 2" in text) == (2, True)

    def test_a_stored_file_of_version_1_still_works(self, run, folder):
        assert self.check(run, folder, (DATA / "known-v1.toml").read_text())[0] == 0


class TestDiff:
    def test_names_the_change_in_the_clamp_gradient(self, run):
        status, text = run("diff", DATA / "aten-2.13.0.json", DATA / "aten-2.14.1.json")
        assert status == 1
        assert (
            "clamp: the gradient changed where the input is on its bound: "
            "clamp([0.0, 0.5, 1.0], 0, 1) gave [1.0, 1.0, 1.0], and now [0.0, 1.0, 0.0]"
        ) in text

    def test_the_installed_torch_differs_from_one_of_those(self, run):
        run(
            "check", "--target", "aten", "--ops", "clamp", "--dtypes", "float32", "--json", "r.json"
        )
        found = [
            "on its bound" in run("diff", old, "r.json")[1]
            for old in sorted(DATA.glob("aten-*.json"))
        ]
        assert sorted(found) == [False, True]

    def test_findings_and_coverage(self, run):
        run(*QUICK, "--target", "mine.py:lossy", "--json", "a.json")
        run(*QUICK, "--target", "mine.py:sound", "--dtypes", "int8", "--json", "b.json")
        assert run("diff", "a.json", "a.json")[0] == 0
        assert "relu: gone finding, nan-inf in special values" in run("diff", "a.json", "b.json")[1]
        text = run("diff", "b.json", "a.json")[1]
        assert "relu: new finding" in text
        assert "relu: only the first report covers int8" in text

    def test_a_stored_report_opens_whole(self):
        path = DATA / "aten-2.13.0.json"
        assert json.loads(Report.load(path).to_json()) == json.loads(path.read_text())

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"version": 99}, "format version 99"),
            ({"format": "other"}, "not a report"),
            ({"cells": [{"op": "relu"}]}, "is damaged"),
            ({"findings": 3}, "is damaged"),
        ],
    )
    def test_a_bad_report_is_refused(self, run, folder, change, message):
        good = DATA / "aten-2.13.0.json"
        (folder / "bad.json").write_text(json.dumps(json.loads(good.read_text()) | change))
        status, text = run("diff", good, "bad.json")
        assert (status, message in text, text.count("\n")) == (2, True, 1)


@each_spec
def test_explain(run, spec):
    status, text = run("explain", spec.name)
    assert status == 0
    assert text.count(f"torch {torch.__version__}") == len(spec.edges)
    assert re.search(r"Formula: .*Traced graph.*return t\d+", text, re.DOTALL)


def test_explain_shows_live_answers(run):
    text = run("explain", "logsumexp")[1]
    assert re.search(r"torch \S+ +-inf +\[nan, nan\]\n.*\n +STABLE +-inf +\[0.0, 0.0\]", text)
