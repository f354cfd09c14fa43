"""Why a fraction could not be checked. A fraction is clear only if there is no such reason, and no alert."""

from collections.abc import Iterator, Sequence

from ctreg.data.structures import Structure
from ctreg.radiotherapy.course.alerts import ActionLevels
from ctreg.radiotherapy.fraction import MIN_IMAGED_TREATED_RATIO
from ctreg.radiotherapy.goals import NO_COUCH_MATCH
from ctreg.radiotherapy.structure_dose import BEYOND_DOSE_GRID, is_sufficiently_imaged
from ctreg.radiotherapy.targets import get_target_kind
from ctreg.results.course import FractionGoal, FractionStructure
from ctreg.results.fraction import FractionMetrics
from ctreg.results.registration import RegistrationRecord

NEGLIGIBLE_RATIO_OF_LIMIT = 0.05


def list_plan_reasons(targets: Sequence[Structure]) -> Iterator[str]:
    """Yield the reasons that apply to every fraction, for `targets` that were selected by their type and name."""
    if not any(map(get_target_kind, targets)):
        watched = f"only {', '.join(target.name for target in targets)}, by a guess," if targets else "no target"
        yield f"No structure is a GTV, CTV, ITV or PTV by type or name, so {watched} is watched; give --targets."


def _list_target_reasons(target: FractionStructure, max_uncertainty_mm: float | None) -> Iterator[str]:
    uncertainty_mm = target.uncertainty_mm.mean_in_fov if target.uncertainty_mm else None
    if not is_sufficiently_imaged(target.ratio_outside_fov, is_target=True):
        yield f"{target.ratio_outside_fov:.0%} of {target.name} lies outside the CBCT's field of view."
    elif target.planned_d95_gy is None or target.dose.d95 is None:
        yield f"The D95 of {target.name} is unknown: {BEYOND_DOSE_GRID}."
    elif uncertainty_mm is not None and max_uncertainty_mm is not None and uncertainty_mm > max_uncertainty_mm:
        yield (
            f"The mean surface uncertainty of {target.name} is {uncertainty_mm:.1f} mm, above the limit of "
            f"{max_uncertainty_mm:g} mm."
        )


def _list_fov_reasons(metrics: FractionMetrics, levels: ActionLevels) -> Iterator[str]:
    if metrics.imaged_treated_ratio < MIN_IMAGED_TREATED_RATIO:
        yield (
            f"The CBCT's field of view covers only {metrics.imaged_treated_ratio:.0%} of the volume with half the "
            "maximum dose or more."
        )
    remedies = []
    if metrics.outline_change_mm is None and levels.max_outline_mm is not None:
        remedies.append("--max_outline_mm none")
    if metrics.depth_change_mm is None and levels.max_depth_mm is not None:
        remedies.append("--max_depth_mm none")
    if remedies:
        yield f"The CBCT does not cover where most beams enter; to check the rest alone, give {' '.join(remedies)}."


def _is_negligible(goal: FractionGoal) -> bool:
    """Return whether `goal` is an upper limit on the dose of an organ that lies far from the beams."""
    if not goal.unit.startswith("Gy") or goal.planned.status != "met" or goal.planned.value is None:
        return False
    return goal.planned.value < NEGLIGIBLE_RATIO_OF_LIMIT * goal.limit


def list_fraction_reasons(
    record: RegistrationRecord,
    targets: Sequence[FractionStructure],
    goals: Sequence[FractionGoal],
    levels: ActionLevels,
) -> Iterator[str]:
    """Yield a sentence for each check of a registered fraction that was not possible.

    Args:
        record: the fraction's registration, which must have `fraction_metrics`. Its `quality_limits` apply.
        targets: its structures that the action levels apply to.
        goals: its goal results.
        levels: the action levels. A disabled level needs no measurement.
    """
    metrics, limits = record.fraction_metrics, record.quality_limits
    assert metrics is not None and limits is not None
    if metrics.couch_match == "assumed":
        yield "The export has no couch match for it, so a set-up error cannot be detected; see --couch_match."
    mismatch, max_mismatch = record.quality_metrics.get("doubt"), limits.mismatch_warning_level
    if mismatch is not None and max_mismatch is not None and mismatch > max_mismatch:
        yield f"The scans' mismatch score is {mismatch:.2f}, above the limit of {max_mismatch:g}."
    for target in targets:
        yield from _list_target_reasons(target, limits.max_surface_uncertainty_mm)
    yield from _list_fov_reasons(metrics, levels)
    if metrics.dose_rejection_reason:
        yield f"The dose that was exported for it is not used: {metrics.dose_rejection_reason}."
    for goal in goals:
        if goal.status == "unchecked" and goal.unchecked_reason != NO_COUCH_MATCH and not _is_negligible(goal):
            yield f"The goal {goal.text} of {goal.structure_name} is unchecked: {goal.unchecked_reason}."
