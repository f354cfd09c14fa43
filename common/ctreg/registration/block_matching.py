"""Block matching of bone: one Lucas-Kanade step for each small block, on its voxels with the largest gradients."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import get_device_constant
from ctreg.ops.sampling import sample_indices
from ctreg.registration.pair import PyramidLevel, compute_joint_weight, split_fov

BLOCK_SIZE = 8
"""A block's voxels along each axis."""
SAMPLE_COUNT = 96
"""The voxels of a block that are compared."""
MIN_SAMPLE_COUNT = 24
"""A block is valid if this many of its samples lie in the common FOV."""

GRID_MARGIN_MM = 64
"""The block grid extends this far beyond the level, so that the blocks' motion can be extrapolated there."""

MIN_RESIDUAL_VARIANCE_RATIO = 0.1
"""This ratio of a block's variance is added to its residual variance, so that no block dominates a fit."""


@dataclass(frozen=True)
class BlockMatches:
    """The normal equations of each block's next step, in voxels of the block grid. They are 0 without a block.

    Attributes:
        hessian: (X, Y, Z, 3, 3).
        negative_gradient: (X, Y, Z, 3).
        correlation: (X, Y, Z), from 0 to 1; NaN without a block, and for a block outside the common FOV.
    """

    hessian: Tensor
    negative_gradient: Tensor
    correlation: Tensor


def _eliminate_first_regressor(gram: Tensor) -> Tensor:
    """Return the Schur complements (N, K - 1, K - 1) of the first element of the Gram matrices `gram` (N, K, K)."""
    return gram[:, 1:, 1:] - gram[:, 1:, :1] * gram[:, :1, 1:] / gram[:, :1, :1]


def _extract_blocks(image: Tensor, block_indices: Tensor, block_counts: np.ndarray, halo: int) -> Tensor:
    """Extract the blocks at `block_indices` (3, N) with `halo` more voxels on every side; NaN beyond `image`."""
    overhangs = block_counts * BLOCK_SIZE - image.shape
    padding = [side for overhang in overhangs[::-1] for side in (halo, int(overhang) + halo)]
    image = functional.pad(image, padding, value=torch.nan)
    for axis in range(3):
        image = image.unfold(axis, BLOCK_SIZE + 2 * halo, BLOCK_SIZE)
    return image[tuple(block_indices)]


def _stack_neighbors(blocks: Tensor, offset: int) -> Tensor:
    """Return each voxel's neighbor at `offset` along each axis, (N, BLOCK_SIZE³, 3), for blocks with a halo of 1."""
    return torch.stack([blocks.roll(-offset, axis)[:, 1:-1, 1:-1, 1:-1].flatten(1) for axis in (1, 2, 3)], dim=-1)


