"""Read and write a CT series as one volume."""

from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from pydicom import Dataset
from pydicom.uid import CTImageStorage, generate_uid

from ctreg.data.attributes import get_text, set_attributes
from ctreg.data.series import Series
from ctreg.errors import InputError, format_single_line, wrap_read_errors
from ctreg.geometry.volume import Volume
from ctreg.io.dicom import objects
from ctreg.io.dicom.objects import SeriesStamp
from ctreg.io.dicom.series_files import read_slice_headers, select_series_headers
from ctreg.io.dicom.slices import POSITION_TOLERANCE, compute_even_positions, interpolate_slices
from ctreg.io.limits import create_validated_grid
from ctreg.ops.affine import transform_points

MAX_IN_PLANE_SHIFT_VOXELS = 0.2
"""The largest in-plane offset of a slice from the first. Scanners round positions."""

MAX_PIXEL_STEP_DIFFERENCE_MM = 1e-3
"""The tolerance within which the slices of a series must have the same spacing and orientation."""


def _get_file_name(header: Dataset) -> str:
    return Path(str(header.filename)).name


def _get_instance_numbers(headers: list[Dataset]) -> list[int] | None:
    """Return the InstanceNumber of each slice; None if a slice has none."""
    numbers = [objects.get_numbers(header, "InstanceNumber") for header in headers]
    return [int(values[0]) for values in numbers] if all(numbers) else None


def _generate_missing_uids(header: Dataset) -> None:
    """Derive the UIDs that de-identification removed, and that new objects require, from the SeriesInstanceUID."""
    for keyword in ("FrameOfReferenceUID", "StudyInstanceUID"):
        if not header.get(keyword):
            setattr(header, keyword, generate_uid(entropy_srcs=[header.SeriesInstanceUID, keyword]))


def _assemble_series(headers: list[Dataset]) -> Series:
    """Sort the slices along their normal, and derive their grid. File names and SliceThickness are ignored."""
    normal = objects.get_plane_to_lps(headers[0])[:3, 2]
    headers = sorted(headers, key=lambda header: objects.get_plane_to_lps(header)[:3, 3] @ normal)
    planes_to_lps = np.array([objects.get_plane_to_lps(header) for header in headers])
    sizes = {(header.Rows, header.Columns) for header in headers}
    if len(sizes) > 1 or np.ptp(planes_to_lps[:, :3, :3], axis=0).max() > MAX_PIXEL_STEP_DIFFERENCE_MM:
        raise InputError("has slices of different size, spacing or orientation in one series; keep one stack")
    origins_lps = planes_to_lps[:, :3, 3]
    file_names = [_get_file_name(header) for header in headers]
    positions_mm = compute_even_positions(origins_lps @ normal, file_names, _get_instance_numbers(headers))
    index_to_lps = objects.get_plane_to_lps(headers[0], np.diff(positions_mm).mean() if len(positions_mm) > 1 else 1)
    index_to_lps[:3, 3] += normal * (positions_mm[0] - index_to_lps[:3, 3] @ normal) / (normal @ normal)
    grid = create_validated_grid((headers[0].Columns, headers[0].Rows, len(positions_mm)), index_to_lps)
    if np.abs(transform_points(grid.lps_to_index, origins_lps)[:, 1:]).max() > MAX_IN_PLANE_SHIFT_VOXELS:
        raise InputError("was scanned with a tilted gantry, or its slices are shifted; export it on an orthogonal grid")
    _generate_missing_uids(headers[0])
    return Series(headers, grid)


def _decode_slice_hu(header: Dataset) -> np.ndarray:
    if header.file_meta.TransferSyntaxUID.is_compressed:
        import itk  # The import takes seconds. ITK has every codec, including JPEG Lossless, and applies the rescaling.

        return itk.array_from_image(itk.imread(str(header.filename), itk.F, imageio=itk.GDCMImageIO.New()))
    return header.pixel_array * np.float32(header.get("RescaleSlope") or 1) + float(header.get("RescaleIntercept") or 0)


