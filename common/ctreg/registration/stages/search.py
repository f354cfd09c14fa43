"""A discrete search over each block's displacement, which leaves the local minima in which Gauss-Newton stays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctreg.geometry.field import Field
from ctreg.geometry.fold_correction import raise_min_jacobian
from ctreg.geometry.jacobian import ALL_CORNERS
from ctreg.ops.filters import compute_box_max, gaussian_blur
from ctreg.registration.pair import ImagePair
from ctreg.registration.similarity import standardize_locally
from ctreg.registration.stages.refinement import COARSE_MIN_JACOBIAN
from ctreg.registration.steps import Step, StepKind

BLOCK_SIZE = 5
"""A block's voxels along each axis."""
MIN_BLOCK_WEIGHT = 0.2
"""A block is matched if this ratio of it lies in the fixed FOV."""
BLOCKS_PER_CHUNK = 256

NEIGHBOR_SIGMA = 1.2
"""In blocks. One block matches many vessels equally well, so its neighbors vote too."""
COUPLING_WEIGHTS = (0.003, 0.01, 0.03, 0.1)
"""In each round, the correlation that a squared voxel of distance from the smoothed field costs."""
SMOOTHING_SIGMA = 0.8
"""In blocks."""


def _correlate_blocks(fixed: Tensor, warped: Tensor, block_indices: Tensor, radius: int) -> Tensor:
    """Compute the mean product of each block of `fixed` with `warped`, at all shifts up to `radius` voxels.

    Args:
        fixed: (X, Y, Z), with sizes that are multiples of `BLOCK_SIZE`.
        warped: the same shape.
        block_indices: (3, N).
        radius: the largest shift along each axis.

    Returns:
        (N, W, W, W), where W is 2 · `radius` + 1 and the center is no shift.
    """
    window_size, width = BLOCK_SIZE + 2 * radius, 2 * radius + 1
    windows = functional.pad(warped, (radius,) * 6)
    for axis in range(3):
        fixed, windows = fixed.unfold(axis, BLOCK_SIZE, BLOCK_SIZE), windows.unfold(axis, window_size, BLOCK_SIZE)
    shape = (window_size + window_size % 2,) * 3
    correlations = []
    for chunk in block_indices.split(BLOCKS_PER_CHUNK, dim=1):
        spectrum = torch.fft.rfftn(windows[*chunk], shape) * torch.fft.rfftn(fixed[*chunk], shape).conj()
        correlations.append(torch.fft.irfftn(spectrum, shape)[:, :width, :width, :width])
    return torch.cat(correlations) / BLOCK_SIZE**3


def _select_smooth_shifts(correlations: Tensor, block_indices: Tensor, block_counts: np.ndarray) -> Tensor:
    """Select shifts, (1, 3, *block_counts) in voxels, that correlate well and agree with their neighbors'."""
    width = correlations.shape[-1]
    offsets = torch.arange(width, device=correlations.device) - width // 2
    shifts = torch.cartesian_prod(offsets, offsets, offsets).float()
    positions, (i, j, k) = block_indices.T.float(), block_indices
    neighbor_weights = torch.exp(-torch.cdist(positions, positions).square().clamp(max=64) / (2 * NEIGHBOR_SIGMA**2))
    neighbor_weights /= neighbor_weights.sum(1, keepdim=True)
    # The dilation lets neighbors vote for a shift that differs from theirs by the local strain.
    tolerant = gaussian_blur(compute_box_max(correlations, 3), 0.7).flatten(1)
    votes = neighbor_weights @ (tolerant + correlations.flatten(1))
    scores = votes + correlations.flatten(1)

    def smooth_best_shifts(scores: Tensor) -> Tensor:
        best = scores.argmax(1, keepdim=True)
        confidence = (votes.gather(1, best) - votes.mean(1, keepdim=True)).clamp(min=1e-3) ** 2
        weighted = shifts.new_zeros(1, 4, *block_counts)
        weighted[0, :, i, j, k] = torch.cat([shifts[best[:, 0]] * confidence, confidence], dim=1).T
        sums = gaussian_blur(weighted, SMOOTHING_SIGMA) + 0.05 * gaussian_blur(weighted, 3 * SMOOTHING_SIGMA)
        return sums[:, :3] / sums[:, 3:].clamp(min=1e-6)

    smoothed = smooth_best_shifts(votes)
    for coupling_weight in COUPLING_WEIGHTS:
        squared_distances = torch.cdist(smoothed[0, :, i, j, k].T, shifts).square_()
        smoothed = smooth_best_shifts(scores - coupling_weight * squared_distances)
    return smoothed


@dataclass(frozen=True)
class DisplacementSearchStage:
    """Correlates blocks of the fixed scan's FOV with the warped moving scan at all shifts, and selects a smooth field.

    Attributes:
        spacing_mm: the image spacing, which is the step of the search.
        radius_mm: the largest shift along each axis.
    """

    spacing_mm: float
    radius_mm: float

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield `field` after the search on `pair`; nothing if no block lies in the common FOV."""
        region = pair.create_level(pair.fixed.grid.crop_to_points(field.grid.corners_lps), self.spacing_mm).grid
        block_counts = 2 * -(-np.array(region.shape) // (2 * BLOCK_SIZE))
        level = pair.create_level(region.get_subgrid((0, 0, 0), block_counts * BLOCK_SIZE), self.spacing_mm)
        warped, moving_fov = replace(level, fixed_fov=torch.ones_like(level.fixed)).warp_moving(field)
        weight = level.fixed_fov * moving_fov
        block_indices = (functional.avg_pool3d(weight, BLOCK_SIZE)[0, 0] > MIN_BLOCK_WEIGHT).nonzero().T
        if not block_indices.numel():
            return
        fixed = standardize_locally(level.fixed, level.fixed, level.fixed_fov)[0].clamp_(-2, 2) * level.fixed_fov
        warped = standardize_locally(warped, warped, moving_fov)[0].clamp_(-2, 2) * moving_fov
        radius = round(self.radius_mm / self.spacing_mm)
        correlations = _correlate_blocks(fixed[0, 0], warped[0, 0], block_indices, radius)
        shifts = _select_smooth_shifts(correlations, block_indices, block_counts)
        step = Field(shifts / BLOCK_SIZE, level.grid.resize(block_counts), field.linear)
        raise_min_jacobian(step, 3 * COARSE_MIN_JACOBIAN, ALL_CORNERS)
        field = field.resample_to(level.grid.downsample())
        yield Step(field.precompose(step.resample_to(field.grid).deformation), StepKind.DEFORMABLE)
