"""Find the slices of a CT series among the files of a directory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from warnings import catch_warnings

from pydicom import Dataset
from pydicom.misc import is_dicom
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage

from ctreg.data.attributes import get_text
from ctreg.errors import InputError, format_single_line
from ctreg.io.dicom import objects
from ctreg.io.dicom.scan_type import is_localizer
from ctreg.io.directories import iterate_files

REQUIRED_KEYWORDS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns", "PixelData")
SELECTOR_KEYWORDS = ("SeriesNumber", "SeriesDescription", "SeriesInstanceUID")


def read_slice_header(path: Path) -> Dataset | None:
    """Read the header of the image slice at `path`; return None for other files, RT objects and localizers.

    Raises:
        InputError: if the file is damaged DICOM, a multi-frame CT, or a CT slice without a required attribute.
    """
    try:
        with catch_warnings(action="ignore"):
            header = objects.read_dataset(path, defer=True)
            sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
            is_scout = is_localizer(header)
    except Exception as error:  # pydicom raises many unrelated types for a file that is not DICOM.
        if is_dicom(path):
            raise InputError(f"has a damaged file, {path.name}: {format_single_line(error)}") from error
        return None
    if sop_class == EnhancedCTImageStorage:
        raise InputError(f"contains a multi-frame CT, {path.name}; export it as one file per slice")
    missing_keywords = [keyword for keyword in REQUIRED_KEYWORDS if keyword not in header]
    if sop_class == CTImageStorage and missing_keywords and not is_scout:
        raise InputError(f"has a slice without {missing_keywords[0]}, {path.name}; export the series again")
    is_dose = "GridFrameOffsetVector" in header or "DoseUnits" in header
    return None if missing_keywords or is_scout or is_dose else header


def read_slice_headers(paths: Iterable[Path]) -> list[Dataset]:
    """Read the headers of those of `paths` that are image slices."""
    return [header for header in map(read_slice_header, paths) if header is not None]


def _is_resource_fork(path: Path) -> bool:
    """Return whether `path` is the metadata file that macOS writes beside a file."""
    return path.name.startswith("._")


def _has_dicom_signature(path: Path) -> bool:
    """Return whether a file starts with the DICOM preamble or, lacking one, with a tag of group 0002 or 0008."""
    with path.open("rb") as stream:
        return stream.read(2) in (b"\x02\x00", b"\x08\x00") or is_dicom(path)


def find_slice_header(directory: Path) -> Dataset | None:
    """Return the header of the first image slice below `directory`, whatever its suffix; None if there is none.

    Raises:
        InputError: if there are only damaged or unsupported DICOM images.
    """
    first_error = None
    for path in filter(Path.is_file, iterate_files(directory)):
        if _is_resource_fork(path) or not _has_dicom_signature(path):
            continue
        try:
            if header := read_slice_header(path):
                return header
        except InputError as error:
            first_error = first_error or error
    if first_error:
        raise first_error
    return None


def _iterate_additional_slices(paths: Iterable[Path], headers: Sequence[Dataset]) -> Iterator[Dataset]:
    """Yield the slices among `paths` that belong to a series of `headers`, and are not copies of another slice."""
    series_uids = {header.SeriesInstanceUID for header in headers}
    instance_uids = {header.get("SOPInstanceUID") for header in headers}
    for path in paths:
        try:
            header = read_slice_header(path) if _has_dicom_signature(path) else None
        except InputError, OSError:  # A damaged file in a subdirectory most likely belongs to another series.
            continue
        if not header or header.get("SeriesInstanceUID") not in series_uids:
            continue
        if header.get("SOPInstanceUID") not in instance_uids:
            instance_uids.add(header.get("SOPInstanceUID"))
            yield header


def _read_all_series(directory: Path) -> list[list[Dataset]]:
    """Return the image series with a slice directly in `directory` or, if there is none, those in its subdirectories.

    A series that continues in a subdirectory is read completely.
    """
    paths = [path for path in iterate_files(directory) if not _is_resource_fork(path)]
    nested_paths = [path for path in paths if path.parent != directory]
    direct_headers = read_slice_headers(path for path in paths if path.parent == directory and path.exists())
    for path in paths:
        if not path.exists() and (path.parent == directory or not direct_headers):
            raise InputError(f"has a broken symbolic link, {path.relative_to(directory)}; restore or remove it")
    if direct_headers:
        headers = [*direct_headers, *_iterate_additional_slices(nested_paths, direct_headers)]
    else:
        headers = read_slice_headers(nested_paths)
    headers_by_series = defaultdict(list)
    for header in headers:
        headers_by_series[header.SeriesInstanceUID].append(header)
    return list(headers_by_series.values())


def _get_selectors(headers: Sequence[Dataset]) -> list[str]:
    return [get_text(headers[0], keyword) for keyword in SELECTOR_KEYWORDS]


def _describe_series(headers: Sequence[Dataset]) -> str:
    number, description, uid = _get_selectors(headers)
    return f"number {number}, {description!r}, UID {uid}, {len(headers)} slices"


def select_series_headers(directory: Path, selector: str | None, option: str) -> list[Dataset]:
    """Return the unsorted slice headers of one CT series in a directory.

    Args:
        directory: the directory to search, with its subdirectories.
        selector: the case-insensitive number, description or UID of the series; None if there must be only one.
        option: the option that supplies `selector`, for the error message.

    Raises:
        InputError: unless exactly one series matches, and it is a CT.
    """
    all_series = _read_all_series(directory)
    if not all_series:
        raise InputError("contains no DICOM image series")
    matches = [
        headers
        for headers in all_series
        if selector is None or selector.casefold() in map(str.casefold, _get_selectors(headers))
    ]
    if len(matches) != 1:
        listing = "; ".join(map(_describe_series, all_series))
        problem = f"contains {len(matches)} image series" + (f" named {selector!r}" if selector else "")
        raise InputError(f"{problem}; select one with {option} and its number, description or UID ({listing})")
    if (modality := get_text(matches[0][0], "Modality")) not in ("CT", ""):
        raise InputError(f"contains a series of the modality {modality}, not a CT")
    return matches[0]
