"""Convert closed planar contours between the planes of a structure set and evenly spaced planes.

A contour has the shape (N, 3), in LPS mm. A position is a continuous index along the first axis of the series' grid, so
a slice of the finest spacing has the thickness 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.path import Path
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from ctreg.data.series import Series
from ctreg.geometry.contours import MAX_ADJACENT_SLICE_GAP, SAME_PLANE_MM, compute_area_mm2
from ctreg.geometry.grid import Grid
from ctreg.io.dicom.slices import MIN_SECTION_GAP_COUNT, find_equal_gap_runs
from ctreg.ops.affine import transform_points

DUPLICATE_TOLERANCE_MM = 0.05
"""Two contours whose bounding boxes differ by no more than this are duplicates."""

MIN_DUPLICATE_INSIDE_RATIO = 0.9
"""Of two similar contours from different planes, the smaller has more than this ratio of its vertices in the larger."""

MIN_PAIR_GAP_RATIO = 0.9
"""The only two planes of a structure define a spacing if their gap exceeds this ratio of the slice spacing."""


class _Plane(NamedTuple):
    position: float
    contours: list[np.ndarray]


def _compute_bounding_boxes(contours: Sequence[np.ndarray]) -> np.ndarray:
    """Return the lower and upper corner of each contour, with the shape (N, 2, 3)."""
    return np.array([[contour.min(0), contour.max(0)] for contour in contours]).reshape(-1, 2, 3)


def _remove_duplicates(contours: Sequence[np.ndarray], is_xor: bool) -> list[np.ndarray]:
    """Keep the first copy of each contour; with `is_xor`, none of an even number of copies.

    Some planning systems export a contour several times, not quite identically. A copy must not become a hole.
    """
    if not contours:
        return []
    boxes = _compute_bounding_boxes(contours).reshape(-1, 6)
    copy_indices = KDTree(boxes).query_ball_point(boxes, DUPLICATE_TOLERANCE_MM, p=np.inf)
    return [
        contour
        for index, (contour, copies) in enumerate(zip(contours, copy_indices, strict=True))
        if min(copies) == index and not (is_xor and len(copies) % 2 == 0)
    ]


def _group_by_plane(contours: Sequence[np.ndarray], grid: Grid) -> list[_Plane]:
    """Return the planes of `contours` in ascending order."""
    planes: list[_Plane] = []
    positions = [float(transform_points(grid.lps_to_index, contour)[:, 0].mean()) for contour in contours]
    for position, contour in sorted(zip(positions, contours, strict=True), key=lambda pair: pair[0]):
        if not planes or (position - planes[-1].position) * grid.spacing_mm[0] > SAME_PLANE_MM:
            planes.append(_Plane(position, []))
        planes[-1].contours.append(contour)
    return planes


def _project_to_plane(contour: np.ndarray, position: float, grid: Grid) -> np.ndarray:
    """Move each vertex of `contour` along the slice normal to `position`."""
    offsets = position - transform_points(grid.lps_to_index, contour)[:, :1]
    return contour + offsets * grid.steps_mm[:, 0]


def _find_inside_vertices(contour: np.ndarray, boundary: np.ndarray, grid: Grid) -> np.ndarray:
    """Return whether each vertex of `contour` lies inside `boundary`, projected along the slice normal."""
    vertices = transform_points(grid.lps_to_index, contour)[:, 1:]
    return Path(transform_points(grid.lps_to_index, boundary)[:, 1:]).contains_points(vertices)


def _is_contour_with_hole(contours: Sequence[np.ndarray], grid: Grid) -> bool:
    """Return whether `contours` are two, of which one lies entirely inside the other."""
    if len(contours) != 2:
        return False
    inner, outer = sorted(contours, key=compute_area_mm2)
    return compute_area_mm2(inner) < compute_area_mm2(outer) and bool(_find_inside_vertices(inner, outer, grid).all())


def _join_overlapping_contours(contours: list[np.ndarray], grid: Grid) -> list[np.ndarray]:
    """Join each group of overlapping coplanar contours into one keyhole contour, by channels of zero width.

    A single contour is filled by the even-odd rule, so the result is the exclusive or of the group.
    """
    boxes = _compute_bounding_boxes(contours)
    lower, upper = boxes[:, 0] - SAME_PLANE_MM, boxes[:, 1] + SAME_PLANE_MM
    boxes_overlap = ((lower[:, None] <= upper) & (lower <= upper[:, None])).all(2)
    group_count, group_labels = connected_components(boxes_overlap)
    joined = []
    for label in range(group_count):
        group = [contours[index] for index in np.flatnonzero(group_labels == label)]
        if len(group) == 1 or _is_contour_with_hole(group, grid):
            joined += group
        else:
            joined.append(np.concatenate([part for contour in group for part in (contour, contour[:1], group[0][:1])]))
    return joined


def _get_slice_spacing(positions: np.ndarray, slice_positions: np.ndarray) -> np.ndarray:
    """Return the gap between the two slices that enclose each of `positions`, or are nearest to it."""
    gap_indices = (np.searchsorted(slice_positions, positions) - 1).clip(0, len(slice_positions) - 2)
    return np.diff(slice_positions)[gap_indices]


def _find_regular_planes(positions: np.ndarray, slice_positions: np.ndarray) -> np.ndarray:
    """Return whether each of the sorted `positions` belongs to a run of evenly spaced, adjacent planes."""
    gaps = np.diff(positions)
    is_regular = np.full(len(positions), len(positions) == 1)
    for run in find_equal_gap_runs(gaps):
        gap_count, mean_gap = run.stop - run.start, gaps[run].mean()
        slice_spacing = _get_slice_spacing(positions[run], slice_positions).mean()
        spans_structure = gap_count == len(gaps) and (gap_count > 1 or mean_gap > MIN_PAIR_GAP_RATIO * slice_spacing)
        is_adjacent = mean_gap < MAX_ADJACENT_SLICE_GAP * slice_spacing
        if is_adjacent and (gap_count >= MIN_SECTION_GAP_COUNT or spans_structure):
            is_regular[run.start : run.stop + 1] = True
    return is_regular


def _is_near_duplicate(first: np.ndarray, second: np.ndarray, grid: Grid) -> bool:
    """Return whether two contours from different planes enclose nearly the same region."""
    smaller, larger = sorted((first, second), key=compute_area_mm2)
    if compute_area_mm2(smaller) <= compute_area_mm2(larger) / 2:
        return False
    return bool(_find_inside_vertices(smaller, larger, grid).mean() > MIN_DUPLICATE_INSIDE_RATIO)


def _snap_irregular_planes(planes: list[_Plane], slice_positions: np.ndarray, grid: Grid) -> list[_Plane]:
    """Keep the evenly spaced planes, and move each other plane to the nearest of them or else to its slice."""
    is_regular = _find_regular_planes(np.array([plane.position for plane in planes]), slice_positions)
    contours_by_position = dict(plane for plane, regular in zip(planes, is_regular, strict=True) if regular)
    irregular_planes = [plane for plane, regular in zip(planes, is_regular, strict=True) if not regular]
    irregular_planes.sort(key=lambda plane: np.abs(slice_positions - plane.position).min())
    for position, contours in irregular_planes:
        max_distance = _get_slice_spacing(np.array(position), slice_positions) / 2
        nearest_plane = min(contours_by_position, key=lambda other: abs(other - position), default=np.inf)
        if abs(nearest_plane - position) <= max_distance + 1e-3:
            target_position = nearest_plane
        elif slice_positions[0] - max_distance <= position <= slice_positions[-1] + max_distance:
            target_position = float(slice_positions[np.abs(slice_positions - position).argmin()])
        else:
            target_position = float(np.round(position))
        target_contours = contours_by_position.setdefault(target_position, [])
        # A near duplicate from another plane must not become a hole.
        target_contours += [
            contour
            for contour in contours
            if not any(_is_near_duplicate(contour, other, grid) for other in target_contours)
        ]
    return [_Plane(position, contours_by_position[position]) for position in sorted(contours_by_position)]


def _compute_slab_bounds(
    positions: np.ndarray, slice_positions: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bound of each plane's slab: halfway to the adjacent plane, or else slice."""
    gaps = np.diff(positions)
    max_gaps = MAX_ADJACENT_SLICE_GAP * _get_slice_spacing(positions[:-1] + gaps / 2, slice_positions)
    adjacent_gaps = np.where(gaps < max_gaps, gaps, np.nan)
    below, above = np.append(np.nan, adjacent_gaps), np.append(adjacent_gaps, np.nan)
    if np.abs(positions[:, None] - slice_positions).min(1).max() > tolerance:
        # The planes are not those of the slices, so their spacing also applies at the ends of the structure.
        below, above = np.where(np.isnan(below), above, below), np.where(np.isnan(above), below, above)
    below = np.where(np.isnan(below), _get_slice_spacing(positions - tolerance, slice_positions), below)
    above = np.where(np.isnan(above), _get_slice_spacing(positions + tolerance, slice_positions), above)
    return positions - below / 2, positions + above / 2


