"""What all DICOM objects have in common: file access, value parsing, image geometry and the patient's attributes."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import ArrayLike
from pydicom import Dataset, FileMetaDataset
from pydicom.datadict import dictionary_VR
from pydicom.uid import UID, ImplicitVRLittleEndian, SpatialRegistrationStorage, generate_uid
from pydicom.valuerep import validate_value

from ctreg.data.attributes import create_dataset, get_text
from ctreg.errors import InputError
from ctreg.geometry.grid import Grid
from ctreg.io.tables import parse_number
from ctreg.ops.affine import create_affine
from ctreg.version import __version__

MIN_DEFERRED_BYTES = 2**16
RESEARCH_ONLY = "Research software, not a medical device."
SERIES_NUMBER = 1000
SHORT_HASH_LENGTH = 4
CTREG_DESCRIPTION_PREFIXES = {
    "CT": ("ctreg deformed CT",),
    "REG": ("ctreg rigid match",),
    "RTDOSE": ("ctreg warped dose", "ctreg summed dose", "ctreg dose of the day"),
}
"""The start of the SeriesDescription of ctreg's objects, by modality."""

TYPE_2_KEYWORDS = (
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
"""The attributes that a new object copies from its image, and leaves empty if they are unknown."""

OPTIONAL_KEYWORDS = (
    "IssuerOfPatientID",
    "PatientAge",
    "PatientIdentityRemoved",
    "DeidentificationMethod",
    "StudyDescription",
)
"""The attributes that a new object copies if they are valid. No others are parsed, because they may be malformed."""

DATE_PREFIXES = ("Acquisition", "RTPlan", "StructureSet", "Series", "Content", "Study")
"""The `<prefix>Date` and `<prefix>Time` attributes that date an object, in order of precedence.

The study is last, because a planning system files CBCTs under the study of the planning CT.
"""


def disable_dicom_validation() -> Any:
    """Return a context manager or decorator that disables pydicom's value validation.

    Nonconforming UIDs must be copied unchanged, and pydicom would warn about each.
    """
    return pydicom.config.disable_value_validation()


def read_dataset(path: Path, defer: bool = False) -> Dataset:
    """Read a DICOM file. It may lack the preamble, as files of older planning systems do.

    Args:
        path: the file.
        defer: whether values larger than `MIN_DEFERRED_BYTES` are read only on access.
    """
    dataset = pydicom.dcmread(path, force=True, defer_size=MIN_DEFERRED_BYTES if defer else None)
    dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian)
    return dataset


def read_object(path: Path, sop_class: UID) -> Dataset:
    """Read the DICOM file at `path`, and raise an InputError unless it is an instance of `sop_class`."""
    dataset = read_dataset(path)
    actual_class = dataset.get("SOPClassUID")
    if actual_class != sop_class:
        expected = sop_class.name.removesuffix(" Storage")
        actual = UID(actual_class or "").name.removesuffix(" Storage")
        raise InputError(f"is not a DICOM {expected}" + (f" but {actual}" if actual else ""))
    return dataset


def write_object(path: Path, dataset: Dataset) -> None:
    """Write `dataset` to `path` with a preamble and complete file meta information."""
    dataset.save_as(path, enforce_file_format=True)


def is_from_ctreg(dataset: Dataset) -> bool:
    """Return whether ctreg wrote `dataset`.

    A system that exports the object again may change the Manufacturer, but keeps the SeriesDescription.
    """
    prefixes = CTREG_DESCRIPTION_PREFIXES.get(get_text(dataset, "Modality"), ())
    return get_text(dataset, "SeriesDescription").startswith(prefixes) or get_text(dataset, "Manufacturer") == "ctreg"


