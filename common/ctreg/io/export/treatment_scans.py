"""Select the CT series of an export that are treatment scans of the course.

Dates are ISO strings, which compare chronologically. An unknown date is empty.
"""

from collections.abc import Callable, Sequence
from datetime import date
from itertools import groupby, pairwise

from ctreg.errors import InputError
from ctreg.io.dicom import scan_type
from ctreg.io.dicom.index import EntryKind, IndexEntry
from ctreg.io.export.couch_matches import find_couch_matches
from ctreg.io.export.references import ALL_AMBIGUOUS_SCANS, ReferenceResolver, format_entries
from ctreg.io.export.same_day import select_scans_of_date

MAX_BREAK_DAYS = 45
"""Scans after a longer interval may belong to another course."""

MAX_COURSE_DISTANCE_DAYS = 180
"""Scans that are further than this from the course belong to another course."""


def _parse_date_option(value: str | None, option: str) -> str:
    try:
        return date.fromisoformat(value).isoformat() if value else ""
    except ValueError:
        raise InputError(f"{option} must be a date such as 2020-01-17, not {value}") from None


def _count_days(start_date: str, end_date: str) -> int:
    return (date.fromisoformat(end_date) - date.fromisoformat(start_date)).days


class _SeriesFilter:
    """The criteria for a treatment scan. Each `find_*` method returns why a series fails one, or None."""

    def __init__(self, resolver: ReferenceResolver, ct: IndexEntry, plan: IndexEntry | None) -> None:
        self.resolver = resolver
        self.ct = ct
        self.plan = plan
        self.planning_date = ct.stamp.iso_date
        self.since_date = _parse_date_option(resolver.options.since, "--since")
        self.until_date = _parse_date_option(resolver.options.until, "--until")
        self.other_planning_cts = [other for other in resolver.find_other_planning_cts(plan) if other is not ct]
        self._couch_match_cache: dict[IndexEntry, bool] = {}

    def _has_couch_match(self, series: IndexEntry) -> bool:
        if series not in self._couch_match_cache:
            self._couch_match_cache[series] = bool(find_couch_matches(self.resolver, self.ct, series))
        return self._couch_match_cache[series]

    def _is_in_planning_frame(self, series: IndexEntry) -> bool:
        return series.frame_of_reference_uid == self.ct.frame_of_reference_uid

    def is_aligned(self, series: IndexEntry) -> bool:
        """Return whether the treated position of `series` is known."""
        if self.resolver.options.couch_match == "headers":
            return self._is_in_planning_frame(series)
        return self._has_couch_match(series)

    def find_exclusion_reason(self, series: IndexEntry, all_series: Sequence[IndexEntry]) -> str | None:
        """Return why the header, the date or the references of `series` exclude it."""
        header, scan_date = series.header, series.stamp.iso_date
        if scan_date and not self.since_date <= scan_date <= (self.until_date or scan_date):
            return "it lies outside --since and --until"
        if series in self.resolver.confirmed_scans:
            return None
        if series in self.other_planning_cts:
            return "another plan was made on it"
        if scan_type.is_postprocessed(header):
            return "it is an intensity projection, a reformat or a synthetic image"
        has_other_match = any(find_couch_matches(self.resolver, ct, series) for ct in self.other_planning_cts)
        if has_other_match and not self._has_couch_match(series):
            return "it is registered only to the CT of another plan"
        if series.is_cone_beam:
            return None
        has_match, is_in_planning_frame = self._has_couch_match(series), self._is_in_planning_frame(series)
        if not has_match and (scan_date <= self.planning_date if scan_date else is_in_planning_frame):
            return "it is no later than the planning CT, and has no couch match"
        if scan_type.is_diagnostic(header):
            return "its header describes a diagnostic or planning CT"
        if scan_type.is_average(header) and (is_in_planning_frame or not has_match):
            return "it is the average of a 4D CT"
        has_cbcts = any(other.is_cone_beam for other in all_series)
        may_be_in_room_ct = has_match and scan_date > self.planning_date and not has_cbcts
        if scan_type.is_helical(header) and not may_be_in_room_ct:
            return "it is a helical CT"
        return None

    def _get_course_date_range(self, scans: Sequence[IndexEntry]) -> tuple[str, str]:
        """Return the first and last date of the first run of scans, without a long break, after the planning CT."""
        dates = [scan.stamp.iso_date for scan in scans]
        dates = [scan_date for scan_date in dates if scan_date >= self.planning_date] or dates
        break_starts = (start for start, end in pairwise(dates) if _count_days(start, end) > MAX_BREAK_DAYS)
        return dates[0], next(break_starts, dates[-1])

    def _is_near_planning(self, scan_date: str) -> bool:
        """Return whether `scan_date` is within `MAX_COURSE_DISTANCE_DAYS` of the planning CT or of the plan."""
        dates = [entry.stamp.iso_date for entry in (self.ct, self.plan) if entry and entry.stamp.iso_date]
        return any(abs(_count_days(planning_date, scan_date)) <= MAX_COURSE_DISTANCE_DAYS for planning_date in dates)

    def find_other_course_reason(self, series: IndexEntry, scans: Sequence[IndexEntry]) -> str | None:
        """Return why `series` belongs to another course, if the planning date shows which `scans` are this course."""
        first_date, last_date = self._get_course_date_range(scans)
        if series in self.resolver.confirmed_scans or not self._is_near_planning(first_date):
            return None
        scan_date = series.stamp.iso_date
        distance_days = max(_count_days(scan_date, first_date), _count_days(last_date, scan_date))
        if distance_days <= MAX_COURSE_DISTANCE_DAYS:
            return None
        return f"it lies {distance_days} days from the course of {first_date} to {last_date}"

    def _is_like_planning_ct(self, series: IndexEntry) -> bool:
        """Return whether `series` is labeled as a CT, or comes from the scanner of the planning CT."""
        scanner = scan_type.get_scanner(series.header)
        is_same_scanner = bool(scanner) and scanner == scan_type.get_scanner(self.ct.header)
        return is_same_scanner or "CT" in series.label.upper().split()

    def find_ambiguity_reason(self, series: IndexEntry, scans: Sequence[IndexEntry]) -> str | None:
        """Return why it is uncertain whether `series`, one of `scans`, is a fraction."""
        header, scan_date = series.header, series.stamp.iso_date
        if series in self.resolver.confirmed_scans or self.resolver.options.treatment_scans == ALL_AMBIGUOUS_SCANS:
            return None
        if scan_date < self.planning_date and not self.since_date:
            return "it precedes the planning CT"
        _, last_course_date = self._get_course_date_range(scans)
        if scan_date > last_course_date and not (self.until_date and self._is_near_planning(scan_date)):
            return f"it follows a break of over {MAX_BREAK_DAYS} days"
        scanner = scan_type.get_scanner(header)
        cbct_scanners = {scan_type.get_scanner(scan.header) for scan in scans if scan.is_cone_beam}
        if series.is_cone_beam or (scanner and scanner in cbct_scanners):
            return None
        if scan_type.is_helical(header):
            return "it is a helical CT"
        if cbct_scanners and (series.label or scanner):
            return "unlike the other scans, its header does not say that it is a CBCT"
        if self._is_like_planning_ct(series) and not all(map(self._is_like_planning_ct, scans)):
            return "unlike the other scans, it is described as a CT or comes from the planning CT's scanner"
        if scan_date <= self.planning_date:
            return "it is no later than the planning CT"
        # The plan's date is that of its last change, so it may also follow all scans.
        if self.plan and scan_date < self.plan.stamp.iso_date <= scans[-1].stamp.iso_date and not self.since_date:
            return "it precedes the plan"
        return None

    def filter_scans(
        self, scans: Sequence[IndexEntry], find_reason: Callable[[IndexEntry, Sequence[IndexEntry]], str | None]
    ) -> list[IndexEntry]:
        """Return the `scans` for which `find_reason` returns None, and report each other one as excluded."""
        kept_scans = []
        for scan in scans:
            if reason := find_reason(scan, scans):
                self.resolver.report_exclusion(scan, reason)
            else:
                kept_scans.append(scan)
        return kept_scans


