"""The CTC loss in log space, with -inf as the zero.

A state that no path has reached yet is a logsumexp of nothing but -inf. torch gives it a NaN
gradient, which spreads to the logits. No large negative stand-in is needed with refs.logsumexp.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from primrefs import refs

BLANK = 0


def ctc_loss(logits: Tensor, target: Tensor, logsumexp: Callable[..., Tensor]) -> Tensor:
    """For one sequence: `logits` is time by class, and `target` holds no blank."""
    states = target.new_full((2 * len(target) + 1,), BLANK)
    states[1::2] = target
    may_skip = states != states.roll(2)
    emissions = logits.log_softmax(-1)[:, states]

    alpha = F.pad(logits.new_zeros(1), (0, len(states) - 1), value=-math.inf)
    for emission in emissions:
        earlier = F.pad(alpha, (2, 0), value=-math.inf)
        arrivals = torch.stack([alpha, earlier[1:-1], earlier[:-2].where(may_skip, -math.inf)])
        alpha = logsumexp(arrivals, 0) + emission
    return -logsumexp(alpha[-2:], 0)


def builtin_loss(logits: Tensor, target: Tensor) -> Tensor:
    lengths = (len(logits),), (len(target),)
    return F.ctc_loss(logits.log_softmax(-1), target, *lengths, blank=BLANK, reduction="sum")


def main() -> None:
    torch.manual_seed(0)
    logits = torch.randn(12, 5, requires_grad=True)
    target = torch.tensor([1, 3, 3, 2])
    losses = {
        "F.ctc_loss": builtin_loss(logits, target),
        "torch.logsumexp": ctc_loss(logits, target, torch.logsumexp),
        "refs.logsumexp": ctc_loss(logits, target, refs.logsumexp),
    }
    for name, loss in losses.items():
        (gradient,) = torch.autograd.grad(loss, logits)
        first = " ".join(f"{x:7.4f}" for x in gradient[0].tolist())
        print(f"{name:16} loss {loss.item():.4f}   gradient of the first frame {first}")


if __name__ == "__main__":
    main()
