"""Resolve a planning system's export into one plan and its imaged fractions, by references and dates."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom.uid import RTIonPlanStorage

from ctreg.data.attributes import get_text
from ctreg.data.plan import Plan
from ctreg.errors import InputError
from ctreg.io.dicom.completeness import count_missing_slices
from ctreg.io.dicom.dose_header import get_group_numbers
from ctreg.io.dicom.index import EntryKind, IndexEntry, read_dicom_index
from ctreg.io.dicom.objects import disable_dicom_validation
from ctreg.io.dicom.plan import parse_plan
from ctreg.io.export.couch_matches import find_orphan_matches, select_couch_match
from ctreg.io.export.doses import UnsuitableDoseError, select_plan_doses, select_recalculated_doses
from ctreg.io.export.options import ExportOptions
from ctreg.io.export.references import ReferenceResolver, format_entries, select_unique
from ctreg.io.export.treatment_scans import list_absent_dates, select_treatment_scans


@dataclass(frozen=True)
class FractionInputs:
    """The objects of one imaged fraction.

    Attributes:
        cbct: the treatment scan.
        couch_transform: the treated couch match, as a 4×4 matrix from points of the planning CT to points of `cbct`.
        registration: the Spatial Registration that contains `couch_transform`.
        structures: the structure set that was drawn on `cbct`.
        doses: the dose that was recalculated for the fraction, or the doses of its beams.
        dose_fraction_count: the number of fractions that `doses` cover, if their plan states it.
        missing_slice_count: slices that a registration, a structure set or the headers list but the export lacks.
        is_dose_rejected: whether the export contains a dose for the fraction that cannot be used.
    """

    cbct: IndexEntry
    couch_transform: np.ndarray | None
    registration: IndexEntry | None
    structures: IndexEntry | None
    doses: Sequence[IndexEntry]
    dose_fraction_count: int | None
    missing_slice_count: int = 0
    is_dose_rejected: bool = False

    @property
    def identifier(self) -> str:
        """The CBCT's four-digit short hash, which is longer only if it collides with that of another series."""
        return self.cbct.identifier

    @property
    def dose(self) -> IndexEntry | None:
        """The first of `doses`; None if the fraction has no recalculated dose."""
        return self.doses[0] if self.doses else None

    @property
    def files(self) -> list[Path]:
        """The files of all objects of the fraction."""
        entries = (self.cbct, self.registration, self.structures, *self.doses)
        return [path for entry in entries if entry for path in entry.paths.values()]

    def __str__(self) -> str:
        match = self.registration or ("NO couch match" if self.couch_transform is None else "the headers' match")
        return ", ".join(map(str, filter(None, (self.cbct, match, self.structures, *self.doses))))


@dataclass(frozen=True)
class CourseExport:
    """The objects of one treatment course.

    Attributes:
        ct: the planning CT.
        structures: the structure set of the plan.
        doses: the dose of the plan, or the doses of its beams.
        plan: the parsed plan; empty if the export contains none.
        planned_fraction_count: the number of fractions of the course.
        imaged_fractions: the fractions with a treatment scan, in chronological order.
        remarks: sentences on what was excluded or assumed.
        dose_fraction_count: the number of fractions that `doses` cover, if `--dose_fractions` states it.
        warnings: those of `remarks` that may invalidate the results.
        absent_dates: the ISO dates that have a couch match, but no CBCT.
    """

    ct: IndexEntry
    structures: IndexEntry
    doses: Sequence[IndexEntry]
    plan: Plan
    planned_fraction_count: int
    imaged_fractions: Sequence[FractionInputs]
    remarks: Sequence[str]
    dose_fraction_count: int | None = None
    warnings: Sequence[str] = ()
    absent_dates: Sequence[str] = ()

    @property
    def planning_files(self) -> list[Path]:
        """The files of the planning CT, its structure set and its doses."""
        return [path for entry in (self.ct, self.structures, *self.doses) for path in entry.paths.values()]

    def describe_contents(self) -> list[str]:
        """Return one line for the planning objects, one per imaged fraction, and then the remarks."""
        planning_objects = ", ".join(map(str, (self.ct, self.structures, *self.doses)))
        return [
            f"Planned in {self.planned_fraction_count} fractions: {planning_objects}.",
            *(f"Imaged fraction {number}: {inputs}." for number, inputs in enumerate(self.imaged_fractions, start=1)),
            *self.remarks,
        ]


