"""The evaluation run: score a data set, and write per-case tables, summary tables and the papers' figures."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path

import torch

from ctreg import distributed
from ctreg.api.cases import CaseSource
from ctreg.data.case import Case
from ctreg.devices import Stopwatch
from ctreg.errors import InputError
from ctreg.evaluation import comparison
from ctreg.evaluation.plots import plot_steps
from ctreg.evaluation.rows import CaseRow, LossCurves, create_failed_row, create_scored_row
from ctreg.evaluation.scoring import Scorer
from ctreg.geometry.field import Field
from ctreg.io.checkpoint import Checkpoint
from ctreg.io.datasets import to_directory_name
from ctreg.io.dicom.identity import read_patient_headers
from ctreg.io.dicom.redaction import redact_text
from ctreg.io.images import NIFTI_SUFFIXES, read_field
from ctreg.progress import RunOutcome, create_progress_bar, describe_error, describe_failed_cases
from ctreg.registration.pipeline import Pipeline, select_linear_steps
from ctreg.registration.steps import IntensityCorrection
from ctreg.storage.output_directory import OutputDirectory, lock_output_directory, resolve_input_paths
from ctreg.storage.run_kind import RunKind
from ctreg.workflows.evaluation_options import EvaluationOptions

PICTURE_DIRECTORY = "pictures"
PHANTOM_SEEDS = (100, 102, 104)
UNREGISTERED_METHOD = "headers"
LINEAR_METHOD = "linear"
EXTERNAL_METHOD = "fields_dir"
PRINTED_METRICS = ("dice", "landmark_error_mm")


@dataclass(frozen=True)
class CaseEvaluation:
    """The result of one case.

    Attributes:
        rows: one row per method, or a single row with a `problem` if the case failed.
        picture_png: the plot of its registration steps; empty if it has none.
    """

    rows: list[CaseRow]
    picture_png: bytes = b""

    @property
    def problem(self) -> str | None:
        """The reason why the case failed; None if it was scored."""
        return self.rows[0].get("problem")


def _find_external_field(directory: Path, case_name: str) -> Path:
    """Return the path of a case's DVF in `--fields_dir`."""
    stems = (to_directory_name(case_name), f"{to_directory_name(case_name)}/displacement")
    for path in (directory / (stem + suffix) for stem in stems for suffix in NIFTI_SUFFIXES):
        if path.is_file():
            return path
    raise InputError(f"--fields_dir {directory} has neither {stems[0]}.nii.gz nor {stems[1]}.nii.gz")


def _write_pictures(directory: Path, results: Mapping[str, CaseEvaluation]) -> None:
    directory.mkdir()
    for name, result in results.items():
        if result.picture_png:
            (directory / f"{to_directory_name(name)}.png").write_bytes(result.picture_png)


