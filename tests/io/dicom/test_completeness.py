"""Counting the slices that a transfer lost."""

import pydicom

from dicom_files import create_dataset, write_rtstruct
from export_files import ExportBuilder


def delete_slice(directory, index):
    paths = sorted(directory.iterdir(), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])
    paths[index].unlink()


def read_missing_counts(builder):
    return [fraction.missing_slice_count for fraction in builder.read_export().imaged_fractions]


def test_missing_slices_are_counted_from_gaps_references_and_images_in_acquisition(tmp_path):
    builder = ExportBuilder(tmp_path)
    registered_series, plain_series = builder.cbcts
    contoured_series = builder.add_series("z", "20200110")
    counted_series = builder.add_series("n", "20200113", ImagesInAcquisition=4)
    path = write_rtstruct(tmp_path / "sz", contoured_series, {})
    structure_set = pydicom.dcmread(path)
    study_item = structure_set.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    study_item.RTReferencedSeriesSequence[0].ContourImageSequence = [
        create_dataset(ReferencedSOPInstanceUID=f"1.2.{index}") for index in range(4)
    ]
    structure_set.save_as(path)
    assert read_missing_counts(builder) == [0, 0, 0, 0]

    delete_slice(plain_series, 1)
    for _ in range(3):
        delete_slice(registered_series, -1)
    delete_slice(contoured_series, 0)
    delete_slice(counted_series, -1)
    assert read_missing_counts(builder) == [1, 3, 1, 1]
