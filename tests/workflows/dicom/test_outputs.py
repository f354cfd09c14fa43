"""The DICOM objects of a registration, read back by pydicom, plastimatch and dciodvfy."""

import json

import numpy as np
import pydicom
import pytest
import torch
from scipy import ndimage

import ctreg
import dicom_files
from ctreg.geometry.inverse import invert_field
from ctreg.geometry.volume import Volume
from ctreg.io.cases import write_case
from ctreg.io.dicom.series import read_series
from ctreg.io.images import read_image
from ctreg.ops.affine import create_affine, transform_points
from ctreg.radiotherapy.propagation import Propagation
from dicom_files import read_first_header, skip_without_program
from dicom_outputs import (
    OBJECT_NAMES,
    PROPAGATED_STRUCTURES_NAME,
    RIGID_ONLY,
    WARPED_DOSE_NAME,
    compute_rasterization_dice,
)
from helpers import ABDOMEN, THORAX, get_config_path, read_case_files, run_command, run_job, scale_case


def test_deformable_registration_maps_fixed_points_to_moving_points(thorax, dicom_dataset, dicom_output):
    path = dicom_output / "registration.dcm"
    mapped_lps = dicom_files.map_through_registration(path, thorax.fixed.points.lps)
    assert np.linalg.norm(mapped_lps - thorax.moving.points.lps, axis=1).mean() < 0.9
    dataset = pydicom.dcmread(path)
    fixed_header, moving_header = (read_first_header(dicom_dataset.files[side]) for side in ("fixed", "moving"))
    assert dataset.FrameOfReferenceUID == fixed_header.FrameOfReferenceUID
    assert dataset.DeformableRegistrationSequence[0].SourceFrameOfReferenceUID == moving_header.FrameOfReferenceUID


def test_rigid_registration_is_valid_as_an_initial_transform(dicom_dataset, dicom_result, dicom_output):
    path = dicom_output / "rigid_registration.dcm"
    fixed_to_moving = dicom_result.case_result.registration.linear_field.linear
    matrices = [
        dicom_files.get_matrix(item.MatrixRegistrationSequence[0].MatrixSequence[0])
        for item in pydicom.dcmread(path).RegistrationSequence
    ]
    assert np.allclose(matrices, [np.eye(4), np.linalg.inv(fixed_to_moving)], atol=1e-5)
    assert np.allclose(read_case_files(dicom_dataset.files, start=path).initial_transform, fixed_to_moving, atol=1e-4)


def test_known_translation_has_the_correct_sign_in_every_output(half_scale_dicom_dataset, tmp_path):
    files, center_lps = half_scale_dicom_dataset.files, half_scale_dicom_dataset.center_lps
    ct, _ = read_series(files["fixed"])
    shift_mm = np.array([9, -5, 12])
    shifted_ct = Volume(ct.data, ct.grid.apply_affine(create_affine(shift=shift_mm)))
    result = ctreg.register(**files | {"moving": dicom_files.write_ct(tmp_path / "shifted", shifted_ct)})
    result.save(tmp_path)

    mapped_lps = dicom_files.map_through_registration(tmp_path / "registration.dcm", center_lps[None])
    assert np.allclose(mapped_lps, center_lps + shift_mm, atol=0.1)
    isocenter_lps = dicom_files.read_contours(tmp_path / PROPAGATED_STRUCTURES_NAME)["Isocenter"]
    assert np.allclose(isocenter_lps, center_lps + shift_mm, atol=0.1)
    assert np.allclose(result.metrics["rigid"]["shift_mm"], -shift_mm, atol=0.1)
    assert np.allclose(result.metrics["rigid"]["angles_deg"], 0, atol=0.1)
    assert all(abs(row.get("volume_change", 0)) < 0.01 for row in result.metrics["structures"])
    deformed_ct, _ = read_series(tmp_path / "deformed_ct")
    assert deformed_ct.grid.shape == ct.grid.shape
    assert (deformed_ct.data - ct.data).abs().float().mean() < 1


