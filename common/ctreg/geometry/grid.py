"""Voxel grids in patient coordinates."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product

import numpy as np
from numpy.typing import ArrayLike

from ctreg.ops.affine import create_affine, transform_points


@dataclass(frozen=True, eq=False)
class Grid:
    """A regular grid of voxel centers in LPS coordinates.

    Attributes:
        shape: the number of voxels along each tensor axis.
        index_to_lps: the 4×4 map from indices to LPS mm. Column i is the step along tensor axis i.
    """

    shape: tuple[int, ...]
    index_to_lps: np.ndarray

    @classmethod
    def from_center(
        cls, shape: ArrayLike, spacing_mm: ArrayLike, center_lps: ArrayLike = (0, 0, 0), axes: ArrayLike | None = None
    ) -> Grid:
        """Create a grid that is centered on a point.

        Args:
            shape: the number of voxels along each axis.
            spacing_mm: the voxel size, as a scalar or per axis.
            center_lps: the center of the grid, in LPS mm.
            axes: 3×3, with the unit axis directions as columns; None is L, P and S.
        """
        size = np.asarray(shape, dtype=int)
        steps = (np.eye(3) if axes is None else np.asarray(axes)) * np.asarray(spacing_mm)
        return cls(tuple(size.tolist()), create_affine(steps, np.asarray(center_lps) - steps @ (size - 1) / 2))

    @cached_property
    def lps_to_index(self) -> np.ndarray:
        """The 4×4 map from LPS mm to continuous indices."""
        return np.linalg.inv(self.index_to_lps)

    @property
    def steps_mm(self) -> np.ndarray:
        """The 3×3 matrix whose column i is the step along axis i, in LPS mm."""
        return self.index_to_lps[:3, :3]

    @property
    def spacing_mm(self) -> np.ndarray:
        """The voxel size along each axis, (3,)."""
        return np.linalg.norm(self.steps_mm, axis=0)

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel."""
        return float(self.spacing_mm.prod()) / 1000

    @property
    def extent_mm(self) -> np.ndarray:
        """The distance between the outer faces along each axis, (3,)."""
        return self.spacing_mm * self.shape

    @property
    def center_lps(self) -> np.ndarray:
        """The center of the grid, (3,) in LPS mm."""
        return transform_points(self.index_to_lps, (np.array(self.shape) - 1) / 2)

    @property
    def corners_lps(self) -> np.ndarray:
        """The eight outer corners of the corner voxels, (8, 3)."""
        return transform_points(self.index_to_lps, np.array(list(product(*[(-0.5, n - 0.5) for n in self.shape]))))

    @property
    def corner_voxels_lps(self) -> np.ndarray:
        """The centers of the eight corner voxels, (8, 3)."""
        return transform_points(self.index_to_lps, np.array(list(product(*[(0, n - 1) for n in self.shape]))))

    def find_nearest_axes(self, directions: np.ndarray) -> list[int]:
        """Find, for each column of the 3×3 LPS `directions`, the most nearly parallel or antiparallel axis."""
        cosines = np.abs(directions.T @ (self.steps_mm / self.spacing_mm))
        return list(max(permutations(range(3)), key=lambda order: cosines[range(3), order].sum()))

    def permute_axes_like(self, other: Grid) -> Grid:
        """Return the same voxels with the axes permuted to the order of the nearest axes of `other`."""
        order = self.find_nearest_axes(other.steps_mm / other.spacing_mm)
        return Grid(tuple(self.shape[axis] for axis in order), self.index_to_lps[:, [*order, 3]])

    def is_close(self, other: Grid) -> bool:
        """Return whether `other` has the same shape, and the same affine within 1e-6 mm."""
        return self.shape == other.shape and bool(np.abs(self.index_to_lps - other.index_to_lps).max() <= 1e-6)

    def is_aligned_with(self, other: Grid) -> bool:
        """Return whether each voxel coincides with one of `other` or of its extension, in any axis order."""
        to_other = other.lps_to_index @ self.index_to_lps
        return np.allclose(to_other, to_other.round(), atol=0.01) and np.isclose(
            abs(np.linalg.det(to_other)), 1, atol=0.01
        )

    def contains(self, points_lps: np.ndarray) -> np.ndarray:
        """Return a boolean mask, (N,), of the `points_lps`, (N, 3), that lie inside the grid's extent."""
        index = transform_points(self.lps_to_index, points_lps)
        return ((index >= -0.5) & (index <= np.array(self.shape) - 0.5)).all(1)

    def apply_affine(self, matrix: np.ndarray) -> Grid:
        """Return this grid transformed by the 4×4 `matrix`, in LPS mm."""
        return Grid(self.shape, matrix @ self.index_to_lps)

    def get_subgrid(self, start: ArrayLike, stop: ArrayLike) -> Grid:
        """Return the voxels from index `start` up to the exclusive `stop`. Both may lie outside this grid."""
        shape = np.asarray(stop, dtype=int) - np.asarray(start, dtype=int)
        return Grid(tuple(shape.tolist()), self.index_to_lps @ create_affine(shift=start))

    def get_slab(self, rows: slice) -> Grid:
        """Return the slice `rows` of the first axis."""
        return self.get_subgrid((rows.start, 0, 0), (rows.stop, *self.shape[1:]))

    def pad(self, margin_mm: float) -> Grid:
        """Extend every face by at least `margin_mm`, in whole voxels."""
        margin = np.ceil(margin_mm / self.spacing_mm - 1e-6)
        return self.get_subgrid(-margin, self.shape + margin)

    def resize(self, shape: ArrayLike) -> Grid:
        """Divide the same extent into `shape` voxels."""
        return Grid.from_center(shape, self.extent_mm / shape, self.center_lps, self.steps_mm / self.spacing_mm)

    def downsample(self) -> Grid:
        """Return a grid with one voxel for each 2×2×2 block of this even-sized grid."""
        return self.resize([n // 2 for n in self.shape])

    def to_canonical_isotropic(self, spacing_mm: float) -> Grid:
        """Return an even-sized grid of isotropic `spacing_mm` that covers this one, in the axis order nearest to LPS.

        The tilt of an oblique scan is kept, so that resampling stays separable.
        """
        left, _, right = np.linalg.svd(self.steps_mm / self.spacing_mm)
        axes = (left @ right)[:, self.find_nearest_axes(np.eye(3))]
        axes = axes * np.where(axes.diagonal() < 0, -1, 1)
        extent_mm = np.ptp(self.corners_lps @ axes, axis=0)
        shape = 2 * np.maximum(np.ceil(extent_mm / spacing_mm / 2 - 1e-3), 2)
        return Grid.from_center(shape, spacing_mm, self.center_lps, axes)

    def crop_to_points(self, points_lps: np.ndarray, margin_mm: float = 0) -> Grid:
        """Return the subgrid that contains `points_lps`, (N, 3), and `margin_mm`, clipped to this grid."""
        index, margin = transform_points(self.lps_to_index, points_lps), margin_mm / self.spacing_mm
        start = np.clip(np.floor(index.min(0) - margin + 0.501), 0, np.array(self.shape) - 1)
        return self.get_subgrid(start, np.clip(np.ceil(index.max(0) + margin + 0.499), start + 1, self.shape))

    def extend_to_points(self, points_lps: np.ndarray) -> Grid:
        """Return the smallest subgrid that contains `points_lps`, (N, 3). It may extend beyond this grid."""
        index = transform_points(self.lps_to_index, points_lps).round()
        return self.get_subgrid(index.min(0), index.max(0) + 1)
