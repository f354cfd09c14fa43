"""The accumulation run: register each fraction's CBCT, warp its recalculated dose to the planning CT, and sum them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydicom import Dataset

from ctreg.api.options import RegistrationOptions
from ctreg.api.registrar import Registrar
from ctreg.data.attributes import create_reference
from ctreg.data.dose import Dose
from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.transform import Transform
from ctreg.io.cases import read_case
from ctreg.io.dicom.identity import redact_patient_names
from ctreg.io.dicom.objects import SeriesStamp, write_object
from ctreg.io.fraction_list import FractionEntry, compute_fraction_weights, read_fraction_list
from ctreg.io.scans import read_scan
from ctreg.options import declare_option
from ctreg.outputs.accumulation import OUTPUTS, AccumulationSummary
from ctreg.outputs.dicom import DicomObjects
from ctreg.outputs.output import write_outputs
from ctreg.progress import RunOutcome, create_progress_bar
from ctreg.radiotherapy.accumulation import DoseAccumulator, map_recalculated_dose, merge_dose_references
from ctreg.report.page import write_page
from ctreg.results.accumulation import AccumulatedFraction
from ctreg.results.fraction import FractionContext
from ctreg.storage.output_directory import lock_output_directory, resolve_input_paths
from ctreg.storage.run_kind import RunKind

FRACTIONS_DIRECTORY_NAME = "fractions"


@dataclass(frozen=True, kw_only=True)
class AccumulationOptions(RegistrationOptions):
    """The options of an accumulation.

    The fixed scan is the planning CT. Its dose fills gaps and is compared with the sum, and its structures get DVHs.
    """

    excluded_options = (
        *("moving", "moving_structures", "moving_dose", "fixed_labels", "moving_labels", "fixed_points"),
        *("moving_points", "rigid_structures", "dataset_dir", "learn2reg", "fixed_mask", "points_in_voxels"),
        *("region_on", "exclude_on", "steer", "same_structures"),
    )

    fractions: Path | None = declare_option(
        None, "a CSV file with a row for each fraction, and the columns moving, dose, weight and optionally start"
    )


@dataclass(frozen=True)
class _RegisteredFraction:
    """What the sum needs of one fraction.

    Attributes:
        row: its entry in metrics.json.
        dose: its recalculated dose, in the CBCT's frame.
        transform: the registration, with the planning CT as its fixed scan.
        stamp: the stamp of its CBCT.
        registration_reference: a reference to its DICOM registration object; None if the registration failed.
    """

    row: AccumulatedFraction
    dose: Dose
    transform: Transform
    stamp: SeriesStamp
    registration_reference: Dataset | None


@dataclass(frozen=True)
class AccumulationRun:
    """The job of the `accumulation` run.

    Attributes:
        registrar: registers each CBCT to the planning CT.
        options: the run's options.
    """

    registrar: Registrar
    options: AccumulationOptions

    def _register_fraction(
        self, entry: FractionEntry, number: int, weight: float, ct: Scan, output_directory: Path
    ) -> _RegisteredFraction:
        """Register the `number`th fraction, counted from 1, and write its page and its DICOM registration object."""
        options = replace(self.options, **entry.files)  # type: ignore[arg-type]
        case = read_case(options, fixed=ct)
        dose, series = case.moving.dose, case.moving.series
        assert dose is not None and series is not None
        fixed, moving = (replace(scan, structures=(), dose=None) for scan in (case.fixed, case.moving))
        result = self.registrar.register(replace(case, fixed=fixed, moving=moving), options)

        context = FractionContext(title=f"Fraction {number} of the list", overview_url="../report.html")
        record = result.record.replace(fraction_context=context)
        report_url = f"{FRACTIONS_DIRECTORY_NAME}/{number:02}.html"
        page_path = output_directory / report_url
        page_path.parent.mkdir(exist_ok=True)
        write_page(page_path, replace(result, record=record).report())
        reference = None
        if result.case_result and result.verdict != "fail":
            registration_object = DicomObjects(result.case_result).transform_object
            write_object(page_path.with_suffix(".dcm"), registration_object)
            reference = create_reference(registration_object)

        files = {} if options.anonymous else entry.files
        row = AccumulatedFraction(
            line_number=entry.line,
            weight=weight,
            report_url=report_url,
            files={name: redact_patient_names(str(path), fixed, moving) for name, path in files.items()},
            verdict=record.verdict,
            verdict_reasons=record.verdict_reasons,
            rigid=record.rigid,
            field=record.field,
            initial_moving_to_fixed=record.initial_moving_to_fixed,
        )
        return _RegisteredFraction(row, dose, result.transform, SeriesStamp.from_header(series.first_header), reference)

    def _accumulate_fractions(self, entries: Sequence[FractionEntry], output_directory: Path) -> AccumulationSummary:
        """Register and add the fractions, with one of them in memory at a time."""
        ct = read_scan(self.options.fixed_sources)
        weights = compute_fraction_weights(entries, ct.dose)
        accumulator = DoseAccumulator(ct.dose.volume if ct.dose else None)
        rows, stamps, references = [], [], []
        merged_doses: list[Dose] = []  # At most one, with the DICOM references of all fractions so far.
        for index, entry in enumerate(create_progress_bar(entries, "fraction")):
            fraction = self._register_fraction(entry, index + 1, weights[index], ct, output_directory)
            mapped_dose, coverage = map_recalculated_dose(fraction.dose.volume, fraction.transform)
            accumulator.add_fraction(mapped_dose, weights[index], coverage)
            merged_doses = [merge_dose_references([*merged_doses, fraction.dose], fraction.dose.volume)]
            rows.append(fraction.row)
            stamps.append(fraction.stamp)
            if fraction.registration_reference:
                references.append(fraction.registration_reference)
            del fraction, mapped_dose, coverage  # Free them before the next registration.

        accumulated = accumulator.compute_sum()
        assert accumulated.assumptions is not None
        if ct.dose and accumulated.assumptions.imputed_from_plan.any():
            merged_doses.append(
                replace(ct.dose, plan_references=())
            )  # It is a source, but only the fractions name plans.
        return AccumulationSummary(
            ct=ct,
            total=accumulated.total,
            assumptions=accumulated.assumptions,
            dose=merge_dose_references(merged_doses, accumulated.total.dose),
            fractions=rows,
            registration_references=references,
            latest_stamp=max(stamps, key=lambda stamp: (stamp.date, stamp.time)),
            provenance=self.registrar.get_provenance(self.options),
            anonymous=self.options.anonymous,
        )

    def run(self) -> RunOutcome:
        """Accumulate the doses of the fraction list, and replace the output files.

        Raises:
            InputError: without `--fixed` or `--fractions`, or if the doses cannot be added.
        """
        options = self.options
        if options.fractions is None or options.fixed is None:
            raise InputError("accumulation needs --fixed, the planning CT, and --fractions, a list of CBCTs and doses")
        entries = read_fraction_list(options.fractions)
        fraction_paths = [path for entry in entries for path in entry.files.values()]
        input_paths = resolve_input_paths([options.fractions, *options.get_input_files().values(), *fraction_paths])
        output_names = [FRACTIONS_DIRECTORY_NAME, *(output.name for output in OUTPUTS)]
        with lock_output_directory(options.output_dir, RunKind.ACCUMULATION, output_names, input_paths) as directory:
            directory.check_replaceable()
            with directory.stage_replacement() as staging_directory:
                summary = self._accumulate_fractions(entries, staging_directory)
                if summary.record.verdict == "fail":  # Then no DICOM object is written.
                    for path in (staging_directory / FRACTIONS_DIRECTORY_NAME).glob("*.dcm"):
                        path.unlink()
                write_outputs(staging_directory, [(output, summary) for output in OUTPUTS])
        record = summary.record
        lines = [
            f"Added {len(entries)} fractions, with a total weight of {record.total_weight:.4g}.",
            *record.assumptions,
            f"Verdict: {record.verdict}, on the registrations and not on the patient.",
            f"Report: {directory.path / 'report.html'}",
        ]
        return RunOutcome(lines, record.verdict == "fail")
