"""The U-Net of VoxelMorph-2 and VoxelMorph++. One paper proposes it, and the other takes it as a baseline."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from ctreg.devices import use_mixed_precision
from ctreg.networks.blocks import ConvBlock, concatenate_skips, create_displacement_head
from ctreg.ops.memory_format import to_channels_last


class VoxelMorphUNet(nn.Module):
    """A U-Net that predicts a displacement. Node (i, j) has resolution 1/2^i, and column 0 is the encoder.

    Args:
        in_channels: the number of input channels.
        channels: the number of channels at each level i.
        nested: True for VoxelMorph++, in which each encoder level has a decoder and each node receives all earlier
            nodes of its level. False for VoxelMorph-2: only the deepest decoder, with one more convolution at half and
            at full resolution.
    """

    def __init__(self, in_channels: int, channels: Sequence[int], nested: bool) -> None:
        super().__init__()
        depth = len(channels) - 1
        self.encoder = nn.ModuleList(ConvBlock(a, b) for a, b in zip((in_channels, *channels), channels, strict=False))
        self.nodes = [(i, j) for j in range(1, depth + 1) for i in range(depth - j + 1) if nested or i + j == depth]
        self.decoder = nn.ModuleList()
        for i, j in self.nodes:
            node = nn.Sequential(ConvBlock((j if nested else 1) * channels[i] + channels[i + 1], channels[i]))
            if not nested and i < 2:
                node.append(ConvBlock(channels[i], channels[i]))
            self.decoder.append(node)
        self.head = create_displacement_head(channels[0])

    def predict_displacement(self, features: Tensor) -> Tensor:
        """Predict a float32 displacement, (B, 3, X, Y, Z) in voxels, from `features`, (B, C, X, Y, Z)."""
        with use_mixed_precision(features.device):
            features_by_level: list[list[Tensor]] = []
            for block in self.encoder:
                features = (
                    functional.max_pool3d(features_by_level[-1][0], 2, ceil_mode=True)
                    if features_by_level
                    else to_channels_last(features)
                )
                features_by_level.append([block(features)])
            node_outputs = {(i, 0): level_features[0] for i, level_features in enumerate(features_by_level)}
            for (i, j), node in zip(self.nodes, self.decoder, strict=True):
                node_outputs[i, j] = node(concatenate_skips(features_by_level[i], node_outputs[i + 1, j - 1]))
                features_by_level[i].append(node_outputs[i, j])
            displacement = self.head(features_by_level[0][-1])
        return displacement.float().contiguous()
