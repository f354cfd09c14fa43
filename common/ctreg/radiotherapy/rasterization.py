"""Rasterizing closed planar contours into partial-volume ROI masks.

As in a planning system, a contour represents a slab as thick as its slice. Each contour has shape (N, 3), in LPS mm.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.path import Path
from torch import Tensor

from ctreg.data.scan import Scan
from ctreg.geometry.contours import MAX_ADJACENT_SLICE_GAP, SAME_PLANE_MM, compute_area_mm2
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, transform_points

SCANLINES_PER_PIXEL = 6

PIXELS_PER_RADIUS = 16
"""At this resolution, a circle loses about 0.1 % of its area when it is rasterized and traced again."""

PIXEL_RANGE_MM = (0.02, 1.0)
MAX_VOXEL_COUNT = 2**24

COARSE_VOXEL_COUNT = 2**19
"""The voxel limit of the masks that volumes and DVHs are computed from."""


def compute_perimeter_mm(contour: np.ndarray) -> float:
    """Return the length of the closed `contour`."""
    return float(np.linalg.norm(contour - np.roll(contour, 1, axis=0), axis=1).sum())


def create_planes_around(points_lps: np.ndarray, slices: Grid, pixel_mm: float, margin_mm: float = 0) -> Grid:
    """Create a grid of square pixels that contains a set of points, in a scan's slice planes or their continuation.

    Args:
        points_lps: (N, 3), in LPS mm.
        slices: a grid with the slices along axis 0.
        pixel_mm: the in-plane spacing of the result.
        margin_mm: the margin around the points. Two more pixels are added in-plane.
    """
    scaling = create_affine(np.diag([1, *(pixel_mm / slices.spacing_mm[1:])]))
    grid = Grid(slices.shape, slices.index_to_lps @ scaling)
    index = transform_points(grid.lps_to_index, points_lps)
    margin = margin_mm / grid.spacing_mm + (0, 2, 2)
    return grid.get_subgrid(np.round(index.min(0) - margin), np.round(index.max(0) + margin) + 1)


def get_contour_planes(contours: Sequence[np.ndarray], scan: Grid) -> Grid:
    """Return the evenly spaced planes of `contours`: the grid `scan` itself, unless they lie off its slices."""
    positions = np.sort([transform_points(scan.lps_to_index, contour)[:, 0].mean() for contour in contours])
    tolerance, gaps = SAME_PLANE_MM / scan.spacing_mm[0], np.diff(positions)
    adjacent_gaps = gaps[(gaps > tolerance / 2) & (gaps < MAX_ADJACENT_SLICE_GAP)]
    step = float(adjacent_gaps[adjacent_gaps < 1.5 * adjacent_gaps.min()].mean()) if len(adjacent_gaps) else 1.0
    if abs(step - 1) <= tolerance and np.abs(positions - positions.round()).max() <= tolerance:
        return scan
    return Grid(scan.shape, scan.index_to_lps @ create_affine(np.diag([step, 1, 1]), (positions[0], 0, 0)))


def create_contour_grid(
    contours: Sequence[np.ndarray], scan: Grid, max_voxel_count: int = MAX_VOXEL_COUNT, planes: Grid | None = None
) -> Grid:
    """Create a grid around a structure, with pixels as fine as its size requires.

    Args:
        contours: the structure's closed planar contours.
        scan: the grid of the scan that they were drawn on.
        max_voxel_count: the pixels are enlarged to stay near this limit.
        planes: a grid whose slice planes replace those of `contours`.
    """
    radius_mm = 2 * sum(map(compute_area_mm2, contours)) / max(sum(map(compute_perimeter_mm, contours)), 1e-9)
    pixel_mm = float(np.clip(radius_mm / PIXELS_PER_RADIUS, *PIXEL_RANGE_MM))
    planes, points_lps = planes or get_contour_planes(contours, scan), np.concatenate(contours)
    excess_ratio = np.prod(create_planes_around(points_lps, planes, pixel_mm).shape, dtype=float) / max_voxel_count
    return create_planes_around(points_lps, planes, pixel_mm * max(excess_ratio, 1) ** 0.5)


def find_holes(contours: Sequence[np.ndarray], grid: Grid) -> np.ndarray:
    """Return whether each of `contours` lies inside an odd number of others in its plane of `grid`.

    Contours that only overlap, or that coincide, form no hole.
    """
    polygons_by_plane = defaultdict(list)
    for contour_index, contour in enumerate(contours):
        index = transform_points(grid.lps_to_index, contour)
        vertices = index[:, 1:]
        polygons_by_plane[round(index[:, 0].mean())].append(
            (contour_index, compute_area_mm2(contour), Path(vertices), vertices)
        )
    is_hole = np.zeros(len(contours), bool)
    for polygons in polygons_by_plane.values():
        for contour_index, area_mm2, _, vertices in polygons:
            samples = vertices[:: len(vertices) // 32 + 1]
            larger_paths = [path for _, other_area_mm2, path, _ in polygons if other_area_mm2 > 1.005 * area_mm2]
            is_hole[contour_index] = sum(path.contains_points(samples).mean() > 0.9 for path in larger_paths) % 2
    return is_hole


def _intersect_scanlines(contours: Sequence[np.ndarray], grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Intersect the edges of `contours` with the scanlines, which are numbered through all planes of `grid`.

    Returns:
        The contour index, the scanline index and the column coordinate of each intersection, sorted in that order.
    """
    polygons = [transform_points(grid.lps_to_index, contour) for contour in contours]
    plane_indices = np.array([round(polygon[:, 0].mean()) for polygon in polygons])
    edge_contour_indices = np.repeat(np.arange(len(contours)), [len(contour) for contour in contours])
    starts = np.concatenate([polygon[:, 1:] for polygon in polygons]) + 0.5
    ends = np.concatenate([np.roll(polygon[:, 1:], 1, axis=0) for polygon in polygons]) + 0.5
    start_y, end_y = SCANLINES_PER_PIXEL * starts[:, 0] - 0.5, SCANLINES_PER_PIXEL * ends[:, 0] - 0.5
    first_scanlines = np.ceil(np.minimum(start_y, end_y)).astype(int)
    counts = np.ceil(np.maximum(start_y, end_y)).astype(int) - first_scanlines
    edges = np.repeat(np.arange(len(counts)), counts)
    scanlines = first_scanlines[edges] + np.arange(len(edges)) - (counts.cumsum() - counts)[edges]
    x = starts[edges, 1] + (scanlines - start_y[edges]) / (end_y - start_y)[edges] * (ends - starts)[edges, 1]
    contour_indices = edge_contour_indices[edges]
    scanlines += plane_indices[contour_indices] * grid.shape[1] * SCANLINES_PER_PIXEL
    order = np.lexsort((x, scanlines, contour_indices))
    return contour_indices[order], scanlines[order], x[order]


