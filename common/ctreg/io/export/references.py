"""Select the objects of an export by name, and resolve the references between them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ctreg.data.attributes import get_referenced_uids, get_text
from ctreg.errors import InputError
from ctreg.io.dicom.index import EntryKind, IndexEntry
from ctreg.io.dicom.structures import get_referenced_series_uids
from ctreg.io.export.options import ExportOptions

ALL_AMBIGUOUS_SCANS = "all"
"""The value of `--treatment_scans` that confirms every ambiguous series."""


def format_entries(entries: Iterable[IndexEntry]) -> str:
    """Format `entries` as a list for a message."""
    return "; ".join(map(str, entries))


def select_unique(entries: Sequence[IndexEntry], description: str, option: str, name: str | None = None) -> IndexEntry:
    """Return the only entry, or the only one that matches `name`.

    Args:
        entries: the candidates.
        description: what is selected, such as "dose of the plan", for the error message.
        option: the option that resolves an ambiguity, for the error message.
        name: a name for `IndexEntry.matches_name`; None accepts every entry.

    Raises:
        InputError: unless exactly one entry matches.
    """
    matches = [entry for entry in entries if name is None or entry.matches_name(name)]
    if len(matches) == 1:
        return matches[0]
    if not entries:
        raise InputError(f"the export contains no {description}")
    subject = f"{description} named {name!r}" if name else description
    raise InputError(
        f"the export contains {len(matches)} candidates for the {subject}; select one with {option}: "
        + format_entries(entries)
    )


def _describe_patient(entries: Sequence[IndexEntry], patient_id: str) -> str:
    """Return `patient_id` with the date range of the patient's objects among the chronological `entries`."""
    dates = [entry.stamp.iso_date or "no date" for entry in entries if entry.patient_id == patient_id]
    return f"{patient_id} ({dates[0]} to {dates[-1]})"


def _filter_by_patient(entries: Sequence[IndexEntry], patient_id: str | None) -> list[IndexEntry]:
    """Return the entries of one patient, and those without a patient ID, which only their references assign."""
    ids_by_folded_id = {entry.patient_id.casefold(): entry.patient_id for entry in entries if entry.patient_id}
    if patient_id and patient_id.casefold() in ids_by_folded_id:
        return [entry for entry in entries if entry.patient_id.casefold() in (patient_id.casefold(), "")]
    if not patient_id and len(ids_by_folded_id) <= 1:
        return list(entries)
    listing = "; ".join(_describe_patient(entries, candidate_id) for candidate_id in ids_by_folded_id.values())
    raise InputError(f"the export contains these patients; select one with --patient: {listing}")


def _find_named_entries(entries: Sequence[IndexEntry], names: str | None, option: str) -> set[IndexEntry]:
    """Return the entries in the comma-separated list `names`. A single label may itself contain commas."""
    if named_entries := {entry for entry in entries if entry.matches_name(names or "")}:
        return named_entries
    for name in filter(str.strip, (names or "").split(",")):
        if not (matches := {entry for entry in entries if entry.matches_name(name)}):
            raise InputError(f"{option}: nothing in the export is named {name.strip()!r}")
        named_entries |= matches
    return named_entries


