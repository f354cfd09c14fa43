"""Tracing closed planar contours in a mask.

A hole is joined to its outer contour by a channel of zero width (the keyhole technique), which every reader supports.
"""

import numpy as np
from contourpy import FillType, contour_generator
from matplotlib.path import Path
from scipy.spatial import KDTree


def _compute_signed_area(contour: np.ndarray) -> float:
    x, y = (contour - contour[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def _join_hole(outer_contour: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Return the keyhole contour that connects both at their closest vertices."""
    if _compute_signed_area(outer_contour) * _compute_signed_area(hole) > 0:
        hole = hole[::-1]
    distances, nearest_indices = KDTree(outer_contour).query(hole)
    hole_index = int(distances.argmin())
    outer_index = nearest_indices[hole_index]
    return np.concatenate(
        [outer_contour[: outer_index + 1], hole[hole_index:], hole[: hole_index + 1], outer_contour[outer_index:]]
    )


def trace_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Trace the 0.5 isolines of a 2D partial-volume `mask`, as keyhole contours of (row, column) vertices."""
    if mask.max() <= 0.5:
        return []
    contours = []
    generator = contour_generator(z=np.pad(mask, 1), fill_type=FillType.OuterOffset)
    for points, offsets in zip(*generator.filled(0.5, 2), strict=True):
        boundaries = np.split(points, offsets[1:-1])  # type: ignore[arg-type]
        # Drop the repeated last vertex, swap (x, y) to (row, column), and undo the padding.
        contour, *holes = (boundary[:-1, ::-1] - 1 for boundary in boundaries)
        for hole in holes:
            contour = _join_hole(contour, hole)
        contours.append(contour)
    return contours


def add_hole(contours: list[np.ndarray], hole: np.ndarray) -> None:
    """Join `hole`, of shape (N, 2), in place to the first of a plane's `contours` that encloses it, if any does."""
    for index, contour in enumerate(contours):
        if Path(contour).contains_points(hole).all():
            contours[index] = _join_hole(contour, hole)
            return


def _has_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(Path(first).contains_points(second).any() or Path(second).contains_points(first).any())


def add_island(contours: list[np.ndarray], island: np.ndarray) -> None:
    """Append `island`, of shape (N, 2), to a plane's `contours`, unless it overlaps one and would be read as a hole."""
    if not any(_has_overlap(contour, island) for contour in contours):
        contours.append(island)
