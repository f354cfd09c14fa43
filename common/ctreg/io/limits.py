"""Validate the shape and geometry in an image header, before memory is allocated for the voxels."""

import numpy as np

from ctreg.errors import InputError
from ctreg.geometry.grid import Grid

MAX_VOXELS = 2**30
MAX_EXTENT_MM = 2500
MIN_EXTENT_MM = 16
MAX_SHEAR = 2e-3
"""Direction cosines that were rounded to three decimals stay below this."""

REVERSED_AXES = [2, 1, 0, 3]
"""Reorders the columns of a file's affine, whose axes run fastest first, into a tensor's order, and back."""


def compute_shear(index_to_mm: np.ndarray) -> float:
    """Return the largest absolute cosine between two axes of the 4x4 matrix `index_to_mm`."""
    axes = index_to_mm[:3, :3] / np.linalg.norm(index_to_mm[:3, :3], axis=0).clip(min=1e-12)
    return float(np.abs(axes.T @ axes - np.eye(3)).max())


def check_shape(shape: tuple[int, ...]) -> None:
    """Raise an `InputError` unless `shape` is that of one 3D scan of at most `MAX_VOXELS` voxels."""
    size = " x ".join(map(str, shape))
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise InputError(f"is a single slice ({size}), not a 3D scan")
    if np.prod(shape[3:], dtype=float) != 1:
        raise InputError(f"is a 4D series or a vector image ({size}); give one 3D scan")
    if np.prod(shape, dtype=float) > MAX_VOXELS:
        raise InputError(f"has {size} voxels; the limit is {MAX_VOXELS:,}")


def create_validated_grid(
    shape: tuple[int, ...], index_to_lps: np.ndarray, min_extent_mm: float = MIN_EXTENT_MM
) -> Grid:
    """Create the grid of an image header. Its axes are reversed, so that the slowest comes first as in a tensor.

    Args:
        shape: the header's dimensions, fastest axis first.
        index_to_lps: the 4x4 matrix from voxel indices in that order to LPS mm.
        min_extent_mm: the smallest side length that is accepted.

    Raises:
        InputError: if the shape, spacing or orientation is unusable. The caller prefixes the file's name.
    """
    check_shape(shape)
    if not np.isfinite(index_to_lps).all() or abs(np.linalg.det(index_to_lps)) < 1e-12:
        raise InputError("has a header without a valid spacing and orientation")
    if compute_shear(index_to_lps) > MAX_SHEAR:
        raise InputError(
            "has sheared axes, as from a tilted gantry; ITK cannot store a DVF on such a grid. Resample it"
        )
    grid = Grid(shape[2::-1], index_to_lps[:, REVERSED_AXES])
    if grid.extent_mm.max() > MAX_EXTENT_MM or grid.extent_mm.min() < min_extent_mm:
        extent = " x ".join(f"{side_mm:.4g}" for side_mm in grid.extent_mm[::-1])
        raise InputError(
            f"spans {extent} mm; each side must be {min_extent_mm} to {MAX_EXTENT_MM} mm. Check its spacing"
        )
    return grid
