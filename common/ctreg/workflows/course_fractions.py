"""Registering the fractions of a course, each into a subdirectory that later runs reuse."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ctreg.api.options import RegistrationOptions
from ctreg.api.registrar import Registrar
from ctreg.api.result import Result, load_cached_record
from ctreg.data.scan import Scan
from ctreg.errors import OutputError, is_out_of_memory
from ctreg.io.cases import create_case
from ctreg.io.export.course import CourseExport, FractionInputs
from ctreg.io.export.scans import read_fraction_scan
from ctreg.io.tables import write_json
from ctreg.outputs.fraction_cache import CACHE_FORMAT_VERSION, FRACTION_CACHE, read_fraction_dose, read_viewer_content
from ctreg.outputs.registration import OUTPUT_NAMES
from ctreg.progress import describe_error
from ctreg.radiotherapy.course.fraction_result import FractionDose, FractionResult
from ctreg.radiotherapy.course.summary import CourseSummary
from ctreg.report.page import write_page
from ctreg.report.registration import render_registration_page
from ctreg.results.fraction import FractionContext
from ctreg.results.registration import RegistrationRecord
from ctreg.storage.digest import compute_digest
from ctreg.storage.fraction_directories import CURRENT_DIRECTORY_NAME, restore_fractions
from ctreg.storage.output_directory import OutputDirectory, lock_output_directory, resolve_input_paths
from ctreg.storage.run_kind import RunKind
from ctreg.workflows.case_processing import process_cases

NOT_EVALUATED_REASON = "The course's run ended before it was evaluated."


@dataclass(frozen=True)
class FractionStore:
    """The registrations of a course's fractions, cached in its output directory.

    Attributes:
        registrar: registers each CBCT to the planning CT.
        options: only those that affect a registration, so that changing the others registers nothing again.
        export: the sorted export.
        ct: the planning CT.
        goals_path: the goals file, which is an input that must not be overwritten.
    """

    registrar: Registrar
    options: RegistrationOptions
    export: CourseExport
    ct: Scan
    goals_path: Path | None

    @cached_property
    def input_paths(self) -> frozenset[Path]:
        """The resolved paths of all input files of the course."""
        paths = [*self.export.planning_files, *self.options.get_input_files().values()]
        for fraction in self.export.imaged_fractions:
            paths += fraction.files
        if self.goals_path:
            paths.append(self.goals_path)
        return resolve_input_paths(paths)

    def _get_directory_name(self, fraction: FractionInputs) -> str:
        prefix = "" if self.options.anonymous else f"{fraction.cbct.stamp.iso_date}_"
        return f"{CURRENT_DIRECTORY_NAME}/{prefix}{fraction.identifier}"

    def _lock_directory(self, fraction: FractionInputs) -> AbstractContextManager[OutputDirectory]:
        path = self.options.output_dir / self._get_directory_name(fraction)
        return lock_output_directory(path, RunKind.REGISTRATION, (*OUTPUT_NAMES, FRACTION_CACHE.name), self.input_paths)

    def _compute_fingerprint(self, fraction: FractionInputs) -> str:
        files = {str(index): path for index, path in enumerate([*self.export.planning_files, *fraction.files])}
        settings = [
            self.registrar.compute_fingerprint(self.options),
            CACHE_FORMAT_VERSION,
            self.export.planned_fraction_count,
            self.export.dose_fraction_count,
            self.export.plan.source_directions_lps.tolist(),
            fraction.dose_fraction_count,
            None if fraction.couch_transform is None else fraction.couch_transform.tolist(),
        ]
        return compute_digest(files, settings)

    def _create_initial_context(self, fraction: FractionInputs) -> FractionContext:
        # The title has no fraction number: a CBCT that arrives late would change it on the pages of all later ones.
        title = f"The fraction of CBCT {fraction.identifier}"
        return FractionContext(
            title=title if self.options.anonymous else f"{title}, on {fraction.cbct.stamp.date_time}",
            overview_url="../../report.html",
            status="unchecked",
            alerts=[],
            unchecked_reasons=[NOT_EVALUATED_REASON],
        )

    def _register_scan(self, fraction: FractionInputs) -> Result:
        cbct = read_fraction_scan(fraction, self.export.planned_fraction_count, self.ct, self.options.same_structures)
        case = create_case(replace(self.options, allow_other_patient=True), self.ct, cbct)
        return self.registrar.register(replace(case, initial_transform=fraction.couch_transform), self.options)

    def _load_or_register(self, fraction: FractionInputs) -> FractionResult:
        fingerprint, directory_name = self._compute_fingerprint(fraction), self._get_directory_name(fraction)
        with self._lock_directory(fraction) as directory:
            directory.check_replaceable()
            if cached_record := load_cached_record(directory, fingerprint):
                return FractionResult(fraction, directory_name, cached_record, is_cached=True)
            result = self._register_scan(fraction)
            record = result.record.replace(
                fingerprint=fingerprint, fraction_context=self._create_initial_context(fraction)
            )
            replace(result, record=record).write(directory, [FRACTION_CACHE])
        return FractionResult(fraction, directory_name, record)

    def _handle_error(self, fraction: FractionInputs, error: Exception) -> FractionResult:
        """Fail the fraction alone, unless disk or memory is full. That ends the run and keeps the earlier summary."""
        if isinstance(error, OutputError) or is_out_of_memory(error):
            raise error
        return FractionResult(fraction, self._get_directory_name(fraction), error_message=describe_error(error))

    def register_fractions(self) -> list[FractionResult]:
        """Return each fraction's result. Only one without a result of the same files and settings is registered."""
        fractions = self.export.imaged_fractions
        names = [Path(self._get_directory_name(fraction)).name for fraction in fractions]
        restore_fractions(self.options.output_dir, names)
        return process_cases(fractions, "fraction", self._load_or_register, self._handle_error)

    def read_dose(self, fraction: FractionResult) -> FractionDose:
        """Read the stored dose of a `fraction` that has `metrics`."""
        return read_fraction_dose(self.options.output_dir / fraction.directory_name)

    def _write_context(self, fraction: FractionInputs, context: FractionContext) -> None:
        """Replace only the page and the metrics.json of a fraction, with `context` in both."""
        with (
            self._lock_directory(fraction) as directory,
            directory.stage_replacement(keep_other_files=True) as staging_directory,
        ):
            # Only the stored record lists the output files.
            stored_record = RegistrationRecord.from_json(json.loads((directory.path / "metrics.json").read_bytes()))
            record = stored_record.replace(fraction_context=context)
            page = render_registration_page(record, read_viewer_content(directory.path))
            write_page(staging_directory / "report.html", page)
            write_json(staging_directory / "metrics.json", record.to_json())

    def update_pages(self, summary: CourseSummary) -> None:
        """Write each fraction's status in `summary` into its page and its metrics.json, unless it is unchanged."""
        for fraction, row in zip(summary.fractions, summary.fraction_rows, strict=True):
            if fraction.record is None or (stored_context := fraction.record.fraction_context) is None:
                continue
            context = stored_context.replace(
                status=row.status,
                alerts=row.alerts,
                unchecked_reasons=row.unchecked_reasons,
                action_levels=summary.levels.get_levels(),
                target_numbers=sorted({target.number for target in summary.targets}),
            )
            if context != stored_context:
                self._write_context(fraction.inputs, context)
