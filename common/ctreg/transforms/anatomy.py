"""Segmentation of the skeleton and removal of the couch, for scans in HU on a canonical grid of about 2 mm."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctreg.geometry.grid import Grid
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, downsample, gaussian_blur
from ctreg.tissue import MIN_CORTICAL_BONE_HU, MIN_TRABECULAR_BONE_HU, TISSUE_THRESHOLD_HU
from ctreg.transforms.masks import fill_between

OPENING_WIDTH_MM = 10.0
"""A cube of this width fits into the body, the heart and the great vessels, but not into a rib or a couch shell."""

MIN_SHELL_CONTRAST_HU = 150
"""The minimum contrast of cortical bone and of a couch shell against their surroundings."""

MIN_CORTICAL_RATIO = 0.05
"""This proportion of each bone reaches `MIN_CORTICAL_BONE_HU`, unlike a contrast-enhanced kidney."""

BLOOD_POOL_WIDTH_MM = 20.0
"""A region anterior to the spine that is bright throughout a cube of this width is contrast-enhanced blood."""

MIN_BONE_ML = 0.5
VERTEBRA_RADIUS_MM = 24.0
"""A dense vertebral body is classified as blood, so it is grown back this far from its arch."""

CLOSING_WIDTH_MM = 20.0
"""The width of the closing that bridges gaps in the cortex of a faint vertebra."""

SPINE_DEPTH_MM = 80.0
"""From the tips of the spinous processes to the front of the vertebrae."""

MIN_COUCH_SLICE_RATIO = 0.7
"""A couch occupies the same in-plane position in more than this proportion of the slices; lung vessels do not."""


def _get_kernel_width(width_mm: float, volume: Volume) -> int:
    """Return the odd number of voxels nearest to `width_mm`, at least 3."""
    return 2 * max(round((width_mm / volume.grid.spacing_mm[0] - 1) / 2), 1) + 1


def _compute_opening(hu: Volume) -> Tensor:
    """Remove thin bright structures by a grayscale opening."""
    width = _get_kernel_width(OPENING_WIDTH_MM, hu)
    return compute_box_max(compute_box_max(-hu.data, width).neg_(), width)


def segment_couch(hu: Volume, fov_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Segment the thin structures that run along the scan outside the patient.

    Args:
        hu: the scan in HU, on a canonical isotropic grid.
        fov_mask: its boolean field of view, (1, 1, X, Y, Z).

    Returns:
        Their boolean mask with a margin, and the scan in HU without any thin structure; both (1, 1, X, Y, Z).
    """
    opened = _compute_opening(hu)
    outside = ~fill_between(compute_box_max(opened > TISSUE_THRESHOLD_HU, 3), 3)
    thin = compute_box_max(outside & (hu.data - opened > MIN_SHELL_CONTRAST_HU), 3)
    slice_count = (outside & fov_mask).sum(4, keepdim=True).clamp(min=fov_mask.shape[4] / 4)
    couch_profile = thin.sum(4, keepdim=True) > MIN_COUCH_SLICE_RATIO * slice_count
    return outside & compute_box_max(couch_profile, 5), opened


def remove_couch(hu: Volume, fov_mask: Tensor) -> Volume:
    """Replace the couch in `hu` with its background. The arguments are those of `segment_couch`."""
    is_couch, background_hu = segment_couch(hu, fov_mask)
    return hu.with_data(torch.where(is_couch, background_hu, hu.data))


def _select_bone_components(thin: Tensor, dense: Tensor, grid: Grid) -> Tensor:
    """Select the components of `thin` that are large and `dense` enough for bone. Both are partial-volume masks."""
    weights = [weight[0, 0].cpu().numpy() for weight in (thin, dense)]
    components, _ = ndimage.label(weights[0] > 0, np.ones((3, 3, 3)))
    size, dense_size = (np.bincount(components.ravel(), weight.ravel()) for weight in weights)
    is_bone = (size * grid.voxel_ml > MIN_BONE_ML) & (dense_size > MIN_CORTICAL_RATIO * size)
    return torch.from_numpy(is_bone[components]).to(thin.device) & (thin > 0.2)


