"""The couch match as the initial transform, and as the treated position."""

import numpy as np
import pytest

import ctreg
from ctreg.ops.affine import create_affine, transform_points
from dicom_files import compute_beam_dose
from dicom_outputs import RIGID_ONLY


def write_couch_match(directory, fixed_to_moving):
    """Write a text file for `--start`, whose matrix maps moving points to fixed points."""
    np.savetxt(directory / "couch.txt", np.linalg.inv(fixed_to_moving))
    return directory / "couch.txt"


def register_rigidly(dataset, **options):
    return ctreg.register(dataset.files["fixed"], dataset.files["moving"], **RIGID_ONLY, **options)


@pytest.fixture(scope="module")
def optimal_matrix(half_scale_dicom_dataset):
    """The rigid registration from fixed to moving points, without an initial transform."""
    return register_rigidly(half_scale_dicom_dataset).case_result.registration.linear_field.linear


def test_couch_match_is_kept_without_the_linear_stage(half_scale_dicom_dataset, optimal_matrix, tmp_path):
    initial_matrix = create_affine(shift=(4, -3, 5)) @ optimal_matrix
    result = register_rigidly(half_scale_dicom_dataset, start=write_couch_match(tmp_path, initial_matrix), linear=False)
    center_lps = half_scale_dicom_dataset.center_lps
    assert np.allclose(
        result.warp_points(center_lps, "moving"), transform_points(initial_matrix, center_lps), atol=0.01
    )


@pytest.mark.parametrize("error_mm", [(4, -3, 5), (0, 15, 20)])
def test_linear_stage_corrects_the_couch_match(half_scale_dicom_dataset, optimal_matrix, tmp_path, error_mm):
    initial_matrix = create_affine(shift=error_mm) @ optimal_matrix
    result = register_rigidly(half_scale_dicom_dataset, start=write_couch_match(tmp_path, initial_matrix), linear=True)
    center_lps = half_scale_dicom_dataset.center_lps
    assert np.allclose(result.warp_points(center_lps, "moving"), transform_points(optimal_matrix, center_lps), atol=1.5)


def test_identity_start_fails_for_scans_in_distant_frames(half_scale_dicom_dataset):
    assert register_rigidly(half_scale_dicom_dataset, start="headers").verdict == "fail"


def test_setup_error_is_unknown_without_a_couch_match(dicom_result):
    assert dicom_result.metrics["day"]["set_up_error"] is None
    assert "No couch match" in dicom_result.summary()


def test_setup_error_of_25_mm_is_measured_and_shifts_the_fraction_dose(
    register_with_shared_transform, thorax, dicom_result, tmp_path
):
    moving_to_fixed = np.linalg.inv(dicom_result.case_result.registration.linear_field.linear)
    error_mm = np.array([0, 15, 20])
    treated_matrix = np.linalg.inv(create_affine(shift=error_mm) @ moving_to_fixed)
    result = register_with_shared_transform(start=write_couch_match(tmp_path, treated_matrix))

    expected_gy = compute_beam_dose(transform_points(moving_to_fixed, thorax.moving.points.lps) + error_mm)
    actual_gy = result.case_result.fraction_analysis.mapped_dose.dose.sample_points(thorax.fixed.points.lps)[
        :, 0
    ].numpy()
    assert np.abs(actual_gy - expected_gy).mean() < 0.3
    assert result.metrics["day"]["couch_match"] == "given"
    assert result.metrics["day"]["set_up_error"]["shift_lps"] == pytest.approx(error_mm, abs=0.7)
    assert "Set-up error" in result.summary()
    ptv, reference_ptv = result.metrics["structures"][0], dicom_result.metrics["structures"][0]
    assert np.subtract(ptv["shift_lps"], reference_ptv["shift_lps"]) == pytest.approx(error_mm, abs=0.7)
    ptv_dose = ptv["dose"]["fixed"]
    assert abs(ptv_dose["after"]["mean"] / ptv_dose["before"]["mean"] - 1) > 0.15
