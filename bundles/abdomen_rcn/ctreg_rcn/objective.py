"""The forward pass and the loss of one training step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from monai.inferers import Inferer
from monai.losses import DiceCELoss
from torch import Tensor

from ctreg.distributed import all_gather_batch
from ctreg.losses.regularity import (
    compute_determinant_loss,
    compute_negative_jacobian_loss,
    compute_orthogonality_loss,
    compute_variation_loss,
)
from ctreg.losses.similarity import LocalSimilarity, compute_correlation_loss
from ctreg.losses.warp import SpatialTransformer
from ctreg.registration.pair import compute_joint_weight, split_fov
from ctreg.training.samples import Sample
from ctreg_rcn.network import RecursiveCascades, SubnetworkOutput

Prediction = tuple[tuple[Tensor, list[SubnetworkOutput]] | None, Tensor | None]
"""The result of `run_subnetworks`, and the segmentation logits. Either is None if that network is not trained."""

MASKED_LOGIT = -1e4
"""Added to a logit, this gives its class a probability of 0."""


class TrainingInferer(Inferer):
    """Runs the registration and the segmentation network on a batch of `TrainingPairs`."""

    def __call__(self, inputs: Any, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Prediction:
        """Return the prediction of the `RecursiveCascades` `network` for the batch `inputs`."""
        cascades = cast(RecursiveCascades, network)
        logits = None if cascades.finder is None else cascades.finder(inputs["scan"])
        registration = cascades.run_subnetworks(inputs["fixed"], inputs["moving"]) if "fixed" in inputs else None
        return registration, logits


def compute_segmentation_loss(logits: Tensor, labels: Tensor, ignored: Tensor) -> Tensor:
    """Compute MONAI's cross-entropy plus 1 minus the organs' mean soft Dice, over the batch of all processes.

    Args:
        logits: The background's and the organs' logits, (B, 1 + organs, X, Y, Z).
        labels: The class indices, (B, 1, X, Y, Z).
        ignored: (B, organs), 1 for each organ that a sample does not label. Its probability counts as background.
    """
    background, organs = logits[:, :1], logits[:, 1:]
    ignored = ignored[..., None, None, None]
    background = torch.cat([background, organs + MASKED_LOGIT * (1 - ignored)], dim=1).logsumexp(1, keepdim=True)
    merged_logits = torch.cat([background, organs + MASKED_LOGIT * ignored], dim=1)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)
    return loss(all_gather_batch(merged_logits), all_gather_batch(labels))


@dataclass(frozen=True)
class Objective:
    """The loss of the paper's equations 5 to 7, plus the segmentation loss.

    Attributes:
        orthogonality_weight: The paper's λ1.
        determinant_weight: The paper's λ2.
        variation_weight: The paper's λ3.
        jacobian_weight: The paper's λ4.
        jacobian_margin: The Jacobian determinant below which the penalty applies; the paper's is 0.
        affine_weight: The weight of the affine subnetwork's whole loss; the paper's is 1.
        between_weight: The weight of the similarity after each cascade but the last; the paper's is 0.
        warp: The spatial transformer that warps the moving channels.
        local: VoxelMorph's local similarity, or None for the paper's correlation over the whole image.
    """

    orthogonality_weight: float
    determinant_weight: float
    variation_weight: float
    jacobian_weight: float
    jacobian_margin: float
    affine_weight: float
    between_weight: float
    warp: SpatialTransformer = field(repr=False)
    local: LocalSimilarity | None = None

    def _compute_similarity_loss(self, output: SubnetworkOutput) -> Tensor:
        fixed, fixed_fov = split_fov(output.fixed)
        warped, warped_fov = split_fov(self.warp(output.moving, output.displacement))
        weight = compute_joint_weight(fixed_fov, warped_fov.detach())
        if self.local is None:
            return compute_correlation_loss(warped * weight, fixed * weight)
        return self.local(warped, fixed, weight)

    def _compute_registration_terms(self, matrix: Tensor, outputs: list[SubnetworkOutput]) -> dict[str, Tensor]:
        affine_output, *cascade_outputs = outputs
        terms = {
            "affine": self._compute_similarity_loss(affine_output),
            "orthogonality": compute_orthogonality_loss(matrix),
            "determinant": compute_determinant_loss(matrix),
        }
        loss = self.affine_weight * (
            terms["affine"]
            + self.orthogonality_weight * terms["orthogonality"]
            + self.determinant_weight * terms["determinant"]
        )
        score = terms["affine"]
        if cascade_outputs:
            score = self._compute_similarity_loss(cascade_outputs[-1])
            variations = [compute_variation_loss(output.increment) for output in cascade_outputs]
            terms["similarity"] = score
            terms["variation"] = torch.stack(variations).sum()
            terms["jacobian"] = compute_negative_jacobian_loss(cascade_outputs[-1].displacement, self.jacobian_margin)
            loss = loss + score + self.variation_weight * terms["variation"] + self.jacobian_weight * terms["jacobian"]
        if self.between_weight:
            for output in cascade_outputs[:-1]:
                loss = loss + self.between_weight * self._compute_similarity_loss(output)
        return terms | {"loss": loss, "score": score}

    def __call__(self, prediction: Prediction, batch: Sample) -> dict[str, Tensor]:
        """Compute the loss terms of `prediction` for `batch`.

        Returns:
            Scalars by name. `loss` is minimized, and `score`, which has no regularizer, selects the best epoch.
        """
        registration, logits = prediction
        terms = self._compute_registration_terms(*registration) if registration else {}
        if logits is None:
            return terms
        segmentation = compute_segmentation_loss(logits, batch["scan_labels"], batch["scan_ignored"])
        totals = {name: terms.get(name, 0) + segmentation for name in ("loss", "score")}
        return terms | {"segmentation": segmentation} | totals
