"""The course run: from a planning system's export to the fractions that need attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from ctreg import distributed
from ctreg.api.options import RegistrationOptions
from ctreg.api.registrar import Registrar
from ctreg.data.goals import Goal
from ctreg.data.scan import Scan
from ctreg.data.structures import Structure, find_structures
from ctreg.errors import InputError
from ctreg.io.export.course import CourseExport, read_export
from ctreg.io.export.options import ExportOptions
from ctreg.io.export.scans import read_planning_scan
from ctreg.io.goal_grammar import DoseContext
from ctreg.io.goals import read_goals
from ctreg.options import declare_option
from ctreg.outputs.course import OUTPUTS, describe_course
from ctreg.outputs.output import write_outputs
from ctreg.progress import RunOutcome, describe_failed_cases, logger
from ctreg.radiotherapy.course.alerts import ActionLevels
from ctreg.radiotherapy.course.dose_sums import CoursePlan, compute_course_sums
from ctreg.radiotherapy.course.fraction_result import FractionResult
from ctreg.radiotherapy.course.summary import CourseSummary
from ctreg.radiotherapy.course.unchecked import list_plan_reasons
from ctreg.radiotherapy.targets import list_volumetric_structures, select_targets
from ctreg.storage.fraction_directories import find_identified_fractions, stage_identified_removal, withdraw_fractions
from ctreg.storage.output_directory import lock_output_directory
from ctreg.storage.run_kind import RunKind
from ctreg.workflows.course_fractions import FractionStore

SHARED_REGISTRATION_OPTIONS = frozenset(
    {"region", "exclude", "rigid_structures", "keep_rigid", "same_structures"}
    | {"output_dir", "anonymous", "checkpoint", "device", "network", "refine"}
)
"""The options of a registration that mean the same for every fraction."""


@dataclass(frozen=True, kw_only=True)
class CourseOptions(ActionLevels, RegistrationOptions, ExportOptions):
    """The options of a course: the export's, the `SHARED_REGISTRATION_OPTIONS`, the action levels and the goals."""

    excluded_options = tuple({field.name for field in fields(RegistrationOptions)} - SHARED_REGISTRATION_OPTIONS)

    delivered: int | None = declare_option(
        None, "the number of fractions treated so far, if not all were imaged; the nearest CBCT represents each"
    )
    goals: Path | None = declare_option(None, "a text file with one clinical goal per line, such as Cord Dmax < 45 Gy")
    prescription_gy: float | None = declare_option(
        None, "the reference dose of goals in %, if the plan has no prescription or several"
    )
    targets: str | None = declare_option(
        None,
        "the structures that the action levels apply to; by default each GTV, CTV and ITV, each PTV without one, and "
        "each structure in the high dose that is named like a tumour",
    )


def _check_delivered_count(delivered_count: int | None, export: CourseExport) -> None:
    imaged_count, planned_count = len(export.imaged_fractions), export.planned_fraction_count
    if not imaged_count <= (delivered_count or imaged_count) <= planned_count:
        raise InputError(
            f"--delivered must lie between the {imaged_count} CBCTs and the plan's {planned_count} fractions"
        )


def _create_outcome(summary: CourseSummary, directory_changes: Sequence[str], report_path: Path) -> RunOutcome:
    registered = [fraction for fraction in summary.fractions if fraction.record]
    lines = [
        *describe_course(summary.record),
        *directory_changes,
        f"Registered {len(registered)} CBCTs, {sum(fraction.is_cached for fraction in registered)} of them earlier.",
        f"Report: {report_path}",
    ]
    errors = {fraction.date: fraction.error_message for fraction in summary.fractions if fraction.error_message}
    return RunOutcome(lines, summary.record.verdict == "fail", describe_failed_cases(errors, len(summary.fractions)))


