"""Image agreement of two registered scans of one patient. Both are windowed to [0, 1]; sigmas are in voxels."""

from torch import Tensor

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import compute_box_max, downsample, gaussian_blur, upsample
from ctreg.registration.pair import PyramidLevel
from ctreg.registration.similarity import standardize_locally
from ctreg.registration.stages.lungs import MIN_LUNG_ML

LUNG_FIELD_SIGMA = 1.0

SHADING_SIGMA = 6.0
"""A CBCT's shading varies over centimeters."""
MAX_SHADING_HU = 250
"""A larger difference is anatomy, and must not be estimated as shading."""

MIN_TISSUE_CLASS_DIFFERENCE_HU = 300
"""Above any soft-tissue contrast, and below the contrast of soft tissue to air or bone."""

NOISE_SIGMA = 0.8
MIN_STRUCTURE_VARIANCE = 0.5
"""The variance of a standardized image in which structure is as strong as noise."""
MIN_LOCAL_CORRELATION = 0.1


def compute_vessel_correlation(level: PyramidLevel, fixed_to_moving: Field, lungs: Volume) -> float | None:
    """Average the local correlation inside the lungs, away from the pleura, under a slightly smoothed field.

    A deep breath deforms too much for `compute_texture_correlation`, and the vessel tree identifies a patient as well.

    Args:
        level: the scans at a spacing of about 2 mm.
        fixed_to_moving: the registration's field.
        lungs: the fixed scan's lung mask, at about 4 mm.

    Returns:
        The correlation; None if less than `MIN_LUNG_ML` of lung is in the common FOV.
    """
    coarse = fixed_to_moving.resample_to(level.grid.downsample())
    warped, weight = level.warp_moving(coarse.with_deformation(gaussian_blur(coarse.deformation, LUNG_FIELD_SIGMA)))
    interior = lungs.with_data(~compute_box_max(lungs.data < 0.5, 3)).resample_to(level.grid, padding="zeros")
    weight = weight * (interior.data > 0.5)
    if Volume(weight, level.grid).volume_ml < MIN_LUNG_ML:
        return None
    block_weight = downsample(weight)
    _, _, correlation = standardize_locally(level.fixed, warped, weight)
    return float((correlation * block_weight).sum() / block_weight.sum())


def detect_unmatched_voxels(level: PyramidLevel, warped: Tensor, weight: Tensor, difference_hu: Tensor) -> Volume:
    """Detect where only one scan has air or bone, or where distinct structure does not correlate.

    Args:
        level: provides the fixed image and the grid.
        warped: the warped moving image (1, 1, X, Y, Z).
        weight: the weight of the common FOV, from 0 to 1.
        difference_hu: the warped minus the fixed image, in HU.

    Returns:
        A boolean mask on the level's grid.
    """
    shading_hu = gaussian_blur(difference_hu.clamp(-MAX_SHADING_HU, MAX_SHADING_HU) * weight, SHADING_SIGMA)
    shading_hu /= gaussian_blur(weight, SHADING_SIGMA).clamp(min=1e-3)
    residual_hu = gaussian_blur((difference_hu - shading_hu) * weight, NOISE_SIGMA)
    is_different = residual_hu.abs() > MIN_TISSUE_CLASS_DIFFERENCE_HU
    fixed, _, correlation = standardize_locally(level.fixed, warped, weight)
    has_structure = gaussian_blur(downsample(fixed * fixed * weight), 1.0) > MIN_STRUCTURE_VARIANCE
    has_low_correlation = gaussian_blur(correlation, 1.0) < MIN_LOCAL_CORRELATION
    is_uncorrelated = upsample((has_structure & has_low_correlation).float()) > 0.5
    return Volume((is_different | is_uncorrelated) & (weight > 0.5), level.grid)
