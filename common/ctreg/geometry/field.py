"""Displacement vector fields (DVFs), which map the points of one scan to those of another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.geometry.jacobian import ALL_CORNERS, compute_jacobian_determinant
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.resampling import is_separable, resample_tensor
from ctreg.ops.sampling import (
    add_affine_displacement,
    compose_displacements,
    sample_indices,
    transform_vectors,
    warp_tensor,
)
from ctreg.ops.slabs import compute_by_slabs, split_into_slabs


@dataclass(frozen=True, eq=False)
class Field:
    """The map x → linear · (x + u(x)): a deformation followed by an affine map.

    Attributes:
        deformation: u, (B, 3, *grid.shape), in voxels of `grid`, with component i along axis i. It is trilinear between
            voxels and constant beyond the faces, so the map is defined everywhere.
        grid: the grid on which u is sampled.
        linear: the 4×4 affine part, in LPS mm.
    """

    deformation: Tensor
    grid: Grid
    linear: np.ndarray

    @classmethod
    def from_linear(cls, linear: np.ndarray, grid: Grid, reference: Tensor) -> Field:
        """Create a field with zero deformation.

        Args:
            linear: the 4×4 affine part, in LPS mm.
            grid: the field's grid.
            reference: a tensor whose batch size and device the field takes.
        """
        return cls(torch.zeros(len(reference), 3, *grid.shape, device=reference.device), grid, linear)

    @classmethod
    def from_displacement(cls, displacement_lps: Tensor, grid: Grid) -> Field:
        """Create a field with an identity linear part from `displacement_lps`, (B, 3, *`grid`.shape) in LPS mm."""
        return cls(transform_vectors(grid.lps_to_index, displacement_lps), grid, np.eye(4))

    @property
    def source(self) -> Field:
        """The field whose deformation is stored: this one, unless it is resampled lazily."""
        return self

    @property
    def device(self) -> torch.device:
        """The device of the deformation."""
        return self.source.deformation.device

    def get_slab(self, rows: slice) -> Field:
        """Return the field on the slice `rows` of the grid's first axis."""
        return Field(self.deformation[:, :, rows], self.grid.get_slab(rows), self.linear)

    def iterate_slabs(self, overlap: int = 0) -> Iterator[Field]:
        """Yield the field in slabs along its first axis, each extended by `overlap` rows of the next."""
        length, *plane = self.grid.shape
        for rows in split_into_slabs((length - overlap, *plane), self.device, min_rows=2 + 4 * overlap):
            yield self.get_slab(slice(rows.start, rows.stop + overlap))

    def with_deformation(self, deformation: Tensor) -> Field:
        """Return a field with this grid and linear part, and `deformation`, (B, 3, *grid.shape) in voxels."""
        return Field(deformation, self.grid, self.linear)

    def detach(self) -> Field:
        """Return the field detached from the autograd graph."""
        return self.with_deformation(self.deformation.detach())

    def to(self, device: torch.device | str) -> Field:
        """Return the field on `device`."""
        return self.with_deformation(self.deformation.to(device))

    def get_linear_field(self) -> Field:
        """Return the linear part alone, on a 2×2×2 grid of the same extent."""
        return Field.from_linear(self.linear, self.grid.resize((2, 2, 2)), self.source.deformation)

    def resample_to(self, grid: Grid) -> Field:
        """Resample the same map to `grid`."""
        source = self.source
        if grid.is_close(source.grid):
            return source
        new_to_old = source.grid.lps_to_index @ grid.index_to_lps
        to_new_voxels = np.linalg.inv(new_to_old)
        # The vectors are converted on the grid with fewer voxels.
        if math.prod(grid.shape) > math.prod(source.grid.shape):
            deformation = resample_tensor(transform_vectors(to_new_voxels, source.deformation), new_to_old, grid.shape)
        else:
            deformation = transform_vectors(to_new_voxels, resample_tensor(source.deformation, new_to_old, grid.shape))
        return Field(deformation, grid, self.linear)

    def resample_lazily(self, grid: Grid) -> Field:
        """Resample to `grid` slab by slab on each use, so that a large grid needs no memory."""
        if grid.is_close(self.grid):
            return self
        if len(split_into_slabs(grid.shape, self.device)) == 1:
            return self.resample_to(grid)
        return _LazyField(self.source.resample_to(self.source.grid.permute_axes_like(grid)), grid)

    def resample_approximately(self, grid: Grid) -> Field:
        """Resample lazily to `grid`; if that is oblique, through a parallel grid of half this field's spacing.

        For a fine oblique grid this is much faster than `resample_lazily`.
        """
        if is_separable(self.grid.lps_to_index @ grid.index_to_lps, grid.shape):
            return self.resample_lazily(grid)
        shape = np.minimum(np.ceil(grid.extent_mm * 2 / self.grid.spacing_mm.min()), grid.shape)
        return self.resample_to(grid.resize(shape)).resample_lazily(grid)

    def precompose(self, step: Tensor) -> Field:
        """Return the map that applies `step`, (B, 3, *grid.shape) in voxels, and then this field."""
        return self.with_deformation(compose_displacements(step, self.deformation))

    def compose(self, other: Field) -> Field:
        """Return the map that applies this field and then `other`, on this grid."""
        other_to_self = np.linalg.inv(self.linear @ self.grid.index_to_lps) @ other.grid.index_to_lps
        step = transform_vectors(other_to_self, self.warp_volume(Volume(other.deformation, other.grid)).data)
        return Field(self.deformation + step, self.grid, other.linear @ self.linear)

    def with_linear(self, linear: np.ndarray) -> Field:
        """Decompose the same map, within the grid, into the 4×4 `linear` (LPS mm) and a residual deformation."""
        residual = np.linalg.inv(linear @ self.grid.index_to_lps) @ self.linear @ self.grid.index_to_lps
        return Field(
            add_affine_displacement(transform_vectors(residual, self.deformation), residual - np.eye(4)),
            self.grid,
            linear,
        )

    def compute_displacement_lps(self) -> Tensor:
        """Compute the total displacement, linear part included, as (B, 3, *grid.shape) in LPS mm."""
        to_target = self.linear @ self.grid.index_to_lps
        return add_affine_displacement(
            transform_vectors(to_target, self.deformation), to_target - self.grid.index_to_lps
        )

    def iterate_displacement_component(self, axis: int) -> Iterator[Tensor]:
        """Yield component `axis` (L, P or S) of `compute_displacement_lps` in slabs of shape (B, 1, rows, Y, Z)."""
        source = self.source
        component = Volume(
            transform_vectors(self.linear[[axis]] @ source.grid.index_to_lps, source.deformation), source.grid
        )
        for rows in split_into_slabs(self.grid.shape, self.device):
            grid = self.grid.get_slab(rows)
            affine_row = (self.linear - np.eye(4))[[axis]] @ grid.index_to_lps
            yield add_affine_displacement(component.resample_to(grid, antialias=False).data, affine_row)

    def compute_jacobian(self) -> Volume:
        """Compute the Jacobian determinant of the map, linear part included, by central differences."""
        return Volume(compute_jacobian_determinant(self.deformation) * np.linalg.det(self.linear), self.grid)

    def warp_volume(self, volume: Volume, mode: str = "bilinear", padding: str = "border") -> Volume:
        """Sample `volume` at the mapped position of each voxel of this grid.

        Args:
            volume: a floating-point volume in the frame that the field maps to, on any grid.
            mode: "bilinear" or "nearest".
            padding: "border" or "zeros".
        """

        def compute_slab(rows: slice) -> Tensor:
            slab = self.get_slab(rows)
            matrix = volume.grid.lps_to_index @ self.linear @ slab.grid.index_to_lps
            return warp_tensor(volume.data, slab.deformation, matrix, mode, padding)

        return Volume(compute_by_slabs(compute_slab, self.grid.shape, self.source.deformation, volume.data), self.grid)

    def _sample_deformation(self, index: np.ndarray) -> np.ndarray:
        """Interpolate the deformation at continuous indices of shape (N, 3)."""
        coordinates = self.deformation.new_tensor(index.T).reshape(1, 3, len(index), 1, 1)
        return sample_indices(self.deformation, coordinates).view(3, len(index)).T.cpu().numpy()

    def map_points(self, points_lps: np.ndarray) -> np.ndarray:
        """Map `points_lps`, (N, 3) in LPS mm, to the target frame."""
        index = transform_points(self.grid.lps_to_index, points_lps)
        return transform_points(self.linear @ self.grid.index_to_lps, index + self._sample_deformation(index))


