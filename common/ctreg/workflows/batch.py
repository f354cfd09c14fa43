"""Many cases in one run, sharded across the processes of `torchrun` if there are several."""

import shutil
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

from pydicom import Dataset

from ctreg import distributed
from ctreg.api.registrar import Registrar
from ctreg.api.result import load_cached_record
from ctreg.errors import OUT_OF_MEMORY, InputError, OutputError, is_out_of_memory
from ctreg.io.datasets import to_directory_name
from ctreg.io.dicom.identity import is_identifying, read_patient_headers
from ctreg.io.dicom.redaction import redact_text
from ctreg.io.tables import write_table
from ctreg.outputs.registration import METRICS_NAME, OUTPUT_NAMES
from ctreg.progress import RunOutcome, describe_error, describe_failed_cases, logger
from ctreg.quality.verdict import STATUSES_WORST_FIRST
from ctreg.report.summary import SUMMARY_COLUMNS, create_summary_row
from ctreg.storage.output_directory import OutputDirectory, lock_output_directory, resolve_input_paths
from ctreg.storage.run_kind import RunKind
from ctreg.workflows.case_processing import process_cases
from ctreg.workflows.earlier_results import OUTDATED, find_earlier_results, remove_identified_results

ANONYMOUS_FAILURE_CAUSE = "see the terminal output for the cause"
SUMMARY_NAME = "summary.csv"


@dataclass(frozen=True)
class CaseOutcome:
    """One row of summary.csv.

    Attributes:
        status: `done`, `skipped`, `unfinished`, or `failed` with a cause that does not identify the patient.
        cells: the values of the `SUMMARY_COLUMNS`; empty without a result.
        error_message: the unredacted cause of a failure, for the terminal.
    """

    status: str
    cells: dict[str, object] = field(default_factory=dict)
    error_message: str | None = None


