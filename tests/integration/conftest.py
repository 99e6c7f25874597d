import runpy
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """Tests share functions, and Dynamo stops compiling one after a few variants."""
    torch.compiler.reset()


@pytest.fixture(scope="session")
def example():
    """Runs a file of examples/ and returns its globals."""
    folder = Path(__file__).parents[2] / "examples"
    return lambda name, run_name=None: runpy.run_path(str(folder / name), run_name=run_name)
