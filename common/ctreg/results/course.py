"""The metrics.json of a course."""

from typing import Annotated, Literal, Self

from ctreg.results.dose import DoseStatistics
from ctreg.results.fraction import FractionMetrics, FractionStatus
from ctreg.results.provenance import Identity, Provenance
from ctreg.results.record import Record, declare_json_key
from ctreg.results.structures import RatioOutsidePtv, UncertaintyStatistics

type GoalStatus = Literal["met", "undecided", "missed", "unchecked"]


class GoalResult(Record):
    """The evaluation of one clinical goal on one dose.

    Attributes:
        value: the best estimate of the goal's metric, in the goal's unit; None if it is unchecked.
        range: its [lowest, highest] value within the registration's uncertainty; None without one.
        is_met: whether `value` meets the limit; None if it is unchecked.
        status: `undecided` if `value` meets the limit but `range` crosses it.
        unchecked_reason: why it is unchecked, as a clause.
    """

    value: float | None
    range: list[float] | None
    is_met: Annotated[bool | None, declare_json_key("met")]
    status: GoalStatus
    unchecked_reason: Annotated[str | None, declare_json_key("reason")]

    @classmethod
    def from_unchecked_reason(cls, reason: str | None) -> Self:
        """Create the result of a goal that cannot be evaluated for `reason`."""
        return cls(value=None, range=None, is_met=None, status="unchecked", unchecked_reason=reason)


class PlannedGoal(Record):
    """A clinical goal with its result on the plan.

    Attributes:
        structure_name: the ROI name.
        text: the constraint as the user typed it.
        unit: the unit of `limit` and of each result's value.
        limit: the upper or lower limit.
        planned: the result on the planned dose.
    """

    structure_name: Annotated[str, declare_json_key("structure")]
    text: Annotated[str, declare_json_key("goal")]
    unit: str
    limit: float
    planned: GoalResult


class FractionGoal(GoalResult, PlannedGoal):
    """A goal with its result on one fraction, as if all fractions were like it. The JSON object is flat."""


class CourseGoal(PlannedGoal):
    """A goal with its result at the end of the course.

    Attributes:
        projected: the result on the projected dose; None if no fraction has a dose.
    """

    projected: GoalResult | None


class FractionStructure(Record):
    """A structure of the plan in one fraction. A value is None if it could not be measured.

    Attributes:
        name: the ROI name.
        roi_number: the DICOM ROI Number.
        volume_ml: the planned volume.
        volume_change: the relative change of the volume of its tissue.
        shift_mm: the length of `shift_lps`.
        shift_lps: the displacement of its centroid from the planned position in the room, in mm.
        ptv_name: the enclosing PTV; None if it has none, like `ratio_outside_ptv`.
        ratio_outside_ptv: the ratio of its volume outside that PTV.
        uncertainty_mm: the uncertainty of its surface.
        ratio_outside_fov: the ratio of its volume outside the common field of view.
        eroded_ratio: the ratio of its solid tissue that now has the density of lung or gas.
        planned_d95_gy: its D95 on the plan.
        dose: its dose in Gy as if all fractions were like this one, without the DVH.
    """

    name: str
    roi_number: Annotated[int, declare_json_key("number")]
    volume_ml: float
    volume_change: float | None
    shift_mm: float | None
    shift_lps: list[float] | None
    ptv_name: Annotated[str | None, declare_json_key("ptv")]
    ratio_outside_ptv: Annotated[RatioOutsidePtv | None, declare_json_key("outside_ptv")]
    uncertainty_mm: UncertaintyStatistics | None
    ratio_outside_fov: Annotated[float, declare_json_key("outside_view")]
    eroded_ratio: Annotated[float | None, declare_json_key("eroded")]
    planned_d95_gy: Annotated[float | None, declare_json_key("planned_d95")]
    dose: DoseStatistics

    @property
    def increase_outside_ptv(self) -> float | None:
        """The ratio of its volume outside the PTV in this fraction, minus the planned ratio."""
        outside = self.ratio_outside_ptv
        return None if outside is None or outside.after is None else outside.after - outside.before


