"""Linearized image similarity: the normal equations of the step that aligns two images better.

The rigid stage, the networks and the refinement all start from this linearization.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ctreg.ops.filters import compute_box_sum, compute_central_difference, downsample, get_device_constant, upsample
from ctreg.ops.slabs import compute_by_slabs
from ctreg.tissue import MIN_FAT_HU
from ctreg.transforms.intensity import invert_window

NOISE_LEVEL = 0.007
"""The contrast of noise after `compress_intensities`: about 12 HU in the lung and 25 HU in soft tissue."""

MIN_TISSUE_INTENSITY = 0.025
"""Windowed intensities above this are tissue, including lung: -925 HU in the thorax bundle's window."""

HESSIAN_CHANNELS = ((0, 1, 2), (1, 3, 4), (2, 4, 5))
"""The channel, of six, that stores element (i, j) of a symmetric 3×3 matrix."""


@dataclass(frozen=True)
class NormalEquations:
    """The equations `hessian` · step = `negative_gradient` of each 2×2×2 block, with the step in image voxels.

    Attributes:
        negative_gradient: (B, 3, X, Y, Z), at half the images' resolution.
        hessian: the Gauss-Newton approximation (B, 6, X, Y, Z), in the order of `HESSIAN_CHANNELS`.
    """

    negative_gradient: Tensor
    hessian: Tensor

    def get_hessian_columns(self) -> list[Tensor]:
        """Return the three columns of the Hessian, each (B, 3, X, Y, Z)."""
        channels = self.hessian.split(1, dim=1)
        return [torch.cat([channels[index] for index in column], dim=1) for column in HESSIAN_CHANNELS]

    def compute_step_length(self, step: Tensor) -> Tensor:
        """Compute the RMS in image voxels of `step`, (B, 3, X, Y, Z) in blocks, weighted by the Hessian's trace."""
        weight = self.hessian[:, 0] + self.hessian[:, 3] + self.hessian[:, 5]
        return 2 * ((step.square().sum(1) * weight).sum() / weight.sum().clamp(min=1e-9)).sqrt()

    def add_displacement_prior(self, offset: Tensor, weight: Tensor) -> NormalEquations:
        """Add a quadratic penalty on the step's distance from an offset.

        Args:
            offset: (B, 3, X, Y, Z), the step that the prior prefers, in blocks.
            weight: (B, 1, X, Y, Z), the weight of the penalty.
        """
        identity = get_device_constant([1, 0, 0, 1, 0, 1], weight).view(6, 1, 1, 1)
        return NormalEquations(
            self.negative_gradient.addcmul(offset, weight, value=2), self.hessian.addcmul(identity, weight)
        )

    def apply_weight(self, weight: Tensor) -> NormalEquations:
        """Multiply each block's equations by `weight` (B, 1, X, Y, Z)."""
        return NormalEquations(self.negative_gradient * weight, self.hessian * weight)


