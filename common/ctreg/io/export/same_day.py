"""Reduce the series of one date, such as 4D phases, reconstructions and repeated scans, to its fractions."""

from collections.abc import Callable, Sequence

from ctreg.errors import InputError
from ctreg.io.dicom import scan_type
from ctreg.io.dicom.index import IndexEntry
from ctreg.io.export.references import ReferenceResolver, format_entries

SAME_ACQUISITION_SECONDS = 60
MAX_FRACTIONS_PER_DAY = 3

type ScanPredicate = Callable[[IndexEntry], bool]


def _keep_scans(
    resolver: ReferenceResolver, scans: Sequence[IndexEntry], kept_scans: Sequence[IndexEntry], reason: str
) -> list[IndexEntry]:
    """Return `kept_scans`, and report each other one of `scans` as excluded for `reason`."""
    for scan in scans:
        if scan not in kept_scans:
            resolver.report_exclusion(scan, reason)
    return list(kept_scans)


def _get_phases(scans: Sequence[IndexEntry]) -> dict[IndexEntry, float]:
    """Return the phase of each series of a 4D scan. A number common to all is not a phase, as in "Phase 1 boost"."""
    phases = {scan: phase for scan in scans if (phase := scan_type.get_phase(scan.header)) is not None}
    return phases if len(set(phases.values())) > 1 else {}


def _select_series_type(
    resolver: ReferenceResolver, scans: Sequence[IndexEntry], is_aligned: ScanPredicate
) -> list[IndexEntry]:
    """Keep one type of series: original, derived or 4D phase. The first type with a couch match is preferred."""
    phase_scans = list(_get_phases(scans))
    if phase_scans and resolver.options.phase is not None:
        return _keep_scans(resolver, scans, phase_scans, "--phase selects a phase of the 4D scan of that day")
    static_scans = [scan for scan in scans if scan not in phase_scans]
    non_averages = [scan for scan in static_scans if not scan_type.is_average(scan.header)]
    # If every series is DERIVED, as after resampling by a planning system, that type distinguishes nothing.
    original_scans = [scan for scan in non_averages if not scan_type.is_derived(scan.header)] or non_averages
    derived_scans = [scan for scan in static_scans if scan not in original_scans]
    groups = [group for group in (original_scans, derived_scans, phase_scans) if group]
    kept_scans = next((group for group in groups if any(map(is_aligned, group))), groups[0])
    reason = "a day's 4D phases, averages and derived series are not additional fractions"
    return _keep_scans(resolver, scans, kept_scans, reason)


def _select_phase(
    resolver: ReferenceResolver, scans: Sequence[IndexEntry], is_aligned: ScanPredicate
) -> list[IndexEntry]:
    """Keep the phase that `--phase` names or, without that option, the only one with a couch match."""
    if not (phases := _get_phases(scans)):
        return list(scans)
    if resolver.options.phase is None:
        candidates = {phase for scan, phase in phases.items() if is_aligned(scan)}
    else:
        candidates = {resolver.options.phase} & set(phases.values())
    if len(candidates) != 1:
        values = ", ".join(f"{phase:g}" for phase in sorted(set(phases.values())))
        raise InputError(
            f"the phases of a 4D scan are one fraction; select one with --phase ({values}), or use --leave_out: "
            + format_entries(phases)
        )
    (selected_phase,) = candidates
    kept_scans = [scan for scan in scans if scan not in phases or phases[scan] == selected_phase]
    reason = f"it is another phase of the 4D scan whose phase {selected_phase:g} is used"
    return _keep_scans(resolver, scans, kept_scans, reason)


def _is_same_acquisition(earlier: IndexEntry, later: IndexEntry) -> bool:
    start, end = earlier.stamp.seconds_since_midnight, later.stamp.seconds_since_midnight
    return start is not None and end is not None and end - start <= SAME_ACQUISITION_SECONDS


def _group_by_acquisition(scans: Sequence[IndexEntry]) -> list[list[IndexEntry]]:
    """Group the chronological `scans` that were acquired within `SAME_ACQUISITION_SECONDS` of the preceding one."""
    groups: list[list[IndexEntry]] = []
    for scan in scans:
        if not groups or not _is_same_acquisition(groups[-1][-1], scan):
            groups.append([])
        groups[-1].append(scan)
    return groups


def _select_reconstruction(
    resolver: ReferenceResolver, scans: Sequence[IndexEntry], is_aligned: ScanPredicate
) -> IndexEntry:
    """Return the only one of the `scans` of one acquisition, or else the only one with a couch match."""
    if len(scans) == 1:
        return scans[0]
    aligned_scans = list(filter(is_aligned, scans))
    if len(aligned_scans) != 1:
        raise InputError(
            "these series have the same time, so they are one acquisition, regardless of --same_day; "
            f"use --leave_out, or name the fractions with --treatment_scans: {format_entries(scans)}"
        )
    return _keep_scans(resolver, scans, aligned_scans, f"it is another reconstruction of {aligned_scans[0]}")[0]


def _apply_same_day_option(resolver: ReferenceResolver, scans: list[IndexEntry]) -> list[IndexEntry]:
    """Keep the first, the last or each of the separate acquisitions `scans`."""
    rule, listing = resolver.options.same_day, format_entries(scans)
    if len(scans) > 1 and rule is None:
        raise InputError(
            f"a day has several CBCTs; select with --same_day first, last or each, or use --leave_out: {listing}"
        )
    if rule == "each":
        if len(scans) > MAX_FRACTIONS_PER_DAY:
            raise InputError(
                f"--same_day each would count {len(scans)} fractions on one day, above the limit of "
                f"{MAX_FRACTIONS_PER_DAY}; if they are the phases of a 4D scan, use --leave_out: {listing}"
            )
        return scans
    if len({scan.stamp.date_time for scan in scans}) < len(scans):
        raise InputError(f"the times of a day's CBCTs do not determine their order; use --leave_out: {listing}")
    return _keep_scans(resolver, scans, [scans[-1] if rule == "last" else scans[0]], f"--same_day is {rule}")


def select_scans_of_date(
    resolver: ReferenceResolver, scans: Sequence[IndexEntry], is_aligned: ScanPredicate
) -> list[IndexEntry]:
    """Select the series of one date that count as fractions.

    Args:
        resolver: the options. It receives a remark for each excluded series.
        scans: the treatment scans of one date, in chronological order.
        is_aligned: returns whether the treated position of a scan is known.

    Raises:
        InputError: if neither the options nor the couch matches determine the fractions.
    """
    if len(scans) == 1:
        return list(scans)
    if confirmed_scans := [scan for scan in scans if scan in resolver.confirmed_scans]:
        scans = _keep_scans(resolver, scans, confirmed_scans, "--treatment_scans names another series of that day")
        scans = _select_phase(resolver, scans, is_aligned)
    else:
        scans = _select_phase(resolver, _select_series_type(resolver, scans, is_aligned), is_aligned)
        scans = [_select_reconstruction(resolver, group, is_aligned) for group in _group_by_acquisition(scans)]
    return _apply_same_day_option(resolver, scans)
