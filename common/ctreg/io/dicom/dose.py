"""Read and create RT Dose objects (PS3.3 C.8.8.3)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import RTDoseStorage, SpatialRegistrationStorage

from ctreg.data.attributes import create_reference, get_items, get_text, set_attributes
from ctreg.data.dose import Dose
from ctreg.data.series import Series
from ctreg.errors import InputError, wrap_read_errors
from ctreg.geometry.volume import Volume
from ctreg.io.dicom import objects
from ctreg.io.dicom.dose_header import get_summation_type
from ctreg.io.dicom.objects import SeriesStamp
from ctreg.io.dicom.slices import interpolate_slices
from ctreg.io.limits import create_validated_grid
from ctreg.ops.affine import create_affine

OFFSET_TOLERANCE_MM = 0.1
MIN_SPACING_MM = 0.09
MIN_RESAMPLED_SPACING_MM = 0.5
MAX_GAP_VARIATION = 0.05
"""Frames are resampled if the range of their gaps exceeds this ratio of the mean gap."""

MAX_DOSE = 10_000
"""In Gy or percent. A higher value comes from a wrong DoseGridScaling."""

SAME_FRACTIONATION_RATIO = 1.4
"""Two doses of one plan whose maxima lie within this factor are for the same number of fractions."""

WARPED_DOSE_COMMENT = "Warped dose, not recalculated"
"""The start of the DoseComment of a dose that ctreg warped."""

SUMMED_DOSE_DESCRIPTION = "summed dose"
"""The description of a dose that is a weighted sum of fractions."""

MAX_COMMENT_LENGTH = 64
REFERENCE_KEYWORDS = (
    "ReferencedSOPClassUID",
    "ReferencedSOPInstanceUID",
    "ReferencedFractionGroupSequence",
    "ReferencedFractionGroupNumber",
    "ReferencedBeamSequence",
    "ReferencedBeamNumber",
    "ReferencedControlPointSequence",
    "ReferencedStartControlPointIndex",
    "ReferencedStopControlPointIndex",
    "ReferencedBrachyApplicationSetupSequence",
    "ReferencedBrachyApplicationSetupNumber",
)
"""The attributes that are copied from a reference to a plan or to a source dose."""

# Derivation codes of CID 7220, as (value, meaning).
COMPOSED_FROM_DOSES_CODE = ("121370", "Composed from prior doses")
WEIGHTED_BY_FRACTIONS_CODE = ("121378", "Composed with weighting for fractions delivered")

SOURCE_DOSE_PURPOSE_CODE = ("121372", "Source dose for composing current dose")


def _get_frame_offsets_mm(dataset: Dataset) -> np.ndarray:
    """Return the signed distance of each frame from the first, along the normal.

    The GridFrameOffsetVector is either relative and starts at 0, or absolute and starts at the first frame's z.
    """
    offsets_mm = np.atleast_1d(np.array(dataset.get("GridFrameOffsetVector") or 0, float))
    plane_to_lps = objects.get_plane_to_lps(dataset)
    normal, origin_lps = plane_to_lps[:3, 2], plane_to_lps[:3, 3]
    first_mm = offsets_mm[0]
    if abs(first_mm) < OFFSET_TOLERANCE_MM or abs(first_mm - origin_lps @ normal) < OFFSET_TOLERANCE_MM:
        return offsets_mm - first_mm
    is_axial = abs(normal[2]) > 0.99
    if is_axial and abs(first_mm - origin_lps[2]) < OFFSET_TOLERANCE_MM:
        return (offsets_mm - first_mm) / normal[2]
    raise InputError(f"has frame offsets that start at {first_mm:g}, which is neither 0 nor its first frame's z")


def _scale_pixels(dataset: Dataset) -> np.ndarray:
    """Return the dose values. The dose of a set-up field may have a scaling of 0, with pixels that are all 0."""
    scaling, pixels = float(dataset.DoseGridScaling), dataset.pixel_array
    max_pixel = max(float(pixels.max()), -float(pixels.min()))
    if not 0 <= scaling < np.inf or (max_pixel and not scaling):
        raise InputError(f"has the DoseGridScaling {scaling:g}, which must be a finite number above 0")
    if max(max_pixel, 1) * scaling > MAX_DOSE:
        raise InputError(f"has the DoseGridScaling {scaling:g}, which gives doses above the limit of {MAX_DOSE:,}")
    return pixels * scaling


def _parse_volume(dataset: Dataset) -> Volume:
    """Return the dose on an evenly spaced grid. The frames may be in either order, and unevenly spaced."""
    offsets_mm = _get_frame_offsets_mm(dataset)
    frame_count = len(offsets_mm)
    if frame_count != (dataset.get("NumberOfFrames") or 1) or len(np.unique(offsets_mm)) != frame_count:
        raise InputError("has a GridFrameOffsetVector that does not give each of its frames a distinct position")
    sorted_offsets_mm = np.sort(offsets_mm)
    gaps_mm = np.diff(sorted_offsets_mm) if frame_count > 1 else np.ones(1)
    min_spacing_mm = min(gaps_mm.min(), *map(float, dataset.PixelSpacing))
    if min_spacing_mm < MIN_SPACING_MM:
        raise InputError(f"has frames or pixels only {min_spacing_mm:.2g} mm apart; export it on a regular grid")
    extent_mm = np.ptp(offsets_mm)
    is_uneven = np.ptp(gaps_mm) > MAX_GAP_VARIATION * gaps_mm.mean()
    if is_uneven:
        frame_count = max(round(extent_mm / max(gaps_mm.min(), MIN_RESAMPLED_SPACING_MM)) + 1, 2)
    step_mm = extent_mm / max(frame_count - 1, 1)
    index_to_plane = create_affine(np.diag([1, 1, step_mm]), (0, 0, sorted_offsets_mm[0]))
    index_to_lps = objects.get_plane_to_lps(dataset) @ index_to_plane
    grid = create_validated_grid((dataset.Columns, dataset.Rows, frame_count), index_to_lps, min_extent_mm=0)
    values = _scale_pixels(dataset)[offsets_mm.argsort()]
    if is_uneven:
        even_offsets_mm = np.linspace(sorted_offsets_mm[0], sorted_offsets_mm[-1], frame_count)
        values = interpolate_slices(values, sorted_offsets_mm, even_offsets_mm)
    return Volume(torch.from_numpy(values).float()[None, None], grid)


def read_dose(path: Path, series: Series | None = None) -> Dose:
    """Read the RT Dose at `path`, which must be in the frame of reference of `series` unless that is None.

    Raises:
        InputError: if the file is not an RT Dose with a valid dose grid, or is in another frame of reference.
    """
    with wrap_read_errors(path):
        dataset = objects.read_object(path, RTDoseStorage)
        if "PixelData" not in dataset:
            raise InputError("contains no dose grid")
        if series and get_text(dataset, "FrameOfReferenceUID") != series.frame_of_reference_uid:
            raise InputError("belongs to another frame of reference than its scan; is it the other scan's?")
        plans = get_items(dataset, "ReferencedRTPlanSequence")
        return Dose(
            volume=_parse_volume(dataset),
            units=dataset.DoseUnits,
            dose_type=get_text(dataset, "DoseType") or "PHYSICAL",
            summation_type=get_summation_type(dataset),
            grid_scaling=float(dataset.DoseGridScaling),
            plan_references=[objects.copy_attributes(plan, REFERENCE_KEYWORDS) for plan in plans],
            source_references=[create_reference(dataset)] if dataset.get("SOPInstanceUID") else [],
            heterogeneity_corrections=list(
                filter(None, get_text(dataset, "TissueHeterogeneityCorrection").split("\\"))
            ),
            is_warped=objects.is_from_ctreg(dataset)
            or get_text(dataset, "DoseComment").startswith(WARPED_DOSE_COMMENT),
        )


def _get_pixel_attributes(dose: Dose) -> dict[str, object]:
    """Return the geometry and the 16-bit pixels of `dose`. Its scaling is kept unless the maximum would overflow."""
    grid, values = dose.volume.grid, dose.volume.data[0, 0].double().cpu().numpy()
    is_signed = bool(values.min() < 0)
    pixel_type = np.iinfo("<i2" if is_signed else "<u2")
    scaling = f"{max(dose.grid_scaling, 1.00001 * np.abs(values).max() / pixel_type.max, 1e-9):.9g}"
    return objects.get_image_attributes(grid, is_signed) | {
        "NumberOfFrames": grid.shape[0],
        "FrameIncrementPointer": Tag("GridFrameOffsetVector"),
        "GridFrameOffsetVector": objects.format_decimal_strings(np.arange(grid.shape[0]) * grid.spacing_mm[0]),
        "DoseGridScaling": scaling,
        "PixelData": (values / float(scaling)).round().astype(pixel_type.dtype).tobytes(),
    }


def _get_provenance_attributes(dose: Dose) -> dict[str, object]:
    """Return the references to plans and source doses, and the heterogeneity correction, as far as they are known."""
    purpose = {"PurposeOfReferenceCodeSequence": [objects.create_code(*SOURCE_DOSE_PURPOSE_CODE)]}
    attributes = {
        "ReferencedRTPlanSequence": list(dose.plan_references),
        "ReferencedInstanceSequence": [
            set_attributes(objects.copy_attributes(source, REFERENCE_KEYWORDS), purpose)
            for source in dose.source_references
        ],
        "TissueHeterogeneityCorrection": list(dose.heterogeneity_corrections),
    }
    return {keyword: value for keyword, value in attributes.items() if value}


def create_dose_object(
    dose: Dose,
    series: Series,
    comment: str,
    stamp: SeriesStamp,
    registrations: Sequence[Dataset],
    description: str = "warped dose",
) -> Dataset:
    """Create a derived RT Dose with 16-bit pixels.

    Args:
        dose: the dose, on a grid with the axes (slice, row, column).
        series: the series that supplies the patient, the study and the frame of reference.
        comment: the ImageComments. Its first `MAX_COMMENT_LENGTH` characters are the DoseComment.
        stamp: the scan that the dose is a result for.
        registrations: references to the spatial registrations that warped the dose.
        description: the subject of the SeriesDescription. `SUMMED_DOSE_DESCRIPTION` adds the derivation code of
            weighted fractions.
    """
    derivation_codes = [COMPOSED_FROM_DOSES_CODE]
    if description == SUMMED_DOSE_DESCRIPTION:
        derivation_codes.append(WEIGHTED_BY_FRACTIONS_CODE)
    is_rigid = all(reference.ReferencedSOPClassUID == SpatialRegistrationStorage for reference in registrations)
    dataset = objects.create_object(RTDoseStorage, "RTDOSE", description, series.first_header, stamp)
    return set_attributes(
        dataset,
        {
            **objects.get_content_timestamp(dataset),
            **_get_pixel_attributes(dose),
            **_get_provenance_attributes(dose),
            "OperatorsName": None,
            "DoseUnits": dose.units,
            "DoseType": dose.dose_type,
            "DoseSummationType": dose.summation_type,
            "DoseComment": comment[:MAX_COMMENT_LENGTH],
            "ImageComments": f"{comment}. {objects.RESEARCH_ONLY}",
            "DerivationCodeSequence": [objects.create_code(*code) for code in derivation_codes],
            "SpatialTransformOfDose": "RIGID" if is_rigid else "NON_RIGID",
            "ReferencedSpatialRegistrationSequence": list(registrations),
        },
    )
