"""The lung conserves its mass, so in a deep breath its density follows its volume."""

import torch

from ctreg.geometry.field import Field
from ctreg.geometry.volume import Volume
from ctreg.ops.filters import gaussian_blur
from ctreg.tissue import LUNG_VOLUME_RATIO_RANGE

SMOOTHING_SIGMA_MM = 8.0


def compute_lung_volume_ratio(lungs: Volume, fixed_to_moving: Field) -> Volume:
    """Compute the smoothed Jacobian determinant of `fixed_to_moving` in the float mask `lungs`; it is 1 outside."""
    determinant = fixed_to_moving.to(lungs.data.device).resample_to(lungs.grid).compute_jacobian().data
    weighted = torch.cat([determinant.clamp_(*LUNG_VOLUME_RATIO_RANGE) * lungs.data, lungs.data], dim=1)
    sums = gaussian_blur(weighted, SMOOTHING_SIGMA_MM / lungs.grid.spacing_mm)
    return lungs.with_data(1 + lungs.data * (sums[:, :1] / sums[:, 1:].clamp(min=1e-3) - 1))