def _read_volume(headers: list[Dataset]) -> tuple[Volume, Series]:
    """Decode the slices into one volume on an evenly spaced grid, and remove the pixel data from `headers`."""
    series = _assemble_series(headers)
    hu = np.empty((len(series.headers), *series.grid.shape[1:]), np.int16)
    for slice_index, header in enumerate(series.headers):
        try:
            slice_hu = _decode_slice_hu(header).reshape(hu.shape[1:])
        except Exception as error:  # The codecs raise many unrelated types.
            raise InputError(f"has a damaged slice, {_get_file_name(header)}: {format_single_line(error)}") from error
        del header.PixelData
        if hu.dtype == np.int16 and not np.array_equal(slice_hu.astype(np.int16), slice_hu):
            hu = hu.astype(np.float32)
        hu[slice_index] = slice_hu
    grid_positions = np.arange(series.grid.shape[0])
    if len(grid_positions) != len(hu) or (
        np.abs(series.slice_positions - grid_positions).max() > POSITION_TOLERANCE + 1e-6
    ):
        hu = interpolate_slices(hu.astype(np.float32, copy=False), series.slice_positions, grid_positions)
    return Volume(torch.from_numpy(hu)[None, None], series.grid), series


def read_series(directory: Path, selector: str | None = None, option: str = "--fixed_series") -> tuple[Volume, Series]:
    """Read a CT series from a directory.

    Args:
        directory: the directory of the slices. Files that are not image slices are ignored.
        selector: the number, description or UID of the series; None if the directory must contain only one.
        option: the option that supplies `selector`, for the error message.

    Returns:
        The scan in HU, as int16 if that is lossless and otherwise float32, and its headers.

    Raises:
        InputError: if the series is ambiguous, incomplete, damaged, or not on an orthogonal grid.
    """
    with wrap_read_errors(directory):
        return _read_volume(select_series_headers(directory, selector, option))


def read_slices(paths: Iterable[Path]) -> tuple[Volume, Series]:
    """Read the files `paths` of one CT series, with the same result and errors as `read_series`."""
    if not (headers := read_slice_headers(paths)):
        raise InputError("contains no slice")
    return _read_volume(headers)


def create_series(
    hu: Volume,
    reference_image: Dataset,
    description: str,
    stamp: SeriesStamp,
    source: Series | None = None,
    comment: str = "",
) -> Series:
    """Create a derived CT series, whose headers include the int16 pixel data.

    Args:
        hu: the scan in HU, on a grid with the axes (slice, row, column).
        reference_image: the header that supplies the patient, the study and the frame of reference.
        description: the subject of the SeriesDescription.
        stamp: the scan that the series is a result for.
        source: the series that `hu` was derived from, which supplies the KVP.
        comment: a sentence for the ImageComments and the DerivationDescription.
    """
    grid = hu.grid
    dataset = objects.create_object(CTImageStorage, "CT", description, reference_image, stamp)
    set_attributes(
        dataset,
        {
            **objects.get_image_attributes(grid, is_signed=True),
            **stamp.to_attributes("Acquisition"),
            **stamp.to_attributes("Content"),
            "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
            "DerivationDescription": " ".join(filter(None, [f"{description}.", comment, objects.RESEARCH_ONLY])),
            "PatientPosition": get_text(reference_image, "PatientPosition") or None,
            "Laterality": None,
            "KVP": objects.get_valid_texts(source.first_header, "KVP").get("KVP") if source else None,
            "AcquisitionNumber": None,
            "RescaleIntercept": 0,
            "RescaleSlope": 1,
            "RescaleType": "HU",
        },
    )
    if comment:
        dataset.ImageComments = comment
    headers = []
    for slice_index, slice_hu in enumerate(hu.data[0, 0].cpu()):
        set_attributes(dataset, objects.get_plane_attributes(grid.get_subgrid((slice_index, 0, 0), grid.shape)))
        dataset.SOPInstanceUID = generate_uid(None)
        dataset.InstanceNumber = slice_index + 1
        dataset.PixelData = slice_hu.float().round().clamp_(-(2**15), 2**15 - 1).numpy().astype("<i2").tobytes()
        headers.append(deepcopy(dataset))
    return Series(headers, grid)


def write_series(directory: Path, series: Series) -> None:
    """Create `directory`, and write each slice of `series`, a result of `create_series`, to a numbered file in it."""
    directory.mkdir()
    for number, dataset in enumerate(series.headers, start=1):
        objects.write_object(directory / f"{number:04}.dcm", dataset)
