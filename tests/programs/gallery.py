"""Small programs as people write them, each with a finite loss and a bad gradient on torch.

Each returns its loss, and then an independent formulation that never touches the edge: it indexes
where the program masks, or works in another domain. That one runs on torch alone, in float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

inf, nan = math.inf, math.nan


class Program(NamedTuple):
    point: list
    build: Callable
    """From the parameter to two functions of no arguments: as written, and independent."""
    convention: Callable | None
    """For a program that does not get the true gradient: from that to the one that it gets."""
    limit: str | None
    """For a program that is not cured: the stated limit that it meets."""


GALLERY = {}


def at(point, convention=None, limit=None):
    def add(build):
        GALLERY[build.__name__] = Program(point, build, convention, limit)

    return add


def zero_at(*index):
    def convention(true_gradient):
        true_gradient[index] = 0
        return true_gradient

    return convention


KEEP = torch.tensor([True, False, True, True])
LOGITS = [0.3, -1.0, 1.2, 0.5]
POINTS = [[0.0, 1.0], [2.0, -1.0], [0.5, 0.25]]
PAIRS = [(0, 1), (0, 2), (1, 2)]

# Probabilities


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


@at([[0.6, 0.4, 0.0], [0.0, 0.7, 0.3], [0.0, 0.0, 1.0]], convention=zero_at(~BANDED))
def hmm_from_probabilities(x):
    return hmm(x)


@at([0.0, 1.0], convention=zero_at(0))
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


# Branches that guard a formula


@at([100.0, -1.0])
def softplus_by_hand(x):
    return (
        lambda: torch.where(x > 20, x, x.exp().log1p()).sum(),
        lambda: torch.logaddexp(x, x.new_zeros(())).sum(),
    )


@at([100.0, -1.0])
def elu_by_hand(x):
    return lambda: torch.where(x > 0, x, x.exp() - 1).sum(), lambda: F.elu(x).sum()


@at([0.0, 1.3])
def sinc_by_hand(x):
    return lambda: torch.where(x == 0, 1, x.sin() / x).sum(), lambda: (x / math.pi).sinc().sum()


@at([-0.01, 0.0, 0.5])
def srgb_curve(x):
    return (
        lambda: torch.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055).sum(),
        lambda: 12.92 * x[:2].sum() + 1.055 * (x[2].log() / 2.4).exp() - 0.055,
    )


@at([95.0, -0.5])
def clipped_importance_weights(x):
    return lambda: x.exp().clamp(max=1).sum(), lambda: 1 + x[1].exp()


# Distances, angles and rotations


@at(POINTS)
def pairwise_distances(x):
    return (
        lambda: (x[:, None] - x).square().sum(2).sqrt().sum(),
        lambda: 2 * F.pdist(x).sum(),
    )


@at(POINTS)
def coulomb_energy(x):
    squares = (x[:, None] - x).square().sum(2)
    return lambda: squares.rsqrt().triu(1).sum(), lambda: (1 / F.pdist(x)).sum()


@at(POINTS)
def lennard_jones_energy(x):
    def energy(r):
        return r**-12 - r**-6

    distances = (x[:, None] - x).norm(dim=2)
    return (
        lambda: energy(distances).masked_fill(torch.eye(3, dtype=torch.bool), 0).sum() / 2,
        lambda: energy(F.pdist(x)).sum(),
    )


@at([[1.0, 2.0], [0.5, -1.0]], convention=zero_at(0))
def rmse_with_a_perfect_channel(x):
    """A kink, with no true gradient. The independent form takes the slope from one side."""
    error = x - x.new_tensor([[1, 2], [0, 0]])
    return (
        lambda: error.square().mean(1).sqrt().sum(),
        lambda: (error + 1e-12).norm(dim=1).sum() / math.sqrt(2),
    )


@at([[3.0, 0.0], [0.0, 2.0], [1.0, 1.0]])
def angles_between_all_pairs(x):
    unit = F.normalize(x, dim=1)
    bearing = torch.atan2(x[:, 1], x[:, 0])
    return (
        lambda: (unit @ unit.T).acos().triu(1).sum(),
        lambda: sum((bearing[i] - bearing[j]).abs() for i, j in PAIRS),
    )


@at([1.0, 0.6])
def additive_angular_margin(x):
    """Only the label's cosine gets the margin, and another class sits at a cosine of 1."""
    is_label = torch.tensor([False, True])
    shifted = x * math.cos(0.5) - (1 - x**2).sqrt() * math.sin(0.5)
    return (
        lambda: F.cross_entropy(4 * torch.where(is_label, shifted, x), torch.tensor(1)),
        lambda: F.softplus(4 * (x[0] - (x[1].acos() + 0.5).cos())),
    )


