"""The U-Net that segments the abdominal organs in a CT, and its connected-component postprocessing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.networks.nets import BasicUNet
from monai.networks.nets.basic_unet import Down
from monai.networks.utils import pixelshuffle, pixelunshuffle
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

from ctreg.devices import use_mixed_precision
from ctreg.geometry.volume import Volume
from ctreg.networks.blocks import is_too_small_for_bfloat16
from ctreg.ops.filters import compute_box_sum, upsample
from ctreg.ops.memory_format import to_channels_last

TRAINING_SIZE_MULTIPLE = 32
"""Patches are padded to a multiple of this, so that only the deepest level can be too small to train in bfloat16."""
ACTIVATION = ("LeakyReLU", {"negative_slope": 0.1, "inplace": True})
NEW_ORGAN_LOGIT_OFFSET = 5.0
"""The initial logit of an added organ class lies this far below the background's."""

LARGE_ORGANS = ("spleen", "right kidney", "left kidney", "liver", "stomach")
MIN_LARGE_ORGAN_ML = 25
MIN_SMALL_ORGAN_ML = 2
MAX_CENTROID_DISTANCE_MM = 220
"""No organ's centroid is further than this from the largest organ's."""


def get_min_volumes_ml(organ_names: Iterable[str]) -> list[float]:
    """Return for each of `organ_names` the volume below which a component is a false positive."""
    return [MIN_LARGE_ORGAN_ML if name in LARGE_ORGANS else MIN_SMALL_ORGAN_ML for name in organ_names]


def compute_mean_uncertainty(probabilities: Volume) -> float:
    """Compute the mean of 1 - p, weighted by p, over all voxels and organs of `probabilities`."""
    return 1 - float(probabilities.data.square().sum() / probabilities.data.sum())


class _Bottleneck(Down):
    """The U-Net's deepest level, which trains in float32 if its feature maps are too small for bfloat16."""

    def forward(self, features: Tensor) -> Tensor:
        if is_too_small_for_bfloat16(self, features, 2):
            with torch.autocast("cpu", enabled=False):
                return super().forward(features.float()).to(features.dtype)
        return super().forward(features)


