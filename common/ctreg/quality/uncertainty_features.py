"""The voxelwise features from which the registration error is predicted. None of them is learned."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, compute_laplacian, downsample, gaussian_blur
from ctreg.ops.vectors import compute_cross_product, compute_dot_product, compute_norms
from ctreg.registration.change_detection import MIN_CORE_DIFFERENCE_HU
from ctreg.registration.pair import ImagePair
from ctreg.registration.similarity import (
    HESSIAN_CHANNELS,
    IntensityTransform,
    compress_intensities,
    compute_normal_equations,
    standardize_locally,
)
from ctreg.registration.steps import Step, StepKind
from ctreg.tissue import LUNG_RANGE_HU, MAX_SOFT_TISSUE_HU, MIN_LUNG_HU

SPACING_MM = 4.0
LOCAL_SIGMA = 0.7
"""In voxels: 3 mm."""
CONTEXT_SIGMAS = (1.2, 4.0)
"""In voxels of the context grid, which is half as fine: 10 and 32 mm."""

# The windows over which the normal equations are pooled, in voxels of the local and of the context grid.
LOCAL_EQUATIONS_SIGMA = 1.0
CONTEXT_EQUATIONS_SIGMA = 1.5
HESSIAN_DAMPING = 3e-4

MAX_RESOLUTION_MM = 6.0
"""The models were fitted to no coarser scans."""


def _compress_logarithmically(values: Tensor, scale: float) -> Tensor:
    return (values / scale).log1p_()


def _compute_hessian_features(equations: Tensor) -> list[Tensor]:
    """Compute, logarithmically, the trace of the inverse Hessian and the length of the remaining Newton step.

    `equations` has nine channels: the negative gradient, then the Hessian. The trace measures how weakly the images
    constrain a point in its worst direction.
    """
    negative_gradient, hessian = equations[:, :3].unbind(1), equations[:, 3:].unbind(1)
    row_x, row_y, row_z = (
        [hessian[channel] + (HESSIAN_DAMPING if i == j else 0.0) for j, channel in enumerate(channels)]
        for i, channels in enumerate(HESSIAN_CHANNELS)
    )
    adjugate = [
        compute_cross_product(row_y, row_z),
        compute_cross_product(row_z, row_x),
        compute_cross_product(row_x, row_y),
    ]
    determinant = compute_dot_product(row_x, adjugate[0]).clamp_(min=HESSIAN_DAMPING**3)
    inverse_trace = (adjugate[0][0] + adjugate[1][1] + adjugate[2][2]).clamp_(min=HESSIAN_DAMPING**2) / determinant
    scaled_step = torch.stack([compute_dot_product(row, negative_gradient) for row in adjugate], 1)
    step_length = compute_norms(scaled_step) / determinant[:, None]
    return [inverse_trace.log_()[:, None], _compress_logarithmically(step_length, 0.05)]


def _compute_anatomy_features(pair: ImagePair, grid: Grid) -> list[Tensor]:
    """Compute the masks of the body, the lungs, the bones and the excluded tissue on `grid`."""
    fixed = (pair.unmasked or pair).get_pyramid_level(SPACING_MM).fixed
    hu = pair.to_hu(fixed.resample_to(grid).data[:, :1])
    is_body = pair.compute_body_mask(grid)
    is_lung = is_body & (hu < LUNG_RANGE_HU[1]) & (hu > MIN_LUNG_HU)
    features = [is_body.float(), is_lung.float()]
    for mask in (pair.context.bone_mask, pair.context.exclusion_mask):
        features.append(torch.zeros_like(hu) if mask is None else mask.resample_to(grid, padding="zeros").data)
    return features


def _compute_motion_features(pair: ImagePair, steps: Sequence[Step], grid: Grid) -> list[Tensor]:
    """Compute the field's curvature, the bones' deformation, and the field's distance from that and before refinement.

    What the final refinement had to change is an error of the stages before it.
    """
    final = steps[-1].field.resample_to(grid).deformation
    prior = pair.context.bone_prior
    bones = prior.field.resample_to(grid).deformation if prior else torch.zeros_like(final)
    unrefined_step = next((previous for previous, step in pairwise(steps) if step.is_final_refinement), steps[-1])
    unrefined = unrefined_step.field.resample_to(grid).deformation
    return [
        _compress_logarithmically(compute_norms(compute_laplacian(final)), 0.01),
        _compress_logarithmically(compute_norms(bones), 0.1),
        _compress_logarithmically(compute_norms(final - bones), 0.1),
        _compress_logarithmically(compute_norms(final - unrefined), 0.05),
    ]


@dataclass(frozen=True)
class FeatureMaps:
    """The input of the uncertainty model, in the fixed frame.

    Attributes:
        local: each voxel's features, at `SPACING_MM`.
        context: the features of its wider neighborhood, on a grid half as fine.
        change_weight: (1, 1, X, Y, Z) on the grid of `local`: the confidence, from 0 to 1, that a voxel has no
            correspondence.
    """

    local: Volume
    context: Volume
    change_weight: Tensor


@dataclass(frozen=True)
class UncertaintyFeatures:
    """Computes logarithms and partial volumes over the fixed scan. Any change here requires a new calibration.

    Attributes:
        intensity_transform: that of the final refinement's similarity.
    """

    intensity_transform: IntensityTransform = compress_intensities

    def _compute_image_features(self, pair: ImagePair, field: Field, grid: Grid) -> tuple[Tensor, Tensor]:
        """Compute four image features, and the nine channels of the normal equations, on `grid`.

        The features are the common FOV, the local correlation, the absolute difference, and whether that is large
        enough for anatomical change.
        """
        region = grid.crop_to_points(field.grid.corners_lps)
        level = pair.with_context(exclusion_mask=None).create_level(region, SPACING_MM / 2)
        warped, weight = level.warp_moving(field)
        standardized_fixed, standardized_warped, correlation = standardize_locally(
            level.fixed, warped, weight, self.intensity_transform
        )
        equations = compute_normal_equations(standardized_fixed, standardized_warped, weight, robust_scale=2.0)
        equations = equations.apply_weight(gaussian_blur(correlation, 1.0).clamp_(min=0))
        fixed_hu = pair.to_hu(downsample(level.fixed)).clamp_(max=MAX_SOFT_TISSUE_HU)
        warped_hu = pair.to_hu(downsample(warped)).clamp_(max=MAX_SOFT_TISSUE_HU)
        fov, difference_hu = downsample(weight), (fixed_hu - warped_hu).abs_()
        channels = [
            fov,
            correlation * fov,
            _compress_logarithmically(difference_hu, 20) * fov,
            (difference_hu > MIN_CORE_DIFFERENCE_HU) * fov,
            equations.negative_gradient,
            equations.hessian,
        ]
        on_grid = Volume(torch.cat(channels, dim=1), level.grid.downsample()).resample_to(grid, padding="zeros").data
        return on_grid[:, :4], on_grid[:, 4:]

    def __call__(self, pair: ImagePair, steps: Sequence[Step]) -> FeatureMaps:
        """Compute the features of the last of the `steps` that registered the intensity-corrected `pair`."""
        grid = pair.fixed.grid.to_canonical_isotropic(SPACING_MM)
        image_features, equations = self._compute_image_features(pair, steps[-1].field, grid)
        features = torch.cat(
            [image_features, *_compute_anatomy_features(pair, grid), *_compute_motion_features(pair, steps, grid)],
            dim=1,
        )
        hessian_features = _compute_hessian_features(gaussian_blur(equations, LOCAL_EQUATIONS_SIGMA))
        local = torch.cat([gaussian_blur(features, LOCAL_SIGMA), *hessian_features], dim=1)

        coarse_features = downsample(features)
        context = [gaussian_blur(coarse_features, sigma) for sigma in CONTEXT_SIGMAS]
        context += _compute_hessian_features(gaussian_blur(downsample(equations), CONTEXT_EQUATIONS_SIGMA))
        is_refined = any(step.is_final_refinement for step in steps)
        is_deformable = steps[-1].kind is StepKind.DEFORMABLE
        resolution_mm = min(max(pair.context.resolution_mm, SPACING_MM / 2), MAX_RESOLUTION_MM)
        context += [
            torch.full_like(coarse_features[:, :1], value) for value in (is_refined, is_deformable, resolution_mm)
        ]

        # A misregistered edge is too thin to fill half of the blur's window. The dilation includes the border of a
        # change, along which contours run.
        large_difference_ratio = local[:, 3:4]
        change_weight = compute_box_max((4 * large_difference_ratio - 2).clamp_(0, 1), 3)
        return FeatureMaps(Volume(local, grid), Volume(torch.cat(context, dim=1), grid.downsample()), change_weight)
