"""The metrics.json of one registration."""

from typing import Annotated

from pydantic import Field

from ctreg.results.dose import DoseGridSummary
from ctreg.results.fraction import FractionContext, FractionMetrics
from ctreg.results.provenance import Identity, Provenance
from ctreg.results.record import JsonObject, Record, declare_json_key
from ctreg.results.regions import ChangedRegion, Region
from ctreg.results.scores import AlignmentScores, DistanceStatistics, FieldStatistics, RigidParameters, StepScore
from ctreg.results.structures import Side, StructureRecord


class TransformMeasurements(Record):
    """The measurements that need no scans.

    Attributes:
        format_version: the version of the file format.
        rigid: the linear part as rigid parameters; None if it is not rigid.
        linear_fixed_to_moving: the linear part of the forward DVF, as a 4×4 matrix in LPS mm.
        field: the regularity of the forward DVF.
    """

    format_version: int
    rigid: RigidParameters | None
    linear_fixed_to_moving: list[list[float]]
    field: FieldStatistics


class QualityLimits(Record):
    """The limits that a quality check applied.

    Attributes:
        max_surface_uncertainty_mm: the limit on a structure's mean surface uncertainty; None if the check has none.
        mismatch_warning_level: the mismatch score above which the check warns; None if it computes no such score.
    """

    max_surface_uncertainty_mm: float | None
    mismatch_warning_level: float | None = None


class CaseMeasurements(TransformMeasurements):
    """The measurements of a registered case. A derived result sets only the verdict, its reasons and the notes.

    Attributes:
        verdict: the status of the quality check, which `verdict_reasons` explains.
        quality_metrics: the values that the quality check evaluated, by name.
        quality_limits: the limits of the quality check that pages and courses apply too.
        unmatched_regions: where the scans still differ, largest first, like the other regions.
        uncertain_regions: where the uncertainty is large.
        changed_regions: where the anatomy changed.
        identity_scores: the scores of the identity transform, which aligns the scans by their headers alone.
        linear_scores: the scores after the linear stage.
        final_scores: the scores of the whole registration.
        is_label_guided: whether the user's labels guided the registration.
        is_point_guided: whether the user's points guided the registration.
        structures: the labels, then the structures of the fixed scan, then those of the moving scan.
        is_intra_patient: the patient mode that the bundle selected; None if the bundle selects none.
        segmented_organs: for each scan that the bundle segmented, the label value of each organ.
        doses: the dose distribution of each scan that has one.
        fraction_metrics: None unless the case is a fraction with a planned dose, and its verdict is not `fail`.
        steps: the score after each pipeline step.
        inverse_consistency_mm: the inverse consistency error inside the automatic masks; None if they are empty.
        max_spacing_mm: the largest voxel spacing of both scans.
        notes: messages for the user that do not affect the verdict.
    """

    verdict: Annotated[str, Field(pattern="^(pass|warn|fail)$")]
    verdict_reasons: list[str]
    quality_metrics: Annotated[dict[str, int | float | None], declare_json_key("verdict_figures")] = {}
    quality_limits: QualityLimits | None = None
    unmatched_regions: list[Region] = []
    uncertain_regions: list[Region] = []
    changed_regions: Annotated[list[ChangedRegion], declare_json_key("changed_tissue")] = []
    identity_scores: Annotated[AlignmentScores | None, declare_json_key("before")] = None
    linear_scores: Annotated[AlignmentScores | None, declare_json_key("linear")] = None
    final_scores: Annotated[AlignmentScores | None, declare_json_key("after")] = None
    is_label_guided: Annotated[bool, declare_json_key("labels_steered")] = False
    is_point_guided: Annotated[bool, declare_json_key("points_steered")] = False
    structures: list[StructureRecord] = []
    is_intra_patient: Annotated[bool | None, declare_json_key("same_patient")] = None
    segmented_organs: Annotated[dict[Side, dict[str, int]], declare_json_key("found_organs")] = {}
    doses: dict[Side, DoseGridSummary] = {}
    fraction_metrics: Annotated[FractionMetrics | None, declare_json_key("day")] = None
    steps: list[StepScore] = []
    inverse_consistency_mm: DistanceStatistics | None = None
    max_spacing_mm: Annotated[float, declare_json_key("voxel_mm")] = 0.0
    notes: list[str] = []


class RegistrationRecord(Provenance, CaseMeasurements):
    """The whole metrics.json of a registration.

    Attributes:
        seconds: the duration of each stage; `registration` is the sum of those that compute the DVF.
        identity: None for an anonymous run.
        initial_moving_to_fixed: the 4×4 matrix of `--start` in LPS mm; None without one.
        is_inverted: whether fixed and moving were exchanged after the registration.
        derived_from: for an inverse or a composition without scans, the unchanged metrics.json of each source.
        fingerprint: in a batch or a course, the digest of the inputs and settings that lets a later run reuse it.
        fraction_context: set by a course or an accumulation.
        output_names: the other files and directories of the result; set when they are written.
    """

    seconds: dict[str, float] = {}
    identity: Identity | None = None
    initial_moving_to_fixed: Annotated[list[list[float]] | None, declare_json_key("start")] = None
    is_inverted: Annotated[bool, declare_json_key("inverted")] = False
    derived_from: list[JsonObject] = []
    fingerprint: str | None = None
    fraction_context: Annotated[FractionContext | None, declare_json_key("fraction")] = None
    output_names: Annotated[list[str], declare_json_key("outputs")] = []
