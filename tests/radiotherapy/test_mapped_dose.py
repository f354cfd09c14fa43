"""Warping a dose, its bounds, and its DVH in a structure."""

import numpy as np
import pytest
import torch

from ctreg.data.dose import Dose
from ctreg.data.goals import Constraint
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import FieldsOfView, Transform, create_full_fov
from ctreg.geometry.volume import Volume
from ctreg.ops.affine import create_affine, create_affine_about_center
from ctreg.radiotherapy.dose_warping import warp_dose
from ctreg.radiotherapy.dvh import DoseVolumeHistogram
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.rasterization import create_roi_mask
from dicom_files import FFS, compute_beam_dose, create_slice_grid, create_sphere_contours, get_voxel_positions

CENTER_LPS = np.array([30, 0, 60])
BOX = Grid.from_center((100, 100, 100), 1, CENTER_LPS)
CT_GRID = create_slice_grid(BOX, spacing_mm=(2, 2, 2))
DOSE_GRID = create_slice_grid(BOX, spacing_mm=(5, 4, 3))
SPHERE_MASK = create_roi_mask(create_sphere_contours(CT_GRID, CENTER_LPS, 15), CT_GRID)


def create_ramp(grid, offset_gy):
    """Return a dose that rises by 1 Gy/mm to the patient's left."""
    return Volume(torch.from_numpy(get_voxel_positions(grid)[..., 0] + offset_gy).float()[None, None], grid)


def create_affine_transform(matrix, uncertainty_mm=2.0):
    grid = CT_GRID.to_canonical_isotropic(8)
    forward, inverse = (Field.from_linear(linear, grid, torch.empty(1)) for linear in (matrix, np.linalg.inv(matrix)))
    fields_of_view = FieldsOfView(create_full_fov(CT_GRID), create_full_fov(CT_GRID))
    uncertainty = Volume(torch.full_like(forward.deformation[:, :1], uncertainty_mm), grid)
    return Transform(forward, inverse, forward, inverse, fields_of_view).with_uncertainty(uncertainty)


def test_translated_dose_keeps_its_values_on_the_target_axes():
    planned = Volume(torch.from_numpy(compute_beam_dose(get_voxel_positions(DOSE_GRID))).float()[None, None], DOSE_GRID)
    transform = create_affine_transform(create_affine(shift=(7, -3.3, 11)))
    warped = warp_dose(Dose(planned), transform.forward, transform.inverse, create_slice_grid(CT_GRID, FFS)).volume
    translated_grid = DOSE_GRID.apply_affine(transform.forward.linear)
    assert torch.allclose(warped.resample_to(translated_grid, antialias=False).data, planned.data, atol=2e-3)


def test_dvh_of_a_ramp_in_a_sphere_is_analytic():
    mask = create_roi_mask(create_sphere_contours(CT_GRID, CENTER_LPS, 20), CT_GRID)
    statistics = MappedDose(create_ramp(DOSE_GRID, 0)).sample_structure(mask).summarize(60)
    assert statistics.mean == pytest.approx(30, abs=0.05)
    assert statistics.d95 == pytest.approx(30 - 0.729 * 20, abs=0.5)
    assert [statistics.dvh[index] for index in (0, 100, 200)] == pytest.approx([1, 0.5, 0], abs=0.03)


def test_displaced_structure_gets_the_dose_at_its_position_with_the_range_of_its_uncertainty():
    ramp = create_ramp(CT_GRID, 20)
    mapped = MappedDose.from_transform(create_affine_transform(create_affine(shift=(7, -3, 2))), ramp, ramp)
    statistics = mapped.sample_structure(SPHERE_MASK).summarize(100)
    assert statistics.mean == pytest.approx(57, abs=0.05)
    assert statistics.ranges.mean == pytest.approx([55, 59], abs=0.1)
    assert statistics.ranges.d95 == pytest.approx([statistics.d95 - 2, statistics.d95 + 2], abs=0.1)


def test_dvh_volumes_are_scaled_by_the_jacobian():
    ramp = create_ramp(CT_GRID, 20)
    expansion = create_affine_transform(create_affine_about_center(CENTER_LPS, 1.2 * np.eye(3)))
    expanded = MappedDose.from_transform(expansion, ramp, ramp).sample_structure(SPHERE_MASK)
    planned = MappedDose(ramp).sample_structure(SPHERE_MASK)
    assert expanded.dvh.volume_ml == pytest.approx(1.2**3 * planned.dvh.volume_ml, rel=1e-3)


@pytest.mark.parametrize(
    ("metric", "amount", "unit", "expected"),
    [
        ("D", 95, "%", 5),
        ("D", 2, "ml", 80),
        ("DC", 1, "ml", 10),
        ("max", 0, "%", 99.7),
        ("min", 0, "%", 0.3),
        ("CV", 30, "ml", 3),
        ("V", 30, "%", 70),
        ("V", 30, "ml", 7),
        ("V", 101, "ml", 0),
        ("mean", 0, "ml", 50),
    ],
)
def test_dvh_metrics_of_uniformly_distributed_doses(metric, amount, unit, expected):
    histogram = DoseVolumeHistogram.from_voxels(torch.linspace(0, 100, 10_000), torch.full((10_000,), 0.001))
    assert histogram.compute_metric(Constraint(metric, amount, unit)) == pytest.approx(expected, abs=0.05)
