"""Warping of images and label maps by a field, with the conventions of ITK's resampler."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from ctreg.errors import InputError
from ctreg.geometry.field import Field
from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.sampling import compute_normalized_coordinates, sample_normalized
from ctreg.ops.slabs import concatenate_slabs
from ctreg.transforms.labels import smooth_labels

MAX_NEAREST_UPSAMPLING = 1.4
"""Labels are smoothed when they are warped to a grid that is finer by more than this factor."""
SMOOTHING_SIGMA_VOXELS = 0.6
"""The sigma of that smoothing, in voxels of the input label map."""

INTERPOLATIONS = {"nearest": "nearest", "linear": "bilinear", "cubic": "spline"}
"""The mode of `_interpolate_values` for each value of the `interpolation` option."""


def _compute_spline_coefficients(values: Tensor) -> Tensor:
    channels = [ndimage.spline_filter(channel, output=np.float32, mode="mirror") for channel in values[0].cpu().numpy()]
    return torch.from_numpy(np.stack(channels))[None]


def _interpolate_values(values: Tensor, coordinates: Tensor, mode: str) -> Tensor:
    """Interpolate `values`, which for "spline" are cubic B-spline coefficients. Only SciPy supports those in 3D."""
    if mode != "spline":
        return sample_normalized(values, coordinates, mode)
    index = (((coordinates[0].flip(0).cpu() + 1) * torch.tensor(values.shape[2:]).view(3, 1, 1, 1) - 1) / 2).numpy()
    channels = [
        ndimage.map_coordinates(channel, index, mode="mirror", prefilter=False) for channel in values[0].numpy()
    ]
    return torch.from_numpy(np.stack(channels))[None].to(coordinates.device)


def _warp_values(field: Field, values: Tensor, source: Volume, mode: str, fill_value: float | Tensor) -> Volume:
    """Warp `values`, which lie on the grid of `source`, and convert the result to the dtype of `source`."""
    dtype = torch.float32 if mode == "spline" else source.data.dtype  # A spline overshoots an integer type's range.

    def warp_slab(slab: Field) -> Tensor:
        matrix = source.grid.lps_to_index @ field.linear @ slab.grid.index_to_lps
        coordinates = compute_normalized_coordinates(slab.deformation, matrix, source.grid.shape)
        samples = _interpolate_values(values, coordinates, mode)
        samples = torch.where(coordinates.abs_().amax(1, keepdim=True) <= 1, samples, fill_value)
        return (samples if dtype.is_floating_point else samples.round_()).to(dtype)

    return Volume(concatenate_slabs(map(warp_slab, field.iterate_slabs()), field.grid.shape[0]), field.grid)


def warp_image(field: Field, image: Volume, fill_value: float | None = None, interpolation: str = "linear") -> Volume:
    """Warp an image to the grid of `field`. It keeps its dtype, except that cubic interpolation gives float32.

    Args:
        field: the map from the output frame to the frame of `image`.
        image: the input; non-finite values are replaced by their channel's minimum.
        fill_value: the value outside `image`; None is each channel's minimum.
        interpolation: "nearest", "linear" or "cubic".

    Raises:
        InputError: `interpolation` is unknown.
    """
    if interpolation not in INTERPOLATIONS:
        raise InputError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {interpolation!r}")
    mode, values = INTERPOLATIONS[interpolation], image.data.to(field.device).float()
    minimum = values.amin((2, 3, 4), keepdim=True)
    if not values.sum().isfinite():
        minimum = values.nan_to_num(torch.inf, torch.inf, torch.inf).amin((2, 3, 4), keepdim=True)
        values = torch.where(values.isfinite(), values, minimum)
    values = _compute_spline_coefficients(values) if mode == "spline" else values
    return _warp_values(field, values, image, mode, minimum if fill_value is None else fill_value)


def _warp_labels_nearest(field: Field, labels: Volume) -> Volume:
    """Warp by nearest neighbor from the labels' bounding box, so that rounding is independent of the background."""
    labels = labels.to(field.device)
    if labels.data.count_nonzero():
        box = labels.compute_bounding_box()
        padded_box = box.get_subgrid((-1, -1, -1), np.add(box.shape, 1))
        labels = Volume(functional.pad(labels.crop(box).data, (1,) * 6), padded_box)
    return _warp_values(field, labels.data.float(), labels, "nearest", 0.0)


def warp_labels(field: Field, labels: Volume) -> Volume:
    """Warp `labels` to the grid of `field` by nearest neighbor, smoothed on a finer grid. No new value appears."""
    nearest = _warp_labels_nearest(field, labels)
    # The size of an input voxel in output voxels, along each output axis.
    upsampling_factors = np.linalg.norm(field.grid.lps_to_index[:3, :3] @ labels.grid.steps_mm, axis=1)
    if upsampling_factors.max() <= MAX_NEAREST_UPSAMPLING:
        return nearest
    return smooth_labels(nearest, SMOOTHING_SIGMA_VOXELS * np.sqrt((upsampling_factors**2 - 1).clip(min=0.01)))


def _create_identity_field(grid: Grid, device: torch.device) -> Field:
    return Field(torch.zeros(1, 3, 1, 1, 1, device=device).expand(1, 3, *grid.shape), grid, np.eye(4))


def resample_labels_smoothly(labels: Volume, grid: Grid) -> Volume:
    """Resample automatic `labels` to a `grid` in the same frame, with smoothing if that grid is finer."""
    return warp_labels(_create_identity_field(grid, labels.data.device), labels)


def resample_labels(labels: Volume, grid: Grid) -> Volume:
    """Resample a user's `labels` to a `grid` in the same frame by nearest neighbor, with background outside."""
    if labels.grid.is_close(grid):
        return labels
    return _warp_labels_nearest(_create_identity_field(grid, labels.data.device), labels)
