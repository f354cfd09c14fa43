"""Voxel data together with its grid."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.ops.affine import transform_points
from ctreg.ops.resampling import resample_tensor
from ctreg.ops.sampling import sample_indices


@dataclass(frozen=True, eq=False)
class Volume:
    """An image, mask or label map on a grid.

    Attributes:
        data: (B, C, *grid.shape). B is 1 except in training, where the items of a batch have one grid.
        grid: the positions of the voxels.
    """

    data: Tensor
    grid: Grid

    @property
    def volume_ml(self) -> float:
        """The volume of a boolean or partial-volume mask, summed over all channels."""
        total = self.data.count_nonzero() if self.data.dtype == torch.bool else self.data.sum()
        return float(total) * self.grid.voxel_ml

    def to(self, device: torch.device | str) -> Volume:
        """Return the volume on `device`."""
        return Volume(self.data.to(device), self.grid)

    def with_data(self, data: Tensor) -> Volume:
        """Return a volume with `data`, (B, C, *grid.shape), on the same grid."""
        return Volume(data, self.grid)

    def resample_to(self, grid: Grid, padding: str = "border", antialias: bool = True) -> Volume:
        """Resample the volume trilinearly. The result has a floating-point type.

        Args:
            grid: the output grid, in the same frame.
            padding: "border" or "zeros".
            antialias: whether to average over the voxels where `grid` is coarser.
        """
        if grid.is_close(self.grid) and self.data.is_floating_point():
            return self
        new_to_old = self.grid.lps_to_index @ grid.index_to_lps
        return Volume(resample_tensor(self.data, new_to_old, grid.shape, antialias, padding), grid)

    def sample_points(self, points_lps: np.ndarray) -> Tensor:
        """Interpolate the channels at `points_lps`, (N, 3), with border padding. The result is (N, C)."""
        index = self.data.new_tensor(transform_points(self.grid.lps_to_index, points_lps).T)
        return sample_indices(self.data, index.reshape(1, 3, len(points_lps), 1, 1))[0, :, :, 0, 0].T

    def crop(self, box: Grid) -> Volume:
        """Return a tensor view of the voxels of `box`, which must be a subgrid inside this grid."""
        start = (self.grid.lps_to_index @ box.index_to_lps)[:3, 3].round().astype(int)
        x, y, z = (slice(first, first + n) for first, n in zip(start, box.shape, strict=True))
        return Volume(self.data[..., x, y, z], box)

    def compute_bounding_box(self) -> Grid:
        """Compute the smallest subgrid that contains the non-zero voxels. There must be at least one."""
        nonzero = self.data[0].bool().view(torch.uint8)  # On a CPU, `amax` is many times faster than `any`.
        plane_projection = nonzero.amax((0, 1))
        bounds = [
            profile.nonzero()[[0, -1], 0].tolist()
            for profile in (nonzero.amax((0, 2, 3)), plane_projection.amax(1), plane_projection.amax(0))
        ]
        return self.grid.get_subgrid([first for first, _ in bounds], [last + 1 for _, last in bounds])
