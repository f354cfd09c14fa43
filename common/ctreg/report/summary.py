"""The summary of a result's record: as lines of text, and as a row of a batch's summary.csv."""

from collections.abc import Iterator, Sequence

from ctreg.radiotherapy.erosion import ERODED_RATIO
from ctreg.radiotherapy.structure_dose import is_sufficiently_imaged
from ctreg.results.registration import RegistrationRecord
from ctreg.results.scores import AlignmentScores, DiceScores, DistanceStatistics
from ctreg.results.structures import StructureRecord

SUMMARY_COLUMNS = (
    "dice",
    "folded_voxels",
    "seconds",
    "verdict",
    "landmark_error_mm",
    "labels_steered",
    "own_masks_dice",
    "points_steered",
)


def _get_mean(score: DiceScores | DistanceStatistics | None) -> float | None:
    return score.mean if score else None


def _format_vector(values: Sequence[float]) -> str:
    return ", ".join(f"{value:z.1f}" for value in values)


def create_summary_row(record: RegistrationRecord) -> dict[str, object]:
    """Return the `SUMMARY_COLUMNS` of `record`. `dice` is that of the user's labels, and None without them."""
    scores = record.final_scores or AlignmentScores()
    return {
        "dice": _get_mean(scores.dice),
        "folded_voxels": record.field.folded_voxels,
        "seconds": record.seconds["registration"],
        "verdict": record.verdict,
        "landmark_error_mm": _get_mean(scores.landmark_error_mm),
        "labels_steered": record.is_label_guided if scores.dice else None,
        "own_masks_dice": record.steps[-1].dice.mean,
        "points_steered": record.is_point_guided if scores.landmark_error_mm else None,
    }


def _describe_target(target: StructureRecord, dose_unit: str) -> Iterator[str]:
    """Yield sentences on the shift, the D95 and the erosion of `target` in a fraction."""
    if target.shift_mm is not None:
        subject = f"The anatomy in {target.name}" if target.target_kind == "planning" else target.name
        yield f"{subject} lay {target.shift_mm:.1f} mm from its planned position."
    planned, treated = target.doses[target.side].before, target.doses[target.side].after
    if not is_sufficiently_imaged(target.ratio_outside_fov, is_target=True):
        yield f"{target.ratio_outside_fov:.0%} of {target.name} was not imaged, so its dose and volume are unknown."
    elif planned.d95 is None or treated is None or treated.d95 is None:
        yield "Its D95 is unknown: it reaches beyond the dose grid."
    else:
        d95_range = treated.ranges.d95 if treated.ranges else None
        range_text = f" ({d95_range[0]:.1f} to {d95_range[-1]:.1f})" if d95_range else ""
        yield (
            f"D95: {planned.d95:.1f} {dose_unit} planned, "
            f"{treated.d95:.1f}{range_text} if every day were like this one."
        )
    if target.eroded_ratio is not None and target.eroded_ratio > ERODED_RATIO:
        yield f"{target.eroded_ratio:.0%} of its solid tissue now has the density of lung or gas."


def describe_fraction(record: RegistrationRecord) -> Iterator[str]:
    """Yield a line on the set-up error and one on each target, if `record` is that of a fraction with a plan."""
    if record.fraction_metrics and (error := record.fraction_metrics.setup_error):
        yield (
            "Set-up error after the couch match, along and about L, P, S: "
            f"{_format_vector(error.shift_lps)} mm; {_format_vector(error.angles_deg)} degrees."
        )
    target_numbers = (record.fraction_context.target_numbers if record.fraction_context else None) or []
    for structure in record.structures:
        is_target = structure.target_kind is not None or structure.roi_number in target_numbers
        if is_target and structure.has_field("shift_mm"):
            yield " ".join(_describe_target(structure, record.doses[structure.side].units.replace("GY", "Gy")))


def _describe_score(title: str, linear: float | None, final: float | None, is_guided: bool) -> Iterator[str]:
    if final is not None:
        linear_text = "" if linear is None else f" (linear alone: {linear:.3f})"
        yield f"{title}: {final:.3f}{linear_text}" + ("; they steered the match" if is_guided else "")


def describe_result(record: RegistrationRecord) -> Iterator[str]:
    """Yield the lines that summarize `record`. Only the user's labels and points give scores here."""
    folds = f"{record.field.folded_voxels} folded voxels"
    if record.seconds:
        yield f"Registered in {record.seconds['registration']:.1f} s on {record.settings['device']}, with {folds}."
    else:
        yield f"Derived from other results, with {folds}."
    if record.rigid:
        shifts, angles = _format_vector(record.rigid.shift_mm), _format_vector(record.rigid.angles_deg)
        yield f"Rigid match along and about L, P, S: {shifts} mm; {angles} degrees"
    linear, final = record.linear_scores or AlignmentScores(), record.final_scores or AlignmentScores()
    yield from _describe_score(
        "Dice of the given labels", _get_mean(linear.dice), _get_mean(final.dice), record.is_label_guided
    )
    yield from _describe_score(
        "Landmark error in mm",
        _get_mean(linear.landmark_error_mm),
        _get_mean(final.landmark_error_mm),
        record.is_point_guided,
    )
    yield from describe_fraction(record)
    yield from record.notes
    yield f"Verdict: {record.verdict}, on the registration and not on the patient. {' '.join(record.verdict_reasons)}"
