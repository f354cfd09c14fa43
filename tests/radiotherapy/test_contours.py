"""Rasterizing contours, and propagating them onto another scan's slices."""

import numpy as np
import pytest
import torch
from matplotlib.path import Path

from ctreg.data.structures import Structure
from ctreg.geometry.contours import compute_area_mm2
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.inverse import invert_field
from ctreg.ops.affine import create_affine, transform_points
from ctreg.radiotherapy.contour_propagation import propagate_structure
from ctreg.radiotherapy.rasterization import create_roi_mask
from dicom_files import FFS, create_circle, create_slice_grid, create_sphere_contours
from helpers import create_random_field, for_each_seed

BOX = Grid.from_center((200, 200, 123), 1, (0, 0, 0))
CT_GRID = create_slice_grid(BOX, spacing_mm=(3, 1, 1))
THICK_SLICE_GRID = create_slice_grid(BOX, spacing_mm=(10, 1, 1))
FEET_FIRST_GRID = create_slice_grid(BOX, FFS, (2, 1, 1))


def propagate_contours(contours, shift_mm=(0, 0, 0), target=CT_GRID):
    forward, inverse = (
        Field.from_linear(create_affine(shift=shift), BOX.to_canonical_isotropic(16), torch.empty(1))
        for shift in (shift_mm, np.negative(shift_mm))
    )
    return propagate_structure(Structure(1, "ROI", contours), CT_GRID, forward, inverse, target).contours


def compute_volume_mm3(contours):
    """Correct for holes only if they are joined to their outer contour."""
    return sum(map(compute_area_mm2, contours)) * CT_GRID.spacing_mm[0]


def is_inside(contours, point_lps):
    coplanar = [contour for contour in contours if abs(contour[0, 2] - point_lps[2]) < 0.1]
    return sum(Path(contour[:, :2]).contains_point(point_lps[:2]) for contour in coplanar) % 2 == 1


@pytest.mark.parametrize(
    "contours",
    [
        create_sphere_contours(CT_GRID, (3.3, -7.1, 1), 50),
        create_sphere_contours(CT_GRID, (3.3, -7.1, 1), 4),
        [create_circle((1.2, 0.3, 0), 0.3)],
        [create_circle((1.2, 0.3, 0), 2, 3)],
        [np.array([(0, 0, z), (60, 0, z), (60, 0.7, z), (0, 0.7, z)], float) for z in (0, 3)],
        [create_circle((x, x / 2, z), 1) for x in (-80, 5, 80) for z in (-60, 60)],
    ],
    ids=["large", "small", "tiny", "triangle", "sliver", "scattered"],
)
def test_identity_propagation_preserves_the_volume(contours):
    assert compute_volume_mm3(propagate_contours(contours)) == pytest.approx(compute_volume_mm3(contours), rel=0.01)


@pytest.mark.parametrize("radius_mm", [12, 0.4])
def test_holes_and_islands_of_any_size_are_propagated(radius_mm):
    contours = [create_circle((0, 0, 0), 40), create_circle((5, 0, 0), radius_mm), create_circle((70, 0, 0), radius_mm)]
    propagated = propagate_contours(contours, (2.5, 0, 4), FEET_FIRST_GRID)
    z = propagated[0][0, 2]
    assert [is_inside(propagated, (x + 2.5, 0.01, z)) for x in (-30, 5, 55, 70)] == [True, False, False, True]
    area_mm2 = sum(compute_area_mm2(contour) for contour in propagated if contour[0, 2] == z)
    assert area_mm2 == pytest.approx(compute_area_mm2(contours[0]), rel=0.005)


def test_structure_between_thick_slices_is_assigned_to_the_nearest():
    (contour,) = propagate_contours([create_circle((0, 0, 0), 20)], (0, 0, 4), THICK_SLICE_GRID)
    assert contour[0, 2] == pytest.approx(0)
    assert compute_area_mm2(contour) == pytest.approx(np.pi * 400, rel=0.01)


def test_overlapping_contours_form_their_union():
    (contour,) = propagate_contours([create_circle((0, 0, 0), 20), create_circle((20, 0, 0), 20)])
    assert is_inside([contour], (10, 0, 0))
    assert compute_area_mm2(contour) == pytest.approx(400 * (4 * np.pi / 3 + 3**0.5 / 2), rel=0.005)


def test_small_contours_that_merge_into_one_thick_slice_form_no_hole():
    tip = [create_circle((0, 0, 0), 40), create_circle((0, 0, 3), 2)]
    (contour,) = propagate_contours(tip, target=THICK_SLICE_GRID)
    assert is_inside([contour], (0.1, 0.1, 0))
    rod = [create_circle((80, 0, 0), 30), *(create_circle((0.1 * z, 0, z), 0.8) for z in (-3, 0, 3))]
    assert len(propagate_contours(rod, target=THICK_SLICE_GRID)) == 2


def test_contours_between_the_slices_do_not_cancel():
    contours = [create_circle((0, 0, z), 10) for z in np.arange(-12, 13, 1.5)]
    assert compute_volume_mm3(propagate_contours(contours)) == pytest.approx(compute_volume_mm3(contours) / 2, rel=0.07)


@for_each_seed
def test_roi_mask_has_the_area_of_its_polygon(seed):
    rng = np.random.default_rng(seed)
    contour = create_circle((0, 0, 0), 1, 40) * rng.uniform(15, 30, (40, 1)) + (*rng.uniform(-9, 9, 2), 0)
    mask = create_roi_mask([contour], CT_GRID)
    area_mm2 = float(mask.data.sum()) * mask.grid.spacing_mm[1:].prod()
    assert area_mm2 == pytest.approx(compute_area_mm2(contour), rel=1e-3)


@for_each_seed
def test_propagated_contours_lie_on_the_deformed_surface_in_the_target_slices(seed):
    forward = create_random_field(np.random.default_rng(seed), BOX.to_canonical_isotropic(6))
    inverse = invert_field(forward)
    sphere = Structure(1, "ROI", create_sphere_contours(CT_GRID, (0, 0, 0), 30))
    vertices_lps = np.concatenate(propagate_structure(sphere, CT_GRID, forward, inverse, FEET_FIRST_GRID).contours)
    slice_positions = transform_points(FEET_FIRST_GRID.lps_to_index, vertices_lps)[:, 0]
    errors_mm = np.abs(np.linalg.norm(inverse.map_points(vertices_lps), axis=1) - 30)
    assert np.allclose(slice_positions, slice_positions.round())
    assert errors_mm.mean() < 0.6
    assert errors_mm.max() < 2.2
