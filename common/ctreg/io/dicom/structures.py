"""Read and create RT Structure Set objects."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage

from ctreg.data.attributes import create_dataset, get_items, get_referenced_uids, get_text, set_attributes
from ctreg.data.series import Series
from ctreg.data.structures import DEFAULT_COLOR, Structure
from ctreg.errors import InputError, wrap_read_errors
from ctreg.io.dicom import objects
from ctreg.io.dicom.contours import assign_to_slices, resample_to_even_planes
from ctreg.io.dicom.objects import SeriesStamp, get_numbers
from ctreg.io.limits import MAX_EXTENT_MM
from ctreg.ops.affine import transform_points

CONTOUR_DATA_TAG = 0x30060050
STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"
CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR")
OPEN_CONTOUR_TYPES = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")
MAX_CONTOUR_TILT_SLICES = 0.5
"""The largest extent of a closed contour along the slice normal."""

PHYSICAL_PROPERTY_KEYWORDS = (
    "ROIPhysicalProperty",
    "ROIPhysicalPropertyValue",
    "ROIElementalCompositionSequence",
    "ROIElementalCompositionAtomicNumber",
    "ROIElementalCompositionAtomicMassFraction",
)
"""The attributes that are copied from a density override."""


def iterate_referenced_series(dataset: Dataset) -> Iterator[Dataset]:
    """Yield the items of each RT Referenced Series Sequence of the structure set `dataset`."""
    for frame in get_items(dataset, "ReferencedFrameOfReferenceSequence"):
        for study in get_items(frame, "RTReferencedStudySequence"):
            yield from get_items(study, "RTReferencedSeriesSequence")


def get_referenced_series_uids(dataset: Dataset) -> set[str]:
    """Return the UIDs of the series that the structure set `dataset` references, or else of its contours' images."""
    if series_uids := {get_text(item, "SeriesInstanceUID") for item in iterate_referenced_series(dataset)} - {""}:
        return series_uids
    return {
        uid
        for roi_contour in get_items(dataset, "ROIContourSequence")
        for contour in get_items(roi_contour, "ContourSequence")
        for uid in get_referenced_uids(contour, "ContourImageSequence")
        if uid
    }


def _validate_structure_set(dataset: Dataset, series: Series) -> None:
    """Raise an InputError unless the structure set `dataset` is complete and belongs to `series`."""
    for keyword in ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"):
        if keyword not in dataset:
            raise InputError(f"is incomplete: it has no {keyword}")
    rois = dataset.StructureSetROISequence
    if len({roi.ROINumber for roi in rois}) < len(rois):
        raise InputError("gives two structures the same number (ROINumber)")
    if {get_text(roi, "ReferencedFrameOfReferenceUID") for roi in rois} - {"", series.frame_of_reference_uid}:
        raise InputError("belongs to another frame of reference than its scan; is it the other scan's?")
    referenced_uids = get_referenced_series_uids(dataset)
    if referenced_uids and referenced_uids.isdisjoint({series.first_header.SeriesInstanceUID, *series.instance_uids}):
        raise InputError("was drawn on another series than its scan; is it the other scan's?")


def _parse_contour_points(contour: Dataset, roi_name: str) -> np.ndarray:
    """Parse the raw ContourData to the shape (N, 3). pydicom would create an object for each of a million numbers."""
    raw = (contour.get_item(CONTOUR_DATA_TAG).value or b"").strip(b"\0 ") if CONTOUR_DATA_TAG in contour else b""
    values = np.array(raw.split(b"\\") if raw else [], float)
    if len(values) % 3 or 0 < len(values) < 3 * max(get_numbers(contour, "NumberOfContourPoints"), default=0):
        raise InputError(f"has an incomplete contour in {roi_name!r}")
    return values.reshape(-1, 3)


