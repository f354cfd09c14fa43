"""Numerical inversion of displacement fields."""

import numpy as np
import torch
from torch import Tensor

from ctreg.devices import ITERATIONS_PER_SYNC
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.ops.filters import compute_box_max, compute_laplacian, get_device_constant
from ctreg.ops.sampling import add_affine_displacement, sample_indices, transform_vectors, warp_tensor
from ctreg.ops.slabs import get_slab_voxel_count
from ctreg.ops.vectors import compute_cross_product, compute_dot_product, compute_norms

TOLERANCE_VOXELS = 0.003
"""Rounding decides whether a point at the tolerance takes another step, so this bounds the inverse's repeatability."""
REFINED_TOLERANCE_VOXELS = 0.03
"""The tolerance on the refined grid."""
MAX_CONSISTENCY_ERROR_MM = 1.0
"""If over 0.1 % of the voxels have a larger inverse consistency error, the inverse's grid spacing is halved."""
MAX_LAPLACIAN_VOXELS = 0.4
"""Where its Laplacian has a smaller norm, the inverse's interpolation error is about `REFINED_TOLERANCE_VOXELS`."""
MAX_REFINED_VOXEL_COUNT = 2**23
MAX_ITERATIONS = 15
DIFFERENCE_STEP_VOXELS = 0.02


def _displace_points(displacement: Tensor, points: Tensor) -> Tensor:
    """Compute x + u(x) for `points` of shape (3, N), in voxels."""
    return sample_indices(displacement, points[None, :, None, None]).view(3, -1).add_(points)


def _compute_newton_step(displacement: Tensor, points: Tensor, displaced: Tensor, residual: Tensor) -> Tensor:
    """Solve (I + ∇u) · step = `residual` by Cramer's rule, with ∇u from finite differences of the interpolant."""
    offsets = get_device_constant(DIFFERENCE_STEP_VOXELS * np.eye(3), points)[..., None]
    a, b, c = (
        _displace_points(displacement, points + offset).sub_(displaced).div_(DIFFERENCE_STEP_VOXELS).unbind()
        for offset in offsets
    )
    rows = compute_cross_product(b, c), compute_cross_product(c, a), compute_cross_product(a, b)
    determinant = compute_dot_product(a, rows[0]).clamp_(min=0.01)
    return torch.stack([compute_dot_product(row, residual.unbind()) for row in rows]).div_(determinant)


def _solve_preimages(displacement: Tensor, targets: Tensor, estimate: Tensor, tolerance: float) -> Tensor:
    """Solve x + u(x) = `targets`, (3, N), by Newton's method with a trust radius per point.

    Converged points leave the active set.
    """
    result, active_indices = estimate.clone(), torch.arange(estimate.shape[1], device=estimate.device)
    points, residual = estimate, _displace_points(displacement, estimate).sub_(targets)
    trust_radius = torch.full_like(estimate[0], 4)
    for iteration in range(MAX_ITERATIONS):
        if iteration % ITERATIONS_PER_SYNC[estimate.device.type] == 0:
            is_active = (compute_norms(residual, 0)[0] > tolerance) & (trust_radius > tolerance / 10)
            unconverged = is_active.nonzero()[:, 0]
            if not len(unconverged):
                break
            active_indices, trust_radius = active_indices[unconverged], trust_radius[unconverged]
            points, residual, targets = (
                tensor.gather(1, unconverged.expand(3, -1)) for tensor in (points, residual, targets)
            )
        step = _compute_newton_step(displacement, points, targets + residual, residual)
        length = compute_norms(step, 0)[0]
        trust_radius = trust_radius.minimum(length)
        candidates = points.addcmul(step, trust_radius / length.clamp_(min=1e-12), value=-1)
        candidate_residual = _displace_points(displacement, candidates).sub_(targets)
        is_improved = (compute_norms(candidate_residual, 0)[0] < compute_norms(residual, 0)[0]).float()
        points, residual = points.lerp(candidates, is_improved), residual.lerp(candidate_residual, is_improved)
        trust_radius = trust_radius * (0.3 + 2.7 * is_improved)
        result.scatter_(1, active_indices.expand(3, -1), points)
    return result


