"""The calibration run: fit the uncertainty's error model for a bundle's weights, on simulated and real pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import cast

import numpy as np
import torch

from ctreg.api.options import RegistrationOptions
from ctreg.api.registrar import Registrar
from ctreg.data.case import Case
from ctreg.data.point_pairs import pair_points
from ctreg.data.scan import Scan
from ctreg.devices import Stopwatch
from ctreg.distributed import get_rank
from ctreg.errors import InputError
from ctreg.io.checkpoint import save_tensors
from ctreg.io.datasets import DatasetEntry, find_cases, select_cases_with_scan
from ctreg.io.scans import ScanSources, read_scan
from ctreg.io.tables import write_table
from ctreg.options import declare_option
from ctreg.progress import RunOutcome, create_progress_bar
from ctreg.quality.automatic_landmarks import match_points, select_keypoints
from ctreg.quality.uncertainty import UncertaintyEstimator
from ctreg.quality.uncertainty_fit import CoverageStatistics, PairSamples, calibrate_error_model, compute_coverage
from ctreg.registration.pipeline import Pipeline
from ctreg.simulation.ground_truth import GroundTruthCase
from ctreg.storage.atomic import stage_file
from ctreg.storage.digest import compute_digest, describe_component
from ctreg.storage.output_directory import lock_output_directory, resolve_input_paths
from ctreg.version import __version__

RUN_KIND = "calibration"
MODEL_NAME = "uncertainty.pt"
TABLE_NAME = "coverage.csv"
POINT_COUNT = 1500
PHANTOM_SEEDS = (100, 101)
MIN_USABLE_PAIR_COUNT = 50
REAL_PAIR_ROLES = ("fixed", "moving", "fixed_points", "moving_points", "start")
ABLATION_PERIOD = 23
DISABLED_STAGES = {3: ("network",), 7: ("refine",), 12: ("network",), 16: ("network", "refine"), 20: ("linear",)}
"""By a pair's index modulo `ABLATION_PERIOD`, the options that are switched off, as users may do."""


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(RegistrationOptions):
    """The options of the calibration run."""

    excluded_options = RegistrationOptions.list_options_except("dataset_dir", "output_dir", "checkpoint", "device")

    dataset_dir: Path | None = declare_option(None, "CTs of at least two patients, as for training; else phantoms")
    output_dir: Path = declare_option(
        "output", f"the directory of {MODEL_NAME}, and of the cache that a run resumes from"
    )
    pairs: int = declare_option(200, "the number of pairs to simulate and register")
    steps: int = declare_option(4000, "the number of optimiser steps in each fit")


@dataclass(frozen=True)
class CalibrationRun:
    """Simulates pairs, registers them, and fits the error model to their features and true errors.

    Attributes:
        options: the run's options.
        build_registrar: builds the bundle's registrar for other options.
        simulate_pair: returns a pair from a scan, a seed and the number of points in each tissue class.
        create_phantom: returns the scan of a phantom for a seed.
        uses_real_pairs: whether a case with two scans shows one patient twice, and so is registered as it is too.
    """

    options: CalibrationOptions
    build_registrar: Callable[[RegistrationOptions], Registrar]
    simulate_pair: Callable[[Scan, int, int], GroundTruthCase]
    create_phantom: Callable[[int], Scan]
    uses_real_pairs: bool = False

    @cached_property
    def _entries(self) -> list[DatasetEntry]:
        """The cases that have a fixed scan, or a stand-in for each phantom."""
        if self.options.dataset_dir is None:
            return [DatasetEntry({}, str(seed)) for seed in PHANTOM_SEEDS]
        cases = select_cases_with_scan(find_cases(self.options.dataset_dir, training=True))
        entries = [entry for entry in cases.values() if "fixed" in entry.files]
        if len({entry.patient for entry in entries}) < 2:
            raise InputError(f"--dataset_dir {self.options.dataset_dir} must hold CTs of at least two patients")
        return entries

    @cached_property
    def _patients(self) -> list[str]:
        return list(dict.fromkeys(entry.patient for entry in self._entries))

    @cached_property
    def _get_registrar(self) -> Callable[[Sequence[str]], Registrar]:
        """Returns the registrar with the given options switched off."""
        return cache(lambda names: self.build_registrar(replace(self.options, **dict.fromkeys(names, False))))  # type: ignore[arg-type]

    def _load_samples(
        self,
        files: Mapping[str, Path],
        patient_index: int,
        seed: int | None,
        disabled_options: Sequence[str],
        create_pair: Callable[[Registrar], GroundTruthCase],
    ) -> PairSamples:
        """Register a pair, unless the cache has its samples for the same `files`, `seed`, weights and settings."""
        registrar = self._get_registrar(disabled_options)
        settings = [describe_component(registrar.pipeline), registrar.weights.sha256, __version__]
        cache_path = self.options.output_dir / "cache" / f"{compute_digest(files, [seed, patient_index, *settings])}.pt"
        if not cache_path.exists():
            samples = sample_pair(registrar.pipeline, create_pair(registrar), patient_index, not disabled_options)
            with stage_file(cache_path) as staged_path:
                save_tensors(staged_path, asdict(samples))
        return PairSamples(**torch.load(cache_path, weights_only=True))

    def _load_simulated_samples(self, pair_index: int) -> PairSamples:
        """Sample a pair that is simulated from the first scan of the patient whose turn is `pair_index`."""
        patient_index = pair_index % len(self._patients)
        entry = next(entry for entry in self._entries if entry.patient == self._patients[patient_index])
        files = {role: path for role, path in entry.files.items() if role in ("fixed", "fixed_labels")}

        def simulate_pair(_: Registrar) -> GroundTruthCase:
            if files:
                scan = read_scan(ScanSources("--dataset_dir", files["fixed"], labels=files.get("fixed_labels")))
            else:
                scan = self.create_phantom(int(entry.patient))
            return self.simulate_pair(scan, pair_index, POINT_COUNT)

        disabled_options = DISABLED_STAGES.get(pair_index % ABLATION_PERIOD, ())
        return self._load_samples(files, patient_index, pair_index, disabled_options, simulate_pair)

    def _load_real_samples(self, entry: DatasetEntry) -> PairSamples:
        files = {role: path for role, path in entry.files.items() if role in REAL_PAIR_ROLES}

        def read_pair(registrar: Registrar) -> GroundTruthCase:
            case = registrar.cases.read_case(registrar.options.with_values(**files, **entry.options))
            return create_reference_pair(registrar.pipeline, case)

        return self._load_samples(files, self._patients.index(entry.patient), None, (), read_pair)

    def list_loaders(self) -> list[Callable[[], PairSamples]]:
        """Return a function for each real and each simulated pair that loads its samples."""
        real_entries = [entry for entry in self._entries if self.uses_real_pairs and "moving" in entry.files]
        return [
            *(partial(self._load_real_samples, entry) for entry in real_entries),
            *(partial(self._load_simulated_samples, index) for index in range(self.options.pairs)),
        ]

    def run(self) -> RunOutcome:
        """Write `MODEL_NAME`, and its coverage on held-out patients as `TABLE_NAME`."""
        if get_rank() > 0:
            return RunOutcome()
        if self.options.pairs < 2 or self.options.steps < 10:
            raise InputError("--pairs must be at least 2, and --steps at least 10")
        inputs = resolve_input_paths(path for entry in self._entries for path in entry.files.values())
        with lock_output_directory(self.options.output_dir, RUN_KIND, (MODEL_NAME, TABLE_NAME), inputs) as directory:
            directory.check_replaceable()
            pairs = [load() for load in create_progress_bar(self.list_loaders(), "pair")]
            calibration = calibrate_error_model(pairs, self.options.steps)
            statistics = compute_coverage(pairs, calibration)
            with directory.stage_replacement() as staging_directory:
                save_tensors(staging_directory / MODEL_NAME, calibration.model.state_dict())
                columns = [column.name for column in fields(CoverageStatistics)]
                write_table(staging_directory / TABLE_NAME, columns, map(astuple, statistics))
        return RunOutcome(
            [
                f"Fitted to {self.options.pairs} simulated and {len(pairs) - self.options.pairs} real pairs; "
                f"the bounds are scaled by {calibration.scale:.2f}.",
                *(
                    [f"That is only a trial: use {MIN_USABLE_PAIR_COUNT} pairs or more."]
                    * (len(pairs) < MIN_USABLE_PAIR_COUNT)
                ),
                "On held-out patients:",
                *map(_describe_coverage, statistics),
                f"Model: {directory.path / MODEL_NAME}",
            ]
        )


