"""Correction of a CBCT's shading and truncation artifact, by comparison with the rigidly aligned CT."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, downsample, gaussian_blur
from ctreg.registration.pair import ImagePair, append_fov, split_fov
from ctreg.registration.steps import IntensityCorrection
from ctreg.tissue import MIN_AIR_HU, MIN_SHADED_TISSUE_HU, SHADING_REFERENCE_RANGE_HU
from ctreg.transforms.intensity import apply_window

SPACING_MM = 4.0

# Shading is estimated separately in air or lung and in soft tissue, from coarse to fine.
# It varies least along the scanner's axis.
AIR_SIGMAS_MM = ((60, 60, 60), (30, 30, 40))
SOFT_TISSUE_SIGMAS_MM = ((60, 60, 60), (25, 25, 40), (12, 12, 40))

OUTLIER_SCALE_HU = 150
"""A difference this far from the local shading is more likely anatomy."""

CT_LUNG_CONTRAST_HU = 850
"""The contrast between lung and water in a CT."""
MIN_CBCT_LUNG_CONTRAST_HU = 300
"""The same contrast in the poorest CBCT."""

TRUNCATION_WIDTH_MM = 20.0
MIN_TRUNCATION_ERROR_HU = 95
TRUNCATION_SIGMA_MM = (4, 4, 40)
"""A truncation artifact extends along the scanner's axis, which distinguishes it from a tumor at the FOV's edge."""

FOV_EDGE_WIDTH_MM = 12.0


def _estimate_offset(difference_hu: Tensor, weight: Tensor, sigmas_mm: Sequence[Sequence[float]]) -> Tensor:
    """Estimate the smooth part of `difference_hu` at half resolution, robustly against anatomical differences."""
    block_weight = downsample(weight)
    mean_hu = downsample(difference_hu * weight) / block_weight.clamp(min=1e-3)
    offset_hu = torch.zeros_like(mean_hu) + mean_hu.where(block_weight > 0.5, torch.nan).nanmedian().nan_to_num()
    for sigma_mm in sigmas_mm:
        for _ in range(2):
            residual_hu = mean_hu - offset_hu
            robust_weight = block_weight / (1 + (residual_hu / OUTLIER_SCALE_HU) ** 2) ** 2
            weighted = torch.cat([robust_weight * residual_hu, robust_weight], dim=1)
            sums = gaussian_blur(weighted, np.divide(sigma_mm, 2 * SPACING_MM))
            offset_hu += sums[:, :1] / (sums[:, 1:] + 0.005)
    return offset_hu


def _calibrate_hu(hu: Tensor, offsets_hu: Tensor) -> Tensor:
    """Apply the two-point calibration that removes the offsets (channels: air, soft tissue) at lung and at water."""
    air_offset_hu, soft_tissue_offset_hu = offsets_hu.split(1, dim=1)
    contrast_hu = (CT_LUNG_CONTRAST_HU + soft_tissue_offset_hu - air_offset_hu).clamp(min=MIN_CBCT_LUNG_CONTRAST_HU)
    return (hu - soft_tissue_offset_hu).mul_(CT_LUNG_CONTRAST_HU / contrast_hu)


def _dilate_in_plane(mask: Tensor, radius_mm: float) -> Tensor:
    """Dilate `mask` within each slice by about `radius_mm`, which is two standard deviations of a Gaussian."""
    sigma = radius_mm / 2 / SPACING_MM
    return gaussian_blur(mask.float(), (sigma, sigma, 0.1)) > 0.025


def _detect_truncation_artifact(is_tissue: Tensor, fov: Tensor, error_hu: Tensor, soft_tissue_weight: Tensor) -> Tensor:
    """Detect soft tissue that remains too bright or dark over many slices, where the FOV truncates the patient."""
    clamped_error_hu = error_hu.clamp(-2 * MIN_TRUNCATION_ERROR_HU, 2 * MIN_TRUNCATION_ERROR_HU)
    weighted = torch.cat([clamped_error_hu * soft_tissue_weight, soft_tissue_weight], dim=1)
    sums = gaussian_blur(weighted, np.divide(TRUNCATION_SIGMA_MM, SPACING_MM))
    in_plane_padding = (0, 0, 2, 2, 2, 2)
    is_outside_fov = ~functional.pad(fov > 0.5, in_plane_padding)
    is_truncated = is_outside_fov & _dilate_in_plane(functional.pad(is_tissue, in_plane_padding), 2 * SPACING_MM)
    is_near_truncation = _dilate_in_plane(is_truncated, TRUNCATION_WIDTH_MM)[:, :, 2:-2, 2:-2]
    return is_near_truncation & (sums[:, :1].abs() > MIN_TRUNCATION_ERROR_HU * (sums[:, 1:] + 0.5))


def exclude_lateral_fov_edge(pair: ImagePair) -> ImagePair:
    """Mask the lateral edge of the moving FOV in `pair`, where a truncation artifact resembles anatomical change."""
    coarse = pair.get_pyramid_level(SPACING_MM).moving
    is_outside_fov = functional.pad(coarse.data[:, -1:] < 0.25, (0, 0, 1, 1, 1, 1), value=True)
    is_edge = _dilate_in_plane(is_outside_fov, FOV_EDGE_WIDTH_MM)[:, :, 1:-1, 1:-1]
    interior = coarse.with_data((~is_edge).float()).resample_to(pair.moving.grid).data
    return pair.apply_masks(torch.ones_like(pair.fixed.data[:, :1]), interior)


def _replace_moving_image(pair: ImagePair, image: Tensor, valid_mask: Tensor) -> ImagePair:
    """Replace the moving image, and restrict its FOV to `valid_mask`, in `pair` and in its unmasked pair."""
    moving = pair.moving.with_data(append_fov(image, pair.moving.data[:, -1:] * valid_mask))
    unmasked = pair.unmasked and _replace_moving_image(pair.unmasked, image, valid_mask)
    return replace(pair, moving=moving, unmasked=unmasked)


@dataclass(frozen=True)
class ShadingCorrection(IntensityCorrection):
    """Calibrates the moving scan against the fixed CT, and removes a remaining truncation artifact from its FOV."""

    def __call__(self, pair: ImagePair, field: Field) -> ImagePair:
        """Correct the moving scan of `pair`, which the linear part of `field` aligns."""
        unmasked = pair.unmasked or pair
        assert unmasked.window_hu is not None
        moving_grid = unmasked.moving.grid
        # The scans are compared in the moving frame, so the level's fixed image is the CBCT.
        level = unmasked.get_pyramid_level(SPACING_MM).swap_sides().create_level(moving_grid, SPACING_MM)
        ct, weight = level.warp_moving(Field.from_linear(np.linalg.inv(field.linear), level.grid, level.fixed))
        ct_hu, cbct_hu = unmasked.to_hu(ct), unmasked.to_hu(level.fixed)

        is_not_air = (ct_hu < MIN_AIR_HU) | (ct_hu > MIN_SHADED_TISSUE_HU)
        is_not_soft_tissue = (ct_hu < SHADING_REFERENCE_RANGE_HU[0]) | (ct_hu > SHADING_REFERENCE_RANGE_HU[1])
        difference_hu = cbct_hu - ct_hu
        air_offset_hu = _estimate_offset(difference_hu, weight * ~compute_box_max(is_not_air, 3), AIR_SIGMAS_MM)
        soft_tissue_offset_hu = _estimate_offset(
            difference_hu, weight * ~compute_box_max(is_not_soft_tissue, 3), SOFT_TISSUE_SIGMAS_MM
        )
        offsets_hu = Volume(torch.cat([air_offset_hu, soft_tissue_offset_hu], dim=1), level.grid.downsample())

        # A truncation artifact can be as dark as air. Then only the CT shows that the patient continues there.
        is_tissue = (cbct_hu > MIN_SHADED_TISSUE_HU) | ~compute_box_max(ct_hu < MIN_SHADED_TISSUE_HU, 3)
        error_hu = _calibrate_hu(cbct_hu, offsets_hu.resample_to(level.grid).data) - ct_hu
        is_artifact = _detect_truncation_artifact(is_tissue, level.fixed_fov, error_hu, weight * ~is_not_soft_tissue)
        valid_mask = Volume((~is_artifact).float(), level.grid).resample_to(moving_grid).data

        moving_hu = unmasked.to_hu(split_fov(unmasked.moving.data)[0])
        calibrated_hu = _calibrate_hu(moving_hu, offsets_hu.resample_to(moving_grid).data)
        return _replace_moving_image(pair, apply_window(calibrated_hu, *unmasked.window_hu), valid_mask)
