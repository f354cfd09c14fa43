"""Check that a dose distribution is consistent with the prescription of its plan."""

from dataclasses import dataclass

from ctreg.data.plan import Plan
from ctreg.geometry.volume import Volume

NEAR_MAX_VOLUME_ML = 2
"""Upper limits apply to the near-maximum dose (D2cc), which single noisy voxels do not change."""

# The ratios of dose to prescription outside which a dose is rejected.
MIN_RATIO = 0.75
MAX_RATIO = 1.25

# The ratios of dose to prescription outside which a dose gets a warning.
MIN_USUAL_RATIO = 0.95
MAX_USUAL_RATIO = 1.15

MIN_STEREOTACTIC_FRACTION_GY = 4
MAX_STEREOTACTIC_RATIO = 2.2
"""A stereotactic prescription may be to the 50 % isodose."""

MIN_BEAM_DOSE_RATIO = 0.5
"""The beams of two targets state their BeamDose at two points, so the sum may be twice the maximum dose."""

# The limits of the maximum dose for a plan that states no dose.
MIN_FRACTION_GY = 0.3
MAX_TOTAL_GY = 300


@dataclass(frozen=True)
class PrescriptionMismatch:
    """A difference between a dose and its prescription.

    Attributes:
        description: the predicate of a sentence about the dose.
        is_error: whether the dose must be rejected. Otherwise it is only unusual.
    """

    description: str
    is_error: bool


def _compute_near_max_dose_gy(dose: Volume) -> float:
    voxel_count = max(round(1000 * NEAR_MAX_VOLUME_ML / dose.grid.spacing_mm.prod()), 1)
    return float(dose.data.flatten().topk(min(voxel_count, dose.data.numel())).values[-1])


def find_prescription_mismatch(dose: Volume, plan: Plan, fraction_count: int) -> PrescriptionMismatch | None:
    """Compare a dose with the prescription and the BeamDose of a plan; return None if they are consistent.

    Args:
        dose: the total dose in Gy.
        plan: the plan that `dose` is assumed to belong to.
        fraction_count: the number of fractions that `dose` covers.
    """
    max_gy, near_max_gy = float(dose.data.max()), _compute_near_max_dose_gy(dose)

    def is_consistent_with(reference_gy: float, min_ratio: float = MIN_RATIO, max_ratio: float = MAX_RATIO) -> bool:
        if reference_gy / fraction_count >= MIN_STEREOTACTIC_FRACTION_GY:
            max_ratio = MAX_STEREOTACTIC_RATIO
        return 0 < min_ratio * reference_gy <= max_gy and near_max_gy <= max_ratio * reference_gy

    summary = f"has a maximum of {max_gy:.4g} Gy in {fraction_count} fractions"
    groups = [group for group in plan.groups if len(plan.groups) == 1 or group.fraction_count == fraction_count]
    beam_dose_gy = fraction_count * min((group.beam_dose_gy or 0 for group in groups), default=0)
    if prescriptions_gy := list(plan.prescriptions_gy):
        # With several groups, each prescription may be that of one group.
        references_gy = [*prescriptions_gy, sum(prescriptions_gy)] if len(plan.groups) > 1 else prescriptions_gy[-1:]
        if any(is_consistent_with(dose_gy, MIN_USUAL_RATIO, MAX_USUAL_RATIO) for dose_gy in references_gy):
            return None
        # A prescription may be the total of several plans. A plan of one fraction may be a copy for verification.
        matches_beam_dose = fraction_count > 1 and is_consistent_with(beam_dose_gy)
        is_plausible = matches_beam_dose or any(map(is_consistent_with, references_gy))
        listing = " and ".join(f"{dose_gy:g}" for dose_gy in prescriptions_gy)
        return PrescriptionMismatch(f"{summary}, but the plan's prescription is {listing} Gy", not is_plausible)
    if beam_dose_gy and not is_consistent_with(beam_dose_gy, MIN_BEAM_DOSE_RATIO):
        is_too_low = fraction_count > 1 and max_gy < MIN_BEAM_DOSE_RATIO * beam_dose_gy
        description = f"{summary}, but the plan's BeamDose implies a prescription of {beam_dose_gy:.4g} Gy"
        return PrescriptionMismatch(description, is_too_low or max_gy > MAX_TOTAL_GY)
    if not beam_dose_gy and not fraction_count * MIN_FRACTION_GY <= max_gy <= MAX_TOTAL_GY:
        return PrescriptionMismatch(f"{summary}, which is outside the range of clinical prescriptions", True)
    return None