def _refine_inverse(
    displacement: Tensor, inverse: Tensor, to_index: np.ndarray, mask: Tensor, tolerance: float
) -> None:
    """Refine the estimate `inverse` in place within `mask`. `to_index` maps its indices to the forward field's."""
    matrix, from_index = (get_device_constant(affine[:3], inverse) for affine in (to_index, np.linalg.inv(to_index)))
    flat, (_, row_count, column_count) = inverse.view(3, -1), inverse.shape[2:]
    for chunk in mask[0, 0].nonzero().split(get_slab_voxel_count(inverse.device)):
        (i, j, k), index = chunk.unbind(1), chunk.T.float()
        flat_indices = ((i * row_count + j) * column_count + k).expand(3, -1)
        targets = torch.addmm(matrix[:, 3:], matrix[:, :3], index)
        estimate = targets.addmm(matrix[:, :3], flat.gather(1, flat_indices))
        solutions = _solve_preimages(displacement, targets, estimate, tolerance)
        flat.scatter_(1, flat_indices, from_index[:, :3] @ solutions.sub_(targets))


def _compute_covering_grid(field: Field) -> Grid:
    """Extend the grid of `field` to contain the displaced positions of its faces."""
    low, high = (
        torch.stack([reduce_face(field.deformation[0, axis].select(axis, face)) for axis in range(3)]).cpu().numpy()
        for face, reduce_face in ((0, torch.min), (-1, torch.max))
    )
    return field.grid.get_subgrid(np.floor(low).clip(max=0), field.grid.shape + np.ceil(high).clip(min=0))


def _create_inverse_grid(field: Field, reference_grid: Grid | None) -> Grid:
    """Create a grid that covers the range of `field`, at the field's spacing."""
    mapped_grid = _compute_covering_grid(field).apply_affine(field.linear)
    if reference_grid is None:
        return mapped_grid
    axes = reference_grid.to_canonical_isotropic(1).permute_axes_like(reference_grid).steps_mm
    spacing_mm = mapped_grid.spacing_mm[mapped_grid.find_nearest_axes(axes)]
    shape = np.ceil(np.ptp(mapped_grid.corners_lps @ axes, axis=0) / spacing_mm - 1e-3)
    return Grid.from_center(shape, spacing_mm, mapped_grid.center_lps, axes)


def invert_field(field: Field, reference_grid: Grid | None = None) -> Field:
    """Invert a field.

    Args:
        field: a fold-free field with a batch size of one.
        reference_grid: a grid whose axis directions the result takes, which makes resampling to it many times faster.
            With None, the result has the grid of `field`, transformed by the linear part.
    """
    grid, linear, forward = _create_inverse_grid(field, reference_grid), np.linalg.inv(field.linear), field.deformation

    def get_to_field_index(grid: Grid) -> np.ndarray:
        return field.grid.lps_to_index @ linear @ grid.index_to_lps

    # Initialize by fixed-point iteration at half the resolution, and refine by Newton's method on both levels.
    coarse_grid = grid.resize(-(-np.array(grid.shape) // 2))
    to_index = get_to_field_index(coarse_grid)
    estimate = targets = add_affine_displacement(forward.new_zeros(1, 3, *coarse_grid.shape), to_index)
    for _ in range(3):
        estimate = targets - sample_indices(forward, estimate)
    inverse = Field(transform_vectors(np.linalg.inv(to_index), estimate - targets), coarse_grid, linear)
    for level_grid in (coarse_grid, grid):
        inverse = inverse.resample_to(level_grid)
        full_mask = torch.ones_like(inverse.deformation[:, :1], dtype=torch.bool)
        _refine_inverse(forward, inverse.deformation, get_to_field_index(level_grid), full_mask, TOLERANCE_VOXELS)

    to_index = get_to_field_index(grid)
    return_step = transform_vectors(to_index, warp_tensor(inverse.deformation, forward, np.linalg.inv(to_index)))
    consistency_error_mm = compute_norms(forward + return_step) * field.grid.spacing_mm.max()
    is_consistent = (consistency_error_mm > MAX_CONSISTENCY_ERROR_MM).float().mean() <= 1e-3
    if is_consistent or 8 * np.prod(grid.shape) > MAX_REFINED_VOXEL_COUNT:
        return inverse

    # Halve the spacing, and solve again only where the inverse is too curved to interpolate.
    curvature = compute_norms(compute_laplacian(inverse.deformation))[0, 0]
    curvature_mask = compute_box_max(curvature > MAX_LAPLACIAN_VOXELS, 3)
    for axis in range(3):
        curvature_mask = curvature_mask.repeat_interleave(2, axis)
    inverse = inverse.resample_to(grid.resize(curvature_mask.shape))
    to_index = get_to_field_index(inverse.grid)
    _refine_inverse(forward, inverse.deformation, to_index, curvature_mask[None, None], REFINED_TOLERANCE_VOXELS)
    return inverse
