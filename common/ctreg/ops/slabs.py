"""Processing of a volume in slabs along its first spatial axis.

Intermediate tensors then stay in the CPU cache, and cause no page faults for newly mapped memory.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

CPU_SLAB_VOXELS = 2**19
GPU_SLAB_VOXELS = 2**25


def get_slab_voxel_count(device: torch.device) -> int:
    """Return the target number of voxels per slab on `device`."""
    return CPU_SLAB_VOXELS if device.type == "cpu" else GPU_SLAB_VOXELS


def split_into_slabs(shape: tuple[int, ...], device: torch.device, min_rows: int = 2) -> list[slice]:
    """Split the first axis of a volume into slices of nearly equal length.

    Args:
        shape: the spatial shape, (X, Y, Z).
        device: determines the slab size.
        min_rows: the approximate lower bound on the rows per slab.
    """
    length, *plane = shape
    row_count = max(get_slab_voxel_count(device) // max(plane[0] * plane[1], 1), min_rows)
    slab_count = max(-(-length // row_count), 1)
    return [slice(length * index // slab_count, length * (index + 1) // slab_count) for index in range(slab_count)]


def concatenate_slabs(slabs: Iterable[Tensor], length: int) -> Tensor:
    """Concatenate `slabs`, each (..., rows, Y, Z), to `length` rows, with only one slab in memory at a time."""
    start = 0
    for slab in slabs:
        if slab.shape[-3] == length:
            return slab
        if start == 0:
            volume = slab.new_empty(*slab.shape[:-3], length, *slab.shape[-2:])
        volume.narrow(-3, start, slab.shape[-3]).copy_(slab)
        start += slab.shape[-3]
    return volume


def compute_by_slabs(
    compute_slab: Callable[[slice], Tensor], shape: tuple[int, ...], *inputs: Tensor, min_rows: int = 2
) -> Tensor:
    """Compute a volume slab by slab, or in a single call under autograd or tracing.

    Args:
        compute_slab: maps a slice of the first spatial axis to those rows of the result, (..., rows, Y, Z).
        shape: the row count of the result, and the plane size that determines the cost of a row.
        *inputs: the tensors that `compute_slab` reads; they determine the device and whether autograd is active.
        min_rows: the approximate lower bound on the rows per slab.
    """
    if torch.jit.is_tracing() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return compute_slab(slice(0, shape[0]))
    return concatenate_slabs(map(compute_slab, split_into_slabs(shape, inputs[0].device, min_rows)), shape[0])
