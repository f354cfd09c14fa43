"""Locking and atomic replacement of an output directory. Whole runs are tested in workflows/test_safety.py."""

import errno
import json
import os
import shutil
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from ctreg import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.images import write_image
from ctreg.storage.output_directory import lock_output_directory, recover_directory, resolve_input_paths
from ctreg.storage.run_kind import RunKind
from helpers import RELEASED

NAMES = ("a.dcm", "b.dcm", "slices", "metrics.json")
OLD = {"a.dcm": "old a", "slices/1": "old 1", "slices/2": "old 2", "metrics.json": "old"}
NEW = {"b.dcm": "new b", "slices/1": "new 1", "metrics.json": "new"}


def create_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_result(directory, files, run_kind=RunKind.REGISTRATION, names=NAMES, inputs=(), **options):
    with (
        lock_output_directory(directory, run_kind, names, resolve_input_paths(inputs)) as output,
        output.stage_replacement(**options) as staging_directory,
    ):
        create_files(staging_directory, files)


def read_files(directory):
    files = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if not name.startswith(".ctreg")}


def test_a_run_replaces_only_the_files_in_the_manifest(tmp_path):
    write_result(tmp_path, OLD)
    create_files(
        tmp_path, foreign_files := {"notes.txt": "foreign", "slices/.DS_Store": "foreign", "other/a.dcm": "foreign"}
    )
    write_result(tmp_path, NEW)
    assert read_files(tmp_path) == NEW | foreign_files and [path.name for path in tmp_path.glob(".*")] == [
        ".ctreg.json"
    ]
    write_result(tmp_path, {"a.dcm": "again"}, keep_other_files=True)
    assert read_files(tmp_path) == NEW | foreign_files | {"a.dcm": "again"}


def test_a_copied_result_can_be_replaced(tmp_path):
    write_result(tmp_path / "a", OLD)
    write_result(shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile), NEW)
    assert read_files(tmp_path / "b") == NEW


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("b.dcm", "was not written"),
        ("slices/3", "was not written"),
        ("a.dcm", "has changed"),
        ("slices/2", "has changed"),
    ],
)
def test_a_foreign_or_edited_file_with_an_output_name_is_reported_and_kept(tmp_path, name, problem):
    write_result(tmp_path, OLD)
    create_files(tmp_path, {name: "foreign"})
    with pytest.raises(InputError, match=f"{name} {problem}"):
        write_result(tmp_path, NEW)
    assert read_files(tmp_path) == OLD | {name: "foreign"}


def test_a_symbolic_link_is_never_followed(tmp_path):
    write_result(tmp_path / "out", OLD)
    (tmp_path / "out" / "slices").rename(tmp_path / "archive")
    (tmp_path / "out" / "slices").symlink_to(tmp_path / "archive")
    with pytest.raises(InputError, match="slices was not written"):
        write_result(tmp_path / "out", NEW)
    assert read_files(tmp_path / "archive") == {"1": "old 1", "2": "old 2"}


def test_a_manifest_with_a_path_outside_its_directory_is_rejected(tmp_path):
    write_result(tmp_path / "out", OLD)
    manifest = tmp_path / "out" / ".ctreg.json"
    manifest.write_text(manifest.read_text().replace('"a.dcm"', '"../a.dcm"'))
    with pytest.raises(InputError, match="is damaged"):
        write_result(tmp_path / "out", NEW)


@pytest.mark.parametrize("name", ["a.dcm", "slices"])
def test_an_earlier_output_is_kept_while_it_is_an_input(tmp_path, name):
    write_result(tmp_path, OLD)
    with pytest.raises(InputError, match="the input .* would be overwritten"):
        write_result(tmp_path, NEW, inputs=[tmp_path / name])
    write_result(tmp_path, NEW, inputs=[tmp_path])


def test_another_run_kind_is_rejected_until_its_result_is_deleted(tmp_path):
    write_result(tmp_path, {"metrics.json": "old"})
    with pytest.raises(InputError, match=r"another kind of run \(registration: metrics.json\)"):
        write_result(tmp_path, {"summary.csv": ""}, RunKind.BATCH, ["summary.csv"])
    (tmp_path / "metrics.json").unlink()
    write_result(tmp_path, {"summary.csv": ""}, RunKind.BATCH, ["summary.csv"])


