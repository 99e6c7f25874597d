"""Attention over a fully padded row, and the entropy of a masked policy.

Both mask with -inf. In torch, one empty sequence puts NaN into the gradient of a query that the
whole batch shares, and one forbidden action puts it into the gradients of the allowed ones.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from primrefs import refs


def attention(softmax: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """Each sequence pooled to a number, and the query's gradient. The second is all padding."""
    query = torch.zeros((), requires_grad=True)
    tokens = torch.tensor([[1.0, 3.0, 9.0], [9.0, 9.0, 9.0]])
    padding = torch.tensor([[0, 0, -math.inf], [-math.inf, -math.inf, -math.inf]])
    weights = softmax(query * tokens + padding, -1)
    pooled = (weights * tokens).sum(-1)
    return pooled.detach(), torch.autograd.grad(pooled.sum(), query)[0]


def entropy(entr: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """The entropy of a policy whose last action is forbidden, and the logits' gradient."""
    logits = torch.tensor([0.0, math.log(3), 5.0], requires_grad=True)
    forbidden = torch.tensor([False, False, True])
    policy = logits.masked_fill(forbidden, -math.inf).softmax(-1)
    total = entr(policy).sum()
    return total.detach(), torch.autograd.grad(total, logits)[0]


def main() -> None:
    results = {
        "attention, torch": attention(torch.softmax),
        "attention, refs": attention(refs.softmax),
        "entropy, torch": entropy(torch.special.entr),
        "entropy, refs": entropy(refs.entr),
    }
    for name, result in results.items():
        value, gradient = (" ".join(f"{x:.4f}" for x in y.flatten().tolist()) for y in result)
        print(f"{name:17} value {value:15} gradient {gradient}")


if __name__ == "__main__":
    main()
