"""Memory layouts of feature maps."""

import torch
from torch import Tensor


def to_channels_last(features: Tensor) -> Tensor:
    """Return `features`, (B, C, X, Y, Z), in the channels-last memory format."""
    return features.contiguous(memory_format=torch.channels_last_3d)
