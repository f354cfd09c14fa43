"""The trend charts of a course: its metrics over time, in SVG coordinates."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.ticker import MaxNLocator

from ctreg.results.course import CourseRecord, CourseStructure, FractionRow, FractionStructure
from ctreg.results.fraction import FractionMetrics

PLOT_WIDTH = 300
PLOT_HEIGHT = 130
PLOT_MARGIN = 10
MAX_GOAL_CHART_COUNT = 24
DEFAULT_COLOR = (40, 70, 110)


@dataclass(frozen=True)
class Point:
    """The value of a metric in one fraction.

    Attributes:
        fraction: that fraction.
        value: the best estimate.
        range: the [lowest, highest] value within the registration's uncertainty, if it has one.
    """

    fraction: FractionRow
    value: float
    range: Sequence[float] | None = None


@dataclass(frozen=True)
class Line:
    """One data series of a chart.

    Attributes:
        name: its label in the tooltips.
        color: RGB, from 0 to 255.
        points: in chronological order, without the fractions in which the value is unknown.
    """

    name: str
    color: Sequence[int]
    points: Sequence[Point]


@dataclass(frozen=True)
class Chart:
    """A line chart over time.

    Attributes:
        title: its caption, with the unit.
        lines: its series, none of which is empty.
        limits: the action levels or the goal's limit, which are drawn as dashed lines.
        duration_days: the span of the horizontal axis.
    """

    title: str
    lines: Sequence[Line]
    limits: Sequence[float]
    duration_days: int

    @cached_property
    def ticks(self) -> list[float]:
        """The ticks of the vertical axis, which spans all values, ranges and limits."""
        values = list(self.limits)
        for line in self.lines:
            for point in line.points:
                values += [point.value, *(point.range or ())]
        return MaxNLocator(4).tick_values(min(values) - 0.01, max(values) + 0.01).tolist()  # type: ignore[attr-defined]

    def compute_x(self, fraction: FractionRow) -> float:
        """Return the horizontal SVG coordinate of `fraction`."""
        position = fraction.elapsed_days / self.duration_days if self.duration_days else 0.5
        return round(PLOT_MARGIN + (PLOT_WIDTH - 2 * PLOT_MARGIN) * position, 1)

    def compute_y(self, value: float) -> float:
        """Return the vertical SVG coordinate of `value`."""
        low, *_, high = self.ticks
        return round(PLOT_HEIGHT * (high - value) / (high - low), 1)


type ChartContent = tuple[str, list[Line], list[float]]
"""A chart's title, lines and limits."""


def _list_target_structures(
    record: CourseRecord, target: CourseStructure
) -> Iterator[tuple[FractionRow, FractionStructure]]:
    for fraction in record.fractions:
        for structure in fraction.structures:
            if structure.roi_number == target.roi_number:
                yield fraction, structure


def _create_target_lines(
    record: CourseRecord, get_value: Callable[[FractionStructure], float | None], scale: float = 1
) -> list[Line]:
    """Create a line of `scale` × `get_value` for each target."""
    lines = []
    for target in record.structures:
        if target.is_target:
            values = [
                (fraction, get_value(structure)) for fraction, structure in _list_target_structures(record, target)
            ]
            points = [Point(fraction, scale * value) for fraction, value in values if value is not None]
            lines.append(Line(target.name, target.color, points))
    return lines


def _create_d95_lines(record: CourseRecord) -> list[Line]:
    """Create a line for each target, in percent of its planned D95."""
    lines = []
    for target in record.structures:
        if not target.is_target or target.doses.planned.d95 is None:
            continue
        scale, points = 100 / max(target.doses.planned.d95, 1e-6), []
        for fraction, structure in _list_target_structures(record, target):
            if (dose := structure.dose).d95 is not None:
                range_gy = dose.ranges.d95 if dose.ranges else None
                points.append(Point(fraction, scale * dose.d95, range_gy and [scale * gy for gy in range_gy]))
        lines.append(Line(target.name, target.color, points))
    return lines


