"""Contours that are duplicated, overlap, or do not lie on evenly spaced slices."""

import numpy as np
import pydicom
import pytest
import torch

from ctreg.geometry.contours import compute_area_mm2
from ctreg.geometry.field import Field
from ctreg.io.dicom.objects import SeriesStamp, write_object
from ctreg.io.dicom.series import read_series
from ctreg.io.dicom.structures import create_structure_set, read_structures
from ctreg.radiotherapy.contour_propagation import propagate_structure
from ctreg.radiotherapy.rasterization import create_roi_mask
from dicom_files import create_circle, get_voxel_positions, write_rtstruct
from ramp_series import BOUNDING_GRID, EVEN_POSITIONS_MM, MIXED_POSITIONS_MM, write_and_read_slices

DISC_AREA_MM2 = compute_area_mm2(create_circle((0, 0, 0), 10))
LENS_AREA_RATIO = 2 / 3 - 3**0.5 / (2 * np.pi)
"""The overlap of two discs whose centers are one radius apart, as a ratio of the area of one."""


def create_discs(z_positions_mm, x_mm=0):
    return [create_circle((x_mm, 0, z_mm), 10) for z_mm in z_positions_mm]


def write_and_read_structure(directory, slice_positions_mm, contours, contour_type="CLOSED_PLANAR"):
    """Return the structure that ctreg reads from `contours`, and the series that they are drawn on."""
    _, series = write_and_read_slices(directory / "ct", slice_positions_mm)
    path = write_rtstruct(directory / "s.dcm", directory / "ct", {"a": contours})
    dataset = pydicom.dcmread(path)
    for item in dataset.ROIContourSequence[0].ContourSequence:
        item.ContourGeometricType = contour_type
    dataset.save_as(path)
    return read_structures(path, series)[0], series


def measure_volume_and_centroid(structure, series):
    """Return the volume of `structure` in mm³, and the z of its centroid in mm."""
    mask = create_roi_mask(structure.contours, series.grid)
    centroid_z_mm = np.average(get_voxel_positions(mask.grid)[:, 0, 0, 2], weights=mask.data[0, 0].sum((1, 2)))
    return float(mask.data.sum()) * mask.grid.spacing_mm.prod(), centroid_z_mm


def propagate_by_identity(structure, series):
    identity = Field.from_linear(np.eye(4), series.grid, torch.empty(1))
    return propagate_structure(structure, series.grid, identity, identity, series.grid)


@pytest.mark.parametrize(
    ("slice_positions_mm", "contours", "lower_mm", "upper_mm"),
    [
        (EVEN_POSITIONS_MM, create_discs([-9, -6, -3, 1, 3, 6, 9]), -10.5, 10.5),
        (EVEN_POSITIONS_MM, create_discs([-3, 1, 3]), -4.5, 4.5),
        (EVEN_POSITIONS_MM, [*create_discs(range(-9, 10, 3)), create_circle((0, 0, 1.4), 9.5)], -10.5, 10.5),
        (EVEN_POSITIONS_MM, create_discs(range(-8, 11, 3)), -9.5, 11.5),
        (EVEN_POSITIONS_MM, create_discs(range(-9, 10)), -9.5, 9.5),
        (EVEN_POSITIONS_MM, create_discs(range(-10, 11, 2)), -11, 11),
        (EVEN_POSITIONS_MM, create_discs(np.arange(-10, 11, 2.5)), -11.25, 11.25),
        (EVEN_POSITIONS_MM, create_discs([-12, -9, -6, -3, *range(7)]), -13.5, 6.5),
        (EVEN_POSITIONS_MM, [*create_discs([0, 3]), np.zeros((0, 3)), np.ones((2, 3))], -1.5, 4.5),
        (MIXED_POSITIONS_MM, create_discs([-6, -3, 0]), -7.5, 1.5),
        (MIXED_POSITIONS_MM, create_discs([18, 24]), 15, 27),
        (MIXED_POSITIONS_MM, create_discs([24]), 21, 27),
        (MIXED_POSITIONS_MM, create_discs([6, 9, 12, 18]), 4.5, 21),
        (MIXED_POSITIONS_MM, create_discs(MIXED_POSITIONS_MM[1:-1]), -33, 33),
    ],
)
def test_each_contour_fills_its_slab(tmp_path, slice_positions_mm, contours, lower_mm, upper_mm):
    structure, series = write_and_read_structure(tmp_path, slice_positions_mm, contours, "INTERPOLATED_PLANAR")
    volume_mm3, centroid_z_mm = measure_volume_and_centroid(structure, series)
    assert volume_mm3 == pytest.approx(DISC_AREA_MM2 * (upper_mm - lower_mm), rel=0.005)
    assert centroid_z_mm == pytest.approx((lower_mm + upper_mm) / 2, abs=0.05)
    assert not structure.open_contours


