"""Registrations of two public DICOM archives. Each is one test, so that no second worker registers it again."""

import tarfile

import numpy as np
import pytest
import torch
from scipy import ndimage

import ctreg
import dicom_files
from ctreg.io.images import read_image, read_labels
from ctreg.io.points import read_points
from dicom_files import list_dciodvfy_errors, sample_dose, skip_without_program
from dicom_outputs import (
    OBJECT_NAMES,
    PROPAGATED_STRUCTURES_NAME,
    WARPED_DOSE_NAME,
    compute_dice,
    compute_rasterization_dice,
)
from helpers import DATA_DIRECTORY, needs_data

pytestmark = [pytest.mark.slow, needs_data, skip_without_program("dciodvfy")]

LUNG_CASE_DIRECTORY = DATA_DIRECTORY / "cases" / "thorax_a"

# The values of that case's label maps.
LEFT_LUNG_LABEL = 1
RIGHT_LUNG_LABEL = 2
TUMOR_LABEL = 3


def extract_archive(name, directory):
    with tarfile.open(DATA_DIRECTORY / "dicom" / f"{name}.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory / name


def compute_lung_and_tumor_dice(mask_directory):
    """Compare the masks in `mask_directory` with the reference labels, inside the field of view of the CBCT."""
    labels = read_labels(LUNG_CASE_DIRECTORY / "moving_labels.nii.gz").data
    fov_mask = read_labels(LUNG_CASE_DIRECTORY / "moving_view.nii.gz").data > 0
    left_lung, right_lung, tumor = (
        read_labels(mask_directory / f"{name}.nii.gz").data > 0 for name in ("Lung L", "Lung R", "GTV-1")
    )
    # The reference left lung has empty slices, where the duplicated contours of the structure set canceled out.
    expected_left = labels == LEFT_LUNG_LABEL
    expected_left |= torch.from_numpy(ndimage.binary_closing(expected_left, np.ones((1, 1, 9, 1, 1))))
    expected_lungs = expected_left | (labels == RIGHT_LUNG_LABEL)
    return (
        compute_dice((left_lung | right_lung) & ~tumor & fov_mask, expected_lungs & fov_mask),
        compute_dice(tumor & fov_mask, (labels == TUMOR_LABEL) & fov_mask),
    )


@skip_without_program("plastimatch")
def test_lung_archive_gives_accurate_and_valid_objects(tmp_path):
    archive, output_directory = extract_archive("lung", tmp_path), tmp_path / "out"
    cbct_image = read_image(LUNG_CASE_DIRECTORY / "moving.nii.gz")
    cbct = dicom_files.write_ct(archive / "cbct", cbct_image, PatientID="LUNG1-002")
    dose_path = archive / "rtdose.dcm"
    result = ctreg.register(archive / "ct", cbct, fixed_structures=archive / "rtstruct.dcm", fixed_dose=dose_path)
    result.save(output_directory)
    assert [error for name in OBJECT_NAMES for error in list_dciodvfy_errors(output_directory / name)] == []
    assert (output_directory / "report.html").stat().st_size < 15e6

    fixed_lps, moving_lps = (
        read_points(LUNG_CASE_DIRECTORY / f"{side}_points.txt").lps for side in ("fixed", "moving")
    )
    mapped_lps = dicom_files.map_through_registration(output_directory / "registration.dcm", fixed_lps)
    assert np.linalg.norm(mapped_lps - moving_lps, axis=1).mean() <= 0.9
    dose_errors_gy = sample_dose(output_directory / WARPED_DOSE_NAME, moving_lps) - sample_dose(dose_path, fixed_lps)
    assert np.abs(dose_errors_gy).mean() <= 0.5

    mask_directory = dicom_files.rasterize_with_plastimatch(
        output_directory / PROPAGATED_STRUCTURES_NAME, cbct, tmp_path
    )
    lung_dice, tumor_dice = compute_lung_and_tumor_dice(mask_directory)
    assert lung_dice >= 0.96
    assert tumor_dice >= 0.85
    for structure in result.case_result.onto_moving.structures:
        if structure.contours:
            assert compute_rasterization_dice(structure, result.case_result.case.moving.grid, mask_directory) >= 0.98


def test_pancreas_archive_improves_the_paired_stomach_and_gives_valid_objects(tmp_path):
    archive, output_directory = extract_archive("pancreas", tmp_path), tmp_path / "out"
    result = ctreg.register(
        archive / "ct",
        archive / "cbct",
        fixed_structures=archive / "ct_rtstruct.dcm",
        moving_structures=archive / "cbct_rtstruct.dcm",
        same_structures="Stomach_duo_planCT=Stomach_duo_CBCT",
    )
    result.save(output_directory)
    stomach = result.metrics["structures"][4]
    assert stomach["twin"] == "Stomach_duo_CBCT"
    assert stomach["dice"] > stomach["linear"]["dice"] + 0.1
    assert result.verdict == "warn"
    assert np.abs(result.metrics["rigid"]["shift_mm"]).max() < 20
    assert [list_dciodvfy_errors(path) for path in output_directory.glob("*.dcm")] == [[]] * 5
