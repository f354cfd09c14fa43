"""Local correction of folded cells by minimal displacements of their corners."""

import numpy as np
import torch
from torch import Tensor

from ctreg.devices import ITERATIONS_PER_SYNC
from ctreg.geometry.jacobian import ALL_CORNERS
from ctreg.ops.filters import get_device_constant
from ctreg.ops.vectors import compute_cross_product, compute_dot_product

CORNERS = np.array(ALL_CORNERS)
ADJACENT_CORNERS = [[corner ^ bit for corner in range(8)] for bit in (4, 2, 1)]
"""For each axis, the corner at the other end of each corner's edge."""

JACOBIAN_OVERSHOOT = 0.06
"""A projection targets a determinant this far above the minimum."""
ROUNDING_TOLERANCE = 1e-4
"""The two determinant formulas in this module differ by less than this."""
RELAXATION_START_ITERATION = 5
"""Cells that are still low at this iteration conflict with each other, so their voxels are also smoothed."""
RELAXATION_WEIGHT = 0.05
"""The interpolation weight of the neighbors' mean in that smoothing."""
MAX_CELL_EVALUATIONS = 2**20
"""A field that needs more cell evaluations than this requires global smoothing, not local correction."""


def _compute_projection_steps(
    vectors: Tensor, stencils: Tensor, signs: Tensor, min_jacobian: float
) -> tuple[Tensor, Tensor]:
    """Compute a step for each voxel along the gradients of the determinants that are too low.

    Args:
        vectors: the displacements of the active voxels, (N, 3).
        stencils: for each corner, the indices of the voxels at the ends of its three edges and of its own, (M, 4).
        signs: for each corner, the direction of these edges along their axes, (M, 3, 1).
        min_jacobian: the lower bound on the determinants.

    Returns:
        The steps, (N, 3) in voxels, and the number of low corners that involve each voxel, (N,).
    """
    stencil_vectors = vectors[stencils]
    edges = (stencil_vectors[:, :3] - stencil_vectors[:, 3:]).mul_(signs).add_(get_device_constant(np.eye(3), vectors))
    cofactors = torch.linalg.cross(edges.roll(-1, 1), edges.roll(-2, 1))
    determinants = (edges[:, 0] * cofactors[:, 0]).sum(1)
    is_low, cofactors = (determinants <= min_jacobian + ROUNDING_TOLERANCE).float(), cofactors.mul_(signs)
    gradient = torch.cat([cofactors, -cofactors.sum(1, keepdim=True)], dim=1)
    step_size = is_low * (min_jacobian + JACOBIAN_OVERSHOOT - determinants) / (gradient.square().sum((1, 2)) + 1e-3)
    voxel_indices = stencils.flatten()
    stencil_steps = (gradient * step_size[:, None, None]).flatten(0, 1)
    stencil_violations = is_low[:, None].expand(-1, 4).flatten()
    steps = torch.zeros_like(vectors).index_add_(0, voxel_indices, stencil_steps)
    violation_counts = vectors.new_zeros(len(vectors)).index_add_(0, voxel_indices, stencil_violations)
    return steps.mul_(1.5 * violation_counts.clamp(min=1).rsqrt_()[:, None]).clamp_(-0.3, 0.3), violation_counts


def untangle_cells(deformation: Tensor, low_cells: Tensor, min_jacobian: float, max_iterations: int) -> bool:
    """Raise the Jacobian determinant at all corners of `low_cells` above `min_jacobian`, in place.

    Each iteration projects the voxels of every low corner, and then evaluates the cells adjacent to those voxels. The
    cost is proportional to the number of low cells, not to the size of the field. On a device that runs several
    iterations per synchronization, all corners of those cells stay active.

    Args:
        deformation: contiguous, (1, 3, X, Y, Z) in voxels.
        low_cells: the mask of the cells to correct, (1, X-1, Y-1, Z-1).
        min_jacobian: the lower bound on det(I + ∇u).
        max_iterations: the iteration limit.

    Returns:
        Whether the correction succeeded.
    """
    shape, flat = np.array(deformation.shape[2:]), deformation.view(3, -1)
    strides, corners, adjacent_corners, max_index = (
        torch.as_tensor(values, device=flat.device)
        for values in ([shape[1] * shape[2], shape[2], 1], CORNERS, ADJACENT_CORNERS, shape - 1)
    )
    offsets, cells = (corners * strides).sum(1), (low_cells[0].nonzero() * strides).sum(1)
    # `to_edges` gives each corner's three edges in one product, and `stencil_offsets` their four voxels.
    identity, edge_signs = np.eye(8), 1 - 2 * CORNERS
    differences = (identity[ADJACENT_CORNERS] - identity) * edge_signs.T[..., None]
    to_edges = get_device_constant(differences.transpose(1, 0, 2).reshape(24, 8), flat)
    stencil_offsets = offsets[torch.cat([adjacent_corners.T, torch.arange(8, device=flat.device)[:, None]], 1)]
    signs = get_device_constant(edge_signs[..., None], flat)
    corner_positions = get_device_constant(CORNERS.T[..., None], flat)
    vectors, evaluation_count = flat.T, 0
    iterations_per_sync = ITERATIONS_PER_SYNC[flat.device.type]
    for first_iteration in range(0, max_iterations, iterations_per_sync):
        evaluation_count += len(cells)
        if evaluation_count > MAX_CELL_EVALUATIONS:
            return False
        edges = (to_edges @ flat[:, offsets[:, None] + cells].add_(corner_positions)).unflatten(1, (8, 3))
        a, b, c = (edge.unbind() for edge in edges.unbind(2))
        is_low = compute_dot_product(a, compute_cross_product(b, c)) <= min_jacobian
        if not is_low.any():
            return True
        corner, cell = (is_low | (iterations_per_sync > 1)).nonzero().unbind(1)
        voxels, stencils = (cells[cell, None] + stencil_offsets[corner]).unique(return_inverse=True)
        index, active_signs = voxels[:, None] // strides % (max_index + 1), signs[corner]
        neighbors = voxels[:, None] + torch.cat([strides * (index < max_index), -strides * (index > 0)], dim=1)
        update_counts = flat.new_zeros(len(voxels))
        for iteration in range(first_iteration, first_iteration + iterations_per_sync):
            active_vectors = vectors[voxels]
            steps, violation_counts = _compute_projection_steps(active_vectors, stencils, active_signs, min_jacobian)
            vectors[voxels], update_counts = active_vectors.add_(steps), update_counts + violation_counts
            if iteration >= RELAXATION_START_ITERATION:
                weights = RELAXATION_WEIGHT * violation_counts.sign()[:, None]
                vectors[voxels] = active_vectors.lerp_(vectors[neighbors].mean(1), weights)
        adjacent_cells = torch.minimum((index[update_counts > 0, None] - corners).clamp_(min=0), max_index - 1)
        cells = (adjacent_cells * strides).sum(2).unique()
    return False
