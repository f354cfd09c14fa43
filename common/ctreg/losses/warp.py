"""Spatial transformers for the training losses."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from monai.networks.blocks import Warp
from torch import Size, Tensor

from ctreg.ops.sampling import warp_tensor

SpatialTransformer = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class MonaiWarp:
    """MONAI's `Warp` in float32. In bfloat16 its error is whole voxels.

    Attributes:
        padding: "border" or "zeros".
    """

    padding: str
    _warps_by_shape: dict[Size, Warp] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, image: Tensor, displacement: Tensor) -> Tensor:
        """Warp `image`, (B, C, X, Y, Z), by `displacement`, (B, 3, X, Y, Z) in voxels."""
        if displacement.shape not in self._warps_by_shape:  # A `Warp` caches the index grid of only one shape.
            with warnings.catch_warnings(action="ignore"):  # It warns about its backend.
                self._warps_by_shape[displacement.shape] = Warp("bilinear", self.padding)
        return self._warps_by_shape[displacement.shape](image.float(), displacement.float())


@dataclass(frozen=True)
class CtregWarp:
    """An equivalent of `MonaiWarp` that never synchronizes the GPU, so that a CUDA graph can capture it.

    Attributes:
        padding: "border" or "zeros".
    """

    padding: str

    def __call__(self, image: Tensor, displacement: Tensor) -> Tensor:
        """Warp `image`, (B, C, X, Y, Z), by `displacement`, (B, 3, X, Y, Z) in voxels."""
        return warp_tensor(image.float(), displacement.float(), padding=self.padding)


def create_spatial_transformer(padding: str, uses_cuda_graph: bool) -> SpatialTransformer:
    """Create a warp with `padding`: ctreg's if the training step `uses_cuda_graph`, else MONAI's."""
    return CtregWarp(padding) if uses_cuda_graph else MonaiWarp(padding)
