"""No run loses a user's files or an earlier result, and each reports its provenance and its problems."""

import csv
import json
import os
import resource
import shutil
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pydicom
import pytest
import torch

import ctreg
from ctreg.bundles import get_bundle_root
from ctreg.configs import build_component, find_config_files
from ctreg.errors import OUT_OF_MEMORY, format_user_error, wrap_read_errors
from ctreg.geometry.volume import Volume
from ctreg.io.cases import write_case
from ctreg.io.images import write_image
from ctreg.ops.affine import create_affine
from ctreg.registration.steps import Step, StepKind
from ctreg.workflows import case_processing
from dicom_files import create_slice_grid, write_ct, write_rtdose
from helpers import (
    ABDOMEN,
    LINEAR_ONLY,
    RELEASED,
    THORAX,
    build_bundle_component,
    build_registrar,
    get_config_path,
    list_output_files,
    replace_scans,
    run_command,
    run_job,
)

FILE_SIZE_LIMIT_BYTES = 200_000
"""Above the size of a summary, and below that of a displacement field."""


@pytest.fixture(scope="module")
def case_list(half_scale_phantom_files, tmp_path_factory):
    """The path of a CSV list with one case, named `a`."""
    path = tmp_path_factory.mktemp("case_list") / "cases.txt"
    path.write_text(f"case,fixed,moving\na,{half_scale_phantom_files['fixed']},{half_scale_phantom_files['moving']}")
    return path


@pytest.fixture(scope="module")
def accumulation_options(half_scale_phantom, tmp_path_factory):
    """The options of an accumulation of one fraction, whose CBCT is the CT itself."""
    directory = tmp_path_factory.mktemp("accumulation")
    image = half_scale_phantom.fixed.image
    ct_grid = create_slice_grid(image.grid, spacing_mm=(5, 5, 5))
    ct = write_ct(directory / "ct", image.with_data(image.data.float()).resample_to(ct_grid))
    write_rtdose(directory / "dose.dcm", ct, create_slice_grid(image.grid, spacing_mm=(10, 10, 10)))
    (directory / "list.csv").write_text("moving,dose,weight,start\nct,dose.dcm,1/5,start.txt")
    np.savetxt(directory / "start.txt", create_affine(shift=(1, 2, 3)))
    return {"fixed": ct, "fractions": directory / "list.csv"}


@pytest.fixture(scope="module")
def batch_directory(case_list, tmp_path_factory):
    """The output directory of a linear registration of `case_list`. Copy it before modifying it."""
    output_directory = tmp_path_factory.mktemp("batch")
    run_job(THORAX, dataset_dir=case_list, output_dir=output_directory, **LINEAR_ONLY)
    return output_directory


@pytest.fixture(scope="module")
def identity_start_result(half_scale_phantom_files):
    """A linear registration with `--start Headers`."""
    return ctreg.register(**half_scale_phantom_files, **LINEAR_ONLY, start="Headers")