@dataclass(frozen=True)
class Batch:
    """Registers each case of `--dataset_dir` into a subdirectory. A case that fails does not stop the others.

    Attributes:
        registrar: its options name the data set and the output directory.
    """

    registrar: Registrar

    @cached_property
    def _input_paths(self) -> frozenset[Path]:
        return resolve_input_paths(self.registrar.cases.list_input_paths())

    @property
    def _case_names(self) -> list[str]:
        return list(self.registrar.cases.options_by_name)

    def _read_headers(self, name: str) -> list[Dataset]:
        return read_patient_headers(self.registrar.cases.options_by_name[name].get_input_files().values())

    @cached_property
    def _pseudonyms(self) -> dict[str, str]:
        """With `--anonymous`, the replacement for each case name that identifies the patient of its DICOM scans."""
        names = self._case_names if self.registrar.options.anonymous else []
        used_names = {to_directory_name(name).casefold() for name in names}
        candidates = (f"case_{number}" for number in count(1))
        unused_names = (candidate for candidate in candidates if candidate not in used_names)
        return {name: next(unused_names) for name in names if is_identifying(name, self._read_headers(name))}

    def _get_case_directory(self, name: str) -> Path:
        return self.registrar.options.output_dir / to_directory_name(self._pseudonyms.get(name, name))

    def _lock_case_directory(self, name: str) -> AbstractContextManager[OutputDirectory]:
        path = self._get_case_directory(name)
        return lock_output_directory(path, RunKind.REGISTRATION, OUTPUT_NAMES, self._input_paths)

    def _remove_identified_results(self) -> None:
        output_directory = self.registrar.options.output_dir
        case_names = {self._get_case_directory(name).name for name in self._case_names}
        identifying_names = set(map(to_directory_name, self._pseudonyms))
        if removed := remove_identified_results(output_directory, case_names, identifying_names, self._input_paths):
            logger.info(f"Removed {len(removed)} identified results of an earlier run from {output_directory}.")
        for name, pseudonym in self._pseudonyms.items():
            logger.info(f"The case {name} is written as {pseudonym}.")

    def _describe_other_results(self) -> list[str]:
        """Return a line about the results of cases that are no longer in the data set, if there are any."""
        current_paths = set(map(self._get_case_directory, self._case_names))
        earlier_results = find_earlier_results(self.registrar.options.output_dir)
        names = {path.name for path, result in earlier_results if result.fingerprint and path not in current_paths}
        if not names:
            return []
        return [f"These subdirectories are of an earlier run, and not in the summary: {', '.join(sorted(names))}."]

    def _mark_result_outdated(self, name: str) -> None:
        """Move a case's earlier result to `OUTDATED`, so that it is not mistaken for that of the current input."""
        with suppress(OutputError), self._lock_case_directory(name) as directory:
            if METRICS_NAME in directory.files and directory.is_complete:
                with directory.stage_replacement() as staging_directory:
                    for file_name in directory.files:
                        destination = staging_directory / OUTDATED / file_name
                        destination.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy2(directory.path / file_name, destination)

    def _handle_failure(self, name: str, error: Exception) -> CaseOutcome:
        """Return the outcome of a failed case. Its earlier result stays in place unless its input caused `error`."""
        if isinstance(error, InputError) and not isinstance(error, OutputError) and not is_out_of_memory(error):
            self._mark_result_outdated(name)
        message = describe_error(error)
        if self.registrar.options.anonymous and message != OUT_OF_MEMORY:  # It may contain paths, IDs and dates.
            logger.warning(f"The case {name} failed: {message}")
            cause = ANONYMOUS_FAILURE_CAUSE
        else:
            cause = redact_text(message, self._read_headers(name))
        if (self._get_case_directory(name) / METRICS_NAME).exists():
            cause += " (the directory still holds an earlier result)"
        return CaseOutcome(f"failed: {cause}", error_message=message)

    def _register_case(self, name: str) -> CaseOutcome:
        """Register a case, unless its directory contains the result of the same files and settings."""
        options = self.registrar.cases.options_by_name[name]
        fingerprint = self.registrar.compute_fingerprint(options)
        with self._lock_case_directory(name) as directory:
            directory.check_replaceable()
            if cached_record := load_cached_record(directory, fingerprint):
                return CaseOutcome("skipped", create_summary_row(cached_record))
            result = self.registrar.register(self.registrar.cases.read_case(options), options)
            result.with_record(fingerprint=fingerprint).write(directory)
        return CaseOutcome("done", create_summary_row(result.record))

    def _register_shard(self) -> dict[str, CaseOutcome]:
        names = distributed.get_shard(self._case_names)
        return dict(zip(names, process_cases(names, "case", self._register_case, self._handle_failure), strict=True))

    def _write_summary(self, directory: OutputDirectory, outcomes: dict[str, CaseOutcome]) -> None:
        rows = (
            [self._pseudonyms.get(name, name), outcome.status, *map(outcome.cells.get, SUMMARY_COLUMNS)]
            for name, outcome in outcomes.items()
        )
        with directory.stage_replacement() as staging_directory:
            write_table(staging_directory / SUMMARY_NAME, ["case", "status", *SUMMARY_COLUMNS], rows)

    def _create_run_outcome(self, outcomes: dict[str, CaseOutcome]) -> RunOutcome:
        errors = {name: case.error_message for name, case in outcomes.items() if case.error_message is not None}
        verdicts = [outcome.cells.get("verdict") for outcome in outcomes.values()]
        verdict_counts = ", ".join(f"{verdicts.count(status)} {status}" for status in reversed(STATUSES_WORST_FIRST))
        skipped_count = sum(outcome.status == "skipped" for outcome in outcomes.values())
        lines = [
            f"Registered {len(outcomes) - len(errors)} of {len(outcomes)} cases, {skipped_count} of them earlier. "
            f"Verdicts: {verdict_counts}.",
            *self._describe_other_results(),
            f"Summary: {self.registrar.options.output_dir / SUMMARY_NAME}",
        ]
        return RunOutcome(lines, "fail" in verdicts, describe_failed_cases(errors, len(outcomes)))

    def run(self) -> RunOutcome:
        """Register this process's shard of the cases. The process of rank 0 also writes summary.csv."""
        self.registrar.load_weights()
        names, options = self._case_names, self.registrar.options
        lock = lock_output_directory(options.output_dir, RunKind.BATCH, [SUMMARY_NAME], self._input_paths)
        with lock if distributed.get_rank() == 0 else nullcontext() as directory:
            if directory and options.anonymous:
                directory.check_replaceable()
                self._remove_identified_results()
            if directory:  # If this run is killed, no row may describe a result that it has since replaced.
                self._write_summary(directory, dict.fromkeys(names, CaseOutcome("unfinished")))
            distributed.barrier()
            gathered = distributed.all_gather_dict(self._register_shard())
            if not directory:
                return RunOutcome()
            outcomes = {name: gathered[name] for name in names}
            self._write_summary(directory, outcomes)
        return self._create_run_outcome(outcomes)
