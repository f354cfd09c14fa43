"""Reading and writing RT Doses."""

import numpy as np
import pytest
import torch

import dicom_files
from ctreg import InputError
from ctreg.io.dicom.dose import create_dose_object, read_dose
from ctreg.io.dicom.objects import SeriesStamp, write_object
from ctreg.io.dicom.series import read_series
from ctreg.simulation.motion import sample_affine
from dicom_files import DOSE_GRID_SCALING, FFS, HFS, write_ct, write_rtdose
from helpers import for_each_seed, read_case_files
from ramp_series import BOUNDING_GRID, RAMP

FOUR_FRAME_GRID = dicom_files.create_slice_grid(BOUNDING_GRID, spacing_mm=(9, 9, 9))


@for_each_seed
def test_oblique_dose_round_trips_with_its_scaling(ct_directory, tmp_path, seed):
    _, series = read_series(ct_directory)
    grid = RAMP.grid.apply_affine(sample_affine(np.random.default_rng(seed), np.zeros(3), 40, 100))
    expected = read_dose(write_rtdose(tmp_path / "d.dcm", ct_directory, grid), series)
    stamp = SeriesStamp.from_header(series.first_header)
    write_object(tmp_path / "copy.dcm", create_dose_object(expected, series, "copy", stamp, []))
    actual = read_dose(tmp_path / "copy.dcm", series)
    assert actual.grid_scaling == DOSE_GRID_SCALING
    assert torch.equal(actual.volume.data, expected.volume.data)


@pytest.mark.parametrize("frame_indices", [range(12), range(11, -1, -1), (0, 1, 2, 4, 5, 7, 8, 9, 10, 11)])
@pytest.mark.parametrize("has_absolute_offsets", [False, True])
@pytest.mark.parametrize("orientation", [HFS, FFS])
def test_frames_may_be_reversed_or_unevenly_spaced(
    ct_directory, tmp_path, frame_indices, has_absolute_offsets, orientation
):
    grid = dicom_files.create_slice_grid(BOUNDING_GRID, orientation)
    frame_indices, positions_lps = np.array(frame_indices), dicom_files.get_voxel_positions(grid)
    expected_gy = dicom_files.compute_beam_dose(positions_lps)
    offsets_mm = (
        positions_lps[frame_indices, 0, 0, 2] if has_absolute_offsets else 3.0 * (frame_indices - frame_indices[0])
    )
    path = write_rtdose(
        tmp_path / "d.dcm",
        ct_directory,
        grid,
        NumberOfFrames=len(frame_indices),
        ImagePositionPatient=positions_lps[frame_indices[0], 0, 0].tolist(),
        GridFrameOffsetVector=offsets_mm.tolist(),
        PixelData=(expected_gy[frame_indices] / DOSE_GRID_SCALING).round().astype("<u2").tobytes(),
    )
    dose = read_dose(path, read_series(ct_directory)[1]).volume
    assert dose.grid.is_close(grid)
    assert np.allclose(dose.data[0, 0], expected_gy, atol=0.3)


@pytest.mark.parametrize("offsets_mm", [[0, 0.0005, 12, 18], [0, 0.0005, 0.001, 0.0015]])
def test_nearly_coincident_frames_are_rejected(ct_directory, tmp_path, offsets_mm):
    path = write_rtdose(tmp_path / "d.dcm", ct_directory, FOUR_FRAME_GRID, GridFrameOffsetVector=offsets_mm)
    with pytest.raises(InputError, match="only 0.0005 mm apart"):
        read_dose(path)


def test_close_frames_do_not_refine_the_whole_grid(ct_directory, tmp_path):
    path = write_rtdose(tmp_path / "d.dcm", ct_directory, FOUR_FRAME_GRID, GridFrameOffsetVector=[0, 0.1, 12, 18])
    assert read_dose(path).volume.grid.spacing_mm[0] == pytest.approx(0.5)


def test_dose_in_another_frame_of_reference_is_rejected(ct_directory, tmp_path):
    files = {
        "fixed": ct_directory,
        "moving": write_ct(tmp_path / "other", RAMP),
        "moving_dose": write_rtdose(tmp_path / "d.dcm", ct_directory, RAMP.grid),
    }
    with pytest.raises(InputError, match="d.dcm belongs to another frame"):
        read_case_files(files)


def test_file_of_another_sop_class_is_rejected(ct_directory, tmp_path):
    path = dicom_files.write_rtstruct(tmp_path / "s.dcm", ct_directory, {"a": []})
    with pytest.raises(InputError, match="not a DICOM RT Dose but RT Structure Set"):
        read_case_files({"fixed": ct_directory, "moving": ct_directory, "fixed_dose": path})
