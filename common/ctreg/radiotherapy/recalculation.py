"""Checking whether a dose on a fraction's scan is a recalculation of the plan.

DICOM references cannot decide that: a planning system recalculates on a copy of the plan, which has a new UID.
"""

import numpy as np

from ctreg.data.dose import Dose
from ctreg.geometry.volume import Volume
from ctreg.io.dicom.dose import SAME_FRACTIONATION_RATIO
from ctreg.ops.affine import create_affine, transform_points

HIGH_DOSE_RATIO = 0.5
MAX_SETUP_ERROR_MM = 30

MAX_DIFFERENCE_RATIO = 0.15
"""The limit on the mean absolute difference in the high-dose region, relative to the planned dose there."""

MAX_SAME_PLAN_DIFFERENCE_RATIO = 0.3
"""That limit for a dose that refers to the same plan."""


def _get_plan_uids(dose: Dose) -> set[str]:
    return {plan.get("ReferencedSOPInstanceUID") for plan in dose.plan_references} - {None}


def _compute_high_dose_centroid_lps(dose: Volume) -> np.ndarray:
    index = (dose.data[0, 0] >= HIGH_DOSE_RATIO * dose.data.max()).nonzero()
    return transform_points(dose.grid.index_to_lps, index.double().mean(0).numpy())


def _measure_difference_ratio(dose: Volume, expected: Volume) -> float:
    """Compare the high-dose voxels in which `dose` was calculated, which are those where it is not zero."""
    values, reference = dose.data, expected.resample_to(dose.grid, "zeros", antialias=False).data
    mask = (values > 0) & (values.maximum(reference) >= HIGH_DOSE_RATIO * expected.data.max())
    return float((values - reference)[mask].abs().sum() / reference[mask].sum().clamp(min=1e-9))


def find_rejection_reason(dose: Dose, planned: Dose, room_to_fraction: np.ndarray, is_couch_known: bool) -> str | None:
    """Return why `dose` cannot be the dose of the day, as a clause; None if it can.

    Args:
        dose: a dose in the frame of the fraction's scan.
        planned: the planned dose, in the planning CT's frame.
        room_to_fraction: the 4×4 map from the frame of `planned` to that of `dose`, in LPS mm.
        is_couch_known: whether that map is the treated couch match. Otherwise a dose of the same plan may be offset
            by up to `MAX_SETUP_ERROR_MM`.
    """
    if dose.is_warped:
        return "ctreg warped it"
    if (dose.units, dose.dose_type) != (planned.units, planned.dose_type):
        return "it has other units or another type than the plan's"
    max_dose_ratio = float(dose.volume.data.max() / planned.volume.data.max())
    if not 1 / SAME_FRACTIONATION_RATIO < max_dose_ratio < SAME_FRACTIONATION_RATIO:
        return "it is not for the same fractions as the plan's"
    expected = Volume(planned.volume.data, planned.volume.grid.apply_affine(room_to_fraction))
    is_same_plan = bool(_get_plan_uids(dose)) and _get_plan_uids(dose) == _get_plan_uids(planned)
    if is_same_plan and not is_couch_known:
        offset_mm = _compute_high_dose_centroid_lps(dose.volume) - _compute_high_dose_centroid_lps(expected)
        offset_mm *= min(1, MAX_SETUP_ERROR_MM / max(np.linalg.norm(offset_mm), 1e-9))
        expected = Volume(expected.data, expected.grid.apply_affine(create_affine(shift=offset_mm)))
    limit = MAX_SAME_PLAN_DIFFERENCE_RATIO if is_same_plan else MAX_DIFFERENCE_RATIO
    if _measure_difference_ratio(dose.volume, expected) > limit:
        return f"its high dose differs from the plan's by over {limit:.0%}, so it is another plan's, or is displaced"
    return None
