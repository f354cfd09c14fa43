"""Conversion of a raw CT or CBCT to Hounsfield units on a canonical grid."""

from torch import Tensor

from ctreg.geometry.volume import Volume
from ctreg.tissue import AIR_HU
from ctreg.transforms.intensity import estimate_calibration
from ctreg.transforms.masks import detect_fov, exclude_partial_slices


def compute_hu_and_fov(scan: Volume, spacing_mm: float) -> tuple[Volume, Tensor]:
    """Calibrate `scan` and resample it to a canonical isotropic grid of `spacing_mm`.

    Returns:
        The scan in HU, and its FOV weights, (1, 1, X, Y, Z): the measured proportion of each voxel.
    """
    fov_mask = detect_fov(scan)
    grid = scan.grid.to_canonical_isotropic(spacing_mm)
    water, gain = estimate_calibration(scan.data, fov_mask)
    fov_mask = exclude_partial_slices(scan, fov_mask, air=water + AIR_HU / gain)
    # Calibrating after resampling avoids a floating-point copy of the entire scan.
    weighted_values = scan.with_data(scan.data.where(fov_mask, 0)).resample_to(grid, padding="zeros").data
    fov_weights = scan.with_data(fov_mask).resample_to(grid, padding="zeros").data
    above_air = (weighted_values * gain).add_(fov_weights, alpha=-AIR_HU - water * gain)
    return Volume(above_air.div_(fov_weights.clamp(min=1e-3)).add_(AIR_HU), grid), fov_weights