def rasterize_contours(contours: Sequence[np.ndarray], grid: Grid) -> Volume:
    """Compute the partial-volume mask of `contours` without their holes, on a `grid` that has them in its planes.

    Several scanlines cross each row of pixels. Along a scanline, the coverage is exact.
    """
    contour_indices, scanlines, x = _intersect_scanlines(contours, grid)
    is_exit = (np.arange(len(x)) + find_holes(contours, grid)[contour_indices]) % 2
    signs = 1 - 2 * is_exit
    pixel_indices = scanlines // SCANLINES_PER_PIXEL * grid.shape[2] + x.astype(int)
    increments = np.zeros(np.prod(grid.shape), np.float32)
    for offset, weights in enumerate((1 - x % 1, x % 1)):
        np.add.at(increments, pixel_indices + offset, (signs * weights / SCANLINES_PER_PIXEL).astype(np.float32))
    mask = torch.from_numpy(increments).view(1, 1, *grid.shape).cumsum_(-1)
    return Volume(mask.mul_(mask > 1e-4).clamp_(max=1), grid)


def create_roi_mask(contours: Sequence[np.ndarray], scan: Grid, max_voxel_count: int = MAX_VOXEL_COUNT) -> Volume:
    """Rasterize a structure into a partial-volume mask, on a grid that is fitted to it.

    Args:
        contours: the structure's closed planar contours.
        scan: the grid of the scan that they were drawn on.
        max_voxel_count: the approximate limit on the size of the mask.
    """
    return rasterize_contours(contours, create_contour_grid(contours, scan, max_voxel_count))


def get_roi_masks(scan: Scan) -> dict[int, Volume]:
    """Return the cached coarse mask of each structure of `scan` that has closed contours, by ROI number."""

    def create_masks() -> dict[int, Volume]:
        return {
            structure.number: create_roi_mask(structure.contours, scan.grid, COARSE_VOXEL_COUNT)
            for structure in scan.structures
            if structure.contours
        }

    return scan.get_cached("roi_masks", create_masks)


def compute_partial_volume(contours: Sequence[np.ndarray], scan: Grid, grid: Grid) -> Tensor:
    """Compute a structure's partial-volume mask, (1, 1, *grid.shape), on a given grid.

    Args:
        contours: the structure's closed planar contours.
        scan: the grid of the scan that they were drawn on.
        grid: a grid in the slice planes of `scan` that contains them.
    """
    if get_contour_planes(contours, scan) is scan:
        return rasterize_contours(contours, grid).data
    return create_roi_mask(contours, scan).resample_to(grid, padding="zeros").data
