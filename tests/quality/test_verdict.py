"""The verdict of both bundles' quality checks on correct and on incorrect registrations."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.datasets import find_files_by_role
from ctreg.io.images import read_image
from ctreg.ops.affine import create_affine
from ctreg.quality.intra_patient import IntraPatientCheck
from ctreg.quality.surface_uncertainty import get_surface_uncertainties
from ctreg.registration.steps import Step, StepKind
from ctreg.simulation.phantom import create_phantom
from dicom_files import get_voxel_positions
from helpers import (
    ABDOMEN,
    DATA_DIRECTORY,
    THORAX,
    build_registrar,
    create_case_from_volumes,
    needs_data,
    read_case_files,
    replace_scans,
)

get_registrar = cache(build_registrar)


def compute_verdict(case, bundle=THORAX, **settings):
    registrar = get_registrar(bundle, **settings)
    return registrar.quality_check(registrar.pipeline(case))


def mirror_volume(volume, lps_axis=0):
    return volume.with_data(volume.data.flip(2 + volume.grid.find_nearest_axes(np.eye(3))[lps_axis]))


def shift_volume(volume, shift_mm):
    return Volume(volume.data, volume.grid.apply_affine(create_affine(shift=shift_mm)))


def create_sphere_mask(grid, center_lps, radius_mm):
    return torch.from_numpy(np.linalg.norm(get_voxel_positions(grid) - center_lps, axis=-1) < radius_mm)[None, None]


@pytest.fixture(scope="module")
def self_registration(half_scale_phantom):
    """The registration of a CT with two spherical labels to itself."""
    ct, points_lps = half_scale_phantom.fixed.image, half_scale_phantom.fixed.points.lps
    labels = create_sphere_mask(ct.grid, points_lps[0], 8).short()
    labels[create_sphere_mask(ct.grid, points_lps.mean(0), 8)] = 2
    return get_registrar(THORAX).pipeline(create_case_from_volumes(ct, ct, ct.with_data(labels)))


def test_scan_registered_to_itself_passes(self_registration):
    assert get_registrar(THORAX).quality_check(self_registration).status == "pass"


def test_phantom_registrations_pass(thorax_result, abdomen_result, dicom_result):
    assert [result.verdict for result in (thorax_result, abdomen_result, dicom_result)] == ["pass"] * 3
    assert "on the registration and not on the patient" in thorax_result.summary()


def test_verdict_records_and_reports_the_configured_limits(self_registration):
    verdict = IntraPatientCheck(max_surface_uncertainty_mm=0.1, warn_above=-1)(self_registration)
    assert (verdict.max_surface_uncertainty_mm, verdict.mismatch_warning_level) == (0.1, -1)
    assert "above the limit of -1" in verdict.warnings[0]
    assert re.search(r"above the limit of 0.1 mm for label \d \([\d.]+ mm\); label \d", verdict.warnings[1])


def test_mismatch_score_above_the_failure_level_fails(self_registration):
    assert "not show the same anatomy" in IntraPatientCheck(fail_above=-1)(self_registration).failures[0]


def test_surface_uncertainties_are_computed_once(self_registration):
    fixed_surfaces, moving_surfaces = get_surface_uncertainties(self_registration)
    assert list(fixed_surfaces) == [("label 1", 1), ("label 2", 2)] and not moving_surfaces
    assert get_surface_uncertainties(self_registration)[0] is fixed_surfaces


@pytest.mark.slow
def test_mass_in_one_scan_is_located_and_its_label_gets_a_warning(thorax):
    center_lps, ct = thorax.fixed.points.lps[0], thorax.fixed.image
    is_mass = create_sphere_mask(ct.grid, center_lps, 22)
    ct_with_mass, labels = ct.with_data(ct.data.masked_fill(is_mass, 900)), ct.with_data(7 * is_mass.short())
    verdict = compute_verdict(replace_scans(thorax, fixed=ct_with_mass, fixed_labels=labels))
    assert verdict.status == "warn" and "--steer" in verdict.warnings[0]
    assert re.match(
        r"The mean surface uncertainty of label 7 is [\d.]+ mm, above the limit of 6 mm", verdict.warnings[0]
    )
    assert min(np.linalg.norm(region.center_lps - center_lps) for region in verdict.uncertain.records) < 12
    assert np.linalg.norm(verdict.unmatched.records[0].center_lps - center_lps) < 12


@pytest.mark.parametrize(("lps_axis", "expected_cause"), [(0, "left for right"), (2, "head for feet")])
def test_mirrored_cbct_fails_with_its_axis_as_the_cause(half_scale_phantom, lps_axis, expected_cause):
    case = replace_scans(half_scale_phantom, moving=mirror_volume(half_scale_phantom.moving.image, lps_axis))
    assert expected_cause in compute_verdict(case).failures[0]


def test_wrong_initial_transform_fails_with_that_cause(half_scale_phantom):
    true_shift_mm = (half_scale_phantom.moving.points.lps - half_scale_phantom.fixed.points.lps).mean(0)
    case = replace(half_scale_phantom, initial_transform=create_affine(shift=true_shift_mm + (0, 0, 35)))
    assert "wrong position" in compute_verdict(case, linear=False, network=False).failures[0]


def test_unrefined_field_that_leaves_motion_gets_a_warning(half_scale_phantom):
    ct, registrar = half_scale_phantom.fixed.image, get_registrar(THORAX, linear=False, network=False, refine=False)

    def find_warnings(shift_mm):
        stages = {"network": lambda _, field: iter([Step(field, StepKind.DEFORMABLE)])}
        case = create_case_from_volumes(ct, shift_volume(ct, (0, shift_mm, 0)))
        return " ".join(registrar.quality_check(replace(registrar.pipeline, stages=stages)(case)).warnings)

    assert "has not converged" in find_warnings(5)
    assert "has not converged" not in find_warnings(1)


@pytest.mark.parametrize(("vessel_correlation", "expected_score"), [(0.7, 0), (0.4, 0.5), (0.1, 1)])
def test_matched_vessels_cap_the_mismatch_score(vessel_correlation, expected_score):
    metrics = {"texture_correlation": 0.1, "bone_strain": 0.6, "vessel_correlation": vessel_correlation}
    assert IntraPatientCheck()._compute_mismatch_score(metrics) == pytest.approx(expected_score)


@pytest.mark.slow
def test_other_anatomy_fails(thorax):
    abdomen_ct, _ = create_phantom(Grid.from_center((112, 84, 50), 3, (0, 0, -190)), seed=7)
    case = create_case_from_volumes(thorax.fixed.image, abdomen_ct)
    assert "not show the same anatomy" in compute_verdict(case).failures[0]


def test_small_overlap_fails(half_scale_phantom):
    ct = half_scale_phantom.fixed.image
    case = create_case_from_volumes(ct, shift_volume(ct, (0, 0, 150)))
    assert "overlap too little" in compute_verdict(case, linear=False).failures[0]


@pytest.mark.slow
def test_mirrored_abdomen_fails(abdomen):
    moving = abdomen.moving
    case = replace_scans(abdomen, moving=mirror_volume(moving.image), moving_labels=mirror_volume(moving.labels))
    verdict = compute_verdict(case, ABDOMEN, network=False, refine=False, same_patient=False)
    assert "left for right" in verdict.failures[0]
    assert verdict.max_surface_uncertainty_mm is None and verdict.mismatch_warning_level is None


@pytest.mark.parametrize(("use_labels", "expected_status"), [(True, "fail"), (False, "warn")])
def test_label_map_that_is_shifted_from_its_scan_is_reported(abdomen, use_labels, expected_status):
    case = replace_scans(abdomen, moving_labels=shift_volume(abdomen.moving.labels, (14, -14, 20)))
    verdict = compute_verdict(case, ABDOMEN, network=False, refine=False, same_patient=False, use_labels=use_labels)
    assert verdict.status == expected_status and "moving label map does not fit" in verdict.reasons[0]
    assert verdict.metrics["fixed_labels_fit"] > 1.5


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("bundle", "name"),
    [
        *((THORAX, name) for name in ("thorax_a", "thorax_b", "lung_followup", "pancreas_cb02")),
        *((ABDOMEN, f"{kind}_{number}") for kind in ("organs", "abdomen") for number in ("05", "21", "27")),
    ],
)
def test_real_case_does_not_fail(bundle, name):
    case = read_case_files(find_files_by_role(DATA_DIRECTORY / "cases" / name))
    assert not compute_verdict(replace_scans(case, fixed_labels=None, moving_labels=None), bundle).failures


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("bundle", "fixed_name", "moving_name"),
    [
        (THORAX, "thorax_a", "thorax_b"),
        (THORAX, "abdomen_27", "abdomen_05"),
        (THORAX, "thorax_b", "pancreas_cb02"),
        (ABDOMEN, "abdomen_05", "lung_followup"),
    ],
)
def test_unrelated_real_scans_fail(bundle, fixed_name, moving_name):
    fixed = read_image(DATA_DIRECTORY / "cases" / fixed_name / "fixed.nii.gz")
    moving = read_image(DATA_DIRECTORY / "cases" / moving_name / "moving.nii.gz")
    assert compute_verdict(create_case_from_volumes(fixed, moving), bundle).status == "fail"
