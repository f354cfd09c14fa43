"""VoxelMorph++ (Liu and Liu) and its baseline, VoxelMorph-2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctreg.networks.blocks import ExportableNetwork
from ctreg.networks.voxelmorph import VoxelMorphUNet
from ctreg.ops.filters import downsample, upsample
from ctreg.registration.similarity import compute_normal_equations, standardize_locally

INPUT_FEATURE_COUNT = 16


@torch.no_grad()
def compute_input_features(fixed: Tensor, moving: Tensor, weight: Tensor) -> Tensor:
    """Compute the network's input: both images and their local normal equations. It has no trainable parameters.

    Args:
        fixed: The windowed fixed image, (B, 1, X, Y, Z) with even sizes.
        moving: The windowed moving image on the same grid.
        weight: The weight of the common field of view, of the same shape.

    Returns:
        `INPUT_FEATURE_COUNT` channels at half resolution.
    """
    fixed_z, moving_z, correlation = standardize_locally(fixed, moving, weight)
    equations = compute_normal_equations(fixed_z, moving_z, weight, robust_scale=2.0)
    images = torch.cat([6 * fixed - 1.5, 6 * moving - 1.5, fixed_z, moving_z, (fixed_z - moving_z).abs()], dim=1)
    images = downsample(images * weight)
    weight = downsample(weight)
    return torch.cat(
        [4 * equations.negative_gradient, 3 * equations.hessian, images, correlation * weight, weight], dim=1
    )


class VoxelMorph(VoxelMorphUNet, ExportableNetwork):
    """A U-Net that predicts the displacement from a fixed to a moving image.

    The argument names are the keys of `architecture` in model.json.

    Args:
        channels: The channel count of each level.
        nested: Whether this is VoxelMorph++ instead of VoxelMorph-2.
        evidence: Whether the U-Net reads `compute_input_features` instead of the two images. Sizes must then be even.
    """

    def __init__(
        self, channels: Sequence[int] = (16, 32, 32, 32, 32), nested: bool = True, evidence: bool = False
    ) -> None:
        super().__init__(INPUT_FEATURE_COUNT if evidence else 2, channels, nested)
        self.uses_normal_equations = evidence
        self.architecture = {"channels": list(channels), "nested": nested, "evidence": evidence}

    def forward(self, image: Tensor, weight: Tensor | None = None) -> Tensor:
        """Predict the displacement in voxels, (B, 3, X, Y, Z).

        Args:
            image: The fixed and the moving image in [0, 1], (B, 2, X, Y, Z).
            weight: The weight of their common field of view, (B, 1, X, Y, Z); None is 1 everywhere.
        """
        if not self.uses_normal_equations:
            return self.predict_displacement(image)
        fixed, moving = image.split(1, dim=1)
        features = compute_input_features(fixed, moving, torch.ones_like(fixed) if weight is None else weight)
        return upsample(self.predict_displacement(features))
