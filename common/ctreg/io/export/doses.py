"""Select the dose of the plan, and the doses that were recalculated for individual fractions."""

from collections.abc import Sequence

from ctreg.data.plan import Plan
from ctreg.errors import InputError
from ctreg.io.dicom import dose_header
from ctreg.io.dicom.dose_sum import read_scaled_dose, read_total_dose
from ctreg.io.dicom.index import EntryKind, IndexEntry
from ctreg.io.dicom.plan import parse_plan
from ctreg.io.dicom.prescription import find_prescription_mismatch
from ctreg.io.export.references import ReferenceResolver, format_entries, select_unique

SAME_DOSE_TOLERANCE = 0.002
"""Two exports of one dose differ by less than this ratio of the maximum, from rounding to integer pixels."""

OVERRIDE_HINT = "or state the number of fractions that this dose is for with --dose_fractions"


class UnsuitableDoseError(InputError):
    """No candidate is the complete physical dose of one plan."""


def _is_composite_dose(dose: IndexEntry, plan: Plan) -> bool:
    """Return whether `dose` is the sum of several plans, or of several fraction groups of `plan`."""
    covers_all_groups = len(plan.groups) > 1 and dose_header.get_summation_type(dose.header) == "PLAN"
    return covers_all_groups or dose_header.is_plan_sum(dose.header)


def _find_dose_problem(dose: IndexEntry, plan: Plan, fraction_count: int, allow_composite: bool) -> str | None:
    """Return why `dose` cannot be, or be part of, the dose of `plan` in `fraction_count` fractions."""
    if problem := dose_header.find_dose_problem(dose.header):
        return problem
    if dose_header.is_plan_sum(dose.header):
        return None if allow_composite else "is the sum of several plans; export the dose of one plan"
    group_numbers = dose_header.get_group_numbers(dose.header)
    if group_numbers and group_numbers <= {group.number for group in plan.imaging_groups}:
        return "is that of an imaging fraction group; export the dose of the whole plan"
    if len(plan.groups) < 2:
        return None
    group_counts = [group.fraction_count or fraction_count for group in plan.groups if group.number in group_numbers]
    if group_counts and sum(group_counts) != fraction_count:
        return (
            f"is that of a fraction group of {sum(group_counts)} fractions, not of {fraction_count}; "
            "see --planned_fractions"
        )
    total_count = sum(plan.group_fraction_counts)
    if _is_composite_dose(dose, plan) and not allow_composite and total_count != fraction_count:
        return (
            f"is the sum of all groups with their {total_count} fractions, as with a boost, "
            f"not the dose of {fraction_count}; export the dose of one group"
        )
    return None


def _is_duplicate_dose(first: IndexEntry, second: IndexEntry, fraction_count: int) -> bool:
    """Return whether two doses have equal values and, if they are beam doses, reference the same beams."""
    first_beams, second_beams = (
        dose_header.get_beam_numbers(entry.header) if dose_header.is_beam_dose(entry.header) else []
        for entry in (first, second)
    )
    if first_beams != second_beams:
        return False
    first_dose = read_scaled_dose(first, None, fraction_count)
    second_dose = read_scaled_dose(second, None, fraction_count)
    if first_dose.units != second_dose.units or not first_dose.volume.grid.is_close(second_dose.volume.grid):
        return False
    max_difference = (first_dose.volume.data - second_dose.volume.data).abs().max()
    return bool(max_difference <= SAME_DOSE_TOLERANCE * first_dose.volume.data.max())


def _remove_duplicates(doses: Sequence[IndexEntry], fraction_count: int) -> list[IndexEntry]:
    """Keep one dose of each set of duplicates, preferably that of the summation type PLAN."""
    distinct_doses: list[IndexEntry] = []
    for dose in sorted(doses, key=lambda dose: dose_header.get_summation_type(dose.header) != "PLAN"):
        if not any(_is_duplicate_dose(dose, other, fraction_count) for other in distinct_doses):
            distinct_doses.append(dose)
    return distinct_doses


def _get_required_beams(doses: Sequence[IndexEntry], plan: Plan) -> frozenset[str]:
    """Return the treatment beams of the fraction groups that `doses` reference, or else of the whole plan."""
    group_numbers = {number for dose in doses for number in dose_header.get_group_numbers(dose.header)}
    groups = [group for group in plan.groups if group.number in group_numbers]
    return frozenset(number for group in groups for number in group.treatment_beam_numbers) or plan.beam_numbers


def _is_partial_dose(dose: IndexEntry, plan: Plan) -> bool:
    """Return whether `dose` is a beam dose, or references only some of the required beams."""
    beam_numbers = set(dose_header.get_beam_numbers(dose.header))
    if dose_header.is_beam_dose(dose.header):
        return True
    return bool(beam_numbers) and beam_numbers < _get_required_beams([dose], plan)