def resample_to_even_planes(contours: Sequence[np.ndarray], series: Series, is_xor: bool = False) -> list[np.ndarray]:
    """Return contours on evenly spaced planes that fill the same slabs as `contours`.

    Contours on evenly spaced slices keep their planes.

    Args:
        contours: the closed planar contours of one ROI, parallel to the slices of `series`.
        series: the series that the structure set references.
        is_xor: whether a region inside an even number of contours is outside the ROI (CLOSEDPLANAR_XOR).
    """
    grid, slice_positions = series.grid, series.slice_positions
    contours = _remove_duplicates(contours, is_xor)
    if not contours:
        return []
    planes = _snap_irregular_planes(_group_by_plane(contours, grid), slice_positions, grid)
    if is_xor:
        for plane in planes:
            coplanar = [_project_to_plane(contour, plane.position, grid) for contour in plane.contours]
            plane.contours[:] = _join_overlapping_contours(coplanar, grid)
    tolerance = SAME_PLANE_MM / grid.spacing_mm[0]
    lower, upper = _compute_slab_bounds(np.array([plane.position for plane in planes]), slice_positions, tolerance)
    thicknesses = upper - lower
    if np.ptp(thicknesses) <= tolerance and thicknesses.max() < MAX_ADJACENT_SLICE_GAP:
        return [_project_to_plane(contour, plane.position, grid) for plane in planes for contour in plane.contours]
    # Slabs of several thicknesses are filled with planes half as thick as the thinnest, aligned with its bounds.
    thinnest_index = int(thicknesses.argmin())
    origin, step = lower[thinnest_index], min(thicknesses[thinnest_index], 1) / 2
    starts = np.floor((lower - origin) / step + 0.5).astype(int)
    stops = np.floor((upper - origin) / step + 0.5).astype(int)
    return [
        _project_to_plane(contour, origin + (index + 0.5) * step, grid)
        for plane, start, stop in zip(planes, starts, stops, strict=True)
        for index in range(start, stop)
        for contour in plane.contours
    ]


def assign_to_slices(contours: Sequence[np.ndarray], series: Series) -> list[tuple[int, np.ndarray]]:
    """Assign to each slice of a series the contours of the nearest grid plane.

    Args:
        contours: closed planar contours on the planes of `series.grid`. Those outside the series are dropped.
        series: the series, whose slices may be unevenly spaced.

    Returns:
        Pairs of a slice index and a contour that lies exactly in the plane of that slice.
    """
    grid, slice_positions = series.grid, series.slice_positions
    contours_by_plane = {round(plane.position): plane.contours for plane in _group_by_plane(contours, grid)}
    contours_by_slice = {
        slice_index: contours_by_plane[round(position)]
        for slice_index, position in enumerate(slice_positions)
        if round(position) in contours_by_plane
    }
    if not contours_by_slice:  # A small structure between two thick slices is assigned to the nearer one.
        contours_by_slice = {
            int(np.abs(slice_positions - plane_index).argmin()): plane_contours
            for plane_index, plane_contours in contours_by_plane.items()
            if 0 <= plane_index < grid.shape[0]
        }
    return [
        (slice_index, _project_to_plane(contour, slice_positions[slice_index], grid))
        for slice_index, slice_contours in contours_by_slice.items()
        for contour in slice_contours
    ]
