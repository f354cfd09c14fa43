"""Hounsfield units and windows."""

import numpy as np
import torch
from torch import Tensor

from ctreg.errors import InputError
from ctreg.ops.filters import compute_box_max, compute_box_mean
from ctreg.tissue import AIR_HU, MAX_CALIBRATED_TISSUE_OFFSET_HU, MIN_NOISY_AIR_HU, TISSUE_THRESHOLD_HU

FOV_EROSION_WIDTH = 5
"""The erosion kernel's width in samples, which are three voxels apart: it excludes six voxels at the FOV boundary."""

BLENDED_PADDING_RATIO_RANGE = (0.2, 0.8)
"""The range of (tissue - interior minimum) / (tissue - global minimum) that indicates blended padding.

Within it, the global minimum is not air but padding that resampling blended into the FOV boundary. Above it, both
minima are air or lung; below it, the interior contains no air.
"""

MIN_SPAN_HU = 30
"""Any CT has a wider range than this, and a scan that was scaled to [0, 1] or to unit variance a narrower one."""


def apply_window(hu: Tensor, low_hu: float, high_hu: float) -> Tensor:
    """Clip `hu` to the window from `low_hu` to `high_hu`, and scale that window to [0, 1]."""
    return hu.clamp(low_hu, high_hu).sub_(low_hu).div_(high_hu - low_hu)


def invert_window(image: Tensor, low_hu: float, high_hu: float) -> Tensor:
    """Convert `image` from [0, 1] back to the window from `low_hu` to `high_hu`."""
    return image * (high_hu - low_hu) + low_hu


def require_hu(values: Tensor, name: str) -> None:
    """Raise an InputError that starts with `name` if `values`, (..., X, Y, Z), are normalized rather than in HU."""
    samples = values[..., ::2, ::2, ::2].float()
    samples = samples if samples.sum().isfinite() else samples[samples.isfinite()]
    low, high = map(float, samples.aminmax()) if samples.numel() else (0.0, 0.0)
    if 0 < high - low < MIN_SPAN_HU or low == 0 < high <= 255:
        raise InputError(
            f"{name} is not in Hounsfield units: its values run from {low:.3g} to {high:.3g}. Provide the unscaled scan"
        )


def restore_clipped_range(scan: Tensor) -> Tensor:
    """Restore air and bone where `scan`, (..., X, Y, Z) in HU, was clipped to a soft-tissue window.

    A scan that is not clipped is returned unchanged.
    """
    if not scan.dtype.is_signed or not TISSUE_THRESHOLD_HU < scan.min() < -50:
        return scan
    values = scan.float()
    low, high = values.aminmax()
    clipped_masks = values <= low + 1, values >= high - 1  # Resampling and rounding shift a limit by up to 1 HU.
    air, bone = (((compute_box_mean(clipped.float()) - 0.4) / 0.6).clamp(0, 1) for clipped in clipped_masks)
    return values.lerp(torch.full_like(values, AIR_HU), air) + 400 * bone


def _estimate_air_and_tissue(values: Tensor) -> tuple[float, float]:
    """Return the 0.2th percentile of the finite `values`, and the median of the upper half of their range."""
    sorted_values = np.sort(values.cpu().numpy(), axis=None)
    sorted_values = sorted_values[: sorted_values.searchsorted(np.float32("inf"))]
    air, high_value = sorted_values[len(sorted_values) // 500], sorted_values[-1 - len(sorted_values) // 20]
    upper_half = sorted_values[sorted_values.searchsorted((air + high_value) / 2) :]
    return float(air), float(upper_half[(len(upper_half) - 1) // 2])


def estimate_calibration(values: Tensor, fov_mask: Tensor) -> tuple[float, float]:
    """Estimate the linear map from stored `values`, (1, 1, X, Y, Z), to HU within the boolean `fov_mask`.

    Returns:
        `water` and `gain`, with HU = (value - water) · gain. They are 0 and 1 for a scan that is already in HU.
    """
    samples, sampled_fov = values[..., ::3, ::3, ::3].float(), fov_mask[..., ::3, ::3, ::3].contiguous()
    if sampled_fov.any():
        interior = sampled_fov & ~compute_box_max(~sampled_fov, FOV_EROSION_WIDTH)
        air, tissue = _estimate_air_and_tissue(samples.where(sampled_fov, torch.inf))
        interior_air, interior_tissue = (
            _estimate_air_and_tissue(samples.where(interior, torch.inf)) if interior.any() else (air, tissue)
        )
        low_ratio, high_ratio = BLENDED_PADDING_RATIO_RANGE
        if low_ratio * (interior_tissue - air) < interior_tissue - interior_air < high_ratio * (interior_tissue - air):
            air, tissue = interior_air, interior_tissue
        if tissue > air and (abs(interior_tissue) > MAX_CALIBRATED_TISSUE_OFFSET_HU or interior_air < MIN_NOISY_AIR_HU):
            return tissue, AIR_HU / (air - tissue)
    return 0.0, 1.0


def calibrate_hu(values: Tensor, fov_mask: Tensor) -> Tensor:
    """Convert stored `values`, (1, 1, X, Y, Z), to floating-point HU, with air outside the boolean `fov_mask`.

    A scan in HU keeps its values. One whose soft tissue is far from 0 (stored unsigned, or an uncalibrated CBCT) is
    scaled so that air is -1000 and soft tissue 0.
    """
    water, gain = estimate_calibration(values, fov_mask)
    return (values - water).float().mul_(gain).masked_fill_(~fov_mask, AIR_HU)
