"""The recursive cascaded network, stored together with the organ segmentation network that provides its input."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ctreg.networks.blocks import ExportableNetwork
from ctreg.ops.filters import downsample, upsample
from ctreg.ops.sampling import compose_displacements, warp_tensor
from ctreg.registration.pair import append_fov, compute_joint_weight, split_fov
from ctreg_rcn.segmentation_network import OrganSegmentationNetwork
from ctreg_rcn.subnetworks import AffineSubnetwork, Cascade, IdentitySubnetwork, VoxelMorphCascade


@dataclass(frozen=True)
class SubnetworkOutput:
    """The result of one subnetwork, at the resolution at which it ran.

    Attributes:
        increment: The displacement that this subnetwork predicted, (B, 3, X, Y, Z) in voxels.
        displacement: The composition of all increments up to this one.
        fixed: The fixed channels in the layout of `append_fov`.
        moving: The unwarped moving channels in the same layout.
    """

    increment: Tensor
    displacement: Tensor
    fixed: Tensor
    moving: Tensor


class RecursiveCascades(ExportableNetwork):
    """An affine subnetwork followed by U-Nets that share no weights. Spatial sizes must be multiples of four.

    The argument names are the keys of `architecture` in model.json.

    Args:
        cascades: The number of U-Nets.
        affine_channels: The channel count of each level of the affine subnetwork.
        cascade_channels: The channel count of each level of a U-Net.
        coarse: The number of subnetworks, starting with the affine one, that run at half resolution.
        evidence: Whether the subnetworks read `compute_input_features` instead of the two images.
        finder: The arguments of the `OrganSegmentationNetwork`, or None to have none.
        voxelmorph: Whether to build the baseline, which has no affine subnetwork and VoxelMorph-2 as each cascade.
    """

    def __init__(
        self,
        cascades: int,
        affine_channels: Sequence[int],
        cascade_channels: Sequence[int],
        coarse: int,
        evidence: bool,
        finder: dict | None,
        voxelmorph: bool = False,
    ) -> None:
        super().__init__()
        self.coarse_count = coarse
        self.uses_normal_equations = evidence
        self.architecture = {
            "cascades": cascades,
            "affine_channels": list(affine_channels),
            "cascade_channels": list(cascade_channels),
            "coarse": coarse,
            "evidence": evidence,
            "finder": finder,
            "voxelmorph": voxelmorph,
        }
        self.affine = IdentitySubnetwork() if voxelmorph else AffineSubnetwork(affine_channels, evidence)
        self.cascades = nn.ModuleList(
            VoxelMorphCascade(cascade_channels) if voxelmorph else Cascade(cascade_channels, evidence)
            for _ in range(cascades)
        )
        # The attribute's name is the prefix of the segmentation network's keys in stored state dicts.
        self.finder = None if finder is None else OrganSegmentationNetwork(**finder)

    def initialize_from(self, other: ExportableNetwork) -> None:
        """Copy the weights of `other`, whose segmentation network may have fewer organ classes."""
        assert isinstance(other, RecursiveCascades)
        target, source = self.architecture["finder"], other.architecture["finder"]
        if target and source and target["organs"] > source["organs"] and target["channels"] == source["channels"]:
            assert self.finder is not None and other.finder is not None
            self.finder.initialize_from(other.finder)
            other = deepcopy(other)
            other.finder = self.finder
            other.architecture["finder"] = target
        super().initialize_from(other)

    def run_subnetworks(self, fixed: Tensor, moving: Tensor) -> tuple[Tensor, list[SubnetworkOutput]]:
        """Run the affine subnetwork and each cascade.

        The displacements are composed, so each subnetwork reads the moving scan after a single resampling.

        Args:
            fixed: The fixed channels in the layout of `append_fov`, (B, C + 1, X, Y, Z).
            moving: The moving channels on the same grid.

        Returns:
            The affine subnetwork's (B, 3, 3) matrix, and the output of each subnetwork.
        """
        full_resolution = fixed, moving
        if self.coarse_count:
            fixed, moving = downsample(fixed), downsample(moving)
        matrix, displacement = self.affine(*_split_inputs(fixed, moving))
        outputs = [SubnetworkOutput(displacement, displacement, fixed, moving)]
        for index, cascade in enumerate(self.cascades, start=1):
            if index == self.coarse_count:
                fixed, moving = full_resolution
                displacement = 2 * upsample(displacement)
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.uses_normal_equations):
                inputs = _split_inputs(fixed, warp_tensor(moving, displacement))
            increment = cascade(*inputs)
            displacement = compose_displacements(increment, displacement)
            outputs.append(SubnetworkOutput(increment, displacement, fixed, moving))
        return matrix, outputs

    def forward(self, image: Tensor) -> Tensor:
        """Map `image`, C fixed and C moving channels of (B, 2C, X, Y, Z), to the total displacement in voxels."""
        fixed, moving = (append_fov(channels, torch.ones_like(channels[:, :1])) for channels in image.chunk(2, dim=1))
        _, outputs = self.run_subnetworks(fixed, moving)
        displacement = outputs[-1].displacement
        return displacement if displacement.shape[2:] == image.shape[2:] else 2 * upsample(displacement)


def _split_inputs(fixed: Tensor, warped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fixed channels, the warped channels and the weight of their common field of view."""
    fixed, fixed_fov = split_fov(fixed)
    warped, warped_fov = split_fov(warped)
    return fixed, warped, compute_joint_weight(fixed_fov, warped_fov.detach())
