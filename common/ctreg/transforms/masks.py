"""Masks of a scan's field of view (FOV), body and lungs."""

from itertools import pairwise

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctreg.geometry.volume import Volume
from ctreg.ops.slabs import compute_by_slabs
from ctreg.tissue import MAX_PADDING_HU, MIN_AIR_HU, MIN_LUNG_HU, TISSUE_THRESHOLD_HU

MIN_LUNG_ML = 50
MIN_EDGE_VOXELS = 100
MIN_ARC_RATIO = 0.3
"""A FOV is circular if its boundary covers more than this proportion of the fitted circle."""
FILLED_RADIUS_RATIO = 0.94
"""A circular FOV is filled to this proportion of its radius, because its center is accurate only to a few voxels."""

END_SLICE_COUNT = 4
"""The number of slices at each end of a scan that may be partially filled."""
MIN_SLICE_MASS_RATIO = 0.88
"""A slice with less than this proportion of its inner neighbor's mass is partially filled."""


def fill_between(mask: Tensor, axis: int) -> Tensor:
    """Fill each line of the boolean `mask` along the dimension `axis`, from its first to its last true voxel."""
    rank = torch.arange(1, mask.shape[axis] + 1, dtype=torch.int16, device=mask.device)
    rank = rank.view(-1, *[1] * (mask.ndim - 1 - axis))

    def fill_lines(lines: Tensor) -> Tensor:
        ranks = lines.short()
        before_last, after_first = (order <= (ranks * order).amax(axis, keepdim=True) for order in (rank, rank.flip(0)))
        return before_last & after_first

    if axis == mask.ndim - 3:  # Slabs would split the lines along this axis.
        return fill_lines(mask)
    return compute_by_slabs(lambda rows: fill_lines(mask[..., rows, :, :]), mask.shape[-3:], mask)


def _get_slice_axis(scan: Volume) -> int:
    """Return the tensor dimension that is nearest to the superior direction."""
    return 2 + int(np.abs(scan.grid.steps_mm[2] / scan.grid.spacing_mm).argmax())


def exclude_partial_slices(scan: Volume, fov_mask: Tensor, air: float) -> Tensor:
    """Remove from the FOV the end slices that the scanner filled only partially, which makes them darker.

    Args:
        scan: the scan, in stored values.
        fov_mask: its boolean FOV, (1, 1, X, Y, Z).
        air: the stored value of air.
    """
    axis = _get_slice_axis(scan)
    values, sampled_fov = (tensor.movedim(axis, 0)[:, 0, 0, ::4, ::4] for tensor in (scan.data, fov_mask))
    measured_indices = sampled_fov.flatten(1).any(1).nonzero()[:, 0].tolist()
    is_complete = torch.ones(len(sampled_fov), dtype=torch.bool, device=fov_mask.device)
    if len(measured_indices) <= 4 * END_SLICE_COUNT:
        return fov_mask
    for indices in (measured_indices, measured_indices[::-1]):
        for outer, inner in pairwise(indices[: END_SLICE_COUNT + 1]):
            overlap = sampled_fov[outer] & sampled_fov[inner]
            if (values[outer][overlap] - air).sum() < MIN_SLICE_MASS_RATIO * (values[inner][overlap] - air).sum():
                is_complete[indices[: indices.index(inner)]] = False
    return fov_mask if is_complete.all() else fov_mask & is_complete.view(-1, *[1] * (4 - axis))


def _fit_circle_center(mask: np.ndarray) -> np.ndarray | None:
    """Fit the enclosing circle of a 2D `mask` and return its center, or None if the boundary is not circular."""
    edge = np.argwhere(mask & ~ndimage.binary_erosion(mask, border_value=1)).astype(float)
    if len(edge) < MIN_EDGE_VOXELS:
        return None
    inliers = edge
    for inlier_ratio in (0.9, 0.8, 0.7, 0.6, 0.5, 0.5):
        fit = np.linalg.lstsq(np.c_[2 * inliers, np.ones(len(inliers))], (inliers**2).sum(1))[0]
        radius = np.sqrt(fit[2] + fit[:2] @ fit[:2])
        residuals = np.linalg.norm(edge - fit[:2], axis=1) - radius
        inliers = edge[residuals >= np.quantile(residuals, 1 - inlier_ratio)]
    is_circular = (np.abs(residuals) < 1).sum() > MIN_ARC_RATIO * 2 * np.pi * radius
    return fit[:2] if is_circular and residuals.max() < 2 else None


