"""`primrefs run`."""

import re
import textwrap

import pytest
from support import run_python

from primrefs.tools.cli import main

TRAIN = """
    import math, sys, torch

    def step():
        p = torch.tensor([0.0, 0.0, 1.0], requires_grad=True)
        weights = torch.full((2, 2), -math.inf).softmax(1)
        torch.where(p > 0, p * p.log(), 0).sum().backward()
        torch.nn.functional.cross_entropy(torch.tensor([-math.inf, 0]), torch.tensor([0.0, 1]))
        (p.sqrt() + p.norm() + p.detach().sqrt()).sum()
        return weights.sum().item(), p.grad.tolist()
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        launch = "import sys; from primrefs.tools.cli import main; sys.exit(main())"
        return run_python("-c", launch, "run", *arguments, cwd=tmp_path, timeout=300)

    return run


def counts(report):
    return {op: int(count) for op, count in re.findall(r"^  (\w+) +(\d+)  ", report, re.MULTILINE)}


def test_it_cures_counts_and_passes_on_the_arguments_and_the_status(run):
    done = run(
        TRAIN + "\n    print(step(), step(), sys.argv); sys.exit(3)", "train.py", "--ops", "x"
    )
    cured = (0.0, [0.0, 0.0, 1.0])
    assert (done.returncode, done.stdout) == (3, f"{cured} {cured} ['train.py', '--ops', 'x']\n")
    assert counts(done.stderr) == {"cross_entropy": 2, "log": 4, "mul": 4, "softmax": 8, "sqrt": 4}
    assert "Not " not in done.stderr
    assert "survived" not in done.stderr


def test_a_nan_that_survives_is_counted_and_watch_is_named(run):
    program = """
    import torch
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    for _ in range(2):
        x.log().sum().backward()
    x.grad = None
    torch.autograd.grad(torch.linalg.eigh(x.abs().diag())[1].sum(), x)
    with torch.no_grad():
        print(x.log().mean(), x.mean().item())
    """
    done = run(program, "train.py")
    assert done.stderr.splitlines()[-1] == (
        "A NaN or inf survived (losses: 2; backward passes: 1; numbers that the program read: 1). "
        "To find where it starts, run the program with primrefs watch."
    )


@pytest.mark.slow
def test_workers_are_reached_and_commands_are_said_not_to_be(run):
    ending = """
    if __name__ == "__main__":
        import multiprocessing, subprocess
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(step))
        subprocess.run([sys.executable, "-c", ""])
        raise KeyError("last words")
    """
    done = run(TRAIN + ending, "--exclude", "softmax,relu", "-m", "train")
    assert (done.returncode, done.stdout) == (1, "(nan, [0.0, 0.0, 1.0])\n")
    assert re.search(r"last words(.|\n)*Not counted: worker processes.\nNot reached: ", done.stderr)


@pytest.mark.slow
def test_an_unknown_op_is_one_line(run):
    done = run(TRAIN + "\n    print('ran')", "--ops", "clump", "train.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(r"primrefs: .*'clump'; choose from .*\n", done.stderr)


def test_a_program_without_torch_and_bad_usage(run, capsys):
    assert "never imported torch" in run("", "train.py").stderr
    assert "cannot read missing.py" in run("", "missing.py").stderr
    assert main(["run"]) == 2
    assert "name a script" in capsys.readouterr().err
