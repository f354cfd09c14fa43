"""The commission run: register known transformations of one CT, and compare the errors with TG-132's tolerances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ctreg import distributed
from ctreg.api.registrar import Registrar
from ctreg.data.scan import Scan
from ctreg.io.dicom.identity import create_identity
from ctreg.io.scans import read_scan
from ctreg.io.tables import write_json, write_table
from ctreg.metrics.scores import compute_field_statistics
from ctreg.progress import RunOutcome, create_progress_bar
from ctreg.registration.pipeline import Registration
from ctreg.report.page import render_template, write_page
from ctreg.results.provenance import FORMAT_VERSION
from ctreg.storage.output_directory import lock_output_directory, resolve_input_paths
from ctreg_vxmpp.example import phantom_ct
from ctreg_vxmpp.known_motion import CommissioningTest, KnownMotionCase, MotionKind, iterate_commissioning_tests
from ctreg_vxmpp.options import CommissioningOptions
from ctreg_vxmpp.results import CommissioningMetrics, CommissioningTestResult, Measurement

RUN_KIND = "commissioning"
REPORT_NAME = "report.html"
TABLE_NAME = "commissioning.csv"
METRICS_NAME = "metrics.json"
OUTPUT_NAMES = (REPORT_NAME, TABLE_NAME, METRICS_NAME)
TABLE_COLUMNS = ("test", "measure", "value", "tolerance", "within")


def _create_measurement(
    measure: str, value: float, *, minimum: float | None = None, maximum: float | None = None
) -> Measurement:
    """Compare `value` with at most one of the limits `minimum` and `maximum`."""
    tolerance, is_within = "", None
    if minimum is not None:
        tolerance, is_within = f"at least {minimum:.3g}", bool(value >= minimum)
    elif maximum is not None:
        tolerance, is_within = f"at most {maximum:.3g}", bool(value <= maximum)
    return Measurement(
        measure=measure, value=round(float(value), 2), tolerance=tolerance, is_within_tolerance=is_within
    )


def _measure_errors(kind: MotionKind, truth: KnownMotionCase, registration: Registration) -> Iterator[Measurement]:
    """Yield the target registration errors, the folding, the inverse consistency and the uncertainty's coverage."""
    transform = registration.transform
    voxel_mm = max(scan.grid.spacing_mm.max() for scan in (truth.case.fixed, truth.case.moving))
    mapped_lps = transform.forward.map_points(truth.fixed_lps)
    errors_mm = np.linalg.norm(mapped_lps - truth.moving_lps, axis=1)
    if kind is MotionKind.RIGID:
        rigid_mm = np.linalg.norm(registration.linear_field.map_points(truth.fixed_lps) - truth.moving_lps, axis=1)
        yield _create_measurement("Largest error of the rigid match (mm)", rigid_mm.max(), maximum=voxel_mm / 2)
    yield _create_measurement("Mean error of the field (mm)", errors_mm.mean(), maximum=2)
    yield _create_measurement("Points within 2 mm (%)", 100 * np.mean(errors_mm < 2), minimum=95)
    yield _create_measurement("Largest error of the field (mm)", errors_mm.max(), maximum=5)
    yield _create_measurement("Folded voxels", compute_field_statistics(transform.forward).folded_voxels, maximum=0)
    inconsistency_mm = np.linalg.norm(transform.inverse.map_points(mapped_lps) - truth.fixed_lps, axis=1)
    yield _create_measurement("Largest inverse inconsistency (mm)", inconsistency_mm.max(), maximum=voxel_mm)
    if transform.uncertainty_mm:
        uncertainty_mm = transform.uncertainty_mm[0].sample_points(truth.fixed_lps)[:, 0].numpy()
        yield _create_measurement("Points within their uncertainty (%)", 100 * np.mean(errors_mm <= uncertainty_mm))


def _write_outputs(output_directory: Path, metrics: CommissioningMetrics) -> None:
    write_page(output_directory / REPORT_NAME, render_template("commission.html", record=metrics))
    rows = (
        [test.name, measurement.measure, measurement.value, measurement.tolerance, measurement.is_within_tolerance]
        for test in metrics.tests
        for measurement in test.measurements
    )
    write_table(output_directory / TABLE_NAME, TABLE_COLUMNS, rows)
    write_json(output_directory / METRICS_NAME, metrics.to_json())


def _describe_results(results: Sequence[CommissioningTestResult]) -> Iterator[str]:
    """Yield the number of tests within tolerance, and a line for each measurement that is not."""
    yield f"{sum(test.is_within_tolerance for test in results)} of {len(results)} tests are within all tolerances."
    for test in results:
        for measurement in test.measurements:
            if measurement.is_within_tolerance is False:
                yield (
                    f"  {test.name}: {measurement.measure} is {measurement.value}; the tolerance is "
                    f"{measurement.tolerance}."
                )


@dataclass(frozen=True)
class CommissioningRun:
    """The commissioning tests on the user's CT or on a phantom.

    Attributes:
        registrar: The pipeline and the quality check under test.
        options: The options of the run.
    """

    registrar: Registrar
    options: CommissioningOptions

    @torch.no_grad()
    def _run_test(self, test: CommissioningTest) -> CommissioningTestResult:
        truth = test.create_case()
        registration = self.registrar.pipeline(truth.case)
        status = self.registrar.quality_check(registration).status
        must_fail = test.kind is MotionKind.INVALID
        measurements = [] if must_fail else list(_measure_errors(test.kind, truth, registration))
        measurements.append(
            Measurement(
                measure="Verdict",
                value=status,
                tolerance="fail" if must_fail else "pass or warn",
                is_within_tolerance=(status == "fail") == must_fail,
            )
        )
        is_within = all(measurement.is_within_tolerance is not False for measurement in measurements)
        return CommissioningTestResult(
            name=test.name, kind=test.kind, measurements=measurements, is_within_tolerance=is_within
        )

    def run(self) -> RunOutcome:
        """Run all tests and write the output directory. An exceeded tolerance does not make the run fail."""
        options = self.options
        if distributed.get_rank() > 0:
            return RunOutcome()
        input_paths = resolve_input_paths(options.get_input_files().values())
        with lock_output_directory(options.output_dir, RUN_KIND, OUTPUT_NAMES, input_paths) as output_directory:
            output_directory.check_replaceable()
            ct = read_scan(options.fixed_sources) if options.fixed else Scan(phantom_ct(), name="the phantom")
            results = [
                self._run_test(test) for test in create_progress_bar(list(iterate_commissioning_tests(ct)), "test")
            ]
            metrics = CommissioningMetrics(
                **self.registrar.get_provenance(options).get_fields(),
                format_version=FORMAT_VERSION,
                tests=results,
                identity=create_identity({"CT": ct}, options.anonymous),
            )
            with output_directory.stage_replacement() as staging_directory:
                _write_outputs(staging_directory, metrics)
        return RunOutcome([*_describe_results(results), f"Report: {output_directory.path / REPORT_NAME}"])
