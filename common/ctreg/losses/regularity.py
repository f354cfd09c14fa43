"""Regularization losses on displacements and on matrices."""

import torch
from torch import Tensor

from ctreg.geometry.jacobian import FORWARD_AND_BACKWARD, compute_corner_determinants
from ctreg.ops.vectors import compute_cross_product, compute_dot_product


def compute_variation_loss(displacement: Tensor) -> Tensor:
    """Compute the diffusion regularizer of a `displacement`, (B, 3, X, Y, Z) in voxels.

    Squared forward differences are averaged over voxels and components, and summed over the three axes. On a smooth
    field this equals MONAI's `DiffusionLoss`, whose central differences do not penalize a checkerboard.
    """
    return torch.stack([displacement.diff(dim=axis).square().mean() for axis in (2, 3, 4)]).sum()


def compute_negative_jacobian_loss(displacement: Tensor, margin: float = 0.0) -> Tensor:
    """Compute the mean of |J - `margin`| - (J - `margin`) over the one-sided Jacobian determinants J.

    Args:
        displacement: (B, 3, X, Y, Z), in voxels.
        margin: with 0, only folds are penalized; a positive value also penalizes collapsing cells.
    """
    shifted = torch.stack(compute_corner_determinants(displacement, FORWARD_AND_BACKWARD)) - margin
    return (shifted.abs() - shifted).mean()


def _compute_cofactors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Compute cofactor matrices and determinants in closed form: an SVD's gradient is undefined at the identity."""
    a, b, c = (row.unbind(1) for row in matrix.unbind(1))
    rows = compute_cross_product(b, c), compute_cross_product(c, a), compute_cross_product(a, b)
    return torch.stack([torch.stack(row, 1) for row in rows], 1), compute_dot_product(a, rows[0])


def compute_orthogonality_loss(matrix: Tensor) -> Tensor:
    """Compute the mean of Σ (σ² + σ⁻²) - 6 over the singular values σ of `matrix`, (B, 3, 3).

    This equals |M|² + |M⁻¹|² - 6 in the Frobenius norm.
    """
    cofactors, determinant = _compute_cofactors(matrix)
    return (
        matrix.square().sum((1, 2)) + cofactors.square().sum((1, 2)) / determinant.square().clamp(min=1e-6) - 6
    ).mean()


def compute_determinant_loss(matrix: Tensor) -> Tensor:
    """Compute the mean of (det M - 1)² over `matrix`, (B, 3, 3)."""
    return (_compute_cofactors(matrix)[1] - 1).square().mean()