@dataclass(frozen=True)
class CourseRun:
    """The job of the `course` run.

    Attributes:
        registrar: registers each CBCT to the planning CT.
        options: the run's options.
        write_phantom: writes a simulated export into a directory, for a run without `--export_dir`.
    """

    registrar: Registrar
    options: CourseOptions
    write_phantom: Callable[[Path], None]

    def _write_phantom_export(self) -> Path:
        """Return the directory of the simulated export, which is written only once.

        Its UIDs are random, so writing it again would register every fraction again.
        """
        with lock_output_directory(self.options.output_dir / "phantom", RunKind.PHANTOM, ()) as directory:
            if not directory.is_complete:
                with directory.stage_replacement() as staging_directory:
                    self.write_phantom(staging_directory)
        logger.info(f"No --export_dir was given, so this follows a phantom: {directory.path}")
        return directory.path

    def _select_targets(self, ct: Scan) -> list[Structure]:
        if not self.options.targets:
            return select_targets(ct)
        return find_structures(list_volumetric_structures(ct), self.options.targets, "--targets")

    def _read_goals(self, export: CourseExport, ct: Scan) -> list[Goal]:
        if self.options.goals is None or ct.dose is None:
            return []
        prescriptions_gy = export.plan.prescriptions_gy
        prescription_gy = self.options.prescription_gy or (prescriptions_gy[0] if len(prescriptions_gy) == 1 else None)
        context = DoseContext(prescription_gy, float(ct.dose.volume.data.max()))
        return read_goals(self.options.goals, list_volumetric_structures(ct), context)

    def _summarize_fractions(
        self,
        options: CourseOptions,
        store: FractionStore,
        fractions: Sequence[FractionResult],
        goals: Sequence[Goal],
        targets: Sequence[Structure],
    ) -> CourseSummary:
        plan = CoursePlan(store.ct, store.export.planned_fraction_count, goals, {target.number for target in targets})
        return CourseSummary(
            export=store.export,
            ct=store.ct,
            fractions=fractions,
            sums=compute_course_sums(plan, fractions, store.read_dose, options.delivered),
            targets=targets,
            plan_reasons=[] if options.targets else list(list_plan_reasons(targets)),
            levels=options,
            delivered_count=options.delivered,
            provenance=self.registrar.get_provenance(options),
            anonymous=options.anonymous,
        )

    def run(self) -> RunOutcome:
        """Register the fractions that are new, evaluate all of them, and replace the course's output files."""
        if distributed.get_rank() > 0:
            return RunOutcome()
        options = self.options
        if not options.export_dir:
            options = replace(options, export_dir=self._write_phantom_export())
        export = read_export(options, options.output_dir)
        logger.info("\n".join(export.describe_contents()))
        _check_delivered_count(options.delivered, export)
        ct = read_planning_scan(export)
        goals, targets = self._read_goals(export, ct), self._select_targets(ct)
        registration_options = RegistrationOptions(
            **{field.name: getattr(options, field.name) for field in fields(RegistrationOptions)}
        )
        store = FractionStore(self.registrar, registration_options, export, ct, options.goals)
        self.registrar.load_weights()

        output_names = [output.name for output in OUTPUTS]
        with lock_output_directory(options.output_dir, RunKind.COURSE, output_names, store.input_paths) as directory:
            directory.check_replaceable()
            identified_directories = find_identified_fractions(directory.path) if options.anonymous else []
            with stage_identified_removal(identified_directories):
                fractions = store.register_fractions()
                summary = self._summarize_fractions(options, store, fractions, goals, targets)
                with directory.stage_replacement() as staging_directory:
                    write_outputs(staging_directory, [(output, summary) for output in OUTPUTS])
                    store.update_pages(summary)
            current_names = [Path(fraction.directory_name).name for fraction in fractions if fraction.record]
            changes = withdraw_fractions(directory.path, current_names)
        if identified_directories:
            changes.append(f"Deleted the {len(identified_directories)} identified days of an earlier run.")
        return _create_outcome(summary, changes, directory.path / "report.html")
