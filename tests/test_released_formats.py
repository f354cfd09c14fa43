"""Files that earlier releases wrote still open. released/README.md says how they were made."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch

import ctreg
from ctreg.evaluation.comparison import read_evaluation, read_loss_curves, write_comparison
from ctreg.io.checkpoint import Checkpoint
from ctreg.storage.digest import compute_checksum
from ctreg.storage.output_directory import MANIFEST_NAME, lock_output_directory
from ctreg.storage.run_kind import RunKind
from ctreg_vxmpp.network import VoxelMorph
from helpers import ROOT, THORAX, build_bundle_component, list_output_files, run_job, sample_inner_points

RELEASES = ROOT / "tests" / "released"
SCANS = {side: RELEASES / "scans" / f"{side}.nii.gz" for side in ("fixed", "moving")}
SHIFT_MM = np.array([16, -8, 24])
"""The translation from the fixed to the moving scan."""

TRAINING_SETTINGS = {
    "settings::passes_mm": [12],
    "settings::volume": [32, 24, 24],
    "architecture::channels": [2, 2],
    "pairs_per_epoch": 2,
    "validation_pairs": 1,
}

for_each_registration = pytest.mark.parametrize("name", ["0.2.0/registration_with_fields", "0.6.0/registration"])


def read_json(path):
    return json.loads(path.read_bytes())


def copy_released(name, directory):
    """Copy the stored directory `name`, because opening a result may write to it."""
    return shutil.copytree(RELEASES / name, directory, dirs_exist_ok=True)


@for_each_registration
def test_a_registration_loads_with_its_metrics_fields_and_report(name, tmp_path):
    result = ctreg.Result.load(copy_released(name, tmp_path))
    assert result.metrics == read_json(tmp_path / "metrics.json")
    points = sample_inner_points(np.random.default_rng(0), result.transform.forward.grid)
    assert np.allclose(result.warp_points(points, onto="moving"), points + SHIFT_MM, atol=0.05)
    assert np.allclose(result.warp_points(points + SHIFT_MM), points, atol=0.05)
    assert result.verdict == "warn" and "Verdict: warn" in result.summary()
    assert result.report() == (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_uncertainty_loads_if_the_release_stored_it(tmp_path):
    result = ctreg.Result.load(copy_released("0.6.0/registration", tmp_path / "0.6.0"))
    assert (result.uncertainty() > 0).all()
    with pytest.raises(ctreg.InputError, match="no uncertainty"):
        ctreg.Result.load(copy_released("0.2.0/registration_with_fields", tmp_path / "0.2.0")).uncertainty()


@for_each_registration
def test_a_loaded_registration_is_saved_without_loss(name, tmp_path):
    source = copy_released(name, tmp_path / "source")
    ctreg.Result.load(source).save(tmp_path / "copy")
    assert list_output_files(tmp_path / "copy") == list_output_files(source)
    assert read_json(tmp_path / "copy" / "metrics.json") == read_json(source / "metrics.json")


@for_each_registration
def test_a_new_run_replaces_a_registration_and_keeps_foreign_files(name, tmp_path):
    copy_released(name, tmp_path)
    (tmp_path / "notes.txt").write_text("foreign")
    run_job(THORAX, **SCANS, output_dir=tmp_path, network=False, refine=False)
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["versions"]["ctreg"] == ctreg.__version__
    assert set(list_output_files(tmp_path)) == {*metrics["outputs"], "metrics.json", "notes.txt"}


@pytest.mark.parametrize("run_kind", [RunKind.REGISTRATION, RunKind.EVALUATION, RunKind.TRAINING])
def test_a_manifest_matches_the_files_of_its_directory(run_kind, tmp_path):
    with lock_output_directory(copy_released(f"0.6.0/{run_kind}", tmp_path), run_kind, ()) as directory:
        assert directory.is_complete
    assert set(directory.files) == set(list_output_files(tmp_path)) - {"logs"}


def test_the_manifests_of_a_course_list_its_metrics(tmp_path):
    course = copy_released("0.6.0/course", tmp_path)
    fractions = list((course / "fractions").iterdir())
    assert len(fractions) == 2
    for path, run_kind in {course: RunKind.COURSE, **dict.fromkeys(fractions, RunKind.REGISTRATION)}.items():
        with lock_output_directory(path, run_kind, ()) as directory:
            assert directory.files == read_json(path / MANIFEST_NAME)["files"]
            assert directory.files["metrics.json"] == compute_checksum(path / "metrics.json")
            directory.remove()
    assert not [path for path in course.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "name", ["0.2.0/registration", "0.6.0/course/fractions/2020-01-13", "0.6.0/course/fractions/2020-01-14"]
)
def test_the_metrics_of_a_dicom_registration_load_without_loss(name, tmp_path):
    (metrics_path,) = [*RELEASES.glob(f"{name}/metrics.json"), *RELEASES.glob(f"{name}_????/metrics.json")]
    copy_released("0.6.0/registration", tmp_path)  # Supplies DVFs, because those of this result are not stored.
    shutil.copyfile(metrics_path, tmp_path / "metrics.json")
    result = ctreg.Result.load(tmp_path)
    assert result.metrics == read_json(metrics_path)
    assert "Verdict: warn" in result.summary()


def test_an_evaluation_of_version_1_is_migrated_without_loss():
    stored_rows = read_json(RELEASES / "0.2.0" / "evaluation" / "cases.json")["cases"]
    rows, _ = read_evaluation(RELEASES / "0.2.0" / "evaluation")
    for stored_row, row in zip(stored_rows, rows, strict=True):
        assert set(stored_row.values()) == set(row.values()) and "dice" not in row
        assert row.get("own_masks_dice_union") == stored_row.get("dice")
        assert row.get("rmse_hu") == stored_row.get("rmse_hu")


def test_an_evaluation_of_version_2_is_rewritten_byte_for_byte(tmp_path, monkeypatch):
    for name in ("plot_boxes", "plot_case_bars"):
        monkeypatch.setattr(f"ctreg.evaluation.plots.{name}", lambda path, rows: None)
    source = RELEASES / "0.6.0" / "evaluation"
    write_comparison(tmp_path, *read_evaluation(source), "ctreg")
    for name in ("cases.json", "cases.csv", "summary.json", "summary.csv"):
        assert (tmp_path / name).read_bytes() == (source / name).read_bytes(), name


@pytest.mark.parametrize("release", ["0.2.0", "0.6.0"])
def test_a_checkpoint_loads_with_all_its_weights(release):
    path = RELEASES / release / "training" / "model.pt"
    torch.testing.assert_close(
        Checkpoint(path, THORAX, VoxelMorph).network.state_dict(), torch.load(path), rtol=0, atol=0
    )


@pytest.fixture(scope="module")
def resume_training():
    """A function that trains a directory for a second epoch, and returns the summary lines and Adam's step counts."""
    cached_getters = []

    def resume_training(directory):
        settings = TRAINING_SETTINGS | {"output_dir": directory, "max_epochs": 2}
        trainer = build_bundle_component(THORAX, "train", "train::trainer", **settings)
        if not cached_getters:
            cached_getters.extend(
                cache(dataset.get_sample) for dataset in (trainer.dataset, trainer.validation_dataset)
            )
        # All runs have the same samples, which take seconds to simulate.
        trainer.dataset.get_sample, trainer.validation_dataset.get_sample = cached_getters
        lines = trainer.run().lines
        return lines, {int(state["step"]) for state in trainer.optimizer.state.values()}

    return resume_training


@pytest.mark.parametrize(("has_state", "expected_step_count"), [(True, 2), (False, 1)])
@pytest.mark.slow
def test_a_training_run_of_0_2_0_resumes(resume_training, tmp_path, has_state, expected_step_count):
    copy_released("0.2.0/training", tmp_path)
    (tmp_path / "logs").mkdir()
    if not has_state:  # That release saved the model first, and could be killed before it saved the state.
        (tmp_path / "training_state.pt").unlink()
    stored_score = read_json(tmp_path / "model.json")["validation_score"]
    lines, step_counts = resume_training(tmp_path)
    assert "did not record its data" in lines[1] and step_counts == {expected_step_count}
    assert read_json(tmp_path / "model.json")["validation_score"] <= 1.01 * stored_score


def test_a_training_run_of_0_6_0_resumes(resume_training, tmp_path):
    lines, step_counts = resume_training(copy_released("0.6.0/training", tmp_path))
    assert lines[0] == "Trained for 2 epochs." and "did not record" not in lines[1] and step_counts == {2}
    assert len(read_loss_curves(tmp_path)["validation/score"]) == 2
