"""The affine subnetwork and the U-Net of one cascade (Yang et al. 2021).

Every subnetwork takes the same arguments: the channels `fixed` and `warped`, each (B, C, X, Y, Z) with even sizes, and
`weight`, (B, 1, X, Y, Z), which is 0 outside their common field of view.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctreg.devices import use_mixed_precision
from ctreg.networks.blocks import ConvBlock, concatenate_skips, create_displacement_head
from ctreg.networks.voxelmorph import VoxelMorphUNet
from ctreg.ops.filters import downsample, upsample
from ctreg.ops.memory_format import to_channels_last
from ctreg.ops.sampling import create_centered_indices
from ctreg.registration.similarity import compute_normal_equations

INPUT_FEATURE_COUNT = 16
NEGATIVE_SLOPE = 0.1


def _compute_centroid_indices(masks: Tensor, indices: Tensor) -> Tensor:
    """Return the (B, C, 3) centroids of `masks`, whose voxels lie at the (X·Y·Z, 3) `indices`."""
    return masks.flatten(2) @ indices / (masks.sum((2, 3, 4))[..., None] + 1e-3)


@torch.no_grad()
def compute_input_features(fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
    """Compute a subnetwork's input from the organ masks. It is summed over the organs, so any number of them works.

    The normal equations describe surfaces that are close. The offset between an organ's two centroids, spread over
    both masks, also describes a kidney that does not overlap its counterpart yet.

    Args:
        fixed: The fixed masks, (B, C, X, Y, Z).
        warped: The warped moving masks.
        weight: The weight of the common field of view, (B, 1, X, Y, Z).

    Returns:
        `INPUT_FEATURE_COUNT` channels at half resolution.
    """
    equations = compute_normal_equations(fixed, warped, weight)
    weight = downsample(weight)
    fixed, warped = downsample(fixed) * weight, downsample(warped) * weight
    indices = create_centered_indices(fixed).flatten(1).T
    centroid_offsets = _compute_centroid_indices(warped, indices) - _compute_centroid_indices(fixed, indices)
    centroid_offsets = centroid_offsets * (warped.sum((2, 3, 4))[..., None] > 1)
    offset_field = (centroid_offsets.transpose(1, 2) @ (fixed + warped).flatten(2)).unflatten(2, fixed.shape[2:]) / 4
    sums = [masks.sum(1, keepdim=True) for masks in (fixed, warped, 2 * (fixed - warped).abs())]
    return torch.cat([16 * equations.negative_gradient, 12 * equations.hessian, offset_field, *sums, weight], dim=1)


def _stack_channel_sums(fixed: Tensor, warped: Tensor) -> Tensor:
    return torch.cat([fixed.sum(1, keepdim=True), warped.sum(1, keepdim=True)], dim=1)


class _Encoder(nn.Module):
    """Convolutions of stride 2. The first has stride 1 on `compute_input_features`, which are at half resolution."""

    def __init__(self, channels: Sequence[int], uses_normal_equations: bool) -> None:
        super().__init__()
        self.uses_normal_equations = uses_normal_equations
        input_count, stride = (INPUT_FEATURE_COUNT, 1) if uses_normal_equations else (2, 2)
        self.blocks = nn.ModuleList([ConvBlock(input_count, channels[0], stride, NEGATIVE_SLOPE)])
        self.blocks.extend(ConvBlock(finer, coarser, 2, NEGATIVE_SLOPE) for finer, coarser in pairwise(channels))

    def forward(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> list[Tensor]:
        if self.uses_normal_equations:
            features = compute_input_features(fixed, warped, weight)
        else:
            features = _stack_channel_sums(fixed, warped)
        feature_maps = []
        with use_mixed_precision(fixed.device):
            for block in self.blocks:
                features = block(to_channels_last(features))
                feature_maps.append(features)
        return feature_maps


class AffineSubnetwork(nn.Module):
    """Strided convolutions, pooling to 4³, and one fully connected layer that predicts a matrix A and a shift b.

    Args:
        channels: The channel count of each level.
        uses_normal_equations: Whether the input is `compute_input_features` instead of the two images.
    """

    def __init__(self, channels: Sequence[int], uses_normal_equations: bool) -> None:
        super().__init__()
        self.encoder = _Encoder(channels, uses_normal_equations)
        self.head = nn.Linear(channels[-1] * 4**3, 12)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the affine transform from `fixed` to `warped` within the field of view `weight`.

        Returns:
            The matrix I + A, (B, 3, 3), and the displacement A·x + b in voxels, with x measured from the center.
        """
        features = self.encoder(fixed, warped, weight)[-1].float().contiguous()
        parameters = 0.02 * self.head(functional.adaptive_avg_pool3d(features, 4).flatten(1)).view(-1, 3, 4)
        matrix, shift = parameters[..., :3], parameters[..., 3:] * (fixed.shape[2] / 2)
        displacement = (matrix @ create_centered_indices(fixed).flatten(1) + shift).unflatten(2, fixed.shape[2:])
        return matrix + torch.diag_embed(torch.ones_like(matrix[..., 0])), displacement


class Cascade(nn.Module):
    """A U-Net whose finest feature map has half the resolution of the input.

    Args:
        channels: The channel count of each level.
        uses_normal_equations: Whether the input is `compute_input_features` instead of the two images.
    """

    def __init__(self, channels: Sequence[int], uses_normal_equations: bool) -> None:
        super().__init__()
        self.encoder = _Encoder(channels, uses_normal_equations)
        self.decoder = nn.ModuleList(
            ConvBlock(coarser + finer, finer, 1, NEGATIVE_SLOPE) for coarser, finer in pairwise(reversed(channels))
        )
        self.head = create_displacement_head(channels[0])

    def forward(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        """Predict the (B, 3, X, Y, Z) displacement in voxels from `fixed` to `warped` within `weight`."""
        *skips, features = self.encoder(fixed, warped, weight)
        with use_mixed_precision(fixed.device):
            for block, skip in zip(self.decoder, reversed(skips), strict=True):
                features = block(concatenate_skips([skip], features))
            displacement = self.head(features)
        return upsample(displacement.float().contiguous())


class IdentitySubnetwork(nn.Module):
    """Replaces the affine subnetwork in the VoxelMorph baseline."""

    def forward(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the identity matrix and a zero displacement, whatever `fixed`, `warped` and `weight` contain."""
        return torch.diag_embed(fixed.new_ones(fixed.shape[0], 3)), torch.zeros_like(weight).repeat(1, 3, 1, 1, 1)


class VoxelMorphCascade(VoxelMorphUNet):
    """VoxelMorph-2 with the interface of a `Cascade`.

    Args:
        channels: The channel count of each level.
    """

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__(2, channels, nested=False)

    def forward(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        """Predict the (B, 3, X, Y, Z) displacement in voxels from `fixed` to `warped`; `weight` is not used."""
        return self.predict_displacement(_stack_channel_sums(fixed, warped))
