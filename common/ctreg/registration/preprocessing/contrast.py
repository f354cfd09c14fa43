"""Histogram matching between two contrast phases of one patient."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max
from ctreg.registration.pair import ImagePair, append_fov, split_fov
from ctreg.registration.steps import IntensityCorrection
from ctreg.tissue import MAX_ENHANCED_TISSUE_HU, MIN_ENHANCING_TISSUE_HU, MIN_FAT_HU, WATER_HU

SPACING_MM = 4.0
MIN_VOXEL_COUNT = 1000
MIN_ENHANCEMENT_DIFFERENCE_HU = 5
"""Scans whose enhancement differs by less are of the same phase."""


def _measure_enhancement(sorted_hu: Tensor) -> Tensor:
    """Measure the contrast between enhanced organs (95th percentile) and ordinary soft tissue (60th)."""
    return sorted_hu[len(sorted_hu) * 95 // 100] - sorted_hu[len(sorted_hu) * 60 // 100]


def _compute_matching_offset(hu: Tensor, source_sorted_hu: Tensor, target_sorted_hu: Tensor) -> Tensor:
    """Compute the offset that takes each value of `hu` from its quantile in the source to that in the target.

    The offset fades in from `MIN_ENHANCING_TISSUE_HU` to water, and is constant above `MAX_ENHANCED_TISSUE_HU`.
    """
    table_hu = torch.arange(MIN_ENHANCING_TISSUE_HU, MAX_ENHANCED_TISSUE_HU + 1, device=hu.device).float()
    matched_hu = table_hu.clamp(min=WATER_HU)
    ranks = torch.searchsorted(source_sorted_hu, matched_hu).clamp(max=len(source_sorted_hu) * 995 // 1000)
    offsets_hu = (target_sorted_hu[ranks] - matched_hu) * (1 - table_hu / MIN_ENHANCING_TISSUE_HU).clamp(max=1)
    table_indices = hu.clamp(MIN_ENHANCING_TISSUE_HU, MAX_ENHANCED_TISSUE_HU) - MIN_ENHANCING_TISSUE_HU
    return offsets_hu[table_indices.round_().long()]


@dataclass(frozen=True)
class ContrastCorrection(IntensityCorrection):
    """Matches the histogram of the more enhanced scan to that of the other scan, outside the bones.

    Structures that only one phase enhances would otherwise be registered to noise, or to the nearest edge.
    """

    def __call__(self, pair: ImagePair, field: Field) -> ImagePair:
        """Correct `pair`, which `field` aligns. It is unchanged if the phases agree or the overlap is too small."""
        assert pair.window_hu is not None and pair.context.bone_mask is not None
        window_width_hu = pair.window_hu[1] - pair.window_hu[0]
        bone_mask = pair.context.bone_mask.with_data(compute_box_max(pair.context.bone_mask.data > 0, 3).float())
        level = pair.create_level(field.grid, SPACING_MM)
        warped, weight = level.warp_moving(field)
        fixed_hu, moving_hu = pair.to_hu(level.fixed), pair.to_hu(warped)
        is_outside_bone = bone_mask.resample_to(level.grid).data < 0.1
        is_compared = (weight > 0.9) & is_outside_bone & (torch.minimum(fixed_hu, moving_hu) > MIN_FAT_HU)
        if is_compared.sum() < MIN_VOXEL_COUNT:
            return pair
        fixed_sorted_hu, moving_sorted_hu = fixed_hu[is_compared].sort().values, moving_hu[is_compared].sort().values
        enhancement_difference_hu = _measure_enhancement(fixed_sorted_hu) - _measure_enhancement(moving_sorted_hu)
        if abs(enhancement_difference_hu) < MIN_ENHANCEMENT_DIFFERENCE_HU:
            return pair

        def match_histogram(scan: Volume, bones: Volume, source_sorted_hu: Tensor, target_sorted_hu: Tensor) -> Volume:
            image, fov = split_fov(scan.data)
            offset_hu = _compute_matching_offset(pair.to_hu(image), source_sorted_hu, target_sorted_hu)
            offset_hu = offset_hu * (1 - bones.resample_to(scan.grid, padding="zeros").data)
            return scan.with_data(append_fov(image.add_(offset_hu, alpha=1 / window_width_hu), fov))

        if enhancement_difference_hu > 0:
            return replace(pair, fixed=match_histogram(pair.fixed, bone_mask, fixed_sorted_hu, moving_sorted_hu))
        moving_bone_mask = Volume(bone_mask.data, bone_mask.grid.apply_affine(field.linear))
        return replace(pair, moving=match_histogram(pair.moving, moving_bone_mask, moving_sorted_hu, fixed_sorted_hu))
