"""Local correlation of the fine detail in lung and bone."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ctreg.ops.filters import compute_box_max, downsample, gaussian_blur, upsample
from ctreg.registration.similarity import standardize_locally
from ctreg.registration.stages.refinement import LocalCorrelation
from ctreg.tissue import MIN_METAL_HU, MIN_TRABECULAR_BONE_HU, TISSUE_THRESHOLD_HU
from ctreg.transforms.intensity import invert_window

HIGH_PASS_SIGMA_VOXELS = 1.2
HIGH_PASS_RATIO = 0.9
"""The ratio of the local mean that is subtracted."""
METAL_RADIUS_BLOCKS = 4
"""16 mm at a spacing of 2 mm, which covers the blooming and the strongest streaks."""


@dataclass(frozen=True)
class DetailCorrelation(LocalCorrelation):
    """Correlates high-pass filtered images, except in soft tissue, whose faint contrast would be lost in the noise.

    Streaks, shading and consolidation are wider than the vessels and the cortex that locate a point. Near metal the
    images are not filtered either, since it blooms differently in each scan.

    Attributes:
        window_hu: the CT numbers that map to 0 and 1 in the images, by which soft tissue is recognized; None
            filters soft tissue too.
        gain: scales the filtered images, so that a CBCT's noise stays below `NOISE_LEVEL`. Coarse levels allow more.
    """

    window_hu: Sequence[float] | None = None
    gain: float = 0.5

    def standardize_images(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images to compare and their correlation, as `standardize_locally` does for the same arguments."""
        mean_weight = HIGH_PASS_RATIO / gaussian_blur(weight, HIGH_PASS_SIGMA_VOXELS).clamp_(min=1e-3)

        def apply_high_pass(image: Tensor) -> Tensor:
            image = self.intensity_transform(image)
            local_sum = gaussian_blur(image * weight, HIGH_PASS_SIGMA_VOXELS)
            return image.addcmul(local_sum, mean_weight, value=-1).mul_(self.gain)

        detail = standardize_locally(fixed, warped, weight, apply_high_pass)
        if self.window_hu is None:
            return detail
        hu = invert_window(fixed, *self.window_hu)
        soft_ratio = downsample(((hu > TISSUE_THRESHOLD_HU) & (hu < MIN_TRABECULAR_BONE_HU)).float())
        block_weight = gaussian_blur(soft_ratio, HIGH_PASS_SIGMA_VOXELS / 2).sub_(0.4).mul_(2).clamp_(0, 1)
        is_near_metal = compute_box_max(downsample((hu > MIN_METAL_HU).float()) > 0, 2 * METAL_RADIUS_BLOCKS + 1)
        block_weight.masked_fill_(is_near_metal, 1)
        voxel_weight = upsample(block_weight)
        plain = super().standardize_images(fixed, warped, weight)
        return (
            detail[0].lerp_(plain[0], voxel_weight),
            detail[1].lerp_(plain[1], voxel_weight),
            detail[2].lerp_(plain[2], block_weight),
        )
