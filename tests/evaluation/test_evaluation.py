"""The evaluation run, its summary, and agreement with Learn2Reg's metrics."""

import csv
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats

import ctreg_rcn.example
from ctreg import InputError
from ctreg.evaluation import plots
from ctreg.evaluation.comparison import find_incomparable_cases
from ctreg.io.cases import write_case
from ctreg.io.images import write_field, write_image
from ctreg.metrics.statistics import METRICS, summarize_methods
from helpers import ABDOMEN, THORAX, build_registrar, get_mean_landmark_error, replace_scans, run_job, scale_case


def run_evaluation(bundle, output_directory, configs="evaluate", **settings):
    """Run an evaluation, and return its rows by (method, case)."""
    run_job(bundle, configs, output_dir=output_directory, **settings)
    rows = json.loads((output_directory / "cases.json").read_text())["cases"]
    return {(row["method"], row["case"]): row for row in rows}


@pytest.fixture(scope="module")
def small_abdomen():
    return scale_case(ctreg_rcn.example.phantom_case(spacing_mm=5), 0.6)


@pytest.fixture
def without_plots(monkeypatch):
    """Skip the summary plots, which take longer than scoring a small case."""
    for name in ("plot_boxes", "plot_case_bars"):
        monkeypatch.setattr(plots, name, lambda path, rows: None)


@pytest.mark.slow
def test_an_external_dvf_scores_like_the_same_dvf_of_the_pipeline(thorax, tmp_path):
    name = "=a$b$"  # A formula in a spreadsheet, and in Matplotlib.
    result = build_registrar(THORAX)(**write_case(tmp_path / "data" / name, thorax))
    (tmp_path / "fields").mkdir()
    write_field(tmp_path / "fields" / f"{name}.nii.gz", result.transform.forward)
    rows = run_evaluation(THORAX, tmp_path / "out", dataset_dir=tmp_path / "data", fields_dir=tmp_path / "fields")
    pipeline, external, linear = (rows[method, name] for method in ("ctreg", "fields_dir", "linear"))
    assert pipeline["landmark_error_mm"] == pytest.approx(get_mean_landmark_error(result), abs=1e-3)
    for metric in set(METRICS) & set(pipeline) - {"seconds"}:
        assert external[metric] == pytest.approx(pipeline[metric], rel=1e-3), metric
    assert "dice" not in pipeline and pipeline["structures"] == "found"
    assert pipeline["own_masks_dice"] > 0.96 > linear["own_masks_dice"]
    assert pipeline["rmse_hu"] < linear["rmse_hu"]
    assert next(csv.DictReader((tmp_path / "out" / "cases.csv").read_text().splitlines()))["case"] == f"'{name}"
    for file_name in ("boxplots.png", "bars.png", f"pictures/{name}.png"):
        assert np.asarray(Image.open(tmp_path / "out" / file_name)).std() > 10


@pytest.fixture
def single_scan_dataset(small_abdomen, tmp_path):
    """The options for a data set of the two single scans `a` and `b`, with labels."""
    for name, scan in (("a", small_abdomen.fixed), ("b", small_abdomen.moving)):
        for directory, volume in (("images", scan.image), ("labels", scan.labels)):
            (tmp_path / directory).mkdir(exist_ok=True)
            write_image(tmp_path / directory / f"{name}.nii.gz", volume)
    return {"dataset_dir": tmp_path, "pictures": 0}


@pytest.mark.usefixtures("without_plots")
@pytest.mark.slow
def test_the_first_scan_is_the_atlas_and_a_baseline_joins_the_table(single_scan_dataset, tmp_path):
    run_evaluation(ABDOMEN, tmp_path / "demons", "evaluate demons", **single_scan_dataset)
    rows = run_evaluation(ABDOMEN, tmp_path / "out", against=tmp_path / "demons", **single_scan_dataset)
    assert {case for _, case in rows} == {"b"}
    assert rows["Demons", "b"]["dice"] > rows["linear", "b"]["dice"] + 0.05
    assert rows["ctreg", "b"]["dice_per_label"] > 0.95


@pytest.mark.usefixtures("without_plots")
def test_a_failed_case_is_reported_and_tabulated(single_scan_dataset, tmp_path):
    (tmp_path / "images" / "c.nii").touch()
    with pytest.raises(InputError, match="1 of 2 cases failed; the first is c"):
        run_evaluation(ABDOMEN, tmp_path / "out", "evaluate linear", **single_scan_dataset)
    assert "failed" in (tmp_path / "out" / "cases.csv").read_text()


def test_the_summary_pairs_cases_by_name():
    reference, other = np.random.default_rng(0).uniform(size=(2, 8))
    rows = [
        {"method": "a", "case": str(index), "dice": value, "hd95_mm": value} for index, value in enumerate(reference)
    ]
    rows += [{"method": "b", "case": str(index), "dice": value} for index, value in enumerate(other)][::-1]
    summary = {(row["metric"], row["method"]): row for row in summarize_methods(rows, "a")}
    row = summary["dice", "b"]
    assert [row["mean"], row["sd"]] == pytest.approx([other.mean(), other.std(ddof=1)])
    assert row["p_t_test"] == pytest.approx(stats.ttest_rel(reference, other).pvalue)
    assert row["p_wilcoxon"] == pytest.approx(stats.wilcoxon(reference, other).pvalue)
    assert row["worst_case"] == str(other.argmin())
    assert summary["hd95_mm", "a"]["worst_case"] == str(reference.argmax())
    assert summary["dice", "a"]["p_t_test"] is None


