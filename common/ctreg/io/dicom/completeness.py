"""Detect a series whose transfer is incomplete."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydicom import Dataset

from ctreg.data.attributes import get_items, get_referenced_uids, get_text
from ctreg.errors import InputError
from ctreg.io.dicom.index import EntryKind, IndexEntry
from ctreg.io.dicom.objects import get_numbers
from ctreg.io.dicom.slices import MIN_SLICE_GAP_MM, compute_even_positions
from ctreg.io.dicom.structures import iterate_referenced_series


def _iterate_image_lists(dataset: Dataset) -> Iterator[tuple[str, set[str]]]:
    """Yield each image list of a registration or a structure set as (series UID or "", instance UIDs)."""
    for item in get_items(dataset, "RegistrationSequence"):
        yield "", get_referenced_uids(item, "ReferencedImageSequence") - {""}
    for study in (dataset, *get_items(dataset, "StudiesContainingOtherReferencedInstancesSequence")):
        for item in get_items(study, "ReferencedSeriesSequence"):
            yield get_text(item, "SeriesInstanceUID"), get_referenced_uids(item, "ReferencedInstanceSequence") - {""}
    for item in iterate_referenced_series(dataset):
        yield get_text(item, "SeriesInstanceUID"), get_referenced_uids(item, "ContourImageSequence") - {""}


def _count_interior_gaps(series: IndexEntry) -> int:
    """Count the slices missing between the first and the last. Sections of different spacing are not gaps."""
    positions_mm = np.sort(series.slice_positions_mm)
    gaps_mm = np.diff(positions_mm)
    if len(gaps_mm) < 2 or gaps_mm.min() < MIN_SLICE_GAP_MM:
        return 0
    try:
        compute_even_positions(positions_mm, [""] * len(positions_mm), None)
    except InputError:
        return int(((gaps_mm / gaps_mm.min()).round() - 1).sum())
    return 0


def count_missing_slices(series: IndexEntry, entries: Sequence[IndexEntry]) -> int:
    """Count the slices of a series that were not exported.

    Image lists are compared by length, because de-identification may have replaced the instance UIDs on one side only.

    Args:
        series: the series to check. Its slice positions and its ImagesInAcquisition may show missing slices.
        entries: all entries of the export. Registrations and structure sets among them list the images of `series`.
    """
    exported_uids = series.instance_uids
    all_slice_uids = {uid for entry in entries if entry.kind == EntryKind.SERIES for uid in entry.paths}
    other_series_uids = all_slice_uids - exported_uids
    expected_counts = [
        len(exported_uids) + _count_interior_gaps(series),
        *get_numbers(series.header, "ImagesInAcquisition"),
    ]
    for entry in entries:
        if entry.kind in (EntryKind.REGISTRATION, EntryKind.STRUCTURE_SET):
            expected_counts += [
                len(listed_uids - other_series_uids)
                for series_uid, listed_uids in _iterate_image_lists(entry.header)
                if listed_uids & exported_uids or (series_uid and series_uid == series.uid)
            ]
    return int(max(expected_counts)) - len(exported_uids)
