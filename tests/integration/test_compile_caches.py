"""Stock, aten and stable compiles keep apart, in one process and in several with one disk cache."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cache_worker
import pytest

from primrefs import decomps, refs

ANSWERS = {
    "stock": {"small_term": "0.0e+00", "masked_gradient": "nan"},
    "aten": {"small_term": "2.1e-09", "masked_gradient": "nan"},
    "stable": {"small_term": "2.1e-09", "masked_gradient": "0.0"},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs the worker in a new process. All share one cache, which starts empty."""
    settings = {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "1",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_VEC_ISA_OK": "1",  # spares each new cache a series of trial compiles
    }

    def run(*names, **environment):
        command = [sys.executable, cache_worker.__file__, *names]
        environment = os.environ | settings | environment
        return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])

    return run


@pytest.fixture(scope="module")
def first_run(run):
    return run("aten", "stock", "stable", "aten", "stock")


def test_in_one_process(first_run):
    names = ["aten", "stock", "stable", "aten", "stock"]
    assert first_run == [ANSWERS[name] | {"hit": False} for name in names]


def test_a_second_process_hits_the_cache_and_gets_its_own_results(run, first_run):
    names = ["stable", "stock", "aten"]
    assert run(*names) == [ANSWERS[name] | {"hit": True} for name in names]


def test_an_edit_to_a_ref_invalidates_the_cache(run, first_run, tmp_path):
    for package in (refs, decomps):
        folder = Path(package.__file__).parent
        shutil.copytree(folder, tmp_path / "primrefs" / folder.name)
    (tmp_path / "primrefs" / "__init__.py").touch()
    with (tmp_path / "primrefs" / "refs" / "ops" / "logsum.py").open("a") as source:
        source.write(
            "\n_unedited = logsumexp.kernel\n"
            "logsumexp.kernel = lambda *args, **kwargs: _unedited(*args, **kwargs) + 5\n"
        )
    (edited,) = run("aten", PYTHONPATH=str(tmp_path))
    assert (edited["small_term"], edited["hit"]) == ("5.0e+00", False)
