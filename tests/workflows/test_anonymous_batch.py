"""Patient identifiers in a batch's output directory."""

import csv
import json
import re
import shutil

import pytest
import torch

from ctreg import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.tables import write_json
from ctreg.storage.output_directory import lock_output_directory
from ctreg.storage.run_kind import RunKind
from ctreg.workflows.earlier_results import remove_identified_results
from dicom_files import create_slice_grid, write_ct
from helpers import THORAX, list_output_files, run_job

IDENTIFIER_PATTERN = "Smith|19510203|ID4711"


def write_result(directory, prefix="", anonymous=False, **metrics):
    """Write a recorded result without registering."""
    with (
        lock_output_directory(directory, RunKind.REGISTRATION, ()) as locked,
        locked.stage_replacement() as staging_directory,
    ):
        (staging_directory / prefix).mkdir(exist_ok=True)
        (staging_directory / prefix / "report.html").write_text("Anonymous" if anonymous else "ID4711")
        metrics = {"versions": {"ctreg": "0"}, "settings": {"anonymous": anonymous}} | metrics
        write_json(staging_directory / prefix / "metrics.json", metrics)


def write_unreadable_case(directory):
    """Write a DICOM pair with a duplicated slice whose file name identifies the patient."""
    grid = create_slice_grid(Grid.from_center((24, 24, 24), 1), spacing_mm=(3, 3, 3))
    for side in ("ct", "cbct"):
        scan = Volume(torch.zeros(1, 1, *grid.shape), grid)
        write_ct(directory / side, scan, PatientName="Smith^John", PatientID="ID4711")
    shutil.copy(min((directory / "ct").iterdir()), directory / "ct" / "SmithJohn_19510203.dcm")


def read_statuses(directory):
    with (directory / "summary.csv").open(encoding="utf-8") as stream:
        return {row["case"]: row["status"] for row in csv.DictReader(stream)}


def test_an_anonymous_batch_leaves_no_identifier(half_scale_phantom_files, tmp_path):
    dataset_directory, output_directory = tmp_path / "Smith", tmp_path / "output"
    write_unreadable_case(dataset_directory / "ID4711")
    shutil.copytree(half_scale_phantom_files["fixed"].parent, dataset_directory / "case_1")
    for name in ("ID4711", "case_1", "removed"):
        write_result(output_directory / name, fingerprint="0")
    with pytest.raises(InputError, match="the first is ID4711: .*SmithJohn"):
        run_job(
            THORAX,
            dataset_dir=dataset_directory,
            output_dir=output_directory,
            anonymous=True,
            network=False,
            refine=False,
        )
    assert read_statuses(output_directory) == {
        "case_2": "failed: see the terminal output for the cause",
        "case_1": "done",
    }
    assert list_output_files(output_directory) == ["case_1", "summary.csv"]
    for path in (path for path in output_directory.rglob("*") if path.suffix in (".json", ".csv", ".html")):
        assert not re.search(IDENTIFIER_PATTERN, re.sub(r'data:image[^"]*', "", path.read_text()))


def test_a_failure_omits_the_patient_name_and_other_results_are_listed(tmp_path, capsys):
    write_unreadable_case(tmp_path / "data" / "a")
    write_result(tmp_path / "output" / "removed", fingerprint="0")
    with pytest.raises(InputError):
        run_job(THORAX, dataset_dir=tmp_path / "data", output_dir=tmp_path / "output")
    assert re.search("duplicated slice: .*…_….dcm", read_statuses(tmp_path / "output")["a"])
    assert "not in the summary: removed." in capsys.readouterr().out


def test_an_evaluation_failure_omits_the_patient_name(tmp_path):
    write_unreadable_case(tmp_path / "data" / "a")
    with pytest.raises(InputError, match="duplicated slice: .*…_….dcm"):
        run_job(THORAX, "evaluate", dataset_dir=tmp_path / "data", output_dir=tmp_path / "output")


def test_only_recorded_identified_files_are_removed(tmp_path):
    write_result(tmp_path / "annotated", fingerprint="0")
    write_result(tmp_path / "failed", "outdated", fingerprint="0")
    write_result(tmp_path / "anonymous", anonymous=True, fingerprint="0")
    (tmp_path / "annotated" / "notes.txt").write_text("user notes")
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / "metrics.json").write_text(json.dumps([1]))
    remove_identified_results(tmp_path, (), (), ())
    assert {name: list_output_files(tmp_path / name) for name in list_output_files(tmp_path)} == {
        "annotated": ["notes.txt"],
        "anonymous": ["metrics.json", "report.html"],
        "foreign": ["metrics.json"],
    }


@pytest.mark.parametrize(("metrics", "message"), [({"fingerprint": "0"}, "has changed"), ({}, "not of this batch")])
def test_nothing_is_removed_if_an_identified_result_cannot_be_removed(tmp_path, metrics, message):
    write_result(tmp_path / "a", fingerprint="0")
    write_result(tmp_path / "b", **metrics)
    (tmp_path / "b" / "report.html").write_text("signed")
    with pytest.raises(InputError, match=message):
        remove_identified_results(tmp_path, (), (), ())
    assert list_output_files(tmp_path / "a") == list_output_files(tmp_path / "b") == ["metrics.json", "report.html"]