def _validate_beam_doses(doses: Sequence[IndexEntry], plan: Plan, is_confirmed: bool) -> None:
    """Raise an error unless `doses` cover each treatment beam exactly once."""
    beams_by_dose = [dose_header.get_beam_numbers(dose.header) for dose in doses]
    beam_numbers = [number for numbers in beams_by_dose for number in numbers]
    if len(set(beam_numbers)) < len(beam_numbers):
        raise InputError(f"a beam has several different doses; use --leave_out: {format_entries(doses)}")
    if required_beams := _get_required_beams(doses, plan):
        is_complete = all(beams_by_dose) and required_beams <= set(beam_numbers)
        expected = f"the plan has the beams {', '.join(sorted(required_beams))}"
    else:
        is_complete = is_confirmed
        expected = "no plan lists the beams"
    if not is_complete:
        raise UnsuitableDoseError(
            f"these are not the doses of all beams ({expected}); export the plan's dose: {format_entries(doses)}"
        )


def _select_doses(
    candidates: Sequence[IndexEntry],
    plan: Plan,
    fraction_count: int,
    description: str,
    option: str,
    is_confirmed: bool = False,
) -> list[IndexEntry]:
    """Return the only complete dose among `candidates`, or else the doses of all beams.

    `description` and `option` are those of `select_unique`. `is_confirmed` accepts a sum of plans or of fraction
    groups, and beam doses whose plan lists no beams.
    """
    problems = {dose: _find_dose_problem(dose, plan, fraction_count, is_confirmed) for dose in candidates}
    suitable_doses = [dose for dose in candidates if not problems[dose]]
    if candidates and not suitable_doses:
        raise UnsuitableDoseError("; ".join(f"{dose} {problem}" for dose, problem in problems.items()))
    complete_doses = [dose for dose in suitable_doses if not _is_partial_dose(dose, plan)]
    if complete_doses or not suitable_doses:
        return [select_unique(_remove_duplicates(complete_doses, fraction_count), description, option)]
    beam_doses = _remove_duplicates(suitable_doses, fraction_count)
    _validate_beam_doses(beam_doses, plan, is_confirmed)
    return beam_doses


def _find_other_plan(resolver: ReferenceResolver, dose: IndexEntry, plan_entry: IndexEntry | None) -> IndexEntry | None:
    """Return the plan that `dose` references instead of `plan_entry`, even if `--leave_out` names that plan."""
    plan_uids = dose_header.get_plan_uids(dose.header)
    if plan_entry is None or plan_entry.uid in plan_uids:
        return None
    all_plans = (entry for entry in resolver.all_entries if entry.kind == EntryKind.PLAN)
    return next((plan for plan in all_plans if plan.uid in plan_uids), None)


def _find_plan_dose_candidates(
    resolver: ReferenceResolver, plan_entry: IndexEntry | None, ct: IndexEntry
) -> list[IndexEntry]:
    """Return the doses in the frame of `ct` that reference the plan, or else those that reference no other plan."""
    doses = [
        dose
        for dose in resolver.get_entries(EntryKind.DOSE)
        if dose.frame_of_reference_uid == ct.frame_of_reference_uid and "PixelData" in dose.header
    ]
    if name := resolver.options.dose:
        doses = [dose for dose in doses if dose.matches_name(name)] or [select_unique(doses, "dose", "--dose", name)]
        other_plans = [_find_other_plan(resolver, dose, plan_entry) for dose in doses]
        if all(other_plans):
            raise InputError(f"{doses[0]} is the dose of {other_plans[0]}, not of {plan_entry}; see --plan")
    plan_doses = [dose for dose in doses if plan_entry and plan_entry.uid in dose_header.get_plan_uids(dose.header)]
    return plan_doses or [dose for dose in doses if not _find_other_plan(resolver, dose, plan_entry)]