@dataclass
class ReferenceResolver:
    """Resolves the references between one patient's objects, and collects the remarks on their selection.

    Where de-identification broke a reference, the frame of reference is used instead.

    Attributes:
        options: the options that resolve ambiguities.
        all_entries: the patient's objects, in chronological order.
        entries: `all_entries` without those that `--leave_out` names.
        confirmed_scans: the series that `--treatment_scans` names.
        remarks: sentences for the user on what was excluded or assumed.
        warnings: those of `remarks` that may invalidate the results.
    """

    options: ExportOptions
    all_entries: Sequence[IndexEntry]
    entries: Sequence[IndexEntry]
    confirmed_scans: set[IndexEntry]
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_entries(cls, entries: Sequence[IndexEntry], options: ExportOptions) -> ReferenceResolver:
        """Create a resolver for those of the chronological `entries` that `options` select.

        Raises:
            InputError: if the patient is ambiguous, or an option names an object that does not exist.
        """
        entries = _filter_by_patient(entries, options.patient)
        excluded_entries = _find_named_entries(entries, options.leave_out, "--leave_out")
        scan_names = None if options.treatment_scans == ALL_AMBIGUOUS_SCANS else options.treatment_scans
        all_series = [entry for entry in entries if entry.kind == EntryKind.SERIES]
        confirmed_scans = _find_named_entries(all_series, scan_names, "--treatment_scans")
        return cls(options, entries, [entry for entry in entries if entry not in excluded_entries], confirmed_scans)

    @property
    def all_series(self) -> list[IndexEntry]:
        """The patient's series, including those that ctreg wrote and those that `--leave_out` names."""
        return [entry for entry in self.all_entries if entry.kind == EntryKind.SERIES]

    def add_warnings(self, *sentences: str) -> None:
        """Add `sentences` to both `remarks` and `warnings`."""
        self.remarks += sentences
        self.warnings += sentences

    def report_exclusion(self, series: IndexEntry, reason: str) -> None:
        """Add a remark that `series` is not counted as a fraction, with the `reason`."""
        self.remarks.append(f"Left out {series}: {reason}.")

    def get_entries(self, kind: EntryKind) -> list[IndexEntry]:
        """Return the entries of one `kind`, without those that ctreg wrote."""
        return [entry for entry in self.entries if entry.kind == kind and not entry.is_from_ctreg]

    def find_parent(self, entry: IndexEntry) -> IndexEntry | None:
        """Return the plan that the dose `entry` references, or the structure set that the plan `entry` references."""
        keyword = "ReferencedRTPlanSequence" if entry.kind == EntryKind.DOSE else "ReferencedStructureSetSequence"
        uids = get_referenced_uids(entry.header, keyword)
        return next((other for other in self.entries if other.kind != EntryKind.SERIES and other.uid in uids), None)

    def find_series(self, entry: IndexEntry) -> list[IndexEntry]:
        """Return the series that the dose, plan or structure set `entry` may belong to."""
        candidates = [other for other in self.entries if other.kind == EntryKind.SERIES]
        frame_uid = entry.frame_of_reference_uid
        series_in_frame = [series for series in candidates if frame_uid in ("", series.frame_of_reference_uid)]
        if entry.kind == EntryKind.STRUCTURE_SET:
            if entry.is_from_ctreg:  # Its label ends with the stamp of its CBCT; its deformed CT may not be exported.
                matches = [
                    series
                    for series in candidates
                    if entry.label.endswith(f"{series.stamp.date}_{series.stamp.short_hash}")
                ]
                return matches if len(matches) < 2 else [series for series in matches if series in series_in_frame]
            if uids := get_referenced_series_uids(entry.header):
                return [series for series in candidates if uids & {series.uid, *series.instance_uids}]
        elif parent := self.find_parent(entry):
            parent_series = self.find_series(parent)
            # A recalculation may still reference the original plan. A dose that was only resampled is not one.
            is_recalculation = (
                entry.kind == EntryKind.DOSE
                and get_text(entry.header, "SpatialTransformOfDose") in ("", "NONE")
                and bool(parent_series)
                and set(parent_series).isdisjoint(series_in_frame)
            )
            return series_in_frame if is_recalculation else parent_series
        return series_in_frame

    def _find_source_scan(self, series: IndexEntry) -> IndexEntry | None:
        """Return `series` or, for a deformed CT from ctreg, its CBCT: by short hash and frame, then date and time."""
        if not series.is_from_ctreg:
            return series
        matches = [
            scan
            for scan in self.all_series
            if not scan.is_from_ctreg
            and series.label.endswith(scan.stamp.short_hash)
            and scan.frame_of_reference_uid == series.frame_of_reference_uid
        ]
        if len(matches) > 1:
            matches = [scan for scan in matches if scan.stamp.date_time == series.stamp.date_time]
        return matches[0] if len(matches) == 1 else None

    def is_based_on(self, entry: IndexEntry, scan: IndexEntry) -> bool:
        """Return whether `entry` was created on `scan`, or on ctreg's deformed CT of `scan`."""
        return {self._find_source_scan(series) for series in self.find_series(entry)} == {scan}

    def is_recalculation(self, entry: IndexEntry) -> bool:
        """Return whether the plan or structure set `entry` was created on a treatment scan or a deformed CT."""
        candidates = self.find_series(entry)
        return bool(candidates) and all(
            series.is_from_ctreg or series.is_cone_beam or series in self.confirmed_scans for series in candidates
        )

    def find_other_planning_cts(self, plan: IndexEntry | None) -> list[IndexEntry]:
        """Return the series on which the plans other than `plan` were created."""
        other_plans = [
            other
            for other in self.get_entries(EntryKind.PLAN)
            if other is not plan and not self.is_recalculation(other)
        ]
        return [candidates[0] for candidates in map(self.find_series, other_plans) if len(candidates) == 1]
