"""The training loss of VoxelMorph++."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ctreg.distributed import all_reduce_sum
from ctreg.losses.regularity import compute_variation_loss
from ctreg.losses.similarity import LocalSimilarity
from ctreg.losses.warp import SpatialTransformer
from ctreg.registration.pair import compute_joint_weight, split_fov
from ctreg.training.samples import Sample


@dataclass(frozen=True)
class Objective:
    """-CC + λ · diffusion of the last pass's field, plus every pass's endpoint error on simulated pairs.

    The paper sums |∇u|² over the voxels. As in VoxelMorph's reference code, both terms are means here, the diffusion
    also over the three components and the three axes.

    Attributes:
        spacing_mm: The isotropic voxel size of the samples.
        diffusion_weight: The paper's λ.
        known_field_weight: The weight per mm of mean endpoint error; 0 trains unsupervised.
        similarity: The local cross-correlation loss.
        warp: The spatial transformer that warps the moving image.
    """

    spacing_mm: float
    diffusion_weight: float
    known_field_weight: float
    similarity: LocalSimilarity
    warp: SpatialTransformer = field(repr=False)

    def __call__(self, displacements: list[Tensor], batch: Sample) -> dict[str, Tensor]:
        """Compute the loss terms.

        Args:
            displacements: The total displacement after each pass, (B, 3, X, Y, Z) in voxels.
            batch: A batch of `TrainingPairs`.

        Returns:
            Scalars by name. `loss` is minimized. `score` is the last pass's mean endpoint error in mm if the ground
            truth is known and used, and otherwise the unsupervised loss.
        """
        fixed, fixed_fov = split_fov(batch["fixed"])
        warped, warped_fov = split_fov(self.warp(batch["moving"], displacements[-1]))
        similarity = self.similarity(warped, fixed, compute_joint_weight(fixed_fov, warped_fov.detach()))
        diffusion = compute_variation_loss(displacements[-1]) / 3
        loss = similarity + self.diffusion_weight * diffusion
        terms = {"similarity": similarity, "diffusion": diffusion, "loss": loss, "score": loss}
        if self.known_field_weight:
            weight = batch["known"]
            weight_sum = all_reduce_sum(weight.sum())
            endpoint_errors = [
                ((displacement - batch["truth"]).square().sum(1, keepdim=True) + 1e-4).sqrt()
                for displacement in displacements
            ]
            error_sums = all_reduce_sum(torch.stack([(errors * weight).sum() for errors in endpoint_errors]))
            mean_errors_mm = error_sums * self.spacing_mm / weight_sum.clamp(min=1)
            terms["loss"] = loss + self.known_field_weight * mean_errors_mm.mean()
            terms["score"] = torch.where(weight_sum > 0, mean_errors_mm[-1], loss)
        return terms
