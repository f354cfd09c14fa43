"""Index the DICOM objects below a directory by their headers, regardless of file names. No pixel data is read."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from warnings import catch_warnings

import numpy as np
from pydicom import Dataset, uid
from pydicom.filereader import read_file_meta_info
from pydicom.misc import is_dicom

from ctreg.data.attributes import get_items, get_text
from ctreg.errors import InputError, format_single_line
from ctreg.io.dicom import objects, scan_type
from ctreg.io.dicom.objects import SHORT_HASH_LENGTH, SeriesStamp, get_numbers, hash_series_uid
from ctreg.io.dicom.tolerant_walk import iterate_accessible_files


class EntryKind(StrEnum):
    """The type of an indexed object. Its value is the term that messages use."""

    SERIES = "series"
    STRUCTURE_SET = "structure set"
    PLAN = "plan"
    DOSE = "dose"
    REGISTRATION = "registration"


VARIAN_PLAN_STORAGE = uid.UID("1.2.246.352.70.1.70")
"""The private SOP class of Halcyon and Ethos plans, which have the content of an RT Plan."""

KINDS_BY_SOP_CLASS = {
    uid.CTImageStorage: EntryKind.SERIES,
    uid.EnhancedCTImageStorage: EntryKind.SERIES,
    uid.RTStructureSetStorage: EntryKind.STRUCTURE_SET,
    uid.RTPlanStorage: EntryKind.PLAN,
    VARIAN_PLAN_STORAGE: EntryKind.PLAN,
    uid.RTIonPlanStorage: EntryKind.PLAN,
    uid.RTDoseStorage: EntryKind.DOSE,
    uid.SpatialRegistrationStorage: EntryKind.REGISTRATION,
}
REFERENCE_SEQUENCE_KEYWORDS = (
    "RegistrationSequence",
    "ReferencedSeriesSequence",
    "ReferencedFrameOfReferenceSequence",
    "StudiesContainingOtherReferencedInstancesSequence",
)
LABEL_KEYWORDS = ("RTPlanLabel", "StructureSetLabel", "SeriesDescription")


@dataclass(frozen=True, eq=False)
class IndexEntry:
    """One RT object, or one CT series.

    Attributes:
        kind: the type of the object.
        header: the header of its first file.
        paths: its files by SOP Instance UID.
        slice_positions_mm: the position of each slice of a series along the slice normal.
        identifier: the short hash of a series, lengthened until it is unique in the index. Users know it as its mark.
    """

    kind: EntryKind
    header: Dataset = field(repr=False)
    paths: dict[str, Path]
    slice_positions_mm: Sequence[float] = field(default=(), repr=False)
    identifier: str = ""

    @property
    def path(self) -> Path:
        """The file of the object or, for a series, of the slice with the lowest UID."""
        return self.paths[min(self.paths)]

    @property
    def location(self) -> str:
        """The directory and the identifier of a series, for messages."""
        return f"{self.path.parent}, series {self.identifier}"

    @property
    def instance_uids(self) -> set[str]:
        """The SOP Instance UID of each file."""
        return set(self.paths)

    @cached_property
    def uid(self) -> str:
        """The Series Instance UID of a series, or the SOP Instance UID of another object."""
        return get_text(self.header, "SeriesInstanceUID" if self.kind == EntryKind.SERIES else "SOPInstanceUID")

    @property
    def patient_id(self) -> str:
        """The PatientID; empty if it is missing."""
        return get_text(self.header, "PatientID")

    @cached_property
    def is_from_ctreg(self) -> bool:
        """Whether ctreg wrote the object."""
        return objects.is_from_ctreg(self.header)

    @cached_property
    def frame_of_reference_uid(self) -> str:
        """The frame of reference of the object, or else the first that it references; empty if there is none."""
        datasets = [self.header, *get_items(self.header, "ReferencedFrameOfReferenceSequence")]
        return next(filter(None, (get_text(dataset, "FrameOfReferenceUID") for dataset in datasets)), "")

    @cached_property
    def stamp(self) -> SeriesStamp:
        """The date, the time and the short hash of the object."""
        return SeriesStamp.from_header(self.header)

    @property
    def label(self) -> str:
        """The first of `LABEL_KEYWORDS` that has a value."""
        return next(filter(None, (get_text(self.header, keyword) for keyword in LABEL_KEYWORDS)), "")

    @cached_property
    def is_cone_beam(self) -> bool:
        """Whether the header identifies a CBCT. The headers of many CBCTs do not."""
        return scan_type.is_cone_beam(self.header)

    def matches_name(self, name: str) -> bool:
        """Return whether `name` is the UID, file name or label or, of a series, the identifier, date or number."""
        aliases = [self.uid, self.path.name, self.label]
        if self.kind == EntryKind.SERIES:
            aliases += [self.identifier, self.stamp.iso_date, get_text(self.header, "SeriesNumber")]
        return name.strip().casefold() in {alias.casefold() for alias in aliases if alias}

    def __str__(self) -> str:
        name = self.identifier if self.kind == EntryKind.SERIES else self.path.name
        date_time = self.stamp.date_time or "no date"
        details = f"{self.label!r}, {date_time}" if self.label else date_time
        return f"{self.kind} {name} ({details})"


def _is_slice_or_registration(path: Path) -> bool:
    """Return whether the file meta information of a damaged file is that of a CT slice or a rigid registration."""
    with suppress(Exception):  # pydicom raises many unrelated types for a damaged file.
        return read_file_meta_info(path).MediaStorageSOPClassUID in (uid.CTImageStorage, uid.SpatialRegistrationStorage)
    return False


def _read_header(path: Path) -> Dataset | None:
    """Read a header; return None if the file is not DICOM, or its SOP class is not in `KINDS_BY_SOP_CLASS`.

    Raises:
        OSError: for an unreadable file or a damaged CT slice or registration, which must not block other fractions.
        InputError: for any other damaged DICOM file.
    """
    try:
        with catch_warnings(action="ignore"):
            header = objects.read_dataset(path, defer=True)
            sop_class = header.get("SOPClassUID")
            for keyword in REFERENCE_SEQUENCE_KEYWORDS:  # pydicom parses on access, and only then detects a truncation.
                for item in get_items(header, keyword):
                    list(item.iterall())
    except Exception as error:  # pydicom raises many unrelated types for a file that is not DICOM.
        if not is_dicom(path):
            return None
        if not _is_slice_or_registration(path):
            raise InputError(f"{path} is damaged: {format_single_line(error)}") from error
        raise OSError("damaged CT slice or registration") from error
    if sop_class == uid.CTImageStorage and "Rows" not in header:
        raise OSError("truncated CT slice")
    return header if sop_class in KINDS_BY_SOP_CLASS else None


def _compute_slice_position_mm(header: Dataset) -> float | None:
    """Return the position of an image along its normal; None if its geometry is incomplete."""
    orientation = get_numbers(header, "ImageOrientationPatient")
    position_lps = get_numbers(header, "ImagePositionPatient")
    if len(orientation) != 6 or len(position_lps) != 3:
        return None
    return float(np.cross(orientation[:3], orientation[3:]) @ position_lps)


def _assign_identifiers(entries: list[IndexEntry]) -> list[IndexEntry]:
    """Give each series the shortest unique prefix of its hash that has at least `SHORT_HASH_LENGTH` characters."""
    hashes = {entry: hash_series_uid(entry.header) for entry in entries if entry.kind == EntryKind.SERIES}

    def find_unique_prefix(full_hash: str) -> str:
        prefixes = (full_hash[:length] for length in range(SHORT_HASH_LENGTH, len(full_hash) + 1))
        return next(prefix for prefix in prefixes if sum(other.startswith(prefix) for other in hashes.values()) == 1)

    return [
        replace(entry, identifier=find_unique_prefix(hashes[entry])) if entry in hashes else entry for entry in entries
    ]


def read_dicom_index(directory: Path, output_directory: Path) -> tuple[list[IndexEntry], list[str]]:
    """Index the DICOM objects below a directory, except for localizers and hidden files.

    Args:
        directory: the resolved directory to index.
        output_directory: a resolved directory whose content is skipped.

    Returns:
        One entry per object in chronological order, and one sentence per path that could not be read.

    Raises:
        InputError: if `directory` is not a directory, or a structure set, a plan or a dose is damaged.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    # The key of an object is its kind and its UID.
    headers: dict[tuple[EntryKind, str], Dataset] = {}
    paths: dict[tuple[EntryKind, str], dict[str, Path]] = defaultdict(dict)
    positions_mm: dict[tuple[EntryKind, str], dict[str, float]] = defaultdict(dict)
    problems = []

    def report_problem(path: Path, reason: str) -> None:
        problems.append(f"NOT READ: {path.relative_to(directory)} ({reason}).")

    for path in sorted(iterate_accessible_files(directory, output_directory, report_problem)):
        try:
            header = _read_header(path)
        except OSError as error:
            report_problem(path, error.strerror or str(error))
            continue
        if header is None or scan_type.is_localizer(header):
            continue
        kind = KINDS_BY_SOP_CLASS[header.SOPClassUID]
        instance_uid = get_text(header, "SOPInstanceUID") or str(path)
        key = kind, get_text(header, "SeriesInstanceUID") if kind == EntryKind.SERIES else instance_uid
        headers.setdefault(key, header)
        paths[key].setdefault(instance_uid, path)
        if (position_mm := _compute_slice_position_mm(header)) is not None:
            positions_mm[key][instance_uid] = position_mm
    entries = [
        IndexEntry(key[0], header, dict(sorted(paths[key].items())), list(positions_mm[key].values()))
        for key, header in headers.items()
    ]
    entries = sorted(_assign_identifiers(entries), key=lambda entry: (entry.stamp.date, entry.stamp.time, entry.uid))
    return entries, sorted(problems)
