"""Selection of the inter- or intra-patient mode, and intra-patient registration of abdomens."""

from dataclasses import replace

import pytest

from benchmarks.follow_ups import SCENARIOS
from ctreg import InputError
from ctreg.data.case import PatientMode
from ctreg.io.case_options import CaseOptions
from ctreg.io.cases import read_case, write_case
from ctreg.ops.affine import transform_points
from ctreg.registration.preprocessing.contrast import ContrastCorrection
from ctreg.registration.preprocessing.scans import create_image_pair
from ctreg_rcn.ground_truth import simulate_follow_up
from dicom_files import create_slice_grid, write_ct
from helpers import ABDOMEN, build_registrar, create_case_from_volumes, list_output_files


def crop_slices(scan, first_slice, end_slice):
    """Return the image and the labels of `scan` in a range of axial slices."""
    grid = scan.grid.get_subgrid((0, 0, first_slice), (*scan.grid.shape[:2], end_slice))
    return scan.image.crop(grid), scan.labels.crop(grid)


@pytest.fixture(scope="module")
def fixed_slab(abdomen):
    """The image and the labels of the slices of the fixed phantom that contain parts of all four organs."""
    return crop_slices(abdomen.fixed, 40, 66)


@pytest.mark.parametrize(("scenario", "max_error_mm"), [("follow-up", 1.0), ("no contrast", 3.5)])
@pytest.mark.slow
def test_follow_up_scan_is_detected_and_registered_by_intensity(abdomen, scenario, max_error_mm):
    follow_up = simulate_follow_up(abdomen.fixed.image, abdomen.fixed.labels, SCENARIOS[scenario], seed=0)
    result = build_registrar(ABDOMEN).register(follow_up.case)
    field = result.transform.forward
    assert result.metrics["same_patient"] is True
    assert "one patient's" in result.metrics["notes"][0]
    assert result.verdict != "fail"
    errors_mm = follow_up.compute_errors_mm(field)
    assert follow_up.compute_errors_mm(field.get_linear_field())["organs"].mean() > 5
    assert errors_mm["organs"].mean() < max_error_mm
    assert errors_mm["bone"].mean() < 1
    grid, bone_lps = follow_up.case.fixed.grid, follow_up.points_by_tissue["bone"][0]
    bone_indices = transform_points(grid.lps_to_index, bone_lps[grid.contains(bone_lps)]).round().astype(int)
    assert field.compute_jacobian().data[0, 0][tuple(bone_indices.T)].log().abs().quantile(0.95) < 0.15


def test_thin_slab_of_another_patient_is_classified_as_inter_patient(abdomen):
    image, labels = crop_slices(abdomen.moving, 40, 47)
    case = replace(abdomen, moving=replace(abdomen.moving, image=image, labels=labels))
    assert build_registrar(ABDOMEN).pipeline.preprocess(case).patient_mode is PatientMode.INTER


def test_same_patient_false_overrides_the_classifier(fixed_slab):
    case = create_case_from_volumes(fixed_slab[0], fixed_slab[0])
    assert build_registrar(ABDOMEN, same_patient=False).pipeline.preprocess(case).patient_mode is PatientMode.INTER


def test_same_patient_true_overrides_the_classifier_and_turns_labels_into_constraints(abdomen):
    preprocessed = build_registrar(ABDOMEN, same_patient="true").pipeline.preprocess(abdomen)
    assert preprocessed.patient_mode is PatientMode.INTRA
    assert preprocessed.guiding_label_count == 4
    assert len(preprocessed.pair.context.user_constraints.contours) == 4


def test_same_patient_true_rejects_a_masked_scan(fixed_slab):
    image, labels = fixed_slab
    case = create_case_from_volumes(image.with_data(image.data.where(labels.data > 0, -1000)), image, labels, labels)
    with pytest.raises(InputError, match="--same_patient needs two whole CTs"):
        build_registrar(ABDOMEN, same_patient=True).pipeline.preprocess(case)


@pytest.mark.parametrize("same_patient", [True, None])
def test_nifti_scans_registered_as_one_patient_get_a_deformed_ct(fixed_slab, tmp_path, same_patient):
    files = write_case(tmp_path / "scans", create_case_from_volumes(fixed_slab[0], fixed_slab[0]))
    result = build_registrar(ABDOMEN, same_patient=same_patient, network=False, refine=False)(**files)
    result.save(tmp_path / "output")
    assert result.metrics["same_patient"] is True
    assert "deformed_ct.nii.gz" in list_output_files(tmp_path / "output")


@pytest.mark.parametrize(("moving_patient_id", "is_intra_patient"), [("P1", True), ("P2", False)])
def test_dicom_series_are_intra_patient_only_with_equal_patient_ids(
    fixed_slab, tmp_path, moving_patient_id, is_intra_patient
):
    """Only an intra-patient case gets a deformed CT, which is filed under the other scan's patient ID."""
    image = fixed_slab[0].resample_to(create_slice_grid(fixed_slab[0].grid, spacing_mm=(10, 10, 10)))
    options = CaseOptions().with_values(
        fixed=write_ct(tmp_path / "fixed", image, PatientID="P1"),
        moving=write_ct(tmp_path / "moving", image, PatientID=moving_patient_id),
    )
    case = read_case(options, default_mode=PatientMode.INTER)
    assert case.apply_selected_mode(PatientMode.INTRA).is_intra_patient is is_intra_patient


@pytest.mark.parametrize("enhanced_side", ["fixed", "moving"])
def test_contrast_correction_removes_organ_enhancement_and_preserves_bone(abdomen, enhanced_side):
    ct, is_organ = abdomen.fixed.image, abdomen.fixed.labels.data > 0
    unenhanced = ct.with_data(ct.data.where(~is_organ, 45))
    case = create_case_from_volumes(*((ct, unenhanced) if enhanced_side == "fixed" else (unenhanced, ct)))
    pair = create_image_pair((case.fixed, case.moving), 3, (-1000, 2000))
    corrected = getattr(ContrastCorrection()(pair, pair.create_identity_field()), enhanced_side)
    corrected_hu = pair.to_hu(corrected.resample_to(ct.grid, antialias=False).data[:, :1])
    assert ct.data[is_organ].median() > 100
    assert corrected_hu[is_organ].median() < 65
    assert corrected_hu[ct.data > 330].median() > 280
