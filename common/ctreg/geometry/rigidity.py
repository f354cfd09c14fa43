"""Least-squares fits of rigid and locally rigid motion to sparsely constrained displacements.

Each voxel contributes normal equations for its displacement in voxels: a `hessian`, (X, Y, Z, 3, 3), and a
`right_hand_side`, (X, Y, Z, 3), which is the Hessian times the target displacement. A twist is three translations
followed by three infinitesimal rotations.
"""

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.ops.affine import create_affine
from ctreg.ops.filters import gaussian_blur
from ctreg.ops.sampling import create_centered_indices


def create_skew_matrices(vectors: Tensor) -> Tensor:
    """Create the cross-product matrices, (..., 3, 3), of `vectors`, (..., 3)."""
    x, y, z = vectors.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], dim=-1).unflatten(-1, (3, 3))


def compute_twist_jacobian(points: Tensor) -> Tensor:
    """Compute the matrices, (..., 3, 6), from a twist about the origin to the displacements of `points`, (..., 3)."""
    return torch.cat(
        [torch.eye(3, device=points.device).expand(*points.shape, 3), -create_skew_matrices(points)], dim=-1
    )


def _compute_twist_equations(hessian: Tensor, right_hand_side: Tensor) -> tuple[Tensor, Tensor]:
    """Return each voxel's Jacobian for a twist about the grid center, and its augmented system, (..., 6, 7)."""
    jacobian = compute_twist_jacobian(create_centered_indices(right_hand_side.movedim(-1, 0)[None]).movedim(0, -1))
    return jacobian, jacobian.mT @ torch.cat([hessian @ jacobian, right_hand_side[..., None]], dim=-1)


def fit_rigid(hessian: Tensor, right_hand_side: Tensor, grid: Grid) -> np.ndarray:
    """Fit one rigid transform. The linearization is exact only for small rotations.

    Args:
        hessian: (X, Y, Z, 3, 3).
        right_hand_side: (X, Y, Z, 3).
        grid: the isotropic grid of the equations.

    Returns:
        The 4×4 transform, in LPS mm.
    """
    system = _compute_twist_equations(hessian, right_hand_side)[1].sum((0, 1, 2)).double().cpu().numpy()
    twist = np.linalg.solve(system[:, :6] + (1e-6 * system[0, 0] + 1e-9) * np.eye(6), system[:, 6])
    centered_index_to_lps = create_affine(grid.steps_mm, grid.center_lps)
    return (
        centered_index_to_lps
        @ create_affine(Rotation.from_rotvec(twist[3:]).as_matrix(), twist[:3])
        @ np.linalg.inv(centered_index_to_lps)
    )


def fit_locally_rigid(hessian: Tensor, right_hand_side: Tensor, sigma: float, damping: float) -> Tensor:
    """Fit a twist to the Gaussian neighborhood of each voxel.

    Args:
        hessian: (X, Y, Z, 3, 3).
        right_hand_side: (X, Y, Z, 3).
        sigma: the neighborhood's standard deviation, in voxels.
        damping: the weight of a zero-motion prior, so that the result decays where there are no constraints.

    Returns:
        The displacement of each voxel under its twist, (X, Y, Z, 3) in voxels.
    """
    jacobian, systems = _compute_twist_equations(hessian, right_hand_side)
    systems = gaussian_blur(systems.permute(3, 4, 0, 1, 2).contiguous(), sigma).permute(2, 3, 4, 0, 1)
    rotation_penalty = torch.diag(right_hand_side.new_tensor([0, 0, 0, 2, 2, 2])) * sigma**2
    normal_matrix = systems[..., :6] + damping * (jacobian.mT @ jacobian + rotation_penalty)
    return (jacobian @ torch.linalg.solve_ex(normal_matrix, systems[..., 6:]).result)[..., 0]