def _select_plan(resolver: ReferenceResolver) -> IndexEntry | None:
    """Return the plan of the course; None if the export has no plan and `--plan` names none."""
    plans, name = resolver.get_entries(EntryKind.PLAN), resolver.options.plan
    if not plans and not name:
        return None
    if not name:
        plans = [plan for plan in plans if not resolver.is_recalculation(plan)] or plans
    plan = select_unique(plans, "plan", "--plan, and for a boost --since and --until", name)
    if plan.header.SOPClassUID == RTIonPlanStorage:
        raise InputError(f"{plan} is a plan for ions, whose dose distribution changes with the anatomy")
    return plan


def _select_structure_set(resolver: ReferenceResolver, plan_entry: IndexEntry | None) -> IndexEntry:
    name = resolver.options.structures
    if plan_entry and not name and (referenced := resolver.find_parent(plan_entry)):
        return referenced
    candidates = resolver.get_entries(EntryKind.STRUCTURE_SET)
    if not name:
        frame_uid = plan_entry.frame_of_reference_uid if plan_entry else ""
        candidates = [
            entry
            for entry in candidates
            if not resolver.is_recalculation(entry) and frame_uid in ("", entry.frame_of_reference_uid)
        ]
    return select_unique(candidates, "structure set of the plan", "--structures", name)


def _select_planning_ct(resolver: ReferenceResolver, structure_set: IndexEntry) -> IndexEntry:
    candidates = [series for series in resolver.find_series(structure_set) if not series.is_from_ctreg]
    candidates = [series for series in candidates if not series.is_cone_beam] or candidates
    return select_unique(candidates, f"planning CT for {structure_set}", "--leave_out")


def _get_fraction_count(resolver: ReferenceResolver, plan_entry: IndexEntry | None, plan: Plan) -> int:
    """Return `--planned_fractions`, or else the fraction count of the plan's only group."""
    group_counts = " and ".join(str(group.fraction_count or "unstated") for group in plan.groups)
    fraction_count = resolver.options.planned_fractions or plan.fraction_count
    if not fraction_count:
        if len(plan.groups) > 1:
            raise InputError(
                f"{plan_entry} has groups of {group_counts} fractions, as with a boost. Export "
                "each group's dose, and select one with --dose, --planned_fractions, --since and --until"
            )
        raise InputError(f"{plan_entry or 'the export'} states no number of fractions; give --planned_fractions")
    if plan.group_fraction_counts and fraction_count != plan.fraction_count:
        resolver.remarks.append(
            f"The plan has {group_counts} fractions; by --planned_fractions, "
            f"the dose is divided into {fraction_count} equal fractions."
        )
    return fraction_count


def _create_fraction_inputs(
    resolver: ReferenceResolver,
    ct: IndexEntry,
    cbct: IndexEntry,
    plan_entry: IndexEntry | None,
    plan: Plan,
    fraction_count: int,
) -> FractionInputs:
    structure_sets = [
        entry for entry in resolver.get_entries(EntryKind.STRUCTURE_SET) if resolver.find_series(entry) == [cbct]
    ]
    structure_set = select_unique(structure_sets, f"structure set on {cbct}", "--leave_out") if structure_sets else None
    try:
        doses, dose_fraction_count = select_recalculated_doses(resolver, plan_entry, plan, cbct, fraction_count)
        is_dose_rejected = False
    except UnsuitableDoseError as error:
        resolver.add_warnings(f"The planned dose is used instead of the dose recalculated on {cbct}: {error}.")
        doses, dose_fraction_count = [], None
        is_dose_rejected = True
    couch_transform, registration = select_couch_match(resolver, ct, cbct)
    return FractionInputs(
        cbct=cbct,
        couch_transform=couch_transform,
        registration=registration,
        structures=structure_set,
        doses=doses,
        dose_fraction_count=dose_fraction_count,
        missing_slice_count=count_missing_slices(cbct, resolver.all_entries),
        is_dose_rejected=is_dose_rejected,
    )