def compute_normal_equations(
    fixed: Tensor, warped: Tensor, weight: Tensor, robust_scale: float | None = None
) -> NormalEquations:
    """Linearize the squared difference of two images, with the mean of their central-difference gradients.

    Args:
        fixed: (B, C, X, Y, Z), with any number of channels.
        warped: the moving image on the same grid.
        weight: (B, 1, X, Y, Z), the weight of each voxel.
        robust_scale: the scale of a Cauchy loss, which downweights larger differences; None for least squares.
    """

    def compute_slab(block_rows: slice) -> Tensor:
        start, stop = 2 * block_rows.start, 2 * block_rows.stop
        with_halo = slice(max(start - 1, 0), stop + 1)
        without_halo = slice(start - with_halo.start, stop - with_halo.start)
        residual = fixed[:, :, start:stop] - warped[:, :, start:stop]
        image_sum = fixed[:, :, with_halo] + warped[:, :, with_halo]
        # Four times the mean gradient.
        gradients = [
            compute_central_difference(image_sum, -3)[:, :, without_halo],
            compute_central_difference(image_sum[:, :, without_halo], -2),
            compute_central_difference(image_sum[:, :, without_halo], -1),
        ]
        slab_weight = weight[:, :, start:stop]
        if robust_scale is not None:
            slab_weight = slab_weight / (residual * residual).mul_(robust_scale**-2).add_(1)
        weighted = [gradient * slab_weight for gradient in gradients]
        factors = [(weighted[i], residual) for i in range(3)]
        factors += [(weighted[i], gradients[j]) for i in range(3) for j in range(i, 3)]
        return torch.cat([downsample(_sum_channels(left * right)) for left, right in factors], dim=1)

    size_x, size_y, size_z = fixed.shape[2:]
    sums = compute_by_slabs(compute_slab, (size_x // 2, 2 * size_y, size_z * fixed.shape[1]), fixed, warped)
    return NormalEquations(sums[:, :3].div_(4), sums[:, 3:].div_(16))


def _sum_channels(values: Tensor) -> Tensor:
    return values if values.shape[1] == 1 else values.sum(1, keepdim=True)


IntensityTransform = Callable[[Tensor], Tensor]
"""Maps a windowed CT to the intensities that are correlated, in which noise has the contrast `NOISE_LEVEL`."""


def compress_intensities(image: Tensor) -> Tensor:
    """Take the square root of the windowed CT `image`, so that the chest wall does not dominate adjacent vessels."""
    return (image + 0.02).sqrt_()


@dataclass(frozen=True)
class SoftTissueTransform:
    """An intensity transform that expands soft-tissue contrast.

    Attributes:
        window_hu: the CT numbers that map to 0 and 1 in the input.
        noise_hu: the soft-tissue contrast that is mapped to `NOISE_LEVEL`.
        expanded_range_hu: the range that has full contrast.
        outside_slope: the relative contrast outside that range, in gas, lung and bone.
    """

    window_hu: Sequence[float]
    noise_hu: float
    expanded_range_hu: Sequence[float] = (MIN_FAT_HU, 220)
    outside_slope: float = 0.15

    def __call__(self, image: Tensor) -> Tensor:
        """Transform the windowed CT `image`."""
        hu = invert_window(image, *self.window_hu)
        return hu.clamp(*self.expanded_range_hu).lerp_(hu, self.outside_slope).mul_(NOISE_LEVEL / self.noise_hu)


def standardize_locally(
    fixed: Tensor, warped: Tensor, weight: Tensor, intensity_transform: IntensityTransform = compress_intensities
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize two images to a local mean of 0 and standard deviation of 1, in a window of 6×6×6 voxels.

    The squared difference of the results is, up to a constant, the negative local cross-correlation.

    Args:
        fixed: a windowed CT (B, 1, X, Y, Z).
        warped: the moving image on the same grid.
        weight: (B, 1, X, Y, Z), the weight of each voxel in the local moments.
        intensity_transform: applied to both images first.

    Returns:
        The standardized fixed and warped images, and their local correlation at half resolution.
    """
    fixed, warped = intensity_transform(fixed), intensity_transform(warped)
    weighted_fixed, weighted_warped = fixed * weight, warped * weight
    sums = torch.cat(
        [
            downsample(weight),
            downsample(weighted_fixed),
            downsample(weighted_warped),
            downsample(weighted_fixed * fixed),
            downsample(weighted_warped * warped),
            downsample(weighted_fixed * warped),
        ],
        dim=1,
    )
    sums = compute_box_sum(sums, 3)
    moments = sums[:, 1:] / (sums[:, :1] + 1e-6)
    mean = moments[:, :2]
    inverse_std = (moments[:, 2:4] - mean * mean).clamp_(min=0).add_(NOISE_LEVEL**2).rsqrt_()
    correlation = (moments[:, 4:] - mean[:, :1] * mean[:, 1:]) * inverse_std[:, :1] * inverse_std[:, 1:]
    fixed = (fixed - upsample(mean[:, :1])).mul_(upsample(inverse_std[:, :1]))
    warped = (warped - upsample(mean[:, 1:])).mul_(upsample(inverse_std[:, 1:]))
    return fixed, warped, correlation
