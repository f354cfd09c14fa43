"""Measuring each label value and each DICOM structure of a case: volume, overlap, uncertainty and dose."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ctreg.data.structures import Structure
from ctreg.geometry.transform import MIN_FOV_WEIGHT
from ctreg.geometry.volume import Volume
from ctreg.metrics.label_comparison import LabelComparison
from ctreg.metrics.scores import compute_mask_dice
from ctreg.metrics.surfaces import compute_surface_distances
from ctreg.radiotherapy.contour_propagation import propagate_structure
from ctreg.radiotherapy.fraction import FractionAnalysis
from ctreg.radiotherapy.mapped_dose import MappedDose
from ctreg.radiotherapy.propagation import Propagation
from ctreg.radiotherapy.rasterization import COARSE_VOXEL_COUNT, compute_partial_volume, create_contour_grid
from ctreg.radiotherapy.structure_dose import STATISTICS, is_sufficiently_imaged
from ctreg.radiotherapy.targets import get_target_kind
from ctreg.results.dose import DoseComparison, DoseStatistics
from ctreg.results.structures import OverlapScores, Side, StructureRecord, UncertaintyStatistics
from ctreg.threads import locked_cached_property, map_parallel
from ctreg.transforms.labels import compute_label_boxes, get_label_values

MAX_SCORED_LABELS = 128


def format_label_name(value: int) -> str:
    """Return the name under which the label `value` is listed among the structures."""
    return f"label {value}"


def _measure_label_overlaps(comparison: LabelComparison | None) -> dict[int, OverlapScores]:
    """Return the overlap of each scored label, by its value."""
    if comparison is None or not comparison.values:
        return {}
    grid, values = comparison.fixed.grid, comparison.values[:MAX_SCORED_LABELS]
    boxes_by_map = [compute_label_boxes(labels, values) for labels in (comparison.fixed, comparison.warped)]
    overlaps = {}
    for value in values:
        distances = {}
        corners_lps = [boxes[value].corners_lps for boxes in boxes_by_map if value in boxes]
        if corners_lps:
            box = grid.crop_to_points(np.concatenate(corners_lps), margin_mm=grid.spacing_mm.max())
            fixed_mask, warped_mask = (
                labels.crop(box).data == value for labels in (comparison.fixed, comparison.warped)
            )
            fov_mask = Volume(comparison.common_fov, grid).crop(box).data
            distances = compute_surface_distances(Volume(fixed_mask, box), warped_mask, fov_mask)
        overlaps[value] = OverlapScores(dice=comparison.dice.per_label[str(value)], **distances)
    return overlaps


def _add_uncertainty(record: StructureRecord, propagation: Propagation, number: int) -> StructureRecord:
    """Return `record` with the surface uncertainty of the ROI number or label value `number`, if it has one."""
    surface = propagation.surfaces.get((record.name, number))
    if surface is None:
        return record
    statistics = UncertaintyStatistics(mean=surface.mean_mm, p95=surface.p95_mm, mean_in_fov=surface.mean_in_fov_mm)
    return record.replace(uncertainty_mm=statistics)


def measure_labels(
    propagation: Propagation,
    side: Side,
    final_comparison: LabelComparison | None,
    linear_comparison: LabelComparison | None,
) -> list[StructureRecord]:
    """Measure the first `MAX_SCORED_LABELS` labels of a scan.

    The volume change is the mean Jacobian determinant, so the end of the other scan does not truncate it.

    Args:
        propagation: has that scan as its source.
        side: the scan's role.
        final_comparison: both label maps after the whole registration; None if the other scan has none.
        linear_comparison: both label maps after the linear stage.
    """
    if propagation.source.labels is None:
        return []
    labels, jacobian = propagation.source.labels.to("cpu"), propagation.jacobian
    final_overlaps, linear_overlaps = map_parallel(_measure_label_overlaps, (final_comparison, linear_comparison))
    records = []
    for value, box in compute_label_boxes(labels, sorted(get_label_values(labels))[:MAX_SCORED_LABELS]).items():
        mask = labels.crop(box).data == value
        is_outside_fov = propagation.transform.compute_common_fov(box) <= MIN_FOV_WEIGHT
        ratio_outside_fov = float(is_outside_fov[mask].float().mean())
        is_imaged = is_sufficiently_imaged(ratio_outside_fov, is_target=False)
        record = StructureRecord(
            name=format_label_name(value),
            side=side,
            ratio_outside_fov=ratio_outside_fov,
            volume_ml=Volume(mask, box).volume_ml,
            volume_change=float(jacobian.resample_to(box).data[mask].mean()) - 1 if is_imaged else None,
        )
        if value in final_overlaps:
            record = record.replace(**final_overlaps[value].get_fields())
        if value in linear_overlaps:
            record = record.replace(linear_overlap=linear_overlaps[value])
        records.append(_add_uncertainty(record, propagation, value))
    return records


def _measure_contour_overlap(propagation: Propagation, counterpart: Structure, propagated: Structure) -> OverlapScores:
    """Compare two structures of the target scan on that scan's planes, inside the common field of view."""
    target_grid = propagation.target.grid
    contours = [*counterpart.contours, *propagated.contours]
    grid = create_contour_grid(contours, target_grid, 8 * COARSE_VOXEL_COUNT, planes=target_grid)
    counterpart_mask, propagated_mask = (
        compute_partial_volume(structure.contours, target_grid, grid) > 0.5 for structure in (counterpart, propagated)
    )
    fov_mask = propagation.transform.swap_sides().compute_common_fov(grid) > MIN_FOV_WEIGHT
    return OverlapScores(
        dice=compute_mask_dice(counterpart_mask & fov_mask, propagated_mask & fov_mask, [""]).union,
        **compute_surface_distances(Volume(counterpart_mask, grid), propagated_mask, fov_mask),
    )


