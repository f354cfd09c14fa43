"""Training patients: their files, and their preprocessed volumes before augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ctreg.errors import InputError
from ctreg.geometry.grid import Grid
from ctreg.geometry.transform import create_full_fov
from ctreg.geometry.volume import Volume
from ctreg.io.datasets import find_cases
from ctreg.io.images import read_labels
from ctreg.io.scans import read_scan_labels, read_voxels
from ctreg.simulation.phantom import ABDOMEN_CENTER_LPS, create_phantom
from ctreg.training.cache import Volumes
from ctreg.transforms.intensity import require_hu
from ctreg.transforms.labels import get_label_values
from ctreg_rcn.context_masks import BODY_CHANNEL, FOV_CHANNEL, MASK_CHANNELS, create_context_volume
from ctreg_rcn.extent import Extent
from ctreg_rcn.organs import (
    MIN_MASKED_ORGAN_RATIO,
    TISSUE_THRESHOLD,
    compute_centroids,
    compute_label_box,
    compute_label_masks,
    crop_empty_slices,
    resample_windowed,
)


@dataclass(frozen=True)
class PatientSource:
    """The files of one labeled scan, or a phantom.

    Attributes:
        name: The case's name, or a phantom's seed.
        patient_id: The key by which the validation split keeps a patient's scans together.
        labels_path: The label map; None for a phantom.
        image_path: The CT; None for a phantom or a label map without a scan.
    """

    name: str
    patient_id: str
    labels_path: Path | None = None
    image_path: Path | None = None

    @property
    def files(self) -> dict[str, Path]:
        """The existing files by role."""
        paths = {"labels": self.labels_path, "scan": self.image_path}
        return {role: path for role, path in paths.items() if path is not None}

    @property
    def has_image(self) -> bool:
        """Whether there is a CT, either as a file or as a phantom."""
        return self.image_path is not None or self.labels_path is None


def find_patient_sources(dataset: Path) -> list[PatientSource]:
    """List each label map of `dataset` once. The two sides of a pair count as different patients.

    Raises:
        InputError: If a scan has no label map.
    """
    sources: dict[Path, PatientSource] = {}
    for case_name, entry in sorted(find_cases(dataset, training=True).items()):
        for side, name, patient_id in (
            ("fixed", case_name, entry.patient),
            ("moving", f"{case_name} (moving)", str(entry.files.get("moving_labels"))),
        ):
            image_path, labels_path = entry.files.get(side), entry.files.get(f"{side}_labels")
            if labels_path is not None:
                sources.setdefault(labels_path.resolve(), PatientSource(name, patient_id, labels_path, image_path))
            elif image_path is not None:
                raise InputError(f"{image_path} has no label map; training needs the organ labels of each scan")
    return list(sources.values())


def _read_volumes(source: PatientSource) -> tuple[Volume | None, Volume]:
    """Return the CT in HU, if there is one, and the label map."""
    if source.labels_path is None:
        return create_phantom(Grid.from_center((112, 84, 104), 3.0, ABDOMEN_CENTER_LPS), int(source.name))
    if source.image_path is None:
        return None, read_labels(source.labels_path)
    hu = read_voxels(source.image_path)[0]
    require_hu(hu.data, str(source.image_path))
    return hu, read_scan_labels(hu.grid, source.labels_path, str(source.labels_path))


def preprocess_patient(
    source: PatientSource, label_values: Sequence[int | None], settings: dict, device: torch.device
) -> Volumes:
    """Read and preprocess one patient.

    Args:
        source: The patient's files.
        label_values: The label value of each organ channel. None gives an empty channel.
        settings: The `settings` of model.json, of which `spacing_mm` and `window_hu` are used.
        device: The device to compute on.

    Returns:
        The attributes `organs`, `image` and `context` of a `Patient`, without those that it lacks.

    Raises:
        InputError: If the label map contains none of `label_values`, or the scan is not in HU.
    """
    spacing_mm, window_hu = settings["spacing_mm"], settings["window_hu"]
    hu, labels = _read_volumes(source)
    present_values = get_label_values(labels).intersection(label_values)
    if not present_values:
        expected_values = [value for value in label_values if value]
        raise InputError(f"{source.labels_path} contains none of the labels {expected_values}; see --organs")
    grid = (hu or labels).grid.to_canonical_isotropic(spacing_mm)
    organ_grid = grid.crop_to_points(compute_label_box(labels, present_values).corners_lps, margin_mm=2 * spacing_mm)
    channel_values = [-1 if value is None else value for value in label_values]
    organs = compute_label_masks(labels.to(device), channel_values, organ_grid)
    if hu is None:
        return {"organs": organs}

    uncropped_image = resample_windowed(hu.to(device), grid, window_hu)
    image = crop_empty_slices(uncropped_image)
    if float(organs.data.sum()) > MIN_MASKED_ORGAN_RATIO * int((image.data > TISSUE_THRESHOLD).sum()):
        return {"organs": organs, "image": uncropped_image}
    context = create_context_volume(image, window_hu, organs, create_full_fov(hu.grid))
    if context is None:
        return {"organs": organs, "image": image}
    context_masks = torch.cat([context.data[:, MASK_CHANNELS], context.data[:, FOV_CHANNEL]], dim=1)
    return {"organs": organs, "image": image, "context": context.with_data(context_masks)}


@dataclass(frozen=True)
class Patient:
    """A preprocessed training patient.

    Attributes:
        organs: One soft mask for each organ, cropped to the organs.
        image: The windowed CT, or None if there is only a label map.
        context: The spine and body masks in the layout of `append_fov`; None unless the CT shows the whole body.
        extent: The extent of all organs.
        centers_lps: The centroid of each organ in mm, (organs, 3).
        radii_mm: The radius of the sphere with each organ's volume, (organs,); 0 for an unlabeled organ.
    """

    organs: Volume
    image: Volume | None
    context: Volume | None
    extent: Extent
    centers_lps: np.ndarray
    radii_mm: np.ndarray

    @classmethod
    def from_volumes(cls, volumes: Volumes) -> Patient:
        """Measure the organs in `volumes`, the result of `preprocess_patient`."""
        organs = volumes["organs"]
        centers_lps, voxel_counts = compute_centroids(organs)
        radii_mm = np.cbrt(voxel_counts * organs.grid.spacing_mm.prod() * 3 / 4 / np.pi)
        extent = Extent.from_masks(organs)
        return cls(organs, volumes.get("image"), volumes.get("context"), extent, centers_lps, radii_mm)

    def compute_extent(self, is_selected: Tensor, use_context: bool) -> Extent:
        """Compute the extent of a subset of the organs, as inference does.

        Args:
            is_selected: Whether each organ belongs to the subset, (organs,).
            use_context: Whether the body mask, if there is one, gives the in-plane extent.
        """
        extent = Extent.from_masks(self.organs.with_data(self.organs.data[:, is_selected]))
        if use_context and self.context:
            return extent.with_body_cross_section(self.context.with_data(self.context.data[:, BODY_CHANNEL]))
        return extent
