"""The dose sums of a course, and its goals on the plan, on each fraction and at the projected end."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ctreg.data.goals import Goal
from ctreg.data.scan import Scan
from ctreg.geometry.volume import Volume
from ctreg.radiotherapy.accumulation import DoseAccumulator
from ctreg.radiotherapy.course.fraction_result import (
    FractionDose,
    FractionResult,
    RegistrationInfo,
    list_fraction_structures,
)
from ctreg.radiotherapy.goals import NO_COUCH_MATCH, evaluate_goals
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.rasterization import get_roi_masks
from ctreg.radiotherapy.schedule import count_represented_fractions, project_fraction_counts
from ctreg.radiotherapy.structure_dose import STATISTICS
from ctreg.radiotherapy.targets import list_volumetric_structures
from ctreg.results.course import (
    CourseDoses,
    CourseGoal,
    CourseStructure,
    FractionGoal,
    FractionStructure,
    GoalResult,
    PlannedGoal,
)
from ctreg.results.dose import DoseStatistics
from ctreg.results.fraction import FractionMetrics

MAX_UNKNOWN_WEIGHT = 0.1
"""A metric of a sum is unknown if it is unknown in fractions that have more than this ratio of the sum's weight."""


@dataclass(frozen=True)
class SummedFraction:
    """A fraction that is part of the sums.

    Attributes:
        represented_count: the number of delivered fractions that it represents, including itself.
        structures: the plan's structures in it.
        goals: its result for each goal.
        registration: the registration that mapped its dose.
    """

    represented_count: int
    structures: list[FractionStructure]
    goals: list[FractionGoal]
    registration: RegistrationInfo


@dataclass(frozen=True)
class CourseSums:
    """The dose of a course. All doses are in Gy, on the planning CT.

    Attributes:
        fractions: the fractions that have a dose, by directory name, in chronological order.
        imaged_dose: their sum, each as one fraction; None if there is none.
        structures: each structure's dose on the plan and in the sums.
        goals: each goal's result on the plan and at the projected end.
        max_dose_gy: the maximum of the plan and of all sums.
        max_dose_so_far_gy: the maximum of the delivered dose, or `max_dose_gy` scaled to it if that is higher.
    """

    fractions: dict[str, SummedFraction]
    imaged_dose: Volume | None
    structures: list[CourseStructure]
    goals: list[CourseGoal]
    max_dose_gy: float
    max_dose_so_far_gy: float


@dataclass(frozen=True)
class _WeightedSum:
    """A dose sum, with the number of fractions that each of `fractions` represents in it."""

    dose: MappedDose
    fractions: Sequence[SummedFraction]
    counts: np.ndarray

    def _is_unknown(self, is_unknown_by_fraction: Sequence[bool]) -> bool:
        return bool(np.average(is_unknown_by_fraction, weights=self.counts) > MAX_UNKNOWN_WEIGHT)

    def summarize_structure(self, roi_number: int, mask: Volume, max_dose_gy: float) -> DoseStatistics:
        """Return the statistics of a structure, without those that too many fractions lack."""
        doses = [
            next((structure.dose for structure in fraction.structures if structure.roi_number == roi_number), None)
            for fraction in self.fractions
        ]
        unknown_names = [
            name for name in STATISTICS if self._is_unknown([not dose or getattr(dose, name) is None for dose in doses])
        ]
        return self.dose.sample_structure(mask).summarize(max_dose_gy, unknown_names)

    def evaluate_goals(self, goals: Sequence[Goal], ct: Scan) -> list[GoalResult]:
        """Return the result of each of `goals` on `ct`. One that is unchecked in too many fractions is unchecked."""
        results = evaluate_goals(goals, self.dose, ct)
        for index, result in enumerate(results):
            reasons = [fraction.goals[index].unchecked_reason for fraction in self.fractions]
            if result.is_met is False:  # A goal that is missed without any set-up error stays missed.
                reasons = [None if reason == NO_COUCH_MATCH else reason for reason in reasons]
            if self._is_unknown([bool(reason) for reason in reasons]):
                latest_reason = next(filter(None, reversed(reasons)))
                results[index] = GoalResult.from_unchecked_reason(latest_reason)
        return results


@dataclass(frozen=True)
class CoursePlan:
    """The plan that a course is compared with.

    Attributes:
        ct: the planning CT, with its structures and the dose of the whole plan.
        fraction_count: the plan's number of fractions.
        goals: the clinical goals.
        target_numbers: the ROI numbers of the structures that the action levels apply to.
    """

    ct: Scan
    fraction_count: int
    goals: Sequence[Goal]
    target_numbers: Collection[int]


def _evaluate_planned_goals(plan: CoursePlan, planned_dose: MappedDose) -> list[PlannedGoal]:
    return [
        PlannedGoal(
            structure_name=goal.structure.name,
            text=goal.constraint.text,
            unit=goal.constraint.unit,
            limit=goal.constraint.limit,
            planned=result,
        )
        for goal, result in zip(plan.goals, evaluate_goals(plan.goals, planned_dose, plan.ct), strict=True)
    ]


def _evaluate_fraction_goals(
    plan: CoursePlan, planned_goals: Sequence[PlannedGoal], metrics: FractionMetrics, dose: MappedDose
) -> list[FractionGoal]:
    """Evaluate the goals on one fraction. Without a couch match or a recalculated dose, none can count as met."""
    results = evaluate_goals(plan.goals, dose.with_fraction_count(plan.fraction_count), plan.ct)
    if metrics.couch_match == "assumed" and metrics.dose_source == "held":
        results = [GoalResult.from_unchecked_reason(NO_COUCH_MATCH) if result.is_met else result for result in results]
    return [
        FractionGoal(**goal.get_fields(), **result.get_fields())
        for goal, result in zip(planned_goals, results, strict=True)
    ]