def get_numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return the values of the attribute `keyword` of `dataset`; none if it is missing or any value is not a number."""
    values = [parse_number(part.strip()) for part in get_text(dataset, keyword).split("\\")]
    return [] if None in values else [value for value in values if value is not None]


def _is_valid_text(keyword: str, text: str) -> bool:
    """Return whether each value in `text` conforms to the value representation of `keyword`."""
    representation = dictionary_VR(keyword)
    try:
        for value in text.split("\\"):
            validate_value(representation, value, pydicom.config.RAISE)
            if representation == "DA":  # pydicom checks only the digits, so it accepts 30 February.
                datetime.strptime(value, "%Y%m%d")
    except ValueError:
        return False
    return True


def get_valid_texts(dataset: Dataset, *keywords: str) -> dict[str, str]:
    """Return the text of each of `keywords` that is present in `dataset` and valid, for copying into a new object."""
    texts = {keyword: get_text(dataset, keyword) for keyword in keywords}
    return {keyword: text for keyword, text in texts.items() if text and _is_valid_text(keyword, text)}


def copy_attributes(dataset: Dataset, keywords: Collection[str]) -> Dataset:
    """Return a copy of `dataset` that has only the attributes in `keywords`, at every nesting level."""
    values = {keyword: dataset.get(keyword) for keyword in keywords if keyword in dataset}
    sequences = {
        keyword: [copy_attributes(item, keywords) for item in items]
        for keyword, items in values.items()
        if keyword.endswith("Sequence")
    }
    return create_dataset(**values | sequences)


def create_code(value: str, meaning: str) -> Dataset:
    """Create a code sequence item of the DCM coding scheme from its `value` and `meaning`."""
    return create_dataset(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def format_decimal_strings(values: ArrayLike) -> list[str]:
    """Flatten `values`, and format each within the 16 characters of a Decimal String."""
    return [f"{value:.9g}" for value in np.ravel(values).round(9) + 0.0]  # Adding 0.0 converts -0.0 to 0.0.


def get_plane_to_lps(header: Dataset, slice_step_mm: float = 1.0) -> np.ndarray:
    """Return the 4×4 affine from the indices (column, row, slice) of an image to LPS mm.

    Args:
        header: a dataset with ImagePositionPatient, ImageOrientationPatient and PixelSpacing.
        slice_step_mm: the distance along the normal per slice index.
    """
    row_direction, column_direction = np.array(header.ImageOrientationPatient, float).reshape(2, 3)
    row_spacing_mm, column_spacing_mm = map(float, header.PixelSpacing)
    steps_mm = [
        row_direction * column_spacing_mm,
        column_direction * row_spacing_mm,
        np.cross(row_direction, column_direction) * slice_step_mm,
    ]
    return create_affine(np.transpose(steps_mm), np.array(header.ImagePositionPatient, float))


def get_plane_attributes(grid: Grid) -> dict[str, list[str]]:
    """Return the position and orientation of the first slice of `grid`, whose axes are (slice, row, column)."""
    _, column_direction, row_direction = (grid.steps_mm / grid.spacing_mm).T
    return {
        "ImagePositionPatient": format_decimal_strings(grid.index_to_lps[:3, 3].round(5)),
        "ImageOrientationPatient": format_decimal_strings([row_direction, column_direction]),
    }


def get_image_attributes(grid: Grid, is_signed: bool) -> dict[str, Any]:
    """Return the geometry and the pixel format of a 16-bit image.

    Args:
        grid: a grid with the axes (slice, row, column), whose first slice is the image.
        is_signed: whether the pixels are signed integers.
    """
    return get_plane_attributes(grid) | {
        "PixelSpacing": format_decimal_strings(grid.spacing_mm[1:]),
        "SliceThickness": format_decimal_strings(grid.spacing_mm[0])[0],
        "Rows": grid.shape[1],
        "Columns": grid.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(is_signed),
    }


def hash_series_uid(header: Dataset) -> str:
    """Return the SHA-256 of the Series Instance UID of `header`, in upper-case hexadecimal digits."""
    return hashlib.sha256(get_text(header, "SeriesInstanceUID").encode()).hexdigest().upper()


def _find_date_and_time(header: Dataset) -> tuple[str, str]:
    """Return the first valid date of `header` by `DATE_PREFIXES`, and its time. An unknown value is empty."""
    prefixes = list(DATE_PREFIXES)
    if header.get("SOPClassUID") == SpatialRegistrationStorage:  # One series may contain several couch matches.
        prefixes.insert(0, "Content")
    dates = {prefix: get_text(header, f"{prefix}Date") for prefix in prefixes}
    invalid_prefixes = {prefix for prefix, date in dates.items() if date and not _is_valid_text(f"{prefix}Date", date)}
    if invalid_prefixes:
        del dates["Study"]  # The study's date would silently replace an invalid date of the scan.
    for prefix, date in dates.items():
        if date and prefix not in invalid_prefixes:
            return date, get_valid_texts(header, f"{prefix}Time").get(f"{prefix}Time", "")
    return "", ""


@dataclass(frozen=True)
class SeriesStamp:
    """Identifies the scan that a result is for, such as the CBCT of one fraction, in labels and descriptions.

    Attributes:
        date: the date as a DICOM DA value; empty if it is unknown.
        time: the time as a DICOM TM value; empty if it is unknown.
        short_hash: the first `SHORT_HASH_LENGTH` digits of `hash_series_uid`, which distinguish scans of one date.
    """

    date: str
    time: str
    short_hash: str

    @classmethod
    def from_header(cls, header: Dataset) -> SeriesStamp:
        """Create the stamp of the image or RT object with this `header`."""
        date, time = _find_date_and_time(header)
        return cls(date, time, hash_series_uid(header)[:SHORT_HASH_LENGTH])

    @property
    def iso_date(self) -> str:
        """The date as YYYY-MM-DD; empty if it is unknown."""
        return f"{self.date[:4]}-{self.date[4:6]}-{self.date[6:]}" if self.date else ""

    @property
    def seconds_since_midnight(self) -> int | None:
        """The time in seconds; None if it does not state the minutes."""
        match = re.match(r"(\d\d)(\d\d)(\d\d)?", self.time)
        return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3] or 0) if match else None

    @property
    def date_time(self) -> str:
        """The date and time as YYYY-MM-DD HH:MM; only the date if the time does not state the minutes."""
        return f"{self.iso_date} {self.time[:2]}:{self.time[2:4]}" if len(self.time) >= 4 else self.iso_date

    def format_label(self, prefix: str) -> str:
        """Join a two-letter `prefix`, the date and the short hash, within the 16 characters of a label."""
        return "_".join(filter(None, (prefix, self.date, self.short_hash)))

    def format_description(self, subject: str) -> str:
        """Return a SeriesDescription with `subject`, such as "deformed CT", the date and time and the short hash."""
        return " ".join(filter(None, ("ctreg", subject, self.date_time, self.short_hash)))

    def to_attributes(self, prefix: str) -> dict[str, str | None]:
        """Return the date and time as the attributes `<prefix>Date` and `<prefix>Time`."""
        return {f"{prefix}Date": self.date or None, f"{prefix}Time": self.time or None}


def _get_patient_and_study_attributes(image: Dataset) -> dict[str, Any]:
    """Return the attributes that a new object inherits from `image`, corrected to conform to the standard."""
    attributes: dict[str, Any] = dict.fromkeys(TYPE_2_KEYWORDS)
    attributes |= get_valid_texts(image, *TYPE_2_KEYWORDS, *OPTIONAL_KEYWORDS)
    # The name and the ID are copied even if they are malformed.
    attributes |= {keyword: get_text(image, keyword) for keyword in ("PatientName", "PatientID")}
    if attributes["PatientSex"] not in ("M", "F", "O"):
        attributes["PatientSex"] = None
    if attributes.get("PatientIdentityRemoved") == "YES":  # This requires a method, which `image` may have as codes.
        attributes.setdefault("DeidentificationMethod", "As in the referenced images")
    return attributes


def create_object(sop_class: UID, modality: str, description: str, image: Dataset, stamp: SeriesStamp) -> Dataset:
    """Create the first instance of a new series, with the attributes that all of ctreg's objects have.

    Args:
        sop_class: the SOP Class UID.
        modality: the Modality.
        description: the subject of the SeriesDescription.
        image: the header that supplies the patient, the study and the frame of reference.
        stamp: the scan that the object is a result for, which dates the series.
    """
    now = datetime.now()
    dataset = create_dataset(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=generate_uid(None),
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S}",
        InstanceNumber=1,
        StudyInstanceUID=image.StudyInstanceUID,
        FrameOfReferenceUID=image.FrameOfReferenceUID,
        PositionReferenceIndicator=None,
        Modality=modality,
        SeriesInstanceUID=generate_uid(None),
        SeriesNumber=SERIES_NUMBER,
        SeriesDescription=stamp.format_description(description),
        Manufacturer="ctreg",
        ManufacturerModelName="ctreg",
        DeviceSerialNumber="none",
        SoftwareVersions=__version__,
        **_get_patient_and_study_attributes(image),
        **stamp.to_attributes("Series"),
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    return dataset


def get_content_timestamp(dataset: Dataset) -> dict[str, str]:
    """Return the ContentDate and ContentTime of a new `dataset`, which are those of its creation."""
    return {"ContentDate": dataset.InstanceCreationDate, "ContentTime": dataset.InstanceCreationTime}
