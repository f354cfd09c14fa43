"""Distances between the surfaces of two masks, in mm."""

import numpy as np
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points


def _erode_mask(mask: Tensor, padding_value: bool) -> Tensor:
    """Erode `mask`, (X, Y, Z), with the 6-neighborhood."""
    padded, eroded = functional.pad(mask, (1,) * 6, value=padding_value), mask.clone()
    for axis in range(3):
        for start in (0, 2):
            window = [slice(1, -1)] * 3
            window[axis] = slice(start, start + mask.shape[axis])
            eroded &= padded[tuple(window)]
    return eroded


def compute_surface_distances(first: Volume, second: Tensor, fov_mask: Tensor | None = None) -> dict[str, float | None]:
    """Compute the mean, 95th-percentile and maximum distance between the boundary voxels of two masks.

    The definitions are MONAI's, but k-d trees replace its distance maps.

    Args:
        first: a boolean mask.
        second: a boolean mask on the same grid, (1, 1, X, Y, Z).
        fov_mask: the voxels that are evaluated. Where it truncates a mask, the cut is not a surface.

    Returns:
        The distances in mm by output key; all are None if either mask has no surface in `fov_mask`.
    """
    union = first.with_data(first.data | second)
    surfaces = []
    if union.data.any():
        box = first.grid.crop_to_points(union.compute_bounding_box().corners_lps, margin_mm=first.grid.spacing_mm.max())
        fov_interior = (
            True
            if fov_mask is None
            else _erode_mask(first.with_data(fov_mask).crop(box).data[0, 0], padding_value=True)
        )
        for values in (first.data, second):
            mask = first.with_data(values).crop(box).data[0, 0]
            edge = mask & ~_erode_mask(mask, padding_value=fov_mask is not None) & fov_interior
            surfaces.append(transform_points(box.index_to_lps, edge.nonzero().cpu().numpy()))
    if not surfaces or not all(map(len, surfaces)):
        return dict.fromkeys(("mean_distance_mm", "hd95_mm", "hausdorff_mm"))
    trees = [KDTree(points, 64, balanced_tree=False, compact_nodes=False) for points in surfaces]
    directed_distances = [tree.query(points)[0] for tree, points in zip(trees, surfaces[::-1], strict=True)]
    return {
        "mean_distance_mm": float(np.concatenate(directed_distances).mean()),
        "hd95_mm": max(float(np.percentile(distances, 95)) for distances in directed_distances),
        "hausdorff_mm": max(float(distances.max()) for distances in directed_distances),
    }