@at([[0.1, 0.2], [-0.3, 0.4], [0.5, 0.0]])
def poincare_distances(x):
    room = 1 - x.square().sum(1)
    ratio = (x[:, None] - x).square().sum(2) / (room[:, None] * room)
    return (
        lambda: (1 + 2 * ratio).acosh().sum(),
        lambda: sum(4 * ratio[i, j].sqrt().asinh() for i, j in PAIRS),
    )


@at([[0.3, 0.1], [0.9, -0.4], [-0.2, 1.0]])
def haversine_distances(x):
    lat, lon = x.T
    h = ((lat[:, None] - lat) / 2).sin() ** 2
    h = h + lat[:, None].cos() * lat.cos() * ((lon[:, None] - lon) / 2).sin() ** 2
    unit = torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()], 1)
    return (
        lambda: 2 * h.sqrt().asin().sum(),
        lambda: sum(2 * (unit[i] @ unit[j]).acos() for i, j in PAIRS),
    )


def skew(w):
    return torch.linalg.cross(torch.eye(3, dtype=w.dtype), w.expand(3, 3))


def fit(rotation):
    return (rotation * torch.arange(9.0).view(3, 3)).sum()


@at([0.0, 0.0, 0.0])
def rodrigues_with_a_series_at_the_identity(x):
    angle = x.square().sum().sqrt()
    a = torch.where(angle < 1e-4, 1 - angle**2 / 6, angle.sin() / angle)
    b = torch.where(angle < 1e-4, 0.5 - angle**2 / 24, (1 - angle.cos()) / angle**2)
    return (
        lambda: fit(torch.eye(3) + a * skew(x) + b * skew(x) @ skew(x)),
        lambda: fit(torch.linalg.matrix_exp(skew(x))),
    )


@at([0.0, 0.0, 0.0], convention=zero_at(...))
def rodrigues_with_a_clamped_axis(x):
    """As written, this is flat at the identity, and the rotation that it stands for is not."""
    angle = x.square().sum().sqrt()
    k = skew(x / angle.clamp(min=1e-8))
    return (
        lambda: fit(torch.eye(3) + angle.sin() * k + (1 - angle.cos()) * k @ k),
        lambda: fit(torch.linalg.matrix_exp(skew(x))),
    )


@at([0.0, 0.0, 0.0])
def rodrigues_with_a_first_order_branch(x):
    angle = x.norm()
    k = skew(x / angle)
    general = angle.sin() * k + (1 - angle.cos()) * k @ k
    return (
        lambda: fit(torch.eye(3) + torch.where(angle > 1e-4, general, skew(x))),
        lambda: fit(torch.linalg.matrix_exp(skew(x))),
    )


@at([1.0, 0.0, 0.0, 0.0])
def quaternion_logarithm_at_the_identity(x):
    w, v = x[0], x[1:]
    length = (v @ v).sqrt()
    scale = torch.where(length > 1e-6, 2 * torch.atan2(length, w) / length, 2 / w)
    return lambda: (scale * v).sum(), lambda: (2 * v / w).sum()


@at([[0.0, 0.0], [3.0, 4.0]])
def normals_of_a_degenerate_face(x):
    length = x.norm(dim=1, keepdim=True)
    return (
        lambda: torch.where(length > 0, x / length, 0)[:, 0].sum(),
        lambda: torch.atan2(x[1, 1], x[1, 0]).cos(),
    )


