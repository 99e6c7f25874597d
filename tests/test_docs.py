"""The manual's code runs, its links lead somewhere, and its generated parts are current."""

import re

import pytest
from planted_faults import FAULTS
from support import ROOT

from primrefs import refs
from primrefs.tools import reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_op_reference_is_current():
    assert (ROOT / "docs" / "ops.md").read_text() == reference.render(), "run `make docs`"


def test_the_primitives_are_all_listed():
    table = (ROOT / "docs" / "architecture.md").read_text().split("| Group |")[1].split("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == {packet.__name__ for packet in refs.PRIMITIVES}


def test_the_number_of_planted_faults_is_current():
    assert f"plant {len(FAULTS)} faults" in (ROOT / "docs" / "checker.md").read_text()
