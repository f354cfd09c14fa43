"""The inference run on a data set: reuse of earlier results, case names, failures and sharding."""

import csv
import json
import shutil

import pytest

from ctreg import InputError
from ctreg.api import registrar as registrar_module
from helpers import THORAX, get_config_path, list_output_files, run_job, run_with_torchrun

RIGID_OPTIONS = {"network": False, "refine": False}


def copy_cases(directory, case_files, names):
    """Copy the directory of `case_files` to a subdirectory for each of `names`, and return `directory`."""
    for name in names:
        shutil.copytree(case_files["fixed"].parent, directory / name)
    return directory


def read_statuses(output_directory):
    with (output_directory / "summary.csv").open(encoding="utf-8") as stream:
        return {row["case"]: row["status"].partition(":")[0] for row in csv.DictReader(stream)}


@pytest.fixture
def without_viewer(monkeypatch):
    """Replace the report, which takes as long as a rigid registration, by a constant."""
    monkeypatch.setattr("ctreg.outputs.registration.compute_viewer_content", lambda *_: {})
    monkeypatch.setattr("ctreg.outputs.registration.render_registration_page", lambda *_: "report")


@pytest.mark.usefixtures("without_viewer")
def test_a_rerun_skips_only_complete_results_of_unchanged_inputs(half_scale_phantom_files, tmp_path):
    dataset_directory = copy_cases(tmp_path / "dataset", half_scale_phantom_files, "abcd")
    output_directory = tmp_path / "output"

    def run_batch(**overrides):
        run_job(THORAX, dataset_dir=dataset_directory, output_dir=output_directory, **RIGID_OPTIONS | overrides)
        return read_statuses(output_directory)

    assert run_batch() == dict.fromkeys("abcd", "done")
    (dataset_directory / "a" / "fixed.nii.gz").touch()
    for side in ("fixed", "moving"):
        (dataset_directory / "b" / f"{side}_points.csv").write_text("1,2,3")
    (output_directory / "c" / "warped.nii.gz").unlink()
    (dataset_directory / "d" / "moving.nii.gz").write_bytes(b"")
    with pytest.raises(InputError, match="1 of 4 cases failed; the first is d: .*moving.nii.gz"):
        run_batch()
    assert read_statuses(output_directory) == {"a": "skipped", "b": "done", "c": "done", "d": "failed"}
    assert list_output_files(output_directory / "d") == ["outdated"]
    assert (output_directory / "d" / "outdated" / "displacement.nii.gz").is_file()
    for name in "bcd":
        shutil.rmtree(dataset_directory / name)
    assert run_batch(**{"inferer::stages::linear::candidates": 2}) == {"a": "done"}


@pytest.mark.usefixtures("without_viewer")
def test_case_names_stay_text_and_inside_the_output_directory(half_scale_phantom_files, tmp_path):
    paths = f"{half_scale_phantom_files['fixed']};{half_scale_phantom_files['moving']}"
    rows = [f"{name};{paths}" for name in ("=1+1", "../up", "007")]
    (tmp_path / "list.csv").write_text("\n".join(["Case;CT;CBCT", *rows]))
    run_job(THORAX, dataset_dir=tmp_path / "list.csv", output_dir=tmp_path / "output", **RIGID_OPTIONS)
    assert list(read_statuses(tmp_path / "output")) == ["'=1+1", "../up", "007"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["list.csv", "output"]
    assert len(list((tmp_path / "output").glob("*/metrics.json"))) == 3


@pytest.mark.usefixtures("without_viewer")
def test_an_unexpected_error_in_one_case_does_not_stop_the_others(half_scale_phantom_files, tmp_path, monkeypatch):
    register = registrar_module.Registrar.register

    def register_or_raise(registrar, case, options):
        if case.input_paths[0].parent.name == "a":
            raise MemoryError
        return register(registrar, case, options)

    monkeypatch.setattr(registrar_module.Registrar, "register", register_or_raise)
    dataset_directory = copy_cases(tmp_path / "dataset", half_scale_phantom_files, "ab")
    with pytest.raises(InputError, match="the first is a: out of memory"):
        run_job(THORAX, dataset_dir=dataset_directory, output_dir=tmp_path, **RIGID_OPTIONS)
    assert read_statuses(tmp_path) == {"a": "failed", "b": "done"}


def run_two_processes(run_id, config_name, case_files, directory, *options):
    """Run on the cases a, b and c, with the output in `directory / "output"`."""
    dataset_directory = copy_cases(directory / "dataset", case_files, "abc")
    paths = f"--dataset_dir={dataset_directory}", f"--output_dir={directory / 'output'}"
    config_path = get_config_path(THORAX, config_name)
    return run_with_torchrun(run_id, config_path, *paths, "--network=False", "--refine=False", *options)


@pytest.mark.slow
def test_two_processes_register_every_case_exactly_once(half_scale_phantom_files, tmp_path):
    process = run_two_processes("inference", "inference", half_scale_phantom_files, tmp_path)
    assert read_statuses(tmp_path / "output") == dict.fromkeys("abc", "done") and process.stdout.count("Summary:") == 1


@pytest.mark.slow
def test_two_processes_evaluate_every_case_exactly_once(half_scale_phantom_files, tmp_path):
    process = run_two_processes("evaluation", "evaluate", half_scale_phantom_files, tmp_path, "--pictures=2")
    rows = json.loads((tmp_path / "output" / "cases.json").read_text())["cases"]
    assert [row["case"] for row in rows if row["method"] == "ctreg"] == list("abc")
    assert process.stdout.count("Scored") == 1
    assert sorted(path.name for path in (tmp_path / "output" / "pictures").iterdir()) == ["a.png", "b.png"]
