"""Read and validate the list of fractions for dose accumulation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ctreg.data.dose import Dose
from ctreg.errors import InputError, wrap_read_errors
from ctreg.io.dicom import dose_header
from ctreg.io.dicom.dose import SAME_FRACTIONATION_RATIO, read_dose
from ctreg.io.dicom.objects import disable_dicom_validation, read_dataset
from ctreg.io.tables import parse_number, read_table, resolve_table_path

WEIGHT_SUM_TOLERANCE = 0.025
"""Thirty weights that were rounded to 0.034 still add up to one plan."""

MAX_HOT_SPOT_RATIO = 1.1
"""The maximum of a recalculated fraction dose may exceed the plan's maximum per fraction by this factor."""

MAX_WEIGHT = 100

COLUMNS = {
    "moving": "moving",
    "cbct": "moving",
    "dose": "dose",
    "moving_dose": "dose",
    "weight": "weight",
    "start": "start",
}


@dataclass(frozen=True)
class FractionEntry:
    """One row of the list.

    Attributes:
        line: the line number, from 1.
        files: the paths by inference option: `moving`, `moving_dose` and perhaps `start`.
        weight: the part of the dose that was delivered; None if the row has no weight.
    """

    line: int
    files: dict[str, Path]
    weight: float | None


def _parse_weight(cell: str, line_number: int) -> float:
    """Parse a weight that is written as 0.2, 0,2, 20 % or 1/5."""
    numerator_text, slash, denominator_text = cell.replace("%", "/100").partition("/")
    numerator = parse_number(numerator_text.strip())
    denominator = parse_number(denominator_text.strip()) if slash else 1
    if not numerator or not denominator or not 0 < numerator / denominator <= MAX_WEIGHT:
        raise InputError(f"line {line_number} has the weight {cell!r}; write a number above 0, such as 0.2, 20% or 1/5")
    return numerator / denominator


def read_fraction_list(path: Path) -> list[FractionEntry]:
    """Read the table `path`, which has a CBCT and a dose in each row. All files that it names must exist."""
    with wrap_read_errors(path):
        fractions = []
        for line_number, row in read_table(path, COLUMNS).items():
            if missing_keys := {"moving", "dose"} - row.keys():
                raise InputError(f"line {line_number} has no {min(missing_keys)}")
            files = {
                key.replace("dose", "moving_dose"): resolve_table_path(path, row[key])
                for key in row.keys() - {"weight"}
            }
            if missing_files := [file for file in files.values() if not file.exists()]:
                raise InputError(f"line {line_number} names {missing_files[0]}, which does not exist")
            weight = _parse_weight(row["weight"], line_number) if "weight" in row else None
            fractions.append(FractionEntry(line_number, files, weight))
        return fractions


def _resolve_weight(fraction: FractionEntry, dose: Dose) -> float:
    """Validate `dose` and return its weight, which only the dose of a single session may omit."""
    path = fraction.files["moving_dose"]
    if dose.is_warped:
        raise InputError(
            f"{path} is a dose that ctreg warped, so warping it back would return the plan whatever happened. "
            "Give a dose that was recalculated on the deformed CT, or run `ctreg course`, which needs none"
        )
    if dose.units != "GY":
        raise InputError(f"{path} is a relative dose, which cannot be added; export it in Gy")
    if fraction.weight is None and not dose.is_single_session:
        raise InputError(
            f"{path} may be the dose of a whole plan (summation type {dose.summation_type}), so line "
            f"{fraction.line} of the list needs a weight: 1/N for one of N fractions, or 1 if it is one fraction's dose"
        )
    if fraction.weight is not None and fraction.weight > 1 and dose.summation_type.endswith("PLAN"):
        raise InputError(f"{path} is the dose of a whole plan, so its weight is at most 1, not {fraction.weight:g}")
    return fraction.weight or 1.0


def _check_dose_headers(fractions: Sequence[FractionEntry], planned: Dose | None) -> None:
    """Reject doses that are not those of one whole plan. Beam doses are accepted if each CBCT lists the same beams."""
    beams_by_scan = defaultdict[Path | None, set[str]](set)
    beam_dose_paths = {}
    for fraction in fractions:
        path = fraction.files["moving_dose"]
        header = read_dataset(path, defer=True)
        if problem := dose_header.find_dose_problem(header, dose_types=("PHYSICAL", "EFFECTIVE")):
            raise InputError(f"{path} {problem}")
        if dose_header.is_plan_sum(header):
            raise InputError(f"{path} is the sum of several plans; list the dose of the plan that was delivered")
        if dose_header.is_beam_dose(header):
            scan = fraction.files.get("moving")
            beams_by_scan[scan].update(dose_header.get_beam_numbers(header))
            beam_dose_paths[scan] = path
    all_beams = set().union(*beams_by_scan.values())
    for scan, beams in beams_by_scan.items():
        # There is no RT Plan here, so only the planned dose can show that a single beam is the whole plan.
        path = beam_dose_paths[scan]
        dose = read_dose(path).volume.data
        is_whole_plan = planned and dose.max() * MAX_HOT_SPOT_RATIO > planned.volume.data.max()
        if beams != all_beams or (len(beams) < 2 and not is_whole_plan):
            raise InputError(
                f"{path} is the dose of single beams, and the list does not have all beams for its CBCT; "
                "list each beam's dose on its own line, or export the dose of the whole plan"
            )


def _estimate_plan_ratio(dose: Dose, planned: Dose | None) -> float:
    """Return a lower bound on the part of the whole plan that `dose` covers, from the ratio of their maxima."""
    if planned is None:
        return 0.0 if dose.is_single_session else 1.0
    ratio = float(dose.volume.data.max() / planned.volume.data.max())
    return 1.0 if 1 / SAME_FRACTIONATION_RATIO < ratio < SAME_FRACTIONATION_RATIO else ratio / MAX_HOT_SPOT_RATIO


@disable_dicom_validation()
def compute_fraction_weights(fractions: Sequence[FractionEntry], planned: Dose | None) -> list[float]:
    """Read and validate the dose of each fraction, and return its weight.

    Args:
        fractions: the rows of the list.
        planned: the planned dose, if it is known. A dose with a much lower maximum is taken to cover fewer fractions,
            whatever its Dose Summation Type.

    Raises:
        InputError: if the doses differ in units or type, or their weighted sum exceeds one plan.
    """
    weights = []
    delivered_plan_ratio = 0.0
    units_and_types = {(planned.units, planned.dose_type)} if planned else set()
    for fraction in fractions:
        path = fraction.files["moving_dose"]
        dose = read_dose(path)
        weights.append(_resolve_weight(fraction, dose))
        units_and_types.add((dose.units, dose.dose_type))
        if len(units_and_types) > 1:
            raise InputError(f"{path} has other units or another type than the rest")
        delivered_plan_ratio += weights[-1] * _estimate_plan_ratio(dose, planned)
    _check_dose_headers(fractions, planned)
    if delivered_plan_ratio > 1 + WEIGHT_SUM_TOLERANCE:
        hint = "" if planned else " If each dose is one fraction's, give --fixed_dose, which shows that."
        raise InputError(
            f"the weighted doses add up to {delivered_plan_ratio:.2f} times the plan; each is 1/N of N fractions.{hint}"
        )
    return weights