def _create_fraction_lines(
    record: CourseRecord, name: str, get_value: Callable[[FractionMetrics], float | None]
) -> list[Line]:
    """Create the single line of a metric that each fraction has once."""
    values = [(fraction, get_value(fraction.metrics)) for fraction in record.fractions if fraction.metrics]
    return [Line(name, DEFAULT_COLOR, [Point(fraction, value) for fraction, value in values if value is not None])]


def _get_setup_error_mm(metrics: FractionMetrics) -> float | None:
    return math.hypot(*metrics.setup_error.shift_lps) if metrics.setup_error else None


def _list_action_level_charts(record: CourseRecord) -> Iterator[ChartContent]:
    def get_limits(option_name: str, is_signed: bool = False) -> list[float]:
        if (level := record.action_levels[option_name]) is None:
            return []
        return [-level, level] if is_signed else [level]

    yield (
        "D95 of the targets (% of the plan's)",
        _create_d95_lines(record),
        [100 - level for level in get_limits("max_d95_percent")],
    )
    yield (
        "Shift of the targets (mm)",
        _create_target_lines(record, lambda target: target.shift_mm),
        get_limits("max_shift_mm"),
    )
    yield (
        "Volume of the targets (% change)",
        _create_target_lines(record, lambda target: target.volume_change, 100),
        get_limits("max_volume_percent", is_signed=True),
    )
    yield (
        "Eroded part of the targets (%)",
        _create_target_lines(record, lambda target: target.eroded_ratio, 100),
        get_limits("max_eroded_percent"),
    )
    yield (
        "Outside the PTV (% more than planned)",
        _create_target_lines(record, lambda target: target.increase_outside_ptv, 100),
        get_limits("max_outside_percent"),
    )
    yield (
        "Set-up error of the skeleton (mm)",
        _create_fraction_lines(record, "skeleton", _get_setup_error_mm),
        get_limits("max_set_up_mm"),
    )
    yield (
        "Body outline (mm outwards)",
        _create_fraction_lines(record, "worst beam", lambda metrics: metrics.outline_change_mm),
        get_limits("max_outline_mm", is_signed=True),
    )
    yield (
        "Water-equivalent depth (mm change)",
        _create_fraction_lines(record, "worst beam", lambda metrics: metrics.depth_change_mm),
        get_limits("max_depth_mm", is_signed=True),
    )
    yield (
        "Changed tissue in high dose (ml)",
        _create_fraction_lines(record, "tissue", lambda metrics: metrics.changed_in_dose_ml),
        get_limits("max_changed_ml"),
    )


def _list_goal_charts(record: CourseRecord) -> Iterator[ChartContent]:
    """Yield the charts of the `MAX_GOAL_CHART_COUNT` goals that the fewest fractions meet, in the goals' order."""
    fractions = [fraction for fraction in record.fractions if fraction.goals]
    met_counts = [
        sum(fraction.goals[index].status == "met" for fraction in fractions) for index in range(len(record.goals))
    ]
    for index in sorted(np.argsort(met_counts, kind="stable")[:MAX_GOAL_CHART_COUNT].tolist()):
        goal = record.goals[index]
        results = [(fraction, fraction.goals[index]) for fraction in fractions]
        points = [
            Point(fraction, result.value, result.range) for fraction, result in results if result.value is not None
        ]
        yield f"{goal.structure_name}: {goal.text}", [Line(goal.unit, DEFAULT_COLOR, points)], [goal.limit]


def create_trend_charts(record: CourseRecord) -> list[Chart]:
    """Create a chart for each action level and goal of `record` that has a value in at least one fraction."""
    duration_days, charts = record.fractions[-1].elapsed_days, []
    for title, lines, limits in (*_list_action_level_charts(record), *_list_goal_charts(record)):
        if nonempty_lines := [line for line in lines if line.points]:
            charts.append(Chart(title, nonempty_lines, limits, duration_days))
    return charts