@pytest.mark.usefixtures("without_plots")
def test_dice_is_the_mean_over_labels_with_a_column_per_label(small_abdomen, tmp_path):
    result = build_registrar(ABDOMEN).register(small_abdomen)
    labels = small_abdomen.moving.labels
    swapped_kidneys = torch.where((labels.data == 2) | (labels.data == 3), 5 - labels.data, labels.data)
    cases = {
        "swapped": replace_scans(small_abdomen, moving_labels=labels.with_data(swapped_kidneys)),
        "correct": small_abdomen,
    }
    for name, case in cases.items():
        write_case(tmp_path / "data" / name, case)
        write_field(tmp_path / f"{name}.nii.gz", result.transform.forward)
    options = {"dataset_dir": tmp_path / "data", "fields_dir": tmp_path, "pictures": 0}
    rows = run_evaluation(ABDOMEN, tmp_path / "out", "evaluate linear", **options)
    swapped, correct = rows["fields_dir", "swapped"], rows["fields_dir", "correct"]
    assert swapped["dice"] < 0.5 and swapped["dice_union"] > 0.95
    assert swapped["dice_label_2"] == 0 < swapped["dice_label_5"]
    assert correct["dice"] == pytest.approx(result.metrics["after"]["dice"]["mean"], abs=1e-4)
    assert all("dice_label_3" in (tmp_path / "out" / name).read_text() for name in ("cases.csv", "summary.csv"))


def test_scores_of_a_learn2reg_task_equal_those_of_the_challenge(half_scale_phantom_files, tmp_path):
    files, task = half_scale_phantom_files, tmp_path / "Task"
    for directory in ("imagesTr", "keypoints02Tr", "masksTr"):
        (task / directory).mkdir(parents=True)
    images, indices = {}, {}
    for side, name in (("fixed", "Task_0003_0002"), ("moving", "Task_0003_0000")):
        images[side] = nibabel.load(shutil.copy(files[side], task / "imagesTr" / f"{name}.nii.gz"))
        points_ras = np.loadtxt(files[f"{side}_points"], delimiter=",", skiprows=1) * (-1, -1, 1)
        indices[side] = nibabel.affines.apply_affine(np.linalg.inv(images[side].affine), points_ras)
        np.savetxt(task / "keypoints02Tr" / f"{name}.csv", indices[side], delimiter=",")
    mask = images["fixed"].get_fdata() > -500
    mask_image = nibabel.Nifti1Image(mask.astype("u1"), images["fixed"].affine)
    mask_image.to_filename(task / "masksTr" / "Task_0003_0002.nii.gz")
    pair = {side: f"./imagesTr/{Path(image.get_filename()).name}" for side, image in images.items()}
    (task / "Task_dataset.json").write_text(json.dumps({"training": {"0": []}, "registration_val": [pair]}))
    run_job(THORAX, dataset_dir=task, output_dir=tmp_path / "out", learn2reg=True, refine=False)

    case_directory = tmp_path / "out" / "0003_0002_0003_0000"
    metrics = json.loads((case_directory / "metrics.json").read_text())
    dvf = np.moveaxis(nibabel.load(case_directory / "learn2reg_displacement.nii.gz").get_fdata(), 3, 0)
    displacements = np.transpose([ndimage.map_coordinates(component, indices["fixed"].T, order=1) for component in dvf])
    residuals_mm = (indices["fixed"] + displacements - indices["moving"]) * images["moving"].header.get_zooms()
    error_mm = np.linalg.norm(residuals_mm, axis=1).mean()
    assert metrics["after"]["landmark_error_mm"]["mean"] == pytest.approx(error_mm, abs=1e-3)
    assert error_mm < 1  # 2 mm at full scale.
    determinants = np.linalg.det(np.moveaxis(np.stack(np.gradient(dvf, axis=(1, 2, 3)), -1), 0, -2) + np.eye(3))
    interior = np.s_[2:-2, 2:-2, 2:-2]
    expected_sdlogj = np.log(determinants + 3)[interior][mask[interior]].std()
    assert metrics["field"]["learn2reg_sdlogj"] == pytest.approx(expected_sdlogj, rel=1e-3)


def test_a_case_with_other_unregistered_scores_is_incomparable():
    earlier_rows, rows = (
        [{"case": case, "method": "headers", "dice": dice} for case, dice in scores.items()]
        for scores in ({"a": 0.5, "b": 0.5}, {"a": 0.501, "b": 0.7, "c": 0.1})
    )
    assert find_incomparable_cases(earlier_rows, rows, "headers") == ["b"]
