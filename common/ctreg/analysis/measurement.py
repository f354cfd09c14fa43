"""Measuring a registration: the content of metrics.json without its provenance."""

from functools import partial

import numpy as np
from scipy.spatial.transform import Rotation

from ctreg.analysis.case_result import CaseResult
from ctreg.analysis.notes import describe_case
from ctreg.analysis.structures import format_label_name, measure_labels, measure_structures
from ctreg.data.case import Case, PatientMode
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import Transform
from ctreg.metrics.label_comparison import LabelComparison
from ctreg.metrics.landmarks import compute_landmark_error
from ctreg.metrics.scores import (
    compute_distance_statistics,
    compute_field_statistics,
    compute_learn2reg_sdlogj,
    compute_mask_dice,
)
from ctreg.ops.affine import is_rigid, transform_points
from ctreg.radiotherapy.propagation import Propagation
from ctreg.registration.pipeline import Registration
from ctreg.results.dose import DoseGridSummary
from ctreg.results.provenance import FORMAT_VERSION
from ctreg.results.registration import CaseMeasurements, QualityLimits, TransformMeasurements
from ctreg.results.scores import (
    AlignmentScores,
    DiceScores,
    DistanceStatistics,
    RigidParameters,
    StepScore,
)
from ctreg.results.structures import Side, StructureRecord
from ctreg.threads import map_parallel, run_parallel
from ctreg.transforms.labels import get_label_values

SCORING_SPACING_MM = 4.0


def _score_steps(registration: Registration) -> list[StepScore]:
    """Return the Dice of the bundle's automatic masks inside the common field of view, after each step."""
    preprocessed = registration.preprocessed
    level = preprocessed.masks.create_level(registration.linear_field.grid, SCORING_SPACING_MM)

    def score_field(field: Field) -> DiceScores:
        return compute_mask_dice(*level.warp_masks(field), list(preprocessed.mask_names))

    distinct_fields = list(dict.fromkeys(step.field for step in registration.steps))
    scores = dict(zip(distinct_fields, map_parallel(score_field, distinct_fields), strict=True))
    return [
        StepScore(step_name=name, dice=scores[step.field])
        for step in registration.steps
        for name in (step.name, *step.correction_keys)
    ]


def _score_alignment(
    case: Case, transform: Transform, field: Field, point_mapping: Field | Transform
) -> tuple[LabelComparison | None, AlignmentScores]:
    """Score `field` by the user's label maps, and `point_mapping` by the user's points."""
    fixed, moving = case.fixed, case.moving
    comparison, scores = None, AlignmentScores()
    if fixed.labels and moving.labels:
        field = field.resample_lazily(fixed.grid)
        comparison = LabelComparison.from_labels(fixed.labels, moving.labels, field, transform.fields_of_view)
        scores = scores.replace(dice=comparison.dice)
    if fixed.points and moving.points:
        scores = scores.replace(landmark_error_mm=compute_landmark_error(fixed.points, moving.points, point_mapping))
    return comparison, scores


def _measure_inverse_consistency(registration: Registration) -> DistanceStatistics | None:
    """Return the error of the forward DVF followed by the inverse DVF, inside the bundle's automatic masks."""
    transform = registration.transform
    level = registration.preprocessed.masks.create_level(registration.linear_field.grid, 2 * SCORING_SPACING_MM)
    _, fov_weight = level.warp_moving(transform.coarse_forward)
    indices = ((level.fixed.amax(1) > 0.5) & (fov_weight[:, 0] > 0.5))[0].nonzero().cpu().numpy()
    if len(indices) == 0:
        return None
    start_lps = transform_points(level.grid.index_to_lps, indices)
    end_lps = transform.inverse.map_points(transform.forward.map_points(start_lps))
    return compute_distance_statistics(end_lps, start_lps)


def compute_rigid_parameters(fixed_to_moving: np.ndarray, moving_grid: Grid) -> RigidParameters | None:
    """Decompose the inverse of a matrix into rotations about the moving scan's centre and a translation.

    Args:
        fixed_to_moving: a 4×4 matrix in LPS mm.
        moving_grid: the moving scan's grid.

    Returns:
        The parameters, or None if the matrix is not rigid.
    """
    moving_to_fixed, center_lps = np.linalg.inv(fixed_to_moving), moving_grid.center_lps
    if not is_rigid(moving_to_fixed):
        return None
    return RigidParameters(
        shift_mm=(transform_points(moving_to_fixed, center_lps) - center_lps).tolist(),
        angles_deg=Rotation.from_matrix(moving_to_fixed[:3, :3]).as_euler("xyz", degrees=True).tolist(),
        center_lps=center_lps.tolist(),
        moving_to_fixed=moving_to_fixed.tolist(),
    )


def measure_transform(transform: Transform) -> TransformMeasurements:
    """Measure the linear part and the regularity of `transform`, which needs no scans."""
    return TransformMeasurements(
        format_version=FORMAT_VERSION,
        rigid=compute_rigid_parameters(transform.forward.linear, transform.inverse.grid),
        linear_fixed_to_moving=transform.forward.linear.tolist(),
        field=compute_field_statistics(transform.forward),
    )