@at([[0.0, 0.0], [3.0, 4.0]])
def magnitudes_of_a_padded_spectrum(x):
    real, imaginary = x.T
    return (
        lambda: (torch.hypot(real, imaginary).log1p() * x.new_tensor([0, 1])).sum(),
        lambda: torch.view_as_complex(x)[1].abs().log1p(),
    )


# Missing data


@at(LOGITS)
def missing_regression_labels(x):
    target = x.new_tensor([1, nan, 0, 2])
    return lambda: (x - target).square().nanmean(), lambda: F.mse_loss(x[KEEP], target[KEEP])


@at(LOGITS)
def missing_binary_labels(x):
    target = x.new_tensor([1, nan, 0, 1])
    return (
        lambda: F.binary_cross_entropy_with_logits(x, target, reduction="none")[KEEP].mean(),
        lambda: F.softplus(x[KEEP] * (1 - 2 * target[KEEP])).mean(),
    )


@at([0.5, 0.2])
def gaussian_likelihood_with_gaps(x):
    data = x.new_tensor([1, nan, 0, 2])
    normal = torch.distributions.Normal(x[0], x[1].exp(), validate_args=False)
    return (
        lambda: -torch.where(data.isnan(), 0, normal.log_prob(data)).sum(),
        lambda: F.gaussian_nll_loss(
            x[0].expand(3), data[KEEP], (2 * x[1]).exp().expand(3), full=True, reduction="sum"
        ),
    )


@at([1.0, 2.0, 0.5, 3.0])
def log_depth_error_with_holes(x):
    depth = x.new_tensor([2, 0, 1, 4])
    return (
        lambda: (x.log() - depth.log()).square()[depth > 0].mean(),
        lambda: (x[KEEP] / depth[KEEP]).log().square().mean(),
    )


@at([[1.0, 2.0], [0.5, -1.0]])
def mean_pooling_of_an_empty_sequence(x):
    mask = x.new_tensor([[1, 1], [0, 0]])
    return (
        lambda: ((x * mask).sum(1) / mask.sum(1)).nan_to_num().square().sum(),
        lambda: x[0].mean().square(),
    )


@at([0.5, -1.0])
def linear_model_with_missing_features(x):
    features = x.new_tensor([[1, 2], [nan, 0], [3, 1], [0, 1]])
    return lambda: (features @ x)[KEEP].square().sum(), lambda: (features[KEEP] @ x).square().sum()


@at([0.5, -1.0, 2.0], limit="a normalization layer")
def layer_norm_of_missing_features(x):
    features = x.new_tensor([[1, 2, 4], [nan, 0, 1]])
    return (
        lambda: F.layer_norm(features, [3], x)[0].square().sum(),
        lambda: F.layer_norm(features[0], [3], x).square().sum(),
    )


# Graphs


def normalized(adjacency, scale):
    return (scale[:, None] * adjacency * scale * torch.arange(9.0).view(3, 3)).sum()


LINKED = torch.tensor([[1.0, 1, 0], [1, 1, 0], [0, 0, 0]])


@at([[1.0, 2.0, 0.5], [0.5, 3.0, 1.0], [1.0, 1.0, 1.0]])
def graph_normalization_with_an_isolated_node(x):
    def as_written():
        scale = (x * LINKED).sum(1).pow(-0.5)
        scale.masked_fill_(scale == inf, 0)
        return normalized(x * LINKED, scale)

    return as_written, lambda: normalized(x, F.pad(x[:2, :2].sum(1).rsqrt(), (0, 1)))


@at([[1.0, 2.0, 0.5], [0.5, 3.0, 1.0], [1.0, 1.0, 1.0]])
def random_walk_with_an_isolated_node(x):
    def as_written():
        steps = x * LINKED / (x * LINKED).sum(1, keepdim=True)
        steps[steps.isnan()] = 0
        return steps[:, 0].sum()

    return as_written, lambda: (1 / (1 + x[:2, 1] / x[:2, 0])).sum()


@at([1.0, 1.0, 2.0], limit="a factorization")
def square_root_of_a_covariance(x):
    def as_written():
        values, vectors = torch.linalg.eigh(x.diag())
        return (vectors * values.sqrt() @ vectors.T).sum()

    return as_written, lambda: x.sqrt().sum()
