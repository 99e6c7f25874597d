"""Masked distributions, and models in log space."""

import math

import torch
import torch.nn.functional as F

from .common import KEEP, LOGITS, PAIRS, at, inf


@at(LOGITS)
def masked_entropy(x):
    p = x.masked_fill(~KEEP, -inf).softmax(0)
    return (
        lambda: -torch.where(p > 0, p * p.log(), 0).sum(),
        lambda: -(x[KEEP].softmax(0) * x[KEEP].log_softmax(0)).sum(),
    )


@at(LOGITS)
def entropy_by_nansum(x):
    log_p = x.masked_fill(~KEEP, -inf).log_softmax(0)
    return (
        lambda: -(log_p.exp() * log_p).nansum(),
        lambda: torch.distributions.Categorical(logits=x[KEEP]).entropy(),
    )


@at([LOGITS, [1.0, 2.0, -0.5, 0.0]])
def masked_kl(x):
    log_p, log_q = x.masked_fill(~KEEP, -inf).log_softmax(1)
    p, q = (torch.distributions.Categorical(logits=row[KEEP]) for row in x)
    return (
        lambda: (log_p.exp() * (log_p - log_q)).masked_fill(~KEEP, 0).sum(),
        lambda: torch.distributions.kl_divergence(p, q),
    )


@at([[0.5, 1.0], [-1.0, 0.2]])
def mutual_information(x):
    allowed = torch.tensor([[True, False], [True, True]])
    joint = x.masked_fill(~allowed, -inf).flatten().softmax(0).view(2, 2)
    rows, columns = joint.sum(1, keepdim=True), joint.sum(0, keepdim=True)

    def independent():
        a, b, c = x[allowed].softmax(0)
        margins, cells = torch.stack([a, b + c, a + b, c]), torch.stack([a, b, c])
        return (cells * cells.log()).sum() - (margins * margins.log()).sum()

    return lambda: (joint * (joint / rows / columns).log()).nan_to_num().sum(), independent


@at([[0.5, 1.0, 0.0], [-1.0, 0.2, 0.3]])
def attention_with_a_padded_query(x):
    mask, values = x.new_tensor([[0, 0, -inf], [-inf, -inf, -inf]]), x.new_tensor([1, 2, 3])
    return (
        lambda: ((x + mask).softmax(1).nan_to_num() @ values).sum(),
        lambda: x[0, :2].softmax(0) @ values[:2],
    )


def hmm(transitions):
    """The forward algorithm in log space, and in probabilities."""
    start = transitions.new_tensor([1, 0, 0])
    emissions = transitions.new_tensor([[0.7, 0.2, 0.1], [0.3, 0.5, 0.2], [0.1, 0.3, 0.6]])

    def in_logs():
        alpha = start.log()
        for emission in emissions:
            alpha = (alpha[:, None] + transitions.log()).logsumexp(0) + emission.log()
        return -alpha.logsumexp(0)

    def in_probabilities():
        alpha = start
        for emission in emissions:
            alpha = alpha @ transitions * emission
        return -alpha.sum().log()

    return in_logs, in_probabilities


BANDED = torch.tensor([[True, True, False], [False, True, True], [False, False, True]])


@at([[0.2, -0.4, 0.0], [0.0, 0.7, 0.1], [0.0, 0.0, 0.3]])
def left_to_right_hmm(x):
    return hmm(x.masked_fill(~BANDED, -inf).softmax(1))


@at([[0.6, 0.4, 0.0], [0.0, 0.7, 0.3], [0.0, 0.0, 1.0]], limit="a zero from arithmetic")
def hmm_from_probabilities(x):
    return hmm(x)


@at([0.0, 1.0], limit="a zero from arithmetic")
def mixture_with_a_weight_of_zero(x):
    density = x.new_tensor([0.9, 0.1])
    return lambda: (x.log() + density.log()).logsumexp(0), lambda: (x @ density).log()


@at([0.5, -0.3, 0.8])
def alignment_with_unreachable_states(x):
    def in_logs():
        alpha = x.new_tensor([0, -inf, -inf, -inf])
        for score in x:
            alpha = torch.logaddexp(alpha, F.pad(alpha[:-1], (1, 0), value=-inf) + score)
        return alpha[2]

    return in_logs, lambda: torch.stack([x[i] + x[j] for i, j in PAIRS]).exp().sum().log()


@at(LOGITS)
def ranking_loss_with_padding(x):
    scores = torch.cat([x.new_tensor([-inf, -inf]), x.new_zeros(2)]) + x
    return (
        lambda: (scores.logcumsumexp(0) - scores)[2:].sum(),
        lambda: F.softplus(x[2] - x[3]),
    )


@at([0.0, 2.0])
def poisson_likelihood_with_exposure(x):
    rate, counts = x.exp() * x.new_tensor([0, 3]), x.new_tensor([0, 4])
    return (
        lambda: (rate - torch.where(counts > 0, counts * rate.log(), 0)).sum(),
        lambda: 3 * x[1].exp() - 4 * (x[1] + math.log(3)),
    )


@at([1.5, 0.8])
def weibull_survival_from_time_zero(x):
    shape, scale = x
    times = x.new_tensor([0, 0.5, 2])
    return (
        lambda: (shape * (times / scale).log()).exp().sum(),
        lambda: (times[1:] / scale).pow(shape).sum(),
    )


@at([30.0, -0.5])
def focal_loss_at_a_sure_answer(x):
    p = x.sigmoid()
    return (
        lambda: -((1 - p) ** 0.5 * p.log()).sum(),
        lambda: -((F.logsigmoid(-x) / 2).exp() * F.logsigmoid(x)).sum(),
    )
