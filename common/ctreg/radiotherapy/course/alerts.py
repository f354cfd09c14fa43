"""The action levels of a course, and the alerts of a fraction. They concern the patient, not the registration."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ctreg.options import Options, declare_option
from ctreg.radiotherapy.erosion import ERODED_RATIO
from ctreg.radiotherapy.fraction import MAX_DEPTH_CHANGE_MM, MAX_OUTLINE_CHANGE_MM
from ctreg.results.course import FractionGoal, FractionStructure
from ctreg.results.fraction import FractionMetrics


def _is_above_level(value: float | None, level: float | None, scale: float = 1) -> bool:
    """Return whether `scale` × |`value`| exceeds `level`. False if the value is unknown or the level is disabled."""
    return value is not None and level is not None and scale * abs(value) > level


def _describe_missed_goal(goal: FractionGoal) -> str:
    remark = f", as the plan does with {goal.planned.value:.1f}" if goal.planned.status == "missed" else ""
    return f"{goal.structure_name} missed its goal, {goal.text}, with {goal.value:.1f} {goal.unit}{remark}."


@dataclass(frozen=True, kw_only=True)
class ActionLevels(Options):
    """The limits above which a fraction needs attention."""

    max_shift_mm: float = declare_option(5.0, "action level: the shift of a target's centroid in the room")
    max_volume_percent: float = declare_option(15.0, "action level: the change of a target's volume")
    max_eroded_percent: float = declare_option(
        100 * ERODED_RATIO, "action level: the part of a target's solid tissue that has the density of lung or gas"
    )
    max_outside_percent: float = declare_option(5.0, "action level: the increase of a target's volume outside its PTV")
    max_d95_percent: float = declare_option(5.0, "action level: the decrease of a target's D95")
    max_set_up_mm: float = declare_option(
        10.0, "action level: the residual set-up error of the skeleton, which a match on the target can increase"
    )
    max_outline_mm: float | None = declare_option(
        MAX_OUTLINE_CHANGE_MM,
        "action level: the shift of the external contour where a beam enters; none disables this check",
    )
    max_depth_mm: float | None = declare_option(
        MAX_DEPTH_CHANGE_MM,
        "action level: the change of a beam's water-equivalent depth (WEPL); none disables this check",
    )
    max_changed_ml: float = declare_option(
        10.0, "action level: the volume of changed tissue that receives at least half the maximum dose"
    )

    def get_levels(self) -> dict[str, float | None]:
        """Return the action levels by option name, without the other options of a subclass."""
        return {name: getattr(self, name) for name in ActionLevels.get_declared_fields()}

    def _list_target_alerts(self, target: FractionStructure) -> Iterator[str]:
        name = target.name
        if _is_above_level(target.shift_mm, self.max_shift_mm):
            yield f"{name} lay {target.shift_mm:.0f} mm from its planned position."
        if _is_above_level(target.volume_change, self.max_volume_percent, 100):
            yield f"The volume of {name} changed by {target.volume_change:+.0%}."
        if _is_above_level(target.eroded_ratio, self.max_eroded_percent, 100):
            yield f"{target.eroded_ratio:.0%} of the solid tissue in {name} eroded: it has the density of lung or gas."
        if target.ratio_outside_ptv and 100 * (target.increase_outside_ptv or 0) > self.max_outside_percent:
            yield f"{target.ratio_outside_ptv.after:.0%} of {name} lay outside {target.ptv_name}."
        planned_gy, d95_gy = target.planned_d95_gy, target.dose.d95
        if planned_gy is not None and d95_gy is not None and d95_gy < planned_gy * (1 - self.max_d95_percent / 100):
            yield f"The D95 of {name} fell from {planned_gy:.1f} to {d95_gy:.1f} Gy."

    def list_alerts(
        self, metrics: FractionMetrics, targets: Sequence[FractionStructure], goals: Sequence[FractionGoal]
    ) -> Iterator[str]:
        """Yield a sentence for each action level that a fraction exceeds, and for each goal that it misses.

        Args:
            metrics: the fraction's comparison with the plan.
            targets: its structures that the action levels apply to.
            goals: its goal results.
        """
        for target in targets:
            yield from self._list_target_alerts(target)
        if metrics.setup_error and (error_mm := math.hypot(*metrics.setup_error.shift_lps)) > self.max_set_up_mm:
            yield f"The couch match left the skeleton {error_mm:.0f} mm from its planned position."
        if _is_above_level(metrics.outline_change_mm, self.max_outline_mm):
            yield f"Where a beam enters, the body outline moved by {metrics.outline_change_mm:+.0f} mm."
        if _is_above_level(metrics.depth_change_mm, self.max_depth_mm):
            yield f"A beam's water-equivalent depth changed by {metrics.depth_change_mm:+.0f} mm."
        if _is_above_level(metrics.changed_in_dose_ml, self.max_changed_ml):
            yield f"{metrics.changed_in_dose_ml:.0f} ml of the treated volume changed its density."
        yield from (_describe_missed_goal(goal) for goal in goals if goal.status == "missed")