def _add_overlap(
    record: StructureRecord, propagation: Propagation, structure: Structure, propagated: Structure
) -> StructureRecord:
    """Return `record` with its overlap with the corresponding structure of the target scan, if there is one."""
    candidates = (other for other in propagation.target.structures if other.key == propagated.key and other.contours)
    counterpart = next(candidates, None)
    if counterpart is None:
        return record
    overlap = _measure_contour_overlap(propagation, counterpart, propagated)
    record = record.replace(counterpart_name=counterpart.name, **overlap.get_fields())
    if record.side == "moving":
        return record
    forward = propagation.transform.coarse_forward.get_linear_field()
    inverse = propagation.transform.coarse_inverse.get_linear_field()
    linearly_propagated = propagate_structure(
        structure, propagation.source.grid, forward, inverse, propagation.target.grid
    )
    return record.replace(linear_overlap=_measure_contour_overlap(propagation, counterpart, linearly_propagated))


@dataclass(frozen=True)
class _DoseEvaluator:
    """Evaluates one scan's dose in the structures of either scan.

    Attributes:
        propagation: has the scan with the dose as its source.
        fraction_analysis: set if that dose is the planned dose of a fraction.
    """

    propagation: Propagation
    fraction_analysis: FractionAnalysis | None

    @property
    def _dose(self) -> Volume:
        assert self.propagation.source.dose is not None
        return self.propagation.source.dose.volume

    @locked_cached_property
    def _dose_on_source(self) -> MappedDose:
        return MappedDose(self._dose)

    @locked_cached_property
    def _dose_on_target(self) -> MappedDose:
        return MappedDose.from_transform(self.propagation.transform.swap_sides(), self._dose)

    def compare_doses(self, roi_mask: Volume, is_on_source: bool, is_imaged: bool) -> DoseComparison:
        """Return the dose statistics of one structure. Those that depend on the registration have a range.

        Args:
            roi_mask: the structure's partial-volume mask.
            is_on_source: whether the structure belongs to the scan with the dose.
            is_imaged: if false, the statistics that depend on the registration are None.
        """

        def summarize_dose(mapped_dose: MappedDose) -> DoseStatistics:
            withheld = STATISTICS if mapped_dose.imaged and not is_imaged else ()
            return mapped_dose.sample_structure(roi_mask).summarize(self._dose_on_source.max_dose, withheld)

        before = summarize_dose(self._dose_on_source if is_on_source else self._dose_on_target)
        if (analysis := self.fraction_analysis) is None:
            return DoseComparison(before=before)
        after = summarize_dose(analysis.mapped_dose if is_on_source else MappedDose(analysis.dose))
        return DoseComparison(before=before, after=after)


def _measure_structure(
    propagation: Propagation,
    side: Side,
    structure: Structure,
    propagated: Structure,
    dose_evaluators: Mapping[Side, _DoseEvaluator],
) -> StructureRecord:
    record = StructureRecord(
        name=structure.name,
        side=side,
        roi_number=structure.number,
        color=list(structure.color),
        is_rigid=structure.name in propagation.rigid_structures,
        ratio_outside_fov=propagation.ratios_outside_fov[structure.number],
    )
    record = _add_uncertainty(record, propagation, structure.number)
    if not (structure.contours and propagated.contours):
        return record
    roi_mask = propagation.roi_masks[structure.number]
    record = record.replace(volume_ml=roi_mask.volume_ml)
    if record.volume_ml == 0:
        return record

    # The Jacobian gives the volume change, since a small structure's propagated contours may gain or lose a slice.
    jacobian = propagation.jacobian.resample_to(roi_mask.grid).data
    mean_jacobian = float((jacobian * roi_mask.data).sum() / roi_mask.data.sum())
    is_target = get_target_kind(structure) is not None
    is_imaged = is_sufficiently_imaged(record.ratio_outside_fov, is_target)
    volume_change = mean_jacobian - 1 if is_imaged else None
    if record.is_rigid:
        record = record.replace(volume_change=0.0, tissue_volume_change=volume_change)
    else:
        record = record.replace(volume_change=volume_change)
    record = _add_overlap(record, propagation, structure, propagated)
    if not dose_evaluators:
        return record

    doses = {
        dose_side: evaluator.compare_doses(roi_mask, dose_side == side, is_imaged or not is_target)
        for dose_side, evaluator in dose_evaluators.items()
    }
    record = record.replace(doses=doses)
    analysis = dose_evaluators[side].fraction_analysis if side in dose_evaluators else None
    if analysis:
        record = record.replace(**analysis.measure_position(structure).get_fields())
    if record.ratio_outside_ptv and not is_imaged:
        record = record.replace(ratio_outside_ptv=None)
    return record


def measure_structures(
    propagations: Mapping[Side, Propagation], fraction_analysis: FractionAnalysis | None
) -> list[StructureRecord]:
    """Measure each DICOM structure of both scans.

    Args:
        propagations: by the role of their source scan.
        fraction_analysis: the comparison with the plan, if the case is a fraction.
    """
    planning_ct = fraction_analysis.registration.case.fixed if fraction_analysis else None
    dose_evaluators = {
        side: _DoseEvaluator(propagation, fraction_analysis if propagation.source is planning_ct else None)
        for side, propagation in propagations.items()
        if propagation.source.dose
    }
    return [
        _measure_structure(propagation, side, structure, propagated, dose_evaluators)
        for side, propagation in propagations.items()
        for structure, propagated in zip(propagation.source.structures, propagation.structures, strict=True)
    ]
