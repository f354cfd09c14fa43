"""Get and set the attributes of pydicom datasets in memory."""

from typing import Any

from pydicom import Dataset
from pydicom.multival import MultiValue


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the attribute `keyword` of `dataset` as text; empty if it is missing or cannot be parsed.

    pydicom splits a value at each backslash, so the parts of a multi-valued attribute are joined again.
    """
    try:
        value = dataset.get(keyword)
    except Exception:  # pydicom parses on access, and raises many unrelated types.
        return ""
    if isinstance(value, MultiValue):
        return "\\".join(map(str, value))
    return "" if value is None else str(value).strip()


def get_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of the sequence `keyword` of `dataset`; none if it is missing."""
    return list(dataset.get(keyword) or [])


def set_attributes(dataset: Dataset, attributes: dict[str, Any]) -> Dataset:
    """Set `attributes`, which maps DICOM keywords to values, on `dataset` in place, and return `dataset`."""
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def create_dataset(**attributes: Any) -> Dataset:
    """Create a dataset from `attributes`, whose names are DICOM keywords."""
    return set_attributes(Dataset(), attributes)


def create_reference(dataset: Dataset) -> Dataset:
    """Create a sequence item that references the SOP class and instance of `dataset`."""
    return create_dataset(ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=dataset.SOPInstanceUID)


def get_referenced_uids(dataset: Dataset, keyword: str) -> set[str]:
    """Return the ReferencedSOPInstanceUID of each item of the sequence `keyword` of `dataset`; "" where it has none."""
    return {get_text(item, "ReferencedSOPInstanceUID") for item in get_items(dataset, keyword)}
