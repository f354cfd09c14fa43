"""Building blocks of the bundles' networks."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn
from torch.nn import functional

from ctreg.errors import InputError
from ctreg.ops.memory_format import to_channels_last


def is_too_small_for_bfloat16(layer: nn.Module, features: Tensor, downsampling_factor: int = 1) -> bool:
    """Return whether `layer` must train in float32 on `features`.

    On a CPU, a convolution's bfloat16 weight gradient is incorrect if a side of its feature map is 1 or 2.

    Args:
        layer: the convolution or block.
        features: its input, (B, C, X, Y, Z).
        downsampling_factor: the downsampling factor from `features` to the smallest feature map in `layer`.
    """
    return layer.training and features.device.type == "cpu" and min(features.shape[2:]) <= 2 * downsampling_factor


class ConvBlock(Convolution):
    """A 3×3×3 convolution and a leaky ReLU, without normalization.

    Args:
        in_channels: the number of input channels.
        out_channels: the number of output channels.
        strides: the convolution's stride.
        slope: the activation's negative slope.
    """

    def __init__(self, in_channels: int, out_channels: int, strides: int = 1, slope: float = 0.2) -> None:
        super().__init__(
            3,
            in_channels,
            out_channels,
            strides,
            act=("leakyrelu", {"negative_slope": slope, "inplace": True}),
            norm=None,
        )
        weight, bias = self.parameters()
        nn.init.kaiming_normal_(weight, a=slope)
        nn.init.zeros_(bias)

    def forward(self, features: Tensor) -> Tensor:
        """Apply the block to `features`, (B, C, X, Y, Z)."""
        if is_too_small_for_bfloat16(self, features):
            with torch.autocast("cpu", enabled=False):
                return super().forward(features.float()).to(features.dtype)
        return super().forward(features)


def _describe_differences(stored: Any, configured: Any, name: str = "") -> Iterator[str]:
    """Yield a description of each entry that differs between two nested architecture dictionaries."""
    if isinstance(stored, dict) and isinstance(configured, dict):
        for key in configured:
            yield from _describe_differences(stored.get(key), configured[key], f"{name}::{key}" if name else key)
    elif stored != configured:
        yield f"{name} is {stored} there and {configured} in this configuration"


class ExportableNetwork(nn.Module):
    """A network that `torch.jit.script`, and so MONAI's `ckpt_export`, exports as a trace valid for any input size.

    Attributes:
        architecture: the constructor's arguments, which are stored with the weights.
    """

    architecture: dict[str, Any]

    def initialize_from(self, other: ExportableNetwork) -> None:
        """Copy the weights of `other`.

        Raises:
            InputError: the architectures differ.
        """
        differences = list(_describe_differences(other.architecture, self.architecture))
        if differences:
            raise InputError(f"--initial_weights has another architecture: {'; '.join(differences)}")
        self.load_state_dict(other.state_dict())

    def __prepare_scriptable__(self) -> nn.Module:
        example = torch.zeros(1, 2, 48, 48, 48, device=next(self.parameters()).device)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return nn.Sequential(torch.jit.trace(self, example, check_trace=False))


def create_displacement_head(in_channels: int) -> nn.Conv3d:
    """Create the output convolution, from `in_channels` to a displacement.

    Its weights start near zero, so an untrained network predicts the identity.
    """
    head = nn.Conv3d(in_channels, 3, 3, padding=1)
    nn.init.normal_(head.weight, std=1e-5)
    nn.init.zeros_(head.bias)  # type: ignore[arg-type]
    return head


def concatenate_skips(skips: Sequence[Tensor], coarse_features: Tensor) -> Tensor:
    """Concatenate skip connections with upsampled features along the channel dimension.

    Args:
        skips: feature maps of one size, (B, C, X, Y, Z). Their channels come first.
        coarse_features: a feature map of half the resolution, which is upsampled by nearest neighbor and cropped.
    """
    x, y, z = skips[0].shape[2:]
    with torch.autocast(
        "cuda" if coarse_features.is_cuda else "cpu", enabled=False
    ):  # CUDA autocast would upcast to float32.
        upsampled = functional.interpolate(coarse_features, scale_factor=2.0)
    if torch.jit.is_tracing() or upsampled.shape[2:] != (x, y, z):
        upsampled = upsampled[..., :x, :y, :z]
    tensors = [torch.ops.aten.alias(tensor) for tensor in (*skips, upsampled)]
    for tensor in tensors:
        if tensor.requires_grad:
            # The gradient of `cat` is contiguous in neither layout, which is slow.
            tensor.register_hook(to_channels_last)
    return torch.cat(tensors, dim=1)
