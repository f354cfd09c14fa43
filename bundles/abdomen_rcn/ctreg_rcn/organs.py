"""Conversion of scans and label maps to windowed images and soft organ masks."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ctreg.data.scan import Scan
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.io.checkpoint import Checkpoint
from ctreg.ops.affine import transform_points
from ctreg.ops.sampling import add_affine_displacement
from ctreg.registration.pair import append_fov
from ctreg.tissue import AIR_HU, TYPICAL_FAT_HU
from ctreg.transforms.intensity import apply_window

TISSUE_THRESHOLD = 0.2
"""In window units, between fat and muscle."""

MIN_MASKED_ORGAN_RATIO = 0.85
"""A scan counts as masked to its organs if they make up this ratio of its tissue."""


def resample_windowed(hu: Volume, grid: Grid, window_hu: Sequence[float]) -> Volume:
    """Window a CT and then resample it, so that clipped and unclipped scans give the same result.

    Args:
        hu: The CT. NaN counts as air.
        grid: The grid of the result, which is 0 outside the scan.
        window_hu: The CT numbers that map to 0 and 1.
    """
    windowed = apply_window(hu.data.float().nan_to_num(AIR_HU), *window_hu)
    return hu.with_data(windowed).resample_to(grid, padding="zeros")


def get_windowed_image(scan: Scan, weights: Checkpoint) -> Volume:
    """Return the cached image of `scan` in the window, at the spacing and on the device of `weights`."""
    spacing_mm, window_hu = weights.settings["spacing_mm"], weights.settings["window_hu"]
    grid = scan.grid.to_canonical_isotropic(spacing_mm)
    return scan.get_cached(
        ("windowed", spacing_mm, *window_hu, str(weights.device)),
        lambda: resample_windowed(scan.image.to(weights.device), grid, window_hu),
    )


def is_ct(image: Volume) -> bool:
    """Return whether `image` has a value below that of fat, as every CT of a body in HU has."""
    return bool((image.data < TYPICAL_FAT_HU).any())


def crop_to_tissue(image: Volume) -> Volume:
    """Crop the windowed `image`, which must contain tissue, to that tissue with a margin of 10 mm."""
    tissue_box = image.with_data(image.data > TISSUE_THRESHOLD).compute_bounding_box()
    return image.crop(image.grid.crop_to_points(tissue_box.corners_lps, 10))


def crop_empty_slices(image: Volume) -> Volume:
    """Remove the end slices of the windowed `image` that are padded with air, since the patient does not end there."""
    tissue_area = (image.data > TISSUE_THRESHOLD).sum((0, 1, 2, 3))
    first, last = (tissue_area >= 0.2 * tissue_area.max()).nonzero()[[0, -1], 0].tolist()
    return image.crop(image.grid.get_subgrid((0, 0, first), (*image.grid.shape[:2], last + 1)))


def compute_label_box(labels: Volume, values: Iterable[int]) -> Grid:
    """Compute the bounding box of the `values` in `labels`, which must contain at least one of them."""
    return labels.with_data(torch.stack([labels.data == value for value in values]).any(0)).compute_bounding_box()


def compute_label_masks(labels: Volume, values: Sequence[int], grid: Grid) -> Volume:
    """Compute partial-volume masks of labels.

    Args:
        labels: The label map.
        values: The label value of each channel.
        grid: The grid of the result.
    """
    masks = [labels.with_data(labels.data == value).resample_to(grid, padding="zeros").data for value in values]
    return Volume(torch.cat(masks, dim=1), grid)


def compute_centroids(masks: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Compute the (C, 3) centroids in LPS mm and the (C,) voxel counts of the C soft `masks`."""
    profiles = [masks.data[0].sum(dim=axes).cpu().numpy() for axes in ((2, 3), (1, 3), (1, 2))]
    voxel_counts = masks.data[0].sum((1, 2, 3)).cpu().numpy()
    indices = [profile @ np.arange(profile.shape[1]) / voxel_counts.clip(min=1e-6) for profile in profiles]
    return transform_points(masks.grid.index_to_lps, np.transpose(indices)), voxel_counts


def compute_organ_fov(scan_grid: Grid, organs: Volume) -> Tensor:
    """Compute a field of view that keeps the truncation of an organ from being registered as its surface.

    Args:
        scan_grid: The grid of the scan.
        organs: The scan's soft organ masks, on an isotropic grid.

    Returns:
        A (1, 1, X, Y, Z) weight on the grid of `organs`: 0 beyond each face of the scan that truncates an organ, and 1
        elsewhere.
    """
    grid = organs.grid
    organ_box = organs.with_data(organs.data > 0.4).compute_bounding_box()
    corner_indices = transform_points(scan_grid.lps_to_index, organ_box.corners_lps)
    margin = 1 + grid.spacing_mm[0] / scan_grid.spacing_mm
    fov = torch.ones_like(organs.data[:, :1])
    is_truncated = [corner_indices.min(0) < margin - 0.5, corner_indices.max(0) > scan_grid.shape - margin - 0.5]
    if np.any(is_truncated):
        index = add_affine_displacement(fov.new_zeros(1, 3, *grid.shape), scan_grid.lps_to_index @ grid.index_to_lps)
        for is_upper_face, axis in np.argwhere(is_truncated):
            depth = scan_grid.shape[axis] - 0.5 - index[:, axis] if is_upper_face else index[:, axis] + 0.5
            fov *= (depth * (scan_grid.spacing_mm[axis] / grid.spacing_mm[0]) - 0.5).clamp(0, 1)
    return fov


def create_registration_channels(organs: Volume, image: Tensor | None, fov: Tensor) -> Volume:
    """Create the channels that the stages register, in the layout of `append_fov`.

    Args:
        organs: The soft organ masks.
        image: None to register the masks; or the windowed CT on their grid, to register it masked to the organs, as
            the paper does.
        fov: The field of view on that grid, (1, 1, X, Y, Z).
    """
    channels = organs.data if image is None else image * organs.data.sum(1, keepdim=True)
    return organs.with_data(append_fov(channels, fov))
