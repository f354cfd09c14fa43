"""Resampling of tensors under an affine map of voxel indices."""

import math

import numpy as np
import torch
from torch import Tensor

from ctreg.cuda_graphs import cache_device_constants
from ctreg.ops.affine import create_affine
from ctreg.ops.filters import BandedMatrix, apply_separable_filter
from ctreg.ops.sampling import warp_tensor
from ctreg.ops.slabs import compute_by_slabs


@cache_device_constants
def _create_interpolation_matrix(
    input_length: int,
    output_length: int,
    step: float,
    start: float,
    antialias: bool,
    padding: str,
    device: torch.device,
) -> BandedMatrix:
    """Create the linear interpolation at `start` + `step` · i. `antialias` widens the kernel to `step`."""
    if step == 1 and start == round(start) and 0 <= start <= input_length - output_length:
        return BandedMatrix(round(start), output_length, output_length)
    width = max(abs(step), 1) if antialias else 1

    def compute_weights(centers: np.ndarray, index: np.ndarray) -> np.ndarray:
        weights = 1 - np.abs(centers.clip(0, input_length - 1) - index) / width
        weights *= weights > 1e-6
        weights /= weights.sum(1, keepdims=True)
        if padding == "zeros":
            weights *= (0.5 + np.minimum(centers + 0.5, input_length - 0.5 - centers) / width).clip(0, 1)
        return weights

    centers = start + step * np.arange(output_length)
    return BandedMatrix.from_kernel(centers, width, input_length, compute_weights, device)


def _resample_oblique(
    data: Tensor, matrix: np.ndarray, shape: tuple[int, ...], antialias: bool, padding: str
) -> Tensor:
    if antialias:
        input_size = np.array(data.shape[2:])
        reduced_size = np.ceil(input_size / np.linalg.norm(matrix[:3, :3], axis=1).clip(min=1) - 1e-3).astype(int)
        reduced_to_input = create_affine(np.diag(input_size / reduced_size), (input_size / reduced_size - 1) / 2)
        data = resample_tensor(data, reduced_to_input, tuple(reduced_size.tolist()), antialias)
        matrix = np.linalg.inv(reduced_to_input) @ matrix
    data = data.float()
    return warp_tensor(data, data.new_zeros(3, 1, 1, 1).expand(len(data), 3, *shape), matrix, padding=padding)


def _permute_axes(data: Tensor, order: np.ndarray) -> Tensor:
    """Permute the spatial axes to `order`. Two copies that move one axis each are faster than a single copy."""
    data = data.movedim(2 + int(order[2]), 4).contiguous()
    return data if order[0] < order[1] else data.transpose(2, 3).contiguous()


def is_separable(matrix: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Return whether the 4×4 `matrix` maps each axis of an output of `shape` parallel to a distinct input axis."""
    steps = np.abs(matrix[:3, :3])
    order = steps.argmax(1)
    drift = steps @ shape - steps[range(3), order] * np.array(shape)[order]
    return sorted(order) == [0, 1, 2] and drift.max() <= 1e-3


def resample_tensor(
    data: Tensor, matrix: np.ndarray, shape: tuple[int, ...], antialias: bool = False, padding: str = "border"
) -> Tensor:
    """Sample `data` trilinearly at `matrix` · index, for each index of `shape`.

    Parallel axes take a separable path, which is much faster.

    Args:
        data: (B, C, X, Y, Z).
        matrix: the 4×4 map from output indices to input indices.
        shape: the spatial shape of the output.
        antialias: whether to average over the input voxels where the output is coarser.
        padding: "border" or "zeros".
    """
    if not is_separable(matrix, shape):
        return _resample_oblique(data, matrix, shape, antialias, padding)
    order = np.abs(matrix[:3, :3]).argmax(1)  # For each input axis, the parallel output axis.
    inverse_order, input_size = np.argsort(order), data.shape[2:]
    steps, starts = matrix[range(3), order].round(9).tolist(), matrix[:3, 3].round(5).tolist()
    is_upsampling = math.prod(shape) > math.prod(input_size)  # The axes are permuted on the smaller tensor.
    slab_axis, *plane_axes = inverse_order if is_upsampling else range(3)

    def get_axis_matrix(input_axis: int, rows: slice) -> BandedMatrix:
        start = round(starts[input_axis] + steps[input_axis] * rows.start, 5)
        return _create_interpolation_matrix(
            input_size[input_axis], rows.stop - rows.start, steps[input_axis], start, antialias, padding, data.device
        )

    source = _permute_axes(data, inverse_order) if is_upsampling else data
    plane_matrices = [get_axis_matrix(input_axis, slice(0, shape[order[input_axis]])) for input_axis in plane_axes]
    working_shape = (
        shape[order[slab_axis]],
        *(max(plane_matrix.output_length, plane_matrix.input_length) for plane_matrix in plane_matrices),
    )
    result = compute_by_slabs(
        lambda rows: apply_separable_filter(source, [get_axis_matrix(slab_axis, rows), *plane_matrices]),
        working_shape,
        data,
    )
    return result.contiguous() if is_upsampling else _permute_axes(result, inverse_order)