class _LazyField(Field):
    """A field that resamples `source` to `grid` on demand, and so allocates only the requested slab."""

    _source: Field

    def __init__(self, source: Field, grid: Grid) -> None:
        vars(self).update(_source=source, grid=grid, linear=source.linear)

    @property
    def source(self) -> Field:
        return self._source

    @property
    def deformation(self) -> Tensor:  # type: ignore[override]
        """The entire deformation, recomputed on each access."""
        return self.resample_to(self.grid).deformation

    def get_slab(self, rows: slice) -> Field:
        return self.resample_to(self.grid.get_slab(rows))

    def to(self, device: torch.device | str) -> Field:
        return _LazyField(self.source.to(device), self.grid)

    def _sample_deformation(self, index: np.ndarray) -> np.ndarray:
        """Interpolate between the voxels of this grid, as a reader of the written field would."""
        source_deformation, to_source = self.source.deformation, self.source.grid.lps_to_index @ self.grid.index_to_lps
        lower, weights = np.divmod(index.clip(0, np.subtract(self.grid.shape, 1)), 1)
        offsets = source_deformation.new_tensor(to_source[:3, :3] @ np.transpose(ALL_CORNERS))
        corners = source_deformation.new_tensor(transform_points(to_source, lower).T)[:, None] + offsets[..., None]
        values = sample_indices(source_deformation, corners[None, :, None]).reshape(3, 2, 2, 2, len(index))
        for weight in source_deformation.new_tensor(weights.T):
            values = values[:, 0].lerp(values[:, 1], weight)
        return transform_vectors(np.linalg.inv(to_source), values[None])[0].T.cpu().numpy()