def _report_unused_entries(resolver: ReferenceResolver, used_entries: Collection[IndexEntry | None]) -> None:
    """Add a remark on the unused plans, doses and registrations. The plan of a recalculated dose counts as used."""
    candidates = [
        *(plan for plan in resolver.get_entries(EntryKind.PLAN) if not resolver.is_recalculation(plan)),
        *resolver.get_entries(EntryKind.DOSE),
        *resolver.get_entries(EntryKind.REGISTRATION),
    ]
    if unused_entries := [entry for entry in candidates if entry not in used_entries]:
        resolver.remarks.append(f"Not used: {format_entries(unused_entries)}.")


def _resolve_course(resolver: ReferenceResolver) -> CourseExport:
    plan_entry = _select_plan(resolver)
    structure_set = _select_structure_set(resolver, plan_entry)
    ct = _select_planning_ct(resolver, structure_set)
    patient_position = get_text(ct.header, "PatientPosition")
    plan = parse_plan(plan_entry.header, patient_position) if plan_entry else Plan()
    fraction_count = _get_fraction_count(resolver, plan_entry, plan)
    doses = select_plan_doses(resolver, plan_entry, plan, ct, fraction_count)
    dose_group_numbers = get_group_numbers(doses[0].header) & {group.number for group in plan.groups}
    if plan_entry and len(dose_group_numbers) == 1:
        plan = parse_plan(plan_entry.header, patient_position, dose_group_numbers.pop())

    scans = select_treatment_scans(resolver, ct, plan_entry)
    if len(scans) > fraction_count:
        raise InputError(
            f"there are {len(scans)} CBCTs for a plan of {fraction_count} fractions; "
            f"use --since, --until or --leave_out: {format_entries(scans)}"
        )
    fractions = [_create_fraction_inputs(resolver, ct, scan, plan_entry, plan, fraction_count) for scan in scans]

    resolver.remarks += [
        f"Fraction group {group.number} adds a negligible dose, as with portal images, and is not counted."
        for group in plan.imaging_groups
    ]
    used_entries = {plan_entry, *doses}
    for fraction in fractions:
        used_entries |= {fraction.registration, *fraction.doses}
    _report_unused_entries(resolver, used_entries)
    orphan_matches = [entry for entry in find_orphan_matches(resolver, ct) if entry not in used_entries]
    return CourseExport(
        ct=ct,
        structures=structure_set,
        doses=doses,
        plan=plan,
        planned_fraction_count=fraction_count,
        imaged_fractions=fractions,
        remarks=resolver.remarks,
        dose_fraction_count=resolver.options.dose_fractions,
        warnings=resolver.warnings,
        absent_dates=list_absent_dates(resolver, ct, plan_entry, scans, orphan_matches),
    )


@disable_dicom_validation()
def read_export(options: ExportOptions, output_directory: Path) -> CourseExport:
    """Index an export, and select the objects of one course. Objects that ctreg wrote are never selected.

    Args:
        options: the export directory, which must be set, and the options that resolve its ambiguities.
        output_directory: a directory to skip if it lies inside the export.

    Raises:
        InputError: if a required object is missing, unsuitable or ambiguous.
    """
    assert options.export_dir is not None
    entries, problems = read_dicom_index(options.export_dir.resolve(), output_directory.resolve())
    try:
        resolver = ReferenceResolver.from_entries(entries, options)
        resolver.add_warnings(*problems)
        return _resolve_course(resolver)
    except InputError as error:  # A broken link may be why an object is missing.
        unreported_problems = [problem for problem in problems if problem not in str(error)]
        raise InputError(" ".join([str(error), *unreported_problems])) from None
