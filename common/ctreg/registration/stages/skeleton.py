"""Registration of the bones by block matching: first as one rigid body, then as a locally rigid field."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.rigidity import fit_locally_rigid, fit_rigid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine
from ctreg.ops.filters import gaussian_blur
from ctreg.registration.block_matching import BlockMatches, BoneBlocks
from ctreg.registration.constraints import DisplacementPrior
from ctreg.registration.pair import ImagePair
from ctreg.registration.steps import BoneEstimate, Step, StepKind

MIN_MATCHED_CORRELATION = 0.6
MIN_MATCHED_BLOCK_COUNT = 12
"""The bones are registered if this many blocks of the finest level exceed `MIN_MATCHED_CORRELATION`."""

MAX_ABSENT_CORRELATION = 0.3
"""A block with a lower correlation is absent from the moving scan."""

MIN_SOFT_TISSUE_CORRELATION_GAIN = 0.25
"""A block that gains this much correlation under the soft tissue's field is not bone, or is misregistered."""

MIN_MOVED_BONE_GAIN = 0.1
"""Bones that gain this much correlation under the deformation are beyond the capture range of the rigid alignment."""
MOVED_BONE_SIGMA_MM = 50.0
"""The blocks within this distance vote and are averaged, so that the ribs outweigh a marker in the lung."""

OVER_RELAXATION = 1.3
"""The moving scan's noise and blur make each step too short."""

OUTLIER_SCALE = 0.5
"""A block's weight is halved if an independent translation would explain this ratio of its residual variance."""

MIN_BONE_DEFORMATION_MM = 0.1
"""The floor of the deformation by which a finer scale's damping is divided."""

BACKGROUND_WEIGHTS = (2e-3, 3e-5)
"""The prior weights of air and of tissue. Without a weak prior, a CBCT's skin and homogeneous tissue drift."""

RIGID_PRIOR_WEIGHT = 0.003
"""The rigid registration is only a weak prior for the bones, since they may have moved relative to it."""

MAX_SKELETON_PRIOR_WEIGHT = 0.1
STATIONARY_SCALE_MM = 0.7
"""The prior weight decays for bones further than this from the rigid registration, whose motion is less certain."""
MOTION_SIGMA_MM = 40.0

NO_BONE_REGISTRATION_NOTE = "Too little bone was matched, so the rigid registration is that of all tissue."
NO_BONE_RIGIDITY_NOTE = "Too little bone was matched to keep the bones rigid."

BlockLevels = list[tuple[BoneBlocks, int]]
"""The blocks and the iteration count of each pyramid level."""


def _compute_robust_equations(matches: BlockMatches) -> tuple[Tensor, Tensor]:
    """Return the Hessians and over-relaxed negative gradients, with outliers downweighted by `OUTLIER_SCALE`."""
    trace = matches.hessian.diagonal(dim1=-2, dim2=-1).sum(-1)
    cost_decrease = matches.negative_gradient.square().sum(-1) / trace.clamp(min=1e-9)
    weight = 1 / (1 + cost_decrease / OUTLIER_SCALE)
    return matches.hessian * weight[..., None, None], matches.negative_gradient * (OVER_RELAXATION * weight[..., None])


def _score_field(blocks: BoneBlocks, field: Field) -> float:
    """Sum the fourth power of the blocks' correlations under `field`."""
    return float(blocks.compute_matches(field).correlation.pow(4).nansum())


def _create_block_levels(pair: ImagePair, region: Grid, levels: Sequence[tuple[float, int]]) -> BlockLevels:
    """Create the blocks of every level; none if a level has no bone, or if the user selected a region of interest."""
    if pair.context.bone_mask is None or pair.context.has_region:
        return []
    block_levels = [
        (BoneBlocks.from_level(pair.create_level(region, spacing_mm), pair.context.bone_mask), iterations)
        for spacing_mm, iterations in levels
    ]
    return block_levels if all(blocks.block_count for blocks, _ in block_levels) else []


def _create_bone_estimate(
    pair: ImagePair,
    bone_mask: Volume,
    bone_field: Field,
    bone_weight: Tensor | float,
    background_weights: Sequence[float],
) -> BoneEstimate:
    """Make `bone_field` the prior, with `bone_weight` in the bones and `background_weights` in air and tissue."""
    air_weight, tissue_weight = background_weights
    background_weight = torch.where(pair.compute_body_mask(bone_mask.grid), tissue_weight, air_weight)
    weight = bone_mask.with_data(bone_mask.data * bone_weight + background_weight)
    return BoneEstimate(bone_mask, DisplacementPrior(bone_field, weight))


