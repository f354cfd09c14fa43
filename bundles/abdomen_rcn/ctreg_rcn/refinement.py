"""Inter-patient refinement of the organ masks together with the spine, the body and the image intensities."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.ops.filters import downsample, gaussian_blur
from ctreg.registration.pair import ImagePair, PyramidLevel, split_fov
from ctreg.registration.similarity import NormalEquations
from ctreg.registration.stages.refinement import RefinementStage, Similarity
from ctreg.registration.steps import Stage, Step
from ctreg_rcn.context_masks import IMAGE_CHANNEL, MASK_CHANNELS

BODY_WALL_MM = 16.0


def _create_sublevel(level: PyramidLevel, pair: ImagePair) -> tuple[PyramidLevel, list[int]]:
    """Resample `pair` to the 2×2×2 blocks of `level` that cover it.

    Returns:
        That level, and the argument of `functional.pad` that extends its blocks to all blocks of `level`.
    """
    block_grid = level.grid.downsample()
    downsampled = pair.get_pyramid_level(level.grid.spacing_mm[0].round(6))
    box = block_grid.crop_to_points(pair.fixed.grid.corners_lps)
    offset = (block_grid.lps_to_index @ box.index_to_lps)[:3, 3].round().astype(int)
    padding = np.c_[offset, block_grid.shape - offset - box.shape][::-1].ravel().tolist()
    grid = box.resize(2 * np.array(box.shape))
    fixed, fixed_fov = split_fov(downsampled.fixed.resample_to(grid, pair.padding).data)
    return PyramidLevel(fixed, fixed_fov, downsampled.moving, grid, pair.padding), padding


@dataclass(frozen=True, kw_only=True)
class AnatomyRefinementStage(RefinementStage):
    """Refines the organ masks, the spine and body masks and the intensities in one cost function.

    Attributes:
        masked_scan_stage: Runs instead for a pair without an anatomical context, such as masked scans.
        context_weight: The weight of the spine and body masks, relative to an organ mask.
        texture: The similarity of the CT intensities.
        texture_weight: The weight of `texture`.
        spine_stiffness: The additional regularization weight in the spine, relative to other tissue.
        axial_prior_weights: For the spine and for the body wall, the weight of a prior that ties the axial displacement
            to the organs' mean. Their surfaces do not constrain it, so single organs would otherwise shear them.
    """

    masked_scan_stage: Stage
    context_weight: float
    texture: Similarity
    texture_weight: float
    spine_stiffness: float
    axial_prior_weights: Sequence[float]

    def __call__(self, pair: ImagePair, field: Field) -> Iterator[Step]:
        """Refine the initial `field` on the organ masks `pair`, and yield the result."""
        return super().__call__(pair, field) if pair.context.anatomy_pair else self.masked_scan_stage(pair, field)

    def prepare_level(
        self, pair: ImagePair, initial_grid: Grid, spacing_mm: float
    ) -> tuple[Grid, Callable[[Field], NormalEquations], Tensor | float]:
        """Set up one pyramid level.

        Args:
            pair: The organ masks, with an `anatomy_pair` in their context.
            initial_grid: The initial field's grid. It is not used, since the level covers the whole body.
            spacing_mm: The image spacing of the level.

        Returns:
            The level's image grid, the function that linearizes the cost at a field, and the regularization weights.
        """
        anatomy = pair.context.anatomy_pair
        assert anatomy is not None
        body_level = anatomy.create_level(anatomy.fixed.grid, spacing_mm)
        organ_level, padding = _create_sublevel(body_level, pair)
        spine, body = downsample(body_level.fixed[:, MASK_CHANNELS]).split(1, dim=1)
        wall_sigma = BODY_WALL_MM / 2 / spacing_mm
        wall = 1 - gaussian_blur(body, (wall_sigma, wall_sigma, 0.1))
        spine_prior_weight, wall_prior_weight = self.axial_prior_weights
        prior_weight = (spine_prior_weight * spine + wall_prior_weight * wall) * spacing_mm**2
        organ_union = organ_level.fixed.sum(1, keepdim=True) * organ_level.fixed_fov
        organ_weight = functional.pad(downsample(organ_union), padding)
        organ_weight /= organ_weight.sum().clamp(min=1e-6)

        def linearize_cost(field: Field) -> NormalEquations:
            fixed = body_level.fixed
            warped, weight = body_level.warp_moving(field)
            organs = self.similarity(organ_level.fixed, *organ_level.warp_moving(field))
            context = self.similarity(fixed[:, MASK_CHANNELS], warped[:, MASK_CHANNELS], weight * self.context_weight)
            texture = self.texture(fixed[:, IMAGE_CHANNEL], warped[:, IMAGE_CHANNEL], weight)
            negative_gradient = functional.pad(organs.negative_gradient, padding)
            negative_gradient.add_(context.negative_gradient).add_(texture.negative_gradient, alpha=self.texture_weight)
            hessian = functional.pad(organs.hessian, padding)
            hessian.add_(context.hessian).add_(texture.hessian, alpha=self.texture_weight)
            # The prior acts on the z component, and on the zz entry of the symmetric Hessian.
            axial_displacement = field.deformation[:, 2:]
            axial_offset = axial_displacement - (axial_displacement * organ_weight).sum()
            negative_gradient[:, 2:].addcmul_(axial_offset, prior_weight, value=-2)
            hessian[:, 5:].add_(prior_weight)
            return NormalEquations(negative_gradient, hessian)

        return body_level.grid, linearize_cost, 1 + self.spine_stiffness * spine
