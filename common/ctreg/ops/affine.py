"""Homogeneous 4×4 affine matrices, in NumPy."""

import numpy as np
from numpy.typing import ArrayLike


def create_affine(matrix: ArrayLike = ((1, 0, 0), (0, 1, 0), (0, 0, 1)), shift: ArrayLike = (0, 0, 0)) -> np.ndarray:
    """Create the 4×4 matrix of x → `matrix` · x + `shift`, from a 3×3 `matrix` and a 3-vector `shift`."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = matrix, shift
    return affine


def create_affine_about_center(center: np.ndarray, matrix: ArrayLike, shift: ArrayLike = (0, 0, 0)) -> np.ndarray:
    """Create the 4×4 matrix of x → `matrix` · (x - `center`) + `center` + `shift`.

    Args:
        center: the fixed point of `matrix`, (3,).
        matrix: the linear part, 3×3.
        shift: the translation that follows, (3,), in the units of `center`.
    """
    return create_affine(matrix, center + np.asarray(shift)) @ create_affine(shift=-center)


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the 4×4 `matrix` to `points` of shape (..., 3)."""
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def is_rigid(matrix: np.ndarray, tolerance: float = 1e-4) -> bool:
    """Return whether the 4×4 `matrix` is a proper rotation and a translation, with R·Rᵀ = I within `tolerance`."""
    rotation = matrix[:3, :3]
    return np.allclose(rotation @ rotation.T, np.eye(3), atol=tolerance) and np.linalg.det(rotation) > 0