class OrganSegmentationNetwork(nn.Module):
    """A U-Net that maps a windowed CT to logits for the background and each organ.

    Its input and output hold each 2×2×2 block as eight channels, which costs an eighth of a full-resolution U-Net.
    Batch normalization makes the result independent of the scan's field of view.

    Args:
        organs: The number of organ classes.
        channels: The six `features` of MONAI's `BasicUNet`.
    """

    def __init__(self, organs: int, channels: Sequence[int]) -> None:
        super().__init__()
        self.unet = BasicUNet(3, 8, 8 * (organs + 1), channels, ACTIVATION, norm="batch")
        self.unet.down_4 = _Bottleneck(3, channels[3], channels[4], ACTIVATION, "batch", bias=True)
        for layer in self.unet.modules():
            if isinstance(layer, nn.MaxPool3d):
                layer.ceil_mode = True

    def initialize_from(self, other: OrganSegmentationNetwork) -> None:
        """Copy the weights of `other`, which has a prefix of these classes. Added classes start as improbable."""
        state = other.state_dict()
        for name, offset in (("weight", 0), ("bias", NEW_ORGAN_LOGIT_OFFSET)):
            key = f"unet.final_conv.{name}"
            added_count = (self.unet.final_conv.out_channels - len(state[key])) // 8
            added_class = state[key][:8] - offset  # The first eight channels are the background's.
            state[key] = torch.cat([state[key], *[added_class] * added_count])
        self.load_state_dict(state)

    def _compute_features(self, image: Tensor) -> Tensor:
        """Compute the last feature maps, one voxel per block. Cropping to each skip connection allows any size."""
        unet = self.unet
        x, y, z = image.shape[2:]
        multiple = TRAINING_SIZE_MULTIPLE if self.training else 2
        padded = functional.pad(image, (0, -z % multiple, 0, -y % multiple, 0, -x % multiple))
        with use_mixed_precision(image.device):
            features = unet.conv_0(to_channels_last(pixelunshuffle(2 * padded - 0.5, 3, 2)))
            skips = []
            for down in (unet.down_1, unet.down_2, unet.down_3, unet.down_4):
                skips.append(features)
                features = down(features)
            for up in (unet.upcat_4, unet.upcat_3, unet.upcat_2, unet.upcat_1):
                x, y, z = skips[-1].shape[2:]
                features = up.convs(torch.cat([skips.pop(), up.upsample(features)[..., :x, :y, :z]], dim=1))
        return features

    def _compute_logits(self, features: Tensor) -> Tensor:
        with use_mixed_precision(features.device):
            return pixelshuffle(self.unet.final_conv(features), 3, 2)

    def _classify_blocks(self, features: Tensor) -> Tensor:
        """Return for each block the class whose eight logits have the largest sum."""
        weight, bias = (parameter.unflatten(0, (-1, 8)).sum(1) for parameter in self.unet.final_conv.parameters())
        return functional.linear(features[0].movedim(0, -1).float(), weight.flatten(1), bias).argmax(-1)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image`, (B, 1, X, Y, Z) in [0, 1] and of any size, to float32 logits, (B, 1 + organs, X, Y, Z)."""
        x, y, z = image.shape[2:]
        return self._compute_logits(self._compute_features(image))[..., :x, :y, :z].float()

    @torch.no_grad()
    def segment_organs(self, image: Volume, min_volumes_ml: Sequence[float]) -> Volume | None:
        """Segment one connected component of each organ.

        Args:
            image: A windowed CT on a canonical isotropic grid.
            min_volumes_ml: The smallest accepted volume of each organ.

        Returns:
            Each organ's probability around its component, cropped to all organs; or None if there is no organ.
        """
        features = self._compute_features(image.data)
        block_grid = image.grid.get_subgrid((0, 0, 0), 2 * np.array(features.shape[2:])).downsample()
        block_spacing_mm = block_grid.spacing_mm[0]
        masks = select_organ_components(self._classify_blocks(features).cpu().numpy(), min_volumes_ml, block_spacing_mm)
        if not masks.any():
            return None
        components = Volume(torch.from_numpy(masks)[None].to(features.device), block_grid)
        box = block_grid.crop_to_points(components.compute_bounding_box().corners_lps, margin_mm=block_spacing_mm)
        logits = self._compute_logits(to_channels_last(Volume(features, block_grid).crop(box).data))
        dilated = upsample(compute_box_sum(components.crop(box).data.float(), 3).clamp_(max=1))
        return Volume(dilated.mul_(logits.softmax(1, dtype=torch.float32)[:, 1:]), box.resize(logits.shape[2:]))


@dataclass(frozen=True)
class _Components:
    """The connected components of a mask. Index 0 is the background, which has no volume.

    Attributes:
        labels: The component index of each voxel.
        volumes_ml: The volume of each component.
        centroids_mm: The centroid of each component, measured from the first voxel.
    """

    labels: np.ndarray
    volumes_ml: np.ndarray
    centroids_mm: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray, spacing_mm: float) -> _Components:
        labels, count = ndimage.label(mask)
        indices = labels.nonzero()
        voxel_labels = labels[indices]
        voxel_counts = np.bincount(voxel_labels, minlength=count + 1)
        index_sums = np.transpose([np.bincount(voxel_labels, index, count + 1) for index in indices])
        centroids = index_sums / voxel_counts.clip(min=1)[:, None]
        return cls(labels, voxel_counts * spacing_mm**3 / 1000, centroids * spacing_mm)


def select_organ_components(classes: np.ndarray, min_volumes_ml: Sequence[float], spacing_mm: float) -> np.ndarray:
    """Select each organ's largest component within `MAX_CENTROID_DISTANCE_MM` of the largest component of all.

    Args:
        classes: The class index of each voxel, (X, Y, Z); 0 is background.
        min_volumes_ml: The smallest accepted volume of each organ.
        spacing_mm: The isotropic voxel size.

    Returns:
        Boolean masks, (organs, X, Y, Z). An organ without an accepted component has an empty mask.
    """
    organs = [_Components.from_mask(classes == index + 1, spacing_mm) for index in range(len(min_volumes_ml))]
    largest = max(organs, key=lambda components: components.volumes_ml.max())
    reference_mm = largest.centroids_mm[largest.volumes_ml.argmax()]
    masks = np.zeros((len(min_volumes_ml), *classes.shape), bool)
    for mask, min_volume_ml, components in zip(masks, min_volumes_ml, organs, strict=True):
        is_near = np.linalg.norm(components.centroids_mm - reference_mm, axis=1) < MAX_CENTROID_DISTANCE_MM
        volumes_ml = components.volumes_ml * is_near
        if volumes_ml.max() >= min_volume_ml:
            mask[:] = components.labels == volumes_ml.argmax()
    return masks
