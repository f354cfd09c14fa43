"""Filters along the last three axes of a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ctreg.cuda_graphs import cache_device_constants
from ctreg.ops.slabs import compute_by_slabs

SPATIAL_AXES = (-3, -2, -1)
BLOCK_WIDTH_VOXELS = 24
"""On a CPU, the non-zero band of a matrix is multiplied in blocks of about this width, so that the cost is linear."""
MIN_GAUSSIAN_WEIGHT = 1e-4
"""Smaller weights are set to zero: their products are denormal, and many times slower on a CPU."""


@cache_device_constants
def _upload_constant(values: bytes, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(np.frombuffer(values, np.float32).reshape(shape)).to(device, non_blocking=True)


def get_device_constant(values: ArrayLike, reference: Tensor) -> Tensor:
    """Return the host array `values` as float32 on the device of `reference`, without synchronizing that device.

    The tensor is cached, so callers must not modify it.
    """
    array = np.asarray(values, np.float32)
    return _upload_constant(array.tobytes(), array.shape, reference.device)


def multiply_axis(data: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Multiply one spatial axis of `data` by `matrix`.

    Args:
        data: (..., X, Y, Z).
        matrix: (output length, input length).
        axis: 0, 1 or 2, for X, Y or Z.
    """
    if axis == 2:
        return data @ matrix.T
    if axis == 1:
        return matrix.expand(*data.shape[:-2], -1, -1) @ data
    return (matrix.expand(*data.shape[:-3], -1, -1) @ data.flatten(-2)).unflatten(-1, data.shape[-2:])


