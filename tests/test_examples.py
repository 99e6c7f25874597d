"""The examples that print torch's result beside ours."""

import math
import re
import runpy
from pathlib import Path

import pytest
import torch

from primrefs import refs

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed(name, capsys):
    """The numbers on each line of an example's output, by the line's label."""
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    return {
        re.split(r"\s+(?:loss|states|value)", line)[0]: [
            float(x) for x in re.findall(r"-?\d+\.\d{4}|nan", line)
        ]
        for line in lines
    }


def to_four_places(*numbers):
    return pytest.approx(list(numbers), abs=1e-4, nan_ok=True)


def test_ctc_prints_the_builtin_loss_and_gradient_where_torch_has_nan(capsys):
    rows = printed("ctc_log_space.py", capsys)
    loss, *gradient = rows["F.ctc_loss"]
    assert len(gradient) == 5
    assert all(math.isfinite(x) for x in [loss, *gradient])
    assert rows["refs.logsumexp"] == to_four_places(loss, *gradient)
    assert rows["torch.logsumexp"][0] == pytest.approx(loss, abs=1e-4)
    assert any(math.isnan(x) for x in rows["torch.logsumexp"][1:])


@pytest.mark.parametrize("target", [[1, 3, 3, 2], [2], [4, 4, 4], [1, 2, 1, 2, 1, 2, 1], []])
def test_ctc_matches_the_builtin_at_every_logit(target):
    example = runpy.run_path(str(EXAMPLES / "ctc_log_space.py"))
    generator = torch.Generator().manual_seed(1)
    logits = torch.randn(9, 5, dtype=torch.float64, generator=generator, requires_grad=True)
    target = torch.tensor(target, dtype=torch.int64)
    ours = example["ctc_loss"](logits, target, refs.logsumexp)
    builtin = example["builtin_loss"](logits, target)
    torch.testing.assert_close(ours, builtin)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, builtin)))


def test_clamped_states_reach_the_minimum_on_every_release(capsys):
    rows = printed("clamped_states.py", capsys)
    assert rows["refs.clamp"] == [0.25, 0.5, 0.75]
    assert rows["torch.clamp"] == ([0, 0, 0] if torch.__version__ >= "2.14" else [0.25, 0.5, 0.75])


def test_masked_rows_have_their_exact_values_and_gradients(capsys):
    rows = printed("masked_rows.py", capsys)
    # Equal weights on 1 and 3 give their mean, and the query's gradient is their variance.
    assert rows["attention, refs"] == [2, 0, 1]
    assert rows["attention, torch"] == to_four_places(2, math.nan, math.nan)
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    slope = 0.25 * 0.75 * math.log(3)
    assert rows["entropy, refs"] == to_four_places(entropy, slope, -slope, 0)
    assert rows["entropy, torch"] == to_four_places(entropy, math.nan, math.nan, 0)
