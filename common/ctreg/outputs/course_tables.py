"""The CSV files of a course. Each row is a dictionary from column name to value."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from ctreg.io.tables import write_table
from ctreg.radiotherapy.course.summary import CourseSummary
from ctreg.radiotherapy.structure_dose import STATISTICS
from ctreg.results.course import CourseRecord, GoalResult
from ctreg.results.dose import DoseStatistics

type TableRow = dict[str, object]

DECIMAL_COUNT = 4


def _create_range_columns(name: str, value: float | None, bounds: Sequence[float] | None, suffix: str = "") -> TableRow:
    low, high = bounds or (None, None)
    return {f"{name}{suffix}": value, f"{name}_low{suffix}": low, f"{name}_high{suffix}": high}


def _create_dose_columns(dose: DoseStatistics) -> TableRow:
    columns: TableRow = {}
    for name in STATISTICS:
        bounds = getattr(dose.ranges, name) if dose.ranges else None
        columns |= _create_range_columns(name, getattr(dose, name), bounds, "_gy")
    return columns


def _create_lps_columns(name: str, values: Sequence[float] | None, unit: str) -> TableRow:
    return {f"{name}_{axis}_{unit}": values[index] if values else None for index, axis in enumerate("lps")}


def list_structure_rows(record: CourseRecord) -> Iterator[TableRow]:
    """Yield the rows of course.csv from `record`: one for each fraction and structure."""
    for fraction in record.fractions:
        for structure in fraction.structures:
            change, outside_ptv = structure.volume_change, structure.ratio_outside_ptv
            yield {
                "date": fraction.date,
                "structure": structure.name,
                "volume_ml": None if change is None else structure.volume_ml * (1 + change),
                "shift_mm": structure.shift_mm,
                **_create_dose_columns(structure.dose),
                "volume_change": change,
                **_create_lps_columns("shift", structure.shift_lps, "mm"),
                "outside_ptv": outside_ptv and outside_ptv.after,
                "uncertainty_mm": structure.uncertainty_mm and structure.uncertainty_mm.mean,
                "outside_view": structure.ratio_outside_fov,
                "cbct": fraction.cbct_id,
                "verdict": fraction.verdict,
                "eroded": structure.eroded_ratio,
                "status": fraction.status,
            }


def list_fraction_rows(record: CourseRecord) -> Iterator[TableRow]:
    """Yield the rows of days.csv from `record`: one for each fraction."""
    for fraction in record.fractions:
        metrics = fraction.metrics
        setup_error = metrics.setup_error if metrics else None
        yield {
            "date": fraction.date,
            "time": fraction.time,
            "cbct": fraction.cbct_id,
            "stands_for": fraction.represented_count,
            "verdict": fraction.verdict,
            "couch_match": metrics and metrics.couch_match,
            "dose": metrics and metrics.dose_source,
            "dose_holds": metrics and metrics.is_dose_approximation_valid,
            "outline_change_mm": metrics and metrics.outline_change_mm,
            "depth_change_mm": metrics and metrics.depth_change_mm,
            "changed_ml": metrics and metrics.changed_ml,
            "changed_in_dose_ml": metrics and metrics.changed_in_dose_ml,
            **_create_lps_columns("set_up", setup_error.shift_lps if setup_error else None, "mm"),
            **_create_lps_columns("set_up", setup_error.angles_deg if setup_error else None, "deg"),
            "attention": " ".join(fraction.alerts),
            "status": fraction.status,
            "unchecked": " ".join(fraction.unchecked_reasons),
        }


def list_goal_rows(record: CourseRecord) -> Iterator[TableRow]:
    """Yield the rows of goals.csv from `record`: each goal on the plan, in each fraction and at the projected end."""
    for index, goal in enumerate(record.goals):
        results: list[tuple[str, GoalResult]] = [("planned", goal.planned)]
        results += [(fraction.date, fraction.goals[index]) for fraction in record.fractions if fraction.goals]
        if goal.projected:
            results.append(("projected", goal.projected))
        for label, result in results:
            yield {
                "when": label,
                "structure": goal.structure_name,
                "goal": goal.text,
                "unit": goal.unit,
                **_create_range_columns("value", result.value, result.range),
                "status": result.status,
                "reason": result.unchecked_reason,
            }


def list_total_rows(record: CourseRecord) -> Iterator[TableRow]:
    """Yield the rows of totals.csv from `record`: each structure on the plan and in each sum."""
    for structure in record.structures:
        for dose_name, dose in structure.doses.get_fields().items():
            yield {"structure": structure.name, "dose": dose_name, **_create_dose_columns(dose)}


def _list_dvh_points(structure_name: str, dose_name: str, dose: DoseStatistics, max_gy: float) -> Iterator[TableRow]:
    dvh = dose.dvh or []
    for dose_gy, volume_ratio in zip(np.linspace(0, max_gy, len(dvh)).tolist(), dvh, strict=True):
        yield {"structure": structure_name, "dose": dose_name, "gy": dose_gy, "share": volume_ratio}


def list_dvh_rows(summary: CourseSummary) -> Iterator[TableRow]:
    """Yield the rows of histograms.csv from `summary`: the known DVHs of the plan, the sums and each fraction."""
    record = summary.record
    for course_structure in record.structures:
        for dose_name, dose in course_structure.doses.get_fields().items():
            max_gy = record.max_dose_gy if dose_name in ("planned", "projected") else record.max_dose_so_far_gy
            yield from _list_dvh_points(course_structure.name, dose_name, dose, max_gy)
    for fraction, row in zip(summary.fractions, summary.fraction_rows, strict=True):
        if fraction.record is None:
            continue
        known_numbers = {structure.roi_number for structure in row.structures if structure.dose.mean is not None}
        for structure in fraction.record.structures:
            if structure.side == "fixed" and structure.roi_number in known_numbers:
                fraction_dose, max_gy = structure.doses["fixed"].after, fraction.record.doses["fixed"].max_dose
                assert fraction_dose is not None
                yield from _list_dvh_points(structure.name, f"{row.date} {row.cbct_id}", fraction_dose, max_gy)


def _round_cells(row: TableRow) -> list[object]:
    return [round(value, DECIMAL_COUNT) if isinstance(value, float) else value for value in row.values()]


def write_rows(path: Path, rows: Iterator[TableRow]) -> None:
    """Stream `rows` into the CSV file `path`. The first row defines the header; without rows, the file is empty."""
    if (first_row := next(rows, None)) is None:
        write_table(path, [], [])
    else:
        write_table(path, list(first_row), map(_round_cells, chain([first_row], rows)))
