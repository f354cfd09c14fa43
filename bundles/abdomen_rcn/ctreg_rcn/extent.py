"""The first and second moments of a scan's organs, which give the initial linear alignment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, transform_points

GRID_MARGIN_MM = 14
MAX_SCALE = 1.4
AXIAL_SCALE_EXPONENT = 0.3
"""Damps the axial scaling of whole scans: the organs' axial spread says little about the length of the spine."""


@dataclass(frozen=True)
class Extent:
    """The position and size of a set of masks.

    Attributes:
        center_lps: The centroid in mm, (3,).
        spread_mm: The standard deviation along each axis of a canonical grid, (3,).
        box: The bounding box.
    """

    center_lps: np.ndarray
    spread_mm: np.ndarray
    box: Grid

    @classmethod
    def from_masks(cls, masks: Volume) -> Extent:
        """Measure the union of the channels of the soft `masks`, which lie on a canonical grid."""
        union = masks.data.sum(1, keepdim=True)
        profiles = [union[0, 0].sum(dim=axes).double().cpu().numpy() for axes in ((1, 2), (0, 2), (0, 1))]
        center_index = np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])
        variances = [
            np.average((np.arange(len(profile)) - mean) ** 2, weights=profile)
            for profile, mean in zip(profiles, center_index, strict=True)
        ]
        return cls(
            center_lps=transform_points(masks.grid.index_to_lps, center_index),
            spread_mm=np.sqrt(np.add(variances, 1 / 12)) * masks.grid.spacing_mm,  # 1/12 is a voxel's own variance.
            box=masks.with_data(union > 0.25 * union.max()).compute_bounding_box(),
        )

    def with_body_cross_section(self, body: Volume) -> Extent:
        """Replace the in-plane extent with that of the soft mask `body` in the slices that contain the organs."""
        slab = body.grid.crop_to_points(self.box.corners_lps)
        first_slice = round((body.grid.lps_to_index @ slab.index_to_lps)[2, 3])
        slab = body.grid.get_subgrid((0, 0, first_slice), (*body.grid.shape[:2], first_slice + slab.shape[2]))
        body_extent = Extent.from_masks(body.crop(slab))
        slice_normal = self.box.steps_mm[:, 2] / self.box.spacing_mm[2]
        axial_offset_mm = slice_normal @ (self.center_lps - body_extent.center_lps)
        return Extent(
            center_lps=body_extent.center_lps + slice_normal * axial_offset_mm,
            spread_mm=np.append(body_extent.spread_mm[:2], self.spread_mm[2] ** AXIAL_SCALE_EXPONENT),
            box=body_extent.box,
        )

    def compute_alignment(self, moving: Extent) -> np.ndarray:
        """Compute the (4, 4) translation and scaling in LPS mm that map this center and spread to those of `moving`."""
        scaling = np.diag((moving.spread_mm / self.spread_mm).clip(1 / MAX_SCALE, MAX_SCALE))
        return create_affine(scaling, moving.center_lps) @ create_affine(shift=-self.center_lps)

    def create_common_grid(self, moving: Extent, fixed_to_moving: np.ndarray, shape: Sequence[int]) -> Grid:
        """Create a grid in the fixed scan that covers both bounding boxes.

        Args:
            moving: The moving scan's extent; this one is the fixed scan's.
            fixed_to_moving: The (4, 4) linear alignment in LPS mm.
            shape: The voxel count along each axis, which determines the spacing.
        """
        axes = self.box.steps_mm / self.box.spacing_mm
        moving_corners_lps = transform_points(np.linalg.inv(fixed_to_moving), moving.box.corners_lps)
        corners_mm = np.concatenate([self.box.corners_lps, moving_corners_lps]) @ axes
        lower_mm, upper_mm = corners_mm.min(0) - GRID_MARGIN_MM, corners_mm.max(0) + GRID_MARGIN_MM
        return Grid.from_center(shape, (upper_mm - lower_mm) / shape, axes @ (lower_mm + upper_mm) / 2, axes)
