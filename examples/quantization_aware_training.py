"""2-bit quantization-aware training, with and without primrefs.

Two bits give four levels, and rounding puts every weight of the outer two exactly on a clamp
bound. Up to torch 2.13 those weights keep their gradient. From 2.14 they get none, so they stay
where they are. `use(ops=["clamp"])` gives it back on every release.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from primrefs import decomps

LOW, HIGH = -2, 1


def fake_quantize(weight: Tensor) -> Tensor:
    """Each row on four evenly spaced levels, with a straight-through gradient for the rounding."""
    least, most = weight.detach().aminmax(dim=1, keepdim=True)
    scale = (most - least) / (HIGH - LOW)
    offset = LOW - (least / scale).round()
    levels = weight / scale
    rounded = levels + (levels.round() - levels).detach()
    return ((rounded + offset).clamp(LOW, HIGH) - offset) * scale


def train(steps: int = 300) -> float:
    """The final loss of a quantized network that learns the labels of a random linear teacher."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(512, 16, generator=generator)
    labels = (inputs @ torch.randn(16, 8, generator=generator)).argmax(1)
    hidden, output = (
        ((torch.rand(rows, columns, generator=generator) * 2 - 1) / columns**0.5).requires_grad_()
        for rows, columns in [(32, 16), (8, 32)]
    )
    optimizer = torch.optim.Adam([hidden, output], lr=3e-3)
    for _ in range(steps):
        features = F.linear(inputs, fake_quantize(hidden)).relu()
        loss = F.cross_entropy(F.linear(features, fake_quantize(output)), labels)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    return loss.item()


def main() -> None:
    print(f"torch {torch.__version__}")
    for name, block in {"torch": contextlib.nullcontext(), "use": decomps.use(ops="clamp")}.items():
        with block:
            print(f"{name:5} loss {train():.4f}")


if __name__ == "__main__":
    main()
