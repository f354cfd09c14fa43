"""Structures that limit the registration to a region, or exclude one from it."""

import numpy as np
import pytest
import torch

import ctreg
import dicom_files
from ctreg.io.dicom.series import read_series
from dicom_outputs import RIGID_ONLY

CROP_RADIUS_MM = 70
SPHERE_SHIFT_MM = 6


@pytest.fixture(scope="module")
def measure_displacement_mm(dicom_dataset, tmp_path_factory):
    """A function that registers a CT to a copy in which only a sphere moved, and measures its center's displacement."""
    directory, center_lps = tmp_path_factory.mktemp("regions"), dicom_dataset.center_lps
    full_ct, _ = read_series(dicom_dataset.files["fixed"])
    ct = full_ct.crop(full_ct.grid.crop_to_points(center_lps + [[-CROP_RADIUS_MM], [CROP_RADIUS_MM]]))
    fixed = dicom_files.write_ct(directory / "ct", ct)
    contours = {name: dicom_dataset.contours_by_name[name] for name in ("PTV", "Shell")}
    structure_set = dicom_files.write_rtstruct(directory / "rtstruct.dcm", fixed, contours)
    distances_mm = torch.from_numpy(np.linalg.norm(dicom_files.get_voxel_positions(ct.grid) - center_lps, axis=-1))
    shifted_hu = ct.data.roll(round(SPHERE_SHIFT_MM / ct.grid.spacing_mm[0]), dims=2)

    def measure_displacement_mm(radius_mm, **options):
        moving_image = ct.with_data(torch.where(distances_mm < radius_mm, shifted_hu, ct.data))
        moving = dicom_files.write_ct(tmp_path_factory.mktemp("moving"), moving_image)
        result = ctreg.register(fixed, moving, fixed_structures=structure_set, **options)
        return np.linalg.norm(result.warp_points(center_lps, "moving") - center_lps)

    return measure_displacement_mm


def test_rigid_registration_follows_only_the_selected_region(measure_displacement_mm):
    assert measure_displacement_mm(40, **RIGID_ONLY) < 1
    assert measure_displacement_mm(40, region="PTV", **RIGID_ONLY) == pytest.approx(SPHERE_SHIFT_MM, abs=1)


@pytest.mark.slow
def test_deformation_ignores_an_excluded_region(measure_displacement_mm):
    assert measure_displacement_mm(28) > 3
    assert measure_displacement_mm(28, exclude="PTV, Shell") < 1
