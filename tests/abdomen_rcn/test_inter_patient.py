"""Registration of two patients' organs, spine and body."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from ctreg import InputError
from ctreg.devices import Stopwatch
from ctreg.geometry.volume import Volume
from ctreg.io.datasets import find_files_by_role
from ctreg.io.images import read_labels
from ctreg.simulation.phantom import LEFT_KIDNEY, LIVER, SPLEEN
from ctreg.transforms.warping import resample_labels, warp_labels
from helpers import ABDOMEN, CPU, DATA_DIRECTORY, build_registrar, needs_data, read_case_files, replace_scans


def compute_dice(first_mask, second_mask):
    return float(2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum()))


def mask_to_organs(scan):
    return scan.image.with_data(scan.image.data.where(scan.labels.data > 0, -1000))


def read_real_case(name):
    return read_case_files(find_files_by_role(DATA_DIRECTORY / "cases" / name))


@pytest.fixture(scope="module")
def masked_abdomen(abdomen):
    """`abdomen` masked to its labels, so that neither the segmentation network nor the context masks run."""
    return replace_scans(abdomen, mask_to_organs(abdomen.fixed), mask_to_organs(abdomen.moving))


@pytest.fixture(scope="module")
def atlas_result(abdomen):
    """An unlabeled scan registered to an atlas that has another numbering and an additional label 7."""
    labels = abdomen.fixed.labels.data * 10
    labels[..., 50:56, 20:26, 20:26] = 7
    case = replace_scans(abdomen, fixed_labels=abdomen.fixed.labels.with_data(labels), moving_labels=None)
    return build_registrar(ABDOMEN, same_patient=False, refine=False).register(case)


@pytest.fixture(scope="module")
def atlas_output(atlas_result, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("atlas")
    atlas_result.save(output_directory)
    return output_directory


def test_each_organ_is_registered_to_its_counterpart(abdomen_result):
    metrics = abdomen_result.metrics
    organ_dice = metrics["after"]["dice"]["each"]
    assert metrics["linear"]["dice"]["mean"] < 0.85
    assert sorted(organ_dice) == ["1", "2", "3", "5"]
    assert min(organ_dice.values()) > 0.95
    assert metrics["field"]["min_jacobian"] > 0.03
    assert "steered" in metrics["notes"][0]


def test_dice_is_reported_after_the_affine_subnetwork_and_each_cascade(abdomen_result):
    scores = [step["dice"]["mean"] for step in abdomen_result.metrics["steps"] if step["step"].startswith("network")]
    assert len(scores) == 1 + 5
    assert scores[0] < 0.92 < scores[-1]


def test_body_and_spine_are_aligned_and_the_spine_stays_nearly_rigid(abdomen, abdomen_result):
    field, moving = abdomen_result.transform.forward, abdomen.moving.image
    below_lungs = np.s_[..., 10:50]
    fixed_hu = abdomen.fixed.image.data[below_lungs]
    warped_hu = field.warp_volume(moving.with_data(moving.data.float())).data[below_lungs]
    assert compute_dice(fixed_hu > -400, warped_hu > -400) > 0.99
    fixed_spine, warped_spine = (
        torch.from_numpy(ndimage.maximum_filter1d(hu.numpy() > 280, 7)) for hu in (fixed_hu, warped_hu)
    )
    assert compute_dice(fixed_spine, warped_spine) > 0.85
    assert field.compute_jacobian().data[below_lungs][fixed_spine].log().std() < 0.15
    assert abdomen_result.metrics["same_patient"] is False


@pytest.mark.slow
def test_label_missing_from_one_map_is_excluded_and_reported(masked_abdomen):
    fixed, moving = masked_abdomen.fixed.labels, masked_abdomen.moving.labels
    case = replace_scans(
        masked_abdomen,
        fixed_labels=fixed.with_data(100 * fixed.data),
        moving_labels=moving.with_data(100 * moving.data * (moving.data != LEFT_KIDNEY)),
    )
    result = build_registrar(ABDOMEN, fine_levels=[[4, 2]]).register(case)
    assert "Label 300 is only in the fixed label map and was left out." in result.metrics["notes"]
    assert result.metrics["after"]["dice"]["mean"] > 0.95
    assert result.case_result.onto_fixed.labels.data.unique().tolist() == [0, 100, 200, 500]


@pytest.mark.slow
def test_truncation_by_the_scan_is_not_registered_as_an_organ_surface(masked_abdomen, monkeypatch):
    scan = masked_abdomen.fixed
    inferior_grid = scan.grid.get_subgrid((0, 0, 0), (*scan.grid.shape[:2], 68))
    case = replace_scans(
        masked_abdomen, moving=scan.image.crop(inferior_grid), moving_labels=scan.labels.crop(inferior_grid)
    )
    assert (case.moving.labels.data > 0).sum() < 0.9 * (scan.labels.data > 0).sum()
    pipeline = build_registrar(ABDOMEN, fine_levels=[[4, 2]]).pipeline

    def compute_mean_error_mm():  # The true displacement is zero.
        _, _, field = pipeline.estimate_forward_field(case, Stopwatch(CPU))
        displacement_mm = field.compute_displacement_lps().norm(dim=1)
        return displacement_mm[scan.labels.data[:, 0] > 0].mean()

    error_mm = compute_mean_error_mm()
    monkeypatch.setattr(
        "ctreg_rcn.preprocessing.compute_organ_fov", lambda scan_grid, organs: torch.ones_like(organs.data[:, :1])
    )
    assert error_mm < 0.8 * compute_mean_error_mm()


def test_label_maps_without_a_common_value_are_rejected(masked_abdomen):
    labels = masked_abdomen.moving.labels
    with pytest.raises(InputError, match="no label value in common"):
        build_registrar(ABDOMEN).register(
            replace_scans(masked_abdomen, moving_labels=labels.with_data(7 * labels.data))
        )


def test_scan_without_organs_is_rejected(abdomen):
    air = abdomen.fixed.image.with_data(torch.full_like(abdomen.fixed.image.data, -1000))
    with pytest.raises(InputError, match="--fixed shows none of these organs"):
        build_registrar(ABDOMEN, use_labels=False).register(replace_scans(abdomen, air, air))


def test_atlas_labels_guide_in_any_numbering(abdomen, atlas_result):
    notes = " ".join(atlas_result.metrics["notes"])
    assert "label 10 (spleen)" in notes
    assert "label 50 (liver)" in notes
    propagated = atlas_result.case_result.onto_moving.labels.data
    assert compute_dice(propagated == 10 * LIVER, abdomen.moving.labels.data == LIVER) > 0.8


def test_atlas_label_of_no_known_organ_is_reported_as_only_propagated(atlas_result, atlas_output):
    assert "Label 7 of the fixed map was only" in " ".join(atlas_result.metrics["notes"])
    assert [row["name"] for row in atlas_result.metrics["structures"] if row["carried_only"]] == ["label 7"]
    assert "label 7</button> (only carried along)" in (atlas_output / "report.html").read_text("utf-8")


@pytest.mark.parametrize("side", ["fixed", "moving"])
def test_segmented_organs_are_written_on_the_grid_of_their_scan(abdomen, atlas_result, atlas_output, side):
    scan = getattr(abdomen, side)
    organs = read_labels(atlas_output / f"found_organs_of_{side}.nii.gz")
    assert organs.grid.is_aligned_with(scan.grid)
    assert atlas_result.metrics["found_organs"][side]["spleen"] == SPLEEN
    assert compute_dice(resample_labels(organs, scan.grid).data == SPLEEN, scan.labels.data == SPLEEN) > 0.8


def test_inverse_result_swaps_the_segmented_organs(atlas_result):
    assert atlas_result.inverse().metrics["found_organs"]["fixed"] == atlas_result.metrics["found_organs"]["moving"]


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(("case_name", "min_dice"), [("abdomen_05", 0.92), ("organs_05", 0.96)])
def test_organs_are_segmented_in_real_whole_and_masked_scans(case_name, min_dice):
    metrics = build_registrar(ABDOMEN, use_labels=False).register(read_real_case(case_name)).metrics
    assert metrics["after"]["dice"]["mean"] > min_dice
    assert not metrics["notes"]


@pytest.mark.slow
@needs_data
def test_atlas_segments_a_long_unclipped_real_scan():
    case = read_real_case("abdomen_27")
    hu = torch.where(case.moving.image.data <= -125, -1000, case.moving.image.data)
    extension = hu[:, :, :25].repeat(1, 1, 4, 1, 1)
    long_ct = Volume(torch.cat([extension, hu], 2), case.moving.grid.get_subgrid((-100, 0, 0), case.moving.grid.shape))
    result = build_registrar(ABDOMEN).register(replace_scans(case, moving=long_ct, moving_labels=None))
    labels, expected = result.case_result.onto_moving.labels.data[:, :, 100:], case.moving.labels.data
    assert 2 * ((labels == expected) & (expected > 0)).sum() / ((labels > 0).sum() + (expected > 0).sum()) > 0.9


@pytest.mark.slow
@needs_data
def test_all_eight_organs_of_a_real_abdomen_are_registered():
    case_directory = DATA_DIRECTORY / "cases" / "abdomen_27"
    result = build_registrar(ABDOMEN, use_labels=False).register(read_real_case("abdomen_27"))
    fixed = read_labels(case_directory / "fixed_anatomy.nii.gz").data
    warped = warp_labels(result.transform.forward, read_labels(case_directory / "moving_anatomy.nii.gz")).data
    assert np.mean([compute_dice(fixed == value, warped == value) for value in range(1, 9)]) > 0.78
    assert result.metrics["same_patient"] is False
    assert result.metrics["field"]["max_jacobian"] < 20
