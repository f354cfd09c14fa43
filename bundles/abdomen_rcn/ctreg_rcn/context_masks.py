"""The anatomical context of the organs: masks of the spine and the body, and the image inside the body."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, compute_box_sum, gaussian_blur
from ctreg.registration.pair import append_fov, split_fov
from ctreg.tissue import MIN_CLIPPED_BONE_HU, MIN_CLIPPED_FAT_HU
from ctreg.transforms.anatomy import compute_posterior_mask
from ctreg.transforms.intensity import invert_window
from ctreg.transforms.masks import select_largest_component

# The channels of `create_context_volume`.
SPINE_CHANNEL = slice(0, 1)
BODY_CHANNEL = slice(1, 2)
MASK_CHANNELS = slice(0, 2)
IMAGE_CHANNEL = slice(2, 3)
FOV_CHANNEL = slice(3, 4)

CROP_MARGIN_MM = 20
OPENING_WIDTH_MM = 15.0
"""A cube of this width fits into the body wall, but not into the shell of a couch."""

MAX_SPINE_OFFSET_MM = 45
"""The largest lateral distance of the spine from the body's centroid."""
SPINE_SIGMAS_MM = (10, 14, 25)
SPINE_RADII_MM = (30, 48)
"""The lateral and anteroposterior semi-axes of the spine around its center line."""

CONTEXT_INTENSITY = 0.4
"""The value of the spine and body masks in the cascades' input, in which an organ has 1."""


def _open_mask(mask: Tensor, width: int) -> Tensor:
    return compute_box_max(~compute_box_max(~mask, width), width)


def _close_mask(mask: Tensor, width: int) -> Tensor:
    return ~compute_box_max(~compute_box_max(mask, width), width)


def _fill_axial_holes(mask: Tensor) -> Tensor:
    in_plane_structure = ndimage.generate_binary_structure(3, 1) * [False, True, False]
    background = np.pad(~mask[0, 0].cpu().numpy(), ((1, 1), (1, 1), (0, 0)), constant_values=1)
    components, component_count = ndimage.label(background, in_plane_structure)
    is_inside = np.ones(component_count + 1, bool)
    is_inside[components[0, 0]] = False
    return torch.from_numpy(is_inside[components[1:-1, 1:-1]])[None, None].to(mask.device)


def segment_body(hu: Volume) -> Tensor:
    """Return the (1, 1, X, Y, Z) body mask of the canonical isotropic CT `hu`, with lungs and gas but no couch."""
    tissue = gaussian_blur(hu.data, 0.6) > MIN_CLIPPED_FAT_HU
    width = 2 * round(OPENING_WIDTH_MM / 2 / hu.grid.spacing_mm[0]) - 1
    opened = _open_mask(_fill_axial_holes(tissue), width)
    body = torch.from_numpy(select_largest_component(opened[0, 0].cpu().numpy())).to(opened.device)
    return compute_box_max(body[None, None], 3) & _fill_axial_holes(hu.data > MIN_CLIPPED_FAT_HU) | body


