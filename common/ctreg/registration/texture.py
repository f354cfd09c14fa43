"""The correlation of faint texture: evidence for a field that no stage has optimized. Sigmas are in voxels."""

import torch
from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.ops.filters import compute_box_mean, gaussian_blur
from ctreg.registration.pair import PyramidLevel
from ctreg.registration.similarity import MIN_TISSUE_INTENSITY

FIELD_SIGMA = 2.5
"""About 1 cm, which leaves the field too smooth to have aligned fine texture by overfitting."""

# Texture is the difference of these two Gaussians, a band that is coarser than a CBCT's noise.
FINE_SIGMA = 0.6
COARSE_SIGMA = 1.2
CONTRAST_SIGMA = 2.0
"""The window in which the texture's contrast is normalized."""


def _compute_uncentered_correlation(first: Tensor, second: Tensor, weight: Tensor) -> float:
    norm = ((first * first * weight).sum() * (second * second * weight).sum()).sqrt()
    return float((first * second * weight).sum() / norm.clamp(min=1e-9))


def compute_texture_correlation(level: PyramidLevel, fixed_to_moving: Field) -> float:
    """Correlate the faint texture away from strong edges, under a smoothed field that cannot have overfitted it.

    A plain similarity does not identify a patient: another patient's CT correlates better than a real CBCT does.

    Args:
        level: the scans at a spacing of about 2 mm.
        fixed_to_moving: the registration's field.

    Returns:
        The correlation, from -1 to 1; 0 if the scans have no tissue in common.
    """
    coarse = fixed_to_moving.resample_to(level.grid.downsample())
    warped, weight = level.warp_moving(coarse.with_deformation(gaussian_blur(coarse.deformation, FIELD_SIGMA)))
    weight = weight * (compute_box_mean(torch.maximum(level.fixed, warped)) > MIN_TISSUE_INTENSITY)
    if not (weight > 0.5).any():
        return 0.0
    blurred_weights = {
        sigma: gaussian_blur(weight, sigma).clamp(min=1e-3) for sigma in (FINE_SIGMA, COARSE_SIGMA, CONTRAST_SIGMA)
    }

    def compute_local_mean(values: Tensor, sigma: float) -> Tensor:
        return gaussian_blur(values * weight, sigma) / blurred_weights[sigma]

    def extract_texture(image: Tensor) -> Tensor:
        band = compute_local_mean(image, FINE_SIGMA) - compute_local_mean(image, COARSE_SIGMA)
        return band / (compute_local_mean(band * band, CONTRAST_SIGMA) + 1e-6).sqrt()

    edge_strength = gaussian_blur((gaussian_blur(level.fixed, 1.0) - gaussian_blur(level.fixed, 2.0)).abs(), 1.5)
    is_homogeneous = edge_strength <= edge_strength[weight > 0.5][::17].median()
    return _compute_uncentered_correlation(
        extract_texture(level.fixed), extract_texture(warped), weight * is_homogeneous
    )
