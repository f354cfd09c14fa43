"""The directions of a plan's beams in patient coordinates, from the angles of IEC 61217."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from ctreg.data.attributes import get_items, get_text
from ctreg.io.dicom.objects import get_numbers

ARC_STEP_DEG = 15

# The axes of the table top: Y points toward the gantry, and Z up.
X = np.array([1.0, 0.0, 0.0])
Y = np.array([0.0, 1.0, 0.0])
Z = np.array([0.0, 0.0, 1.0])
TABLE_TOP_TO_LPS = {
    "HFS": (X, -Z, Y),
    "HFP": (-X, Z, Y),
    "FFS": (-X, -Z, -Y),
    "FFP": (X, Z, -Y),
    "HFDL": (-Z, -X, Y),
    "HFDR": (Z, X, Y),
    "FFDL": (-Z, X, -Y),
    "FFDR": (Z, -X, -Y),
}
"""The patient's L, P and S axes in table top coordinates, by Patient Position."""

ANGLE_KEYWORDS = ("GantryAngle", "PatientSupportAngle", "TableTopEccentricAngle")
ROTATION_SIGNS = {"CW": 1, "CC": -1}


class _ControlPoint(NamedTuple):
    gantry_deg: float
    table_deg: float
    rotation_sign: int


def _parse_control_points(beam: Dataset) -> list[_ControlPoint]:
    """Return the control points of `beam`. An item states only the attributes that differ from the preceding one."""
    angles_deg = dict.fromkeys(ANGLE_KEYWORDS, 0.0)
    direction = "NONE"
    points = []
    for item in get_items(beam, "ControlPointSequence"):
        for keyword in ANGLE_KEYWORDS:
            if values := get_numbers(item, keyword):
                angles_deg[keyword] = values[0]
        direction = get_text(item, "GantryRotationDirection") or direction
        # Both table rotations are about a vertical axis.
        table_deg = angles_deg["PatientSupportAngle"] + angles_deg["TableTopEccentricAngle"]
        points.append(_ControlPoint(angles_deg["GantryAngle"], table_deg, ROTATION_SIGNS.get(direction, 0)))
    return points


def _iterate_angles(beam: Dataset) -> Iterator[tuple[float, float]]:
    """Yield the gantry and table angles of `beam` in degrees: at each control point, and every `ARC_STEP_DEG`."""
    points = _parse_control_points(beam)
    if points:
        yield points[0].gantry_deg, points[0].table_deg
    for start, end in pairwise(points):
        sign = start.rotation_sign
        span_deg = sign * (end.gantry_deg - start.gantry_deg) % 360
        # PS3.3 C.8.8.14.8: equal angles are a full rotation. Within a longer sequence, they are a pause of the gantry.
        if not span_deg and sign and len(points) == 2:
            span_deg = 360
        for offset_deg in np.arange(ARC_STEP_DEG, span_deg, ARC_STEP_DEG):
            yield start.gantry_deg + sign * offset_deg, end.table_deg
        yield end.gantry_deg, end.table_deg


def compute_source_directions(plan: Dataset, beams: Sequence[Dataset], default_position: str) -> np.ndarray:
    """Compute the directions from the isocenter to the source, one per `ARC_STEP_DEG` of an arc.

    Args:
        plan: the RT Plan. A beam has the Patient Position of the set-up that it references, or else of the first.
        beams: the items of the Beam Sequence to include.
        default_position: the Patient Position that applies if `plan` states none.

    Returns:
        Unit vectors of shape (N, 3) in LPS. N is 0 if the Patient Position of a beam is unknown.
    """
    setups = [setup for setup in get_items(plan, "PatientSetupSequence") if get_text(setup, "PatientPosition")]
    positions_by_setup = {
        get_text(setup, "PatientSetupNumber"): get_text(setup, "PatientPosition") for setup in reversed(setups)
    }
    if setups:
        default_position = get_text(setups[0], "PatientPosition")
    directions_by_bin = {}
    for beam in beams:
        position = positions_by_setup.get(get_text(beam, "ReferencedPatientSetupNumber"), default_position)
        if position not in TABLE_TOP_TO_LPS:
            return np.zeros((0, 3))
        for angles_deg in _iterate_angles(beam):
            gantry, table = np.radians(angles_deg)
            source = np.sin(gantry) * np.cos(table), -np.sin(gantry) * np.sin(table), np.cos(gantry)
            angle_bins = (round(angle / ARC_STEP_DEG) % (360 // ARC_STEP_DEG) for angle in angles_deg)
            directions_by_bin[position, *angle_bins] = np.array(TABLE_TOP_TO_LPS[position]) @ source
    return np.reshape(list(directions_by_bin.values()), (-1, 3))
