"""The manual's code runs, its links lead somewhere, and its generated parts are current."""

import re
import shlex
import shutil
import tomllib
from importlib.util import find_spec

import pytest
import torch
from planted_faults import FAULTS
from support import ROOT, run_python

from dev.pages import reference
from primrefs import decomps, opinfos, refs, tools
from primrefs.opinfos.ops import SPECS
from primrefs.refs.registry import FUNCTIONS
from primrefs.tools import check, cli
from primrefs.tools.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PRIMREFS = "import sys; from primrefs.tools.cli import main; sys.exit(main())"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def python_blocks(page):
    return blocks(page, "python")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if "torch.onnx" in "".join(python_blocks(page)):
        pytest.importorskip("onnxruntime")
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(page)))
    # The pages hold their own assertions.
    exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})


def shell_lines(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            words.pop(0)
        if words:
            yield words


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name
)
def test_the_commands_run(page, tmp_path, monkeypatch, capsys):
    """Those of primrefs itself run. The rest build, download or measure, and must exist."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "package").mkdir()
    for name in ("train.py", "package/train.py"):
        (tmp_path / name).write_text("import sys; assert sys.argv[1:] == ['--epochs', '1']")
    shutil.copy(ROOT / "tests" / "data" / "aten-2.13.0.json", "old.json")
    for program, *arguments in shell_lines(page):
        if program == "primrefs" and arguments[0] == "watch":
            done = run_python("-c", PRIMREFS, *arguments)
            assert done.returncode == 0, done.stderr
        elif program == "primrefs":
            # A finding or a change is a fair result for what is not our own code.
            fair = (0, 1) if "--target" in arguments or arguments[0] == "diff" else (0,)
            assert main(arguments) in fair, capsys.readouterr()
        elif program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert arguments[1].strip(".[]") in ("", *extras["optional-dependencies"])
        else:
            assert program in ("python", "python3")
            module = arguments[0] == "-m"
            assert find_spec(arguments[1]) if module else (ROOT / arguments[0]).is_file()


def test_the_known_differences_of_the_manual_are_accepted(tmp_path):
    (text,) = blocks(ROOT / "docs" / "checker.md", "toml")
    (tmp_path / "known.toml").write_text(text)
    table = {torch.ops.aten.relu.default: lambda x: torch.where(x.isnan(), 0, x.relu())}
    report = check(table, ops="relu", dtypes=["float16", "float32"], known=tmp_path / "known.toml")
    assert not report.stale
    assert [finding.region for finding in report.findings if finding.reason] == ["special values"]


def test_the_diff_of_the_manual_is_what_the_command_prints(capsys):
    (text,) = blocks(ROOT / "docs" / "checker.md", "text")
    main(["diff", *map(str, sorted((ROOT / "tests" / "data").glob("aten-*.json")))])
    assert text in capsys.readouterr().out


def test_the_readme_prints_what_its_comments_say(capsys):
    exec(python_blocks(PAGES[0])[0], {})
    assert capsys.readouterr().out == "(tensor([nan, 1.]),)\n(tensor([0., 1.]),)\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_makefile_the_workflow_and_the_manual_name_the_same_releases():
    made = re.findall(r"(2\.\d+\.\d+):(3\.\d+)", (ROOT / "Makefile").read_text())
    workflow = (ROOT / ".github" / "workflows" / "test.yml").read_text()
    manual = (ROOT / "docs" / "install.md").read_text()
    assert len(made) == 4
    assert re.findall(r'torch: "(.*)", python: "(.*)"', workflow) == made
    assert re.findall(r"^\| (2\.\S+) \| (3\.\d+) ", manual, re.MULTILINE) == made


def test_the_op_reference_is_current():
    assert (ROOT / "docs" / "ops.md").read_text() == reference.render(), "run `make docs`"


def test_every_command_and_option_is_listed():
    page = (ROOT / "docs" / "command-line.md").read_text()
    (commands,) = cli._parser()._subparsers._group_actions
    options = set()
    for name, parser in commands.choices.items():
        assert f"`primrefs {name}" in page
        options |= set(parser._option_string_actions) - {"-h", "--help"}
    assert set(re.findall(r"`(--?[\w-]+)`", page)) == options


def test_the_number_of_planted_faults_is_current():
    assert f"plant {len(FAULTS)} faults" in (ROOT / "docs" / "checker.md").read_text()


def test_every_public_name_is_listed():
    listed = set(re.findall(r"`(\w+\.\w+)`", (ROOT / "docs" / "api.md").read_text()))
    packages = {"refs": refs, "decomps": decomps, "opinfos": opinfos, "tools": tools}
    public = {f"{name}.{member}" for name, p in packages.items() for member in p.__all__}
    assert listed <= public
    assert public - listed <= {f"refs.{name}" for name in FUNCTIONS}


def test_the_readme_counts_the_ops():
    assert f"There are {len(SPECS)} ops" in PAGES[0].read_text()


def test_the_quoted_definition_is_the_source():
    (quoted,) = blocks(PAGES[0], "py")
    assert quoted in (ROOT / "refs" / "ops" / "clamp.py").read_text()
