"""Small whole programs, each as one training step on fixed data."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Loss = Callable[[], Tensor]


@dataclass(frozen=True)
class Program:
    loss: Loss
    parameters: Sequence[Tensor]
    optimizer: torch.optim.Optimizer | None
    plain_loss: Loss | None = None
    """The same loss written around its edges, if stock torch's gradient there is not ours."""

    def step(self, loss: Loss) -> None:
        loss().backward()
        if self.optimizer is not None:
            self.optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None


def _trained(
    loss: Loss,
    network: nn.Module,
    optimizer: type[torch.optim.SGD | torch.optim.Adam],
    plain_loss: Loss | None = None,
) -> Program:
    # At this rate the weights, and so the work, stay much the same through a run.
    parameters = list(network.parameters())
    return Program(loss, parameters, optimizer(parameters, lr=1e-6), plain_loss)


def chain(batch: int = 32, states: int = 128, length: int = 16) -> Program:
    """A left-to-right hidden Markov model in log space, which moves by at most 8 states."""
    moves = torch.arange(states) - torch.arange(states)[:, None]
    forbidden, later = (moves < 0) | (moves > 8), torch.arange(states) > 0
    transitions = torch.randn(states, states, requires_grad=True)
    emissions = torch.randn(length, batch, states, requires_grad=True)

    def loss(never: float = -math.inf) -> Tensor:
        banded = transitions.masked_fill(forbidden, never).log_softmax(1)
        alpha = emissions[0].masked_fill(later, never)
        for emission in emissions[1:].unbind():
            alpha = (alpha[:, :, None] + banded).logsumexp(1) + emission
        return -alpha.logsumexp(1).mean()

    # Stock torch's gradient is NaN, so no optimizer may follow it.
    return Program(loss, [transitions, emissions], None, functools.partial(loss, -1e4))


def vocabulary(tokens: int = 256, classes: int = 30_000, width: int = 64) -> Program:
    """A language model's last layer and its cross-entropy."""
    head = nn.Linear(width, classes)
    hidden, labels = torch.randn(tokens, width), torch.randint(classes, (tokens,))
    return _trained(lambda: F.cross_entropy(head(hidden), labels), head, torch.optim.SGD)


def quantization(batch: int = 64, width: int = 1024, depth: int = 3) -> Program:
    """A perceptron with weights rounded to 2 bits, in groups of 32. Many lie on a clamp's bound."""
    layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(depth))
    inputs, targets = torch.randn(2, batch, width)

    def loss(clamp: Callable[..., Tensor] = torch.clamp) -> Tensor:
        x = inputs
        for weight in layers.parameters():
            groups = weight.view(-1, 32)
            scale = groups.detach().abs().amax(1, keepdim=True) / 2
            levels = groups / scale
            rounded = levels + (levels.round() - levels).detach()
            x = F.linear(x.relu(), (clamp(rounded, -2, 1) * scale).view_as(weight))
        return F.mse_loss(x, targets)

    def by_where(x: Tensor, low: int, high: int) -> Tensor:
        return x.where(x >= low, low).where(x <= high, high)

    return _trained(loss, layers, torch.optim.SGD, functools.partial(loss, by_where))


def policy(batch: int = 256, width: int = 64, actions: int = 8) -> Program:
    """A PPO update of a small network, with Adam. It has nothing to cure, and many small calls."""
    network = nn.Sequential(
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, actions + 1),
    )
    states, taken = torch.randn(batch, width), torch.randint(actions, (batch, 1))
    advantages, returns, drift = torch.randn(3, batch, 1)
    before = drift * 0.2 - math.log(actions)

    def loss() -> Tensor:
        logits, values = network(states).split(actions, 1)
        logs = logits.log_softmax(1)
        ratio = (logs.gather(1, taken) - before).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        entropy = -(logs.exp() * logs).sum(1, keepdim=True)
        total: Tensor = (0.5 * (values - returns) ** 2 - gain - 0.01 * entropy).mean()
        return total

    return _trained(loss, network, torch.optim.Adam)


class _Block(nn.Module):
    """Its attention is unfused, so that the softmax is ours."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.output = heads, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf).softmax(-1)
        x = x + self.output((weights @ v).transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


def transformer(
    batch: int = 4, length: int = 128, width: int = 256, classes: int = 1000
) -> Program:
    """A causal language model of two blocks, with Adam."""
    embedding, head = nn.Embedding(classes, width), nn.Linear(width, classes)
    blocks = [_Block(width), _Block(width)]
    tokens, labels = torch.randint(classes, (2, batch, length))
    future = torch.ones(length, length, dtype=torch.bool).triu(1)

    def loss() -> Tensor:
        x = embedding(tokens)
        for block in blocks:
            x = block(x, future)
        return F.cross_entropy(head(x).flatten(0, 1), labels.flatten())

    return _trained(loss, nn.ModuleList([embedding, *blocks, head]), torch.optim.Adam)


PROGRAMS: dict[str, Callable[[], Program]] = {
    build.__name__: build for build in (chain, vocabulary, quantization, policy, transformer)
}


def contrastive(spelling: str, batch: int = 512, width: int = 128) -> Program:
    """SimCLR's loss, or its supervised form, as people write them. Each sample has two views."""
    embeddings = torch.randn(2 * batch, width, requires_grad=True)
    labels, is_other = torch.arange(2 * batch) % batch, ~torch.eye(2 * batch, dtype=torch.bool)
    others = is_other.float()
    positives = (labels[:, None] % 10 == labels % 10) * others

    def loss() -> Tensor:
        z = F.normalize(embeddings, dim=1)
        logits = z @ z.T / 0.07
        if spelling == "float masks":
            logp = logits - (logits.exp() * others).sum(1, keepdim=True).log()
            return -((positives * logp).sum(1) / positives.sum(1)).mean()
        pairs = ((z * z.roll(batch, 0)).sum(1) / 0.07).exp()
        return -(pairs / (logits.exp() * is_other).sum(1)).log().mean()

    return Program(loss, [embeddings], None)
