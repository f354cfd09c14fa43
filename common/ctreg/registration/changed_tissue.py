"""The anatomical change mask of a registration, and the density override that it implies for a deformed CT."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.filters import compute_box_max, gaussian_blur
from ctreg.registration.change_detection import (
    CORE_SPACING_MM,
    FINE_SPACING_MM,
    NOISE_SIGMA_VOXELS,
    delineate_changed_regions,
    detect_change_cores,
)
from ctreg.registration.pair import ImagePair, split_fov
from ctreg.registration.preprocessing.shading import exclude_lateral_fov_edge
from ctreg.results.regions import ChangedRegion
from ctreg.tissue import MAX_FLUID_HU


def _measure_regions(labels: np.ndarray, difference_hu: Volume) -> list[ChangedRegion]:
    """Measure the volume, centroid and mean difference of each region of `labels`, which is on the same grid."""
    voxel_indices = labels.nonzero()
    region_indices = labels[voxel_indices] - 1
    voxel_counts = np.bincount(region_indices)

    def average_by_region(values: np.ndarray) -> np.ndarray:
        return np.bincount(region_indices, values) / voxel_counts

    centroids = np.transpose([average_by_region(axis_indices) for axis_indices in voxel_indices])
    centroids_lps = transform_points(difference_hu.grid.index_to_lps, centroids)
    changes_hu = average_by_region(difference_hu.data[0, 0].cpu().numpy()[voxel_indices])
    return [
        ChangedRegion(
            volume_ml=voxel_count * FINE_SPACING_MM**3 / 1000,
            center_lps=centroid_lps.tolist(),
            change_hu=float(change_hu),
        )
        for voxel_count, centroid_lps, change_hu in zip(voxel_counts.tolist(), centroids_lps, changes_hu, strict=True)
    ]


@dataclass(frozen=True)
class ChangedTissue:
    """Tissue without a correspondence after registration. `Registration.changed_tissue` provides it.

    Attributes:
        region_labels: the change mask in the fixed frame, labeled from 1 for the largest region.
        regions: the volume, centroid and mean difference of each region, in label order.
        moving_hu: the calibrated, denoised moving scan in HU, with its FOV as the second channel.
    """

    region_labels: Volume
    regions: Sequence[ChangedRegion]
    moving_hu: Volume

    @classmethod
    def from_pair(cls, pair: ImagePair, field: Field, search_region: Grid) -> ChangedTissue | None:
        """Detect the changed tissue of two registered CTs.

        Args:
            pair: the scans after intensity correction. Its exclusion mask is ignored, and so are the masks applied
                to it unless they select a region of interest.
            field: the final map from fixed to moving points.
            search_region: the part of the fixed frame to search.

        Returns:
            None if nothing changed.
        """
        if not pair.context.has_region:
            pair = pair.unmasked or pair
        pair = pair.with_context(exclusion_mask=None)
        level = exclude_lateral_fov_edge(pair).create_level(search_region, CORE_SPACING_MM)
        cores = Volume(detect_change_cores(pair, level, field).float(), level.grid)
        if not cores.data.any():
            return None
        labels, difference_hu = delineate_changed_regions(pair, field, cores)
        if not labels.any():
            return None
        image, fov = split_fov(gaussian_blur(pair.moving.data, NOISE_SIGMA_VOXELS))
        return cls(
            difference_hu.with_data(torch.from_numpy(labels.astype(np.int16))[None, None]),
            _measure_regions(labels, difference_hu),
            pair.moving.with_data(torch.cat([pair.to_hu(image), fov], dim=1)),
        )

    @property
    def volume_ml(self) -> float:
        """The total volume of all regions."""
        return sum(region.volume_ml for region in self.regions)

    @property
    def note(self) -> str:
        """The message that reports the change to the user."""
        largest, region_count = self.regions[0], len(self.regions)
        position = ", ".join(f"{coordinate:.0f}" for coordinate in largest.center_lps)
        subject = "It" if region_count == 1 else f"The largest of {region_count} regions, {largest.volume_ml:.0f} ml,"
        return (
            f"{self.volume_ml:.0f} ml of tissue has no counterpart (gas, fluid, collapse or erosion). {subject} lies "
            f"at {position} mm and changed by {largest.change_hu:+.0f} HU. There the DVF is interpolated from the "
            "surrounding tissue, and a deformed CT takes the calibrated moving scan's density."
        )

    def override_densities(self, ct: Volume, fixed_to_moving: Field, moving_to_fixed: Field) -> None:
        """Replace the CT numbers in the changed regions by the moving scan's, in place.

        Args:
            ct: the deformed CT in HU, in the moving frame.
            fixed_to_moving: the registration's forward field.
            moving_to_fixed: its inverse.
        """
        mask = compute_box_max(self.region_labels.data > 0, 3).float().to(ct.data.device)
        fixed_points_lps = transform_points(self.region_labels.grid.index_to_lps, mask[0, 0].nonzero().cpu().numpy())
        moving_points_lps = fixed_to_moving.map_points(fixed_points_lps)
        cropped = ct.crop(ct.grid.crop_to_points(moving_points_lps, margin_mm=2 * FINE_SPACING_MM))
        inverse = moving_to_fixed.to(mask.device).resample_approximately(cropped.grid)
        weight = inverse.warp_volume(self.region_labels.with_data(mask), padding="zeros").data
        moving_hu, fov = self.moving_hu.to(mask.device).resample_to(cropped.grid).data.split(1, dim=1)
        deformed_hu = cropped.data.float()
        moving_hu = moving_hu.minimum(deformed_hu.clamp(min=MAX_FLUID_HU))
        blended_hu = deformed_hu.lerp(moving_hu, weight * (fov > 0.25))
        cropped.data.copy_(blended_hu if cropped.data.is_floating_point() else blended_hu.round_())
