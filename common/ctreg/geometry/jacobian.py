"""Jacobian determinants. Folds are detected by one-sided differences, because central ones miss a one-voxel fold."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from ctreg.ops.slabs import compute_by_slabs
from ctreg.ops.vectors import compute_cross_product, compute_dot_product

FORWARD_AND_BACKWARD = ((0, 0, 0), (1, 1, 1))
ALL_CORNERS = tuple(product((0, 1), repeat=3))


def compute_corner_determinants(displacement: Tensor, corners: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Compute det(I + ∇u) by one-sided differences at corners of each cell between eight voxels.

    Args:
        displacement: u, (B, 3, X, Y, Z) in voxels.
        corners: the corners' offsets within a cell, each from {0, 1}³.

    Returns:
        One tensor of shape (B, X-1, Y-1, Z-1) per corner.
    """
    edges = [displacement.diff(dim=2 + axis) for axis in range(3)]
    for axis, edge in enumerate(edges):
        edge[:, axis] += 1
    side = (slice(None, -1), slice(1, None))
    return [
        compute_dot_product(
            edges[0][..., side[j], side[k]].unbind(1),
            compute_cross_product(
                edges[1][..., side[i], :, side[k]].unbind(1), edges[2][..., side[i], side[j], :].unbind(1)
            ),
        )
        for i, j, k in corners
    ]


def compute_min_determinant(displacement: Tensor, corners: Sequence[tuple[int, ...]] = FORWARD_AND_BACKWARD) -> Tensor:
    """Compute each cell's minimum determinant over `corners`, for a `displacement` (B, 3, X, Y, Z) in voxels.

    Returns:
        (B, X-1, Y-1, Z-1). A cell is folded unless its value is positive.
    """

    def compute_slab(rows: slice) -> Tensor:
        return reduce(
            torch.minimum, compute_corner_determinants(displacement[:, :, rows.start : rows.stop + 1], corners)
        )

    return compute_by_slabs(
        compute_slab, (displacement.shape[2] - 1, *displacement.shape[3:]), displacement, min_rows=6
    )


def compute_jacobian_determinant(displacement: Tensor) -> Tensor:
    """Compute det(I + ∇u), (B, 1, X, Y, Z), by central differences of a `displacement` (B, 3, X, Y, Z) in voxels.

    It measures local volume change, and is not suitable for fold detection.
    """

    def compute_slab(rows: slice) -> Tensor:
        start = max(rows.start - 1, 0)
        edges = torch.gradient(displacement[:, :, start : rows.stop + 1], dim=(2, 3, 4))
        for axis, edge in enumerate(edges):
            edge[:, axis] += 1
        a, b, c = (edge[:, :, rows.start - start : rows.stop - start].unbind(1) for edge in edges)
        return compute_dot_product(a, compute_cross_product(b, c))[:, None]

    return compute_by_slabs(compute_slab, displacement.shape[2:], displacement, min_rows=6)
