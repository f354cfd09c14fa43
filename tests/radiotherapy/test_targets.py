"""Selecting targets, their PTVs, and their erosion."""

import numpy as np
import pytest
import torch

from ctreg.data.dose import Dose
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.radiotherapy.erosion import Erosion
from ctreg.radiotherapy.rasterization import create_roi_mask
from ctreg.radiotherapy.targets import WeightedPoints, find_enclosing_ptv, get_target_kind, select_targets
from dicom_files import compute_beam_dose, create_slice_grid, create_sphere_contours, get_voxel_positions

CENTER_LPS = np.array([30, 0, 60])
GRID = create_slice_grid(Grid.from_center((100, 100, 100), 1, CENTER_LPS), spacing_mm=(2, 2, 2))


def create_volume(values):
    return Volume(torch.from_numpy(values).float()[None, None], GRID)


def create_sphere(radius_mm, offset_mm=0):
    return create_sphere_contours(GRID, CENTER_LPS + (offset_mm, 0, 0), radius_mm)


def create_sphere_mask(radius_mm, offset_mm=0):
    return create_roi_mask(create_sphere(radius_mm, offset_mm), GRID)


@pytest.mark.parametrize(
    ("name", "interpreted_type", "expected"),
    [
        ("GTV-1", "ORGAN", "clinical"),
        ("iGTV", "", "clinical"),
        ("Boost", "PTV", "planning"),
        ("Lungs-GTV", "ORGAN", None),
        ("1 ptv", "", "planning"),
    ],
)
def test_target_kind_follows_from_type_or_name(name, interpreted_type, expected):
    assert get_target_kind(Structure(1, name, [np.zeros((3, 3))], interpreted_type=interpreted_type)) == expected


def test_targets_include_ptvs_without_a_clinical_target_and_probable_tumors():
    spheres = [
        ("CTV", 5, 0),
        ("PTV", 8, 0),
        ("PTV node", 4, 18),
        ("Tumor", 3, 0),
        ("Lesion 2", 4, -18),
        ("Ring_PTV", 4, -18),
        ("Lungs-GTV", 48, 0),
    ]
    structures = [
        Structure(number, name, create_sphere(radius_mm, offset_mm))
        for number, (name, radius_mm, offset_mm) in enumerate(spheres)
    ]
    dose = Dose(create_volume(compute_beam_dose(get_voxel_positions(GRID))))
    ct = Scan(create_volume(np.zeros(GRID.shape)), structures=structures, dose=dose)
    assert [target.name for target in select_targets(ct)] == ["CTV", "PTV node", "Tumor", "Lesion 2"]


def test_ptv_of_a_target_is_the_smallest_that_encloses_it():
    target = WeightedPoints.from_mask(create_sphere_mask(15))
    assert find_enclosing_ptv(target, [create_sphere_mask(35), create_sphere_mask(21), create_sphere_mask(16, 15)]) == 1
    assert find_enclosing_ptv(target, []) is None


def test_ratio_outside_an_offset_sphere_is_analytic():
    target = WeightedPoints.from_mask(create_sphere_mask(15))
    assert target.compute_ratio_outside(create_sphere_mask(15, 15)) == pytest.approx(11 / 16, abs=0.02)


@pytest.mark.parametrize("radius_mm", [2.5, 4, 12])
@pytest.mark.parametrize(
    ("contrast_ratio", "offset_mm", "min_ratio", "max_ratio"),
    [(0, 0, 0.9, 1), (0.8, 2, 0, 0.1)],
    ids=["vanished", "misregistered"],
)
def test_only_a_vanished_nodule_is_eroded(radius_mm, contrast_ratio, offset_mm, min_ratio, max_ratio):
    def create_lung(contrast_ratio, offset_mm):
        distance_mm = np.linalg.norm(get_voxel_positions(GRID) - CENTER_LPS - (offset_mm, 0, 0), axis=-1)
        noise_hu = np.random.default_rng(offset_mm).normal(0, 40, GRID.shape)
        nodule = ((radius_mm - distance_mm) / 2 + 0.5).clip(0, 1)
        return create_volume(-820 + noise_hu + contrast_ratio * 850 * nodule)

    erosion = Erosion.from_scans(create_lung(1, 0), create_lung(contrast_ratio, offset_mm).data)
    assert min_ratio <= erosion.measure_ratio(WeightedPoints.from_mask(create_sphere_mask(radius_mm + 5))) <= max_ratio
