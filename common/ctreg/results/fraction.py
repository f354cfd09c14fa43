"""The entries `day` and `fraction` of metrics.json, which describe the registration of a treatment fraction."""

from typing import Annotated, Literal

from ctreg.results.record import Record, declare_json_key

type FractionStatus = Literal["clear", "attention", "unchecked"]


class SetupError(Record):
    """The residual of the couch match: the rigid registration relative to the treated position.

    Attributes:
        shift_lps: its translation at the beams' target point, in mm.
        angles_deg: its rotations about L, then P, then S.
    """

    shift_lps: list[float]
    angles_deg: list[float]


class BeamPathChanges(Record):
    """The largest changes along any beam. One within its limit is None if most entry points were not imaged.

    Attributes:
        outline_change_mm: the outward displacement of the external contour, without the set-up error.
        depth_change_mm: the increase of the water-equivalent path length to the target.
        imaged_entry_ratio: the ratio of the beams' entry points inside the CBCT's field of view.
        is_dose_approximation_valid: whether the fraction dose can be trusted: it was recalculated, or both changes are
            small enough for the static dose cloud approximation. None if that is unknown.
    """

    outline_change_mm: float | None = None
    depth_change_mm: float | None = None
    imaged_entry_ratio: Annotated[float, declare_json_key("entries_seen")] = 1.0
    is_dose_approximation_valid: Annotated[bool | None, declare_json_key("dose_holds")] = None


class FractionMetrics(BeamPathChanges):
    """A fraction compared with its plan: `day` in metrics.json.

    Attributes:
        couch_match: `assumed` if no couch match was passed, so that the rigid registration replaces it.
        dose_source: `held` for the planned dose fixed in the room, or `recalculated`.
        dose_rejection_reason: why the moving scan's dose was not used as the fraction dose.
        imaged_treated_ratio: the ratio of the treated volume inside the common field of view.
        setup_error: None unless both the couch match and a rigid registration are known.
        changed_ml: the volume of anatomical change.
        changed_in_dose_ml: its part inside the treated volume; None if that is 0 and too little was imaged.
    """

    couch_match: Literal["assumed", "given"]
    dose_source: Annotated[Literal["held", "recalculated"], declare_json_key("dose")]
    dose_rejection_reason: Annotated[str | None, declare_json_key("dose_rejected")] = None
    imaged_treated_ratio: Annotated[float, declare_json_key("treated_volume_seen")] = 1.0
    setup_error: Annotated[SetupError | None, declare_json_key("set_up_error")] = None
    changed_ml: float = 0.0
    changed_in_dose_ml: float | None = None


class FractionContext(Record):
    """What a course or an accumulation adds to the result of one of its fractions: `fraction` in metrics.json.

    Attributes:
        title: the fraction's heading on its page.
        overview_url: the relative link to the run's page.
        status: the course's evaluation. An accumulation sets neither this nor any later field.
        alerts: a message for each exceeded action level and missed goal.
        unchecked_reasons: a message for each check that was not possible.
        action_levels: by option name; None for a disabled level.
        target_numbers: the ROI numbers that the action levels apply to; not set until the course is evaluated.
    """

    title: str
    overview_url: Annotated[str, declare_json_key("overview")]
    status: FractionStatus | None = None
    alerts: Annotated[list[str], declare_json_key("attention")] = []
    unchecked_reasons: Annotated[list[str], declare_json_key("unchecked")] = []
    action_levels: dict[str, int | float | None] = {}
    target_numbers: Annotated[list[int] | None, declare_json_key("targets")] = None
