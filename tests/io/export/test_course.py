"""Resolving an export into one plan and its imaged fractions."""

import shutil

import pytest
from pydicom import uid

from ctreg import InputError
from ctreg.io.export.scans import read_fraction_scan, read_planning_scan
from dicom_files import copy_as_recalculated, read_first_header, update_attributes
from export_files import get_couch_shifts_mm, get_dates

DATES = ["2020-01-08", "2020-01-09"]


def test_export_is_resolved_by_references_and_dates_despite_unrelated_files(builder, tmp_path):
    shutil.copytree(tmp_path / "y", tmp_path / "copy of y")
    (tmp_path / "notes.txt").write_text("not DICOM")
    builder.add_series("phase 50", "20200101")
    builder.add_series("out/earlier", "20200110")
    builder.add_series("deformed", "20200110", SeriesDescription="ctreg deformed CT (pass) 2020-01-10 ABCD")
    export = builder.read_export()
    assert get_dates(export) == DATES
    assert get_couch_shifts_mm(export) == [None, -7]
    assert export.planned_fraction_count == 30
    assert len(export.imaged_fractions[0].cbct.paths) == 4
    assert export.ct.path.parent == builder.ct
    lines = export.describe_contents()
    assert "NO couch match" in lines[1]
    assert "no later than the planning CT" in lines[3]


def test_broken_references_fall_back_to_the_frame_of_reference(builder, tmp_path):
    for name in ("sA", "pA"):
        update_attributes(tmp_path / name, SOPInstanceUID=uid.generate_uid())
    assert builder.read_export().doses[0].path.name == "dA"


def test_halcyon_plan_is_read(builder, tmp_path):
    update_attributes(tmp_path / "pA", SOPClassUID="1.2.246.352.70.1.70")
    assert builder.read_export().planned_fraction_count == 30


def add_boost_plan(builder):
    builder.add_plan("Boost", builder.ct, (5,))


def add_replan(builder):
    builder.add_plan("B", builder.add_series("replan", "20200110"))


def add_second_patient(builder):
    builder.add_series("other", "20190505", PatientID="P2")


def add_same_day_cbct(builder):
    builder.add_series("later", "20200109", SeriesTime="1105")


def add_offline_match(builder):
    builder.add_couch_match("offline", builder.cbcts[0], 9, ContentDate="20200110")


def add_second_dose(builder):
    copy_as_recalculated(builder.directory / "dA", builder.directory / "d2", DoseGridScaling=0.0021)


def add_fraction_group(builder):
    builder.add_plan("A", builder.ct, (25, 5))


@pytest.mark.parametrize(
    ("add_ambiguity", "message", "options", "expected_shift_mm"),
    [
        (add_boost_plan, r"--plan.*'Boost', 2020-01-02", {"plan": "a"}, -7),
        (add_replan, "--plan", {"plan": "pA"}, -7),
        (add_second_patient, r"--patient.*P2 \(2019-05-05", {"patient": "p1"}, -7),
        (add_same_day_cbct, "--same_day.*2020-01-09 11:05", {"same_day": "LAST"}, None),
        (add_offline_match, "--couch_match.*2020-01-10", {"couch_match": "last"}, -9),
        (add_second_dose, "--dose", {"dose": "dA"}, -7),
        (add_fraction_group, "25 and 5 fractions", {"planned_fractions": 30}, -7),
    ],
)
def test_ambiguity_is_rejected_with_the_option_that_resolves_it(
    builder, add_ambiguity, message, options, expected_shift_mm
):
    add_ambiguity(builder)
    with pytest.raises(InputError, match=message):
        builder.read_export()
    export = builder.read_export(**options)
    assert get_dates(export) == DATES
    assert get_couch_shifts_mm(export) == [None, expected_shift_mm]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"planned_fractions": 1}, "2 CBCTs for a plan of 1"),
        ({"leave_out": "2020-01-08, 2020-01-09"}, "no CBCT"),
        ({"leave_out": "nothing"}, "nothing in the export"),
        ({"leave_out": "dA"}, "no dose"),
        ({"since": "8.1.2020"}, "such as 2020-01-17"),
    ],
)
def test_options_that_leave_no_valid_course_are_rejected(builder, options, message):
    with pytest.raises(InputError, match=message):
        builder.read_export(**options)


def test_dose_recalculated_on_a_deformed_ct_belongs_to_its_fraction(builder):
    short_hash = builder.read_export().imaged_fractions[1].cbct.stamp.short_hash
    deformed_ct = builder.add_series(
        "deformed",
        "20200109",
        SeriesDescription=f"ctreg deformed CT {short_hash}",
        FrameOfReferenceUID=read_first_header(builder.cbcts[0]).FrameOfReferenceUID,
    )
    builder.add_plan("QA", deformed_ct, (1,), factor=1 / 30)
    export = builder.read_export()
    assert [fraction.dose and fraction.dose.path.name for fraction in export.imaged_fractions] == [None, "dQA"]
    ct = read_planning_scan(export)
    cbct = read_fraction_scan(export.imaged_fractions[1], 30, ct, None)
    assert float(cbct.dose.volume.data.max()) == pytest.approx(float(ct.dose.volume.data.max()), rel=0.01)
