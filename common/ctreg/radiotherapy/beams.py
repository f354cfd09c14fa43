"""Ray tracing along the beams: the distance to the external contour, and the water-equivalent path length (WEPL)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.tissue import AIR_HU, EXTERNAL_CONTOUR_HU

HIGH_DOSE_RATIO = 0.8
"""Rays end in voxels that receive at least this ratio of the maximum dose."""

RAYS_PER_BEAM = 48
STEP_MM = 1.5
RAY_LENGTH_MM = 450.0

CALIBRATION_HU = (-1000, 0, 100, 3000)
RELATIVE_ELECTRON_DENSITIES = (0.0, 1.0, 1.07, 2.6)
"""At `CALIBRATION_HU`, as on a typical CT. A generic curve suffices, since only differences of WEPL are used."""

DEFAULT_SOURCES_LPS = np.array([[np.sin(angle), -np.cos(angle), 0] for angle in np.arange(12) * np.pi / 6])
"""Twelve coplanar directions, used if the plan's beams are unknown."""

MAX_DEVIATION_MM = 20
"""A ray whose change deviates further from its beam's median is an outlier."""


def average_outline_changes(changes_mm: np.ndarray) -> np.ndarray:
    """Return each beam's mean of `changes_mm`, of shape (beams, rays), without the outliers among its rays.

    A ray that grazes the couch or an accessory may intersect it in one scan and miss it in the other.
    """
    median_mm = np.quantile(changes_mm, 0.5, axis=1, keepdims=True, method="lower")
    return changes_mm.mean(1, where=np.abs(changes_mm - median_mm) <= MAX_DEVIATION_MM)


@dataclass(frozen=True)
class Rays:
    """Parallel rays from points in the high-dose region towards each beam's source.

    Attributes:
        targets_lps: (rays, 3), the origins of each beam's rays in LPS mm.
        source_directions_lps: (beams, 3), unit vectors towards the sources.
    """

    targets_lps: np.ndarray
    source_directions_lps: np.ndarray

    @classmethod
    def from_dose(cls, dose: Volume, source_directions_lps: np.ndarray | None) -> Rays:
        """Create rays from a reproducible sample of the high-dose voxels.

        Args:
            dose: the planned dose.
            source_directions_lps: (beams, 3), unit vectors towards the sources. None or empty selects
                `DEFAULT_SOURCES_LPS`.
        """
        index = (dose.data[0, 0] >= HIGH_DOSE_RATIO * dose.data.max()).nonzero().numpy()
        sampled_index = np.random.default_rng(0).permutation(index)[:RAYS_PER_BEAM]
        if source_directions_lps is None or not len(source_directions_lps):
            source_directions_lps = DEFAULT_SOURCES_LPS
        return cls(transform_points(dose.grid.index_to_lps, sampled_index), source_directions_lps)

    def compute_points(self, distances_mm: np.ndarray) -> np.ndarray:
        """Return the LPS points, (beams, rays, steps, 3), at `distances_mm`, which broadcasts to the first three."""
        return self.targets_lps[:, None] + self.source_directions_lps[:, None, None] * distances_mm[..., None]

    def _sample_profiles(self, hu: Volume) -> Tensor:
        """Return the HU along each ray, (beams, rays, steps). Points outside the grid are air."""
        points_lps = self.compute_points(np.arange(0, RAY_LENGTH_MM, STEP_MM))
        flat_points_lps = points_lps.reshape(-1, 3)
        is_inside = torch.from_numpy(hu.grid.contains(flat_points_lps))
        return hu.sample_points(flat_points_lps)[:, 0].cpu().where(is_inside, AIR_HU).view(points_lps.shape[:3])

    def compute_wepl_mm(self, hu: Volume) -> np.ndarray:
        """Return the WEPL of each ray through the CT `hu`, in mm, with shape (beams, rays)."""
        densities = np.interp(self._sample_profiles(hu).numpy(), CALIBRATION_HU, RELATIVE_ELECTRON_DENSITIES)
        return densities.sum(2) * STEP_MM

    def compute_surface_distances_mm(self, hu: Volume) -> np.ndarray:
        """Return the distance in mm from each ray's origin to the external contour of the CT `hu`, (beams, rays)."""
        profiles = self._sample_profiles(hu)
        step_count = profiles.shape[2]
        tissue_steps = (profiles > EXTERNAL_CONTOUR_HU) * torch.arange(step_count)
        last_step = tissue_steps.amax(2, keepdim=True).clamp(max=step_count - 2)
        inner_hu, outer_hu = profiles.gather(2, last_step), profiles.gather(2, last_step + 1)
        substep = ((inner_hu - EXTERNAL_CONTOUR_HU) / (inner_hu - outer_hu).clamp(min=1)).clamp(0, 1)
        return ((last_step + substep)[..., 0] * STEP_MM).numpy()
