"""Distances, angles and rotations."""

import math

import torch
import torch.nn.functional as F

from .common import PAIRS, POINTS, at, zero_at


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
