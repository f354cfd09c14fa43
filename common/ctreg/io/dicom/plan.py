"""Parse the fraction groups, prescriptions and treatment beams of an RT Plan."""

from collections.abc import Collection, Iterable, Sequence

from pydicom import Dataset

from ctreg.data.attributes import get_items, get_text
from ctreg.data.plan import FractionGroup, Plan
from ctreg.io.dicom.beam_directions import compute_source_directions
from ctreg.io.dicom.objects import get_numbers

# The limits of a portal imaging group, relative to the whole plan.
MAX_IMAGING_DOSE_RATIO = 0.05
MAX_IMAGING_METERSET_RATIO = 0.1

# The limits of a portal imaging group, per fraction.
MAX_IMAGING_METERSET = 40
MAX_IMAGING_BEAM_DOSE_GY = 0.2


def _sum_attribute(beams: Iterable[Dataset], keyword: str) -> float | None:
    """Return the sum of the attribute `keyword` over `beams`; None if no beam states it."""
    values = [value for beam in beams for value in get_numbers(beam, keyword)]
    return sum(values) if values else None


def _has_no_output(beam: Dataset) -> bool:
    """Return whether the BeamMeterset of `beam` is 0 or, if that is missing, its BeamDose is 0 or missing."""
    return not any(get_numbers(beam, "BeamMeterset") or get_numbers(beam, "BeamDose"))


def _parse_group(group: Dataset, non_treatment_beam_numbers: Collection[str]) -> FractionGroup:
    beams = {get_text(beam, "ReferencedBeamNumber"): beam for beam in get_items(group, "ReferencedBeamSequence")}
    meterset = _sum_attribute(beams.values(), "BeamMeterset")
    # Eclipse 8 and Pinnacle 8 type their set-up fields TREATMENT, so only their lack of monitor units identifies them.
    setup_beam_numbers = {number for number, beam in beams.items() if meterset and _has_no_output(beam)}
    fraction_counts = get_numbers(group, "NumberOfFractionsPlanned")
    return FractionGroup(
        number=get_text(group, "FractionGroupNumber"),
        fraction_count=next((int(count) for count in fraction_counts if count >= 0), None),
        beam_numbers=frozenset(beams),
        treatment_beam_numbers=frozenset(beams).difference(setup_beam_numbers, non_treatment_beam_numbers),
        beam_dose_gy=_sum_attribute(beams.values(), "BeamDose"),
        meterset=meterset,
    )


def _is_imaging_group(group: FractionGroup, all_groups: Sequence[FractionGroup], prescription_count: int) -> bool:
    """Return whether `group` adds a negligible dose. A low BeamDose is not sufficient: a boost may have one."""
    if group.fraction_count == 0 or (group.beam_numbers and not group.treatment_beam_numbers):
        return True
    if group.fraction_count is None:
        return False
    beam_dose_gy = group.beam_dose_gy if any(other.beam_dose_gy for other in all_groups) else None
    if beam_dose_gy is not None:
        total_dose_gy = sum((other.beam_dose_gy or 0) * (other.fraction_count or 0) for other in all_groups)
        if beam_dose_gy * group.fraction_count >= MAX_IMAGING_DOSE_RATIO * total_dose_gy:
            return False
    if group.meterset is not None and any(other.meterset for other in all_groups):
        total_meterset = sum((other.meterset or 0) * (other.fraction_count or 0) for other in all_groups)
        is_minor = group.meterset * group.fraction_count < MAX_IMAGING_METERSET_RATIO * total_meterset
        return is_minor and group.meterset <= MAX_IMAGING_METERSET
    return beam_dose_gy is not None and beam_dose_gy <= MAX_IMAGING_BEAM_DOSE_GY and prescription_count < 2


def _parse_prescriptions_gy(dataset: Dataset) -> list[float]:
    """Return the distinct positive values of TargetPrescriptionDose, in ascending order."""
    references = get_items(dataset, "DoseReferenceSequence")
    doses_gy = {dose_gy for reference in references for dose_gy in get_numbers(reference, "TargetPrescriptionDose")}
    return sorted(dose_gy for dose_gy in doses_gy if dose_gy > 0)


def parse_plan(dataset: Dataset, default_position: str, group_number: str | None = None) -> Plan:
    """Parse an RT Plan.

    Args:
        dataset: the RT Plan.
        default_position: the Patient Position of the planning CT, which applies if the plan states none.
        group_number: limits the beams and their directions to one fraction group; None includes all groups.
    """
    prescriptions_gy = _parse_prescriptions_gy(dataset)
    beams = {get_text(beam, "BeamNumber"): beam for beam in get_items(dataset, "BeamSequence")}
    non_treatment_numbers = {
        number for number, beam in beams.items() if get_text(beam, "TreatmentDeliveryType") not in ("TREATMENT", "")
    }
    all_groups = [_parse_group(group, non_treatment_numbers) for group in get_items(dataset, "FractionGroupSequence")]
    imaging_groups = [group for group in all_groups if _is_imaging_group(group, all_groups, len(prescriptions_gy))]
    groups = [group for group in all_groups if group not in imaging_groups]
    referenced_numbers = {
        number for group in groups if group_number in (None, group.number) for number in group.treatment_beam_numbers
    }
    treatment_numbers = referenced_numbers or beams.keys() - non_treatment_numbers
    treatment_beams = [beam for number, beam in beams.items() if number in treatment_numbers]
    return Plan(
        source_directions_lps=compute_source_directions(dataset, treatment_beams, default_position),
        beam_numbers=frozenset(treatment_numbers),
        prescriptions_gy=prescriptions_gy,
        groups=groups,
        imaging_groups=imaging_groups,
    )