@pytest.mark.parametrize("name", [PROPAGATED_STRUCTURES_NAME, "deformed_ct_structures.dcm"])
def test_structure_set_keeps_roi_attributes_and_references_its_new_series(dicom_dataset, dicom_output, name):
    cbct_directory = dicom_dataset.files["moving"]
    series_directory = cbct_directory if name == PROPAGATED_STRUCTURES_NAME else dicom_output / "deformed_ct"
    dataset = pydicom.dcmread(dicom_output / name)
    images = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, series_directory.iterdir())}
    rois = {roi.ROIName: roi for roi in dataset.StructureSetROISequence}
    assert list(rois) == list(dicom_dataset.contours_by_name)
    assert dataset.ApprovalStatus == "UNAPPROVED"
    assert dataset.PatientName == "Phäntom^Test"
    assert dataset.StudyInstanceUID == read_first_header(cbct_directory).StudyInstanceUID
    assert dataset.RTROIObservationsSequence[0].RTROIInterpretedType == "PTV"
    assert dataset.ROIContourSequence[0].ROIDisplayColor == [3, 200, 50]
    assert "OUTSIDE" not in rois["PTV"].ROIDescription
    assert "OUTSIDE" in rois["<b>Cord</b> é"].ROIDescription
    for contour in dataset.ROIContourSequence[2].ContourSequence:
        image = images[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        assert np.allclose(contour.ContourData[2::3], image.ImagePositionPatient[2], atol=2e-3)
        assert image.FrameOfReferenceUID == rois["PTV"].ReferencedFrameOfReferenceUID


def test_structure_set_has_only_closed_contours_and_points_with_one_image_each(dicom_output):
    roi_contours = pydicom.dcmread(dicom_output / PROPAGATED_STRUCTURES_NAME).ROIContourSequence
    contours = [contour for roi_contour in roi_contours for contour in roi_contour.get("ContourSequence", [])]
    assert {contour.ContourGeometricType for contour in contours} == {"CLOSED_PLANAR", "POINT"}
    assert {len(contour.ContourImageSequence) for contour in contours} == {1}


def test_warped_dose_is_preserved_at_corresponding_landmarks(thorax, dicom_output):
    actual_gy = dicom_files.sample_dose(dicom_output / WARPED_DOSE_NAME, thorax.moving.points.lps)
    assert np.abs(actual_gy - dicom_files.compute_beam_dose(thorax.fixed.points.lps)).mean() < 0.15


def test_warped_dose_states_its_derivation_and_keeps_its_references(dicom_dataset, dicom_output):
    dose = pydicom.dcmread(dicom_output / WARPED_DOSE_NAME)
    source = pydicom.dcmread(dicom_dataset.files["fixed_dose"])
    registration = pydicom.dcmread(dicom_output / "registration.dcm")
    assert (dose.DoseUnits, dose.DoseGridScaling, dose.DoseComment) == ("GY", 0.002, "Warped dose, not recalculated")
    assert (dose.SpatialTransformOfDose, dose.DerivationCodeSequence[0].CodeValue) == ("NON_RIGID", "121370")
    assert dose.ReferencedSpatialRegistrationSequence[0].ReferencedSOPInstanceUID == registration.SOPInstanceUID
    assert dose.ReferencedInstanceSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
    assert dose.ReferencedRTPlanSequence == source.ReferencedRTPlanSequence
    assert dose.TissueHeterogeneityCorrection == source.TissueHeterogeneityCorrection


def test_every_object_has_the_date_of_the_cbct_and_a_unique_description(dicom_output):
    datasets = [pydicom.dcmread(dicom_output / name) for name in (*OBJECT_NAMES, "deformed_ct/0001.dcm")]
    assert {(dataset.SeriesDate, dataset.SeriesTime) for dataset in datasets} == {("20200117", "103200")}
    assert all("2020-01-17 10:32" in dataset.SeriesDescription for dataset in datasets)
    assert len({dataset.SeriesDescription for dataset in datasets}) == len(datasets)
    structure_sets = [dataset for dataset in datasets if dataset.Modality == "RTSTRUCT"]
    assert all(dataset.StructureSetDate in dataset.StructureSetLabel for dataset in structure_sets)
    assert len({dataset.StructureSetLabel for dataset in structure_sets}) == 2


def test_deformed_ct_and_structure_set_state_the_verdict(dicom_output):
    structure_set = pydicom.dcmread(dicom_output / PROPAGATED_STRUCTURES_NAME)
    image = pydicom.dcmread(dicom_output / "deformed_ct/0001.dcm")
    for dataset in (structure_set, image):
        assert "(pass)" in dataset.SeriesDescription
        assert len(dataset.SeriesDescription) <= 64
    assert "Verdict on the registration: pass" in structure_set.StructureSetDescription
    assert "Verdict on the registration: pass" in image.ImageComments
    assert "Uncertainty" in structure_set.StructureSetROISequence[0].ROIDescription


@pytest.fixture(scope="module")
def deformed_ct(dicom_output):
    return read_series(dicom_output / "deformed_ct")[0]


@pytest.fixture(scope="module")
def rigid_hu(dicom_result, deformed_ct):
    """The planning CT on the grid of `deformed_ct`, moved by the rigid registration alone."""
    ct = dicom_result.case_result.case.fixed.image
    moved_grid = ct.grid.apply_affine(dicom_result.case_result.registration.linear_field.linear)
    return Volume(ct.data + 1000.0, moved_grid).resample_to(deformed_ct.grid, "zeros", antialias=False).data - 1000


def test_deformed_ct_matches_the_cbct_inside_its_fov(dicom_result, deformed_ct, rigid_hu):
    ct, cbct = dicom_result.case_result.case.fixed.image, dicom_result.case_result.case.moving.image
    assert np.allclose(deformed_ct.grid.spacing_mm, ct.grid.spacing_mm)
    assert deformed_ct.grid.shape >= ct.grid.shape
    cbct_hu = cbct.with_data(cbct.data + 1000.0).resample_to(deformed_ct.grid, "zeros").data - 1000
    fov_mask = cbct_hu > -990
    assert (deformed_ct.data - cbct_hu)[fov_mask].abs().mean() < 0.9 * (rigid_hu - cbct_hu)[fov_mask].abs().mean()


def test_deformed_ct_follows_the_skeleton_far_outside_the_fov(dicom_result, deformed_ct, rigid_hu):
    ct = dicom_result.case_result.case.fixed.image
    # The extrapolation fades out over 56 mm in cubic steps of 8 mm, after one step with the full deformation.
    common_fov = dicom_result.transform.compute_common_fov(ct.grid).numpy() > 0.5
    near_fov = ndimage.maximum_filter(common_fov, (1, 1, *(2 * np.ceil(66 / ct.grid.spacing_mm).astype(int) + 1)))
    skeleton_field = dicom_result.case_result.registration.preprocessed.corrected_pair.context.bone_prior.field
    coarse_field = skeleton_field.resample_to(skeleton_field.grid.to_canonical_isotropic(4))
    inverse_field = invert_field(coarse_field).resample_to(deformed_ct.grid)
    expected_hu = inverse_field.warp_volume(ct.with_data(ct.data.float()), padding="zeros").data
    far_weight = inverse_field.warp_volume(ct.with_data(torch.from_numpy(~near_fov).float()), padding="zeros").data
    far_tissue = (far_weight > 0.9999) & (expected_hu > -500)
    assert far_tissue.sum() > 1000
    # The inverse is accurate to 0.04 mm, which is 10 HU at the edge of a rib.
    assert (deformed_ct.data - expected_hu)[far_tissue].abs().max() < 10
    assert (deformed_ct.data - rigid_hu)[far_tissue].abs().max() > 100


@skip_without_program("dciodvfy")
@pytest.mark.parametrize("name", [*OBJECT_NAMES, "deformed_ct/0009.dcm"])
def test_dciodvfy_reports_no_error(dicom_output, name):
    assert dicom_files.list_dciodvfy_errors(dicom_output / name) == []


@skip_without_program("plastimatch")
def test_plastimatch_rasterizes_the_same_structures(dicom_dataset, dicom_result, dicom_output, tmp_path):
    mask_directory = dicom_files.rasterize_with_plastimatch(
        dicom_output / PROPAGATED_STRUCTURES_NAME, dicom_dataset.files["moving"], tmp_path
    )
    for structure in dicom_result.case_result.onto_moving.structures[:2]:
        assert compute_rasterization_dice(structure, dicom_dataset.grids[1], mask_directory) >= 0.98


@skip_without_program("plastimatch")
def test_plastimatch_reads_the_same_dose(dicom_result, dicom_output, tmp_path):
    dicom_files.run_plastimatch("--input", dicom_output / WARPED_DOSE_NAME, "--output-dose-img", tmp_path / "dose.nii")
    actual, expected = read_image(tmp_path / "dose.nii"), dicom_result.case_result.onto_moving.dose.volume
    difference_gy = actual.data - expected.resample_to(actual.grid, antialias=False).data
    assert difference_gy.abs().max() < 0.01 * expected.data.max()


@pytest.mark.slow
def test_structures_and_dose_propagate_back_to_the_fixed_scan(
    register_with_shared_transform, dicom_dataset, dicom_output, tmp_path
):
    result = register_with_shared_transform(
        moving_structures=dicom_output / PROPAGATED_STRUCTURES_NAME, moving_dose=dicom_output / WARPED_DOSE_NAME
    )
    result.save(tmp_path)
    assert result.metrics["day"]["dose"] == "held"
    assert "ctreg warped it" in result.summary()
    fixed_ptv = result.metrics["structures"][0]
    assert fixed_ptv["linear"]["dice"] < fixed_ptv["dice"]
    moving_rows = {row["name"]: row for row in result.metrics["structures"] if row["side"] == "moving"}
    assert moving_rows["PTV"]["dice"] > 0.96
    assert moving_rows["Shell"]["mean_distance_mm"] < 0.7
    isocenter_lps = dicom_files.read_contours(tmp_path / "moving_structures_on_fixed.dcm")["Isocenter"]
    assert np.allclose(isocenter_lps, dicom_dataset.center_lps, atol=0.2)
    peak_gy = dicom_files.sample_dose(tmp_path / "moving_dose_on_fixed.dcm", np.array([[30, 0, 60]]))
    assert peak_gy == pytest.approx(60, rel=0.01)


def test_rigid_structures_are_propagated_by_the_linear_transform(dicom_dataset, dicom_result):
    case = read_case_files(dicom_dataset.files, rigid_structures="ptv, Iso*")
    ptv, _, _, isocenter, _ = Propagation.from_case(case, dicom_result.transform, {}).structures
    expected_lps = transform_points(dicom_result.case_result.registration.linear_field.linear, dicom_dataset.center_lps)
    deformed_lps = dicom_result.case_result.onto_moving.structures[3].open_contours[0]
    assert np.allclose(isocenter.open_contours, expected_lps, atol=1e-2)
    assert np.linalg.norm(deformed_lps - expected_lps) > 1
    assert np.abs(np.linalg.norm(np.concatenate(ptv.contours) - expected_lps, axis=1) - 22).mean() < 0.5


@pytest.mark.slow
def test_failed_verdict_exits_with_3_and_removes_earlier_dicom_objects(half_scale_dicom_dataset, tmp_path):
    ctreg.register(**half_scale_dicom_dataset.files, **RIGID_ONLY).save(tmp_path)
    assert list(tmp_path.rglob("*.dcm"))
    options = half_scale_dicom_dataset.files | RIGID_ONLY | {"start": "headers", "output_dir": tmp_path}
    process = run_command(get_config_path(THORAX, "inference"), *(f"--{key}={value}" for key, value in options.items()))
    assert process.returncode == 3
    assert "Verdict: fail, on the registration and not on the patient. The scans overlap too little" in process.stdout
    assert json.loads((tmp_path / "metrics.json").read_text())["verdict"] == "fail"
    assert not list(tmp_path.rglob("*.dcm"))


@pytest.fixture(scope="module")
def atlas_options(abdomen, tmp_path_factory):
    """The options of a registration from an atlas with a structure set to another patient's scan, both as DICOM."""
    directory = tmp_path_factory.mktemp("atlas")
    case = scale_case(abdomen, 0.5)
    options = {name: path for name, path in write_case(directory, case).items() if name.endswith("labels")}
    for side, patient_id, image in (
        ("fixed", "atlas-id", case.fixed.image),
        ("moving", "patient-id", case.moving.image),
    ):
        scan = image.with_data(image.data.float()).resample_to(dicom_files.create_slice_grid(image.grid))
        options[side] = dicom_files.write_ct(directory / patient_id, scan, PatientID=patient_id, PatientName=patient_id)
    structure_set = dicom_files.write_rtstruct(directory / "s.dcm", options["fixed"], {"a": [np.zeros((1, 3))]})
    return options | RIGID_ONLY | {"fixed_structures": structure_set}


def test_inter_patient_registration_writes_only_the_structure_set(atlas_options, tmp_path):
    run_job(ABDOMEN, **atlas_options, output_dir=tmp_path)
    assert [path.name for path in tmp_path.rglob("*.dcm")] == [PROPAGATED_STRUCTURES_NAME]
    assert "not of one patient" in json.loads((tmp_path / "metrics.json").read_text())["notes"][-1]


def test_objects_on_the_moving_scan_do_not_identify_the_atlas_patient(atlas_options, tmp_path):
    run_job(ABDOMEN, **atlas_options, output_dir=tmp_path, allow_other_patient=True)
    for name in (PROPAGATED_STRUCTURES_NAME, "deformed_ct/0001.dcm"):
        content = (tmp_path / name).read_bytes()
        assert b"patient-id" in content
        assert b"atlas-id" not in content
