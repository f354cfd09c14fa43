"""Selecting the series of an export that are treatment scans of the course."""

import pytest

from ctreg import InputError
from dicom_files import update_attributes
from export_files import get_dates, join_remarks

DATES = ["2020-01-08", "2020-01-09"]
CBCT_ATTRIBUTES = {"SeriesDescription": "CBCT"}


def add_matched_series(builder, date, **attributes):
    builder.add_couch_match("mz", builder.add_series("z", date, **attributes), 3)


@pytest.mark.parametrize(
    ("date", "attributes", "reason"),
    [
        ("20191210", {"SeriesDescription": "CT Thorax with contrast"}, "diagnostic"),
        ("20200110", {"SeriesDescription": "PET_CT WB"}, "diagnostic"),
        ("20200110", {"ContrastBolusAgent": "Iohexol"}, "diagnostic"),
        ("20191210", {"ScanOptions": "HELICAL MODE"}, "helical"),
        ("20200110", {"SeriesDescription": "CBCT_MIP"}, "projection"),
        ("20200110", {"ImageType": ["DERIVED", "SECONDARY", "MIP"]}, "projection"),
        ("20180110", CBCT_ATTRIBUTES, "728 days from the course"),
        ("20230110", CBCT_ATTRIBUTES, "1097 days from the course"),
    ],
)
def test_other_scans_are_excluded_with_the_reason_unless_confirmed(builder, date, attributes, reason):
    add_matched_series(builder, date, SeriesNumber=77, **attributes)
    export = builder.read_export()
    assert get_dates(export) == DATES
    assert reason in join_remarks(export)
    assert len(builder.read_export(treatment_scans="77").imaged_fractions) == 3


@pytest.mark.parametrize(
    ("date", "attributes", "reason"),
    [
        ("20191210", {}, "precedes the planning CT"),
        ("20191210", CBCT_ATTRIBUTES, "precedes the planning CT"),
        ("20200101", {}, "no later than the planning CT"),
        ("20200401", CBCT_ATTRIBUTES, "break of over 45 days"),
        ("20200110", {"SpiralPitchFactor": 0.9}, "helical"),
        ("20200110", {"SeriesDescription": "CT Thorax"}, "described as a CT"),
    ],
)
def test_ambiguous_scans_are_rejected_until_excluded_or_confirmed(builder, date, attributes, reason):
    add_matched_series(builder, date, SeriesNumber=77, **attributes)
    with pytest.raises(InputError, match=f"--leave_out.*--treatment_scans.*{reason}"):
        builder.read_export()
    assert get_dates(builder.read_export(leave_out="77")) == DATES
    assert len(builder.read_export(treatment_scans="all").imaged_fractions) == 3


def test_scan_between_planning_ct_and_plan_is_ambiguous(builder, tmp_path):
    update_attributes(tmp_path / "pA", RTPlanDate="20200106")
    add_matched_series(builder, "20200103")
    with pytest.raises(InputError, match="precedes the plan$"):
        builder.read_export()


def test_described_series_among_cbcts_is_ambiguous(builder):
    builder.add_series("cbct", "20200110", **CBCT_ATTRIBUTES)
    add_matched_series(builder, "20200113", SeriesDescription="Thorax 1.0 B31f")
    with pytest.raises(InputError, match="B31f.*does not say that it is a CBCT"):
        builder.read_export()


@pytest.mark.parametrize(
    "attributes",
    [
        {"SeriesDescription": "Pelvis"},
        {"SeriesDescription": "4D CBCT Average"},
        {"SeriesDescription": "CBCT low contrast, 50% dose"},
        {"SeriesDescription": "Aligned resampled CB02", "ImageType": ["DERIVED", "PRIMARY", "AXIAL"]},
        {"SeriesDescription": "CT 1", "DistanceSourceToDetector": 1536},
    ],
)
def test_treatment_scans_are_kept_regardless_of_their_description(builder, attributes):
    builder.add_series("z", "20200110", **attributes)
    assert get_dates(builder.read_export()) == [*DATES, "2020-01-10"]


def test_cbct_that_is_matched_to_the_ct_of_another_plan_is_excluded(builder):
    builder.ct = builder.add_series("second", "20200110")
    builder.add_plan("B", builder.ct)
    add_matched_series(builder, "20200113", **CBCT_ATTRIBUTES)
    assert get_dates(builder.read_export(plan="A")) == DATES
