"""Listing the files of an export, and identifying and dating its series."""

import os
from itertools import count
from pathlib import Path

import pytest

from ctreg import InputError
from ctreg.io.dicom.objects import SHORT_HASH_LENGTH, SeriesStamp
from dicom_files import create_dataset, read_first_header
from export_files import ExportBuilder, get_dates, join_remarks


@pytest.fixture
def builder(tmp_path):
    return ExportBuilder(tmp_path / "export")


def test_linked_directories_are_followed_once(builder, tmp_path):
    linked_directory = (builder.directory / "y").rename(tmp_path / "elsewhere")
    builder.add_series("../neighbor", "20200110", PatientID="P2")
    builder.add_series("out/earlier", "20200110")
    link_targets = {
        "y": linked_directory,
        "again": linked_directory,
        "y/cycle": builder.directory,
        "parent": tmp_path,
        "output": "out/earlier",
    }
    for name, target in link_targets.items():
        (builder.directory / name).symlink_to(target)
    assert get_dates(builder.read_export()) == ["2020-01-08", "2020-01-09"]


def test_broken_links_are_reported_in_remarks_and_in_errors(builder):
    (builder.directory / "day 3").symlink_to("unmounted")
    (builder.directory / "loop").symlink_to("loop")
    assert "NOT READ: day 3 (broken link). NOT READ: loop (broken link)." in join_remarks(builder.read_export())
    with pytest.raises(InputError, match="no dose.*day 3"):
        builder.read_export(leave_out="dA")


def test_unreadable_directory_is_reported(builder, monkeypatch):
    scandir = os.scandir

    def deny_directory(path):  # File permissions do not apply to root.
        if Path(path).name == "y":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_directory)
    assert "NOT READ: y (Permission denied)." in join_remarks(builder.read_export())


def test_truncated_slice_does_not_block_other_fractions(builder):
    path = min(builder.cbcts[0].iterdir())
    content = path.read_bytes()
    for length in range(0, len(content), 23):
        path.write_bytes(content[:length])
        assert get_dates(builder.read_export()) == ["2020-01-08", "2020-01-09"]


def find_hash_collision():
    """Return a short hash, and two Series Instance UIDs that have it."""
    uids_by_hash = {}
    for number in count():
        uid = f"1.2.3.{number}"
        short_hash = SeriesStamp.from_header(create_dataset(SeriesInstanceUID=uid)).short_hash
        if short_hash in uids_by_hash:
            return short_hash, (uids_by_hash[short_hash], uid)
        uids_by_hash[short_hash] = uid


def test_series_with_colliding_hashes_get_distinct_identifiers_and_doses(builder):
    short_hash, uids = find_hash_collision()
    builder.add_series("morning", "20200110", SeriesInstanceUID=uids[0], SeriesTime="0800")
    cbct = builder.add_series("afternoon", "20200110", SeriesInstanceUID=uids[1], SeriesTime="1500")
    deformed_ct = builder.add_series(
        "deformed",
        "20200110",
        SeriesDescription=f"ctreg deformed CT {short_hash}",
        FrameOfReferenceUID=read_first_header(cbct).FrameOfReferenceUID,
    )
    builder.add_plan("QA", deformed_ct)
    fractions = builder.read_export(same_day="each").imaged_fractions
    identifiers = [fraction.identifier for fraction in fractions]
    assert len(set(identifiers)) == 4
    assert [len(identifier) > SHORT_HASH_LENGTH for identifier in identifiers] == [False, False, True, True]
    assert [bool(fraction.dose) for fraction in fractions] == [False, False, False, True]
    remaining_fraction = builder.read_export(leave_out=identifiers[2]).imaged_fractions[2]
    assert remaining_fraction.identifier == short_hash + identifiers[3][SHORT_HASH_LENGTH:]


@pytest.mark.parametrize("date", ["20200230", "20201301", "00000000"])
@pytest.mark.filterwarnings("ignore:Invalid value for VR DA")
def test_invalid_date_is_not_replaced_by_the_study_date(builder, date):
    builder.add_series("z", "20200110", AcquisitionDate=date)
    assert get_dates(builder.read_export())[-1] == "2020-01-10"
    builder.add_series("undated", date, StudyDate="20200113")
    with pytest.raises(InputError, match="no valid date.*--leave_out"):
        builder.read_export()