def _remove_rejected_components(bone_mask: Volume, block_grid: Grid, is_rejected: Tensor, is_valid: Tensor) -> Volume:
    """Remove each connected component of `bone_mask` in which most valid blocks are rejected."""
    components, _ = ndimage.label(bone_mask.data[0, 0].cpu().numpy(), np.ones((3, 3, 3)))
    block_masks = Volume(torch.stack([is_rejected, is_valid]).float()[None], block_grid)
    rejected_weight, valid_weight = block_masks.resample_to(bone_mask.grid).data[0].cpu().numpy()
    rejected_counts = np.bincount(components.ravel(), rejected_weight.ravel())
    valid_counts = np.bincount(components.ravel(), valid_weight.ravel())
    is_kept = torch.from_numpy((2 * rejected_counts <= valid_counts)[components])
    return bone_mask.with_data(bone_mask.data * is_kept.to(bone_mask.data.device))


def _select_initial_bone_field(blocks: BoneBlocks, field: Field) -> Field:
    """Average the deformation of `field` over the bones that it matches clearly better than its linear part does.

    Elsewhere it is not used, since a sliding lung drags it along the ribs.
    """
    field = field.resample_to(blocks.grid)
    linear_correlation = blocks.compute_matches(field.get_linear_field()).correlation
    gain = blocks.compute_matches(field).correlation - linear_correlation
    votes = torch.where(gain > MIN_MOVED_BONE_GAIN, 1.0, -1.0)[None, None]
    channels = torch.cat([field.deformation, votes, torch.ones_like(votes)], dim=1) * gain.isfinite()
    sums = gaussian_blur(channels, MOVED_BONE_SIGMA_MM / blocks.grid.spacing_mm[0])
    return field.with_deformation(sums[:, :3] / sums[:, 4:].clamp(min=1e-6) * (sums[:, 3:4] > 0))


def _has_enough_matches(correlation: Tensor) -> bool:
    return int((correlation > MIN_MATCHED_CORRELATION).sum()) >= MIN_MATCHED_BLOCK_COUNT


