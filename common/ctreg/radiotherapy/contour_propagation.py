"""Contour propagation: mapping a structure onto the slice planes of another scan."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ctreg.data.structures import Structure
from ctreg.geometry.contours import compute_area_mm2
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.sampling import add_affine_displacement, sample_indices, transform_vectors
from ctreg.radiotherapy.contour_tracing import add_hole, add_island, trace_contours
from ctreg.radiotherapy.rasterization import (
    compute_perimeter_mm,
    create_contour_grid,
    create_planes_around,
    find_holes,
    rasterize_contours,
)

MIN_RASTERIZED_PIXELS = 12
"""A contour that spans fewer pixels is too small to rasterize, and is propagated vertex by vertex."""


def _is_too_small_to_rasterize(contour: np.ndarray, pixel_mm: float) -> bool:
    """Return whether `contour` spans too few pixels, or is on average thinner than one."""
    return (
        np.ptp(contour, axis=0).max() < MIN_RASTERIZED_PIXELS * pixel_mm
        or compute_area_mm2(contour) < pixel_mm * compute_perimeter_mm(contour) / 2
    )


def _warp_mask_planes(mask: Volume, target_to_source: Field, grid: Grid) -> Iterator[np.ndarray]:
    """Yield each plane of `grid`, interpolated within the nearest plane of `mask`: blending two shrinks thin parts."""
    values = mask.data.to(target_to_source.device)
    for slab in target_to_source.resample_approximately(grid).iterate_slabs():
        matrix = mask.grid.lps_to_index @ target_to_source.linear @ slab.grid.index_to_lps
        index = add_affine_displacement(transform_vectors(matrix, slab.deformation), matrix)
        index[:, 0].add_(1e-3).round_()
        yield from sample_indices(values, index, padding="zeros")[0, 0].cpu().numpy()


def _find_intersected_planes(
    contour: np.ndarray, half_slab_mm: np.ndarray, source_to_target: Field, grid: Grid
) -> range:
    """Return the planes of `grid` that intersect the mapped slab of `contour`, or else the nearest plane."""
    faces_lps = source_to_target.map_points(contour.mean(0) + np.outer([-1, 1], half_slab_mm))
    low, high = np.sort(transform_points(grid.lps_to_index, faces_lps)[:, 0]) - 1e-3
    nearest_index = round((low + high) / 2)
    return range(int(np.ceil(low)), int(np.ceil(high))) or range(nearest_index, nearest_index + 1)


def _propagate_contours(
    contours: Sequence[np.ndarray], source: Grid, source_to_target: Field, target_to_source: Field, target: Grid
) -> list[np.ndarray]:
    """Rasterize, warp and trace the large contours, and map the vertices of the small ones."""
    mask_grid = create_contour_grid(contours, source)
    pixel_mm, half_slab_mm = mask_grid.spacing_mm[1], mask_grid.steps_mm[:, 0] / 2
    vertices_lps = np.concatenate(contours)
    mapped_lps = source_to_target.map_points(np.concatenate([vertices_lps - half_slab_mm, vertices_lps + half_slab_mm]))
    grid = create_planes_around(mapped_lps, target, pixel_mm, margin_mm=8 * pixel_mm)

    contours_by_plane: dict[int, list[np.ndarray]] = defaultdict(list)
    if large_contours := [contour for contour in contours if not _is_too_small_to_rasterize(contour, pixel_mm)]:
        planes = _warp_mask_planes(rasterize_contours(large_contours, mask_grid), target_to_source, grid)
        contours_by_plane |= enumerate(map(trace_contours, planes))

    is_between_slices = not any(contours_by_plane.values())
    hole_flags = find_holes(contours, mask_grid)
    largest_first = sorted(zip(contours, hole_flags, strict=True), key=lambda pair: -compute_area_mm2(pair[0]))
    for contour, is_hole in largest_first:
        if is_between_slices or _is_too_small_to_rasterize(contour, pixel_mm):
            vertices = transform_points(grid.lps_to_index, source_to_target.map_points(contour))[:, 1:]
            add_contour = add_hole if is_hole else add_island
            for plane_index in _find_intersected_planes(contour, half_slab_mm, source_to_target, grid):
                add_contour(contours_by_plane[plane_index], vertices)

    return [
        transform_points(grid.index_to_lps, np.insert(contour, 0, plane_index, axis=1))
        for plane_index, plane_contours in sorted(contours_by_plane.items())
        for contour in plane_contours
    ]


def propagate_structure(
    structure: Structure, source: Grid, source_to_target: Field, target_to_source: Field, target: Grid
) -> Structure:
    """Propagate a whole structure onto the slice planes of `target`, also beyond its first and last slice.

    Args:
        structure: contours in the source scan's frame, in LPS mm.
        source: the grid of the scan that `structure` was contoured on.
        source_to_target: maps points of the source scan to the target scan.
        target_to_source: its inverse.
        target: the grid of the target scan, with the slices along axis 0.
    """
    contours = []
    if structure.contours:
        contours = _propagate_contours(structure.contours, source, source_to_target, target_to_source, target)
    open_contours = [source_to_target.map_points(points_lps) for points_lps in structure.open_contours]
    return replace(structure, contours=contours, open_contours=open_contours)
