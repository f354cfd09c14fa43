"""Reading and writing RT Structure Sets."""

import numpy as np
import pytest

import dicom_files
from ctreg import InputError
from ctreg.io.dicom.objects import SeriesStamp, write_object
from ctreg.io.dicom.series import read_series
from ctreg.io.dicom.structures import create_structure_set, read_structures
from dicom_files import create_sphere_contours, write_ct, write_rtstruct
from helpers import for_each_seed, read_case_files
from ramp_series import BOUNDING_GRID, RAMP

SPHERE_CONTOURS = create_sphere_contours(RAMP.grid, BOUNDING_GRID.center_lps, 9)


@for_each_seed
def test_contours_points_and_roi_attributes_round_trip(ct_directory, tmp_path, seed):
    _, series = read_series(ct_directory)
    center_lps = BOUNDING_GRID.center_lps + np.random.default_rng(seed).uniform(-3, 3, 3)
    contours = create_sphere_contours(RAMP.grid, center_lps, 9)
    path = write_rtstruct(tmp_path / "s.dcm", ct_directory, {"PTV": contours, "é": [contours[0][:1]]})
    stamp = SeriesStamp.from_header(series.first_header)
    write_object(
        tmp_path / "copy.dcm", create_structure_set(read_structures(path, series), series, "copy", "CO", stamp)
    )
    ptv, point = read_structures(tmp_path / "copy.dcm", series)
    assert (ptv.number, ptv.interpreted_type, ptv.color, point.name) == (3, "PTV", (3, 200, 50), "é")
    assert np.allclose(ptv.contours, contours, atol=1e-3)
    assert np.allclose(point.open_contours, contours[0][0], atol=1e-3)


@pytest.mark.parametrize(
    ("is_frame_shared", "message"),
    [(False, "s.dcm belongs to another frame"), (True, "s.dcm was drawn on another series")],
)
def test_structure_set_of_another_series_is_rejected(ct_directory, tmp_path, is_frame_shared, message):
    frame_uid = dicom_files.read_first_header(ct_directory).FrameOfReferenceUID if is_frame_shared else "1.2.4"
    files = {
        "fixed": ct_directory,
        "moving": write_ct(tmp_path / "other", RAMP, FrameOfReferenceUID=frame_uid),
        "moving_structures": write_rtstruct(tmp_path / "s.dcm", ct_directory, {"a": []}),
    }
    with pytest.raises(InputError, match=message):
        read_case_files(files)


def test_truncated_structure_set_is_rejected_or_has_all_contours(ct_directory, tmp_path):
    _, series = read_series(ct_directory)
    path = write_rtstruct(tmp_path / "s.dcm", ct_directory, {"PTV": SPHERE_CONTOURS})
    content = path.read_bytes()
    for length in np.linspace(0, len(content) - 1, 60).astype(int):
        path.write_bytes(content[:length])
        try:
            assert len(read_structures(path, series)[0].contours) == len(SPHERE_CONTOURS)
        except InputError as error:
            assert str(error).startswith(str(path))


def test_exclusion_structure_applies_to_the_scan_that_exclude_on_names(ct_directory, tmp_path):
    path = write_rtstruct(tmp_path / "s.dcm", ct_directory, {"New": SPHERE_CONTOURS})
    files = {"fixed": ct_directory, "moving": ct_directory, "moving_structures": path}
    case = read_case_files(files, exclude="new", exclude_on="moving")
    assert case.fixed.exclude is None
    assert [structure.name for structure in case.moving.exclude] == ["New"]
    with pytest.raises(InputError, match="seems drawn on the moving scan"):
        read_case_files(files, exclude="new")
