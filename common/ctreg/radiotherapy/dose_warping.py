"""Warping a dose into another scan's frame by direct dose mapping."""

from dataclasses import replace
from itertools import product

import numpy as np

from ctreg.data.dose import Dose
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.ops.affine import create_affine, transform_points
from ctreg.transforms.warping import warp_image

MAX_SPACING_MM = 2.5
BOUNDING_SAMPLES_PER_AXIS = 24


def _map_grid_samples(grid: Grid, field: Field) -> np.ndarray:
    """Map enough points of `grid` through `field` to bound all of its mapped voxel centers."""
    index = np.array(list(product(*(np.linspace(0, size - 1, BOUNDING_SAMPLES_PER_AXIS) for size in grid.shape))))
    return field.map_points(transform_points(grid.index_to_lps, index))


def _create_origin_voxel(dose_grid: Grid, source_to_target: np.ndarray, target: Grid) -> Grid:
    """Create a one-voxel grid at the mapped origin of `dose_grid`, along the axes of `target`.

    Its spacing divides that of the dose, so that warping through the identity leaves the interpolated dose unchanged.
    """
    axes = target.steps_mm / target.spacing_mm
    spacing_mm = dose_grid.spacing_mm[dose_grid.apply_affine(source_to_target).find_nearest_axes(axes)]
    spacing_mm = spacing_mm / np.ceil(spacing_mm / MAX_SPACING_MM - 1e-3)
    return Grid((1, 1, 1), create_affine(axes * spacing_mm, (source_to_target @ dose_grid.index_to_lps)[:3, 3]))


def create_warped_dose_grid(dose_grid: Grid, source_to_target: Field, target: Grid) -> Grid:
    """Create the grid that contains a whole warped dose, with a spacing of at most `MAX_SPACING_MM`.

    Args:
        dose_grid: the grid of the dose, in the source scan's frame.
        source_to_target: maps points of the source scan to the target scan.
        target: the grid of the target scan, whose axes the result has.
    """
    origin_voxel = _create_origin_voxel(dose_grid, source_to_target.linear, target)
    return origin_voxel.extend_to_points(_map_grid_samples(dose_grid, source_to_target))


def warp_dose(dose: Dose, source_to_target: Field, target_to_source: Field, target: Grid) -> Dose:
    """Warp a whole dose into another scan's frame. Each point keeps its value: no energy transfer, no recalculation.

    Args:
        dose: a dose in the source scan's frame.
        source_to_target: maps points of the source scan to the target scan.
        target_to_source: its inverse.
        target: the grid of the target scan.

    Returns:
        The dose on the CPU, on the grid of `create_warped_dose_grid`.
    """
    grid = create_warped_dose_grid(dose.volume.grid, source_to_target, target)
    return replace(dose, volume=warp_image(target_to_source.resample_to(grid), dose.volume, fill_value=0.0).to("cpu"))