def multiply_axes(data: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply the axes X, Y and Z of `data`, (..., X, Y, Z), by three (output length, input length) `matrices`.

    The axis that shrinks most is multiplied first.
    """
    for axis in sorted(range(3), key=lambda axis: matrices[axis].shape[0] / matrices[axis].shape[1]):
        data = multiply_axis(data, matrices[axis], axis)
    return data


@dataclass(frozen=True)
class BandedMatrix:
    """A banded matrix that filters or resamples one axis, stored as dense blocks of rows.

    Attributes:
        start: the index of the first input voxel that is read.
        input_length: the number of input voxels that are read.
        output_length: the number of output voxels.
        blocks: each block's first input index relative to `start`, and its weights. A matrix without blocks only crops.
    """

    start: int
    input_length: int
    output_length: int
    blocks: Sequence[tuple[int, Tensor]] = ()

    @classmethod
    def from_kernel(
        cls,
        centers: np.ndarray,
        radius: float,
        axis_length: int,
        compute_weights: Callable[[np.ndarray, np.ndarray], np.ndarray],
        device: torch.device,
    ) -> BandedMatrix:
        """Create the matrix of weighted means around evenly spaced `centers`.

        Args:
            centers: the continuous input index of each output voxel, (N,).
            radius: the kernel's support radius, in input voxels.
            axis_length: the number of input voxels.
            compute_weights: maps centers, (M, 1), and input indices, (K,), to weights, (M, K).
            device: the device of the weights.
        """
        step = max(np.ptp(centers) / len(centers), 1e-3)
        rows_per_block = (
            max(int(max(BLOCK_WIDTH_VOXELS, 2 * radius) / step), 8) if device.type == "cpu" else len(centers)
        )
        blocks, reference = [], torch.empty(0, device=device)
        for block_centers in np.array_split(centers[:, None], max(round(len(centers) / rows_per_block), 1)):
            low, high = np.clip([block_centers.min(), block_centers.max()], 0, axis_length - 1)
            first_index = max(int(low - radius) + 1, 0) if low >= radius else 0
            index = np.arange(first_index, min(int(np.ceil(high + radius)), axis_length))
            blocks.append((int(index[0]), get_device_constant(compute_weights(block_centers, index), reference)))
        start = min(offset for offset, _ in blocks)
        stop = max(offset + weights.shape[1] for offset, weights in blocks)
        return cls(start, stop - start, len(centers), [(offset - start, weights) for offset, weights in blocks])


def apply_separable_filter(data: Tensor, matrices: Sequence[BandedMatrix]) -> Tensor:
    """Multiply the axes X, Y and Z of `data`, (..., X, Y, Z), by three banded `matrices`.

    The axis that shrinks most is multiplied first. Boolean and integer inputs give float32.
    """
    for axis, matrix in zip(SPATIAL_AXES, matrices, strict=True):
        data = data.narrow(axis, matrix.start, matrix.input_length)
    data = data if data.is_floating_point() else data.float()
    for axis in sorted(range(3), key=lambda axis: matrices[axis].output_length / matrices[axis].input_length):
        products = [
            multiply_axis(data.narrow(SPATIAL_AXES[axis], offset, weights.shape[1]), weights, axis)
            for offset, weights in matrices[axis].blocks
        ]
        if products:
            data = products[0] if len(products) == 1 else torch.cat(products, SPATIAL_AXES[axis])
    return data


@cache_device_constants
def _create_gaussian_matrix(length: int, sigma: float, start: int, stop: int, device: torch.device) -> BandedMatrix:
    """Create rows `start` to `stop` of the normalized Gaussian filter for an axis of `length` voxels."""

    def compute_weights(centers: np.ndarray, index: np.ndarray) -> np.ndarray:
        weights = np.exp(-0.5 * ((index - centers) / sigma) ** 2)
        weights *= weights > MIN_GAUSSIAN_WEIGHT
        return weights / weights.sum(1, keepdims=True)

    return BandedMatrix.from_kernel(
        np.arange(start, stop), sigma * np.sqrt(-2 * np.log(MIN_GAUSSIAN_WEIGHT)), length, compute_weights, device
    )


def gaussian_blur(data: Tensor, sigma: ArrayLike) -> Tensor:
    """Smooth `data` with a Gaussian that is renormalized at the borders, so that constants are preserved.

    Args:
        data: (..., X, Y, Z).
        sigma: the standard deviation in voxels, as a scalar or per axis.
    """
    shape, (slab_sigma, *plane_sigmas) = data.shape[-3:], np.broadcast_to(sigma, 3).tolist()
    plane_matrices = [
        _create_gaussian_matrix(length, axis_sigma, 0, length, data.device)
        for length, axis_sigma in zip(shape[1:], plane_sigmas, strict=True)
    ]

    def compute_slab(rows: slice) -> Tensor:
        return apply_separable_filter(
            data, [_create_gaussian_matrix(shape[0], slab_sigma, rows.start, rows.stop, data.device), *plane_matrices]
        )

    return compute_by_slabs(compute_slab, shape, data, min_rows=8)


def compute_box_sum(data: Tensor, width: int) -> Tensor:
    """Sum `data`, (..., X, Y, Z), over a cube of odd `width` in voxels, with zero padding."""
    for axis in SPATIAL_AXES:
        length, total = data.shape[axis], data.clone()
        for step in range(1, min(width // 2, length - 1) + 1):
            total.narrow(axis, step, length - step).add_(data.narrow(axis, 0, length - step))
            total.narrow(axis, 0, length - step).add_(data.narrow(axis, step, length - step))
        data = total
    return data


def compute_box_max(data: Tensor, width: int) -> Tensor:
    """Compute the maximum of `data`, (..., X, Y, Z), over a cube of odd `width` in voxels, clipped at the borders.

    For a boolean mask this is a dilation.
    """
    for axis in SPATIAL_AXES:
        length, maximum = data.shape[axis], data.clone()
        for step in range(1, min(width // 2, length - 1) + 1):
            for target_start, source_start in ((step, 0), (0, step)):
                target = maximum.narrow(axis, target_start, length - step)
                torch.maximum(target, data.narrow(axis, source_start, length - step), out=target)
        data = maximum
    return data


def compute_box_mean(data: Tensor) -> Tensor:
    """Average `data`, (..., X, Y, Z), over a 3×3×3 window that is clipped at the borders."""
    return compute_box_sum(data, 3).div_(compute_box_sum(data.new_ones(data.shape[-3:]), 3))


def compute_laplacian(data: Tensor) -> Tensor:
    """Compute the negated 6-neighbor Laplacian of `data`, (..., X, Y, Z), with Neumann boundaries.

    This is the gradient of |∇data|² / 2.
    """
    result = data * 6
    for axis in SPATIAL_AXES:
        edge_count = data.shape[axis] - 1
        result.narrow(axis, 1, edge_count).sub_(data.narrow(axis, 0, edge_count))
        result.narrow(axis, 0, edge_count).sub_(data.narrow(axis, 1, edge_count))
        for face in (0, -1):
            result.select(axis, face).sub_(data.select(axis, face))
    return result


def downsample(data: Tensor) -> Tensor:
    """Average each 2×2×2 block of `data`, (..., X, Y, Z), whose spatial sizes must be even."""
    data = data[..., 0::2, :, :] + data[..., 1::2, :, :]
    data = data[..., 0::2, :] + data[..., 1::2, :]
    return (data[..., 0::2] + data[..., 1::2]).mul_(0.125)


def upsample(data: Tensor) -> Tensor:
    """Upsample `data`, (B, C, X, Y, Z), by a factor of two with trilinear interpolation."""
    for axis in (4, 3, 2):
        length = data.shape[axis]
        padded = torch.cat([data.narrow(axis, 0, 1), data, data.narrow(axis, length - 1, 1)], axis)
        halves = [data.lerp(padded.narrow(axis, start, length), 0.25) for start in (0, 2)]
        data = torch.stack(halves, axis + 1).flatten(axis, axis + 1)
    return data


def compute_central_difference(data: Tensor, axis: int) -> Tensor:
    """Compute data[i + 1] - data[i - 1] along the tensor dimension `axis` of `data`.

    This is twice the derivative, and zero on both faces. It does not support autograd.
    """
    interior_length = data.shape[axis] - 2
    result = torch.empty_like(data)
    torch.sub(
        data.narrow(axis, 2, interior_length),
        data.narrow(axis, 0, interior_length),
        out=result.narrow(axis, 1, interior_length),
    )
    result.select(axis, 0).zero_()
    result.select(axis, -1).zero_()
    return result
