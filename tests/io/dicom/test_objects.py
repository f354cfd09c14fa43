"""The stamp that labels the objects of one scan."""

from ctreg.io.dicom.objects import SeriesStamp
from dicom_files import create_dataset


def test_two_series_of_one_date_get_distinct_labels():
    headers = [
        create_dataset(SeriesInstanceUID=series_uid, StudyDate="20200101", SeriesDate="20200117")
        for series_uid in ("1.2.1", "1.2.2")
    ]
    first_label, second_label = (SeriesStamp.from_header(header).format_label("TO") for header in headers)
    assert first_label != second_label
    assert "20200117" in first_label
    assert len(first_label) <= 16
