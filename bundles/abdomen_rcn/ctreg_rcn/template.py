"""The template run: the mean shape and mean intensity of the scans of a data set."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ctreg import distributed
from ctreg.api.registrar import Registrar
from ctreg.data.case import Case
from ctreg.data.scan import Scan
from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.geometry.fold_correction import MINIMAL_FOLD_CORRECTION
from ctreg.geometry.grid import Grid
from ctreg.geometry.inverse import invert_field
from ctreg.geometry.volume import Volume
from ctreg.io.images import write_image
from ctreg.io.scans import ScanSources, read_scan
from ctreg.io.tables import write_json
from ctreg.progress import RunOutcome
from ctreg.results.provenance import FORMAT_VERSION
from ctreg.storage.output_directory import lock_output_directory, resolve_input_paths
from ctreg.tissue import AIR_HU
from ctreg.transforms.labels import smooth_labels
from ctreg.transforms.warping import resample_labels, warp_labels
from ctreg_rcn.fusion import PropagatedLabels, fuse_labels
from ctreg_rcn.options import TemplateOptions
from ctreg_rcn.population import GroupRegistration, find_scans, list_scan_files, reject_empty_label_maps
from ctreg_rcn.results import TemplateMetrics

RUN_KIND = "template"
IMAGE_NAME = "template.nii.gz"
LABELS_NAME = "labels.nii.gz"
SEGMENTATION_NAME = "found_organs.nii.gz"
METRICS_NAME = "metrics.json"
OUTPUT_NAMES = (IMAGE_NAME, LABELS_NAME, SEGMENTATION_NAME, METRICS_NAME)

MIN_SPACING_MM = 1.0
MAX_SPACING_MM = 5.0
FIELD_SPACING_MM = 8.0
IN_PLANE_MARGIN_MM = 40.0
LABEL_SIGMA_VOXELS = 0.8
"""Smooths the jagged surfaces of labels that were resampled twice."""


def _clamp_padding(image: Volume) -> Volume:
    """Replace NaN and the scanner's padding values, which would lower the mean, with air."""
    return image.with_data(image.data.float().nan_to_num(AIR_HU).clamp(min=AIR_HU))


def _create_initial_template(scan: Scan, spacing_mm: float) -> Scan:
    """Resample `scan` to a canonical isotropic grid with an in-plane margin for larger patients."""
    grid = scan.grid.to_canonical_isotropic(spacing_mm)
    margin_voxels = np.array([1, 1, 0]) * round(IN_PLANE_MARGIN_MM / spacing_mm)
    grid = grid.get_subgrid(-margin_voxels, grid.shape + margin_voxels)
    hu = _clamp_padding(scan.image)
    background_hu = hu.data.min()
    image = hu.with_data(hu.data - background_hu).resample_to(grid, padding="zeros").data + background_hu
    return Scan(Volume(image, grid), scan.labels and resample_labels(scan.labels, grid), name=scan.name)


def _compute_shape_update(mean_displacement_lps: torch.Tensor, field_grid: Grid, grid: Grid) -> Field:
    """Compute the field on `grid` from the mean shape to the current template, without the mean translation."""
    centered = mean_displacement_lps - mean_displacement_lps.mean((2, 3, 4), keepdim=True)
    template_to_mean = MINIMAL_FOLD_CORRECTION(Field.from_displacement(centered, field_grid), field_grid).field
    return invert_field(template_to_mean).resample_to(grid)


def _update_template(template: Scan, group: GroupRegistration, has_labels: bool) -> Scan | None:
    """Register each scan with `template`, and return their mean in the mean shape, or None if all of them fail.

    The result has the fused label maps if `has_labels`, and otherwise the fused automatic segmentations.
    """
    grid = template.grid
    field_grid = grid.to_canonical_isotropic(FIELD_SPACING_MM)
    hu_sum = torch.zeros(1, 1, *grid.shape)
    scan_count = torch.zeros(1, 1, *grid.shape)
    background_hu = np.inf
    displacements_lps = []
    propagated = {}
    for name, scan, registration in group.register_scans(lambda scan: Case(template, scan)):
        transform = registration.transform
        hu = _clamp_padding(scan.image)
        is_in_fov = transform.compute_common_fov(grid) > 0.99
        hu_sum += transform.forward.to("cpu").warp_volume(hu).data * is_in_fov
        scan_count += is_in_fov
        background_hu = min(background_hu, float(hu.data.min()))
        displacements_lps.append(transform.coarse_forward.resample_to(field_grid).compute_displacement_lps().cpu())
        segmentation = registration.preprocessed.segmentations[1]
        labels = segmentation.to_label_map() if segmentation and not has_labels else scan.labels
        if labels:
            propagated[name] = PropagatedLabels.from_transform(labels, transform)
    if not displacements_lps:
        return None

    mean_to_template = _compute_shape_update(torch.stack(displacements_lps).mean(0), field_grid, grid)
    sums = mean_to_template.warp_volume(Volume(torch.cat([hu_sum, scan_count], dim=1), grid))
    hu_sum, scan_count = sums.data.split(1, dim=1)
    image = Volume(torch.where(scan_count > 0.1, hu_sum / scan_count, background_hu), grid)
    if not propagated:
        return Scan(image, name="the template")
    if has_labels:
        fused, _ = group.check_and_fuse_labels(propagated, image)
    else:
        fused, _ = fuse_labels(list(propagated.values()), image)
    smoothed = smooth_labels(warp_labels(mean_to_template, fused), np.full(3, LABEL_SIGMA_VOXELS))
    return Scan(image, smoothed, name="the template")


