"""The summary of a course: the status of each fraction, beside the dose sums."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from operator import attrgetter

from pydicom import Dataset

from ctreg.data.scan import Scan
from ctreg.data.structures import Structure
from ctreg.io.dicom.dose import SUMMED_DOSE_DESCRIPTION, create_dose_object
from ctreg.io.dicom.identity import create_identity
from ctreg.io.dicom.redaction import redact_text
from ctreg.io.export.course import CourseExport
from ctreg.quality.verdict import select_worst_status
from ctreg.radiotherapy.course.alerts import ActionLevels
from ctreg.radiotherapy.course.dose_sums import CourseSums
from ctreg.radiotherapy.course.fraction_result import FractionResult
from ctreg.radiotherapy.course.unchecked import list_fraction_reasons
from ctreg.radiotherapy.fraction import STATIC_DOSE_NOTE
from ctreg.radiotherapy.schedule import PROJECTION_WINDOW
from ctreg.results.course import CourseRecord, FractionRow
from ctreg.results.fraction import FractionMetrics
from ctreg.results.provenance import FORMAT_VERSION, Provenance
from ctreg.threads import locked_cached_property

MISSING_CBCT_REASON = "The export has its couch match, but no readable slice of its CBCT."
UNREADABLE_REASON = "It could not be read or registered."

MAX_DAILY_INTERVAL_DAYS = 3
"""If the mean interval between CBCTs is longer, some fractions were probably not imaged."""


def _list_unique_dates(rows: Iterable[FractionRow]) -> list[str]:
    return list(dict.fromkeys(row.date for row in rows))


@dataclass(frozen=True)
class CourseSummary:
    """The evaluation of a course whose fractions are registered and summed.

    Attributes:
        export: the sorted export.
        ct: the planning CT.
        fractions: the imaged fractions in chronological order.
        sums: their dose sums and goal results.
        targets: the structures that the action levels apply to.
        plan_reasons: why no fraction can be checked completely.
        levels: the action levels.
        delivered_count: the number of delivered fractions, if the user stated it.
        provenance: the software and settings of the run.
        anonymous: whether fractions are numbered by days from the first, and identifying text is omitted.
    """

    export: CourseExport
    ct: Scan
    fractions: Sequence[FractionResult]
    sums: CourseSums
    targets: Sequence[Structure]
    plan_reasons: Sequence[str]
    levels: ActionLevels
    delivered_count: int | None
    provenance: Provenance
    anonymous: bool

    def _redact_message(self, message: str) -> str:
        """Remove the patient's name, which a CBCT may spell differently from the planning CT."""
        cbct_headers = [fraction.cbct.header for fraction in self.export.imaged_fractions]
        return redact_text(message, [self.export.ct.header, *cbct_headers])

    def _create_unchecked_row(self, iso_date: str, reason: str) -> FractionRow:
        """Return the row of a fraction of which only the date is known."""
        first_date = min([self.fractions[0].date, *self.export.absent_dates])
        elapsed_days = (date.fromisoformat(iso_date) - date.fromisoformat(first_date)).days
        return FractionRow(
            date=f"day {elapsed_days + 1}" if self.anonymous else iso_date,
            elapsed_days=elapsed_days,
            time="",
            cbct_id=None,
            represented_count=0,
            status="unchecked",
            alerts=[],
            unchecked_reasons=[reason],
            structures=[],
            goals=[],
            metrics=None,
            verdict=None,
            verdict_reasons=[],
            report_url=None,
        )

    def _add_registration(self, row: FractionRow, fraction: FractionResult) -> FractionRow:
        """Return `row` with the verdict, the measurements, the alerts and the unchecked reasons of a registration."""
        record = fraction.record
        if record is None:
            reason = UNREADABLE_REASON if self.anonymous else self._redact_message(fraction.error_message or "")
            return row.replace(verdict="fail", verdict_reasons=[reason])
        row = row.replace(
            verdict=record.verdict,
            verdict_reasons=record.verdict_reasons,
            report_url=f"{fraction.directory_name}/report.html",
        )
        if fraction.metrics is None:
            return row.replace(unchecked_reasons=["Its registration failed."])
        summed = self.sums.fractions[fraction.directory_name]
        target_numbers = {target.number for target in self.targets}
        targets = [structure for structure in summed.structures if structure.roi_number in target_numbers]
        missing_numbers = target_numbers - {target.roi_number for target in targets}
        return row.replace(
            represented_count=summed.represented_count,
            metrics=fraction.metrics,
            structures=summed.structures,
            goals=summed.goals,
            alerts=list(self.levels.list_alerts(fraction.metrics, targets, summed.goals)),
            unchecked_reasons=[
                *self.plan_reasons,
                *(
                    f"{target.name} could not be propagated."
                    for target in self.targets
                    if target.number in missing_numbers
                ),
                *list_fraction_reasons(record, targets, summed.goals, self.levels),
            ],
        )

    def _create_fraction_row(self, fraction: FractionResult) -> FractionRow:
        inputs = fraction.inputs
        row = self._add_registration(self._create_unchecked_row(fraction.date, UNREADABLE_REASON), fraction)
        reasons = list(row.unchecked_reasons)
        if inputs.missing_slice_count:
            reasons.insert(0, f"The export lacks {inputs.missing_slice_count} of its slices.")
        if inputs.is_dose_rejected:
            reasons.append("The dose that was exported for it is not used; see the warning.")
        return row.replace(
            time="" if self.anonymous else inputs.cbct.stamp.date_time.partition(" ")[2],
            cbct_id=inputs.identifier,
            unchecked_reasons=reasons,
            status="attention" if row.alerts else "unchecked" if reasons else "clear",
        )

    @locked_cached_property
    def fraction_rows(self) -> list[FractionRow]:
        """The row of each of `fractions`."""
        return list(map(self._create_fraction_row, self.fractions))

    def _list_warnings(self) -> Iterator[str]:
        rigid_rows = [
            row
            for fraction, row in zip(self.fractions, self.fraction_rows, strict=True)
            if row.metrics and not self.sums.fractions[fraction.directory_name].registration.is_deformable
        ]
        if rigid_rows:
            is_all_rigid = len(rigid_rows) == len(self.sums.fractions)
            dates = "" if is_all_rigid else f" on {', '.join(_list_unique_dates(rigid_rows))}"
            yield (
                "NOT CHECKED: a target's internal motion and volume, the body outline and changed tissue. "
                f"The registration was rigid{dates}."
            )
        if not self.anonymous:
            yield from map(self._redact_message, self.export.warnings)
        elif count := len(self.export.warnings):
            yield f"The export has {count} warnings. They may identify it, and are only in the run's terminal output."

    def _list_sum_assumptions(self, rows: Sequence[FractionRow]) -> Iterator[str]:
        """Yield the assumptions of the sum of the imaged fractions."""

        def format_dates(is_selected: Callable[[FractionMetrics], bool]) -> str:
            return ", ".join(_list_unique_dates(row for row in rows if row.metrics and is_selected(row.metrics)))

        if format_dates(lambda metrics: metrics.dose_source == "held"):
            yield STATIC_DOSE_NOTE
        if dates := format_dates(lambda metrics: metrics.dose_source == "recalculated"):
            yield f"A recalculated dose was used on {dates}."
        if dates := format_dates(lambda metrics: metrics.is_dose_approximation_valid is False):
            yield (
                f"RECALCULATE on the deformed CT of {dates}: the body outline or the water-equivalent depth changed, "
                "so the dose is only approximate."
            )
        if dates := ", ".join(_list_unique_dates(row for row in rows if row.metrics and row.unchecked_reasons)):
            yield f"The sums include days that could not be checked, and take what is unknown as planned: {dates}."
        if dates := ", ".join(row.date for row in rows if not row.metrics):
            yield f"The sums leave out the days without a registration, or with a failed one: {dates}."
        if self.delivered_count is None and rows[-1].elapsed_days > MAX_DAILY_INTERVAL_DAYS * len(rows):
            yield "Each CBCT counts as one fraction. If more were treated, give their number as --delivered."

    @locked_cached_property
    def record(self) -> CourseRecord:
        """The content of metrics.json."""
        absent_rows = [self._create_unchecked_row(day, MISSING_CBCT_REASON) for day in self.export.absent_dates]
        rows = sorted([*self.fraction_rows, *absent_rows], key=attrgetter("elapsed_days"))
        window = min(PROJECTION_WINDOW, len(self.sums.fractions))
        return CourseRecord(
            format_version=FORMAT_VERSION,
            attention_dates=_list_unique_dates(row for row in rows if row.alerts),
            unchecked_dates=_list_unique_dates(row for row in rows if row.unchecked_reasons),
            verdict=select_worst_status([row.verdict for row in rows if row.verdict]),
            planned_fraction_count=self.export.planned_fraction_count,
            delivered_fraction_count=sum(row.represented_count for row in rows),
            identity=create_identity({"planning CT": self.ct}, self.anonymous),
            export_contents=[] if self.anonymous else list(map(self._redact_message, self.export.describe_contents())),
            warnings=list(self._list_warnings()),
            assumptions=[
                *self._list_sum_assumptions(rows),
                f"The remaining fractions are projected from the last {window} imaged.",
            ],
            action_levels=self.levels.get_levels(),
            fractions=rows,
            structures=self.sums.structures,
            goals=self.sums.goals,
            max_dose_gy=self.sums.max_dose_gy,
            max_dose_so_far_gy=self.sums.max_dose_so_far_gy,
            **self.provenance.get_fields(),
        )

    def create_dose_object(self) -> Dataset | None:
        """Create the RT Dose object of the sum of the imaged fractions; None if a registration failed."""
        ct, imaged_dose = self.ct, self.sums.imaged_dose
        if self.record.verdict == "fail" or imaged_dose is None or ct.series is None or ct.dose is None:
            return None
        assumptions = " ".join(self._list_sum_assumptions(self.record.fractions))
        comment = f"Sum of {len(self.fractions)} of {self.export.planned_fraction_count} fractions. {assumptions}"
        return create_dose_object(
            replace(ct.dose, volume=imaged_dose, grid_scaling=0.0),
            ct.series,
            comment.rstrip("."),
            self.fractions[-1].inputs.cbct.stamp,
            [fraction.registration.dicom_reference for fraction in self.sums.fractions.values()],
            SUMMED_DOSE_DESCRIPTION,
        )