@dataclass(frozen=True)
class BoneRigidStage:
    """Refines a rigid registration of all tissue, which is a compromise between lung and bone, on the bones alone.

    Attributes:
        search_shifts_mm: the optimization starts from the best of these superior-inferior shifts, since breathing
            biases the registration of all tissue along that axis.
        levels: (spacing in mm, iterations) of each level.
        background_weights: the weights of the bone prior in air and in tissue.
    """

    search_shifts_mm: Sequence[float] = (0, -5, 5, -10, 10, -15, 15, -20, 20)
    levels: Sequence[tuple[float, int]] = ((4.0, 8), (2.0, 4))
    background_weights: Sequence[float] = BACKGROUND_WEIGHTS

    def _register_bones(self, levels: BlockLevels, initial_field: Field) -> Field | None:
        """Return the better of the optimized field and `initial_field`; None if too few blocks match."""
        coarsest_blocks, finest_blocks = levels[0][0], levels[-1][0]
        candidates = [
            replace(initial_field, linear=initial_field.linear @ create_affine(shift=(0, 0, shift_mm)))
            for shift_mm in self.search_shifts_mm
        ]
        field = max(candidates, key=lambda candidate: _score_field(coarsest_blocks, candidate))
        for blocks, iterations in levels:
            for _ in range(iterations):
                hessian, negative_gradient = _compute_robust_equations(blocks.compute_matches(field))
                field = replace(field, linear=field.linear @ fit_rigid(hessian, negative_gradient, blocks.grid))
        field = max((field, initial_field), key=lambda candidate: _score_field(finest_blocks, candidate))
        return field if _has_enough_matches(finest_blocks.compute_matches(field).correlation) else None

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield the rigid bone registration of `pair`, which is also the bone prior; or `field` with a note."""
        levels, bone_mask = _create_block_levels(pair, field.grid, self.levels), pair.context.bone_mask
        bone_field = self._register_bones(levels, field) if levels else None
        if bone_field is not None and bone_mask is not None:
            bones = _create_bone_estimate(pair, bone_mask, bone_field, RIGID_PRIOR_WEIGHT, self.background_weights)
            yield Step(bone_field, StepKind.LINEAR, bones=bones)
        elif not pair.context.has_region:
            yield Step(field, StepKind.LINEAR, [NO_BONE_REGISTRATION_NOTE])


@dataclass(frozen=True)
class SkeletonStage:
    """Estimates a locally rigid field of the bones and outputs it as the bone prior.

    It removes two kinds of component from the bone mask: those that the current field matches clearly better, such as
    a fiducial marker in a tumor, and those that the moving scan lacks, such as contrast agent.

    Attributes:
        scales: (Gaussian sigma in mm, damping) of the locally rigid fits. Each fits the residual of the one before,
            and its damping is divided by the square of that one's deformation in mm: a nearly rigid skeleton stays so.
        levels: (spacing in mm, iterations) of each level.
        background_weights: the weights of the bone prior in air and in tissue.
    """

    scales: Sequence[tuple[float, float]] = ((50.0, 1e-5), (12.0, 3e-4))
    levels: Sequence[tuple[float, int]] = ((4.0, 3), (2.0, 3))
    background_weights: Sequence[float] = BACKGROUND_WEIGHTS

    def _update_bone_field(self, blocks: BoneBlocks, bone_field: Field) -> Field:
        """Run one Gauss-Newton iteration on `bone_field`, which lies on the block grid."""
        hessian, negative_gradient = _compute_robust_equations(blocks.compute_matches(bone_field))
        spacing_mm = blocks.grid.spacing_mm[0]
        current, fitted = bone_field.deformation[0].movedim(0, -1), torch.zeros_like(negative_gradient)
        squared_deformation_mm2 = 1.0
        for sigma_mm, damping in self.scales:
            right_hand_side = negative_gradient + (hessian @ (current - fitted)[..., None])[..., 0]
            scaled_damping = damping * spacing_mm**2 / squared_deformation_mm2
            fitted += fit_locally_rigid(hessian, right_hand_side, sigma_mm / spacing_mm, scaled_damping)
            median_squared_norm = float(fitted[tuple(blocks.block_indices)].square().sum(-1).median())
            squared_deformation_mm2 = median_squared_norm * spacing_mm**2 + MIN_BONE_DEFORMATION_MM**2
        return bone_field.with_deformation(fitted.movedim(-1, 0)[None].contiguous())

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Yield `field` unchanged, with the bone mask and bone prior of `pair`; nothing if it has no bone blocks."""
        levels, bone_mask = _create_block_levels(pair, field.grid, self.levels), pair.context.bone_mask
        if not levels or bone_mask is None:
            return
        bone_field = _select_initial_bone_field(levels[0][0], field)
        for blocks, iterations in levels:
            for _ in range(iterations):
                bone_field = self._update_bone_field(blocks, bone_field.resample_to(blocks.grid))

        finest_blocks = levels[-1][0]
        correlation = finest_blocks.compute_matches(bone_field).correlation
        if not _has_enough_matches(correlation):
            yield Step(field, StepKind.DEFORMABLE, [NO_BONE_RIGIDITY_NOTE], bones=BoneEstimate(bone_mask, prior=None))
            return
        threshold = (correlation.nan_to_num() + MIN_SOFT_TISSUE_CORRELATION_GAIN).clamp(min=MIN_MATCHED_CORRELATION)
        moves_with_soft_tissue = finest_blocks.compute_matches(field).correlation > threshold
        bone_mask = _remove_rejected_components(
            bone_mask,
            finest_blocks.grid,
            is_rejected=moves_with_soft_tissue | (correlation < MAX_ABSENT_CORRELATION),
            is_valid=correlation.isfinite() | moves_with_soft_tissue,
        )

        spacing_mm = finest_blocks.grid.spacing_mm[0]
        squared_motion = bone_field.deformation.square().sum(1, keepdim=True)
        squared_motion = gaussian_blur(squared_motion, MOTION_SIGMA_MM / spacing_mm)
        weight = MAX_SKELETON_PRIOR_WEIGHT / (1 + squared_motion * (spacing_mm / STATIONARY_SCALE_MM) ** 2) ** 2
        weight = Volume(weight, finest_blocks.grid).resample_to(bone_mask.grid).data
        bones = _create_bone_estimate(pair, bone_mask, bone_field, weight, self.background_weights)
        yield Step(field, StepKind.DEFORMABLE, bones=bones)
