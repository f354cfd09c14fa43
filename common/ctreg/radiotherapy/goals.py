"""Evaluating clinical goals on a dose."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ctreg.data.goals import Constraint, Goal
from ctreg.data.scan import Scan
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.rasterization import get_roi_masks
from ctreg.radiotherapy.structure_dose import NOT_IMAGED, Estimate
from ctreg.results.course import GoalResult, GoalStatus

NO_COUCH_MATCH = "the couch match is unknown"


def _evaluate_estimate(constraint: Constraint, estimate: Estimate) -> GoalResult:
    """Decide between met and missed by the best estimate. A met goal is undecided if its range crosses the limit."""
    value = estimate.value
    if value is None:
        # A goal that is missed whatever the dose beyond the dose grid is stays missed.
        if estimate.unknown_reason == NOT_IMAGED or any(map(constraint.is_met_by, estimate.bounds)):
            return GoalResult.from_unchecked_reason(estimate.unknown_reason)
        value = min(estimate.bounds) if constraint.at_most else max(estimate.bounds)
    is_met = constraint.is_met_by(value)
    status: GoalStatus = "missed"
    if is_met:
        status = "met" if all(map(constraint.is_met_by, [*estimate.bounds, *estimate.range])) else "undecided"
    return GoalResult(value=value, range=estimate.range or None, is_met=is_met, status=status, unchecked_reason=None)


def evaluate_goals(goals: Sequence[Goal], dose: MappedDose, ct: Scan) -> list[GoalResult]:
    """Return the result of each goal. Each structure is sampled once, however many goals it has.

    Args:
        goals: goals on structures of `ct`.
        dose: a dose in Gy in the frame of `ct`. Goals on EQD2 need its `dose_per_fraction`.
        ct: the planning CT.
    """
    indices_by_roi_number = defaultdict(list)
    for index, goal in enumerate(goals):
        indices_by_roi_number[goal.structure.number].append(index)
    results = {}
    for roi_number, indices in indices_by_roi_number.items():
        physical_dose = dose.sample_structure(get_roi_masks(ct)[roi_number])
        alpha_betas = {goals[index].constraint.alpha_beta for index in indices}
        doses = {alpha_beta: replace(physical_dose, alpha_beta=alpha_beta) for alpha_beta in alpha_betas}
        for index in indices:
            constraint = goals[index].constraint
            results[index] = _evaluate_estimate(constraint, doses[constraint.alpha_beta].estimate_metric(constraint))
    return [results[index] for index in range(len(goals))]
