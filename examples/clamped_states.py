"""States that start at 0, are clamped to [0, 1] and follow an energy's gradient.

They start exactly on the lower bound. Up to torch 2.13 the gradient passes there. From 2.14 it is
0, so they never move. refs.clamp passes it on every release.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from primrefs import refs

DRIVE = torch.tensor([0.25, 0.5, 0.75])
"""Where the energy is least."""


def relax(clamp: Callable[..., Tensor], steps: int = 30, rate: float = 0.5) -> Tensor:
    states = torch.zeros_like(DRIVE, requires_grad=True)
    optimizer = torch.optim.SGD([states], lr=rate)
    for _ in range(steps):
        activity = clamp(states, 0, 1)
        energy = (activity**2 / 2 - DRIVE * activity).sum()
        optimizer.zero_grad()
        energy.backward()
        optimizer.step()
    return states.detach()


def main() -> None:
    print(f"torch {torch.__version__}")
    for name, clamp in {"torch.clamp": torch.clamp, "refs.clamp": refs.clamp}.items():
        print(f"{name:12} states", *(f"{x:.4f}" for x in relax(clamp).tolist()))


if __name__ == "__main__":
    main()