class FractionRow(Record):
    """One imaged fraction: an entry of `days`.

    Attributes:
        date: YYYY-MM-DD, or `day N` in an anonymous course.
        elapsed_days: the calendar days since the first fraction.
        time: the CBCT's time of day; empty in an anonymous course, and without a CBCT.
        cbct_id: the short hash of the CBCT's Series Instance UID; None if the export lacks the CBCT.
        represented_count: the number of delivered fractions that it represents in the sums; 0 if it has no dose.
        status: `attention` if it has `alerts`, else `unchecked` if it has `unchecked_reasons`, else `clear`.
        alerts: a message for each exceeded action level and missed goal.
        unchecked_reasons: a message for each check that was not possible.
        structures: the plan's structures that were propagated; empty without `metrics`, like `goals`.
        goals: in the order of the course's goals.
        metrics: None if it was not registered, or if its registration failed.
        verdict: the status of its registration's quality check; None if the export lacks the CBCT.
        verdict_reasons: the reasons for `verdict`.
        report_url: the relative link to its page; None if it was not registered.
    """

    date: str
    elapsed_days: int
    time: str
    cbct_id: Annotated[str | None, declare_json_key("cbct")]
    represented_count: Annotated[int, declare_json_key("stands_for")]
    status: FractionStatus
    alerts: Annotated[list[str], declare_json_key("attention")]
    unchecked_reasons: Annotated[list[str], declare_json_key("unchecked")]
    structures: list[FractionStructure]
    goals: list[FractionGoal]
    metrics: Annotated[FractionMetrics | None, declare_json_key("day")]
    verdict: str | None
    verdict_reasons: list[str]
    report_url: Annotated[str | None, declare_json_key("report")]


class CourseDoses(Record):
    """A structure's dose in Gy. Only `planned` is set if no fraction has a dose.

    Attributes:
        planned: the whole plan.
        planned_so_far: the plan, scaled to the delivered fractions.
        delivered: the sum of the delivered fractions.
        projected: that sum with the remaining fractions, which are assumed to be like the latest ones.
    """

    planned: DoseStatistics
    planned_so_far: DoseStatistics | None = None
    delivered: DoseStatistics | None = None
    projected: DoseStatistics | None = None


class CourseStructure(Record):
    """A structure of the plan over the whole course.

    Attributes:
        name: the ROI name.
        roi_number: the DICOM ROI Number.
        color: the RGB display color, from 0 to 255.
        is_target: whether the action levels apply to it.
        volume_ml: the planned volume.
        doses: its dose on the plan and in the sums.
    """

    name: str
    roi_number: Annotated[int, declare_json_key("number")]
    color: Annotated[list[int], declare_json_key("colour")]
    is_target: Annotated[bool, declare_json_key("target")]
    volume_ml: float
    doses: Annotated[CourseDoses, declare_json_key("dose")]


class CourseMeasurements(Record):
    """The evaluation of a course.

    Attributes:
        format_version: the version of the file format.
        attention_dates: the sorted dates of the fractions that have an alert.
        unchecked_dates: the sorted dates of the fractions that could not be checked completely.
        verdict: the worst verdict of the registrations.
        planned_fraction_count: the plan's number of fractions.
        delivered_fraction_count: the number of fractions in the delivered dose.
        identity: None for an anonymous run.
        export_contents: a line for each part of the export that was used; empty for an anonymous run.
        warnings: problems of the export, and checks that are disabled.
        assumptions: what the sums depend on.
        action_levels: by option name; None for a disabled level.
        fractions: in chronological order.
        structures: the plan's structures that have a volume.
        goals: in the order of the goals file.
        max_dose_gy: the end of the dose axis of the `planned` and `projected` DVHs.
        max_dose_so_far_gy: that of the `planned_so_far` and `delivered` DVHs.
    """

    format_version: int
    attention_dates: Annotated[list[str], declare_json_key("attention")]
    unchecked_dates: Annotated[list[str], declare_json_key("unchecked")]
    verdict: str
    planned_fraction_count: Annotated[int, declare_json_key("planned_fractions")]
    delivered_fraction_count: Annotated[int, declare_json_key("delivered_fractions")]
    identity: Identity | None
    export_contents: Annotated[list[str], declare_json_key("found")]
    warnings: list[str]
    assumptions: list[str]
    action_levels: dict[str, int | float | None]
    fractions: Annotated[list[FractionRow], declare_json_key("days")]
    structures: list[CourseStructure]
    goals: list[CourseGoal]
    max_dose_gy: float
    max_dose_so_far_gy: float


class CourseRecord(Provenance, CourseMeasurements):
    """The whole metrics.json of a course."""