def test_small_off_plane_contours_do_not_change_the_other_slabs(tmp_path):
    island, hole = create_circle((20, 0, 1), 2), create_circle((0, 0, 4), 5)
    contours = [*create_discs(range(-9, 10, 3)), island, hole]
    volume_mm3, _ = measure_volume_and_centroid(*write_and_read_structure(tmp_path, EVEN_POSITIONS_MM, contours))
    assert volume_mm3 == pytest.approx(DISC_AREA_MM2 * 3 * (7 + 0.04 - 0.25), rel=0.005)


def test_duplicated_contour_is_read_once(ct_directory, tmp_path):
    outer, hole = (create_circle(BOUNDING_GRID.center_lps, radius_mm) for radius_mm in (9, 8.5))
    path = write_rtstruct(tmp_path / "s.dcm", ct_directory, {"a": [outer, hole, np.roll(outer, 5, axis=0) + 0.01]})
    assert np.allclose(read_structures(path, read_series(ct_directory)[1])[0].contours, [outer, hole], atol=1e-3)


@pytest.mark.parametrize(
    ("circles", "contour_type", "expected_area_ratio"),
    [
        ([(-5, 10), (5, 10)], "CLOSED_PLANAR", 2 - LENS_AREA_RATIO),
        ([(-5, 10), (5, 10)], "CLOSEDPLANAR_XOR", 2 - 2 * LENS_AREA_RATIO),
        ([(0, 10), (0, 5)], "CLOSEDPLANAR_XOR", 0.75),
        ([(0, 10), (0, 8), (0, 5)], "CLOSEDPLANAR_XOR", 1 - 0.64 + 0.25),
        ([(-15, 10), (15, 10)], "CLOSEDPLANAR_XOR", 2),
    ],
)
def test_overlapping_contours_combine_by_union_or_xor(tmp_path, circles, contour_type, expected_area_ratio):
    contours = [create_circle((x_mm, 0, 0), radius_mm) for x_mm, radius_mm in circles]
    structure, series = write_and_read_structure(tmp_path, EVEN_POSITIONS_MM, contours, contour_type)
    expected_area_mm2 = DISC_AREA_MM2 * expected_area_ratio
    assert measure_volume_and_centroid(structure, series)[0] == pytest.approx(3 * expected_area_mm2, rel=0.01)
    propagated_area_mm2 = sum(map(compute_area_mm2, propagate_by_identity(structure, series).contours))
    assert propagated_area_mm2 == pytest.approx(expected_area_mm2, rel=0.015)


def test_contours_are_written_on_the_planes_of_unevenly_spaced_slices(tmp_path):
    positions_mm = [*np.arange(-30, -5, 5) + 0.04, *range(-6, 10, 3), *range(13, 35, 5)]
    structure, series = write_and_read_structure(tmp_path, positions_mm, create_discs(positions_mm[2:-2]))
    stamp = SeriesStamp.from_header(series.first_header)
    dataset = create_structure_set([propagate_by_identity(structure, series)], series, "copy", "CO", stamp)
    write_object(tmp_path / "out.dcm", dataset)
    z_by_uid = {header.SOPInstanceUID: header.ImagePositionPatient[2] for header in series.headers}
    items = pydicom.dcmread(tmp_path / "out.dcm").ROIContourSequence[0].ContourSequence
    slice_z_mm = [z_by_uid[image.ReferencedSOPInstanceUID] for item in items for image in item.ContourImageSequence]
    assert np.allclose(slice_z_mm, positions_mm[2:-2])
    for item, z_mm in zip(items, slice_z_mm, strict=True):
        assert np.allclose(item.ContourData[2::3], z_mm, atol=0.001)
