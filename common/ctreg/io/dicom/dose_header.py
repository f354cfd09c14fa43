"""The plans, fraction groups and beams that an RT Dose covers, according to its header (PS3.3 C.8.8.3)."""

from pydicom import Dataset

from ctreg.data.attributes import get_items, get_referenced_uids, get_text

PARTIAL_SUMMATION_TYPES = ("CONTROL_POINT", "RECORD", "BRACHY", "BRACHY_SESSION")
COMPOSITE_DERIVATIONS = {"121377": "radiobiological effects", "121378": "weights for the fractions delivered"}
"""The codes of CID 7220 that mark a dose as no longer the physical dose of a plan, with their descriptions."""


def get_summation_type(header: Dataset) -> str:
    """Return the DoseSummationType of `header`; PLAN if it is missing."""
    return get_text(header, "DoseSummationType") or "PLAN"


def get_plan_uids(header: Dataset) -> set[str]:
    """Return the SOP Instance UIDs of the plans that `header` references."""
    return get_referenced_uids(header, "ReferencedRTPlanSequence")


def _get_group_references(header: Dataset) -> list[Dataset]:
    plans = get_items(header, "ReferencedRTPlanSequence")
    return [group for plan in plans for group in get_items(plan, "ReferencedFractionGroupSequence")]


def get_group_numbers(header: Dataset) -> set[str]:
    """Return the numbers of the fraction groups that `header` limits the dose to; none for a whole plan."""
    if get_summation_type(header) == "PLAN":
        return set()
    return {get_text(group, "ReferencedFractionGroupNumber") for group in _get_group_references(header)} - {""}


def get_beam_numbers(header: Dataset) -> list[str]:
    """Return the sorted numbers of the beams that `header` references."""
    beams = (beam for group in _get_group_references(header) for beam in get_items(group, "ReferencedBeamSequence"))
    return sorted(get_text(beam, "ReferencedBeamNumber") for beam in beams)


def is_beam_dose(header: Dataset) -> bool:
    """Return whether the summation type of `header` is that of individual beams."""
    return get_summation_type(header) in ("BEAM", "BEAM_SESSION")


def is_plan_sum(header: Dataset) -> bool:
    """Return whether `header` has the summation type MULTI_PLAN, or references several plans."""
    return get_summation_type(header) == "MULTI_PLAN" or len(get_plan_uids(header)) > 1


def find_dose_problem(header: Dataset, *, dose_types: tuple[str, ...] = ("PHYSICAL",)) -> str | None:
    """Check that an RT Dose is the dose of a plan or of its beams.

    Args:
        header: the header of the RT Dose.
        dose_types: the accepted values of DoseType.

    Returns:
        The problem as the predicate of a sentence about the dose; None if there is none.
    """
    if (dose_type := get_text(header, "DoseType").upper() or "PHYSICAL") not in dose_types:
        return f"has the DoseType {dose_type}; export the physical dose"
    if (summation_type := get_summation_type(header)) in PARTIAL_SUMMATION_TYPES:
        return f"has the DoseSummationType {summation_type}; export the dose of the whole plan"
    for code in get_items(header, "DerivationCodeSequence"):
        if derivation := COMPOSITE_DERIVATIONS.get(get_text(code, "CodeValue")):
            return f"was composed with {derivation}; export the physical dose of the plan"
    return None