def list_absent_dates(
    resolver: ReferenceResolver,
    ct: IndexEntry,
    plan: IndexEntry | None,
    scans: Sequence[IndexEntry],
    orphan_matches: Sequence[IndexEntry],
) -> list[str]:
    """Return the sorted dates of the course that have a couch match, but no treatment scan.

    A registration that precedes both the plan and the first scan is a fusion with a diagnostic scan, and is ignored.

    Args:
        resolver: the options, whose `--since` and `--until` limit the dates.
        ct: the planning CT.
        plan: the RT Plan of the course; None if the export has none.
        scans: the treatment scans, in chronological order.
        orphan_matches: the registrations between `ct` and a series that was not exported.
    """
    since_date = _parse_date_option(resolver.options.since, "--since")
    until_date = _parse_date_option(resolver.options.until, "--until")
    start_date = min(entry.stamp.iso_date for entry in (scans[0], plan) if entry and entry.stamp.iso_date)
    match_dates = {match.stamp.iso_date for match in orphan_matches} - {scan.stamp.iso_date for scan in scans}
    return sorted(
        match_date
        for match_date in match_dates
        if match_date > ct.stamp.iso_date and max(start_date, since_date) <= match_date <= (until_date or match_date)
    )


def select_treatment_scans(resolver: ReferenceResolver, ct: IndexEntry, plan: IndexEntry | None) -> list[IndexEntry]:
    """Select one series for each imaged fraction, in chronological order.

    Args:
        resolver: the entries of the export, and the options. It receives a remark for each excluded series.
        ct: the planning CT.
        plan: the RT Plan of the course; None if the export has none.

    Raises:
        InputError: if there is no treatment scan, or a series has no date or is ambiguous.
    """
    series_filter = _SeriesFilter(resolver, ct, plan)
    scans = [series for series in resolver.get_entries(EntryKind.SERIES) if series is not ct]
    scans = series_filter.filter_scans(scans, series_filter.find_exclusion_reason)
    if undated_scans := [scan for scan in scans if not scan.stamp.iso_date]:
        raise InputError(
            f"a series has no valid date to order it in the course; see --leave_out: {format_entries(undated_scans)}"
        )
    scans = series_filter.filter_scans(scans, series_filter.find_other_course_reason)
    if not scans:
        sentences = [f"the export contains no CBCT beside the planning CT, {ct}.", *resolver.remarks]
        if resolver.remarks:
            sentences.append("Name a treatment scan among these with --treatment_scans.")
        raise InputError(" ".join(sentences))
    ambiguities = [
        f"{scan}: {reason}" for scan in scans if (reason := series_filter.find_ambiguity_reason(scan, scans))
    ]
    if ambiguities:
        raise InputError(
            "these series may not be fractions of this course; exclude them with --leave_out, --since or --until, "
            f"or confirm them with --treatment_scans and their marks or '{ALL_AMBIGUOUS_SCANS}': "
            + "; ".join(ambiguities)
        )
    selected_scans = [
        scan
        for _, scans_of_date in groupby(scans, lambda scan: scan.stamp.iso_date)
        for scan in select_scans_of_date(resolver, list(scans_of_date), series_filter.is_aligned)
    ]
    delay_days = _count_days(ct.stamp.iso_date, selected_scans[0].stamp.iso_date) if ct.stamp.iso_date else 0
    if delay_days > MAX_COURSE_DISTANCE_DAYS:
        resolver.add_warnings(
            f"The first scan is {delay_days} days after the planning CT; check that it belongs to this course."
        )
    assumed_scans = [scan for scan in selected_scans if not scan.is_cone_beam and scan not in resolver.confirmed_scans]
    if assumed_scans:
        resolver.remarks.append(f"Counted as fractions, although no header says CBCT: {format_entries(assumed_scans)}.")
    return selected_scans