def test_any_string_is_a_run_kind(tmp_path):
    write_result(tmp_path, OLD, "calibration")
    write_result(tmp_path, NEW, "calibration")
    assert json.loads((tmp_path / ".ctreg.json").read_text())["run"] == "calibration"
    with pytest.raises(InputError, match=r"another kind of run \(calibration"):
        write_result(tmp_path, NEW)


def test_a_concurrent_run_is_rejected_without_disturbing_the_first(tmp_path):
    with (
        lock_output_directory(tmp_path, RunKind.REGISTRATION, NAMES) as output,
        output.stage_replacement() as staging_directory,
    ):
        create_files(staging_directory, NEW)
        for _ in range(2):
            with pytest.raises(InputError, match="another run is writing to"):
                write_result(tmp_path, OLD)
    assert read_files(tmp_path) == NEW


def test_a_run_that_writes_nothing_leaves_no_directory(tmp_path):
    with pytest.raises(KeyError), lock_output_directory(tmp_path / "a" / "b", RunKind.REGISTRATION, NAMES):
        raise KeyError
    assert not list(tmp_path.iterdir())


@contextmanager
def intercept_changes(callback):
    """Call `callback` with a number from 1 before each change to the file system, except for the callback's changes."""
    numbers = count(1)
    in_callback = False

    def intercept_call(function, *args, **kwargs):
        nonlocal in_callback
        if not in_callback:
            in_callback = True
            try:
                callback(next(numbers))
            finally:
                in_callback = False
        return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "mkdir", "rmdir", "unlink"):
            patch.setattr(os, name, partial(intercept_call, getattr(os, name)))
        yield


def capture_crash_states(directory, operation):
    """Run `operation(directory)`, and return a copy of each state that a kill would have left, without clean-up."""
    copies = []

    def copy_directory(number):
        copies.append(shutil.copytree(directory, f"{directory}_{number}", copy_function=shutil.copyfile))

    with intercept_changes(copy_directory):
        operation(directory)
    return [Path(copy) for copy in copies]


def test_recovery_gives_a_complete_result_after_a_kill_of_the_run_and_of_the_recovery(tmp_path):
    write_result(tmp_path / "out", OLD)
    outcomes = []
    for directory in capture_crash_states(tmp_path / "out", partial(write_result, files=NEW)):
        assert "metrics.json" not in read_files(directory) or read_files(directory) in (OLD, NEW)
        interrupted_recoveries = capture_crash_states(directory, recover_directory)
        outcomes.append(read_files(directory))
        for state in (directory, *interrupted_recoveries):
            with lock_output_directory(state, RunKind.REGISTRATION, NAMES) as output:
                assert output.is_complete and set(output.files) == set(outcomes[-1])
            assert [path.name for path in state.glob(".*")] == [".ctreg.json"]
    assert outcomes.count(OLD) > 10 and NEW in outcomes
    assert outcomes.count(OLD) + outcomes.count(NEW) == len(outcomes)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_process_leaves_the_directory_unlocked_and_recoverable(tmp_path):
    def exit_after_first_new_file(_number):
        if (tmp_path / "b.dcm").exists():
            os._exit(9)

    write_result(tmp_path, OLD)
    process_id = os.fork()
    if process_id == 0:
        try:
            with intercept_changes(exit_after_first_new_file):
                write_result(tmp_path, NEW)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == 9
    recover_directory(tmp_path)
    assert read_files(tmp_path) == OLD


def test_an_error_at_any_change_leaves_the_old_or_the_new_result(tmp_path):
    def raise_disk_full(failing_number, number):
        if number == failing_number:
            raise OSError(errno.ENOSPC, "")

    failure_count = 0
    for failing_number in range(1, 40):
        directory = tmp_path / str(failing_number)
        write_result(directory, OLD)
        expected = NEW
        with intercept_changes(partial(raise_disk_full, failing_number)):
            try:
                write_result(directory, NEW)
            except InputError as error:
                assert "No space left" in str(error)
                failure_count += 1
                expected = OLD
        assert read_files(directory) == expected
    assert 10 < failure_count < 39


