"""Reading and writing CT series."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from pydicom import uid

import dicom_files
from ctreg import InputError
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.objects import SeriesStamp
from ctreg.io.dicom.series import create_series, read_series, write_series
from ctreg.simulation.motion import sample_affine
from dicom_files import FFS, HFP, HFS, write_ct
from helpers import for_each_seed, read_case_files
from ramp_series import BOUNDING_GRID, RAMP, create_ramp


def modify_slices(directory, modify):
    for path in directory.iterdir():
        dataset = pydicom.dcmread(path)
        modify(dataset)
        dataset.save_as(path)


def update_slices(directory, **attributes):
    modify_slices(directory, lambda dataset: dataset.update(attributes))


def find_middle_slice(directory):
    return sorted(directory.iterdir(), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])[5]


def truncate_file(path, stop):
    path.write_bytes(path.read_bytes()[:stop])


def delete_files(paths):
    for path in list(paths):
        path.unlink()


def read_values(directory, selector=None):
    return read_series(directory, selector)[0].data.float()


@pytest.mark.parametrize("orientation", [HFS, FFS, HFP, (0.8, 0.6, 0, -0.6, 0.8, 0)])
def test_voxel_positions_follow_the_headers(tmp_path, orientation):
    ramp = create_ramp(dicom_files.create_slice_grid(BOUNDING_GRID, orientation))
    scan, _ = read_series(write_ct(tmp_path, ramp))
    assert scan.data.dtype == torch.int16
    assert (scan.data - create_ramp(scan.grid).data).abs().max() <= 1


def test_files_that_are_not_slices_are_ignored(ct_directory):
    dicom_files.write_rtdose(ct_directory / "zdose.dcm", ct_directory, RAMP.grid)
    dicom_files.write_rtstruct(ct_directory / "zstruct.dcm", ct_directory, {"a": []})
    localizer = RAMP.crop(RAMP.grid.get_subgrid((0, 0, 0), (1, 9, 9)))
    write_ct(ct_directory, localizer, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    for name, content in (("notes.txt", b"hello"), ("empty", b""), ("Thumbs.db", np.random.default_rng(0).bytes(5000))):
        (ct_directory / name).write_bytes(content)
    assert torch.equal(read_values(ct_directory), RAMP.data)


def test_series_in_a_subdirectory_is_read_without_optional_attributes(ct_directory):
    def delete_optional_attributes(dataset):
        del dataset.FrameOfReferenceUID, dataset.PatientID, dataset.RescaleSlope

    modify_slices(ct_directory, delete_optional_attributes)
    assert torch.equal(read_values(ct_directory.parent), RAMP.data)


def compress_jpeg_lossless(dataset, temporary_path):
    """Compress `dataset` with GDCM. pydicom can neither write nor read JPEG Lossless."""
    writer = sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.SetCompressor("JPEG")
    writer.Execute(sitk.GetImageFromArray(dataset.pixel_array), str(temporary_path), True, -1)
    compressed = pydicom.dcmread(temporary_path)
    dataset["PixelData"], dataset.file_meta = compressed["PixelData"], compressed.file_meta
    dataset.file_meta.MediaStorageSOPClassUID = uid.CTImageStorage


@pytest.mark.parametrize("transfer_syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEGLosslessSV1])
def test_compressed_pixel_data_is_decoded(ct_directory, tmp_path, transfer_syntax):
    for path in ct_directory.iterdir():
        dataset = pydicom.dcmread(path)
        if transfer_syntax == uid.JPEGLosslessSV1:
            compress_jpeg_lossless(dataset, tmp_path / "compressed.dcm")
        else:
            dataset.compress(transfer_syntax)
        dataset.save_as(path, enforce_file_format=True)
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    assert torch.equal(read_values(ct_directory), RAMP.data)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda ct: find_middle_slice(ct).unlink(), "missing slice.*Export the whole series"),
        (lambda ct: shutil.copy(find_middle_slice(ct), ct / "copy"), "duplicated slice.*copy"),
        (lambda ct: write_ct(ct, RAMP), "2 image series; select one with --fixed_series"),
        (lambda ct: update_slices(ct, ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28]), "tilted gantry"),
        (lambda ct: truncate_file(find_middle_slice(ct), -50), "damaged slice"),
        (lambda ct: truncate_file(find_middle_slice(ct), 500), "slice without|damaged"),
        (lambda ct: update_slices(ct, Modality="MR"), "modality MR"),
        (lambda ct: update_slices(ct, Rows=30000, Columns=30000), "the limit is"),
        (lambda ct: delete_files(sorted(ct.iterdir())[1:]), "single slice"),
        (lambda ct: delete_files(ct.iterdir()), "no DICOM image series"),
    ],
)
def test_invalid_series_is_rejected(ct_directory, corrupt, message):
    corrupt(ct_directory)
    with pytest.raises(InputError, match=f"^{ct_directory} .*({message})"):
        read_series(ct_directory)


@pytest.mark.parametrize("selector", ["7", "second TRY", "1.2.30"])
def test_series_is_selected_by_number_description_or_uid(ct_directory, selector):
    attributes = {"SeriesNumber": 7, "SeriesDescription": "Second try", "SeriesInstanceUID": "1.2.30"}
    write_ct(ct_directory, RAMP.with_data(RAMP.data + 5), **attributes)
    assert torch.equal(read_values(ct_directory, selector), RAMP.data + 5)


@for_each_seed
def test_oblique_series_round_trips(ct_directory, tmp_path, seed):
    header = read_series(ct_directory)[1].first_header
    scan = Volume(RAMP.data, RAMP.grid.apply_affine(sample_affine(np.random.default_rng(seed), np.zeros(3), 40, 100)))
    write_series(tmp_path / "copy", create_series(scan, header, "copy", SeriesStamp.from_header(header)))
    actual, _ = read_series(tmp_path / "copy")
    assert torch.equal(actual.data.float(), scan.data)
    assert np.allclose(actual.grid.index_to_lps, scan.grid.index_to_lps, atol=1e-4)


def test_malformed_optional_attributes_are_neither_parsed_nor_copied(ct_directory, tmp_path):
    keywords = ("KVP", "SeriesNumber", "InstanceNumber", "PatientAge", "PatientWeight", "StudyDate", "PatientSex")

    def add_malformed_attributes(dataset):
        dataset.private_block(0x01F1, "ELSCINT1", create=True).add_new(0x26, "DS", "0.813")
        for keyword in keywords:
            dataset.add_new(keyword, "LO", "n/a")

    modify_slices(ct_directory, add_malformed_attributes)
    scan, series = read_series(ct_directory)
    stamp = SeriesStamp.from_header(series.first_header)
    write_series(tmp_path / "copy", create_series(scan, series.first_header, "copy", stamp, series))
    assert dicom_files.read_first_header(tmp_path / "copy").PatientName == "Phäntom^Test"
    assert b"n/a" not in (tmp_path / "copy" / "0001.dcm").read_bytes()


def test_series_of_different_patients_are_rejected(ct_directory, tmp_path):
    other_directory = write_ct(tmp_path / "other", RAMP, PatientID="P2")
    with pytest.raises(InputError, match="different patient IDs.*--allow_other_patient"):
        read_case_files({"fixed": ct_directory, "moving": other_directory})
