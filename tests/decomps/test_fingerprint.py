"""The compile caches' key must change with everything that can change a graph."""

import dataclasses
import runpy
import shutil
from importlib import resources

import pytest
import torch
from support import ROOT

from primrefs import refs
from primrefs.decomps.compiled import fingerprint as module


@pytest.mark.parametrize("path", ["refs/ops/clamp.py", "decomps/table/tables.py"])
def test_it_changes_with_a_file_in_a_subfolder(path, tmp_path, monkeypatch):
    def of_the_copy():
        return runpy.run_path(module.__file__)["fingerprint"]()

    for folder in ("refs", "decomps"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.setattr(resources, "files", lambda name: tmp_path / name.split(".")[1])
    before = of_the_copy()
    assert of_the_copy() == before
    (tmp_path / path).write_text((tmp_path / path).read_text() + "\n")
    assert of_the_copy() != before


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(refs.Semantics)])
def test_it_changes_with_every_field_of_the_semantics(name, semantics):
    varied = dataclasses.replace(semantics)
    assert module.fingerprint(varied) == module.fingerprint(semantics)
    # This passes by the class's validation, so that the test need not know each field's values.
    object.__setattr__(varied, name, "another value")
    assert module.fingerprint(varied) != module.fingerprint(semantics)


def test_it_changes_with_the_vector_width(monkeypatch):
    before = module.fingerprint()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    assert module.fingerprint() != before
