"""Assigning rigid registrations to treatment scans."""

import shutil

import pytest
from scipy.spatial.transform import Rotation

from ctreg import InputError
from dicom_files import read_first_header, update_attributes
from export_files import get_couch_shifts_mm, get_dates


def test_cbcts_in_the_planning_frame_each_get_their_match(builder):
    frame_uid = read_first_header(builder.ct).FrameOfReferenceUID
    for date, shift_mm in (("20200113", 1), ("20200114", 2)):
        builder.add_couch_match(f"m{date}", builder.add_series(date, date, FrameOfReferenceUID=frame_uid), shift_mm)
    export = builder.read_export(since="2020-01-10")
    assert get_dates(export) == ["2020-01-13", "2020-01-14"]
    assert get_couch_shifts_mm(export) == [-1, -2]


def test_cbcts_in_one_frame_get_only_the_match_that_references_their_images(builder):
    scans = [
        builder.add_series(date, date, FrameOfReferenceUID="1.2.4") for date in ("20200110", "20200113", "20200114")
    ]
    builder.add_couch_match("m1", scans[0], 1)
    builder.add_couch_match("m2", scans[1], 2)
    assert get_couch_shifts_mm(builder.read_export())[2:] == [-1, -2, None]
    assert get_couch_shifts_mm(builder.read_export(leave_out="2020-01-10,2020-01-13"))[2:] == [None]
    for scan in scans[:2]:
        shutil.rmtree(scan)
    assert get_couch_shifts_mm(builder.read_export())[2:] == [None]


def test_match_whose_image_references_are_all_broken_applies_by_frame(builder):
    for index, path in enumerate([*builder.ct.iterdir(), *builder.cbcts[0].iterdir()]):
        update_attributes(path, SOPInstanceUID=f"1.2.5.{index}")
    assert get_couch_shifts_mm(builder.read_export())[1] == -7


def add_rotated_match(builder, angle_deg):
    rotation = Rotation.from_euler("z", angle_deg, degrees=True).as_matrix()
    builder.add_couch_match("second", builder.cbcts[0], 7, rotation)


def test_matches_within_the_displacement_tolerance_are_equal(builder):
    add_rotated_match(builder, 0.001)
    assert get_couch_shifts_mm(builder.read_export())[1] == pytest.approx(-7, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"), [({}, "several couch matches"), ({"couch_match": "last"}, "same date and time")]
)
def test_simultaneous_matches_that_differ_by_a_rotation_are_rejected(builder, options, message):
    add_rotated_match(builder, 2.8)
    with pytest.raises(InputError, match=message):
        builder.read_export(**options)
