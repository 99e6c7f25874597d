"""`primrefs watch` beside the `python` command."""

import json
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap

import pytest
import torch

from primrefs.tools.cli import main

WATCH = [shutil.which("primrefs", path=sysconfig.get_path("scripts")), "watch"]
NOTHING = "primrefs watch: no findings in 0 watched calls\n"

INTROSPECTION = """
import atexit, sys, threading, time
import __main__, neighbour
print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()))
print("torch" in sys.modules)
atexit.register(lambda: print(sys.modules["__main__"] is __main__))
threading.Thread(target=lambda: (time.sleep(0.05), print("last", file=sys.stderr))).start()
"""


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, source):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
        return str(tmp_path / name)

    return write


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
    return done.returncode, done.stdout, done.stderr


def assert_runs_as_python(*command):
    status, out, err = run(sys.executable, *command)
    assert run(*WATCH, "--fail", *command) == (status, out, err + NOTHING)
    return status, out


@pytest.mark.parametrize("program", [["app/train.py"], ["-m", "app.train"], ["-m", "app"], ["app"]])
def test_the_program_sees_what_python_would_show_it(write, program):
    for name in ("app/train.py", "app/__main__.py"):
        write(name, INTROSPECTION)
    write("neighbour.py" if "-m" in program else "app/neighbour.py", "")
    status, out = assert_runs_as_python(*program, "--json", "a b", "-m", "--", "-h", "--fail", "")
    assert status == 0
    assert "'--json', 'a b', '-m', '--', '-h', '--fail', '']" in out


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("sys.exit(3)", 3),
        ("sys.exit('gave up')", 1),
        ("sys.exit()", 0),
        ("1 / 0", 1),
        ("def broken(:", 1),
        ("raise BrokenPipeError", 1),
        ("sys.stdout.close()", 0),
        ("sys.stderr = None", 0),
        ("sys.excepthook = lambda *error: print('hooked'); 1 / 0", 1),
        ("signal.signal(2, signal.default_int_handler); signal.raise_signal(2)", -signal.SIGINT),
        ("os.fork() and os.wait()", 0),
        ("from concurrent.futures import *; p = ThreadPoolExecutor(); p.submit(int)", 0),
    ],
)
def test_the_program_ends_as_it_would_under_python(write, source, status):
    write("train.py", f"import os, signal, sys\n{source}\n")
    assert assert_runs_as_python("train.py")[0] == status


def test_findings_survive_ctrl_c_and_a_library_call_is_the_users(write, tmp_path):
    write("site-packages/layers.py", "def squash(x):\n    return x.clamp(0, 1)\n")
    script = write(
        "train.py",
        """\
        import os, random, signal, sys
        os.environ["OMP_NUM_THREADS"] = "1"
        sys.path.append("site-packages")
        random.seed(0)
        import layers, torch
        torch.manual_seed(0)
        x = torch.zeros(3, requires_grad=True)
        layers.squash(x).sum().backward()
        print(x.grad, torch.rand(2), random.random(), torch.get_num_threads())
        torch.backends.cudnn.enabled = False
        os.chdir("site-packages")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
        """,
    )
    status, out, err = run(sys.executable, "train.py")
    watched = run(*WATCH, "--json", "report.json", "train.py")
    assert watched[:2] == (status, out)
    assert status == -signal.SIGINT
    assert watched[2].startswith(f"{err}{script}:8: clamp: the input is on its bound\n")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format"], report["version"]) == ("primrefs-watch", 1)
    assert (report["torch"], report["not_watched"]) == (torch.__version__, [])
    assert [(f["file"], f["line"], f["calls"], f["elements"]) for f in report["findings"]] == [
        (script, 8, 1, 3)
    ]
    assert report["findings"][0]["stable"]["gradient"] == "[1.0, 1.0, 1.0]"
    assert report["findings"][0]["torch"]["value"] == "[0.0, 0.5, 1.0]"


def test_fail_makes_a_finding_exit_1_and_workers_are_named_as_not_watched(write):
    write(
        "train.py",
        """\
        from primrefs import refs
        import torch
        def collate(batch):
            return torch.tensor(batch, dtype=torch.uint8).clamp(min=torch.tensor(-1))
        loader = torch.utils.data.DataLoader(
            [1, 2], 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        )
        print(*loader, torch.tensor([float("inf")]).softmax(0))
        """,
    )
    status, out, err = run(*WATCH, "--fail", "train.py")
    assert (status, out) == (1, "tensor([255, 255], dtype=torch.uint8) tensor([nan])\n")
    assert "train.py:8: tensor: inf came in with the data" in err
    assert "not watched: child processes, such as DataLoader workers\n" in err
    assert err.endswith("primrefs watch: 1 finding in 1 watched call\n")


def test_an_installed_module_is_charged_its_own_line_and_exits_0(write, monkeypatch, tmp_path):
    module = write(
        "site-packages/trainer.py",
        """\
        import multiprocessing
        def work():
            print(__name__)
        if __name__ == "__main__":
            import torch
            torch.nn.Softmax(0)(torch.tensor([float("inf")]))
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
        """,
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    status, out, err = run(*WATCH, "-m", "trainer")
    assert (status, out) == (0, "__mp_main__\n")
    assert f"{module}:6: tensor: inf came in with the data" in err
    assert "not watched: child processes" in err


def test_a_nan_in_an_exit_handler_fails_the_run_and_each_rank_keeps_its_report(
    write, monkeypatch, tmp_path
):
    script = write(
        "train.py",
        """\
        import atexit, torch
        @atexit.register
        def evaluate():
            print(torch.tensor(-1.0).log().item())
        """,
    )
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, out, err = run(*WATCH, "--fail", "--json", "report.json", "train.py")
    assert (status, out) == (1, "nan\n")
    assert err.startswith(f"{script}:4: log: made nan from finite numbers\n")
    assert not (tmp_path / "report.json").exists()
    (birth,) = json.loads((tmp_path / "report.rank1.json").read_text())["births"]
    assert (birth["line"], birth["event"]) == (4, "log(-1) = nan in float32")


@pytest.mark.slow
def test_an_ops_error_has_the_traceback_that_python_shows(write):
    write("train.py", "import torch\ntorch.ones(2) + torch.ones(3)\n")
    assert assert_runs_as_python("train.py")[0] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "cannot read missing.py: No such file or directory"),
        (["-m", "missing"], "No module named missing"),
        (["."], "can't find '__main__' module in"),
    ],
)
def test_a_missing_program_gets_one_line_and_exit_2(arguments, message, tmp_path):
    status, out, err = run(*WATCH, "--json", "report.json", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"primrefs: {message}")
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--json", "absent/report.json", "train.py"], "cannot write absent/report.json"),
        (["--json", "train.py", "train.py"], "would be overwritten"),
        (["--jsn", "train.py"], "unrecognized arguments: --jsn"),
    ],
)
def test_bad_usage_is_refused_before_the_program_runs(write, capsys, arguments, message):
    write("train.py", "print('ran')")
    assert main(["watch", *arguments]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
