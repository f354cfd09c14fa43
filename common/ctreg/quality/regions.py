"""Connected regions that a quality check reports, such as unmatched or uncertain tissue."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from ctreg.geometry.transform import Transform
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.results.regions import Region
from ctreg.transforms.warping import warp_image

MIN_REGION_ML = 8
WARP_MARGIN_MM = 20

MAX_CENTRAL_OFFSET_MM = 30
DIRECTION_NAMES = (("right", "left"), ("anterior", "posterior"), ("inferior", "superior"))
"""The negative and the positive direction of each LPS axis."""


@dataclass(frozen=True)
class Regions:
    """Connected regions in the fixed frame.

    Attributes:
        region_labels: a label map on the CPU, from 1 for the largest region.
        records: the volume and the centroid of each region, in label order.
    """

    region_labels: Volume
    records: list[Region]

    def warp_to_other_side(self, swapped: Transform) -> Regions:
        """Warp the regions to the moving scan, which is the fixed scan of `swapped`. Their volumes are kept."""
        source_grid, to_other_side = self.region_labels.grid, swapped.coarse_inverse
        grid = source_grid.apply_affine(to_other_side.linear).pad(WARP_MARGIN_MM)
        grid = grid.to_canonical_isotropic(source_grid.spacing_mm.min())
        field = swapped.coarse_forward.to("cpu").resample_to(grid)
        labels = warp_image(field, self.region_labels, fill_value=0, interpolation="nearest")
        rows = [
            Region(
                volume_ml=region.volume_ml,
                center_lps=to_other_side.map_points(np.array([region.center_lps]))[0].tolist(),
            )
            for region in self.records
        ]
        return Regions(labels, rows)


def find_regions(mask: Volume) -> Regions:
    """Find the connected components of the boolean `mask` that have at least `MIN_REGION_ML`."""
    components, component_count = ndimage.label(mask.data[0, 0].cpu().numpy())
    voxel_indices = components.nonzero()
    voxel_components = components[voxel_indices]
    voxel_counts = np.bincount(voxel_components, minlength=component_count + 1)
    index_sums = [np.bincount(voxel_components, axis_indices, component_count + 1) for axis_indices in voxel_indices]
    centroids = np.transpose(index_sums) / voxel_counts.clip(1)[:, None]
    volumes_ml = voxel_counts * mask.grid.voxel_ml
    selected = [component for component in np.argsort(-voxel_counts) if volumes_ml[component] >= MIN_REGION_ML]
    rows = [
        Region(
            volume_ml=float(volumes_ml[component]),
            center_lps=transform_points(mask.grid.index_to_lps, centroids[component]).tolist(),
        )
        for component in selected
    ]
    labels = np.zeros(component_count + 1, np.int16)
    labels[selected] = np.arange(1, len(selected) + 1)
    return Regions(mask.with_data(torch.from_numpy(labels[components])[None, None]), rows)


def describe_region(region: Region, reference_lps: np.ndarray) -> str:
    """Describe the volume and centroid of `region`, and its anatomical direction from the point `reference_lps`."""
    offsets_mm = np.subtract(region.center_lps, reference_lps)
    directions = [
        positive if offset_mm > 0 else negative
        for (negative, positive), offset_mm in zip(DIRECTION_NAMES, offsets_mm, strict=True)
        if abs(offset_mm) > MAX_CENTRAL_OFFSET_MM
    ]
    position = ", ".join(f"{coordinate:.0f}" for coordinate in region.center_lps)
    return f"{region.volume_ml:.0f} ml around {position} mm ({' '.join(directions) or 'central'})"
