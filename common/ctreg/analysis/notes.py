"""The `notes` of metrics.json: messages about a case that do not affect its verdict."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from ctreg.analysis.case_result import CaseResult
from ctreg.analysis.unused_inputs import describe_unused_inputs
from ctreg.data.case import Case
from ctreg.geometry.volume import Volume
from ctreg.radiotherapy.propagation import MAX_RATIO_OUTSIDE_FOV
from ctreg.results.structures import Side, StructureRecord
from ctreg.transforms.labels import get_label_values


def _format_values(values: Collection[int]) -> str:
    return ", ".join(map(str, sorted(values)))


def describe_unmatched_labels(values: Collection[int], source_name: str) -> list[str]:
    """Return a note that the labels `values` of `source_name` did not guide the registration; none if it is empty."""
    if not values:
        return []
    return [
        f"Label {_format_values(values)} of the {source_name} was only carried along: its shape was not registered, "
        "so it follows the surrounding deformation."
    ]


def _describe_unscored_labels(fixed: Volume, moving: Volume, scored_values: Collection[int]) -> Iterator[str]:
    fixed_values, moving_values = get_label_values(fixed), get_label_values(moving)
    for side, unpaired_values in (("fixed", fixed_values - moving_values), ("moving", moving_values - fixed_values)):
        if unscored_values := unpaired_values.difference(scored_values):
            yield f"Label {_format_values(unscored_values)} is only in the {side} label map and was left out."


def _describe_points_outside_scans(case: Case) -> Iterator[str]:
    for side, scan in (("fixed", case.fixed), ("moving", case.moving)):
        outside_count = int((~scan.grid.contains(scan.points.lps)).sum()) if scan.points else 0
        if scan.points and outside_count:
            yield (
                f"{outside_count} of the {len(scan.points.lps)} {side} points lie outside their scan, where the DVF is "
                "extrapolated. Check that they belong to that scan and are in LPS mm."
            )


def describe_case(
    case_result: CaseResult,
    structures: Sequence[StructureRecord],
    scored_values: Collection[int],
    unregistered_values: Mapping[Side, Collection[int]],
) -> Iterator[str]:
    """Yield the notes of a registered case.

    Args:
        case_result: the case.
        structures: the records of its DICOM structures, without its labels.
        scored_values: the label values that have a Dice.
        unregistered_values: for each scan, the label values that a registration of label shapes did not use.
    """
    case, registration = case_result.case, case_result.registration
    yield from registration.preprocessed.notes
    for step in registration.steps:
        yield from step.notes
    if case_result.changed_tissue and case_result.verdict.status != "fail":
        yield case_result.changed_tissue.note
    if case_result.fraction_analysis:
        yield from case_result.fraction_analysis.describe_assumptions()
    if case.fixed.labels and case.moving.labels:
        yield from _describe_unscored_labels(case.fixed.labels, case.moving.labels, scored_values)
    else:
        for side, values in unregistered_values.items():
            yield from describe_unmatched_labels(values, f"{side} map")
    yield from describe_unused_inputs(case)
    yield from _describe_points_outside_scans(case)
    truncated_names = [record.name for record in structures if record.ratio_outside_fov > MAX_RATIO_OUTSIDE_FOV]
    if truncated_names:
        yield f"These structures reach outside the common field of view: {', '.join(dict.fromkeys(truncated_names))}."
    if case.fixed.series and case.moving.series and not case.is_intra_patient:
        yield (
            "The scans are not of one patient, so no deformed CT and no registration object is written. "
            "--allow_other_patient True writes them, under the other patient's ID."
        )