@dataclass(frozen=True)
class BoneBlocks:
    """The N blocks of a pyramid level that contain bone.

    Attributes:
        level: the images to match.
        grid: the block grid, which has one voxel per block.
        block_indices: (3, N), the blocks' indices in `grid`.
        sample_indices: (3, N, SAMPLE_COUNT), the indices in the level's grid of the voxels that are compared.
        regressors: (N, SAMPLE_COUNT, 6): 1, and the fixed image's Laplacian, intensity and gradient at each sample;
            0 for an unused sample. The first two absorb an intensity offset and additional blur in the moving image.
    """

    level: PyramidLevel
    grid: Grid
    block_indices: Tensor
    sample_indices: Tensor
    regressors: Tensor

    @classmethod
    def from_level(cls, level: PyramidLevel, bone_mask: Volume) -> BoneBlocks:
        """Select the blocks and samples of `level` that lie in `bone_mask`, a partial volume in the fixed frame."""
        block_counts = -(-np.array(level.grid.shape) // BLOCK_SIZE)
        unpadded_grid = level.grid.get_subgrid((0, 0, 0), block_counts * BLOCK_SIZE).resize(block_counts)
        block_indices = (bone_mask.resample_to(unpadded_grid, padding="zeros").data[0, 0] > 0.01).nonzero().T
        bone_on_level = bone_mask.resample_to(level.grid, padding="zeros").data[0, 0]
        is_near_bone = _extract_blocks(bone_on_level, block_indices, block_counts, halo=0) > 0.1
        image = level.fixed.where(level.fixed_fov > 0.9, torch.nan)[0, 0]
        blocks = _extract_blocks(image, block_indices, block_counts, halo=1)

        intensity = blocks[:, 1:-1, 1:-1, 1:-1].flatten(1)[..., None]
        following, preceding = _stack_neighbors(blocks, 1), _stack_neighbors(blocks, -1)
        gradient = (following - preceding) * (BLOCK_SIZE / 2)
        laplacian = (following + preceding - 2 * intensity).sum(-1, keepdim=True)
        # Adding 0 × intensity propagates its NaN, so that no voxel outside the FOV is selected.
        sharpness = (gradient.square().sum(-1) + 0 * intensity[..., 0]).nan_to_num() * is_near_bone.flatten(1)
        sharpest = sharpness.topk(SAMPLE_COUNT, sorted=False)
        regressors = torch.cat([torch.ones_like(intensity), laplacian, intensity, gradient], dim=-1)
        regressors = regressors.take_along_dim(sharpest.indices[..., None], 1).where(sharpest.values[..., None] > 0, 0)
        indices_in_block = torch.stack(torch.unravel_index(sharpest.indices, (BLOCK_SIZE,) * 3))
        voxel_indices = BLOCK_SIZE * block_indices[..., None] + indices_in_block

        is_valid = regressors[..., 0].sum(1) >= MIN_SAMPLE_COUNT
        grid = unpadded_grid.pad(GRID_MARGIN_MM)
        block_indices = block_indices[:, is_valid] + (grid.shape[0] - unpadded_grid.shape[0]) // 2
        return cls(level, grid, block_indices, voxel_indices[:, is_valid].float(), regressors[is_valid])

    @property
    def block_count(self) -> int:
        """The number of blocks, N."""
        return len(self.regressors)

    def _scatter_to_grid(self, values: Tensor) -> Tensor:
        """Scatter the blocks' `values` (N, ...) to (X, Y, Z, ...) on `grid`, with 0 elsewhere."""
        dense = values.new_zeros(*self.grid.shape, *values.shape[1:], dtype=torch.float32)
        return dense.index_put_(tuple(self.block_indices), values.float())

    def compute_matches(self, field: Field) -> BlockMatches:
        """Match the blocks under `field`. Each is translated as a whole, by the deformation at its center."""
        i, j, k = self.block_indices
        shift = field.resample_to(self.grid).deformation[0, :, i, j, k, None] * BLOCK_SIZE
        fixed_to_moving_index = get_device_constant(
            self.level.moving.grid.lps_to_index @ field.linear @ self.level.grid.index_to_lps, shift
        )
        shifted_indices = (self.sample_indices + shift).flatten(1)
        moving_indices = fixed_to_moving_index[:3, :3] @ shifted_indices + fixed_to_moving_index[:3, 3:]
        moving_indices = moving_indices.view(1, *self.sample_indices.shape, 1)
        warped, fov = split_fov(sample_indices(self.level.moving.data, moving_indices, padding="zeros"))
        weight = compute_joint_weight(self.regressors[..., :1], fov[0, 0])

        # Regress the warped intensity, the last column, on the others: eliminate the offset, the blur, then the gain.
        columns = torch.cat([self.regressors, warped[0, 0]], dim=-1).double()
        gram = columns.mT @ (columns * weight) + 1e-7 * torch.eye(7, device=weight.device)
        sample_count, centered = gram[:, 0, 0], _eliminate_first_regressor(gram)
        variance = centered[:, -1, -1]
        correlation = (centered[:, 1, -1] / (centered[:, 1, 1] * variance).sqrt()).clamp(min=0)
        correlation = correlation * (sample_count >= MIN_SAMPLE_COUNT)
        deblurred = _eliminate_first_regressor(centered)
        gain = (deblurred[:, 0, -1] / deblurred[:, 0, 0]).clamp(min=1e-3)
        residual = _eliminate_first_regressor(deblurred)
        residual_variance = residual[:, 3, 3] + MIN_RESIDUAL_VARIANCE_RATIO * variance
        precision = sample_count / SAMPLE_COUNT * correlation**2 / residual_variance
        hessian = residual[:, :3, :3] * (precision * gain**2)[:, None, None]
        negative_gradient = -residual[:, :3, 3] * (precision * gain)[:, None]
        is_valid = self._scatter_to_grid(sample_count) >= MIN_SAMPLE_COUNT
        return BlockMatches(
            self._scatter_to_grid(hessian),
            self._scatter_to_grid(negative_gradient),
            self._scatter_to_grid(correlation).where(is_valid, torch.nan),
        )