def read_first_summary_row(output_directory):
    with (output_directory / "summary.csv").open(encoding="utf-8") as stream:
        return next(csv.DictReader(stream))


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` bytes of a file fail, as on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@pytest.mark.parametrize(
    ("run_kind", "relative_path"),
    [
        ("pair", "registration.dcm"),
        ("pair", "deformed_ct/0001.dcm"),
        ("phantom", "phantom/fixed.nii.gz"),
        ("batch", "summary.csv"),
        ("batch", "a/warped.nii.gz"),
        ("evaluate", "cases.csv"),
        ("evaluate", "pictures/holiday.png"),
        ("accumulate", "fractions/day1/0001.dcm"),
        ("train", "model.pt"),
    ],
)
def test_every_run_refuses_to_overwrite_a_users_file(
    half_scale_phantom, half_scale_phantom_files, case_list, accumulation_options, tmp_path, run_kind, relative_path
):
    output_directory = tmp_path / "out"
    user_file = output_directory / relative_path
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user data")
    config, settings = {
        "pair": ("inference", half_scale_phantom_files),
        "phantom": ("inference", {"dataset::create_phantom": lambda: half_scale_phantom}),
        "batch": ("inference", {"dataset_dir": case_list}),
        "evaluate": ("evaluate", {"dataset_dir": case_list}),
        "accumulate": ("accumulate", accumulation_options),
        "train": ("train", {"resume": False}),
    }[run_kind]
    with pytest.raises(ctreg.InputError, match=f"{relative_path} was not written by ctreg"):
        if run_kind == "train":
            build_bundle_component(THORAX, config, "train::trainer", output_dir=output_directory, **settings).run()
        else:
            run_job(THORAX, config, output_dir=output_directory, **settings)
    assert user_file.read_text() == "user data"


def test_the_demo_output_of_release_0_2_0_accepts_a_rerun_and_a_run_on_its_phantom(half_scale_phantom, tmp_path):
    shutil.copy(RELEASED / "registration" / "metrics.json", tmp_path)
    files = write_case(tmp_path / "phantom", half_scale_phantom)
    run_job(THORAX, output_dir=tmp_path, **LINEAR_ONLY, **{"dataset::create_phantom": lambda: half_scale_phantom})
    run_job(THORAX, output_dir=tmp_path, **LINEAR_ONLY, **files)
    assert all(path.exists() for path in files.values())
    assert "warped.nii.gz" in list_output_files(tmp_path)


def test_a_full_disk_leaves_the_earlier_result_intact(batch_directory, identity_start_result, tmp_path):
    output_directory = shutil.copytree(batch_directory / "a", tmp_path / "out")
    expected_contents = read_file_contents(output_directory)
    with (
        limit_file_size(FILE_SIZE_LIMIT_BYTES),
        pytest.raises(ctreg.InputError, match="cannot write to .*File too large"),
    ):
        identity_start_result.save(output_directory)
    assert read_file_contents(output_directory) == expected_contents


def test_a_full_disk_leaves_a_batchs_earlier_result_intact_and_is_reported(case_list, batch_directory, tmp_path):
    output_directory = shutil.copytree(batch_directory, tmp_path / "out")
    expected_contents = read_file_contents(output_directory / "a")
    with limit_file_size(FILE_SIZE_LIMIT_BYTES), pytest.raises(ctreg.InputError, match="File too large"):
        run_job(THORAX, dataset_dir=case_list, output_dir=output_directory, **LINEAR_ONLY, start="headers")
    assert read_file_contents(output_directory / "a") == expected_contents
    row = read_first_summary_row(output_directory)
    assert "still holds an earlier result" in row["status"]
    assert not row["verdict"]


def test_a_batch_is_unaffected_by_a_change_of_the_working_directory(half_scale_phantom_files, tmp_path, monkeypatch):
    shutil.copytree(half_scale_phantom_files["fixed"].parent, tmp_path / "data" / "a")
    monkeypatch.chdir(tmp_path)
    create_progress_bar = case_processing.create_progress_bar

    def change_directory_and_create_progress_bar(*arguments):
        os.chdir("data")
        return create_progress_bar(*arguments)

    monkeypatch.setattr(case_processing, "create_progress_bar", change_directory_and_create_progress_bar)
    run_job(THORAX, dataset_dir="data", output_dir="out", **LINEAR_ONLY)
    assert read_first_summary_row(tmp_path / "out")["status"] == "done"
    assert (tmp_path / "out" / "a" / "metrics.json").exists()


@pytest.mark.slow
def test_dice_is_that_of_the_users_labels_and_not_of_the_automatic_masks(coarse_abdomen, tmp_path):
    labels = coarse_abdomen.moving.labels
    shifted_labels = labels.with_data(labels.data.roll(7, dims=4))
    write_case(tmp_path / "data" / "a", replace_scans(coarse_abdomen, moving_labels=shifted_labels))
    run_job(ABDOMEN, dataset_dir=tmp_path / "data", output_dir=tmp_path / "out", use_labels=False, refine=False)
    row, result = read_first_summary_row(tmp_path / "out"), ctreg.Result.load(tmp_path / "out" / "a")
    assert float(row["dice"]) == result.metrics["after"]["dice"]["mean"] < 0.7
    assert float(row["own_masks_dice"]) > 0.9
    dice_lines = [line for line in result.summary().splitlines() if "Dice" in line]
    assert dice_lines[0].startswith("Dice of the given labels")


def test_a_case_without_labels_reports_no_dice(batch_directory):
    assert read_first_summary_row(batch_directory)["dice"] == ""
    assert "Dice" not in ctreg.Result.load(batch_directory / "a").summary()


@pytest.mark.parametrize("config", ["inference", "evaluate", "accumulate"])
def test_an_overlay_changes_the_pipeline_of_every_run(config, tmp_path):
    overlay = tmp_path / "overlay.yaml"
    overlay.write_text("fine_levels: [[6, 1]]\ninferer::stages::linear::candidates: 2")
    files = find_config_files(get_bundle_root(THORAX), [config, overlay])
    job = build_component(files, "evaluator" if config == "inference" else "job", {})
    stages = (job if config == "evaluate" else job.registrar).pipeline.stages
    assert stages["refine"].levels == [[6, 1]]
    assert stages["linear"].candidates == 2


def test_fine_levels_changes_every_refinement_of_the_abdomen():
    pipeline = build_bundle_component(ABDOMEN, "evaluate", "job", fine_levels=[[6, 1]]).pipeline
    inter_patient, intra_patient = pipeline.stages["refine"], pipeline.same_patient_stages["refine"]
    assert inter_patient.levels == inter_patient.masked_scan_stage.levels == intra_patient.levels == [[6, 1]]


def test_an_accumulation_records_its_provenance(accumulation_options, tmp_path):
    run_job(THORAX, "accumulate", output_dir=tmp_path, linear=False, **accumulation_options, **LINEAR_ONLY)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["versions"]["ctreg"] == ctreg.__version__
    assert len(metrics["weights_sha256"]) == 64
    assert metrics["settings"]["refine"] is False
    assert list(metrics["parts"]["pipeline"]["stages"]) == ["scanner", "steer", "taper", "steer_again", "keep_rigid"]
    assert np.allclose(metrics["fractions"][0]["start"], create_affine(shift=(1, 2, 3)))


def test_a_registration_records_its_initial_transform(identity_start_result):
    assert identity_start_result.metrics["settings"]["start"] == "headers"
    assert identity_start_result.metrics["start"] == np.eye(4).tolist()


@dataclass(frozen=True)
class TwoShiftStage:
    """A custom stage that yields two translations along L."""

    def __call__(self, pair, field):
        for shift_mm in (4, 10):
            yield Step(replace(field, linear=create_affine(shift=(shift_mm, 0, 0))), StepKind.LINEAR)


def test_the_steps_and_notes_of_custom_stages_reach_the_metrics(half_scale_phantom_files):
    def add_note(pair, field):
        yield Step(field, StepKind.LINEAR, ["A note."])

    registrar = build_registrar(THORAX, **{"inferer::stages": {"couch": TwoShiftStage(), "other": add_note}})
    result = registrar(**half_scale_phantom_files)
    assert result.metrics["rigid"]["shift_mm"] == pytest.approx([-10, 0, 0])
    assert "A note." in result.metrics["notes"]
    assert [step["step"] for step in result.metrics["steps"]] == ["headers", "couch 0", "couch 1", "other", "final"]
    assert "No deformable stage ran" in result.summary()


def build_registrar_with_refinement(modify_deformation):
    """Build a linear registrar whose `refine` stage applies `modify_deformation` to the deformation tensor."""

    def refine(pair, field):
        field = field.resample_to(field.grid)
        yield Step(field.with_deformation(modify_deformation(field.deformation.clone())), StepKind.DEFORMABLE)

    return build_registrar(THORAX, **LINEAR_ONLY, **{"inferer::stages::refine": refine})


def test_a_stage_that_yields_nan_stops_the_run(half_scale_phantom_files):
    def insert_nan(deformation):
        return deformation.index_fill(2, torch.tensor([5]), torch.nan)

    with pytest.raises(ctreg.InputError, match="the refine stage gave a field that is not finite"):
        build_registrar_with_refinement(insert_nan)(**half_scale_phantom_files)


def test_a_field_that_fold_correction_had_to_smooth_or_scale_does_not_pass(half_scale_phantom_files):
    def replace_with_noise(deformation):
        return 2.5 * torch.randn(deformation.shape, generator=torch.manual_seed(0))

    result = build_registrar_with_refinement(replace_with_noise)(**half_scale_phantom_files)
    assert result.verdict != "pass"
    assert "folded too much" in result.summary()
    assert result.metrics["field"]["folded_voxels"] == 0


def test_a_label_map_outside_its_scan_is_rejected(coarse_abdomen, tmp_path):
    files, labels = write_case(tmp_path, coarse_abdomen), coarse_abdomen.fixed.labels
    write_image(files["fixed_labels"], Volume(labels.data, labels.grid.apply_affine(create_affine(shift=(0, 900, 0)))))
    with pytest.raises(ctreg.InputError, match="fixed_labels.nii.gz does not lie on its scan"):
        ctreg.register(**files, bundle=ABDOMEN)


@pytest.mark.parametrize("allocate", [torch.empty, np.empty], ids=["torch", "numpy"])
def test_an_allocation_failure_is_formatted_as_one_line(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as raised, wrap_read_errors(RELEASED):
        allocate(2**50)
    assert format_user_error(raised.value) == OUT_OF_MEMORY


def test_a_programming_error_is_not_formatted_as_a_user_error():
    assert format_user_error(KeyError("a bug")) is None


@pytest.fixture
def invalid_uid_series(accumulation_options, tmp_path):
    """The directory of a CT series whose UIDs violate the DICOM standard."""
    directory = shutil.copytree(accumulation_options["fixed"], tmp_path / "ct")
    with pydicom.config.disable_value_validation():
        for path in directory.iterdir():
            dataset = pydicom.dcmread(path)
            dataset.SOPInstanceUID = f"1.02.x{path.name}"
            dataset.StudyInstanceUID = "9.09.abc"
            dataset.save_as(path)
    return directory


def test_invalid_uids_cause_no_python_warnings(invalid_uid_series, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ctreg.register(invalid_uid_series, invalid_uid_series, **LINEAR_ONLY).save(tmp_path / "out")
    assert [warning.message for warning in caught] == []


@pytest.mark.slow
def test_invalid_uids_cause_no_output_on_stderr(invalid_uid_series, tmp_path):
    options = f"--fixed={invalid_uid_series}", f"--moving={invalid_uid_series}", "--network=False", "--refine=False"
    process = run_command(get_config_path(THORAX, "inference"), *options, "--output_dir=out", cwd=tmp_path)
    assert process.returncode == 0
    assert (tmp_path / "out" / "registration.dcm").exists()
    # MONAI always warns that a config_file can run code.
    assert [line for line in process.stderr.splitlines() if "config_file" not in line] == []
