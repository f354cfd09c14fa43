"""Notes on inputs that are empty or have no counterpart."""

import torch

from ctreg.analysis.unused_inputs import describe_unused_inputs
from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from dicom_files import create_sphere_contours, write_rtstruct
from helpers import read_case_files


def read_case_with_structures(dataset, directory, fixed_names, moving_names, **options):
    """Read the scans of `dataset`, each with one sphere for each of its structure names."""
    files = {side: dataset.files[side] for side in ("fixed", "moving")}
    for side, grid, names in zip(("fixed", "moving"), dataset.grids, (fixed_names, moving_names), strict=True):
        contours_by_name = dict.fromkeys(names, create_sphere_contours(grid, grid.center_lps, 5))
        files[f"{side}_structures"] = write_rtstruct(directory / f"{side}.dcm", files[side], contours_by_name)
    return read_case_files(files, **options)


def test_unnamed_structures_are_not_paired_and_a_note_reports_it(half_scale_dicom_dataset, tmp_path):
    case = read_case_with_structures(half_scale_dicom_dataset, tmp_path, ["", "GTV"], ["", "GTV_day"])
    assert [structure.name for structure in case.fixed.structures] == ["Unnamed ROI 3", "GTV"] and not case.guidance
    (note,) = describe_unused_inputs(case)
    assert "none was scored" in note and "moving: Unnamed ROI 3, GTV_day" in note and "--same_structures" in note


def test_an_unnamed_structure_can_be_paired_and_a_note_lists_the_unpaired(half_scale_dicom_dataset, tmp_path):
    options = {"same_structures": "Unnamed ROI 3=Gut", "steer": "Unnamed ROI 3"}
    case = read_case_with_structures(half_scale_dicom_dataset, tmp_path, ["", "GTV"], ["Gut", "GTV_day"], **options)
    assert [moving.name for _, moving in case.guidance.structures] == ["Gut"]
    (note,) = describe_unused_inputs(case)
    assert "were not scored (fixed: GTV; moving: GTV_day)" in note


def test_notes_report_an_empty_label_map_and_unlisted_labels():
    labels = Volume(torch.arange(200).view(1, 1, 200, 1, 1), Grid.from_center((200, 1, 1), 1))
    assert list(describe_unused_inputs(Case(Scan(None, labels.with_data(0 * labels.data)), Scan(None, labels)))) == [
        "The fixed label map is empty: all its voxels are 0.",
        "The moving label map has 199 labels; only the first 128 are listed.",
    ]