def compute_posterior_mask(cortex: Volume) -> Tensor:
    """Compute the layer anterior to the most posterior bone in the mask `cortex`: the spine, but not the heart.

    Returns:
        A boolean mask of shape (1, 1, 1, Y, Z).
    """
    depth_mm = torch.arange(cortex.grid.shape[1], device=cortex.data.device)[:, None] * cortex.grid.spacing_mm[1]
    rearmost_mm = (cortex.data.any(2, keepdim=True) * depth_mm).amax(3, keepdim=True)
    return depth_mm > compute_box_max(rearmost_mm, _get_kernel_width(VERTEBRA_RADIUS_MM, cortex)) - SPINE_DEPTH_MM


def _compute_spine_column_mask(bone: Volume) -> Tensor:
    """Select the column around each slice's thickest bone. Laterally, an enhanced spleen or kidney may touch a rib."""
    spacing_mm = bone.grid.spacing_mm[0]
    thickness = gaussian_blur(bone.data.sum(3, keepdim=True).float(), np.array([12, 1, 40]) / spacing_mm)
    spine_index = thickness.argmax(2, keepdim=True)
    lateral_index = torch.arange(bone.grid.shape[0], device=spine_index.device)[:, None, None]
    return (lateral_index - spine_index).abs() * spacing_mm <= VERTEBRA_RADIUS_MM


def segment_bones(hu: Volume) -> Volume:
    """Segment the skeleton in `hu` as thin, dense shells and the marrow that they enclose.

    Returns:
        A boolean mask at half the resolution of `hu`.
    """
    opened, grid, coarse_hu = _compute_opening(hu), hu.grid.downsample(), downsample(hu.data)
    # The dilation restores the boundary of a round vessel, which an opening with a cube removes.
    background = compute_box_max(opened, _get_kernel_width(OPENING_WIDTH_MM, hu)).clamp_(min=0)
    body = fill_between(opened > TISSUE_THRESHOLD_HU, 3)
    thin = (
        ((hu.data - background > MIN_SHELL_CONTRAST_HU) | (hu.data > MIN_CORTICAL_BONE_HU))
        & body.roll(2, 3)
        & body.roll(-2, 3)
    )
    dense = thin & (hu.data >= hu.data.max().clamp(max=MIN_CORTICAL_BONE_HU))
    thin, dense = downsample(thin.float()), downsample(dense.float())
    cortex = Volume(_select_bone_components(thin, dense, grid), grid)
    posterior, width = compute_posterior_mask(cortex), _get_kernel_width(CLOSING_WIDTH_MM, cortex)
    blood_pools = (
        ~compute_box_max(downsample(opened) <= MIN_TRABECULAR_BONE_HU, _get_kernel_width(BLOOD_POOL_WIDTH_MM, cortex))
        & ~posterior
    )
    blood = (
        compute_box_max(blood_pools, _get_kernel_width(BLOOD_POOL_WIDTH_MM + 2 * OPENING_WIDTH_MM, cortex) + 2)
        & ~posterior
    )
    shell = _select_bone_components(thin * ~blood, dense * ~blood, grid)
    column = posterior & _compute_spine_column_mask(Volume(shell & posterior, grid))
    spine, marrow = shell & column, (coarse_hu > MIN_TRABECULAR_BONE_HU) & column
    for _ in range(round(VERTEBRA_RADIUS_MM / grid.spacing_mm[0])):
        spine |= compute_box_max(spine, 3) & marrow
    shell |= spine
    closed = ~compute_box_max(~compute_box_max(shell, width), width)
    return Volume(shell | (closed & (coarse_hu > MIN_TRABECULAR_BONE_HU / 2)), grid)
