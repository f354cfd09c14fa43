"""Classify the acquisition of a CT series by its header. Many headers lack the attributes that this needs."""

import re

from pydicom import Dataset

from ctreg.data.attributes import get_text
from ctreg.io.dicom.objects import get_numbers


def _compile_pattern(whole_words: str, substrings: str) -> re.Pattern[str]:
    r"""Compile a case-insensitive pattern. Unlike with `\b`, digits and underscores also delimit `whole_words`."""
    return re.compile(rf"(?<![a-z])(?:{whole_words})(?![a-z])|{substrings}", re.IGNORECASE)


CONE_BEAM_PATTERN = _compile_pattern(
    "obi|xvi", "cbct|mvct|cone.?beam|on.?board|patient verification|truebeam|halcyon|hypersight"
)
POSTPROCESSED_PATTERN = _compile_pattern(
    "t?mip|t?minip|sct", "m(?:ax|in)(?:imum)?.?(?:ip(?![a-z])|intensity)|deformed|synthetic|screen.?save|dose.?report"
)
AVERAGE_PATTERN = _compile_pattern("ave|avg|aip|mean", "average|ave.?ip|avg.?ip")
DIAGNOSTIC_PATTERN = _compile_pattern(
    "pet|spect|ctac|cta|ctpa|hrct|sim|resim|ctsim|4d.?ct",
    "contrast|diagnos|angio|arterial|venous|staging|follow.?up|planning|re-?plan",
)
HELICAL_PATTERN = _compile_pattern("spi", "helix|helical|spiral")
PHASE_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*%|(?<![a-z])(?:phase|ph|bin)[\s_#:=-]*(\d+(?:\.\d+)?)", re.IGNORECASE)
MIN_LINAC_SOURCE_TO_DETECTOR_MM = 1400
"""The imagers of linacs have about 1500 mm, and CT scanners less than 1300 mm."""

MAX_AXIAL_Z_COMPONENT = 0.7
"""An image is sagittal or coronal if the z component of its row or column direction exceeds this."""


def _join_attributes(header: Dataset, *keywords: str) -> str:
    return " ".join(get_text(header, keyword) for keyword in keywords)


def is_localizer(header: Dataset) -> bool:
    """Return whether the ImageType in `header` is that of a localizer (scout) image."""
    return "LOCALIZER" in get_text(header, "ImageType")


def is_cone_beam(header: Dataset) -> bool:
    """Return whether the description, the model or the geometry in `header` is that of a linac's imager."""
    if CONE_BEAM_PATTERN.search(_join_attributes(header, "SeriesDescription", "ManufacturerModelName", "ImageType")):
        return True
    distances_mm = get_numbers(header, "DistanceSourceToDetector")
    return any(distance_mm >= MIN_LINAC_SOURCE_TO_DETECTOR_MM for distance_mm in distances_mm)


def is_derived(header: Dataset) -> bool:
    """Return whether the ImageType in `header` is DERIVED, as for a CBCT that a planning system resampled."""
    return get_text(header, "ImageType").startswith("DERIVED")


def is_postprocessed(header: Dataset) -> bool:
    """Return whether `header` is of an intensity projection, a synthetic CT, or a sagittal or coronal reformat."""
    orientation = get_numbers(header, "ImageOrientationPatient")
    is_reformat = is_derived(header) and any(abs(z) > MAX_AXIAL_Z_COMPONENT for z in orientation[2::3])
    return is_reformat or bool(POSTPROCESSED_PATTERN.search(_join_attributes(header, "SeriesDescription", "ImageType")))


def is_average(header: Dataset) -> bool:
    """Return whether `header` describes the average of a 4D scan."""
    return bool(AVERAGE_PATTERN.search(_join_attributes(header, "SeriesDescription", "ImageType")))


def is_diagnostic(header: Dataset) -> bool:
    """Return whether `header` states a contrast agent, or describes a diagnostic or planning scan."""
    agent = get_text(header, "ContrastBolusAgent").casefold()
    return agent not in ("", "none", "no") or bool(DIAGNOSTIC_PATTERN.search(get_text(header, "SeriesDescription")))


def is_helical(header: Dataset) -> bool:
    """Return whether `header` is of a helical fan-beam scan, which may also come from an in-room CT."""
    modes = _join_attributes(header, "ScanOptions", "ImageType", "AcquisitionType")
    return bool(HELICAL_PATTERN.search(modes)) or any(get_numbers(header, "SpiralPitchFactor"))


def get_scanner(header: Dataset) -> str:
    """Return the manufacturer and the model in `header`, case-folded; empty if it has neither."""
    return _join_attributes(header, "Manufacturer", "ManufacturerModelName").strip().casefold()


def get_phase(header: Dataset) -> float | None:
    """Return the respiratory phase in `header` as a percentage or a bin number; None if it states none.

    The SeriesDescription takes precedence over the dedicated attributes, and a percentage over a bin number.
    """
    matches = PHASE_PATTERN.findall(get_text(header, "SeriesDescription"))
    phases = [
        *(float(percentage) for percentage, _ in matches if percentage),
        *(float(bin_number) for _, bin_number in matches if bin_number),
        *get_numbers(header, "NominalPercentageOfRespiratoryPhase"),
        *get_numbers(header, "TemporalPositionIdentifier"),
    ]
    return phases[0] if phases else None