@dataclass(frozen=True)
class EvaluationRun:
    """Scores the identity transform, the linear stage, the whole pipeline and, optionally, another tool's DVFs.

    Attributes:
        options: the options of the run.
        cases: reads the cases of the data set, or creates phantoms.
        pipeline: the registration to evaluate.
        weights: the pipeline's checkpoint, which supplies the HU window and the location of the training logs.
        automatic_mask_names: the names of the automatic masks that are scored in a case without labels; None for all.
    """

    options: EvaluationOptions
    cases: CaseSource
    pipeline: Pipeline
    weights: Checkpoint
    automatic_mask_names: Sequence[str] | None = None

    def _create_case_readers(self) -> dict[str, Callable[[], Case]]:
        if self.options.dataset_dir is not None:
            return {
                name: partial(self.cases.read_case, options) for name, options in self.cases.options_by_name.items()
            }
        if self.cases.input_files:
            raise InputError("--fixed is the atlas for the scans of --dataset_dir, so give that too")
        return {f"phantom_{seed}": partial(self.cases.create_phantom, seed) for seed in PHANTOM_SEEDS}

    def _list_correction_keys(self) -> list[str]:
        """Return the keys of the intensity corrections, which yield no step but are timed with the linear stages."""
        entries = [*self.pipeline.stages.items(), *self.pipeline.same_patient_stages.items()]
        return [key for key, stage in entries if isinstance(stage, IntensityCorrection)]

    @torch.no_grad()
    def _evaluate_case(self, name: str, case: Case, has_picture: bool) -> CaseEvaluation:
        options = self.options
        external_fields = {}
        if options.fields_dir:
            external_fields[EXTERNAL_METHOD] = read_field(_find_external_field(options.fields_dir, name))
        stopwatch = Stopwatch(self.pipeline.device)
        preprocessed, steps, forward = self.pipeline.estimate_forward_field(case, stopwatch)
        linear_steps = select_linear_steps(steps)
        window_hu = self.weights.settings["window_hu"]
        scorer = Scorer.from_case(
            case.to(self.pipeline.device), preprocessed, window_hu, options.labels, self.automatic_mask_names
        )
        fields = {
            UNREGISTERED_METHOD: steps[0].field,
            LINEAR_METHOD: linear_steps[-1].field,
            **external_fields,
            # Rounded like a DVF that was read from a file, so that both score the same.
            options.name: Field.from_displacement(forward.compute_displacement_lps(), forward.grid),
        }
        linear_stages = {"prepare", *self._list_correction_keys(), *(step.stage for step in linear_steps)}
        seconds = {
            LINEAR_METHOD: sum(stopwatch.seconds.get(stage, 0) for stage in linear_stages),
            options.name: stopwatch.seconds["registration"],
        }
        picture = BytesIO()
        if has_picture:
            step_fields = {step.name: step.field for step in steps}
            plot_steps(picture, scorer.images, scorer.masks, step_fields | external_fields)
        rows = [
            create_scored_row(name, method, scorer.has_user_labels, scorer.score_field(field), seconds.get(method))
            for method, field in fields.items()
        ]
        return CaseEvaluation(rows, picture.getvalue())

    def _describe_failure(self, name: str, error: Exception) -> str:
        """Return why the case `name` failed, without its patients' names and birth dates."""
        files = self.cases.options_by_name[name].get_input_files() if self.options.dataset_dir else {}
        return redact_text(describe_error(error), read_patient_headers(files.values()))

    def _evaluate_shard(self, readers: Mapping[str, Callable[[], Case]]) -> dict[str, CaseEvaluation]:
        """Evaluate this process's cases. A case that fails does not stop the others."""
        results = {}
        names_with_picture = list(readers)[: self.options.pictures]
        for name in create_progress_bar(distributed.get_shard(list(readers)), "case"):
            try:
                results[name] = self._evaluate_case(name, readers[name](), name in names_with_picture)
            except Exception as error:
                problem = self._describe_failure(name, error)
                results[name] = CaseEvaluation([create_failed_row(name, self.options.name, problem)])
        return results

    def _check_options(self) -> None:
        options = self.options
        if options.name in (UNREGISTERED_METHOD, LINEAR_METHOD, EXTERNAL_METHOD):
            raise InputError(f"--name {options.name} is taken; choose another")
        if options.fields_dir is not None and not options.fields_dir.is_dir():
            raise InputError(f"--fields_dir {options.fields_dir} is not a directory")

    def _read_baselines(self) -> tuple[list[CaseRow], dict[str, LossCurves]]:
        """Return the rows and the loss curves of the evaluation in `--against`, if there is one."""
        options = self.options
        rows, losses = comparison.read_evaluation(options.against) if options.against else ([], {})
        if any(row["method"] == options.name for row in rows):
            raise InputError(f"--against {options.against} already has a method {options.name}; give another --name")
        return rows, losses

    def _write_outputs(
        self,
        directory: OutputDirectory,
        results: Mapping[str, CaseEvaluation],
        rows: Sequence[CaseRow],
        baseline_losses: dict[str, LossCurves],
    ) -> list[str]:
        """Write the tables and figures, and return the lines of the summary to print."""
        losses = baseline_losses | {self.options.name: comparison.read_loss_curves(Path(self.weights.path).parent)}
        with directory.stage_replacement() as staging_directory:
            _write_pictures(staging_directory / PICTURE_DIRECTORY, results)
            summary = comparison.write_comparison(staging_directory, rows, losses, self.options.name)
        return [
            f"{row['metric']}, {row['method']}: {row['mean']:.4f} ± {row['sd'] or 0:.4f}"
            for row in summary
            if row["metric"] in PRINTED_METRICS
        ]

    def run(self) -> RunOutcome:
        """Evaluate all cases and write the comparison. With several processes, only rank 0 writes."""
        self._check_options()
        baseline_rows, baseline_losses = self._read_baselines()
        readers = self._create_case_readers()
        output_names = (*comparison.OUTPUT_NAMES, PICTURE_DIRECTORY)
        inputs = resolve_input_paths(self.cases.list_input_paths())
        lock = lock_output_directory(self.options.output_dir, RunKind.EVALUATION, output_names, inputs)
        with lock if distributed.get_rank() == 0 else nullcontext() as directory:
            if directory:
                directory.check_replaceable()
            gathered_results = distributed.all_gather_dict(self._evaluate_shard(readers))
            if not directory:
                return RunOutcome()
            results: dict[str, CaseEvaluation] = {name: gathered_results[name] for name in readers}
            problems = {name: result.problem for name, result in results.items() if result.problem is not None}
            error = describe_failed_cases(problems, len(results))
            if len(problems) == len(results):
                return RunOutcome(error=error)
            rows = [row for result in results.values() for row in result.rows]
            methods = {row["method"] for row in rows}
            all_rows = [row for row in baseline_rows if row["method"] not in methods] + rows
            summary_lines = self._write_outputs(directory, results, all_rows, baseline_losses)
        lines = [f"Scored {len(results) - len(problems)} of {len(results)} cases.", *summary_lines]
        if incomparable_names := comparison.find_incomparable_cases(baseline_rows, rows, UNREGISTERED_METHOD):
            lines.append(
                f"Warning: --against scored other files or labels for {', '.join(incomparable_names)}, "
                "so its methods are not comparable with this run's."
            )
        return RunOutcome([*lines, f"Tables and figures: {directory.path}"], error=error)