LEGACY_FILES = {
    RunKind.REGISTRATION: ["warped.nii.gz", "registration.dcm", "deformed_ct/0001.dcm", "report.html"],
    RunKind.BATCH: [],
    RunKind.ACCUMULATION: ["accumulated_dose.dcm", "seen.nii.gz", "fractions/01.html", "report.html"],
    RunKind.EVALUATION: ["cases.csv", "summary.csv", "bars.png", "pictures/a.png"],
    RunKind.TRAINING: [],
}


@pytest.mark.parametrize("run_kind", LEGACY_FILES)
def test_a_result_without_a_manifest_is_replaced_only_by_the_same_run_kind(tmp_path, run_kind):
    shutil.copytree(RELEASED / run_kind, tmp_path, dirs_exist_ok=True)
    create_files(tmp_path, dict.fromkeys(LEGACY_FILES[run_kind], "ctreg") | {"notes.txt": "foreign"})
    for other in set(LEGACY_FILES) - {run_kind}:
        with pytest.raises(InputError, match=f"another kind of run \\({run_kind}"):
            write_result(tmp_path, NEW, other)
    write_result(tmp_path, NEW, run_kind)
    assert read_files(tmp_path) == NEW | {"notes.txt": "foreign"}


@pytest.mark.parametrize(
    ("run_kind", "name"),
    [
        (RunKind.REGISTRATION, "registration.dcm"),
        (RunKind.REGISTRATION, "deformed_ct/0002.dcm"),
        (RunKind.REGISTRATION, "moving_dose_on_fixed.dcm"),
        (RunKind.ACCUMULATION, "fractions/day1/ct.dcm"),
        (RunKind.EVALUATION, "pictures/holiday.png"),
    ],
)
def test_a_file_added_to_a_result_without_a_manifest_is_foreign(tmp_path, run_kind, name):
    shutil.copytree(RELEASED / run_kind, tmp_path, dirs_exist_ok=True)
    create_files(tmp_path, {name: "foreign"})
    with pytest.raises(InputError, match=f"{name} was not written"):
        write_result(tmp_path, NEW, run_kind, [Path(name).parts[0]])


def test_the_metrics_json_of_another_program_is_foreign(tmp_path):
    create_files(tmp_path, {"metrics.json": json.dumps({"outputs": ["a.dcm"]}), "a.dcm": "ctreg"})
    with pytest.raises(InputError, match="was not written"):
        write_result(tmp_path, NEW)


def write_phantom_files(directory, shape, text):
    create_files(directory, dict.fromkeys(("moving.nii.gz", "fixed_points.csv"), text))
    write_image(directory / "fixed.nii.gz", Volume(torch.zeros(1, 1, *shape), Grid.from_center(shape, 4)))


def replace_phantom(directory, shape):
    with (
        lock_output_directory(directory, RunKind.PHANTOM, ()) as output,
        output.stage_replacement() as staging_directory,
    ):
        write_phantom_files(staging_directory, shape, "new")


def test_a_phantom_without_a_manifest_is_replaced_by_one_of_the_same_shape(tmp_path):
    shutil.copy(RELEASED / "registration" / "metrics.json", tmp_path)
    write_phantom_files(tmp_path / "phantom", (8, 9, 10), "old")
    create_files(tmp_path / "phantom", {"notes.txt": "foreign"})
    replace_phantom(tmp_path / "phantom", (8, 9, 10))
    assert (tmp_path / "phantom" / "fixed_points.csv").read_text() == "new"
    assert (tmp_path / "phantom" / "notes.txt").read_text() == "foreign"


@pytest.mark.parametrize(
    ("directory_name", "shape", "has_parent_result"),
    [("phantom", (8, 9, 11), True), ("scans", (8, 9, 10), True), ("phantom", (8, 9, 10), False)],
)
def test_other_scans_with_the_file_names_of_a_phantom_are_foreign(tmp_path, directory_name, shape, has_parent_result):
    if has_parent_result:
        shutil.copy(RELEASED / "registration" / "metrics.json", tmp_path)
    write_phantom_files(tmp_path / directory_name, shape, "foreign")
    with pytest.raises(InputError, match="was not written"):
        replace_phantom(tmp_path / directory_name, (8, 9, 10))
    assert (tmp_path / directory_name / "fixed_points.csv").read_text() == "foreign"