def _parse_contours(roi_contour: Dataset, roi_name: str, series: Series) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the closed contours of an ROI on evenly spaced planes, and its open contours."""
    closed_contours, open_contours, degenerate_contours = [], [], []
    is_xor = False
    for contour in get_items(roi_contour, "ContourSequence"):
        points_lps = _parse_contour_points(contour, roi_name)
        contour_type = get_text(contour, "ContourGeometricType").upper()
        if not len(points_lps):
            continue
        if not (np.abs(points_lps - series.grid.center_lps) < MAX_EXTENT_MM / 2).all():
            raise InputError(f"has a contour of {roi_name!r} that lies far outside its scan")
        if contour_type in OPEN_CONTOUR_TYPES:
            open_contours.append(points_lps)
        elif len(points_lps) < 3:
            degenerate_contours.append(points_lps)
        elif contour_type not in CLOSED_CONTOUR_TYPES:
            raise InputError(f"has a contour of {roi_name!r} of the unknown type {contour_type!r}")
        elif np.ptp(transform_points(series.grid.lps_to_index, points_lps)[:, 0]) > MAX_CONTOUR_TILT_SLICES:
            raise InputError(f"has a contour of {roi_name!r} that is not parallel to its scan's slices")
        else:
            closed_contours.append(points_lps)
            is_xor |= contour_type == "CLOSEDPLANAR_XOR"
    if not closed_contours:  # Beside closed contours, a contour of one or two points is a contouring artifact.
        open_contours += degenerate_contours
    return resample_to_even_planes(closed_contours, series, is_xor), open_contours


def _parse_color(roi_contour: Dataset) -> tuple[int, ...]:
    channels = get_numbers(roi_contour, "ROIDisplayColor")
    return tuple(min(max(int(value), 0), 255) for value in channels) if len(channels) == 3 else DEFAULT_COLOR


def _parse_structure(roi: Dataset, roi_contour: Dataset, observation: Dataset, series: Series) -> Structure:
    stated_name = get_text(roi, "ROIName")
    name = stated_name or f"Unnamed ROI {int(roi.ROINumber)}"  # ROIName is of type 2 (PS3.3 C.8.8.5).
    contours, open_contours = _parse_contours(roi_contour, name, series)
    return Structure(
        number=int(roi.ROINumber),
        name=name,
        contours=contours,
        open_contours=open_contours,
        color=_parse_color(roi_contour),
        interpreted_type=get_text(observation, "RTROIInterpretedType"),
        physical_properties=[
            objects.copy_attributes(item, PHYSICAL_PROPERTY_KEYWORDS)
            for item in get_items(observation, "ROIPhysicalPropertiesSequence")
        ],
        unique_key="" if stated_name else f"{name} of {series.first_header.SeriesInstanceUID}",
    )


def read_structures(path: Path, series: Series) -> list[Structure]:
    """Read the RT Structure Set at `path`, which was drawn on `series`. It may reference slices that `series` lacks.

    Raises:
        InputError: if the file is not a valid structure set, or belongs to another series.
    """
    with wrap_read_errors(path):
        dataset = objects.read_object(path, RTStructureSetStorage)
        _validate_structure_set(dataset, series)
        roi_contours = {int(item.ReferencedROINumber): item for item in dataset.ROIContourSequence}
        observations = {int(item.ReferencedROINumber): item for item in dataset.RTROIObservationsSequence}
        return [
            _parse_structure(
                roi, roi_contours.get(roi.ROINumber, Dataset()), observations.get(roi.ROINumber, Dataset()), series
            )
            for roi in dataset.StructureSetROISequence
        ]


def _create_contour_item(points_lps: np.ndarray, contour_type: str, image_reference: Dataset) -> Dataset:
    item = create_dataset(
        ContourGeometricType=contour_type, NumberOfContourPoints=len(points_lps), ContourImageSequence=[image_reference]
    )
    raw = "\\".join(map(str, points_lps.round(3).ravel().tolist())).encode()
    # The file has implicit VRs, so these bytes, padded to an even length, are read as a Decimal String.
    item.add_new(CONTOUR_DATA_TAG, "OB", raw + b" " * (len(raw) % 2))
    return item


def _create_roi_contour_item(structure: Structure, series: Series, image_references: list[Dataset]) -> Dataset:
    """Create the ROI Contour item. IHE-RO allows only CLOSED_PLANAR and POINT, so an open contour becomes its points.

    Each point keeps its position, and references the nearest slice.
    """
    contour_items = [
        _create_contour_item(contour, "CLOSED_PLANAR", image_references[slice_index])
        for slice_index, contour in assign_to_slices(structure.contours, series)
    ]
    for contour in structure.open_contours:
        for point_lps in contour:
            position = transform_points(series.grid.lps_to_index, point_lps)[0]
            slice_index = np.abs(series.slice_positions - position).argmin()
            contour_items.append(_create_contour_item(point_lps[None], "POINT", image_references[slice_index]))
    item = create_dataset(ReferencedROINumber=structure.number, ROIDisplayColor=list(structure.color))
    if contour_items:
        item.ContourSequence = contour_items
    return item


def _create_observation_item(structure: Structure) -> Dataset:
    item = create_dataset(
        ObservationNumber=structure.number,
        ReferencedROINumber=structure.number,
        RTROIInterpretedType=structure.interpreted_type,
        ROIInterpreter=None,
    )
    if structure.physical_properties:  # A density override changes the calculated dose, so it must be preserved.
        item.ROIPhysicalPropertiesSequence = list(structure.physical_properties)
    return item


def _create_roi_item(structure: Structure, series: Series) -> Dataset:
    return create_dataset(
        ROINumber=structure.number,
        ReferencedFrameOfReferenceUID=series.frame_of_reference_uid,
        ROIName=structure.name.replace("\\", "/"),
        ROIDescription=structure.description,
        ROIGenerationAlgorithm="AUTOMATIC",
    )


def _create_referenced_frame_item(series: Series, image_references: list[Dataset]) -> Dataset:
    header = series.first_header
    series_item = create_dataset(SeriesInstanceUID=header.SeriesInstanceUID, ContourImageSequence=image_references)
    study_item = create_dataset(
        ReferencedSOPClassUID=STUDY_SOP_CLASS_UID,
        ReferencedSOPInstanceUID=header.StudyInstanceUID,
        RTReferencedSeriesSequence=[series_item],
    )
    return create_dataset(FrameOfReferenceUID=series.frame_of_reference_uid, RTReferencedStudySequence=[study_item])


def create_structure_set(
    structures: Sequence[Structure],
    series: Series,
    description: str,
    label_prefix: str,
    stamp: SeriesStamp,
    comment: str = "",
) -> Dataset:
    """Create an RT Structure Set with the ApprovalStatus UNAPPROVED.

    Args:
        structures: the ROIs, with closed contours on the planes of `series.grid`.
        series: the series that the structure set references.
        description: the subject of the StructureSetName and the SeriesDescription.
        label_prefix: the two letters that start the StructureSetLabel.
        stamp: the scan that the structure set is a result for.
        comment: a sentence for the StructureSetDescription.
    """
    image_references = series.create_references()
    dataset = objects.create_object(RTStructureSetStorage, "RTSTRUCT", description, series.first_header, stamp)
    sentences = ("Propagated by registration; review before use.", comment, objects.RESEARCH_ONLY)
    return set_attributes(
        dataset,
        {
            "OperatorsName": None,
            "StructureSetLabel": stamp.format_label(label_prefix),
            "StructureSetName": stamp.format_description(description),
            "StructureSetDescription": " ".join(filter(None, sentences)),
            "StructureSetDate": stamp.date or dataset.InstanceCreationDate,
            "StructureSetTime": (stamp.time or "000000") if stamp.date else dataset.InstanceCreationTime,
            "ApprovalStatus": "UNAPPROVED",
            "ReferencedFrameOfReferenceSequence": [_create_referenced_frame_item(series, image_references)],
            "StructureSetROISequence": [_create_roi_item(structure, series) for structure in structures],
            "ROIContourSequence": [
                _create_roi_contour_item(structure, series, image_references) for structure in structures
            ],
            "RTROIObservationsSequence": [_create_observation_item(structure) for structure in structures],
        },
    )