def _create_structure_records(
    plan: CoursePlan, summarize: Callable[[int, Volume], CourseDoses]
) -> list[CourseStructure]:
    """Return a record for each structure that has a volume. `summarize` takes its ROI number and its mask."""
    masks = get_roi_masks(plan.ct)
    return [
        CourseStructure(
            name=structure.name,
            roi_number=structure.number,
            color=list(structure.color),
            is_target=structure.number in plan.target_numbers,
            volume_ml=masks[structure.number].volume_ml,
            doses=summarize(structure.number, masks[structure.number]),
        )
        for structure in list_volumetric_structures(plan.ct)
    ]


def _create_empty_sums(plan: CoursePlan, planned_dose: MappedDose, planned_goals: Sequence[PlannedGoal]) -> CourseSums:
    """Return the sums of a course in which no fraction has a dose."""

    def summarize_structure(_: int, mask: Volume) -> CourseDoses:
        return CourseDoses(planned=planned_dose.sample_structure(mask).summarize(planned_dose.max_dose))

    goals = [CourseGoal(**goal.get_fields(), projected=None) for goal in planned_goals]
    return CourseSums({}, None, _create_structure_records(plan, summarize_structure), goals, planned_dose.max_dose, 0)


def _accumulate_fractions(
    plan: CoursePlan,
    planned_goals: Sequence[PlannedGoal],
    fractions: Sequence[FractionResult],
    load_dose: Callable[[FractionResult], FractionDose],
    delivered_counts: np.ndarray,
) -> tuple[dict[str, SummedFraction], list[_WeightedSum]]:
    """Load each fraction's dose once. Return the evaluated fractions, and the imaged, delivered and projected sums."""
    projected_counts = project_fraction_counts(delivered_counts, plan.fraction_count)
    accumulators = [
        (DoseAccumulator(planned_fraction_count=plan.fraction_count), counts)
        for counts in (np.ones(len(fractions)), delivered_counts, projected_counts)
    ]
    summed_fractions = {}
    for index, fraction in enumerate(fractions):
        assert fraction.record is not None and fraction.metrics is not None
        dose = load_dose(fraction)
        for accumulator, counts in accumulators:
            accumulator.add_fraction(dose.mapped_dose, float(counts[index]) / plan.fraction_count)
        summed_fractions[fraction.directory_name] = SummedFraction(
            represented_count=int(delivered_counts[index]),
            structures=list_fraction_structures(fraction.record, plan.target_numbers, dose.registration.is_deformable),
            goals=_evaluate_fraction_goals(plan, planned_goals, fraction.metrics, dose.mapped_dose),
            registration=dose.registration,
        )
    sums = [
        _WeightedSum(accumulator.compute_sum().total, list(summed_fractions.values()), counts)
        for accumulator, counts in accumulators
    ]
    return summed_fractions, sums


def compute_course_sums(
    plan: CoursePlan,
    fractions: Sequence[FractionResult],
    load_dose: Callable[[FractionResult], FractionDose],
    delivered_count: int | None = None,
) -> CourseSums:
    """Sum the doses of a course and evaluate its goals, with one fraction's dose in memory at a time.

    Args:
        plan: the plan, whose CT must have a dose.
        fractions: the imaged fractions in chronological order. Those without `metrics` are omitted.
        load_dose: returns the dose of a fraction that has `metrics`.
        delivered_count: the number of delivered fractions; by default, that of the fractions that are summed.
    """
    assert plan.ct.dose is not None
    planned_volume = plan.ct.dose.volume
    planned_dose = MappedDose(planned_volume).with_fraction_count(plan.fraction_count)
    planned_goals = _evaluate_planned_goals(plan, planned_dose)
    fractions = [fraction for fraction in fractions if fraction.metrics]
    if not fractions:
        return _create_empty_sums(plan, planned_dose, planned_goals)

    counts = count_represented_fractions([fraction.date for fraction in fractions], delivered_count or len(fractions))
    summed_fractions, (imaged, delivered, projected) = _accumulate_fractions(
        plan, planned_goals, fractions, load_dose, counts
    )
    delivered_ratio = int(counts.sum()) / plan.fraction_count
    planned_so_far = MappedDose(planned_volume.with_data(planned_volume.data * delivered_ratio))
    max_dose_gy = max(dose.max_dose for dose in (planned_dose, imaged.dose, delivered.dose, projected.dose))
    max_dose_so_far_gy = max(delivered_ratio * max_dose_gy, delivered.dose.max_dose)

    def summarize_structure(roi_number: int, mask: Volume) -> CourseDoses:
        return CourseDoses(
            planned=planned_dose.sample_structure(mask).summarize(max_dose_gy),
            planned_so_far=planned_so_far.sample_structure(mask).summarize(max_dose_so_far_gy),
            delivered=delivered.summarize_structure(roi_number, mask, max_dose_so_far_gy),
            projected=projected.summarize_structure(roi_number, mask, max_dose_gy),
        )

    goals = [
        CourseGoal(**goal.get_fields(), projected=result)
        for goal, result in zip(planned_goals, projected.evaluate_goals(plan.goals, plan.ct), strict=True)
    ]
    structures = _create_structure_records(plan, summarize_structure)
    return CourseSums(summed_fractions, imaged.dose.dose, structures, goals, max_dose_gy, max_dose_so_far_gy)