def _describe_coverage(row: CoverageStatistics) -> str:
    return (
        f"  {row.tissue}: coverage {row.coverage:.3f}, median error {row.median_error_mm:.2f} mm, "
        f"median bound {row.median_bound_mm:.2f} mm"
    )


@torch.no_grad()
def create_reference_pair(pipeline: Pipeline, case: Case) -> GroundTruthCase:
    """Return the real `case` with its own landmarks, or else with automatic ones.

    Those start from the registration by `pipeline` in the opposite direction, so they do not share a local minimum
    with the registration that they check.
    """
    if case.fixed.points and case.moving.points:
        return GroundTruthCase(case, {"landmarks": pair_points(case.fixed.points, case.moving.points)})
    swapped = case.swap_sides().to(pipeline.device)
    preprocessed, steps, _ = pipeline.estimate_forward_field(swapped, Stopwatch(pipeline.device))
    keypoints_lps = select_keypoints(preprocessed.pair, steps[-1].field, POINT_COUNT, np.random.default_rng(0))
    if not keypoints_lps:
        raise InputError(f"{case.fixed.name} and {case.moving.name} overlap too little for automatic landmarks")
    match = partial(match_points, swapped.fixed.image, swapped.moving.image, steps[-1].field)
    return GroundTruthCase(case, {tissue: (match(points), points) for tissue, points in keypoints_lps.items()})


@torch.no_grad()
def sample_pair(pipeline: Pipeline, pair: GroundTruthCase, patient_index: int, has_all_stages: bool) -> PairSamples:
    """Register a pair, and sample the uncertainty features and the error at its points.

    Args:
        pipeline: the bundle's pipeline, with an `UncertaintyEstimator`.
        pair: the scans and their corresponding points.
        patient_index: identifies its patient.
        has_all_stages: whether `pipeline` has no disabled stage.
    """
    preprocessed, steps, _ = pipeline.estimate_forward_field(pair.case, Stopwatch(pipeline.device))
    assert preprocessed.corrected_pair is not None
    features = cast(UncertaintyEstimator, pipeline.uncertainty).features(preprocessed.corrected_pair, steps)
    errors_mm = pair.compute_errors_mm(steps[-1].field)
    fixed_lps = np.concatenate([points for points, _ in pair.points_by_tissue.values()])
    return PairSamples(
        features.local.sample_points(fixed_lps).cpu(),
        features.context.sample_points(fixed_lps).cpu(),
        torch.from_numpy(np.concatenate(list(errors_mm.values()))).float(),
        [tissue for tissue, errors in errors_mm.items() for _ in errors],
        patient_index,
        has_all_stages,
    )
