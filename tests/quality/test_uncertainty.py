"""The 95 % error bound: its coverage, and how it reaches points, structures and derived results."""

import csv

import numpy as np
import pytest

import ctreg
from ctreg.io.images import read_image


@pytest.fixture(scope="module")
def output_directory(thorax_result, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uncertainty")
    thorax_result.save(directory)
    return directory


@pytest.fixture(scope="module")
def written_uncertainty(output_directory):
    return read_image(output_directory / "uncertainty.nii.gz")


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def sample_uncertainty(result, points_lps):
    return result.transform.uncertainty_mm[0].sample_points(points_lps)


def test_bound_covers_the_landmark_errors_and_is_tight(thorax, thorax_result, written_uncertainty):
    fixed_lps, moving_lps = thorax.fixed.points.lps, thorax.moving.points.lps
    errors_mm = np.linalg.norm(thorax_result.warp_points(fixed_lps, "moving") - moving_lps, axis=1)
    bounds_mm = written_uncertainty.sample_points(fixed_lps)[:, 0].numpy()
    assert written_uncertainty.grid.is_close(thorax.fixed.grid)
    assert np.mean(errors_mm <= bounds_mm) >= 0.92
    assert np.median(bounds_mm) <= 4 * np.median(errors_mm)
    assert np.median(bounds_mm[errors_mm > np.percentile(errors_mm, 90)]) > 1.3 * np.median(bounds_mm)


def test_bound_is_larger_outside_the_fov_and_in_homogeneous_tissue(thorax, thorax_result):
    bounds_mm, hu = thorax_result.uncertainty()[0].as_tensor().permute(2, 1, 0), thorax.fixed.image.data[0, 0]
    is_in_fov = thorax_result.transform.compute_common_fov(thorax.fixed.grid)[0, 0] > 0.5
    is_lung, is_soft_tissue, is_bone = (hu > -900) & (hu < -700), (hu > 20) & (hu < 130), hu > 300
    assert bounds_mm[is_lung & ~is_in_fov].median() > 3 * bounds_mm[is_lung & is_in_fov].median()
    assert bounds_mm[is_soft_tissue & is_in_fov].median() > 1.3 * bounds_mm[is_bone & is_in_fov].median()


def test_each_propagated_point_is_written_with_its_bound(thorax, output_directory, written_uncertainty):
    point_rows = read_csv_rows(output_directory / "fixed_points_on_moving.csv")
    uncertainty_rows = read_csv_rows(output_directory / "uncertainty_of_fixed_points.csv")
    expected_mm = written_uncertainty.sample_points(thorax.fixed.points.lps)[:, 0].numpy()
    assert [row["x"] for row in point_rows] == [row["x"] for row in uncertainty_rows]
    assert "radius_mm" not in point_rows[0]
    assert np.median(np.abs([float(row["radius_mm"]) for row in uncertainty_rows] - expected_mm)) < 0.05


def test_bound_is_preserved_by_loading_and_inversion_and_adds_in_quadrature(thorax, thorax_result, output_directory):
    fixed_lps, moving_lps = thorax.fixed.points.lps, thorax.moving.points.lps
    loaded = ctreg.Result.load(output_directory)
    inverse = loaded.inverse()
    original_mm = sample_uncertainty(thorax_result, fixed_lps)
    for bounds_mm, expected_ratio in (
        (sample_uncertainty(loaded, fixed_lps), 1),
        (sample_uncertainty(inverse, moving_lps), 1),
        (sample_uncertainty(loaded.compose(inverse), fixed_lps), 2**0.5),
    ):
        assert (bounds_mm / original_mm).median() == pytest.approx(expected_ratio, rel=0.07)


def test_inter_patient_result_has_no_uncertainty(abdomen_result):
    with pytest.raises(ctreg.InputError, match="two patients"):
        abdomen_result.uncertainty()
    assert not any("uncertainty_mm" in row for row in abdomen_result.metrics["structures"])


def test_surface_uncertainty_is_sampled_on_the_contours(dicom_dataset, dicom_result):
    statistics = dicom_result.metrics["structures"][0]["uncertainty_mm"]
    bounds_mm = sample_uncertainty(dicom_result, np.concatenate(dicom_dataset.contours_by_name["PTV"]))
    assert statistics["mean"] == pytest.approx(float(bounds_mm.mean()), rel=0.15)
    assert statistics["p95"] > statistics["mean"]