def _write_template(output_directory: Path, template: Scan, has_labels: bool) -> None:
    write_image(output_directory / IMAGE_NAME, template.image.with_data(template.image.data.round().short()))
    if template.labels:
        write_image(output_directory / (LABELS_NAME if has_labels else SEGMENTATION_NAME), template.labels)


@dataclass(frozen=True)
class TemplateRun:
    """Iterative construction of an unbiased population template.

    Attributes:
        registrar: Registers each scan with the current template.
        options: The options of the run.
    """

    registrar: Registrar
    options: TemplateOptions

    def _find_scans(self) -> dict[str, ScanSources]:
        """Validate the options, and return the scans of `--dataset_dir` by name."""
        options = self.options
        if options.dataset_dir is None:
            raise InputError("a template needs --dataset_dir, the scans")
        if options.rounds < 1 or not MIN_SPACING_MM <= options.spacing_mm <= MAX_SPACING_MM:
            raise InputError(
                f"--rounds must be at least 1, and --spacing_mm from {MIN_SPACING_MM:g} to {MAX_SPACING_MM:g}; they "
                f"are {options.rounds} and {options.spacing_mm:g}"
            )
        scans = find_scans(options.dataset_dir, "--dataset_dir")
        if len(scans) < 2:
            raise InputError(f"--dataset_dir {options.dataset_dir} must contain at least two scans, not {len(scans)}")
        return scans

    def _build_template(self, scans: dict[str, ScanSources], has_labels: bool) -> tuple[Scan | None, GroupRegistration]:
        """Return the template, or None if all scans of a round failed, and the last round's registrations."""
        template = _create_initial_template(read_scan(next(iter(scans.values()))), self.options.spacing_mm)
        for _ in range(self.options.rounds):
            group = GroupRegistration(self.registrar, scans)
            updated_template = _update_template(template, group, has_labels)
            if updated_template is None:
                return None, group
            template = updated_template
        return template, group

    def run(self) -> RunOutcome:
        """Build the template and write the output directory. The outcome is a failure if every scan failed."""
        options = self.options
        scans = self._find_scans()
        if distributed.get_rank() > 0:
            return RunOutcome()
        unlabeled_count = sum(sources.labels is None for sources in scans.values())
        has_labels = unlabeled_count < len(scans)
        input_paths = resolve_input_paths(list_scan_files(scans))
        with lock_output_directory(options.output_dir, RUN_KIND, OUTPUT_NAMES, input_paths) as output_directory:
            output_directory.check_replaceable()
            reject_empty_label_maps(scans)
            template, group = self._build_template(scans, has_labels)
            notes = group.describe_problems()
            if has_labels and unlabeled_count:
                notes.append(
                    f"{unlabeled_count} of the scans have no label map and do not contribute to {LABELS_NAME}."
                )
            metrics = TemplateMetrics(
                **self.registrar.get_provenance(options).get_fields(),
                format_version=FORMAT_VERSION,
                verdict=group.verdict,
                scans=group.scan_verdicts,
                notes=notes,
            )
            with output_directory.stage_replacement() as staging_directory:
                if template:
                    _write_template(staging_directory, template, has_labels)
                write_json(staging_directory / METRICS_NAME, metrics.to_json())

        lines = [f"Averaged {group.accepted_count} of {len(scans)} scans.", *notes, f"Verdict: {metrics.verdict}."]
        if template:
            lines.append(f"Template: {output_directory.path / IMAGE_NAME}")
        return RunOutcome(lines, metrics.verdict == "fail")
