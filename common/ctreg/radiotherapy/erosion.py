"""Erosion: solid tissue of the planning CT that has the density of lung or gas in a fraction's scan.

The deformation need not show it as a volume change, and a small tumor is below the minimum size of changed tissue.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor

from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, gaussian_blur
from ctreg.radiotherapy.targets import WeightedPoints
from ctreg.tissue import MAX_AERATED_LUNG_HU, WATER_HU

NOISE_SIGMA_VOXELS = 0.6
BACKGROUND_WIDTH_VOXELS = 7
MIN_CONTRAST_HU = 200
MAX_POINT_COUNT = 1000

SOLID_CONTRAST_RATIO = 0.6
"""A structure's solid component has this ratio of its peak contrast, which excludes the vessels in a margin."""

MIN_RETAINED_CONTRAST_RATIO = 0.4
"""A voxel is eroded if it retains less than this ratio of its contrast to the surrounding lung."""

TOLERATED_OFFSETS_MM = np.array(list(product((-1.5, 0, 1.5), repeat=3)))
"""The tolerated registration errors. The offset with the least erosion counts."""

ERODED_RATIO = 0.25
"""A target is reported if more than this ratio of its solid component is eroded."""


@dataclass(frozen=True)
class Erosion:
    """The contrast of both scans to the surrounding lung of the planning CT, in HU, on one grid on the CPU.

    Attributes:
        planned_contrast: that of the planning CT.
        fraction_contrast: that of the fraction's warped scan.
    """

    planned_contrast: Volume
    fraction_contrast: Volume

    @classmethod
    def from_scans(cls, planned_hu: Volume, fraction_hu: Tensor) -> Erosion:
        """Subtract the lung background, a morphological opening of the planning CT, from both scans.

        Args:
            planned_hu: the planning CT.
            fraction_hu: (1, 1, *grid), the fraction's calibrated scan, warped onto the grid of `planned_hu`.
        """
        planned = gaussian_blur(planned_hu.data.clamp(max=WATER_HU), NOISE_SIGMA_VOXELS)
        fraction = gaussian_blur(fraction_hu.clamp(max=WATER_HU), NOISE_SIGMA_VOXELS)
        local_minimum = -compute_box_max(-planned, BACKGROUND_WIDTH_VOXELS)
        background = compute_box_max(local_minimum, BACKGROUND_WIDTH_VOXELS).clamp_(max=MAX_AERATED_LUNG_HU)
        return cls(
            planned_hu.with_data(planned - background).to("cpu"), planned_hu.with_data(fraction - background).to("cpu")
        )

    def measure_ratio(self, structure: WeightedPoints) -> float | None:
        """Return the eroded ratio of the solid component of `structure`; None if it has none within the grid."""
        structure = structure.select(self.planned_contrast.grid.contains(structure.points_lps))
        if not len(structure.weights):
            return None
        planned = self.planned_contrast.sample_points(structure.points_lps)[:, 0].numpy()
        is_solid = planned >= max(MIN_CONTRAST_HU, SOLID_CONTRAST_RATIO * planned.max())
        index = np.flatnonzero(is_solid)[:MAX_POINT_COUNT]
        if not len(index):
            return None
        points_lps = structure.points_lps[index] + TOLERATED_OFFSETS_MM[:, None]
        contrast = self.fraction_contrast.sample_points(points_lps.reshape(-1, 3)).numpy().reshape(points_lps.shape[:2])
        is_eroded = contrast < MIN_RETAINED_CONTRAST_RATIO * planned[index]
        return float(np.average(is_eroded, 1, structure.weights[index]).min())
