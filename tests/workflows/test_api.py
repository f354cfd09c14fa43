"""The Python interface: `register`, `Registrar`, `Result` and `Registerd`."""

import json
import pickle
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.transforms import Compose, LoadImage, Orientation

import ctreg
from ctreg.geometry.volume import Volume
from ctreg.io.cases import write_case
from ctreg.io.images import write_field
from ctreg.io.tensors import to_meta_tensor
from ctreg.ops.affine import create_affine
from helpers import ABDOMEN, create_case_from_volumes, get_mean_landmark_error, list_output_files, read_itk_transform


def load_tensor(path, axes="RAS"):
    return Orientation(axes)(LoadImage(ensure_channel_first=True)(path))


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def phantom_files(half_scale_phantom_files):
    return half_scale_phantom_files


@pytest.fixture(scope="module")
def deformable_result(phantom_files):
    return ctreg.register(**phantom_files, network=False)


@pytest.fixture(scope="module")
def rigid_registrar():
    return ctreg.Registrar.load(network=False, refine=False)


@pytest.fixture(scope="module")
def rigid_result(rigid_registrar, phantom_files):
    return rigid_registrar(**phantom_files)


@pytest.fixture(scope="module")
def rigid_output(rigid_result, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rigid_output")
    rigid_result.save(directory)
    return directory


@pytest.fixture(scope="module")
def abdomen_files(abdomen, tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("abdomen_files"), abdomen)


@pytest.fixture(scope="module")
def rigid_dicom_result(rigid_registrar, half_scale_dicom_dataset):
    return rigid_registrar(**half_scale_dicom_dataset.files)


def test_reoriented_tensors_register_like_files(half_scale_phantom, phantom_files, deformable_result):
    fixed = load_tensor(phantom_files["fixed"], "SLP")
    result = ctreg.register(fixed, load_tensor(phantom_files["moving"]), network=False)
    scores = result.score(points=(half_scale_phantom.fixed.points.lps, phantom_files["moving_points"]))
    assert scores["landmark_error_mm"]["mean"] == pytest.approx(get_mean_landmark_error(deformable_result), abs=0.05)
    warped = result.warp_image(phantom_files["moving"])
    assert warped.shape == fixed.shape and torch.allclose(warped.affine, fixed.affine, atol=1e-3)
    assert (warped - fixed)[warped > -900].abs().median() < 120


def test_label_maps_may_be_tensors(abdomen, abdomen_files):
    registrar = ctreg.Registrar.load(ABDOMEN, **{name: load_tensor(path) for name, path in abdomen_files.items()})
    case = registrar.cases.read_case(registrar.options)
    for actual, expected in ((case.fixed.labels, abdomen.fixed.labels), (case.moving.labels, abdomen.moving.labels)):
        actual_tensor, expected_tensor = (Orientation("RAS")(to_meta_tensor(labels)) for labels in (actual, expected))
        assert (actual_tensor == expected_tensor).all()
        assert torch.allclose(actual_tensor.affine, expected_tensor.affine, atol=1e-3)


def test_a_tensor_without_an_affine_is_rejected(phantom_files):
    with pytest.raises(ctreg.InputError, match="fixed must be a path or a MetaTensor"):
        ctreg.register(torch.zeros(1, 9, 9, 9), phantom_files["moving"])


@pytest.mark.parametrize(("side", "other_side"), [("fixed", "moving"), ("moving", "fixed")])
def test_labels_are_warped_in_both_directions(abdomen_files, abdomen_result, side, other_side):
    warped = Orientation("RAS")(abdomen_result.warp_labels(load_tensor(abdomen_files[f"{other_side}_labels"]), side))
    expected = load_tensor(abdomen_files[f"{side}_labels"])
    assert (warped == expected)[expected > 0].float().mean() > 0.94


def test_score_equals_the_recorded_scores(abdomen_files, abdomen_result):
    scores = abdomen_result.score(labels=(abdomen_files["fixed_labels"], abdomen_files["moving_labels"]))
    assert scores == abdomen_result.metrics["after"] and scores["dice"]["mean"] > 0.95


def test_the_inverse_exchanges_the_scans(thorax, thorax_result):
    inverse, fixed_lps, moving_lps = thorax_result.inverse(), thorax.fixed.points.lps, thorax.moving.points.lps
    assert np.allclose(inverse.warp_points(fixed_lps), thorax_result.warp_points(fixed_lps, onto="moving"))
    assert np.abs(inverse.warp_points(inverse.warp_points(moving_lps, "moving")) - moving_lps).max() < 0.5
    assert get_mean_landmark_error(inverse) < 0.9 and inverse.record.field.folded_voxels == 0
    assert inverse.metrics["inverted"] is True and "inverted" not in thorax_result.metrics


def test_a_registrar_loads_its_weights_once_and_keeps_no_state(
    phantom_files, rigid_registrar, rigid_result, monkeypatch
):
    monkeypatch.setattr(torch, "load", None)
    unscored = rigid_registrar(load_tensor(phantom_files["fixed"]), phantom_files["moving"])
    assert "landmark_error_mm" in rigid_result.metrics["after"] and unscored.metrics["after"] == {}
    assert np.allclose(rigid_result.record.rigid.shift_mm, unscored.record.rigid.shift_mm, atol=0.2)


def test_a_call_rejects_an_option_of_the_whole_run(phantom_files, rigid_registrar):
    with pytest.raises(ctreg.InputError, match="refine holds for every pair"):
        rigid_registrar(**phantom_files, refine=True)


@pytest.mark.parametrize("fixture_name", ["deformable_result", "abdomen_result", "rigid_dicom_result"])
@pytest.mark.slow
def test_an_unpickled_result_can_be_inverted_and_saved(fixture_name, request, tmp_path):
    result = request.getfixturevalue(fixture_name)
    unpickled = copy_by_pickle(result)
    assert unpickled.record == result.record and unpickled.metrics == result.metrics
    assert torch.equal(unpickled.displacement(), result.displacement())
    unpickled.inverse().save(tmp_path)
    assert "report.html" in list_output_files(tmp_path)
    assert nibabel.load(tmp_path / "warped.nii.gz").shape == result.displacement("moving").shape[1:]


def test_with_record_leaves_the_original_unchanged(rigid_result):
    assert "fingerprint" not in rigid_result.metrics
    assert rigid_result.with_record(fingerprint="0").metrics == rigid_result.metrics | {"fingerprint": "0"}
    assert rigid_result.record.fingerprint is None


def test_a_saved_result_loads_and_saves_again(abdomen_files, abdomen_result, tmp_path):
    first_directory, second_directory = tmp_path / "first", tmp_path / "second"
    abdomen_result.save(first_directory)
    loaded = ctreg.Result.load(first_directory)
    assert loaded.metrics == abdomen_result.metrics | {"outputs": loaded.record.output_names}
    assert (loaded.summary(), loaded.report()) == (abdomen_result.summary(), abdomen_result.report())
    assert torch.allclose(loaded.displacement("moving"), abdomen_result.displacement("moving"), atol=1e-3)
    labels = (abdomen_files["fixed_labels"], abdomen_files["moving_labels"])
    expected_dice = abdomen_result.record.final_scores.dice.per_label
    assert loaded.score(labels=labels)["dice"]["each"] == pytest.approx(expected_dice, abs=1e-3)
    loaded.save(second_directory)
    assert list_output_files(second_directory) == list_output_files(first_directory)
    loaded.inverse().save(first_directory)
    assert ctreg.Result.load(first_directory).score(labels=labels[::-1])["dice"]["mean"] > 0.95
    with pytest.raises(ctreg.InputError, match="no longer holds"):
        loaded.save(second_directory)


def test_a_loaded_result_keeps_unknown_keys_and_is_read_only(rigid_output, tmp_path):
    path = shutil.copytree(rigid_output, tmp_path / "edited") / "metrics.json"
    metrics = json.loads(path.read_text()) | {"future": [1]}
    metrics["field"]["future"] = None
    path.write_text(json.dumps(metrics))
    loaded = copy_by_pickle(ctreg.Result.load(path.parent))
    loaded.save(tmp_path / "copy")
    assert loaded.metrics == metrics == json.loads((tmp_path / "copy" / "metrics.json").read_text())
    assert loaded.inverse().metrics["derived_from"] == [metrics]
    with pytest.raises(ValueError, match="read-only"):
        loaded.with_record(fingerprint="0")


def test_displacement_and_jacobian_tensors_match_the_written_field(deformable_result, tmp_path):
    path = tmp_path / "field.nii.gz"
    write_field(path, deformable_result.transform.forward)
    displacement, jacobian = deformable_result.displacement(), deformable_result.jacobian()
    itk_field = sitk.ReadImage(str(path), sitk.sitkVectorFloat64)
    assert np.allclose(displacement, sitk.GetArrayFromImage(itk_field).T, atol=1e-4)
    assert np.allclose(displacement.affine, nibabel.load(path).affine, atol=1e-3)
    gradient = np.stack(np.gradient(displacement.numpy().astype(float), axis=(1, 2, 3)), axis=-1)
    index_to_lps = np.diag([-1, -1, 1]) @ displacement.affine[:3, :3].numpy()
    expected = np.linalg.det(np.moveaxis(gradient, 0, -2) + index_to_lps) / np.linalg.det(index_to_lps)
    assert np.allclose(jacobian[0], expected, atol=1e-3) and jacobian.std() > 0.02


@pytest.mark.parametrize(
    ("interpolation", "itk_interpolator"),
    [("nearest", sitk.sitkNearestNeighbor), ("linear", sitk.sitkLinear), ("cubic", sitk.sitkBSpline)],
)
def test_each_channel_is_warped_as_in_itk(phantom_files, rigid_result, rigid_output, interpolation, itk_interpolator):
    image = load_tensor(phantom_files["moving"], "SLP")
    warped = rigid_result.warp_image(torch.cat([image, -2 * image]), interpolation=interpolation, outside=0)
    fixed, moving = (sitk.ReadImage(str(phantom_files[side]), sitk.sitkFloat32) for side in ("fixed", "moving"))
    itk_transform = read_itk_transform(rigid_output / "displacement.nii.gz")
    expected = sitk.GetArrayFromImage(sitk.Resample(moving, fixed, itk_transform, itk_interpolator)).T
    assert np.isclose(warped, np.stack([expected, -2 * expected]), atol=0.5).mean() > 0.999


def test_results_compose_in_the_order_of_their_scans(half_scale_phantom, deformable_result, rigid_registrar, tmp_path):
    fixed, moving, shift_mm = half_scale_phantom.fixed, half_scale_phantom.moving, (30, -20, 50)
    shifted = Volume(moving.image.data, moving.grid.apply_affine(create_affine(shift=shift_mm)))
    second_result = rigid_registrar.register(create_case_from_volumes(moving.image, shifted))
    composed = deformable_result.compose(second_result)
    expected_lps = second_result.warp_points(deformable_result.warp_points(fixed.points.lps, "moving"), "moving")
    assert np.abs(composed.warp_points(fixed.points.lps, "moving") - expected_lps).max() < 0.01
    assert composed.score(points=(fixed.points.lps, moving.points.lps + shift_mm))["landmark_error_mm"]["mean"] < 0.9
    assert np.abs(composed.warp_points(expected_lps) - fixed.points.lps).max() < 0.5
    composed.save(tmp_path)
    assert ctreg.Result.load(tmp_path).verdict == "warn" and composed.record.field.folded_voxels == 0
    with pytest.raises(ctreg.InputError, match="do not compose"):
        second_result.compose(deformable_result)


def test_the_dictionary_transform_warps_each_key_with_its_interpolation(phantom_files, rigid_registrar):
    data = {side: load_tensor(phantom_files[side]) for side in ("fixed", "moving")}
    data["bone"] = (data["moving"] > 200) * 7
    transform = ctreg.Registerd(["moving", "bone"], rigid_registrar, interpolation=["linear", "nearest"])
    output = Compose([copy_by_pickle(transform)])(data)
    assert output["moving"].shape == data["fixed"].shape and output["displacement"].shape[0] == 3
    assert output["bone"].unique().tolist() == [0, 7]
    assert (output["fixed"] > 100)[output["bone"] > 0].float().mean() > 0.5


def test_the_dictionary_transform_raises_on_a_failed_verdict(phantom_files):
    data = {side: load_tensor(phantom_files[side]) for side in ("fixed", "moving")}
    with pytest.raises(ctreg.InputError, match="registration failed: The scans overlap too little"):
        ctreg.Registerd("moving", ctreg.Registrar.load(linear=False, network=False, refine=False))(data)


def test_the_inverse_keeps_the_ratios_outside_the_fov(rigid_dicom_result):
    inverse = rigid_dicom_result.inverse()
    forward_ratios, inverse_ratios = (
        {structure.name: structure.ratio_outside_fov for structure in result.record.structures}
        for result in (rigid_dicom_result, inverse)
    )
    assert forward_ratios == inverse_ratios and forward_ratios["<b>Cord</b> é"] > 0.2
    assert "OUTSIDE THE VIEW" in inverse.case_result.onto_fixed.structures[2].description


@pytest.mark.parametrize("scan_index", [0, 1])
def test_cropping_a_label_map_never_raises_its_dice(abdomen, abdomen_result, scan_index):
    def score_cropped(grid):
        label_maps = [abdomen.fixed.labels, abdomen.moving.labels]
        label_maps[scan_index] = label_maps[scan_index].crop(grid)
        return abdomen_result.score(labels=tuple(map(to_meta_tensor, label_maps)))["dice"]

    box = (abdomen.fixed, abdomen.moving)[scan_index].labels.compute_bounding_box()
    assert score_cropped(box) == abdomen_result.metrics["after"]["dice"]
    assert score_cropped(box.get_subgrid((0, 0, 0), (*box.shape[:2], box.shape[2] * 2 // 3)))["union"] < 0.8
    without_kidneys = score_cropped(box.get_subgrid((0, 0, box.shape[2] * 3 // 5), box.shape))
    assert without_kidneys["each"]["2"] == without_kidneys["each"]["3"] == 0 and without_kidneys["mean"] < 0.5


def test_a_label_has_the_same_dice_in_the_scores_and_the_structures(abdomen_result):
    record = abdomen_result.record
    dice_by_value = {structure.name.removeprefix("label "): structure.dice for structure in record.structures}
    assert dice_by_value == record.final_scores.dice.per_label
