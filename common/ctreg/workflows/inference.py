"""The inference run: one pair, a phantom, or a batch."""

from dataclasses import dataclass, replace

from ctreg import distributed
from ctreg.api.options import RegistrationOptions
from ctreg.api.registrar import Registrar
from ctreg.io.cases import write_case
from ctreg.outputs.registration import OUTPUT_NAMES
from ctreg.progress import RunOutcome, logger
from ctreg.storage.output_directory import lock_output_directory, resolve_input_paths
from ctreg.storage.run_kind import RunKind
from ctreg.workflows.batch import Batch


@dataclass(frozen=True)
class InferenceRun:
    """The `inference` run of a bundle.

    Attributes:
        registrar: its options select a pair, a data set, or else a phantom.
    """

    registrar: Registrar

    def _write_phantom(self, options: RegistrationOptions) -> RegistrationOptions:
        """Write the phantom's files to the subdirectory `phantom`, and return `options` with their paths."""
        with (
            lock_output_directory(options.output_dir / "phantom", RunKind.PHANTOM, ()) as directory,
            directory.stage_replacement() as staging_directory,
        ):
            files = write_case(staging_directory, self.registrar.cases.create_phantom())
        logger.info(f"No scans were given, so this registers a phantom: {directory.path}")
        return replace(options, **{option: directory.path / path.name for option, path in files.items()})  # type: ignore[arg-type]

    def run(self) -> RunOutcome:
        """Register the pair or the batch, and write the results."""
        cases, options = self.registrar.cases, self.registrar.options
        if options.dataset_dir is not None:
            return Batch(self.registrar).run()
        if distributed.get_rank() > 0:  # A single pair is not split across processes.
            return RunOutcome()
        with lock_output_directory(
            options.output_dir, RunKind.REGISTRATION, OUTPUT_NAMES, resolve_input_paths(cases.list_input_paths())
        ) as directory:
            directory.check_replaceable()
            options = options if cases.input_files else self._write_phantom(options)
            result = self.registrar.register(cases.read_case(options), options)
            result.write(directory)
        return RunOutcome([result.summary(), f"Report: {directory.path / 'report.html'}"], result.verdict == "fail")