def select_plan_doses(
    resolver: ReferenceResolver, plan_entry: IndexEntry | None, plan: Plan, ct: IndexEntry, fraction_count: int
) -> list[IndexEntry]:
    """Select the doses whose sum is the planned dose, and check that sum against the prescription.

    Args:
        resolver: the entries of the export, and the options. It receives a remark for each assumption.
        plan_entry: the RT Plan of the course; None if the export has none.
        plan: the parsed `plan_entry`.
        ct: the planning CT.
        fraction_count: the number of fractions of the course.

    Raises:
        InputError: if the dose is missing, ambiguous, incomplete, not in Gy, or inconsistent with the prescription.
    """
    stated_count = resolver.options.dose_fractions
    candidates = _find_plan_dose_candidates(resolver, plan_entry, ct)
    try:
        doses = _select_doses(candidates, plan, fraction_count, "dose of the plan", "--dose", bool(stated_count))
    except UnsuitableDoseError as error:
        can_override = not stated_count and any(_is_composite_dose(dose, plan) for dose in candidates)
        raise InputError(f"{error}, {OVERRIDE_HINT}" if can_override else str(error)) from None
    total_dose = read_total_dose(doses, stated_count, fraction_count)
    header, listing = doses[0].header, format_entries(doses)
    if total_dose.units != "GY" or not total_dose.volume.data.any():
        raise InputError(f"{doses[0].path} is empty or a relative dose; export it in Gy")
    if dose_header.get_summation_type(header).endswith("_SESSION"):
        if (stated_count or 1) != 1:
            raise InputError(f"{listing} is the dose of one session, but --dose_fractions is {stated_count}")
        resolver.remarks.append(f"The dose is that of one session, and is multiplied by {fraction_count}.")
    elif stated_count:
        resolver.remarks.append(
            f"By --dose_fractions, the dose is for {stated_count} of the {fraction_count} fractions."
        )
    if mismatch := find_prescription_mismatch(total_dose.volume, plan, fraction_count):
        if mismatch.is_error and not stated_count:
            raise InputError(f"{listing} {mismatch.description}; export the dose of the whole plan, {OVERRIDE_HINT}")
        resolver.add_warnings(f"Check the dose: it {mismatch.description}.")
    if dose_header.is_plan_sum(header):
        resolver.remarks.append(
            "The dose is the sum of several plans, which are assumed to be delivered in each fraction."
        )
    elif plan_entry and plan_entry.uid not in dose_header.get_plan_uids(header):
        resolver.add_warnings(f"{listing} does not reference {plan_entry}, and is assumed to be its dose.")
    return doses


def _validate_recalculated_dose(
    doses: Sequence[IndexEntry], stored_fraction_count: int | None, plan: Plan, fraction_count: int
) -> None:
    """Raise an UnsuitableDoseError if the sum of `doses` is inconsistent with the prescription of `plan`."""
    try:
        total_dose = read_total_dose(doses, stored_fraction_count, fraction_count)
    except InputError:  # An unreadable dose fails its fraction when that is processed, and must not fail the others.
        return
    if total_dose.units == "GY":
        mismatch = find_prescription_mismatch(total_dose.volume, plan, fraction_count)
        if mismatch and mismatch.is_error:
            raise UnsuitableDoseError(f"it {mismatch.description}")


def select_recalculated_doses(
    resolver: ReferenceResolver, plan_entry: IndexEntry | None, plan: Plan, cbct: IndexEntry, fraction_count: int
) -> tuple[list[IndexEntry], int | None]:
    """Select the doses whose sum is the dose that was recalculated on a treatment scan or its deformed CT.

    Args:
        resolver: the entries of the export, and the options.
        plan_entry: the RT Plan of the course; None if the export has none.
        plan: the parsed `plan_entry`.
        cbct: the treatment scan.
        fraction_count: the number of fractions of the course.

    Returns:
        The doses, if there are any, and the number of fractions that they cover if a separate plan states it.

    Raises:
        UnsuitableDoseError: if there are doses on `cbct`, but none is suitable.
        InputError: if several are suitable.
    """
    plans_by_dose = {}
    for dose in resolver.get_entries(EntryKind.DOSE):
        if resolver.is_based_on(dose, cbct) and "PixelData" in dose.header:
            parent = resolver.find_parent(dose)
            if parent is None or parent is plan_entry or resolver.is_based_on(parent, cbct):
                plans_by_dose[dose] = parent
    if not plans_by_dose:
        return [], None
    candidates, description = list(plans_by_dose), f"dose recalculated on {cbct}"
    if len(set(plans_by_dose.values())) > 1:
        select_unique(candidates, description, "--leave_out")  # Raises the error that lists the candidates.
    dose_plan_entry = plans_by_dose[candidates[0]]
    dose_plan = parse_plan(dose_plan_entry.header, "") if dose_plan_entry else plan
    has_separate_plan = dose_plan_entry is not None and dose_plan_entry is not plan_entry
    stored_fraction_count = dose_plan.fraction_count if has_separate_plan else None
    if len(dose_plan.groups) > 1 and len(plan.groups) == 1:
        raise UnsuitableDoseError(f"{dose_plan_entry} has several fraction groups, unlike the plan of the course")
    doses = _select_doses(candidates, dose_plan, stored_fraction_count or fraction_count, description, "--leave_out")
    if plan.prescriptions_gy and not resolver.options.dose_fractions:
        _validate_recalculated_dose(doses, stored_fraction_count, plan, fraction_count)
    return doses, stored_fraction_count
