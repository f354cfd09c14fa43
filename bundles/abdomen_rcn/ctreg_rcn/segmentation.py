"""The segmentation run: register several atlases with a scan, and fuse their propagated labels."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ctreg import distributed
from ctreg.analysis.notes import describe_unmatched_labels
from ctreg.api.registrar import Registrar
from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.volume import Volume
from ctreg.io.images import write_image
from ctreg.io.scans import ScanSources, read_scan
from ctreg.io.tables import write_json
from ctreg.metrics.scores import compute_label_dice
from ctreg.progress import RunOutcome
from ctreg.results.provenance import FORMAT_VERSION
from ctreg.storage.output_directory import lock_output_directory, resolve_input_paths
from ctreg.transforms.labels import get_label_values
from ctreg.transforms.warping import resample_labels
from ctreg_rcn.fusion import PropagatedLabels
from ctreg_rcn.options import SegmentationOptions
from ctreg_rcn.population import GroupRegistration, find_scans, list_scan_files, reject_empty_label_maps
from ctreg_rcn.results import FusedLabel, SegmentationMetrics

RUN_KIND = "segmentation"
LABELS_NAME = "labels.nii.gz"
AGREEMENT_NAME = "agreement.nii.gz"
METRICS_NAME = "metrics.json"
OUTPUT_NAMES = (LABELS_NAME, AGREEMENT_NAME, METRICS_NAME)


def _measure_labels(labels: Volume, values: Collection[int], guiding_values: Collection[int]) -> list[FusedLabel]:
    present_values, counts = labels.data[labels.data > 0].unique(return_counts=True)
    voxel_counts = dict(zip(present_values.tolist(), counts.tolist(), strict=True))
    return [
        FusedLabel(
            value=value,
            volume_ml=float(voxel_counts.get(value, 0) * labels.grid.voxel_ml),
            is_propagated_only=value not in guiding_values,
        )
        for value in sorted(values)
    ]


def _add_dice(metrics: SegmentationMetrics, labels: Volume, ground_truth: Volume) -> SegmentationMetrics:
    """Return `metrics` with the Dice of the fused `labels` for the values of `ground_truth` that an atlas has."""
    atlas_values = {label.value for label in metrics.labels}
    true_values = get_label_values(ground_truth)
    true_labels = resample_labels(ground_truth, labels.grid).data
    dice = compute_label_dice(true_labels, labels.data, sorted(true_values & atlas_values))
    notes = list(metrics.notes)
    if unscored_values := ", ".join(map(str, sorted(true_values - atlas_values))):
        notes.append(f"Label {unscored_values} of --moving_labels is in no atlas and was not scored.")
    return metrics.replace(dice=dice, notes=notes)


@dataclass(frozen=True)
class SegmentationRun:
    """Multi-atlas segmentation of one scan.

    Attributes:
        registrar: Registers each atlas with the scan.
        options: The options of the run.
    """

    registrar: Registrar
    options: SegmentationOptions

    def _find_atlases(self) -> dict[str, ScanSources]:
        """Return the scans of `--atlases` by name, without the scan to segment."""
        scan_path, dataset = self.options.moving, self.options.atlases
        if not isinstance(scan_path, Path) or dataset is None:
            raise InputError("segmentation needs --moving, the scan, and --atlases, scans with label maps")
        atlases = {
            name: sources
            for name, sources in find_scans(dataset, "--atlases").items()
            if Path(str(sources.image)).resolve() != scan_path.resolve()
        }
        if unlabeled_names := [name for name, sources in atlases.items() if sources.labels is None]:
            raise InputError(f"the atlas {unlabeled_names[0]} has no label map")
        if not atlases:
            raise InputError(f"--atlases {dataset} contains no scan besides --moving")
        return atlases

    def _create_metrics(self, group: GroupRegistration) -> SegmentationMetrics:
        return SegmentationMetrics(
            **self.registrar.get_provenance(self.options).get_fields(),
            format_version=FORMAT_VERSION,
            verdict=group.verdict,
            atlases=group.scan_verdicts,
            notes=group.describe_problems(),
        )

    def _segment_scan(self, scan: Scan, group: GroupRegistration, output_directory: Path) -> SegmentationMetrics:
        """Register the atlases and, unless all of them fail, write the fused labels and their agreement."""
        unlabeled_scan = replace(scan, labels=None)
        propagated = {}
        guiding_values: set[int] = set()
        notes = []
        for name, atlas, registration in group.register_scans(lambda atlas: Case(atlas, unlabeled_scan)):
            assert atlas.labels is not None
            propagated[name] = PropagatedLabels.from_transform(atlas.labels, registration.transform.swap_sides())
            if torch.equal(atlas.image.data, scan.image.data):
                notes.append(f"The atlas {name} is a copy of the scan itself, so the Dice is not an independent check.")
            if matched_labels := registration.preprocessed.matched_labels:
                guiding_values |= matched_labels[0]
        if not propagated:
            return self._create_metrics(group)

        labels, agreement = group.check_and_fuse_labels(propagated, scan.image)
        write_image(output_directory / LABELS_NAME, labels)
        write_image(output_directory / AGREEMENT_NAME, agreement)
        values = set[int]().union(*(atlas.values for atlas in propagated.values()))
        notes += describe_unmatched_labels(values - guiding_values, "atlases")
        metrics = self._create_metrics(group)
        metrics = metrics.replace(labels=_measure_labels(labels, values, guiding_values), notes=metrics.notes + notes)
        return _add_dice(metrics, labels, scan.labels) if scan.labels else metrics

    def run(self) -> RunOutcome:
        """Segment the scan and write the output directory. The outcome is a failure if every atlas failed."""
        options = self.options
        group = GroupRegistration(self.registrar, self._find_atlases())
        if distributed.get_rank() > 0:
            return RunOutcome()
        input_paths = resolve_input_paths([*options.get_input_files().values(), *list_scan_files(group.scans)])
        with lock_output_directory(options.output_dir, RUN_KIND, OUTPUT_NAMES, input_paths) as output_directory:
            output_directory.check_replaceable()
            reject_empty_label_maps(group.scans)
            with output_directory.stage_replacement() as staging_directory:
                metrics = self._segment_scan(read_scan(options.moving_sources), group, staging_directory)
                write_json(staging_directory / METRICS_NAME, metrics.to_json())

        lines = [f"Fused {group.accepted_count} of {len(metrics.atlases)} atlases.", *metrics.notes]
        if metrics.dice is not None and metrics.dice.mean is not None:
            lines.append(f"Dice against --moving_labels: {metrics.dice.mean:.3f}")
        lines.append(f"Verdict: {metrics.verdict}.")
        if metrics.has_field("labels"):
            lines.append(f"Labels: {output_directory.path / LABELS_NAME}")
        return RunOutcome(lines, metrics.verdict == "fail")
