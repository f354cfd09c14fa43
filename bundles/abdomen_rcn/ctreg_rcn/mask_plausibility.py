"""Checks of the organ masks that are independent of the registration: edge contrast and spatial order."""

from collections.abc import Sequence

import numpy as np
import torch

from ctreg.geometry.volume import Volume
from ctreg.ops.affine import transform_points
from ctreg.ops.filters import SPATIAL_AXES, compute_central_difference, gaussian_blur
from ctreg_rcn.organs import compute_centroids

MAX_SURFACE_POINTS = 1500
MIN_SURFACE_POINTS = 30
NORMAL_OFFSET_MM = 2.5
"""The distance from a surface, to either side, at which the image is sampled."""
CONTROL_SHIFT_MM = 10.0
"""The translation, along either direction of each axis, that gives the six control surfaces."""
MAX_EDGE_CONTRAST = 0.15
"""In window units. The cap keeps a rib or gas beside a surface from outweighing the rest of it."""

MIN_SPREAD_MM = 15.0
"""The order of the organs is tested only along axes on which their centroids have this standard deviation."""
MAX_REVERSED_CORRELATION = -0.6
"""The order is reversed along an axis if the centroids of two scans correlate less than this."""


def _compute_edge_contrasts(image: Volume, mask: Volume) -> np.ndarray:
    """Sum the image contrast across the surface of a soft mask, and across its six control surfaces; shape (7,)."""
    grid = mask.grid
    smoothed = gaussian_blur(mask.data, 0.5)
    gradients = torch.cat([compute_central_difference(smoothed, axis) for axis in SPATIAL_AXES], dim=1)[0] / 2
    surface_indices = (((smoothed[0, 0] - 0.5).abs() < 0.25) & (gradients.square().sum(0) > 0.01)).nonzero()
    if len(surface_indices) < MIN_SURFACE_POINTS:
        return np.zeros(7)
    indices = surface_indices[:: len(surface_indices) // MAX_SURFACE_POINTS + 1]
    gradient = gradients[:, *indices.T].T.cpu().numpy()
    gradient_norm = np.linalg.norm(gradient, axis=1, keepdims=True)
    level_offset = smoothed[0, 0, *indices.T].cpu().numpy()[:, None] - 0.5
    # One Newton step moves each voxel center onto the 0.5 isosurface.
    points_lps = transform_points(grid.index_to_lps, indices.cpu().numpy() - level_offset * gradient / gradient_norm**2)
    normals_mm = (gradient / gradient_norm) @ (grid.steps_mm / grid.spacing_mm).T * NORMAL_OFFSET_MM
    surfaces_lps = points_lps + CONTROL_SHIFT_MM * np.concatenate([np.zeros((1, 3)), np.eye(3), -np.eye(3)])[:, None]
    inner = image.sample_points((surfaces_lps + normals_mm).reshape(-1, 3)).view(7, -1)
    outer = image.sample_points((surfaces_lps - normals_mm).reshape(-1, 3)).view(7, -1)
    return (inner - outer).abs().clamp(max=MAX_EDGE_CONTRAST).mean(1).cpu().numpy() * len(surface_indices)


def _compute_contrast_ratio(contrasts: np.ndarray) -> float | None:
    surface_contrast, control_contrasts = contrasts[0], contrasts[1:]
    return float(surface_contrast / np.mean(control_contrasts)) if control_contrasts.any() else None


def compute_edge_ratios(image: Volume, masks: Volume) -> tuple[list[float | None], float | None]:
    """Compare the image contrast across mask surfaces with that across the same surfaces shifted by 10 mm.

    The ratio is about 1.7 for an organ, and 1 for a mask from another scan.

    Args:
        image: A windowed CT.
        masks: Soft masks, (1, C, X, Y, Z), on any grid.

    Returns:
        The ratio of each channel, and that of all channels together. None means no surface or no contrast.
    """
    contrasts = []
    for channel in masks.data.split(1, dim=1):
        support = masks.with_data(channel > 0.2)
        grid = masks.grid
        if support.data.any():
            grid = grid.crop_to_points(support.compute_bounding_box().corners_lps, 12)
        contrasts.append(_compute_edge_contrasts(image, masks.with_data(channel).crop(grid)))
    return list(map(_compute_contrast_ratio, contrasts)), _compute_contrast_ratio(np.sum(contrasts, 0))


def find_reversed_axes(masks: Sequence[Volume]) -> list[int]:
    """Return the LPS axes along which the organs of two scans lie in opposite order.

    Args:
        masks: The fixed and the moving scan's soft masks, with one channel for each organ in the same order.
    """
    centroids_lps, voxel_counts = zip(*map(compute_centroids, masks), strict=True)
    weights = np.cbrt(np.minimum(*voxel_counts))
    if not weights.any():
        return []
    fixed, moving = (centroids - np.average(centroids, 0, weights) for centroids in centroids_lps)
    fixed_spread_mm = np.sqrt(np.average(fixed**2, 0, weights))
    moving_spread_mm = np.sqrt(np.average(moving**2, 0, weights))
    covariance = np.average(fixed * moving, 0, weights)
    is_reversed = covariance < MAX_REVERSED_CORRELATION * fixed_spread_mm * moving_spread_mm
    return np.flatnonzero(is_reversed & (np.minimum(fixed_spread_mm, moving_spread_mm) > MIN_SPREAD_MM)).tolist()
