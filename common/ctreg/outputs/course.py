"""The output files of a course, and its summary for the terminal."""

from collections.abc import Iterator, Sequence

from ctreg.io.dicom.objects import write_object
from ctreg.io.tables import write_json
from ctreg.outputs import course_tables as tables
from ctreg.outputs.output import Output
from ctreg.radiotherapy.course.summary import CourseSummary
from ctreg.report.course import render_course_page
from ctreg.report.page import write_page
from ctreg.results.course import CourseRecord, FractionRow

OUTPUTS: tuple[Output[CourseSummary], ...] = (
    Output("accumulated_dose.dcm", CourseSummary.create_dose_object, write_object),
    Output("course.csv", lambda summary: tables.list_structure_rows(summary.record), tables.write_rows),
    Output("days.csv", lambda summary: tables.list_fraction_rows(summary.record), tables.write_rows),
    Output(
        "goals.csv",
        lambda summary: tables.list_goal_rows(summary.record) if summary.record.goals else None,
        tables.write_rows,
    ),
    Output("totals.csv", lambda summary: tables.list_total_rows(summary.record), tables.write_rows),
    Output("histograms.csv", tables.list_dvh_rows, tables.write_rows),
    Output("report.html", lambda summary: render_course_page(summary.record), write_page),
    Output("metrics.json", lambda summary: summary.record.to_json(), write_json),
)


def _describe_statuses(fractions: Sequence[FractionRow]) -> Iterator[str]:
    """Yield the fractions with alerts, then those that could not be checked; or that all are clear."""
    count = len(fractions)
    if alerted := [fraction for fraction in fractions if fraction.alerts]:
        yield f"ATTENTION on {len(alerted)} of {count} days:"
        yield from (f"  {fraction.date}: {' '.join(fraction.alerts)}" for fraction in alerted)
    if unchecked := [fraction for fraction in fractions if fraction.unchecked_reasons]:
        yield f"COULD NOT BE CHECKED on {len(unchecked)} of {count} days:"
        yield from (f"  {fraction.date}: {' '.join(fraction.unchecked_reasons)}" for fraction in unchecked)
    if not alerted and not unchecked:
        yield f"Clear on {count} of {count} days: no action level is exceeded, and no goal is missed."


def describe_course(record: CourseRecord) -> Iterator[str]:
    """Yield the terminal lines of `record`: first the fractions that are not clear, last the registrations' verdict."""
    yield from _describe_statuses(record.fractions)
    yield from record.warnings
    for goal in record.goals:
        if (projected := goal.projected) and projected.status != "met":
            detail = projected.unchecked_reason or f"{projected.value:.1f} {goal.unit}"
            yield f"At the end, {goal.structure_name} {goal.text} would be {projected.status}: {detail}."
    yield f"The sums cover {record.delivered_fraction_count} of {record.planned_fraction_count} fractions."
    yield from record.assumptions
    yield f"Verdict: {record.verdict}, on the registrations and not on the patient."
    for fraction in record.fractions:
        if fraction.verdict in ("warn", "fail"):
            yield f"  {fraction.date}: {fraction.verdict}. {' '.join(fraction.verdict_reasons)}"
