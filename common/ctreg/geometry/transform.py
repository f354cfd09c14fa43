"""The transform between two scans in both directions, with their fields of view (FOVs)."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points

FOV_SPACING_MM = 2.0
UNCERTAINTY_SPACING_MM = 4.0
MIN_FOV_WEIGHT = 0.25
"""The FOV weight from which a voxel is inside the FOV. 0.5 would flag a contour on a scan's last slice."""


def create_full_fov(grid: Grid) -> Volume:
    """Create the FOV weights of a scan that measured every voxel of `grid`."""
    coarse_grid = grid.resize(np.ceil(grid.extent_mm / FOV_SPACING_MM - 1e-3))
    return Volume(torch.ones(1, 1, *coarse_grid.shape), coarse_grid)


@dataclass(frozen=True, eq=False)
class FieldsOfView:
    """The FOV weights of two scans: the measured proportion of each voxel, from 0 to 1.

    Attributes:
        fixed: the weights of the fixed scan, on any grid in its frame.
        moving: the weights of the moving scan, on any grid in its frame.
    """

    fixed: Volume
    moving: Volume

    def swap_sides(self) -> FieldsOfView:
        """Exchange fixed and moving."""
        return FieldsOfView(self.moving, self.fixed)

    def compute_common_fov(self, fixed_to_moving: Field) -> Tensor:
        """Compute the minimum of both scans' FOV weights, (1, 1, X, Y, Z), on the grid of `fixed_to_moving`."""
        fixed, moving = (fov.to(fixed_to_moving.device) for fov in (self.fixed, self.moving))
        fixed_on_grid = fixed.resample_to(fixed_to_moving.grid, padding="zeros", antialias=False)
        return torch.minimum(fixed_on_grid.data, fixed_to_moving.warp_volume(moving, padding="zeros").data)


@dataclass(frozen=True, eq=False)
class Transform:
    """The map from fixed to moving points, and its inverse.

    Attributes:
        forward: the map on the fixed scan's native grid, as it is written.
        inverse: its inverse on the moving scan's native grid, as it is written.
        coarse_forward: `forward` on a coarser grid, which is also valid beyond the scan.
        coarse_inverse: `inverse` on a coarser grid, which is also valid beyond the scan.
        fields_of_view: the FOV weights of both scans.
        uncertainty_mm: the 95 % error bound of a mapped point, in the fixed and in the moving frame.
    """

    forward: Field
    inverse: Field
    coarse_forward: Field
    coarse_inverse: Field
    fields_of_view: FieldsOfView
    uncertainty_mm: tuple[Volume, Volume] | None = None

    def with_uncertainty(self, uncertainty_mm: Volume) -> Transform:
        """Attach `uncertainty_mm` of the fixed frame. A moving point takes the value of its corresponding point."""
        inverse = self.coarse_inverse.to(uncertainty_mm.data.device)
        corners_lps = transform_points(self.coarse_forward.linear, uncertainty_mm.grid.corners_lps)
        inverse = inverse.resample_to(
            inverse.grid.extend_to_points(corners_lps).to_canonical_isotropic(UNCERTAINTY_SPACING_MM)
        )
        return replace(self, uncertainty_mm=(uncertainty_mm.to("cpu"), inverse.warp_volume(uncertainty_mm).to("cpu")))

    def swap_sides(self) -> Transform:
        """Return the same registration with fixed and moving exchanged."""
        uncertainty_mm = self.uncertainty_mm and self.uncertainty_mm[::-1]
        return Transform(
            self.inverse,
            self.forward,
            self.coarse_inverse,
            self.coarse_forward,
            self.fields_of_view.swap_sides(),
            uncertainty_mm,
        )

    def map_points(self, points_lps: np.ndarray) -> np.ndarray:
        """Map fixed `points_lps`, (N, 3), to moving: by `forward` inside the scan, and `coarse_forward` outside."""
        inside = self.forward.grid.contains(points_lps)[:, None]
        return np.where(inside, self.forward.map_points(points_lps), self.coarse_forward.map_points(points_lps))

    def compute_common_fov(self, grid: Grid) -> Tensor:
        """Compute the common FOV weights, from 0 to 1 and on the CPU, on a `grid` in the fixed scan's frame."""
        return self.fields_of_view.compute_common_fov(self.coarse_forward.to("cpu").resample_lazily(grid))
