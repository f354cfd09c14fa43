"""Detection of anatomical change (gas, fluid, collapsed lung, tumor erosion) in the difference of registered scans.

`AnatomicalChangeStage` applies it to intermediate fields, to exclude suspected tissue from the similarity.
`ChangedTissue` applies it to the final field, which gives the change mask that is reported.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, compute_box_mean, gaussian_blur
from ctreg.registration.lung_density import compute_lung_volume_ratio
from ctreg.registration.pair import ImagePair, PyramidLevel
from ctreg.tissue import AIR_HU, MAX_SOFT_TISSUE_HU

CORE_SPACING_MM = 4.0
MIN_CORE_DIFFERENCE_HU = 330
"""Above any soft-tissue contrast and a CBCT's residual shading; below the contrast of soft tissue to lung or gas."""
MIN_CORE_NEIGHBOR_RATIO = 0.6
"""In a core, more than this ratio of a voxel's 3×3×3 neighborhood differs with the same sign."""
MIN_CHANGE_ML = 1.0

FINE_SPACING_MM = 2.0
"""The spacing at which regions are delineated around their cores."""
NOISE_SIGMA_VOXELS = 0.7
MIN_REGION_DIFFERENCE_HU = 300
MAX_REGION_GROWTH_MM = 10
"""A region extends at most this far from its core, through voxels that differ by `MIN_REGION_DIFFERENCE_HU`."""
MAX_RECESS_THICKNESS_MM = 12
"""A field without folds cannot open a pleural recess, so in a deep breath so thin a difference is no change."""
MIN_RECESS_SURFACE_RATIO = 0.8
"""More than this ratio of a closed recess lies within `MAX_RECESS_THICKNESS_MM` of the lung's surface."""
MAX_DEFLATED_VOLUME_RATIO = 0.75


def compute_difference_hu(pair: ImagePair, level: PyramidLevel, field: Field) -> Tensor:
    """Compute the warped moving scan minus the fixed scan, with bone and contrast agent clamped to soft tissue.

    In a deep breath, the part that the lung's change of volume explains is left out.

    Args:
        pair: provides the intensity window and the body mask.
        level: the level of `pair` to compare.
        field: the map from fixed to moving points.

    Returns:
        (1, 1, X, Y, Z) in HU on the level's grid; 0 outside the fixed scan's body and outside the common FOV.
    """
    warped, weight = level.warp_moving(field)
    fixed_hu = pair.to_hu(level.fixed).clamp_(max=MAX_SOFT_TISSUE_HU)
    warped_hu = pair.to_hu(warped).clamp_(max=MAX_SOFT_TISSUE_HU)
    difference_hu = warped_hu - fixed_hu
    if (lungs := pair.context.sliding_lungs) is not None:
        volume_ratio = compute_lung_volume_ratio(lungs, field).resample_to(level.grid).data
        conserved_hu = (warped_hu - AIR_HU) * volume_ratio + AIR_HU - fixed_hu
        # Shading correction may already have equalized the densities, so the smaller difference counts.
        difference_hu = difference_hu.where(difference_hu.abs() < conserved_hu.abs(), conserved_hu)
    return difference_hu * ((weight > 0.25) & pair.compute_body_mask(level.grid))


def detect_change_cores(pair: ImagePair, level: PyramidLevel, field: Field) -> Tensor:
    """Detect differences that are too large for noise, and too thick for a slightly misregistered edge.

    Args:
        pair: provides the intensity window and the body mask.
        level: the level of `pair` at `CORE_SPACING_MM`.
        field: the map from fixed to moving points.

    Returns:
        A boolean mask (1, 1, X, Y, Z) on the level's grid.
    """
    difference_hu = compute_difference_hu(pair, level, field)
    signs = difference_hu.sign() * (difference_hu.abs() > MIN_CORE_DIFFERENCE_HU)
    return compute_box_mean(signs).abs() > MIN_CORE_NEIGHBOR_RATIO


def _detect_pleural_recesses(labels: np.ndarray, difference_hu: Volume, lungs: Volume, field: Field) -> np.ndarray:
    """Return whether each label is a thin sheet beside `lungs` that a deep breath opened or closed.

    A sheet that became denser resembles an effusion, so it counts only if `field` shows that the lungs deflated.
    """

    def average_by_label(values: Tensor) -> np.ndarray:
        return np.bincount(labels.ravel(), values.cpu().numpy().ravel()) / np.bincount(labels.ravel()).clip(1)

    half_width = round(MAX_RECESS_THICKNESS_MM / 2 / FINE_SPACING_MM)
    is_thick = ~compute_box_max(torch.from_numpy(labels == 0), 2 * half_width + 1)
    is_lung = lungs.resample_to(difference_hu.grid, padding="zeros").data > 0.5
    is_near_surface = compute_box_max(is_lung, 4 * half_width + 1) & compute_box_max(~is_lung, 4 * half_width + 1)
    surface_ratios = average_by_label(is_near_surface)
    volume_ratio = compute_lung_volume_ratio(lungs, field).data[lungs.data > 0.5].mean()
    has_opened = (average_by_label(difference_hu.data) < 0) & (surface_ratios > 0)
    has_closed = (surface_ratios > MIN_RECESS_SURFACE_RATIO) & bool(volume_ratio < MAX_DEFLATED_VOLUME_RATIO)
    return (average_by_label(is_thick) == 0) & (has_opened | has_closed)


def delineate_changed_regions(pair: ImagePair, field: Field, cores: Volume) -> tuple[np.ndarray, Volume]:
    """Grow cores into regions, each of which became either denser or less dense throughout.

    Args:
        pair: the registered scans.
        field: the map from fixed to moving points.
        cores: the nonempty result of `detect_change_cores`, as floats.

    Returns:
        The region labels (X, Y, Z), from 1 for the largest, without regions below `MIN_CHANGE_ML`; and the denoised
        difference in HU. Both lie on one grid at `FINE_SPACING_MM` around the cores.
    """
    margin_mm = MAX_REGION_GROWTH_MM + CORE_SPACING_MM
    level = pair.create_level(
        pair.fixed.grid.crop_to_points(cores.compute_bounding_box().corners_lps, margin_mm), FINE_SPACING_MM
    )
    difference_hu = gaussian_blur(compute_difference_hu(pair, level, field), NOISE_SIGMA_VOXELS)
    is_core = cores.resample_to(level.grid, padding="zeros").data > 0.5
    labels = np.zeros(is_core.shape[2:], np.int32)
    for sign in (1, -1):
        is_different = sign * difference_hu > MIN_REGION_DIFFERENCE_HU
        mask = is_core & is_different
        for _ in range(round(MAX_REGION_GROWTH_MM / FINE_SPACING_MM)):
            mask |= compute_box_max(mask, 3) & is_different
        components, _ = ndimage.label(mask[0, 0].cpu().numpy())
        labels = np.where(components > 0, components + labels.max(), labels)
    volumes_ml = np.bincount(labels.ravel()) * FINE_SPACING_MM**3 / 1000
    volumes_ml[0] = 0
    if (lungs := pair.context.sliding_lungs) is not None:
        volumes_ml[_detect_pleural_recesses(labels, Volume(difference_hu, level.grid), lungs, field)] = 0
    ranks = np.argsort(np.argsort(-volumes_ml, kind="stable")) + 1
    return (ranks * (volumes_ml >= MIN_CHANGE_ML))[labels], Volume(difference_hu, level.grid)