def _fill_circular_fov(fov_mask: Tensor, slice_axis: int) -> Tensor:
    """Fill a circular FOV in each slice out to its furthest measured voxel. Any other FOV is unchanged."""
    slices = fov_mask.movedim(slice_axis, -1)[0, 0]
    center = _fit_circle_center(slices.view(torch.uint8).amax(-1).bool().cpu().numpy())
    if center is None:
        return fov_mask
    radius = np.linalg.norm(np.moveaxis(np.indices(slices.shape[:2]), 0, -1) - center, axis=-1, keepdims=True)
    radii = torch.from_numpy(radius.astype(np.int16)).to(fov_mask.device)
    max_radii = torch.stack([(radii[..., 0] * slice_mask).amax() for slice_mask in slices.unbind(-1)])
    limits, radii = (
        tensor.movedim(-1, slice_axis - 2).contiguous()
        for tensor in (FILLED_RADIUS_RATIO * max_radii[None, None], radii)
    )
    return fov_mask | (radii < limits.ceil().short())


def detect_fov(scan: Volume) -> Tensor:
    """Detect the voxels of `scan` that the scanner measured, as a boolean mask of shape (1, 1, X, Y, Z).

    Padding is not finite, lies far below air, or has the value of the slices' corners. Air may have been clipped to
    that same value, so a voxel also counts as measured if it lies between measured voxels of its slice, or inside the
    circle that bounds them.
    """
    values = scan.data
    row_axis, column_axis = (axis for axis in (2, 3, 4) if axis != _get_slice_axis(scan))
    corners = torch.cat([values.select(column_axis, j).select(row_axis, i).flatten() for i in (0, -1) for j in (0, -1)])
    padding = corners.float().nan_to_num(-torch.inf).mode().values.item()
    measured = values != padding
    if values.is_floating_point():
        measured &= values.isfinite()
    if padding < MAX_PADDING_HU:
        # Resampling blends the padding into the FOV boundary, and leaves it only nearly constant.
        above_padding = values > (padding + MIN_AIR_HU) / 2
        return measured & fill_between(above_padding, row_axis) & fill_between(above_padding, column_axis)
    fov_mask = _fill_circular_fov(
        fill_between(measured, row_axis) & fill_between(measured, column_axis), _get_slice_axis(scan)
    )
    return fov_mask & values.isfinite() if values.is_floating_point() else fov_mask


def compute_non_padding_mask(scan: Volume) -> Tensor:
    """Select the voxels of `scan` whose value a CT can measure. Unlike `detect_fov`, this keeps a masked background."""
    return scan.data > MAX_PADDING_HU


def select_largest_component(mask: np.ndarray) -> np.ndarray:
    """Select the largest face-connected component of `mask`. An empty mask is returned unchanged."""
    components, count = ndimage.label(mask)
    return components == 1 + np.bincount(components.ravel())[1:].argmax() if count else mask


def segment_body_and_lungs(hu: Volume, fov_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Segment the body, and the lungs as the large air spaces that it encloses.

    Args:
        hu: the scan in HU, on a canonical grid.
        fov_mask: its boolean FOV, (1, 1, X, Y, Z). Where it truncates a lung, its boundary closes that lung.

    Returns:
        The boolean body mask and lung mask, each (1, 1, X, Y, Z).
    """
    values, fov_array = hu.data[0, 0].cpu().numpy(), fov_mask[0, 0].cpu().numpy()
    tissue = select_largest_component(ndimage.binary_opening((values > TISSUE_THRESHOLD_HU) & fov_array))
    in_plane_structure = ndimage.generate_binary_structure(3, 1) * [False, True, False]
    air, count = ndimage.label(fov_array & ~tissue, in_plane_structure)
    tissue_tensor, size = torch.from_numpy(tissue), np.bincount(air.ravel())

    def count_per_component(mask: np.ndarray) -> np.ndarray:
        return np.bincount(air[mask], minlength=count + 1)

    # An air component is internal if tissue nearly surrounds it, or if it lies between tissue and has lung density.
    tissue_contact = count_per_component(ndimage.binary_dilation(tissue, in_plane_structure))
    fov_contact = count_per_component(~ndimage.binary_erosion(fov_array, in_plane_structure))
    is_surrounded = tissue_contact > 2 * fov_contact
    is_between_tissue = (
        count_per_component((fill_between(tissue_tensor, 0) | fill_between(tissue_tensor, 1)).numpy()) > 0.15 * size
    )
    is_lung_density = count_per_component(values > MIN_LUNG_HU) > 0.6 * size
    enclosed = (is_surrounded | (is_between_tissue & is_lung_density))[air] & (air > 0)
    air_spaces, _ = ndimage.label(enclosed & (values < TISSUE_THRESHOLD_HU))
    volumes_ml = np.bincount(air_spaces.ravel()) * hu.grid.voxel_ml
    volumes_ml[0] = 0
    lungs = (volumes_ml > max(MIN_LUNG_ML, 0.15 * volumes_ml.max()))[air_spaces]
    body, lungs = (torch.from_numpy(mask)[None, None].to(fov_mask.device) for mask in (tissue | enclosed, lungs))
    return body, lungs
