"""Interpolation at voxel indices.

Data has shape (B, C, X, Y, Z). Indices and displacements have shape (B, 3, X, Y, Z), in voxels,
with component i along spatial axis i.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctreg.ops.affine import create_affine
from ctreg.ops.filters import get_device_constant
from ctreg.ops.slabs import compute_by_slabs


def transform_vectors(matrix: np.ndarray, vectors: Tensor) -> Tensor:
    """Apply the linear part of `matrix` to `vectors` of shape (B, 3, ...).

    Args:
        matrix: 3×3 or 4×4, or R selected rows of such a matrix, which give a result of shape (B, R, ...).
        vectors: returned without a copy if the linear part is the identity.
    """
    scales = matrix.diagonal()[:3]
    diagonal = np.diag(scales)
    if len(matrix) >= 3 and abs(matrix[:3, :3] - diagonal).max() <= 1e-9:
        is_identity = abs(scales - 1).max() <= 1e-9
        return (
            vectors
            if is_identity
            else vectors * get_device_constant(scales, vectors).view(3, *[1] * (vectors.ndim - 2))
        )
    columns = get_device_constant(matrix[:3, :3].T, vectors).view(3, -1, *[1] * (vectors.ndim - 2))
    x, y, z = vectors.split(1, dim=1)
    return (columns[0] * x).addcmul_(columns[1], y).addcmul_(columns[2], z)


def add_affine_displacement(vectors: Tensor, matrix: np.ndarray) -> Tensor:
    """Add `matrix` · index to the vector at each voxel index.

    Args:
        vectors: (B, R, X, Y, Z).
        matrix: 4×4 for R = 3, or R selected rows of such a matrix.
    """
    i, j, k, shift = get_device_constant(matrix[:3].T, vectors).view(4, -1, 1, 1, 1)
    x, y, z = (torch.arange(n, device=vectors.device) for n in vectors.shape[2:])
    return (vectors + (j * y[:, None] + k * z)).add_(i * x[:, None, None] + shift)


def create_centered_indices(reference: Tensor) -> Tensor:
    """Create the voxel indices of `reference`, (B, C, X, Y, Z), relative to its center, as (3, X, Y, Z)."""
    # A cumulative sum, because tracing would record the device of `arange` as a constant.
    indices = [reference.new_ones(n, dtype=torch.float32).cumsum(0) for n in reference.shape[2:]]
    return torch.stack(torch.meshgrid(*(index - index.mean() for index in indices), indexing="ij"))


def get_index_to_normalized(shape: tuple[int, ...]) -> np.ndarray:
    """Return the 4×4 map from the indices of a volume of `shape` to `grid_sample`'s normalized coordinates.

    These run from -1 to 1 across the extent, with the last axis first.
    """
    size = np.array(shape)
    return create_affine(np.diag(2 / size), 1 / size - 1)[[2, 1, 0, 3]]


def _call_grid_sample(data: Tensor, coordinates: Tensor, mode: str, padding: str) -> Tensor:
    data = data.expand(coordinates.shape[0], -1, -1, -1, -1)
    return functional.grid_sample(data, coordinates.movedim(1, -1), mode, padding, align_corners=False)


def sample_normalized(data: Tensor, coordinates: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
    """Sample `data` at normalized coordinates. All 3D interpolation by `grid_sample` goes through this function.

    Args:
        data: (B, C, X, Y, Z); a batch of one is broadcast.
        coordinates: (B, 3, X', Y', Z'), as `get_index_to_normalized` defines them.
        mode: "bilinear" (trilinear in 3D) or "nearest".
        padding: "border" or "zeros".

    Returns:
        The samples, (B, C, X', Y', Z').
    """
    # On a CPU, grid_sample parallelizes over the batch only, so a single item is split into one chunk per thread.
    is_single_cpu_item = data.device.type == "cpu" and not torch.jit.is_tracing() and len(coordinates) == 1
    chunk_count = torch.get_num_threads() if is_single_cpu_item and coordinates.numel() > 0 else 1
    if chunk_count == 1:
        return _call_grid_sample(data, coordinates, mode, padding)
    point_count = coordinates[0, 0].numel()
    pad_count = -point_count % chunk_count
    padded = functional.pad(coordinates.flatten(2), (0, pad_count)) if pad_count else coordinates
    chunks = padded.reshape(3, chunk_count, 1, 1, -1).transpose(0, 1)
    values = _call_grid_sample(data, chunks, mode, padding).transpose(0, 1).flatten(1)
    return values[:, :point_count].unflatten(1, coordinates.shape[2:])[None]


def sample_indices(data: Tensor, index: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
    """Sample `data` at continuous voxel indices.

    Args:
        data: (B, C, X, Y, Z).
        index: (B, 3, X', Y', Z').
        mode: "bilinear" or "nearest".
        padding: "border" or "zeros".
    """
    matrix = get_index_to_normalized(data.shape[2:])
    scale, shift = get_device_constant([matrix[:3, :3].sum(1), matrix[:3, 3]], index).view(2, 3, 1, 1, 1)
    return sample_normalized(data, torch.addcmul(shift, index.flip(1), scale), mode, padding)


def compute_normalized_coordinates(displacement: Tensor, matrix: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """Compute `matrix` · (index + `displacement`) in the coordinates that `sample_normalized` takes.

    Args:
        displacement: (B, 3, X, Y, Z), in its own voxels.
        matrix: the 4×4 map from the indices of `displacement` to those of the sampled volume.
        shape: the spatial shape of the sampled volume.
    """
    to_normalized = get_index_to_normalized(shape) @ matrix
    return add_affine_displacement(transform_vectors(to_normalized, displacement), to_normalized)


def warp_tensor(
    data: Tensor,
    displacement: Tensor,
    matrix: np.ndarray | None = None,
    mode: str = "bilinear",
    padding: str = "border",
) -> Tensor:
    """Sample `data` at `matrix` · (index + `displacement`), for each index of `displacement`.

    Args:
        data: (B, C, X, Y, Z).
        displacement: (B, 3, X', Y', Z'), in its own voxels.
        matrix: the 4×4 map from the indices of `displacement` to those of `data`; None is the identity.
        mode: "bilinear" or "nearest".
        padding: "border" or "zeros".
    """
    if matrix is None and torch.jit.is_tracing():  # NumPy would turn the sizes into constants.
        centered_indices = (displacement + create_centered_indices(displacement)).unbind(1)
        coordinates = torch.stack([2 * centered_indices[axis] / data.shape[2 + axis] for axis in (2, 1, 0)], dim=1)
        return sample_normalized(data, coordinates, mode, padding)
    matrix = np.eye(4) if matrix is None else matrix

    def compute_slab(rows: slice) -> Tensor:
        slab_matrix = matrix @ create_affine(shift=(rows.start, 0, 0))
        return sample_normalized(
            data, compute_normalized_coordinates(displacement[:, :, rows], slab_matrix, data.shape[2:]), mode, padding
        )

    return compute_by_slabs(compute_slab, displacement.shape[2:], data, displacement)


def compose_displacements(first: Tensor, second: Tensor) -> Tensor:
    """Compose two displacements on one grid, (B, 3, X, Y, Z) in voxels: apply `first`, then `second`."""
    return first + warp_tensor(second, first)