def _find_unregistered_labels(registration: Registration, case: Case) -> dict[Side, set[int]]:
    """Return the label values of each scan that a registration of label shapes did not use."""
    unregistered: dict[Side, set[int]] = {"fixed": set(), "moving": set()}
    if matched_labels := registration.preprocessed.matched_labels:
        for side, scan, matched_values in zip(unregistered, (case.fixed, case.moving), matched_labels, strict=True):
            if scan.labels:
                unregistered[side] = get_label_values(scan.labels) - matched_values
    return unregistered


def _mark_guidance(
    records: list[StructureRecord], case_result: CaseResult, unregistered_values: dict[Side, set[int]]
) -> list[StructureRecord]:
    """Return `records` with `is_guiding` and `is_propagated_only` set."""
    preprocessed = case_result.registration.preprocessed
    guiding_names = [*case_result.case.guidance.names, *preprocessed.mask_names[: preprocessed.guiding_label_count]]
    guiding_keys = {name.casefold() for name in guiding_names}
    unregistered_names = {side: set(map(format_label_name, values)) for side, values in unregistered_values.items()}
    return [
        record.replace(
            is_guiding=record.name.casefold() in guiding_keys,
            is_propagated_only=record.name in unregistered_names[record.side],
        )
        for record in records
    ]


def measure_case(case_result: CaseResult) -> CaseMeasurements:
    """Measure the scores, structures, doses and regularity of `case_result`."""
    case, registration, verdict = case_result.case, case_result.registration, case_result.verdict
    transform, preprocessed = registration.transform, registration.preprocessed
    propagations: dict[Side, Propagation] = {"fixed": case_result.onto_moving, "moving": case_result.onto_fixed}

    score_alignment = partial(_score_alignment, case, transform)
    structures, transform_measurements, final, linear, (_, identity_scores) = run_parallel(
        partial(measure_structures, propagations, case_result.fraction_analysis),
        partial(measure_transform, transform),
        partial(score_alignment, transform.forward, transform),
        partial(score_alignment, registration.linear_field, registration.linear_field),
        partial(score_alignment, registration.identity_field, registration.identity_field),
    )
    (final_comparison, final_scores), (linear_comparison, linear_scores) = final, linear
    if case.fixed.labels:
        labels = measure_labels(case_result.onto_moving, "fixed", final_comparison, linear_comparison)
    else:
        labels = measure_labels(case_result.onto_fixed, "moving", None, None)

    field_statistics = transform_measurements.field
    if case.fixed.mask:
        sdlogj = compute_learn2reg_sdlogj(transform.forward, case.moving.grid, case.fixed.mask)
        field_statistics = field_statistics.replace(learn2reg_sdlogj=sdlogj)
    unregistered_values = _find_unregistered_labels(registration, case)
    scored_values = final_comparison.values if final_comparison else ()
    patient_mode = preprocessed.patient_mode
    return CaseMeasurements(
        format_version=FORMAT_VERSION,
        rigid=compute_rigid_parameters(registration.linear_field.linear, case.moving.grid),
        linear_fixed_to_moving=transform_measurements.linear_fixed_to_moving,
        field=field_statistics,
        verdict=verdict.status,
        verdict_reasons=verdict.reasons,
        quality_metrics={**verdict.metrics},
        quality_limits=QualityLimits(
            max_surface_uncertainty_mm=verdict.max_surface_uncertainty_mm,
            mismatch_warning_level=verdict.mismatch_warning_level,
        ),
        unmatched_regions=verdict.unmatched.records,
        uncertain_regions=verdict.uncertain.records if verdict.uncertain else [],
        changed_regions=list(case_result.changed_tissue.regions) if case_result.changed_tissue else [],
        identity_scores=identity_scores,
        linear_scores=linear_scores,
        final_scores=final_scores,
        is_label_guided=bool(preprocessed.guiding_label_count or case.guidance.labels),
        is_point_guided=case.guidance.points,
        structures=_mark_guidance([*labels, *structures], case_result, unregistered_values),
        is_intra_patient=None if patient_mode is None else patient_mode is PatientMode.INTRA,
        segmented_organs={
            side: dict(segmentation.label_values)
            for side, segmentation in zip(propagations, preprocessed.segmentations, strict=True)
            if segmentation
        },
        doses={
            side: DoseGridSummary(units=dose.units, max_dose=float(dose.volume.data.max()))
            for side, propagation in propagations.items()
            if (dose := propagation.source.dose)
        },
        fraction_metrics=case_result.fraction_analysis.metrics if case_result.fraction_analysis else None,
        steps=_score_steps(registration),
        inverse_consistency_mm=_measure_inverse_consistency(registration),
        max_spacing_mm=float(max(case.fixed.grid.spacing_mm.max(), case.moving.grid.spacing_mm.max())),
        notes=list(describe_case(case_result, structures, scored_values, unregistered_values)),
    )