def segment_spine(hu: Volume, body: Tensor, organs: Tensor) -> Tensor:
    """Segment the vertebral column as one smooth shape, since two patients' single vertebrae need not correspond.

    Args:
        hu: A CT on a canonical isotropic grid.
        body: The boolean body mask, (1, 1, X, Y, Z).
        organs: The boolean union of the organs, which contrast agent can make as bright as bone.

    Returns:
        A soft mask in [0, 1], (1, 1, X, Y, Z).
    """
    spacing_mm = hu.grid.spacing_mm[0]
    x_mm = (torch.arange(hu.grid.shape[0], device=body.device) * spacing_mm)[:, None, None]
    y_mm = (torch.arange(hu.grid.shape[1], device=body.device) * spacing_mm)[:, None]
    bone = (hu.data > MIN_CLIPPED_BONE_HU) & ~compute_box_max(~body, 3) & ~compute_box_max(organs, 3)
    midline_mm = (x_mm * body).sum() / body.sum().clamp(min=1)
    medial_bone = bone & ((x_mm - midline_mm).abs() < MAX_SPINE_OFFSET_MM)
    posterior_bone = medial_bone & compute_posterior_mask(hu.with_data(medial_bone))
    density = gaussian_blur(posterior_bone.float(), np.divide(SPINE_SIGMAS_MM, spacing_mm))

    # The center line is a soft argmax of the density in each axial slice.
    weight = (density / density.amax((2, 3), keepdim=True).clamp(min=1e-6)) ** 8
    weight_sum = weight.sum((2, 3), keepdim=True).clamp(min=1)
    center_x_mm = (weight * x_mm).sum((2, 3), keepdim=True) / weight_sum
    center_y_mm = (weight * y_mm).sum((2, 3), keepdim=True) / weight_sum
    ellipse = ((x_mm - center_x_mm) / SPINE_RADII_MM[0]) ** 2 + ((y_mm - center_y_mm) / SPINE_RADII_MM[1]) ** 2 < 1
    column = _close_mask(bone & ellipse, 2 * round(10 / spacing_mm) + 1)
    return (gaussian_blur(column.float(), np.divide((2, 2, 10), spacing_mm)) * 2 - 0.4).clamp_(0, 1)


def compute_context_masks(image: Volume, window_hu: Sequence[float], organs: Volume) -> Volume:
    """Compute the soft masks of the spine and the body.

    Args:
        image: A windowed CT on a canonical isotropic grid.
        window_hu: The CT numbers that 0 and 1 stand for in `image`.
        organs: One channel for each organ, on any grid.

    Returns:
        The `MASK_CHANNELS` on the grid of `image`.
    """
    hu = image.with_data(invert_window(image.data, *window_hu))
    body = segment_body(hu)
    organ_union = organs.with_data(organs.data.sum(1, keepdim=True)).resample_to(hu.grid, padding="zeros").data
    spine = segment_spine(hu, body, organ_union > 0.5)
    return hu.with_data(torch.cat([spine, gaussian_blur(body.float(), 0.6)], dim=1))


def create_context_volume(image: Volume, window_hu: Sequence[float], organs: Volume, fov: Volume) -> Volume | None:
    """Stack the spine mask, the body mask and the image without the couch, cropped to the body.

    Args:
        image: A windowed CT on a canonical isotropic grid.
        window_hu: The CT numbers that 0 and 1 stand for in `image`.
        organs: One channel for each organ, on any grid.
        fov: The scan's field of view, on any grid.

    Returns:
        Four channels in the layout of `append_fov`, or None if the image contains no body.
    """
    masks = compute_context_masks(image, window_hu, organs)
    body = masks.with_data(masks.data[:, BODY_CHANNEL])
    if not body.data.any():
        return None
    fov_mask = fov.to(image.data.device).resample_to(image.grid, padding="zeros").data
    # Erode by one voxel: an end slice may be interpolated between the patient and padding.
    fov_mask = (compute_box_sum(fov_mask, 3) > 26.5).float()
    channels = append_fov(torch.cat([masks.data, image.data * body.data], dim=1), fov_mask)
    body_grid = image.grid.crop_to_points(body.compute_bounding_box().corners_lps, CROP_MARGIN_MM)
    return image.with_data(channels).crop(body_grid)


def append_context_masks(organs: Tensor, context: Tensor) -> Tensor:
    """Build one side of the cascades' input from the organ, spine and body masks.

    Args:
        organs: The organ masks in the layout of `append_fov`, (B, C + 1, X, Y, Z).
        context: A tensor on the same grid and in the same layout that begins with the `MASK_CHANNELS`.

    Returns:
        (B, C + 3, X, Y, Z) in that layout, with the field of view of `context`.
    """
    masks = torch.cat([split_fov(organs)[0], CONTEXT_INTENSITY * split_fov(context)[0][:, MASK_CHANNELS]], dim=1)
    return append_fov(masks, context[:, -1:])
