"""The overview pages of a course and of a dose accumulation."""

from ctreg.report.page import render_template, with_distinct_colors
from ctreg.report.trends import create_trend_charts
from ctreg.results.accumulation import AccumulationRecord
from ctreg.results.course import CourseRecord


def render_course_page(record: CourseRecord) -> str:
    """Render the report.html of the course `record`."""
    record = record.replace(structures=with_distinct_colors(record.structures))
    return render_template("course.html", record=record, trends=create_trend_charts(record))


def render_accumulation_page(record: AccumulationRecord) -> str:
    """Render the report.html of the accumulation `record`."""
    record = record.replace(structures=with_distinct_colors(record.structures))
    return render_template("accumulation.html", record=record)
