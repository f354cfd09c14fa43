"""The multi-atlas segmentation run and the template run."""

import json

import numpy as np
import pytest

from ctreg import InputError
from ctreg.geometry.volume import Volume
from ctreg.io.images import read_image, read_labels, write_image
from ctreg.ops.affine import create_affine, create_affine_about_center
from ctreg.simulation.phantom import LIVER, SPLEEN
from ctreg_rcn.example import phantom_case
from helpers import ABDOMEN, list_output_files, run_job

PROVENANCE_KEYS = {"format_version", "bundle", "settings", "parts", "versions", "weights_sha256"}


def write_dataset(directory, scans):
    """Write `scans`, a mapping from names to an image and an optional label map, to images/ and labels/."""
    for name, (image, labels) in scans.items():
        for subdirectory, volume in (("images", image), ("labels", labels)):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            if volume is not None:
                write_image(directory / subdirectory / f"{name}.nii.gz", volume)
    return directory


def mask_to_organs(image, labels):
    """Replace everything but the organs with air, which crops the network's input and needs no context masks."""
    return image.with_data(image.data.where(labels.data > 0, -1000))


def read_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_text())


@pytest.fixture(scope="module")
def coarse_scan():
    return phantom_case(102, spacing_mm=4).fixed


@pytest.mark.slow
def test_segmentation_fuses_the_atlases_and_excludes_one_that_fails(abdomen, coarse_scan, tmp_path):
    atlas = abdomen.fixed
    labels_with_marker = atlas.labels.data.clone()
    labels_with_marker[..., 50:56, 20:26, 20:26] = 40
    inferior_grid = atlas.grid.get_subgrid((0, 0, 0), (*atlas.grid.shape[:2], 20))
    scans = {
        "a": (mask_to_organs(atlas.image, atlas.labels), atlas.labels.with_data(labels_with_marker)),
        "b": (mask_to_organs(coarse_scan.image, coarse_scan.labels), coarse_scan.labels),
        "short": (atlas.image.crop(inferior_grid), atlas.labels.crop(inferior_grid)),
        "patient": (mask_to_organs(abdomen.moving.image, abdomen.moving.labels), abdomen.moving.labels),
    }
    dataset, output_directory = write_dataset(tmp_path / "atlases", scans), tmp_path / "output"
    files = {"moving": dataset / "images" / "patient.nii.gz", "moving_labels": dataset / "labels" / "patient.nii.gz"}
    run_job(ABDOMEN, "segment", atlases=dataset, output_dir=output_directory, refine=False, same_patient=False, **files)

    metrics = read_metrics(output_directory)
    assert list_output_files(output_directory) == ["agreement.nii.gz", "labels.nii.gz", "metrics.json"]
    assert metrics.keys() == PROVENANCE_KEYS | {"verdict", "atlases", "notes", "labels", "dice"}
    has_failed = {row["name"]: row["verdict"] == "fail" for row in metrics["atlases"]}
    assert list(has_failed.items()) == [("a", False), ("b", False), ("short", True)]
    assert metrics["verdict"] == "warn"
    assert "short was left out" in metrics["notes"][0]
    assert [(row["value"], row["volume_ml"] > 2) for row in metrics["labels"] if row["carried_only"]] == [(40, True)]
    liver = read_labels(output_directory / "labels.nii.gz").data == LIVER
    true_liver = abdomen.moving.labels.data == LIVER
    expected_dice = float(2 * (liver & true_liver).sum() / (liver.sum() + true_liver.sum()))
    assert metrics["dice"]["each"][str(LIVER)] == pytest.approx(expected_dice)
    assert metrics["dice"]["mean"] > 0.8


@pytest.mark.slow
def test_template_has_the_mean_size_and_intensity_of_the_scans(coarse_scan, tmp_path):
    image, labels = coarse_scan.image, coarse_scan.labels
    scans = {}
    for name, scale, organ_offset_hu in (("large", 1.1, 0), ("small", 0.9, 30)):
        scaling = create_affine_about_center(image.grid.center_lps, np.eye(3) * scale)
        grid = image.grid.apply_affine(create_affine(shift=(300 * scale, 0, 0)) @ scaling)
        scan_labels = Volume(labels.data, grid)
        scans[name] = mask_to_organs(Volume(image.data + organ_offset_hu, grid), scan_labels), scan_labels
    dataset, output_directory = write_dataset(tmp_path / "scans", scans), tmp_path / "output"
    run_job(ABDOMEN, "template", dataset_dir=dataset, output_dir=output_directory, rounds=1, spacing_mm=4, refine=False)

    assert list_output_files(output_directory) == ["labels.nii.gz", "metrics.json", "template.nii.gz"]
    assert read_metrics(output_directory).keys() == PROVENANCE_KEYS | {"verdict", "scans", "notes"}
    template_hu = read_image(output_directory / "template.nii.gz").data
    template_labels = read_labels(output_directory / "labels.nii.gz").data
    for value in (LIVER, SPLEEN):
        assert int((template_labels == value).sum()) == pytest.approx(int((labels.data == value).sum()), rel=0.1)
        expected_hu = image.data[labels.data == value].median() + 15
        assert abs(template_hu[template_labels == value].median() - expected_hu) < 8


def test_invalid_data_sets_and_options_are_rejected_before_any_output(coarse_scan, tmp_path):
    dataset = write_dataset(tmp_path / "scans", {"a": (coarse_scan.image, None)})
    scan_path, output_directory = dataset / "images" / "a.nii.gz", tmp_path / "output"
    for config, options, message in (
        ("segment", {"moving": scan_path}, "needs --moving, the scan, and --atlases"),
        ("segment", {"moving": scan_path, "atlases": dataset}, "no scan besides --moving"),
        ("segment", {"moving": tmp_path / "b.nii.gz", "atlases": dataset}, "the atlas a has no label map"),
        ("segment", {"moving": scan_path, "atlases": tmp_path / "none"}, "--atlases .* does not exist"),
        ("template", {"dataset_dir": dataset}, "at least two scans"),
        ("template", {"dataset_dir": dataset, "spacing_mm": 0.1}, "--spacing_mm from 1 to 5"),
    ):
        with pytest.raises(InputError, match=message):
            run_job(ABDOMEN, config, output_dir=output_directory, **options)
    assert not output_directory.exists()


def test_empty_label_map_is_rejected(coarse_scan, tmp_path):
    dataset = tmp_path / "scans"
    for name, factor in (("a", 1), ("b", 0)):
        (dataset / name).mkdir(parents=True)
        write_image(dataset / name / "ct.nii.gz", coarse_scan.image)
        write_image(dataset / name / "labels.nii.gz", coarse_scan.labels.with_data(factor * coarse_scan.labels.data))
    for config, options in (
        ("segment", {"atlases": dataset, "moving": dataset / "a" / "ct.nii.gz"}),
        ("template", {"dataset_dir": dataset}),
    ):
        with pytest.raises(InputError, match="b/labels.nii.gz is an empty label map"):
            run_job(ABDOMEN, config, output_dir=tmp_path / "output", **options)
