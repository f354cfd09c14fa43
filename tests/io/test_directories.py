"""No part of a series directory or a data set directory is dropped silently."""

import shutil

import pytest
import torch

from ctreg import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.datasets import find_cases, pair_with_atlas
from ctreg.io.dicom.series import read_series
from ctreg.storage.digest import compute_digest
from dicom_files import create_slice_grid, write_ct

GRID = create_slice_grid(Grid.from_center((24, 24, 24), 1), spacing_mm=(3, 3, 3))
SCAN = Volume(torch.zeros(1, 1, *GRID.shape), GRID)


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"content")


def list_roles(directory):
    return {name: sorted(entry.files) for name, entry in find_cases(directory).items()}


def test_dicom_directories_need_no_suffix_and_may_be_nested_or_linked(tmp_path):
    data = tmp_path / "data"
    for path in (data / "plain", data / "nested" / "study" / "series", data / "labelled", tmp_path / "elsewhere"):
        write_ct(path, SCAN)
    create_files(data, "labelled/labels.nii.gz", "notes/readme.txt", "inner/readme.txt", "out/.ctreg.json")
    write_ct(data / "out" / "a" / "deformed_ct", SCAN)
    for link in (data / "linked", data / "inner" / "series"):
        link.symlink_to(tmp_path / "elsewhere")
    expected = {name: ["fixed"] for name in ("inner", "linked", "nested", "plain")}
    assert list_roles(data) == expected | {"labelled": ["fixed", "fixed_labels"]}


def test_a_dicom_object_of_a_case_needs_no_suffix(tmp_path):
    create_files(tmp_path, "a/ct/1", "a/cbct/1", "a/fixed_dose")
    assert list_roles(tmp_path) == {"a": ["fixed", "fixed_dose", "moving"]}


def test_a_warning_names_the_ignored_files_of_a_data_set(tmp_path, caplog):
    create_files(tmp_path, "a/ct.nii", "a/ct_points.csv", "a/region.nii", "b/scan.nii", "c/labels.nii")
    assert list(pair_with_atlas({"fixed": tmp_path / "atlas.nii"}, find_cases(tmp_path))) == ["a"]
    expected = [f"Ignored {tmp_path / name}" for name in ("b", "a/ct_points.csv", "c/labels.nii")]
    assert [message.partition(": ")[0] for message in caplog.messages] == expected


def test_a_file_and_a_directory_with_the_same_name_are_rejected(tmp_path):
    create_files(tmp_path, "a.nii", "a/ct.nii")
    with pytest.raises(InputError, match="have the same name"):
        find_cases(tmp_path)


@pytest.mark.parametrize("read_directory", [find_cases, read_series])
def test_a_broken_link_is_rejected(tmp_path, read_directory):
    (write_ct(tmp_path, SCAN) / "unmounted").symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match="broken symbolic link"):
        read_directory(tmp_path)


@pytest.mark.parametrize("first_directory", ["series", "series/first"])
def test_a_series_continues_in_a_linked_subdirectory(tmp_path, first_directory):
    series = tmp_path / "series"
    for path in sorted(write_ct(tmp_path / first_directory, SCAN).iterdir())[:3]:
        (tmp_path / "rest").mkdir(exist_ok=True)
        shutil.move(path, tmp_path / "rest")
    (series / "inner").mkdir()
    initial_digest = compute_digest({"fixed": series}, None)
    for name, target in (("link", tmp_path / "rest"), ("again", tmp_path / "rest"), ("cycle", tmp_path)):
        (series / "inner" / name).symlink_to(target)
    assert read_series(series)[0].grid.shape == GRID.shape and compute_digest({"fixed": series}, None) != initial_digest


def test_a_copy_or_another_series_in_a_subdirectory_is_ignored(tmp_path):
    shutil.copytree(write_ct(tmp_path / "series", SCAN), tmp_path / "copy")
    shutil.move(tmp_path / "copy", tmp_path / "series")
    write_ct(tmp_path / "series" / "other", SCAN)
    assert read_series(tmp_path / "series")[0].grid.shape == GRID.shape
