"""Majority-vote fusion of label maps that were propagated to one grid."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ctreg.geometry.transform import MIN_FOV_WEIGHT, Transform
from ctreg.geometry.volume import Volume
from ctreg.transforms.labels import get_label_values
from ctreg.transforms.warping import warp_labels

CHUNK_VOXELS = 2**20


@dataclass(frozen=True)
class PropagatedLabels:
    """The label map of one atlas on the target grid.

    Attributes:
        labels: The integer label of each target voxel.
        fov_mask: Whether each target voxel lies in the common field of view of the atlas and the target.
        values: The nonzero values of the label map before propagation.
    """

    labels: Tensor
    fov_mask: Tensor
    values: Collection[int]

    @classmethod
    def from_transform(cls, labels: Volume, transform: Transform) -> PropagatedLabels:
        """Propagate the `labels` of the moving scan of `transform` to the grid of its fixed scan."""
        fov_mask = transform.compute_common_fov(transform.forward.grid) > MIN_FOV_WEIGHT
        return cls(warp_labels(transform.forward, labels).data.cpu(), fov_mask, get_label_values(labels))


def _count_votes(labels: Tensor, fov_masks: Tensor, atlas_values: Sequence[Collection[int]]) -> tuple[Tensor, Tensor]:
    """Return the winning label and its vote ratio for each voxel of the (atlases, voxels) tensors.

    An atlas that lacks a label value abstains from the vote between that value and the background.
    """
    best_label = torch.zeros_like(labels[0])
    best_ratio = torch.zeros(labels.shape[1], device=labels.device)
    is_background = fov_masks & (labels == 0)
    for value in sorted(set[int]().union(*atlas_values)):
        lacks_value = torch.tensor([value not in values for values in atlas_values], device=labels.device)
        abstains = lacks_value[:, None] & is_background
        label_votes = ((labels == value) & fov_masks).sum(0)
        background_votes = (is_background & ~abstains).sum(0)
        ratio = label_votes / (fov_masks & ~abstains).sum(0).clamp(min=1)
        is_best = (ratio > best_ratio) & (label_votes >= background_votes)
        best_label = best_label.masked_fill(is_best, value)
        best_ratio = torch.where(is_best, ratio, best_ratio)
    background_ratio = is_background.sum(0) / fov_masks.sum(0).clamp(min=1)
    return best_label, torch.where(best_label > 0, best_ratio, background_ratio)


def fuse_labels(atlases: Sequence[PropagatedLabels], target: Volume) -> tuple[Volume, Volume]:
    """Fuse label maps by majority vote.

    Args:
        atlases: The label maps on the grid of `target`.
        target: The volume whose grid the results take.

    Returns:
        The fused label map, and the agreement: for each voxel, the ratio of the voting atlases that gave its label.
    """
    fused = torch.zeros(target.grid.shape, dtype=torch.int32).flatten()
    agreement = torch.zeros(len(fused))
    atlas_values = [atlas.values for atlas in atlases]
    for start in range(0, len(fused), CHUNK_VOXELS):
        chunk = slice(start, start + CHUNK_VOXELS)
        labels = torch.stack([atlas.labels.flatten()[chunk].int() for atlas in atlases])
        fov_masks = torch.stack([atlas.fov_mask.flatten()[chunk] for atlas in atlases])
        agreement[chunk] = fov_masks.any(0)
        is_labeled = (labels > 0).any(0)
        fused[chunk][is_labeled], agreement[chunk][is_labeled] = _count_votes(
            labels[:, is_labeled], fov_masks[:, is_labeled], atlas_values
        )
    dtype = torch.int16 if fused.max() <= torch.iinfo(torch.int16).max else torch.int32
    shape = (1, 1, *target.grid.shape)
    return target.with_data(fused.view(shape).to(dtype)), target.with_data(agreement.view(shape))
